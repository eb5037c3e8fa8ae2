"""Tables whose cells have types: Parquet, spreadsheets, and a list, a pandas DataFrame or a Dataset in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import ClassName, fold, plain_value
from gptcli.tables.header import RawRow, sample_rows, table_of_rows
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
    if column.type in (pyarrow.binary(), pyarrow.large_binary()):  # Some writers store text as bytes.
        with suppress(pyarrow.ArrowInvalid):  # An image stays bytes.
            column = column.cast(pyarrow.string())
    return column.to_pylist(maps_as_pydicts="lossy")


def open_workbook(path: Path, reading: Reading, header: Sequence[str] | None, expect: Sequence[str]) -> Table:
    """Open the first visible sheet that holds a table, or the one with the expected columns."""
    from python_calamine import CalamineError, SheetVisibleEnum, load_workbook

    try:
        with path.open("rb") as stream, load_workbook(stream) as workbook:
            visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = {name: _sheet_rows(path, workbook.get_sheet_by_name(name)) for name in visible}
    except (CalamineError, KeyError) as error:
        raise UsageError(f"{path} cannot be read as a workbook: {error}. Save it as xlsx or CSV.") from error
    samples = {name: sample for name, rows in sheets.items() if (sample := sample_rows(iter(rows)))}
    if not samples:
        raise UsageError(f"{path} is empty. It needs a header row and a row for each example.")
    expected = set(map(fold, expect))

    def rank(name: str) -> tuple[int, bool]:
        named = max(len(expected.intersection(row.filled)) for row in samples[name])
        return named, sum(len(row.filled) > 1 for row in samples[name]) > 2

    name = max(samples, key=rank)
    table = table_of_rows(path, sheets[name].__iter__, reading, header, expect, unit="row")
    if others := [other for other in samples if other != name]:
        table.note(f'{path}: read the sheet "{name}" and not {", ".join(others)}. To read another, save it on its own.')
    return table


def _sheet_rows(path: Path, sheet: Any) -> list[RawRow]:
    """Return a sheet's rows. A cell that is merged down over several rows is in each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    if sheet.merged_cell_ranges is None:  # calamine does not report those of ods
        with ZipFile(path) as archive:
            if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
                raise UsageError(f"{path} has merged cells, which cannot be read from ods. Save it as xlsx.")
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for cells in rows[top : bottom + 1]:
            cells[left : left + 1] = rows[top][left : left + 1]
    return [RawRow(number, list(map(_sheet_cell, cells))) for number, cells in enumerate(rows, 1)]


def _sheet_cell(cell: object) -> object:
    """Give an empty cell as None, and a whole number, which a sheet keeps as a float, as an int."""
    return None if cell == "" else int(cell) if isinstance(cell, float) and cell.is_integer() else cell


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
