"""Write a table as CSV, TSV, JSON Lines, Parquet or xlsx, a row at a time. The file appears once it is complete."""

import json
import math
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TextIO, TypeVar

from gptcli.errors import UsageError
from gptcli.system.files import replacing
from gptcli.tables.cells import FORMULA_START, cell_text, number_readings
from gptcli.tables.delimited import has_stray_quotes

T = TypeVar("T")
WriteRow = Callable[[Sequence[object]], None]

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_ROWS_IN_A_PARQUET_GROUP = 10_000
_MAX_XLSX_ROWS, _MAX_XLSX_CHARACTERS = 1_048_576, 32_767
_NOT_XML = re.compile(r"[\0-\x08\x0b-\x1f]|_(?=x[0-9A-Fa-f]{4}_)")  # xlsx spells these as _x000D_


@contextmanager
def write_table(path: Path, columns: Sequence[str], csv_separator: str | None = None) -> Iterator[WriteRow]:
    """Yield a function that writes one row, given in the order of `columns`. The suffix of `path` sets the type."""
    if len(set(columns)) < len(columns):
        raise UsageError(f"{path} would have two columns of one name, among: {', '.join(columns)}. Rename one.")
    suffix = path.suffix.lower()
    separator = ";" if (suffix, csv_separator) == (".csv", ";") else _SEPARATORS.get(suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        if suffix in (".parquet", ".xlsx"):
            with (_parquet_writer if suffix == ".parquet" else _xlsx_writer)(scratch, columns) as write:
                yield write
        else:
            # JSON can spell half a surrogate pair, which UTF-8 cannot.
            with scratch.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield _delimited_writer(path, file, columns, separator) if separator else _json_writer(file, columns)


def in_batches(
    rows: Iterable[T], cells_of: Callable[[T], Iterable[object]], most_rows: int, most_chars: int = 1_000_000
) -> Iterator[list[T]]:
    """A batch also ends once it has `most_chars` characters, so that long texts take no more memory than short ones."""
    batch, chars = [], 0
    for row in rows:
        batch.append(row)
        chars += sum(len(cell_text(cell)) for cell in cells_of(row))
        if len(batch) == most_rows or chars >= most_chars:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


@contextmanager
def _xlsx_writer(path: Path, columns: Sequence[str]) -> Iterator[WriteRow]:
    """Write numbers and dates as such, and everything else as text, which is never taken for a formula."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook, numbers = Workbook(write_only=True), count(1)
    sheet = workbook.create_sheet()

    def as_cell(value: Any) -> object:
        is_number = isinstance(value, int | float) and abs(value) < 1e15  # A sheet would round a longer one.
        if value is None or is_number or (isinstance(value, date) and not getattr(value, "tzinfo", None)):
            return value
        text = _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", cell_text(value))
        if len(text) > _MAX_XLSX_CHARACTERS:
            raise UsageError(f"An xlsx cell holds at most {_MAX_XLSX_CHARACTERS:,} characters. Write .csv or .jsonl.")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"
        return cell

    def write(cells: Sequence[object]) -> None:
        if next(numbers) > _MAX_XLSX_ROWS:
            raise UsageError(f"An xlsx sheet holds at most {_MAX_XLSX_ROWS:,} rows. Write .csv or .jsonl.")
        sheet.append(list(map(as_cell, cells)))

    try:
        write(columns)
        yield write
    finally:
        workbook.save(path)  # This also removes openpyxl's temporary file.


@contextmanager
def _parquet_writer(path: Path, columns: Sequence[str]) -> Iterator[WriteRow]:
    """A column's type is known only after its last cell, so the rows wait in a temporary file until then."""
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    types, total = [pyarrow.null()] * len(columns), 0

    def write(cells: Sequence[object]) -> None:
        nonlocal types, total
        types = [_type_that_holds(cell, so_far) for cell, so_far in zip(cells, types, strict=True)]
        pickle.dump(cells, waiting)
        total += 1

    with TemporaryFile(dir=path.parent) as waiting:
        yield write
        waiting.seek(0)
        rows = (pickle.load(waiting) for _ in range(total))
        schema = pyarrow.schema(zip(columns, types, strict=True))
        with path.open("xb") as file, ParquetWriter(file, schema) as parquet:
            for batch in in_batches(rows, iter, _ROWS_IN_A_PARQUET_GROUP):
                arrays = list(map(_parquet_column, zip(*batch, strict=True), types))
                parquet.write_batch(pyarrow.record_batch(arrays, schema))


def _type_that_holds(cell: object, so_far: Any) -> Any:
    """Whole numbers and fractions make a column of fractions. Cells with no type in common make one of text."""
    import pyarrow

    with suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
        schemas = [pyarrow.schema({"cell": kind}) for kind in (so_far, pyarrow.scalar(cell).type)]
        (both,) = pyarrow.unify_schemas(schemas, promote_options="permissive").types
        if "struct<>" not in str(both):  # Parquet cannot hold an object without keys
            return both
    return pyarrow.string()


def _parquet_column(cells: Sequence[object], kind: Any) -> Any:
    import pyarrow

    if kind == pyarrow.string():
        cells = [None if cell is None else cell_text(cell).encode(errors="backslashreplace") for cell in cells]
    return pyarrow.array(cells, kind)


def _json_writer(stream: TextIO, columns: Sequence[str]) -> WriteRow:
    def write(cells: Sequence[object]) -> None:
        row = _without_nan(dict(zip(columns, cells, strict=True)))
        stream.write(json.dumps(row, ensure_ascii=False, default=cell_text) + "\n")

    return write


def _without_nan(value: object) -> object:
    """JSON has no word for NaN or infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    return (cell_text(value) or None) if isinstance(value, float) and not math.isfinite(value) else value


def _delimited_writer(path: Path, stream: TextIO, columns: Sequence[str], separator: str) -> WriteRow:
    # A spreadsheet set to split on semicolons or tabs would start a new cell, perhaps a formula, at a bare one.
    needs_quotes = re.compile(r'[\t"\r\n]|^ ' if separator == "\t" else r'[,;\t"\r\n]|^ ')

    def write(cells: Sequence[object]) -> None:
        texts = [_make_inert(cell_text(cell)) for _, cell in zip(columns, cells, strict=True)]
        fields = ['"' + text.replace('"', '""') + '"' if needs_quotes.search(text) else text for text in texts]
        row = separator.join(fields) or '""'
        if separator == "\t" and has_stray_quotes(re.split("[\r\n]", row), separator, len(columns), len(columns)):
            raise UsageError(f"A text with a tab and a line break would be two rows in {path}. Write .csv or .jsonl.")
        stream.write(row + "\n")

    write(columns)
    return write


def _make_inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Numbers stay as they are."""
    return f"'{text}" if FORMULA_START.match(text) and not number_readings(text) else text
