"""Every measured table in the docs comes from benchmarks/results."""

import gzip
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support import ROOT, run_json

generator = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_results.py")))
RESULTS = ROOT / "benchmarks/results"


def stale_pages(root):
    return [page.name for page, text in generator.pages(root).items() if page.read_text(encoding="utf-8") != text]


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(RESULTS, tmp_path / "benchmarks/results")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_tables_are_up_to_date_and_none_is_empty():
    assert stale_pages(ROOT) == [], "run make docs"
    for page, text in generator.pages(ROOT).items():
        assert "-->\n<!-- end -->" not in text, f"{page.name} names a result that is not there"


def test_the_picture_was_drawn_from_the_results():
    with Image.open(ROOT / generator.PICTURE) as picture:
        assert json.loads(picture.info["Description"]) == generator.plotted(), "run make docs"


def test_a_number_edited_by_hand_is_noticed(copy):
    readme = copy / "README.md"
    readme.write_text(readme.read_text(encoding="utf-8").replace("**84.7**", "**85.7**"), encoding="utf-8")
    assert stale_pages(copy) == ["README.md"]


def test_a_deleted_result_leaves_the_tables(copy):
    (copy / "benchmarks/results/story_cloze-first.json").unlink()
    assert stale_pages(copy) == ["README.md", "results.md"]
    assert "**84.7**" not in generator.pages(copy)[copy / "README.md"]


def test_a_file_with_rows_becomes_a_table(copy):
    rows = [{"Tool": "a", "Rows": 1200, "Seconds": [1.234, 2]}, {"Tool": "b", "Seconds": None}]
    content = {"formats": {"Seconds": "{:.1f} to {:.1f}"}, "rows": rows, "caption": "One round."}
    (copy / "benchmarks/results/new.json").write_text(json.dumps(content))
    (copy / "docs/new.md").write_text("Before\n<!-- results: new -->\nold\n<!-- end -->\nAfter\n")
    table = "| Tool | Rows | Seconds |\n|---|--:|--:|\n| a | 1,200 | 1.2 to 2.0 |\n| b |  |  |\n\nOne round.\n"
    assert generator.pages(copy)[copy / "docs/new.md"] == f"Before\n<!-- results: new -->\n{table}<!-- end -->\nAfter\n"


def test_the_winner_of_a_column_is_bold(copy):
    content = {"bold_highest": ["A"], "rows": [{"A": 1, "B": 2}, {"A": 3, "B": 1}, {"A": None, "B": 0}]}
    (copy / "benchmarks/results/new.json").write_text(json.dumps(content))
    (copy / "docs/new.md").write_text("<!-- results: new -->\n<!-- end -->\n")
    assert "| 1 | 2 |\n| **3** | 1 |\n|  | 0 |" in generator.pages(copy)[copy / "docs/new.md"]


def test_kept_runs_hold_no_path_and_compare_as_the_runs_did(pretrained, published):
    data = published / "files"
    shutil.copytree(pretrained, "model")
    for name, seed in [("a", 1), ("b", 2)]:
        run_json(
            "finetune",
            "--task",
            "stsb",
            "--model",
            "model",
            "--data",
            data,
            "--steps",
            1,
            "--seed",
            seed,
            "--out",
            name,
        )
        for action, folder in [("keep", name), ("restore", f"restored/{name}")]:
            subprocess.run([sys.executable, ROOT / "benchmarks/kept_runs.py", action, folder, "results"], check=True)
    kept = Path("results/a.json").read_text()
    assert str(data) not in kept and str(Path.cwd()) not in kept
    lines = gzip.decompress(Path("results/a.dev.jsonl.gz").read_bytes()).splitlines()
    assert {key for line in lines for key in json.loads(line)} == {"prediction"}
    assert run_json("compare", "restored/a", "restored/b", "--data", data) == run_json("compare", "a", "b")
