"""Labels in a user's file: read them, and tell when two spellings are one class."""

import re
from collections import Counter, defaultdict

from gptcli.data.tables import Row, Table, cell_text, fold
from gptcli.data.tables.cells import number_readings
from gptcli.errors import UsageError

MAX_CLASSES = 1_000

_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]00?)?")


def clean_text(cell: object) -> str:
    """Return a cell's text with no outer spaces and with \\n line ends, so that it is the same however it was saved."""
    return cell_text(cell).replace("\r\n", "\n").replace("\r", "\n").strip()


def label_key(label: str) -> str:
    """Return the form in which labels are compared. "Good " is "good", and "1.0" is "1"."""
    key = fold(label)
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(key)) else key


def read_label(table: Table, row: Row, column: str) -> str:
    cell = row.cells[column]
    if isinstance(cell, list | dict):
        raise UsageError(f'{table.where(row)}: column "{column}" holds several values. Give each row one label.')
    if not (label := clean_text(cell)):
        raise UsageError(f'{table.where(row)}: the label in column "{column}" is missing. Add it, or remove the row.')
    return label


def count_labels(table: Table, column: str) -> dict[str, int]:
    """Count each class under its most common spelling, in sorted order. Stops once there are too many classes."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for row in table.rows():
        label = read_label(table, row, column)
        spellings[label_key(label)][label] += 1
        if len(spellings) > MAX_CLASSES:
            break
    return {spellings[key].most_common(1)[0][0]: spellings[key].total() for key in sorted(spellings, key=_order)}


def _order(key: str) -> tuple[bool, float, str]:
    """Numbers come first, by value, so that 10 follows 9."""
    readings = number_readings(key)
    return not readings, min(readings.values(), default=0.0), key
