"""Texts whose labels have no column: `__label__good some text`, `LOC:city some text`, or a folder for each class."""

import re
from collections.abc import Iterator
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.tables.table import Row, Table
from gptcli.tables.text import HOW_TO_NAME_AN_ENCODING, detect_encoding, open_text, read_lines, table_suffix

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+?)(?:\s*,\s+|[;|]\s+|,(?=__label__)|\s+|$)")
_LABEL_UP_TO_TAB = re.compile(r"__label__([^\t]+?)[ ,]*+(?:\t|$|(?=__label__))")
_CODED_LABEL = re.compile(r"^([+-]?\d{1,3}|[A-Z]+:\w+) ++(?![|;,@]+ )(?=[^\t]+$)")  # a mark there is a separator


def open_labelled_lines(path: Path, start: str, encoding: str | None) -> Table | None:
    """Open a file if the lines at its `start` have fastText's labels, or all begin with a code such as 1."""
    lines = list(filter(None, map(str.strip, start.split("\n")[:-1])))
    marked = [line for line in lines if _FASTTEXT_LABEL.search(line)]
    codes = [match[1] for line in lines if (match := _CODED_LABEL.match(line))]
    if 2 * len(marked) > len(lines) and (marked == lines or not table_suffix(path)):
        pattern = _LABEL_UP_TO_TAB if all("\t" in line for line in marked) else _FASTTEXT_LABEL
    elif len(codes) == len(lines) >= 10 and len(set(codes)) <= 0.6 * len(codes) and not table_suffix(path):
        pattern = _CODED_LABEL
    else:
        return None

    def rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, encoding), 1):
            line = line.strip().replace(",__label__", " __label__")
            labels = pattern.findall(line)
            label = labels if len(labels) > 1 else "".join(labels)
            yield Row(number, {"label": label, "text": pattern.sub("", line).strip()})

    return Table(path, ["label", "text"], rows, separator=" " if pattern is _CODED_LABEL else None)


def open_class_folders(path: Path, encoding: str | None) -> Table:
    names = sorted(file.relative_to(path) for file in path.glob("*/**/*") if file.is_file())
    classes = {name.parts[0] for name in names if len(name.parts) == 2}
    runs = {name.parts[0] for name in names if name.name == "run.json"} | ({"runs"} - classes)  # gptcli's own output
    names = [name for name in names if name.parts[0] not in runs and not any(map(_is_hidden, name.parts))]
    if not names or any(map(table_suffix, names)):
        raise UsageError(f"{path} does not hold a folder of text files for each class. Name such a folder, or a file.")
    if deep := next((name for name in names if len(name.parts) > 2), None):
        hint = f"Move it there or, if {path / deep.parts[0]} holds the classes, name that folder."
        raise UsageError(f"{path / deep} is not directly in a class's folder. {hint}")

    def rows() -> Iterator[Row]:
        for number, name in enumerate(names, 1):
            if not (found := encoding or detect_encoding(path / name)):
                yield Row(number, {}, str(name), "it is a binary file, not text.")
                continue
            if not (encoding or found.startswith("utf")):
                table.note(f"{path}: read a file as {found}. {HOW_TO_NAME_AN_ENCODING}")
            with open_text(path / name, found) as stream:
                yield Row(number, {"text": stream.read(), "label": name.parts[0]}, str(name))

    table = Table(path, ["text", "label"], rows, unit="file")
    return table


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")
