"""Find the header among the first rows of a grid, below any title."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gptcli.data.tables.cells import cell_text, fold, is_blank

_MAX_TITLE_ROWS = 20
_TEXT_NAMES = {"text", "sentence", "review", "comment", "question", "premise", "hypothesis", "sentence1", "sentence2"}
_USUAL_NAMES = _TEXT_NAMES | {"id", "index", "label", "class", "category", "sentiment", "score", "target", "answer"}


class GridRow(NamedTuple):
    """A row of a CSV file or a sheet, before its cells have names."""

    line: int
    cells: Sequence[object]

    @property
    def filled(self) -> list[str]:
        return [fold(cell_text(cell)) for cell in self.cells if not is_blank(cell)]

    @property
    def extent(self) -> int:
        """The number of cells up to the last one that is not blank."""
        return max((position for position, cell in enumerate(self.cells, 1) if not is_blank(cell)), default=0)


def find_header(rows: Sequence[GridRow], expect: Sequence[str]) -> int:
    """Return the position of the header among rows that are not blank. It is the first unless that is a title."""
    top = rows[: _MAX_TITLE_ROWS + 1]
    expected = set(map(fold, expect))
    matches = [len(expected.intersection(row.filled)) for row in top]
    if expected and max(matches) * 2 >= len(expected):
        return matches.index(max(matches))

    for position, row in enumerate(top):
        if len(row.filled) > 1 and _USUAL_NAMES.intersection(row.filled):
            # A data row can spell "question" too, so a usual name alone does not make the rows above a title.
            is_certain = _USUAL_NAMES.issuperset(row.filled) and position + 1 < len(rows)
            if all(_is_title(above, row.extent) for above in top[:position]) or (is_certain and position <= 3):
                return position
            break

    width = Counter(row.extent for row in reversed(rows)).most_common(1)[0][0]
    if width == 1 or (len(top[0].filled) == 1 and top[0].filled[0] in _TEXT_NAMES):
        return 0
    for position, row in enumerate(top):
        if not _is_title(row, width):
            return position
        # Without a gap below it, a narrow row may be the header of rows that have a separator too many.
        has_gap = any(lower.line > row.line + step for step, lower in enumerate(top[position : position + 5]))
        if len(row.filled) > 1 and not has_gap and not _is_remark(row):
            return position
    return 0


def _is_title(row: GridRow, width: int) -> bool:
    return len(row.filled) == 1 or row.extent < width or _is_remark(row)


def _is_remark(row: GridRow) -> bool:
    """Match "# exported on Monday" and "Author:,Kim", but not the headers "#,text" and "Text:,Label:"."""
    first, last = row.filled[0], row.filled[-1]
    return (first.startswith("# ") and first.count(" ") > 1) or (first.endswith(":") and not last.endswith(":"))
