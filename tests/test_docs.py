import re
import runpy
import shlex
import shutil
from pathlib import Path

from gptcli.settings import PROMPT_MODEL
from tests.support import ROOT, run

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_reference_pages_are_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run make docs"


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to {path}#{anchor}"
    assert all(f"docs/{page.name}" in README for page in ROOT.glob("docs/*.md"))


def test_the_readmes_commands_run_at_tiny_size(corpus, pretrained, published, monkeypatch):
    shutil.copytree(pretrained, "openai-community/openai-gpt")  # a folder of that name stands in for the Hub's model
    shutil.copytree(pretrained, PROMPT_MODEL)
    shutil.copytree(published / "files", "data")
    shutil.copytree(ROOT / "examples", "examples")
    smaller = {
        "finetune --train": ["--steps", 1],
        "finetune --task": ["--steps", 1],
        "ablate table5": ["--steps", 1, "--tasks", "rte", "--seeds", 1],
        "ablate idea.yaml": ["--steps", 1, "--seeds", 1, "--corpus", corpus],
    }
    printed = ""
    for line in re.findall(r"^gptcli (.*)", README, re.MULTILINE):
        words = shlex.split(line, comments=True)
        printed += run(*words, *smaller.get(" ".join(words[:2]), [])).stdout

    for report in re.findall(r"`(runs/\S+\.html)`", README):
        assert Path(report).exists()
    # The sample's scores are the real model's. What does not depend on the model must be printed here too.
    for words in ("This model (folds, 60 examples)", "Bag of words (folds)", "48.3", "I paid for express"):
        assert words in README and words in printed
