import re
import runpy
import shlex
import shutil
from pathlib import Path

from tests.support import MICRO, ROOT, run, write_task


def test_the_reference_pages_are_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run make docs"


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(
        f"docs/{page.name}" in (ROOT / "README.md").read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")
    )


def test_the_readmes_commands_run_at_tiny_size(corpus, pretrained, published, monkeypatch):
    shutil.copytree(pretrained, "openai-community/openai-gpt")  # a folder of that name stands in for the Hub's model
    shutil.copytree(corpus.parent, "books")
    shutil.copytree(published / "files", "data")
    write_task("reviews.csv", "classification", 30)
    write_task("new.csv", "classification", 3)
    monkeypatch.setattr("gptcli.jobs.finetune.PROMPT_MODEL", "runs/pretrain")
    smaller = {
        "pretrain": [*MICRO, "--minutes", 0.002],
        "finetune": ["--steps", 1],
        "ablate": ["--steps", 1, "--tasks", "rte", "--seeds", 1],
    }
    lines = re.findall(r"^gptcli (.*)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    for words in (shlex.split(line, comments=True) for line in lines):
        run(*words, *smaller.get(words[0], []))
    assert Path("predictions.csv").exists() and Path("runs/ablate/report.html").exists()
