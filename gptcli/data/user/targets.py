"""Infer what a user's label columns hold: classes, sets of labels, or a regression target."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gptcli.data.tasks import labels
from gptcli.data.tasks.examples import FileFlags, Format, LabelForm
from gptcli.data.tasks.labels import LABEL_SHAPES, MAX_CLASSES, as_bit, first_of, is_structure
from gptcli.data.user.columns import LABEL_WORDS, SCORE_WORDS, ambiguity, is_named
from gptcli.errors import UsageError
from gptcli.tables import Table
from gptcli.tables.cells import excerpt, number_readings

_FEW_NUMBERS = 20  # More different numbers than this may as well be measurements as the numbers of classes.
_CODE = re.compile(r"\d+\.\d\d?\.[\d.]+|0\d+\.\d+")  # 1.2.3 and 01.5
_NAME_AND_BIT = re.compile(r".*\D[:=] ?[01]")
# What is left of a list, an object, a tag or an escape that was not read as one. [BUG] and (0, 10] are names.
_MARKUP = re.compile(
    r"""
    [\[{(]\s*['"] | ['"]\s*[\]}] | ^\w?(['"]).*\1$     # quote marks
    | ^[\[{][^\])}]*$ | ^[^\[({]*[\]}]$                # half a pair of brackets
    | ^[\[{][^\d.-].*[,:].*[\]}]$ | \D[:=]\ ?[01]\.\d+$  # items, or a weight
    | ^0\.\d+([ ,;|]+[01]\.\d+)+$ | </\w+> | \\u[0-9a-f]{4} | .__label__
    """,
    re.VERBOSE,
)


def infer_target(table: Table, columns: list[str], flags: FileFlags, min_classes: int) -> dict[str, Any]:
    """Return the schema's fields that say what the labels are, and how a row gives them."""
    fields = _infer_target(table, columns, flags)
    names, place = fields.get("labels", []), f'{table.path}: column "{columns[0]}"'
    hint = f"{table.list_columns()}\nCorrect it, or name another column with --label-column."
    if len(names) < min_classes and not fields.get("regression"):
        raise UsageError(f"{place} has {f'a single class, {excerpt(names[0])}' if names else 'no labels'}. {hint}")
    if len(names) > MAX_CLASSES:
        raise UsageError(f"{place} has more than the limit of {MAX_CLASSES:,} classes. {hint}")
    if len(columns) == 1 and (marked := next(filter(_MARKUP.search, names), None)):
        raise UsageError(f"{place} gives the label {excerpt(marked)}, which has markup left in it. {LABEL_SHAPES}")
    return fields


def _infer_target(table: Table, columns: list[str], flags: FileFlags) -> dict[str, Any]:
    column = columns[0]
    if flags.regression:
        return {"regression": True}
    if len(columns) > 1:
        if flags.label_separator:
            raise UsageError(f"Leave out --label-separator: each label has a 0/1 column ({first_of(columns, 5)}).")
        return {"labels": columns} | ({"multi_label": "columns"} if flags.multi_label else {"label_columns": columns})
    if flags.multi_label:
        return _infer_label_sets(table, column, flags.label_separator)
    counts = labels.count_labels(table, column)
    if any(map(is_structure, counts)):  # classes, if each row turns out to list only one
        return {"labels": _read_label_sets(table, column, separator="\0")[1]}
    if _is_regression(table, column, counts, flags.format):
        return {"regression": True}
    if 10 <= len(counts) <= MAX_CLASSES and max(counts.values()) == 1:
        raise UsageError(
            f'{table.path}: column "{column}" differs in every row, so it holds no classes to learn. '
            f"{table.list_columns()}\nName another with --label-column, or add --regression if it holds numbers."
        )
    if not flags.format and (joined := _find_joined(list(counts), r"[,;|\n]|(?<=\d) (?=\d)")):
        hint = "For several, add --multi-label. For one, give --format, such as --format classification."
        raise ambiguity(table, f'whether {excerpt(joined)} in "{column}" is one class or several labels', hint)
    keys = set(map(labels.label_key, counts))
    dotted = [name for name in counts if name.endswith(".") and labels.label_key(name[:-1]) in keys]
    if dotted and not flags.format:
        hint = "If so, remove the full stop. If not, give --format, such as --format classification."
        raise ambiguity(table, f'whether {excerpt(dotted[0])} in "{column}" means {excerpt(dotted[0][:-1])}', hint)
    return {"labels": list(counts)}


def _is_regression(table: Table, column: str, counts: dict[str, int], format: Format | None) -> bool:
    """Few whole numbers are classes, and many fractions are a regression target. Between those, a flag must say."""
    names = list(counts)
    numbers = [min(readings.values()) for readings in map(number_readings, names) if readings]
    if len(numbers) <= max(2, len(names) / 2):
        return False
    are_few, is_score = len(names) <= _FEW_NUMBERS, is_named(column, SCORE_WORDS)
    if all(number.is_integer() for number in numbers):
        if are_few or format or is_named(column, LABEL_WORDS):
            return False
    else:
        # Section numbers such as 1.2 repeat, and are few or never whole. As numbers, 2.1 and 2.10 would be one value.
        may_be_codes = 2 * len(names) <= sum(counts.values()) and (are_few or not any(n % 1 == 0 for n in numbers))
        may_be_codes = may_be_codes or len(set(numbers)) < len(numbers) or any(map(_CODE.fullmatch, names))
        may_be_ids = table.separator != ";" and any("," in name for name in names)  # 3,7 may be two labels
        is_unclear = (may_be_codes or may_be_ids) and not is_score
        if format or not is_unclear:
            return not ((are_few or is_unclear) and format in ("classification", "entailment"))
    hint = "For a regression target, add --regression. For classes, give --format, such as --format classification."
    hint += " For sets of labels, add --multi-label." * any("," in name for name in names)
    raise ambiguity(table, f'whether {excerpt(first_of(names, 5))} in "{column}" are quantities or classes', hint)


def _infer_label_sets(table: Table, column: str, given: str | None) -> dict[str, Any]:
    """Without a `given` separator, labels are split at | or ; if the column has one, and else at commas."""
    cells = {cell for row in table.rows() if isinstance(cell := row.cells[column], str) and not is_structure(cell)}
    found = next((mark for mark in "|;" if any(mark in cell for cell in cells)), None)
    separator = {"space": " ", "tab": "\t"}.get(given or "", given) or found
    form, names, sets = _read_label_sets(table, column, separator)
    has_sets = any(len(items) > 1 for items in sets)
    may_be_joined = cells and not given and not any(map(_MARKUP.search, names))  # markup has its own refusal
    if may_be_joined and (joined := _find_joined(names, None if has_sets else r"\s+|\b\W+\b")):
        hint = "For several, name what joins them, as in --label-separator space. For one, add --label-separator '|'."
        raise ambiguity(table, f'whether {excerpt(joined)} in "{column}" is one label or several', hint)
    if cells and not separator and (cut := _find_cut_label(sets, cells)):
        hint = "If it is one, join the labels with ; or take the comma out of it. If not, add --label-separator ','."
        raise ambiguity(table, f'whether {excerpt(cut)} in "{column}" is one label with a comma in it, or two', hint)
    return {"labels": names, "multi_label": form, "label_separator": separator}


def _find_cut_label(sets: list[list[str]], cells: set[str]) -> str | None:
    """Return two labels that only ever come side by side, as the halves of "Doors, locks or keys" do."""
    uses = Counter(item for items in sets for item in items)
    pairs = Counter(pair for items in sets for pair in pairwise(items))
    joined = [f"{one}, {two}" for (one, two), count in pairs.items() if uses[one] == uses[two] == count > 1]
    return next((text for text in joined if any(text in cell for cell in cells)), None)


def _read_label_sets(table: Table, column: str, separator: str | None) -> tuple[LabelForm, list[str], list[list[str]]]:
    """Return the form of the labels, their names, and the items of each row that has any."""
    sets = list(filter(None, table.map(lambda row: labels.read_items(table, row, column, separator))))
    lengths = Counter(len(items) for items in sets if None not in map(as_bit, items))
    length = max(lengths, key=lengths.__getitem__, default=0)
    # The ids 0 and 1 come at most two to a row, so among longer lists a short one is a bad row.
    if (length > 2 or (length == 2 and len(lengths) == 1)) and 2 * lengths[length] > len(sets):
        return "multi-hot", [str(number) for number in range(length)], sets
    # Tags for each word repeat a value, and a:1, b:0 is an object without its brackets.
    odd = [items for items in sets if len(set(items)) < len(items) or all(map(_NAME_AND_BIT.fullmatch, items))]
    if 2 * len(odd) > len(sets) or _are_votes(sets):
        raise UsageError(f'{table.path}: column "{column}" holds {excerpt(", ".join(sets[0]))}. {LABEL_SHAPES}')
    counts = labels.count_spellings(table, (item for items in sets for item in items))
    return "words" if separator == " " else "list", list(labels.without_missing(table, column, counts)), sets


def _are_votes(sets: list[list[str]]) -> bool:
    """Match rows that have a count for every class. Unlike ids, counts may be equal, or add up to the same total."""
    if len(set(map(len, sets))) != 1 or not all(item.isdecimal() for items in sets for item in items):
        return False
    totals = {sum(map(int, items)) for items in sets}
    return len(sets[0]) > 1 and (len(totals) == 1 or any(len(set(items)) < len(items) for items in sets))


def _find_joined(names: Sequence[str], marks: str | None) -> str | None:
    """Return a name that is made up of other names, or that shares a part with another when split at `marks`."""
    for name in names:
        parts = set(re.split(r" and |[\W_]+", name)) - {""}
        if len(parts) > 1 and parts.issubset(names):
            return name
    split = {name: {part.strip() for part in re.split(marks, name)} - {""} for name in names} if marks else {}
    uses = Counter(part for parts in split.values() for part in parts)
    return next((name for name, parts in split.items() if len(parts) > 1 and any(uses[p] > 1 for p in parts)), None)
