"""Labels in a table: read them, and tell when two spellings are one class."""

import ast
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from gptcli.data.tasks.examples import LabelForm, Layout
from gptcli.errors import UsageError
from gptcli.tables import Row, Table, cell_text, fold
from gptcli.tables.cells import excerpt, number_readings

log = logging.getLogger(__name__)

MAX_CLASSES = 1_000
_MISSING = {"#n/a", "n/a", "nan", "<na>", "null", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!", "\\n"}
_MISSING_AMONG_NUMBERS = {"na", "none", "?", "-"}  # among words, these may well be classes

_JOINER = re.compile(r"[,;|]")
BITS = {"0": 0, "1": 1, "false": 0, "true": 1}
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
        raise UsageError(f'{table.where(row)}: column "{column}" holds several values. Train with --multi-label.')
    if not (label := clean_text(cell)):
        raise table.bad(row, f'the label in column "{column}" is missing. Add it.')
    return label


def split_labels(cell: object, form: LabelForm = "list") -> list[str]:
    """Return the items of a list, of a list that was saved as text, or of names or ids joined by , ; or |."""
    if isinstance(cell, list | tuple):
        return list(filter(None, map(clean_text, cell)))
    text = clean_text(cell)
    if len(text) > 1 and text[0] + text[-1] in ("[]", "()", "{}"):
        if "," not in text:  # as NumPy writes an array
            return [
                next(filter(None, groups)) for groups in re.findall(r"""'([^']+)'|"([^"]+)"|([^\s'"]+)""", text[1:-1])
            ]
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return split_labels(list(ast.literal_eval(text)))
        text = text[1:-1]
    parts = text.split() if form == "words" else _JOINER.split(text)
    return [part.strip() for part in parts if part.strip()]


def label_set_reader(table: Table, layout: Layout) -> Callable[[Row], tuple[int, ...]]:
    """Return what reads a row's 0 or 1 for each label."""
    form = layout.multi_label or "list"
    columns = [table.column(name) for name in (layout.labels if form == "columns" else [layout.label_column])]
    keys = list(map(label_key, layout.labels))

    def read_bits(row: Row) -> tuple[int, ...]:
        cells = [row.cells[column] for column in columns]
        items = list(map(clean_text, cells)) if form == "columns" else " ".join(split_labels(cells[0])).split()
        bits = [bit for bit in map(as_bit, items) if bit is not None]
        if not len(bits) == len(items) == len(keys):
            raise table.bad(row, f"the labels are {excerpt(', '.join(items))}. Give a 0 or 1 for each of {len(keys)}.")
        return tuple(bits)

    def read_names(row: Row) -> tuple[int, ...]:
        given = set(map(label_key, split_labels(row.cells[columns[0]], form)))
        if unknown := sorted(given.difference(keys)):
            raise table.bad(row, f"the label {excerpt(unknown[0])} is not one of the training file's. Correct it.")
        return tuple(int(key in given) for key in keys)

    return read_bits if form in ("columns", "multi-hot") else read_names


def as_bit(item: str) -> int | None:
    return BITS.get(label_key(item.removesuffix(".")))


def count_labels(table: Table, column: str) -> dict[str, int]:
    counts = count_spellings(table, table.map(lambda row: read_label(table, row, column)))
    return without_missing(table, column, counts)


def find_missing(labels: Collection[str]) -> list[str]:
    """Return the labels that stand for no label, such as N/A."""
    words = {label_key(label) for label in labels if not number_readings(label)}
    signs = _MISSING | _MISSING_AMONG_NUMBERS if words <= _MISSING | _MISSING_AMONG_NUMBERS else _MISSING
    return [label for label in labels if label_key(label) in signs]


def without_missing(table: Table, column: str, counts: dict[str, int]) -> dict[str, int]:
    """Labels such as N/A are pointed out, or left out along with other bad rows."""
    missing = find_missing(counts)
    if table.reading.skip_bad_rows:
        return {label: count for label, count in counts.items() if label not in missing}
    if missing:
        log.warning(
            f'{table.path}: in column "{column}", {", ".join(missing)} look like missing labels, not classes. '
            "To leave those rows out, add --skip-bad-rows."
        )
    return counts


def count_spellings(table: Table, labels: Iterable[str]) -> dict[str, int]:
    """Count each class under its most common spelling, in sorted order. Stops once there are too many classes."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in labels:
        spellings[label_key(label)][label] += 1
        if len(spellings) > MAX_CLASSES:
            break
    if merged := [" and ".join(f'"{name}"' for name in names) for names in spellings.values() if len(names) > 1]:
        table.note(f"{table.path}: these spellings count as one class: {'; '.join(merged[:10])}.")
    return {spellings[key].most_common(1)[0][0]: spellings[key].total() for key in sorted(spellings, key=_order)}


def _order(key: str) -> tuple[bool, float, str]:
    """Numbers come first, by value, so that 10 follows 9."""
    readings = number_readings(key)
    return not readings, min(readings.values(), default=0.0), key
