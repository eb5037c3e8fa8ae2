"""A table of any file type: its named columns, its rows with their line numbers, and the errors of bad rows."""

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


class BadRow(UsageError):
    """One row cannot be used, and --skip-bad-rows would leave it out."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts
    cells: dict[str, object]
    file: str | None = None  # in a folder of classes, the row's own file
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
    separator: str | None = None  # of a CSV or TSV file
    may_skip_rows: bool = True  # a recipe's data takes no --skip-bad-rows
    keeps_blank_rows: bool = False
    spells_out_rows: bool = False  # a blank row is an empty record, and not a gap in the layout
    has_header_row: bool = False  # its names come from a row that might have been data
    skipped: dict[int, str] = field(default_factory=dict)  # the bad rows that were left out, and why
    _decimal_marks: dict[str, set[str]] = field(default_factory=dict, init=False, repr=False)

    def rows(self) -> Iterator[Row]:
        return self.map(lambda row: row)

    def map(self, use: Callable[[Row], T]) -> Iterator[T]:
        """Use each row that is not blank. A row is bad if it cannot be read, or if `use` raises BadRow."""
        errors, good, unreadable = list[str](), 0, 0
        for row in self.read():
            cells = list(row.cells.values())
            # In a table of one column, an empty text that the file spells out is a row.
            if not (row.fault or self.keeps_blank_rows or cells == [""]) and all(map(is_blank, cells)):
                continue
            try:
                if row.fault or any(isinstance(cell, str) and len(cell) > MAX_FIELD_CHARACTERS for cell in cells):
                    raise self.bad(row, row.fault or f"a field {TOO_LONG}. Shorten it.")
                used, good = use(row), good + 1
                if self.reading.skip_bad_rows or not errors:
                    yield used
            except BadRow as error:
                errors.append(str(error))
                self.skipped[row.line], unreadable = str(error), unreadable + bool(row.fault)
            if errors and good and not self.reading.skip_bad_rows:  # Skipping is advised only if a row would be left.
                raise UsageError(errors[0] + "\nTo leave such rows out, add --skip-bad-rows." * self.may_skip_rows)
        if errors and (not good or unreadable > good):
            raise UsageError(f"{errors[0]}\nMost of the rows are bad.")

    def bad(self, row: Row, cause: str) -> BadRow:
        return BadRow(f"{self.where(row)}: {cause}")

    def log_notes(self) -> None:
        for note in self.notes:
            log.info(note)
        if self.skipped:
            log.warning(f"Left out {len(self.skipped):,} bad row(s), such as {next(iter(self.skipped.values()))}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def where(self, row: Row) -> str:
        return str(self.path / row.file) if row.file else f"{self.path}, {self.unit} {row.line}"

    def has_column(self, name: str) -> bool:
        return fold(name) in map(fold, self.columns)

    def column(self, name: str, flag: str | None = None) -> str:
        """Return the table's own spelling of a column's name. `flag` is the option that names another one."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if fold(column) == fold(name)]
        if len(matches) == 1:
            return matches[0]
        hint = f"Name one of them with {flag}." if flag else f'Name the right one "{name}" in the file.'
        count = "more than one" if matches else "no"
        raise UsageError(f'{self.path} has {count} column named "{name}". {self.list_columns()}\n{hint}')

    def list_columns(self) -> str:
        names = ", ".join(column[:60] for column in self.columns[:40])
        more = f" and {len(self.columns) - 40} more" if len(self.columns) > 40 else ""
        return f"Its columns are: {names}{more}."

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
        # Files with semicolons come from where the decimal mark is a comma.
        if shown == {mark} or (not shown and mark == "." and self.separator != ";"):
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
