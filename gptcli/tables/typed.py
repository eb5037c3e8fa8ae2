"""Tables whose cells have types: Parquet, and a list, a pandas DataFrame or a `datasets.Dataset` in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import ClassName, plain_value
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
    # Some writers store text as plain bytes.
    return [cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell for cell in column.to_pylist()]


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
