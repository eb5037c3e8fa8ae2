"""Texts whose labels have no column: `__label__good some text`, `LOC:city some text`, or a folder for each class."""

import re
from collections.abc import Iterator
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import MAX_FIELD_CHARACTERS
from gptcli.tables.table import Row, Table
from gptcli.tables.text import detect_encoding, open_text, table_suffix

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+?)(?:\s*,\s+|[;|]\s+|,(?=__label__)|\s+|$)")
_LABEL_UP_TO_TAB = re.compile(r"__label__([^\t]+?)[ ,]*+(?:\t|$|(?=__label__))")
_CODED_LABEL = re.compile(r"([+-]?\d{1,3}|[A-Z]+:\w+) ++(?![|;,@]+ )(?=[^\t]+$)")  # a mark there is a separator
_FEWEST_LINES = 10
_SAMPLE_LINES = 100
_START_CHARACTERS = 4_096


def label_pattern(path: Path, reading: Reading) -> re.Pattern[str] | None:
    """Return what finds the labels, if the first lines of a file have them in a form that no text begins with."""
    with open_text(path, reading.encoding) as stream:
        starts = [stream.readline(MAX_FIELD_CHARACTERS)[:_START_CHARACTERS] for _ in range(_SAMPLE_LINES)]
    lines = list(filter(None, map(str.strip, starts)))
    if table_suffix(path):  # so it is a table, unless it has nothing but fastText's labels and a text
        is_fasttext = all(_FASTTEXT_LABEL.match(line) and line.count("\t") < 2 for line in lines)
        return _fasttext_pattern(lines) if lines and is_fasttext and not reading.no_header else None
    if 2 * sum(bool(_FASTTEXT_LABEL.search(line)) for line in lines) > len(lines):
        return _fasttext_pattern(lines)
    codes = [match[1] for line in lines if (match := _CODED_LABEL.match(line))]
    is_coded = len(codes) == len(lines) >= _FEWEST_LINES and len(set(codes)) <= len(codes) * 0.6
    return re.compile(f"^{_CODED_LABEL.pattern}") if is_coded else None


def _fasttext_pattern(lines: list[str]) -> re.Pattern[str]:
    """A label may hold spaces if a tab sets it off. Unlike the start of a text, it then comes again in other lines."""
    labels = [label for line in lines if "\t" in line for label in _LABEL_UP_TO_TAB.findall(line)]
    spaced = [label for label in labels if " " in label]
    has_tabs = sum("\t" in line for line in lines) > 0.9 * len(lines)
    return _LABEL_UP_TO_TAB if has_tabs and len(set(spaced)) < 0.9 * len(spaced) else _FASTTEXT_LABEL


def open_labelled_lines(path: Path, reading: Reading, pattern: re.Pattern[str]) -> Table:
    def rows() -> Iterator[Row]:
        with open_text(path, reading.encoding) as stream:
            for number, line in enumerate(map(str.strip, stream), 1):
                line = line.replace(",__label__", " __label__")
                labels = pattern.findall(line)
                label = labels if len(labels) > 1 else "".join(labels)
                yield Row(number, {"label": label, "text": pattern.sub("", line).strip()})

    return Table(path, ["label", "text"], rows, has_guessed_labels="__label__" not in pattern.pattern)


def open_class_folders(path: Path, reading: Reading) -> Table:
    names = sorted(file.relative_to(path) for file in path.glob("*/**/*") if file.is_file())
    names = [name for name in names if not any(map(_is_hidden, name.parts))]
    if not names or any(map(table_suffix, names)):
        raise UsageError(f"{path} does not hold a folder of text files for each class. Name such a folder, or a file.")
    if deep := next((name for name in names if len(name.parts) > 2), None):
        raise UsageError(
            f"{path / deep} is not directly in a class's folder. Move it there or, "
            f"if {path / deep.parts[0]} holds the classes, name that folder."
        )

    def rows() -> Iterator[Row]:
        for number, name in enumerate(names, 1):
            if not (encoding := reading.encoding or detect_encoding(path / name)):
                yield Row(number, {}, str(name), "it is a binary file, not text.")
                continue
            if not reading.encoding and not encoding.startswith("utf"):
                table.note(f"{path}: read some files as {encoding}. If letters come out wrong, name the --encoding.")
            with open_text(path / name, encoding) as stream:
                text = stream.read()
            yield Row(number, {"text": text, "label": name.parts[0]}, str(name))

    table = Table(path, ["text", "label"], rows, unit="file")
    return table


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")
