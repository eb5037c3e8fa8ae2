"""What earlier releases stored and promised. The stored files stay for good, and the tests use only commands."""

import json
import math
import shlex
from copy import deepcopy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gptcli import settings
from gptcli.cli.app import app
from gptcli.runs.legacy import stored_settings
from gptcli.runs.models import find_model
from tests.past.promises import EXPECTED, HERE, assert_has, copy_of, each, interface, losses
from tests.support import read_lines, read_rows, run, run_json, write_rows

REMOVED = {"evaluate_zero_shot": {"tasks"}}  # the changelog gives the upgrade step for each
CATCH_ALLS = {"reading", "how_to_read"}  # the names of `**keywords`, which no caller could use


def words_of(command):
    """Split an old command. Of a flag that it gave twice, which is now refused, the last value counted."""
    return shlex.split(command.replace("--batch-size 8 ", "") if command.count("--batch-size") > 1 else command)


def afresh(release, command):
    """Return the words that start an old command's run anew, with the changelog's step for each changed default."""
    words = words_of(command.replace("backbone=lstm", "backbone=lstm --set match_parameters=false"))
    if "--train" in words:
        words += ["--new-rows-only"] + ([] if "--folds" in words else ["--set", "folds=none"])
    if release == "v0.3.0":
        return [*words, "--out", "afresh"]
    if "--train" in words:
        words += ["--method", "paper"]
    if "llama" in words:  # a new run now begins each text with this tokenizer's start token, so take that away
        path = Path("llama/tokenizer.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    return [*words, "--out", "afresh"]


def mark_the_stored_split(name, file):
    """A new run keeps this file's near-duplicates on one side, so say in a column which rows the old one held out."""
    held_out = {example.texts[0] for example in find_model(name).examples().examples["dev"]}
    write_rows(file, [row | {"split": "dev" if row["text"] in held_out else "train"} for row in read_rows(file)])


@each("finished")
def test_a_finished_run_reports_its_result_and_its_settings_give_the_same_curve_afresh(release, name):
    past = copy_of(release)["finished"][name]
    again = run("resume", name, "--json")
    assert "already finished" in again.stderr
    assert_has(json.loads(again.stdout), past["result"])
    if "--minutes" not in past["command"]:  # the length of such a run depends on the machine
        if name in ("multi-label", "prompt-multi-label"):
            mark_the_stored_split(name, past["command"].partition("--train ")[2].split()[0])
        run(*afresh(release, past["command"]))
        tolerance = 5e-3 if name == "continued" else 1e-4  # its batches are packed anew, and get other dropout masks
        assert losses("afresh") == pytest.approx(past["losses"], abs=tolerance)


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
    score, stored = run_json("eval", name, "--precision", "fp32"), expected["finished"][name]["result"]
    if name == "prompt-pairs":  # its dev file repeats training rows, which are no longer scored
        assert score["overlap"] and score["examples"] + score["overlap"] == stored["examples"]
    else:
        assert_has(score["metrics"], stored["metrics"])
    past = deepcopy(expected["predictions"][name])
    for row in past["first_rows"] if "multi-label" in name else []:  # the confidence is now that of the whole set
        row["confidence"] = math.prod(max(p, 1 - p) for key, p in row.items() if key.startswith("probability_"))
    run("predict", name, past["file"], "--out", "out.jsonl", "--probabilities", "--precision", "fp32")
    assert_has(read_lines("out.jsonl")[: len(past["first_rows"])], past["first_rows"])


@each("text")
def test_a_stored_language_model_has_the_same_loss(release, name):
    past = copy_of(release)["text"][name]
    metrics = run_json("eval", name, "--text", "corpus.txt", "--precision", "fp32")["metrics"]
    assert {key: metrics[key] for key in past} == pytest.approx(past, rel=1e-5)


@each("unfinished")
def test_an_old_command_resumes_its_run_or_is_refused_with_the_command_that_does(release, name):
    past = copy_of(release)["unfinished"][name]
    record = Path(name, "run.json").read_bytes()
    model = ["--model", "openai-community/gpt2"] if "default-model" in name else []  # today's needs the Hub
    result = CliRunner().invoke(app, [*words_of(past["command"]), *model, "--out", name])
    if result.exit_code:
        assert result.exit_code == 2 and f"gptcli resume {name}" in " ".join(result.stderr.split())
        assert Path(name, "run.json").read_bytes() == record
    else:
        assert f"Resuming from step {past.get('step', 4)} " in result.stderr
        assert losses(name) == pytest.approx(past["losses"], abs=1e-4)


@pytest.mark.parametrize("release", EXPECTED)
def test_every_flag_argument_and_field_is_still_there(release):
    now = interface()
    for kind, owners in EXPECTED[release]["interface"].items():
        for owner, names in owners.items():
            kept = set(names) - REMOVED.get(owner, set()) - (CATCH_ALLS if kind == "arguments" else set())
            assert kept <= set(now[kind][owner]), f"{owner} has lost one of its {kind}"


@pytest.mark.parametrize(("release", "name"), [("v1", "recipe"), ("v0.2.0", "multi-label")])
def test_a_new_record_has_every_field_of_an_old_one(release, name):
    run(*afresh(release, copy_of(release)["finished"][name]["command"]))
    old, new = (json.loads(Path(folder, "run.json").read_text()) for folder in (name, "afresh"))
    assert old.keys() <= new.keys()
    assert_has(new["task"], old["task"])


@each("unfinished")
def test_an_unfinished_run_goes_on_from_its_folder_alone(release, name):
    past = copy_of(release)["unfinished"][name]
    assert "Resuming from step " in run("resume", name).stderr
    assert losses(name) == pytest.approx(past["losses"], abs=1e-4)


@pytest.mark.parametrize("kind", ["PretrainSettings", "FinetuneSettings"])
def test_a_stored_run_that_lacks_a_setting_is_read_with_the_default_of_version_1(kind):
    defaults = json.loads((HERE / "defaults-v1.json").read_text())[kind]
    assert defaults.items() <= stored_settings(getattr(settings, kind), {}).items()
