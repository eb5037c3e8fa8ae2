"""Studies that earlier releases stored."""

import json
import shlex
from pathlib import Path

import pytest

from tests.past.promises import EXPECTED, assert_has, copy_of
from tests.support import error_of, run, run_json

pytestmark = pytest.mark.usefixtures("_without_plots")


@pytest.fixture
def _without_plots(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, image, **_: image.write(b"a plot"))


def without(cells, *keys):
    return [{key: value for key, value in cell.items() if key not in keys} for cell in cells]


@pytest.mark.parametrize("release", EXPECTED)
def test_a_stored_study_has_nothing_left_to_run(release):
    past = copy_of(release)["study"]
    if "request" in json.loads(Path("study/study.json").read_text()):
        first = run("resume", "study", "--json")
    else:  # the release did not record the command, so it is given once more
        assert "did not record its command" in error_of("resume", "study")
        first = run(*shlex.split(past["command"]), "--out", "study", "--json")
    for again in (first, run("resume", "study", "--json")):
        assert "Running" not in again.stderr
        assert_has(json.loads(again.stdout)["cells"], without(past["result"]["cells"], "command", "from_other_code"))


def test_a_stopped_study_ends_as_its_release_would_have_ended_it():
    expected = copy_of("v0.3.0")["study"]["result"]["cells"]
    cells = run_json("resume", "stopped-study")["cells"]
    assert_has(cells, without(expected, "command", "folder", "from_other_code"))
    for cell in cells:
        assert run_json(*shlex.split(cell["command"])[1:])["examples"] == cell["examples"]


def test_a_command_whose_defaults_have_changed_is_refused_and_changes_nothing():
    past = copy_of("v0.3.0")["study"]
    before = {path: path.read_bytes() for path in Path("study").glob("*.*")}
    assert "`gptcli resume study`" in error_of(*shlex.split(past["command"]), "--out", "study")
    assert {path: path.read_bytes() for path in Path("study").glob("*.*")} == before


def test_a_stored_choice_of_minutes_and_the_old_cpu_scale_are_kept():
    copy_of("v0.3.0")
    choice = {"tasks": ["moods"], "max_train_examples": 9, "seeds": 2, "seconds": 1.0}
    request = {"studies": ["mine.yaml"], "scale": "cpu", "model": "lm", "minutes": 1, "settings": {"steps": 1}}
    Path("mine.yaml").write_text("tasks: [moods.csv]")
    Path("old").mkdir()
    record = {"format_version": 1, "fits": {"0": choice}, "request": request, "started_in": "."}
    Path("old/study.json").write_text(json.dumps(record))
    cells = run_json("resume", "old")["cells"]
    assert [(cell["seed"], cell["train_examples"]) for cell in cells] == [(0, 9), (1, 9)]
    settings = json.loads(Path(cells[0]["folder"], "run.json").read_text())["settings"]
    assert (settings["max_examples"], settings["method"]) == (8000, "paper")
