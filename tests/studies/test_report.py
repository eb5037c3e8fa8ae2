"""What a study's plan and report say, and what they must not."""

import json
import re
import shutil
from pathlib import Path

import pytest

from gptcli.data.tasks.recipe import find_task
from gptcli.results import CellScore
from gptcli.studies.recipe import Study
from gptcli.studies.report.claims import judge_zero_shot
from gptcli.studies.report.tables import StudyScores
from tests.support import MICRO, error_of, run, run_json, sets, write_task

pytestmark = pytest.mark.usefixtures("drawn")


def report(name="report.md"):
    return Path("runs/ablate", name).read_text()


def test_runs_near_the_unigram_loss_give_no_verdict_and_the_plot_shows_that_loss(corpus, drawn):
    Path("mine.yaml").write_text("vary: {pretraining.lr: [1e-9, 4e-3]}\npretraining: {steps: 12, val_share: 0.2}")
    result = run_json("ablate", "mine.yaml", "--corpus", corpus, *MICRO[:-2])
    (claim,) = result["claims"]
    assert claim["low"] > 0 and claim["verdict"] == "no verdict" and "unigram loss" in claim["reason"]
    title, first, second = report().split("\n\n")[:3]
    assert title == "# The effect of lr on held-out loss"
    assert re.match(r"\d of 2 pretraining runs ended at or near the unigram loss", first)
    assert second.startswith('There is no verdict on "lr=4e-3 beats lr=1e-9", because')

    unigram = json.loads(Path(result["cells"][0]["folder"], "run.json").read_text())["result"]["unigram_loss"]
    axes = drawn["Pretraining tokens"]
    (line,) = [line for line in axes.lines if line.get_label() == "unigram loss"]
    assert line.get_ydata()[0] == unigram and axes.get_ylim()[0] < unigram < axes.get_ylim()[1]


def test_a_report_opens_with_its_conclusion(pretrained):
    write_task("reviews.csv", "classification", 300)
    Path("mine.yaml").write_text("tasks: [reviews.csv]\nsettings: {method: paper}\nvary: {lr: [1.0e-9, 2.0e-3]}")
    output = run("ablate", "mine.yaml", "--model", pretrained, "--epochs", 6)
    (claim,) = json.loads(report("report.json"))["claims"]
    sentence = (
        f'The results support "lr=0.002 beats lr=1e-09". The difference is +{100 * claim["difference"]:.1f} points'
    )
    assert report().startswith(f"# The effect of lr on reviews\n\n{sentence}") and sentence in output.stdout
    assert not re.search(r"[0-9a-f]{16}|FLOP|can start", output.stdout + output.stderr)


def test_the_plan_and_the_report_give_the_lstms_size_and_what_the_papers_finding_needs(corpus, published, drawn):
    command = ["ablate", "figure2-right", "--tasks", "cola", "--corpus", corpus, "--data", published]
    command += ["--preset", "tiny", *sets(width=48, context=48, vocab_size=300)]  # a size that this corpus can fill
    plan = run(*command, "--steps", 2, "--dry-run").stderr
    result = run_json(*command, "--steps", 2)
    sizes = {cell["variant"]: cell["parameters"] for cell in result["cells"]}
    for text in (plan, report()):
        assert f"Transformer has {sizes['transformer']:,} parameters and the LSTM {sizes['lstm']:,}" in text
        assert "needs much text and compute" in text and "100 epochs" in text
    assert [claim["verdict"] for claim in result["claims"]] == ["no verdict"] * 2

    axes, last = drawn["Pretraining step"], result["cells"][-1]
    _, _, (bars,) = axes.containers[-1]
    assert bars.get_segments()[-1][:, 1] / 100 == pytest.approx(last["interval"], abs=1e-3)
    assert [line.get_ydata()[0] for line in axes.lines if line.get_label() == "Chance"] == [0]


@pytest.mark.parametrize(
    ("first", "last", "verdict"),
    [(0.5, 0.7, "supported"), (0.7, 0.6, "contradicted"), (0.6, 0.62, "not resolved"), (0.42, 0.52, "no verdict")],
)
def test_a_zero_shot_score_rises_only_if_it_ends_above_chance(first, last, verdict):
    known = {"study": "s", "variant": "default", "task": "sst2", "split": "dev", "status": "done", "seed": None}
    scores = [
        CellScore(
            **known, step=step, metrics={"accuracy": x}, interval=(x - 0.03, x + 0.03), baseline={"accuracy": 0.5}
        )
        for step, x in enumerate([first, last])
    ]
    (claim,) = judge_zero_shot(StudyScores(Study(tasks=["sst2"], zero_shot=True), [find_task("sst2")], scores), [])
    assert claim.verdict == verdict and claim.high - claim.difference == pytest.approx(0.03 * 2**0.5, rel=0.01)


def test_the_plan_says_when_it_pretrains_in_place_of_a_named_model(pretrained, corpus, published):
    Path("mine.yaml").write_text(f"tasks: [sst2]\nzero_shot: true\nvary: {{model: ['{pretrained}']}}")
    plan = run("ablate", "mine.yaml", "--corpus", corpus, "--data", published, "--dry-run").stderr
    assert f"Pretrain a new model on {corpus}" in plan and "whose weights are not used" in plan


def test_each_study_keeps_its_report_and_replaces_no_file_of_the_users(pretrained, published):
    flags = ["--model", pretrained, "--data", published, "--steps", 1]
    first = Path(run_json("ablate", "table2", "--tasks", "rte", *flags)["report"])
    before = {path: path.read_bytes() for path in first.parent.iterdir()}
    second = Path(run_json("ablate", "table4", "--tasks", "cola", *flags)["report"])
    assert "RTE" in first.read_text() and {path: path.read_bytes() for path in before} == before
    assert "CoLA" in second.read_text() and report("report.html") == second.read_text()

    for name in ("report.md", "table2.png", "reports"):
        Path(name + "-folder").mkdir()
        Path(name + "-folder", name).write_text("mine")
        assert "something other than a study" in error_of("ablate", "table2", *flags, "--out", name + "-folder")
        assert [path.read_text() for path in Path(name + "-folder").iterdir()] == ["mine"]


def test_no_report_holds_a_path_of_this_machine(pretrained, corpus, tmp_path_factory, drawn):
    away = tmp_path_factory.mktemp("private_place")
    shutil.copytree(pretrained, away / "my model")
    write_task(away / "a.csv", "classification", 30)
    (away / "mine.yaml").write_text(
        f"tasks: [a.csv]\nvary: {{model: ['{away}/my model', '{pretrained}']}}\nfigure: model"
    )
    (away / "new.yaml").write_text("tasks: [a.csv]\npretraining: {layers: 1}")
    command = ["ablate", away / "mine.yaml", away / "new.yaml", "--corpus", corpus, *MICRO[:-2], "--steps", 1]
    run(*command, *sets(folds=None, method="paper"), "--out", Path.cwd() / "runs/ablate")
    pages = [path.read_text() for path in Path("runs/ablate").rglob("report.*")]
    assert len(pages) == 10 and "my model" in report() and corpus.name in report()
    for text in [*pages, *(label.get_text() for label in drawn["model"].get_xticklabels())]:
        assert not re.search(rf"private|{tmp_path_factory.getbasetemp().name}", re.sub('base64,[^"]*', "", text))
