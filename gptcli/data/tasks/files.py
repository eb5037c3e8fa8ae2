"""Find a task's files, as the publisher ships them, and read them as rows."""

import json
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock

from gptcli.data import builtin_text
from gptcli.data.tasks.recipe import FileSource, SplitSource
from gptcli.errors import UsageError
from gptcli.records import plain_name
from gptcli.system.files import cache_folder, file_fingerprint, refuse_lfs_pointer
from gptcli.system.windows import rename
from gptcli.tables import Row, Table, open_table
from gptcli.tables.text import open_text

_DEEPEST = 6
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def find_home(source: FileSource, root: Path, *, may_be_root: bool = True) -> Path | None:
    """Return the folder with the task's files: `root` whatever its name, one under it, or else one in an archive."""
    named, archives = _search(source, root)
    if may_be_root and (loose := _task_files(source, root)):
        if named and _task_files(source, named) != loose:
            raise UsageError(
                f"Both {root} and {named} hold files with the task's names. "
                "Move those that are not the task's, or name the inner folder with --data."
            )
        return root
    return named or next(filter(None, (find_home(source, _unpacked(archive)) for archive in archives)), None)


def _search(source: FileSource, root: Path) -> tuple[Path | None, list[Path]]:
    """Return the nearest folder with the task's name and files, and the task's archives that were met on the way."""
    archive_names = [f"{name.lower()}*" for name in source.archives]
    archives = [root] if root.is_file() else []
    level = [] if archives else [root]
    for _ in range(_DEEPEST):
        below = []
        for folder in level:
            is_named = source.folder is None or plain_name(folder.absolute().name) == plain_name(source.folder)
            if is_named and _task_files(source, folder):
                return folder, archives
            for entry in _entries(folder):
                if entry.is_dir():
                    below.append(Path(entry))
                elif _is_archive(entry.name) and any(fnmatch(entry.name.lower(), name) for name in archive_names):
                    archives.append(Path(entry))
        level = below
    return None, archives


def _task_files(source: FileSource, folder: Path) -> list[Path]:
    """Return the files of the first split that has any."""
    return next(filter(None, (files_of(folder, source.split(name)) for name in source.splits)), [])


def files_of(home: Path, split: SplitSource) -> list[Path]:
    if Path(split.name).is_absolute():
        return [Path(split.name)] if Path(split.name).exists() else []
    return sorted(home.glob(split.name)) or sorted(home.glob(split.name + ".gz"))


def open_files(source: FileSource, home: Path, split: SplitSource) -> Iterator[Table]:
    if source.reader == "python-docstrings":
        pairs = builtin_text.task_rows(split.name)
        rows = [Row(line, {"text": text, "label": label}) for line, (text, label) in enumerate(pairs, 1)]
        yield Table(Path("the built-in text"), ["text", "label"], rows.__iter__)
        return
    for path in files_of(home, split):
        if source.reader == "table":
            expect = [name for name in source.columns.texts if isinstance(name, str)]
            yield open_table(path, header=split.header, quotes=source.quotes, expect=expect)
        elif rows := list(_passage_rows(path) if source.reader == "passage-json" else _pronoun_rows(path)):
            yield Table(path, list(rows[0].cells), rows.__iter__)


def _passage_rows(path: Path) -> Iterator[Row]:
    """RACE's form: one JSON object with an article, and lists of its questions, options and answers."""
    try:
        with open_text(path) as file:
            passage = json.load(file)
        for question, options, answer in zip(passage["questions"], passage["options"], passage["answers"], strict=True):
            yield Row(1, {"article": passage["article"], "question": question, "options": options, "answer": answer})
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object with article, questions, options and answers.") from error


def _pronoun_rows(path: Path) -> Iterator[Row]:
    """DPRD's form: a sentence, its pronoun, the candidates and the answer on four lines, then a blank one."""
    with open_text(path) as file:
        text = file.read()
    for record in re.finditer(r"(?:^.*\S.*$\n?)+", text, re.MULTILINE):
        lines, line = record[0].strip().split("\n"), text.count("\n", 0, record.start()) + 1
        if len(lines) != 4:
            raise UsageError(f"{path}, line {line}: a record has {len(lines)} lines, not 4.")
        yield Row(
            line, {"sentence": lines[0], "pronoun": lines[1], "candidates": lines[2].split(","), "answer": lines[3]}
        )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX"))]
    except PermissionError:
        return []
    return sorted(entries, key=lambda entry: entry.name)


def _is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def _unpacked(archive: Path) -> Path:
    if not _is_archive(archive.name):
        raise UsageError(f"--data takes a folder or an archive, and {archive} is neither. For one file, use --train.")
    refuse_lfs_pointer(archive)
    folder = cache_folder("archives") / file_fingerprint(archive)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            scratch = folder.with_suffix(".partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                if zipfile.is_zipfile(archive):
                    with zipfile.ZipFile(archive) as members:
                        members.extractall(scratch)
                else:
                    with tarfile.open(archive) as entries:
                        entries.extractall(scratch, filter="data")  # nothing outside the folder, and no devices
            except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise UsageError(f"The archive {archive} is damaged or unsafe. Download it again.") from error
            rename(scratch, folder)
    return folder
