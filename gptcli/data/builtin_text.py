"""The English prose that ships with Python, and a task made from it: which package is this paragraph from?"""

import ast
import hashlib
import re
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from gptcli.errors import UsageError

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")
_SPLIT_SIZES = {"dev": 40, "train": 20}  # for each package
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_TASK_WORDS = range(10, 80)


def corpus_documents() -> list[str]:
    """Return one document for each module or help topic, without the paragraphs that the task is scored on."""
    scored = {text for text, _ in task_rows("dev")}
    documents = [[text for text in paragraphs if not any(held in text for held in scored)] for _, paragraphs in _all()]
    return ["\n".join(paragraphs) for paragraphs in documents if paragraphs]


def task_rows(split: str) -> list[tuple[str, str]]:
    """Return (paragraph, package) pairs. A paragraph's hash decides its split."""
    rows = []
    for package in PACKAGES:
        texts = [text for owner, paragraphs in _all() if owner == package for text in paragraphs]
        texts = [text for text in texts if len(text.split()) in _TASK_WORDS]
        texts.sort(key=lambda text: hashlib.sha256(text.encode()).digest())
        if len(texts) < sum(_SPLIT_SIZES.values()):
            raise UsageError(f"This Python lacks the source of its {package} package, which the built-in text needs.")
        start = 0 if split == "dev" else _SPLIT_SIZES["dev"]
        rows += [(text, package) for text in texts[start : start + _SPLIT_SIZES[split]]]
    return rows


@cache
def _all() -> list[tuple[str, list[str]]]:
    """Return (package, paragraphs) for every source of prose, with no paragraph twice."""
    from pydoc_data.topics import topics

    root = Path(sysconfig.get_path("stdlib"))
    folders = [path for path in root.iterdir() if path.is_dir() and path.name not in _SKIPPED_FOLDERS]
    modules = [*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    sources = [
        (path.relative_to(root).parts[0], "\n\n".join(_docstrings(path)))
        for path in sorted(modules)
        if not _SKIPPED_FOLDERS.intersection(path.relative_to(root).parts)
    ]
    sources += [("pydoc_data", text) for _, text in sorted(topics.items())]
    seen: set[str] = set()
    result = []
    for owner, text in sources:
        paragraphs = [paragraph for paragraph in dict.fromkeys(_prose(text)) if paragraph not in seen]
        seen.update(paragraphs)
        result.append((owner, paragraphs))
    return result


def _docstrings(path: Path) -> Iterator[str]:
    try:
        with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
            nodes: list[ast.AST] = [ast.parse(file.read())]
    except (SyntaxError, UnicodeError):
        return
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield ast.get_docstring(node) or ""
            nodes += reversed(node.body)


def _prose(text: str) -> Iterator[str]:
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        is_wordy = len(words) >= 4 and sum(word.strip(".,;:()'\"*").isalpha() for word in words) >= 0.7 * len(words)
        if is_wordy and ">>>" not in paragraph and paragraph.isascii():
            yield " ".join(words)
