"""What earlier releases stored and promised. The artefacts and these tests stay for good, and use only commands."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.past.promises import interface, losses
from tests.support import read_lines, run, run_json

HERE = Path(__file__).parent
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("*/expected.json"))}


def afresh(command):
    """Return the words that start an old command's run anew. Where a default has changed, name the old one here."""
    words = shlex.split(command)
    if "--train" in words:
        words += ["--method", "paper"]
    if "llama" in words:  # a new run now begins each text with this tokenizer's start token, so take that away
        path = Path("llama/tokenizer.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    return [*words, "--out", "afresh"]


def each(kind):
    cases = [(release, name) for release, expected in EXPECTED.items() for name in expected.get(kind, {})]
    return pytest.mark.parametrize(("release", "name"), cases)


def copy_of(release):
    """Copy a release's files into the test's own folder, and return what that release made of them."""
    shutil.copytree(HERE / release, Path.cwd(), dirs_exist_ok=True)
    return EXPECTED[release]


def assert_has(new, old):
    """A later version may add fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_has(new[key], value)
    elif isinstance(old, list):
        for one, other in zip(new, old, strict=True):
            assert_has(one, other)
    else:
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old)


@each("finished")
def test_the_old_command_finds_its_run_finished_and_gives_the_same_curve_afresh(release, name):
    past = copy_of(release)["finished"][name]
    again = run(*shlex.split(past["command"]), "--out", name, "--json")
    assert "already finished" in again.stderr
    assert_has(json.loads(again.stdout), past["result"])
    if "--minutes" not in past["command"]:  # the length of such a run depends on the machine
        run(*afresh(past["command"]))
        assert losses("afresh") == pytest.approx(past["losses"], abs=1e-4)


@pytest.mark.parametrize(
    "name", ["classification", "entailment", "similarity", "multiple-choice", "regression", "recipe"]
)
def test_a_run_of_the_first_release_scores_and_predicts_as_it_did(name):
    past = copy_of("v1")["finished"][name]
    assert_has(run_json("eval", name, "--precision", "fp32")["metrics"], past["result"]["metrics"])
    file = "more.csv" if name == "recipe" else f"{name}.csv"
    run("predict", name, file, "--out", "out.jsonl", "--precision", "fp32")
    key = "prediction" if name == "regression" else "confidence"
    now = [row[key] for row in read_lines("out.jsonl")]
    assert all(pytest.approx(row[key], abs=1e-4) in now for row in read_lines(f"{name}/scores-dev.jsonl"))


@each("predictions")
def test_a_stored_run_scores_and_predicts_as_it_did(release, name):
    expected = copy_of(release)
    assert_has(
        run_json("eval", name, "--precision", "fp32")["metrics"], expected["finished"][name]["result"]["metrics"]
    )
    past = expected["predictions"][name]
    run("predict", name, past["file"], "--out", "out.jsonl", "--probabilities", "--precision", "fp32")
    assert_has(read_lines("out.jsonl")[: len(past["first_rows"])], past["first_rows"])


@each("text")
def test_a_stored_language_model_has_the_same_loss(release, name):
    past = copy_of(release)["text"][name]
    metrics = run_json("eval", name, "--text", "corpus.txt", "--precision", "fp32")["metrics"]
    assert {key: metrics[key] for key in past} == pytest.approx(past, rel=1e-5)


@each("unfinished")
def test_an_unfinished_run_goes_on_as_it_would_have(release, name):
    past = copy_of(release)["unfinished"][name]
    assert f"Resuming from step {past.get('step', 4)} " in run(*shlex.split(past["command"]), "--out", name).stderr
    assert losses(name) == pytest.approx(past["losses"], abs=1e-4)


@pytest.mark.parametrize("release", EXPECTED)
def test_a_stored_study_has_nothing_left_to_run(release):
    past = copy_of(release)["study"]
    again = run(*shlex.split(past["command"]), "--out", "study", "--json")
    assert "Running" not in again.stderr
    result = json.loads(
        again.stdout.replace(" --method paper", "").replace(f"{Path.cwd()}/", "").replace(str(Path.cwd()), ".")
    )
    assert_has(result["cells"], past["result"]["cells"])


@pytest.mark.parametrize("release", EXPECTED)
def test_every_flag_argument_and_field_is_still_there(release):
    now = interface()
    for kind, owners in EXPECTED[release]["interface"].items():
        for owner, names in owners.items():
            assert set(names) <= set(now[kind][owner]), f"{owner} has lost one of its {kind}"


@pytest.mark.parametrize(("release", "name"), [("v1", "recipe"), ("v0.2.0", "multi-label")])
def test_a_new_record_has_every_field_of_an_old_one(release, name):
    run(*afresh(copy_of(release)["finished"][name]["command"]))
    old, new = (json.loads(Path(folder, "run.json").read_text()) for folder in (name, "afresh"))
    assert old.keys() <= new.keys()
    assert_has(new["task"], old["task"])


@each("unfinished")
def test_an_unfinished_run_goes_on_from_its_folder_alone(release, name):
    past = copy_of(release)["unfinished"][name]
    assert "Resuming from step " in run("resume", name).stderr
    assert losses(name) == pytest.approx(past["losses"], abs=1e-4)
