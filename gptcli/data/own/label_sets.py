"""Multi-label: tell in which way a user's rows give their sets of labels."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from gptcli.data.tasks.examples import LabelForm
from gptcli.data.tasks.labels import (
    JOINER,
    LABEL_SHAPES,
    as_bit,
    clean_text,
    count_spellings,
    read_items,
    split_text,
    without_missing,
)
from gptcli.errors import UsageError
from gptcli.tables import Table
from gptcli.tables.cells import excerpt, parse_cell

_USUAL_SEPARATORS = (None, ";", "|")
_SEPARATORS_ALSO_IN_NAMES = (" ", "#", "/", "+", "&")
_NAME_AND_BIT = re.compile(r".*\D[:=] ?[01]")
# What is left of a list, an object, a tag or an escape that was not read as one. [BUG] and (0, 10] are names.
MARKUP = re.compile(
    r"""
    [\[{(]\s*['"] | ['"]\s*[\]}] | ^\w?(['"]).*\1$     # quote marks
    | ^[\[{][^\])}]*$ | ^[^\[({]*[\]}]$                # half a pair of brackets
    | ^[\[{][^\d.-].*[,:].*[\]}]$ | \D[:=]\ ?[01]\.\d+$  # items, or a weight
    | ^0\.\d+([ ,;|]+[01]\.\d+)+$ | </\w+> | \\u[0-9a-f]{4} | .__label__
    """,
    re.VERBOSE,
)


def find_label_sets(table: Table, column: str, separator: str | None) -> tuple[LabelForm, list[str]]:
    """Return the form of the labels, and their names."""
    sets = list(filter(None, table.map(lambda row: read_items(table, row, column, separator))))
    lengths = Counter(len(items) for items in sets if None not in map(as_bit, items))
    length = max(lengths, key=lengths.__getitem__, default=0)
    # The ids 0 and 1 come at most two to a row, so among longer lists a short one is a bad row.
    is_regular = length > 2 or (length == 2 and len(lengths) == 1)
    if is_regular and 2 * lengths[length] > len(sets):
        return "multi-hot", [str(number) for number in range(length)]
    # Tags for each word repeat a value, and a:1, b:0 is an object without its brackets.
    odd = [items for items in sets if len(set(items)) < len(items) or all(map(_NAME_AND_BIT.fullmatch, items))]
    if _are_votes(sets):
        odd = sets
    if 2 * len(odd) > len(sets):
        raise UsageError(f'{table.path}: column "{column}" holds {excerpt(", ".join(odd[0]))}. {LABEL_SHAPES}')
    counts = count_spellings(table, (item for items in sets for item in items))
    return "words" if separator == " " else "list", list(without_missing(table, column, counts))


def _are_votes(sets: list[list[str]]) -> bool:
    """Each row has a count for every class. Unlike ids, counts may be equal, or else add up to the same voters."""
    if len(set(map(len, sets))) != 1 or not all(item.isdecimal() for items in sets for item in items):
        return False
    totals = {sum(map(int, items)) for items in sets}
    has_repeat = any(len(set(items)) < len(items) for items in sets)
    return len(sets[0]) > 1 and (has_repeat or len(totals) == 1)


def find_separator(table: Table, column: str) -> str | None:
    """Return what joins a row's labels, or None for the usual marks. It is the one that leaves the fewest labels."""
    cells = [parse_cell(row.cells[column]) for row in table.rows()]
    if any(isinstance(cell, list) for cell in cells):  # then a plain cell is one label
        return None
    texts = sorted({clean_text(cell) for cell in cells if isinstance(cell, str)})
    separator = _likeliest_separator(set(texts))
    if separator in _USUAL_SEPARATORS or _joins_labels(texts, separator):
        return separator
    if not (joined := _sharing_parts(texts, separator)) or MARKUP.search(joined[0]):
        return None
    raise UsageError(
        f'Cannot tell whether {excerpt(joined[0])} in column "{column}" of {table.path} is one label or several. For '
        f"several, add --label-separator {'space' if separator == ' ' else repr(separator)}. "
        "For one, add --label-separator ';'."
    )


def look_like_sets(labels: Sequence[str]) -> bool:
    """Tell whether some of these classes are joined from items that others have too."""
    separator = _likeliest_separator(set(labels))
    return (
        bool(_sharing_parts(labels, separator)) if separator in _USUAL_SEPARATORS else _joins_labels(labels, separator)
    )


def _likeliest_separator(texts: set[str]) -> str | None:
    everything = "".join(texts)
    gaps = ((text, gap) for text in texts for gap in re.finditer(r" and |[\W_]+", text))
    between = sorted({gap[0] for text, gap in gaps if text[: gap.start()] in texts and text[gap.end() :] in texts})
    marks = _USUAL_SEPARATORS if JOINER.search(everything) else (*_SEPARATORS_ALSO_IN_NAMES, *between)
    candidates = [mark for mark in marks if mark is None or mark in everything] or [None]
    return min(candidates, key=lambda mark: len({part for text in texts for part in split_text(text, mark)}))


def _sharing_parts(texts: Collection[str], separator: str | None) -> list[str]:
    """Return the texts of several parts, one of which another text has too."""
    sets = {text: set(split_text(text, separator)) for text in texts}
    uses = Counter(part for parts in sets.values() for part in parts)
    return [text for text, parts in sets.items() if len(parts) > 1 and any(uses[part] > 1 for part in parts)]


def _joins_labels(texts: Collection[str], separator: str | None) -> bool:
    """Unlike the words of one name, labels are numbers, or also stand alone, or come in many combinations."""
    sets = [split_text(text, separator) for text in texts]
    alone = {parts[0] for parts in sets if len(parts) == 1}
    if len(sets) > 1.5 * len({part for parts in sets for part in parts}):
        return True
    return any(len(parts) > 1 and all(part in alone or part.isdecimal() for part in parts) for parts in sets)


def may_be_joined_ids(labels: Sequence[str], *, expects_ids: bool, expects_decimals: bool) -> bool:
    """Tell whether 3,7 may be two ids. What is expected comes from the column's name and the file's separator."""
    sets = [[item.strip() for item in label.split(",")] for label in labels]
    joined = [items for items in sets if len(items) > 1]
    if not joined or not all(item.isdecimal() for items in sets for item in items):
        return False
    if any(len(items) > 2 for items in joined):
        return True
    if any(first == second or re.match(r"0\d", second) for first, second in joined):  # no ids are 2,2 or 3,05
        return False
    firsts, seconds = {items[0] for items in sets}, {second for _, second in joined}
    if seconds <= {"0", "5", "25", "50", "75"}:
        return expects_ids and not expects_decimals
    # In real decimals, the digits after the comma are seldom whole parts too.
    return not expects_decimals or (expects_ids and 2 * len(seconds & firsts) >= len(seconds))
