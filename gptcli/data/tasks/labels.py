"""Labels in a table: read them, and tell when two spellings are one class."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from gptcli.data.tasks.examples import Schema
from gptcli.errors import UsageError
from gptcli.tables import Row, Table, cell_text, fold
from gptcli.tables.cells import FORMULA_START, excerpt, is_bracketed, number_readings, parse_cell

MAX_CLASSES = 1_000
LABEL_SHAPES = "Labels are a name, a list of names, a list of 0s and 1s, or an object of 0s and 1s."
_MISSING = {"#n/a", "n/a", "nan", "<na>", "null", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!", "\\n"}
_MISSING_AMONG_NUMBERS = {"na", "none", "?", "-"}  # among words, these may well be classes

JOINER = re.compile(r"[,;|\n]")
_FRACTION = re.compile(r"-?0?\.\d*[1-9]\d*")
_RANGE = re.compile(r"[\[(](-?\d+\.?\d*), ?(-?\d+\.?\d*)[\])]")
_ZERO_DECIMALS = re.compile(r"(?<=\d)(\.0*)?([eE][+-]?0+)?$")  # NumPy writes 1. and 1.000e+00
_BITS = {"0": 0, "1": 1, "false": 0, "true": 1}
_UNIT = re.compile(r"[a-z][A-Z]")  # mW is not MW
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]00?)?")


def clean_text(cell: object) -> str:
    """Return a cell's text with no outer spaces and with \\n line ends, so that it is the same however it was saved."""
    return cell_text(cell).replace("\r\n", "\n").replace("\r", "\n").strip()


def label_key(label: str) -> str:
    """Return the form in which labels are compared. "Good " is "good" and "1.0" is "1", but "mW" keeps its case."""
    key = label if _UNIT.fullmatch(label) else fold(label)
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(key)) else key


def read_label(table: Table, row: Row, column: str) -> str:
    if isinstance(row.cells[column], bytes):
        raise table.bad(row, f'column "{column}" holds bytes. Decode them.')
    return clean_text(row.cells[column])


def label_positions(names: Sequence[str]) -> dict[str, int]:
    """Return each label's position by its key. In a spreadsheet's CSV file, +ve may have become '+ve."""
    keys = list(map(label_key, names))
    with_apostrophe = {f"'{key}": position for position, key in enumerate(keys) if FORMULA_START.match(key)}
    # Where only one of mW and MW is a class, the other is a spelling of it.
    pairs = [(key.lower(), position) for position, key in enumerate(keys) if len(key) == 2]
    other_cases = {spelling: position for key, position in pairs for spelling in (key, key[0] + key[1].upper())}
    return with_apostrophe | other_cases | {key: position for position, key in enumerate(keys)}


def is_structure(cell: object) -> bool:
    """Match a list or an object, saved as text or not, but not a range such as [18, 25], which can name a class."""
    ends = _RANGE.fullmatch(cell.strip()) if isinstance(cell, str) else None
    is_range = ends is not None and float(ends[1]) < float(ends[2])
    return isinstance(parse_cell(cell), list | dict) and not is_range


def split_text(text: str, separator: str | None) -> list[str]:
    text = text[1:-1] if is_bracketed(text) else text
    parts = JOINER.split(text) if separator is None else text.split(None if separator == " " else separator)
    return [part.strip() for part in parts if part.strip()]


def label_items(cell: object, separator: str | None = None) -> list[str] | None:
    """Return the names, or the 0s and 1s, that a cell lists. None means that it holds something else."""
    value = parse_cell(cell)
    if isinstance(value, dict):
        bits = {name.strip(): as_bit(clean_text(bit)) for name, bit in value.items()}
        if 0 not in bits.values():  # Parquet fills in the keys that a row lacks. Beside a 0, a gap is no 0.
            bits = {name.strip(): bits[name.strip()] for name, bit in value.items() if bit is not None}
        return None if None in bits.values() else [name for name, bit in bits.items() if bit]
    if not isinstance(value, list):
        items = split_text(clean_text(value), separator)
        return None if isinstance(value, bytes) or any(map(_FRACTION.fullmatch, items)) else items
    filled = [item for item in value if clean_text(item)]
    are_names = all(isinstance(item, str) and not _FRACTION.fullmatch(item) for item in filled)
    are_whole_numbers = all(isinstance(item, int | float) and item % 1 == 0 for item in filled)
    return list(map(clean_text, filled)) if are_names or are_whole_numbers else None


