"""The studies, commands and edit of docs/experiments.md, at tiny size."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, prose, run_json, run_python, write_task

PAGE = (ROOT / "docs/experiments.md").read_text(encoding="utf-8")
STUDIES = {name: (commands, text) for text, name, commands in re.findall(r"```yaml\n(# (\S+): (.*)\n[^`]*)```", PAGE)}


@pytest.mark.parametrize(("name", "rows"), [("sweep.yaml", 3), ("depth.yaml", 3), ("domain.yaml", 2)])
def test_each_study_runs_and_sets_its_rows_against_the_first(name, rows, pretrained, corpus, drawn):
    shutil.copytree(pretrained, "runs/pretrain")
    shutil.copytree(corpus.parent, "books")
    Path("domain.txt").write_text(prose(100, seed=9))
    write_task("reviews.csv", "classification", 30)
    commands, text = STUDIES[name]
    Path(name).write_text(text)
    for command in commands.split(" && "):
        _, *words = shlex.split(command)
        result = run_json(*words, "--steps", 1, *(["--seeds", 1] if words[0] == "ablate" else []))
    assert len({cell["folder"] for cell in result["cells"] if cell["status"] == "done"}) == rows
    assert [claim["difference"] is not None for claim in result["claims"]] == [True] * (rows - 1)


def test_the_edit_adds_a_setting_that_changes_the_result_and_renames_nothing(corpus, drawn):
    shutil.copytree(ROOT / "gptcli", "gptcli", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "recipes", "gptcli/recipes")
    for file, lines in re.findall(r"^# (\S+\.py)\n((?:[ +].*\n)+)", PAGE, re.MULTILINE):
        source = Path(file).read_text(encoding="utf-8")
        for before, added in re.findall(r"^ (.*\n)\+(.*\n)", lines, re.MULTILINE):
            assert source.count(before) == 1, f"{file} no longer has the line that the page quotes"
            source = source.replace(before, before + added)
        Path(file).write_text(source, encoding="utf-8")

    Path("mine.yaml").write_text("scale: micro\npretraining: {steps: 1}\n")
    command = ["ablate", "mine.yaml", "--corpus", corpus]
    (before_the_edit,) = run_json(*command)["cells"]
    Path("mine.yaml").write_text(Path("mine.yaml").read_text() + re.search(r"`(vary: .*?)`", PAGE)[1])
    edited = run_python("-m", "gptcli", *command, "--json", env={"PYTHONPATH": str(Path.cwd())})
    plain, scaled = json.loads(edited.stdout)["cells"]
    assert plain["folder"] == before_the_edit["folder"] and plain["from_other_code"] and "--rerun" in edited.stderr
    assert scaled["bits_per_byte"] != plain["bits_per_byte"] and not scaled["from_other_code"]
