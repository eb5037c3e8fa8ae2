"""A table as the rest of the program sees it: named columns, and rows that know where they came from."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables.cells import MAX_FIELD_CHARACTERS, TOO_LONG, cell_text, excerpt, fold, is_blank, number_readings

log = logging.getLogger(__name__)

T = TypeVar("T")
_MOST_LINES_NAMED = 5


class BadRow(UsageError):
    """One row cannot be used, and --skip-bad-rows would leave it out."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts
    cells: dict[str, object]
    item: int | str | None = None  # its place in a JSON array, which may be all on one line, or its file in a folder
    fault: str | None = None  # why it has no cells


@dataclass
class Table:
    """An open table. It holds no rows: each call of `rows` reads the file again."""

    path: Path
    columns: list[str]
    read: Callable[[], Iterator[Row]] = field(repr=False)
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed, to tell the user
    unit: str = "line"  # what the file type calls the place of a row
    reading: Reading = field(default_factory=Reading)
    decimal_comma_likely: bool = False  # the file is saved as it is where the decimal mark is a comma
    may_skip_rows: bool = True  # a recipe's data takes no --skip-bad-rows
    keeps_blank_rows: bool = False
    spells_out_rows: bool = False  # a blank row is an empty record, and not a gap in the layout
    has_header_row: bool = False  # its names come from a row that might have been data
    header_doubt: str = ""  # what to say if that is likely
    separator_doubt: str = ""  # what to say if its lines look as if they should be split another way
    title: str | None = None  # the first row, if it was skipped as a title
    has_guessed_labels: bool = False  # the first word of each line was taken as its label
    skipped: dict[object, str] = field(default_factory=dict)  # the bad rows that were left out, and why
    unreadable: set[object] = field(default_factory=set)  # those of them that could not be split into cells
    _decimal_marks: dict[str, set[str]] = field(default_factory=dict, init=False, repr=False)

    def rows(self) -> Iterator[Row]:
        return self.map(lambda row: row)

    def map(self, use: Callable[[Row], T]) -> Iterator[T]:
        """Use each row that is not blank. A row is bad if it cannot be read, or if `use` raises BadRow."""
        faults: list[tuple[Row, BadRow]] = []
        has_good_row = False
        for row in self._filled_rows():
            try:
                self._check(row)
                used = use(row)
            except BadRow as error:
                if self.reading.skip_bad_rows:
                    self.skipped[row.line, row.item] = str(error)
                    if row.fault:
                        self.unreadable.add((row.line, row.item))
                elif len(faults) <= _MOST_LINES_NAMED:
                    faults.append((row, error))
                elif has_good_row:
                    break
                continue
            has_good_row = True
            if not faults:  # after one, the rest is read only to name the others
                yield used
        if faults:
            others = ", ".join(str(row.item or row.line) for row, _ in faults[1:])
            more = " and maybe more" if len(faults) > _MOST_LINES_NAMED else ""
            also = f"Also bad: {self.unit} {others}{more}. " if others else ""
            doubt = f"{self.separator_doubt} ".lstrip() if faults[0][0].fault else ""
            skip = "To leave such rows out, add --skip-bad-rows." if self.may_skip_rows and has_good_row else ""
            raise UsageError(f"{faults[0][1]}\n{also}{doubt}{skip}".strip())

    def bad(self, row: Row, cause: str) -> BadRow:
        return BadRow(f"{self.where(row)}: {cause}")

    def log_notes(self) -> None:
        for note in self.notes:
            log.info(note)
        if self.header_doubt:
            log.info(f"{self.path}: {self.header_doubt}")
        if self.skipped:
            log.warning(f"Left out {len(self.skipped):,} bad row(s), such as {next(iter(self.skipped.values()))}")

    def _filled_rows(self) -> Iterator[Row]:
        blank_rows = 0
        for row in self.read():
            cells = list(row.cells.values())
            # In a table of one column, an empty text that the file spells out is a row.
            if row.fault or self.keeps_blank_rows or cells == [""] or not all(map(is_blank, cells)):
                yield row
            else:
                blank_rows += 1
        if blank_rows:
            self.note(f"{self.path}: skipped {blank_rows:,} blank row(s).")

    def _check(self, row: Row) -> None:
        if row.fault:
            raise self.bad(row, row.fault)
        if any(isinstance(cell, str) and len(cell) > MAX_FIELD_CHARACTERS for cell in row.cells.values()):
            raise self.bad(row, f"a field {TOO_LONG}. Shorten it.")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def where(self, row: Row) -> str:
        if isinstance(row.item, str):
            return str(self.path / row.item)
        return f"{self.path}, {self.unit} {row.line}" + (f" (item {row.item})" if row.item else "")

    def has_column(self, name: str) -> bool:
        return fold(name) in map(fold, self.columns)

    def column(self, name: str, flag: str | None = None) -> str:
        """Return the table's own spelling of a column's name. `flag` is the option that names another one."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if fold(column) == fold(name)]
        if len(matches) == 1:
            return matches[0]
        way_out = f"Name one of them with {flag}." if flag else f'Name the right one "{name}" in the file.'
        count = "more than one" if matches else "no"
        raise UsageError(f'{self.path} has {count} column named "{name}". {self.list_columns()}\n{way_out}')

    def list_columns(self) -> str:
        names = ", ".join(column[:60] for column in self.columns[:40])
        more = f" and {len(self.columns) - 40} more" if len(self.columns) > 40 else ""
        return f"Its columns are: {names}{more}. {self.header_doubt}".strip()

    def number(self, row: Row, column: str) -> float:
        """Read a cell as a finite number. The rest of the column settles a value such as "1,234", or it is refused."""
        cell = row.cells[column]
        text = cell_text(cell)
        readings = number_readings(text)
        if not readings or not all(map(math.isfinite, readings.values())):
            found = f"holds {excerpt(text)}, which is not a finite number" if text.strip() else "has no number"
            raise self.bad(row, f'column "{column}" {found}. Write one such as 3.5.')
        if len(set(readings.values())) == 1 or not isinstance(cell, str):
            return next(iter(readings.values()))
        mark = "," if "," in text else "."
        shown = self._decimal_marks_shown(column)
        if shown == {mark} or (not shown and mark == "." and not self.decimal_comma_likely):
            return readings[mark]
        small, large = map(cell_text, sorted(readings.values()))
        raise UsageError(
            f'{self.where(row)}: {excerpt(text)} in column "{column}" is ambiguous: it may be {small} or {large}. '
            f"Write it as {readings[mark]:.4f} or {large}, with one decimal mark throughout the column."
        )

    def _decimal_marks_shown(self, column: str) -> set[str]:
        """Return the decimal marks of the column's values that can be read in only one way."""
        if column not in self._decimal_marks:
            texts = (cell for row in self.read() if isinstance(cell := row.cells.get(column), str))
            values = map(number_readings, texts)
            self._decimal_marks[column] = {mark for readings in values if len(readings) == 1 for mark in readings}
        return self._decimal_marks[column]