def read_items(table: Table, row: Row, column: str, separator: str | None) -> list[str]:
    if (items := label_items(row.cells[column], separator)) is None:
        raise table.bad(row, f'column "{column}" holds {excerpt(cell_text(row.cells[column]))}. {LABEL_SHAPES}')
    return items


def label_set_reader(table: Table, schema: Schema) -> Callable[[Row], tuple[int, ...]]:
    """Return what reads a row's 0 or 1 for each label."""
    form, count, positions = schema.multi_label, len(schema.labels), label_positions(schema.labels)
    columns = [table.column(name, "--label-column") for name in schema.columns_with_labels]
    separator = " " if form == "words" else schema.label_separator

    def to_bits(row: Row, items: list[str]) -> tuple[int, ...]:
        bits = [bit for bit in map(as_bit, items) if bit is not None]
        if not len(bits) == len(items) == count:
            place = ", ".join(f'"{name}"' for name, item in zip(columns, items, strict=False) if as_bit(item) is None)
            cause = f"the labels are {excerpt(', '.join(items))}. Give a 0 or 1"
            raise table.bad(row, f"{cause} in {place}." if len(columns) > 1 else f"{cause} for each of {count}.")
        return tuple(bits)

    def read(row: Row) -> tuple[int, ...]:
        if len(columns) > 1:
            return to_bits(row, [clean_text(row.cells[column]) for column in columns])
        items = read_items(table, row, columns[0], separator)
        is_one_hot = not form and len(items) == count and None not in map(as_bit, items)
        if form == "multi-hot" or is_one_hot:
            return to_bits(row, " ".join(items).split())
        if unknown := [item for item in items if label_key(item) not in positions]:
            raise unknown_label(table, row, unknown[0], schema.labels)
        given = {positions[label_key(item)] for item in items}
        return tuple(int(position in given) for position in range(count))

    return read


def unknown_label(table: Table, row: Row, label: str, names: Sequence[str]) -> UsageError:
    return table.bad(row, f"the label {excerpt(label)} is not one of the task's: {first_of(names, 20)}.")


def first_of(names: Sequence[str], count: int) -> str:
    return ", ".join([*names[:count], "..."] if len(names) > count else names)


def as_bit(item: str) -> int | None:
    return _BITS.get(label_key(_ZERO_DECIMALS.sub("", item)))


def count_labels(table: Table, column: str) -> dict[str, int]:
    counts = count_spellings(table, filter(None, table.map(lambda row: read_label(table, row, column))))
    return without_missing(table, column, counts)


def find_missing(labels: Collection[str]) -> list[str]:
    """Return the labels that stand for no label, such as N/A. R's NA does too, unless it is one code among others."""
    words = {label_key(label) for label in labels if not number_readings(label)}
    signs = _MISSING | _MISSING_AMONG_NUMBERS if words <= _MISSING | _MISSING_AMONG_NUMBERS else _MISSING
    are_codes = all(map(str.isupper, labels))
    return [label for label in labels if label_key(label) in signs or (label == "NA" and not are_codes)]


def is_unlabelled(cell: object, classes: Sequence[str]) -> bool:
    """Match an empty cell, or a sign such as N/A that is not one of the task's classes."""
    label = clean_text(cell)
    if (key := label_key(label)) not in _MISSING and key not in _MISSING_AMONG_NUMBERS:
        return not label
    return key not in map(label_key, classes) and label in find_missing([*classes, label])


def without_missing(table: Table, column: str, counts: dict[str, int]) -> dict[str, int]:
    if missing := find_missing(counts):
        table.note(f'{table.path}: in column "{column}", {", ".join(missing)} means that the row has no label.')
    return {label: count for label, count in counts.items() if label not in missing}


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
