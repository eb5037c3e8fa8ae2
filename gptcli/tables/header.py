"""The header of a CSV file or a sheet: find it below any title, name the columns, and check each row against them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import cell_text, excerpt, fold, is_blank
from gptcli.tables.table import Row, Table

SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 20
_TEXT_NAMES = {"text", "sentence", "review", "comment", "question", "premise", "hypothesis", "sentence1", "sentence2"}
_USUAL_NAMES = _TEXT_NAMES | {"id", "index", "label", "class", "category", "sentiment", "score", "target", "answer"}
# What Qualtrics and SurveyMonkey put in the last of the rows that they add below the header.
_SURVEY_CELL = re.compile(r"""\{["']importid["']:.*|open-ended response""")


class RawRow(NamedTuple):
    """A row of a CSV file or a sheet, before its cells have names."""

    line: int
    cells: Sequence[object]
    fault: str | None = None  # why it could not be split

    @property
    def filled(self) -> list[str]:
        return [fold(cell_text(cell)) for cell in self.cells if not is_blank(cell)]

    @property
    def extent(self) -> int:
        """The number of cells up to the last one that is not blank."""
        return max((position for position, cell in enumerate(self.cells, 1) if not is_blank(cell)), default=0)


def find_header(rows: Sequence[RawRow], expect: Sequence[str]) -> int:
    """Return the position of the header among rows that are not blank: the first full row, below any title."""
    top = rows[: _MAX_TITLE_ROWS + 1]
    width = Counter(row.extent for row in reversed(rows)).most_common(1)[0][0]
    names = set(map(fold, expect)) | _TEXT_NAMES
    if width == 1:  # every row is full, so only an expected name can tell a header from a title
        return next((position for position, row in enumerate(top[:2]) if row.filled[0] in map(fold, expect)), 0)
    for position, row in enumerate(top):
        is_full = row.extent >= width and (len(row.filled) > 1 or width == 2)  # pandas gives its index no name
        # Without a gap below it, a narrow row is the header of rows that have a separator too many.
        has_gap = any(lower.line > row.line + step for step, lower in enumerate(top[position : position + 5]))
        is_narrow_header = bool(names.intersection(row.filled)) or (len(row.filled) > 1 and not has_gap)
        if (is_full or is_narrow_header) and not _is_remark(row) and not _is_title(row, rows[position + 1 :], width):
            return position
    return 0


def _is_title(row: RawRow, below: Sequence[RawRow], width: int) -> bool:
    """Match a title such as "Reviews, March": its shape sets it apart from the next row, which has usual names."""
    if not below or (len(row.filled) > 1 and _USUAL_NAMES.intersection(row.filled)):
        return False
    names = below[0].filled
    # A word that comes again further down is a value, such as the type "text".
    usual = _USUAL_NAMES.intersection(names).difference(*(lower.filled for lower in below[1:]))
    if row.extent < width and len(row.filled) > 1:
        return bool(usual)
    has_gap = below[0].line > row.line + 1
    return len(usual) == len(names) > 1 and (has_gap or len(names) != len(row.filled))


def _is_remark(row: RawRow) -> bool:
    """Match "# exported on Monday" and "Author:,Kim", but not the headers "#,text" and "Text:,Label:"."""
    first, last = row.filled[0], row.filled[-1]
    return (first.startswith("# ") and first.count(" ") > 1) or (first.endswith(":") and not last.endswith(":"))


def sample_rows(rows: Iterator[RawRow]) -> list[RawRow]:
    """Return the first rows that are not blank."""
    return list(islice((row for row in rows if row.extent), SAMPLE_ROWS))


def table_of_rows(
    path: Path,
    read: Callable[[], Iterator[RawRow]],
    reading: Reading,
    header: Sequence[str] | None,
    expect: Sequence[str],
    unit: str,
) -> Table:
    """Name the cells of the rows that `read` yields, by `header`, by their numbers, or by the file's header row."""
    sample, notes = sample_rows(read()), []
    if not sample and not header:
        broken = next((f"{path}, {unit} {row.line}: {row.fault}" for row in read() if row.fault), None)
        raise UsageError(broken or f"{path} is empty. It needs a header row and a row for each example.")
    if reading.no_header:  # A row with more fields than most has a separator in its text, and adds no column.
        usual = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
        header = [str(number + 1) for number in range(max(row.extent for row in sample if len(row.cells) <= usual))]
    if header:
        header_line, names = 0, dict(enumerate(header))
    else:
        position = find_header(sample, expect)
        header_line, names = sample[position].line, _name_columns(sample[position], sample[position + 1 :])
        if position:
            title = excerpt(" ".join(map(cell_text, sample[0].cells)))
            notes.append(f"{path}: the header is on {unit} {header_line}. Skipped the title above it, {title}.")
        for row in sample[position + 1 : position + 3]:
            if any(map(_SURVEY_CELL.fullmatch, row.filled)) or set(row.filled) == {"response"}:
                header_line = row.line
                notes.append(f"{path}: skipped a survey's further header rows, down to {unit} {row.line}.")
    columns = list(names.values())
    repeated = {name for name in columns if columns.count(name) > 1}
    width = max(names) + 1
    # Numbers as names, which pandas writes by default, can also be a real row.
    may_repeat_header = len(columns) > 1 and not header and not columns[0].isdigit()

    def rows() -> Iterator[Row]:
        for line, cells, fault in read():
            if line <= header_line and not fault:
                continue
            if len(cells) != width or len(names) != width:
                fault = fault or _width_fault(cells, names)
                cells = [cells[position] if position < len(cells) else None for position in names]
            if may_repeat_header and cells[-1] == columns[-1] and list(cells) == columns:
                fault = f"the header appears again. Remove that {unit}."
            named = list(zip(columns, cells, strict=False))
            # Columns of one name, such as Jira's Labels, are one column of lists.
            lists = {name: [cell for key, cell in named if key == name and not is_blank(cell)] for name in repeated}
            yield Row(line, {}, fault=fault) if fault else Row(line, dict(named) | lists)

    return Table(path, list(dict.fromkeys(columns)), rows, notes, unit, has_header_row=not header)


def _name_columns(header: RawRow, below: list[RawRow]) -> dict[int, str]:
    """Return the names by position. A column without a name is numbered, or left out if it is empty too."""
    names = {}
    for position, cell in enumerate(header.cells):
        if name := " ".join(cell_text(cell).replace("\ufeff", "").split()):
            names[position] = name
            continue
        filled = sum(position < len(row.cells) and not is_blank(row.cells[position]) for row in below)
        # After the last name, what only some rows hold is text that has spilt over.
        if filled and (position < header.extent or filled == len(below)):
            names[position] = f"column {position + 1}"
    return names or {0: "column 1"}


def _width_fault(cells: Sequence[object], names: dict[int, str]) -> str | None:
    """Say why a row would lose a cell, or seems to miss one."""
    filled = [position for position, cell in enumerate(cells) if not is_blank(cell)]
    hint = "Put double quotes, not single ones, around a text with a separator or a line break."
    if extra := [position for position in filled if position not in names]:
        field = f"field {extra[0] + 1}, {excerpt(cell_text(cells[extra[0]]))},"
        return f"{field} is outside the table's {len(names)} column(s). Name that column in the header. {hint}"
    if filled and len(cells) <= max(names):
        return f"the row has {len(cells)} of the table's {max(names) + 1} fields. Add the missing ones. {hint}"
    return None
