"""Excel workbooks, read a row at a time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import fold
from gptcli.tables.header import RawRow, numbered_columns, sample_rows, table_of_rows
from gptcli.tables.table import Table


def open_xlsx(path: Path, reading: Reading, header: Sequence[str] | None, expect: Sequence[str]) -> Table:
    """Open the first visible sheet that holds a table, or the one with the expected columns."""
    with _open(path) as workbook:
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet.title: sample for sheet in sheets if (sample := sample_rows(_read_rows(path, sheet)))}
    if not samples:
        raise UsageError(f"{path} is empty. It needs a header row and a row for each example.")
    expected = set(map(fold, expect))

    def rank(name: str) -> tuple[int, bool]:
        named = max(len(expected.intersection(row.filled)) for row in samples[name])
        return named, sum(len(row.filled) > 1 for row in samples[name]) > 2

    name = max(samples, key=rank)

    def read() -> Iterator[RawRow]:
        with _open(path) as workbook:
            yield from _read_rows(path, workbook[name])

    header = numbered_columns(samples[name]) if reading.no_header else header
    table = table_of_rows(path, read, samples[name], header, expect)
    if others := [other for other in samples if other != name]:
        table.note(f'{path}: read the sheet "{name}" and not {", ".join(others)}. To read another, save it on its own.')
    return table


@contextmanager
def _open(path: Path, *, formula_results: bool = False) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with path.open("rb") as stream:
            with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions, not cells.
                workbook = load_workbook(stream, read_only=True, data_only=formula_results)
            with closing(workbook):
                yield workbook
    except UsageError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise UsageError(f"{path} cannot be read as an xlsx workbook: {error}. Save it as xlsx or CSV.") from error


def _read_rows(path: Path, sheet: Any) -> Iterator[RawRow]:
    results = enumerate(_read_results(path, sheet.title), 1)  # Opened only if a formula turns up.
    for number, cells in enumerate(_iterate(sheet), 1):
        values = [cell.value for cell in cells]
        if any(cell.data_type == "f" for cell in cells):
            saved = next(row for position, row in results if position == number)
            # A "formula" that no spreadsheet has ever computed is a text that starts with "=".
            values = [
                value if result.value is None and result.data_type == "n" else result.value
                for value, result in zip(values, saved, strict=True)
            ]
        yield RawRow(number, [value.replace("_x000D_", "\r") if isinstance(value, str) else value for value in values])


def _read_results(path: Path, name: str) -> Iterator[Any]:
    with _open(path, formula_results=True) as workbook:
        yield from _iterate(workbook[name])


def _iterate(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
    return sheet.iter_rows()
