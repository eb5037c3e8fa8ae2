"""Detect a file's type, from its content first and its suffix second, and open it with the reader of that type."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.delimited import open_delimited
from gptcli.tables.json_objects import open_json
from gptcli.tables.labelled_texts import open_class_folders, open_labelled_lines
from gptcli.tables.table import Table
from gptcli.tables.text import HOW_TO_NAME_AN_ENCODING, content_suffix, guessed_code_page, open_binary, open_text
from gptcli.tables.typed import open_in_memory, open_parquet, open_workbook

Rows = str | Path | Iterable[Any]  # a file, a folder of classes, a list, a DataFrame or a Dataset
START_OF_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def open_table(
    source: Rows,
    reading: Reading = Reading(),
    *,
    header: Sequence[str] | None = None,
    quotes: Literal["auto", "text"] = "auto",
    expect: Sequence[str] = (),
) -> Table:
    """Open a CSV, TSV, JSON, JSON Lines, Parquet, xlsx, xls or ods file. The text types may be compressed.

    Args:
        header: The column names of a file that has no header row.
        quotes: With "text", a TSV is split on tabs and its quote marks are kept, as GLUE needs.
        expect: Column names that the caller knows, which help to find the header below a title.
    """
    if isinstance(source, str | os.PathLike):
        table = _open_file(Path(source), reading, header, quotes == "text", expect)
        table.reading = reading
    else:
        table = open_in_memory(source, reading)
    # These are no errors, because the same flags serve every file of a run.
    unused = {
        "--separator": reading.separator and not table.separator,
        "--no-header": reading.no_header and table.columns[:1] != ["1"],
        "--encoding": reading.encoding and table.unit == "row",
    }
    table.notes += [f"{table.path}: {flag} does not apply to this type of data." for flag in unused if unused[flag]]
    return table


def _open_file(
    path: Path, reading: Reading, header: Sequence[str] | None, quotes_are_text: bool, expect: Sequence[str]
) -> Table:
    if path.is_dir():
        return open_class_folders(path, reading.encoding)
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file. Name a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.")
    with open_binary(path) as file:
        signature = file.read(4)
    if signature == b"PAR1":
        return open_parquet(path)
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):  # a zip file, or xls
        return open_workbook(path, reading, header, expect)
    suffix = content_suffix(path)
    if suffix in (".yml", ".yaml", ".toml", ".xml", ".html", ".arff") and not reading.separator:
        raise UsageError(f"{path} is a {suffix} file, which is not a table. Save its rows as CSV or JSON Lines.")
    with open_text(path, reading.encoding) as stream:
        start = stream.read(65_536)
    if suffix in (".json", ".jsonl", ".ndjson") or (START_OF_JSON.match(start) and not header):
        table = open_json(path, start, reading.encoding)
    elif not (header or reading.separator) and (lines := open_labelled_lines(path, start, reading.encoding)):
        table = lines
    else:
        table = open_delimited(path, start, reading, header, quotes_are_text, expect)
    if not reading.encoding and (code_page := guessed_code_page(path)):
        table.note(f"{path}: read as {code_page}. {HOW_TO_NAME_AN_ENCODING}")
    return table
