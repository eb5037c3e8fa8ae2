import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from gptcli.settings import PROMPT_MODEL
from tests.onnx_server import serving
from tests.support import ROOT, run

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_reference_pages_are_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run make docs"


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to {path}#{anchor}"
    assert all(page.relative_to(ROOT).as_posix() in README for page in ROOT.glob("docs/**/*.md"))


@pytest.fixture
def follow(corpus, pretrained, published):
    """Return a function that runs a page's gptcli commands at a tiny size, and returns what they print."""
    shutil.copytree(pretrained, "openai-community/openai-gpt")  # a folder of that name stands in for the Hub's model
    shutil.copytree(pretrained, PROMPT_MODEL)
    shutil.copytree(published / "files", "data")
    shutil.copytree(ROOT / "examples", "examples")
    Path("books").mkdir()
    shutil.copy(corpus, "books")
    smaller = {"pretrain": ["--minutes", 0.01], "finetune": ["--steps", 1], "ablate": ["--steps", 1, "--seeds", 1]}

    def follow(page):
        for content, name in re.findall(r"```yaml\n(# (\S+\.yaml)\n.*?)```", page, re.DOTALL):
            Path(name).write_text(content)
        printed = ""
        for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
            for line in re.findall(r"^gptcli (.*)", block, re.MULTILINE):
                words = shlex.split(line, comments=True)
                printed += run(*words, *smaller.get(words[0], [])).output
        for report in re.findall(r"`(runs/\S+\.(?:html|png))`", page):
            assert Path(report).exists()
        return " ".join(printed.split())

    return follow


def test_the_readmes_commands_run_at_tiny_size(follow):
    assert "I paid for express" in follow(README)
    assert Path("page.html").exists() and Path("service/serve.py").exists()


# The samples of output are from real models. What does not depend on the model must be printed here too.
@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("build-a-gpt", ["Chosen for", "Majority class"]),
        ("classify-your-text", ['Fill in the column "label" on the 30 rows marked "label".', "TF-IDF baseline"]),
        ("run-an-experiment", ["Pretraining helps", "Rotary positions beat learned ones"]),
    ],
)
def test_a_tutorials_commands_run_at_tiny_size(follow, name, phrases):
    page = (ROOT / f"docs/tutorials/{name}.md").read_text(encoding="utf-8")
    printed = follow(page)
    for phrase in phrases:
        assert phrase in page and phrase in printed
    for request in re.findall(r"^curl \S+/predict -d '(.*)'$", page, re.MULTILINE):
        with serving(Path("service")) as ask:
            assert {one["label"] for one in ask(request.encode())[1]} == {"billing", "delivery", "login"}
