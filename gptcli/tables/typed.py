"""Tables whose cells have types: Parquet, xlsx, and a list, a pandas DataFrame or a Dataset in memory."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import ClassName, fold, plain_value
from gptcli.tables.header import RawRow, numbered_columns, sample_rows, table_of_rows
from gptcli.tables.table import Row, Table


def open_parquet(path: Path) -> Table:
    with _parquet_file(path) as file:
        columns = [name.strip() for name in file.schema_arrow.names]
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    names = {column: found for column in columns if (found := _class_names(features.get(column)))}
    if len(set(columns)) < len(columns):
        raise UsageError(f"{path} has two columns of the same name, among: {', '.join(columns)}. Rename one.")

    def rows() -> Iterator[Row]:
        with _parquet_file(path) as file:
            batches = file.iter_batches(batch_size=1_024, use_threads=False)
            values = (cells for batch in batches for cells in zip(*map(_parquet_cells, batch.columns), strict=True))
            for number, cells in enumerate(values, 1):
                row = dict(zip(columns, cells, strict=True))
                yield Row(number, row | {column: _name_classes(row[column], names[column]) for column in names})

    return Table(path, columns, rows, unit="row", spells_out_rows=True)


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # Unless it is buffered, a whole row group is read at once, and that may be the whole file.
        with path.open("rb") as stream, ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error} Export it again.") from error


def _parquet_cells(column: Any) -> list[object]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):  # By way of text, 0.1 stays 0.1 and not 0.10000000149.
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    return list(map(_decoded, column.to_pylist(maps_as_pydicts="lossy")))


def _decoded(cell: object) -> object:
    """Some writers store text as plain bytes. What is not UTF-8, such as an image, stays bytes."""
    if isinstance(cell, list):
        return list(map(_decoded, cell))
    if isinstance(cell, bytes):
        with suppress(UnicodeError):
            return cell.decode()
    return cell


def open_xlsx(path: Path, reading: Reading, header: Sequence[str] | None, expect: Sequence[str]) -> Table:
    """Open the first visible sheet that holds a table, or the one with the expected columns."""
    with _workbook(path) as workbook:
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet.title: sample for sheet in sheets if (sample := sample_rows(_sheet_rows(path, sheet)))}
    if not samples:
        raise UsageError(f"{path} is empty. It needs a header row and a row for each example.")
    expected = set(map(fold, expect))

    def rank(name: str) -> tuple[int, bool]:
        named = max(len(expected.intersection(row.filled)) for row in samples[name])
        return named, sum(len(row.filled) > 1 for row in samples[name]) > 2

    name = max(samples, key=rank)

    def read() -> Iterator[RawRow]:
        with _workbook(path) as workbook:
            yield from _sheet_rows(path, workbook[name])

    header = numbered_columns(samples[name]) if reading.no_header else header
    table = table_of_rows(path, read, samples[name], header, expect)
    if others := [other for other in samples if other != name]:
        table.note(f'{path}: read the sheet "{name}" and not {", ".join(others)}. To read another, save it on its own.')
    return table


@contextmanager
def _workbook(path: Path, *, formula_results: bool = False) -> Iterator[Any]:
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


def _sheet_rows(path: Path, sheet: Any) -> Iterator[RawRow]:
    results = enumerate(_formula_results(path, sheet.title), 1)  # Opened only if a formula turns up.
    for number, cells in enumerate(_sheet_cells(sheet), 1):
        values = [cell.value for cell in cells]
        if any(cell.data_type == "f" for cell in cells):
            saved = next(row for position, row in results if position == number)
            # A "formula" that no spreadsheet has ever computed is a text that starts with "=".
            values = [
                value if result.value is None and result.data_type == "n" else result.value
                for value, result in zip(values, saved, strict=True)
            ]
        yield RawRow(number, [value.replace("_x000D_", "\r") if isinstance(value, str) else value for value in values])


def _formula_results(path: Path, name: str) -> Iterator[Any]:
    with _workbook(path, formula_results=True) as workbook:
        yield from _sheet_cells(workbook[name])


def _sheet_cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs record too small a size, which would hide rows.
    return sheet.iter_rows()


def open_in_memory(data: Any, reading: Reading) -> Table:
    """A list holds texts, dicts, or tuples, whose columns are named 1, 2 and so on. Every item is a row."""
    names: dict[str, list[str]] = {}
    if hasattr(data, "features") and hasattr(data, "to_list"):
        names = {name: found for name, feature in data.features.to_dict().items() if (found := _class_names(feature))}
        data = data.to_list()
    elif hasattr(data, "columns") and hasattr(data, "notna"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UsageError(f"Give a file, a list of rows, a DataFrame or a Dataset, not a {type(data).__name__}.")
    items = list(map(plain_value, data))
    if not items:
        raise UsageError("There are no rows.")
    records = list(map(_cells, items))
    columns = list(dict.fromkeys(name for record in records for name in record))

    def rows() -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            named = {name: _name_classes(record[name], names[name]) for name in names}
            yield Row(number, dict.fromkeys(columns) | record | named)

    reading = reading.model_copy(update={"no_header": isinstance(items[0], list)})
    return Table(Path("data"), columns, rows, unit="row", reading=reading, keeps_blank_rows=True)


def _cells(item: object) -> dict[str, object]:
    if isinstance(item, list):
        return {str(number): cell for number, cell in enumerate(item, 1)}
    return item if isinstance(item, dict) else {"text": item}


def _name_classes(cell: object, names: list[str]) -> object:
    """Turn a class number, or a list of them, into names. A number without one, such as -1, is a missing label."""
    if isinstance(cell, list):
        return [_name_classes(number, names) for number in cell]
    if not isinstance(cell, int):
        return cell
    name = ClassName(names[cell] if 0 <= cell < len(names) else "")
    name.number = cell
    return name


def _class_names(feature: Any) -> list[str]:
    """Return the names in a column's description, as the `datasets` library writes it."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    return feature.get("names", []) if feature.get("_type") == "ClassLabel" else _class_names(feature.get("feature"))
