"""Multi-label: tell in which way a user's rows give their sets of labels."""

import re
from collections import Counter
from collections.abc import Sequence

from gptcli.data.tasks.examples import LabelForm
from gptcli.data.tasks.labels import as_bit, clean_text, count_spellings, split_labels, without_missing
from gptcli.tables import Table


def find_label_sets(table: Table, columns: Sequence[str]) -> tuple[LabelForm, list[str]]:
    """Return the form of the labels, and their names."""
    if len(columns) > 1:
        return "columns", list(columns)
    cells = [row.cells[columns[0]] for row in table.rows()]
    has_lists = any(isinstance(cell, list | tuple) or re.search(r"[,;|\[]", clean_text(cell)) for cell in cells)
    form: LabelForm = "list" if has_lists else "words"
    sets = [split_labels(cell, form) for cell in cells]
    counts = without_missing(table, columns[0], count_spellings(table, (item for items in sets for item in items)))
    lengths = Counter(len(items) for items in sets if items and all(as_bit(item) is not None for item in items))
    length = max(lengths, key=lengths.__getitem__, default=0)
    # The ids 0 and 1 come at most two to a row, so among longer lists a short one is a bad row.
    is_regular = length > 2 or (length == 2 and len(lengths) == 1)
    if is_regular and 2 * lengths[length] > sum(map(bool, sets)):
        return "multi-hot", [str(number) for number in range(length)]
    return form, list(counts)


def look_like_sets(labels: Sequence[str]) -> bool:
    """Tell whether some of these classes are saved lists, or are joined from items that others have too."""
    sets = [split_labels(label) for label in labels]
    uses = Counter(item for items in sets for item in set(items))
    for label, items in zip(labels, sets, strict=True):
        if len(items) > 1 and (label.startswith("[") or any(uses[item] > 1 for item in items)):
            return True
        spaced = label.split()
        if len(spaced) > 1 and all(word in uses or word.isdecimal() for word in spaced):
            return True
    return False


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
