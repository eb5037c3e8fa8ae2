"""Read JSON Lines a line at a time, and a JSON array as a whole."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.tables.cells import fold
from gptcli.tables.table import Row, Table
from gptcli.tables.text import open_text, read_lines

_MAX_COLUMNS = 10_000
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHAPE = 'Write one object for each row, such as {"text": "...", "label": "..."}, one to a line or in an array.'


def open_json(path: Path, start: str, encoding: str | None) -> Table:
    """Open a file whose first characters are `start`. It is read through once, as any object may bring a new key."""
    is_array = start.lstrip().startswith("[")
    read = _read_array(path, encoding).__iter__ if is_array else partial(_read_lines, path, encoding)
    keys: dict[str, None] = {}
    for row in read():
        keys |= dict.fromkeys(row.cells)
        if len(keys) > _MAX_COLUMNS:
            raise UsageError(f"{path} has more than {_MAX_COLUMNS:,} different keys. {_SHAPE}")
    if not keys:
        broken = next((f"{path}, line {row.line}: {row.fault}" for row in read() if row.fault), None)
        raise UsageError(broken or f"{path} is empty. {_SHAPE}")
    first_spellings: dict[str, str] = {}  # "Text" in one row is the "text" of another.
    column_of = {key: first_spellings.setdefault(fold(key), key.strip()) for key in keys}
    columns = list(first_spellings.values())

    def rows() -> Iterator[Row]:
        for row in read():
            named = {column_of[key]: cell for key, cell in row.cells.items()}
            clash = "two keys differ only in case or spaces. Rename one." if len(named) < len(row.cells) else None
            yield Row(row.line, dict.fromkeys(columns) | named, fault=row.fault or clash)

    return Table(path, columns, rows, unit="item" if is_array else "line", spells_out_rows=True)


def _read_array(path: Path, encoding: str | None) -> list[Row]:
    with open_text(path, encoding) as stream:
        text = stream.read()
    try:
        return [_row_of(number, value) for number, value in enumerate(json.loads(text), 1)]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). {_SHAPE}") from error


def _read_lines(path: Path, encoding: str | None) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            if line := line.lstrip("\ufeff").strip():
                yield _row_of(number, json.loads(line), may_have_escapes="\\ud" in line or "\\uD" in line)
        except (ValueError, RecursionError) as error:
            yield Row(number, {}, fault=f"this is not valid JSON ({getattr(error, 'msg', error)}). {_SHAPE}")


def _row_of(number: int, value: object, *, may_have_escapes: bool = True) -> Row:
    if not isinstance(value, dict):
        return Row(number, {}, fault=f"this is not a JSON object. {_SHAPE}")
    if may_have_escapes and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return Row(number, {}, fault="a text holds half of a character (a lone \\ud800 to \\udfff escape).")
    return Row(number, value)
