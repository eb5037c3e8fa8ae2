import os
import tempfile

# Before any library is imported. One thread each lets the workers share the cores, and fixes the order of sums.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
os.environ |= {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "ACCELERATE_USE_CPU": "1"}
os.environ.pop("GPTCLI_DATA", None)
_scratch = tempfile.TemporaryDirectory(prefix="gptcli-tests-")
os.environ |= {"GPTCLI_CACHE": f"{_scratch.name}/gptcli", "HF_DATASETS_CACHE": f"{_scratch.name}/datasets"}
os.environ["HF_HUB_CACHE"] = f"{_scratch.name}/hub"  # what the user has downloaded must not change a result

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.publishers import publish  # noqa: E402
from tests.support import MICRO, SHARED_DATA, prose, run_json, write_task  # noqa: E402

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_drawing_losses(monkeypatch):
    """Drawing takes longer than a tiny run. The shared runs below, which are made first, do draw theirs."""
    monkeypatch.setattr("gptcli.training.run.draw_losses", lambda entries, title, path: path.touch())
    monkeypatch.setattr("gptcli.jobs.finetune.draw_precision_recall", lambda *given: given[-1].touch())


@pytest.fixture(autouse=True)
def _without_comparing_kernels(request, monkeypatch):
    """That takes a sixth of a tiny run, and only an edit to the model can fail it. The shared runs do compare."""
    if request.path.parent.name in ("cli", "training"):
        monkeypatch.setattr("gptcli.training.run.require_kernels_to_match_formulas", lambda config, hardware: None)


@pytest.fixture(autouse=True)
def _without_default_folds(request, monkeypatch):
    """Five more runs for every small file would make the suite slow. Ask for `default_folds` to have them."""
    if "default_folds" not in request.fixturenames:
        monkeypatch.setattr("gptcli.data.tasks.holdout.MIN_ROWS_TO_HOLD_OUT", 0)


@pytest.fixture
def default_folds():
    """Cross-validate small files, as gptcli does for a user."""


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "stories.txt"
    path.write_text(prose(600))
    return path


@pytest.fixture(scope="session")
def pretrained(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("pretrained") / "run"
    run_json("pretrain", corpus, *MICRO, "--steps", 300, "--out", out)
    return out


@pytest.fixture(scope="session")
def classifier(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    file = write_task(folder / "reviews.csv", "classification", 300)
    run_json(
        "finetune",
        "--train",
        file,
        "--model",
        pretrained,
        "--lr",
        2e-3,
        "--batch-size",
        16,
        "--epochs",
        10,
        "--out",
        folder / "run",
    )
    return folder / "run"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the publishers' files are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A folder with `files` for --data, and `hub`, in which the Hub's ids are local paths."""
    folder = tmp_path_factory.mktemp("published")
    publish(folder / "files", folder / "hub")
    return folder
