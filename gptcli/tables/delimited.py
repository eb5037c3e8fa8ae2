"""CSV and TSV: work out the separator, and split the file into rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.system.windows import command_line
from gptcli.tables.cells import BEFORE_FORMULA, MAX_FIELD_CHARACTERS, TOO_LONG, cell_text, fold
from gptcli.tables.header import SAMPLE_ROWS, RawRow, find_header, numbered_columns, sample_rows, table_of_rows
from gptcli.tables.table import Table
from gptcli.tables.text import content_suffix, open_text, table_suffix
from gptcli.tables.tsv import split_tsv

_OPEN_QUOTE = (
    "a field opens with a quote mark but does not close with one. "
    'Put quotes around the whole field, and write each quote mark inside it twice ("").'
)
_MAX_LINE_CHARACTERS = 2 * MAX_FIELD_CHARACTERS
_OUR_HEADER = re.compile(r".*[,;\t]prediction")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]', re.IGNORECASE)  # Excel's way to name the separator.


def open_delimited(
    path: Path, reading: Reading, header: Sequence[str] | None, quotes_are_text: bool, expect: Sequence[str]
) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    with open_text(path, reading.encoding) as stream:
        start = stream.read(65_536)
    declared = _SEPARATOR_LINE.match(start)
    suffix = content_suffix(path)
    is_tsv = suffix in (".tsv", ".tab")
    if named := reading.separator or (declared and declared[1]):
        separators = [named]
    elif is_tsv and (quotes_are_text or "\t" in start.partition("\n")[0]):
        separators = ["\t"]
    elif is_tsv or (reading.no_header and suffix != ".csv"):
        separators = list("\t,;|")  # Tabs win a tie, so that quote marks never join plain lines.
    else:
        separators = list(",;\t|")

    def split(separator: str, width: int | None) -> Iterator[RawRow]:
        lines = _read_lines(path, reading.encoding, skip_first=bool(declared))
        rows: Iterator[RawRow]
        if separator == " ":  # a label, and then the text with all its spaces
            rows = (RawRow(number, line.strip().split(maxsplit=1)) for number, line in enumerate(lines, 1))
        elif separator in (",", ";", "|"):
            spaces_before_quotes = re.search(re.escape(separator) + r' +"(?!")', start)
            rows = _split_csv(lines, separator, bool(spaces_before_quotes))
        else:
            rows = split_tsv(lines, separator, width, quotes_are_text, lambda text: table.note(f"{path}, {text}"))
        return map(_without_apostrophes, rows) if _OUR_HEADER.match(start) else rows

    samples = {separator: _sample(split(separator, None), reading.no_header) for separator in separators}
    if reading.no_header:
        separator = max(separators, key=lambda separator: _rank_without_header(samples[separator], separator))
    else:
        separator = max(separators, key=lambda separator: _rank(samples[separator], header, expect))
    sample = samples[separator]
    if not sample and (broken := next((row for row in split(separator, None) if row.fault), None)):
        raise UsageError(f"{path}, line {broken.line}: {broken.fault}")
    header = _numbered_columns(sample) if reading.no_header else header
    width = len(header) if header else sample[find_header(sample, expect)].extent if sample else 0
    table: Table = table_of_rows(path, lambda: split(separator, width), sample, header, expect, separator)
    table.decimal_comma_likely = separator == ";"
    table.separator_doubt = _separator_doubt(start, separator, may_be_spaces=not table_suffix(path))
    return table


def _without_apostrophes(row: RawRow) -> RawRow:
    """Undo what the writer does to keep a spreadsheet from running a text as a formula."""
    return row._replace(cells=[BEFORE_FORMULA.sub("", str(cell)) for cell in row.cells])


def _separator_doubt(start: str, separator: str, *, may_be_spaces: bool) -> str:
    """Advise another separator only if the file's first lines show it."""
    if re.search(r"(?m)(^|[,;])'[^\n\"]*[,;][^\n\"]*'([,;]|$)", start):
        return "Some texts are in single quotes, which do not hold a field together. Save it with double quotes."
    lines = [line for line in start.split("\n")[:SAMPLE_ROWS] if line.strip()]
    marks = Counter(mark for line in lines for mark in set(re.findall(r"[^\w\s.,:!?'\"()-]+|::+", line)))
    if common := [mark for mark, count in marks.items() if count > 0.9 * len(lines) and separator not in mark]:
        return f"If {common[0]} separates the columns, add --separator {command_line([common[0]])}."
    first_words = {line.split()[0] for line in lines[1:]}
    if may_be_spaces and separator != " " and 1 < len(first_words) <= len(lines) / 2:
        return "If each line begins with its label, add --separator space --no-header."
    return ""


def _read_lines(path: Path, encoding: str | None, skip_first: bool) -> Iterator[str]:
    with open_text(path, encoding, newline="") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == _MAX_LINE_CHARACTERS:
                raise UsageError(f"{path}, line {number}: the row {TOO_LONG}. Shorten it.")
            yield "\n" if skip_first and number == 1 else line


def _split_csv(lines: Iterator[str], separator: str, skip_spaces: bool) -> Iterator[RawRow]:
    """A quote that never closes spoils only its own line: those that it swallowed are read again."""
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    number = 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=skip_spaces, strict=True):
                yield RawRow(number, cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            is_too_long = "limit" in str(error)
            yield RawRow(number, [], f"a field {TOO_LONG}. Close its quote." if is_too_long else _OPEN_QUOTE)
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()


def _sample(rows: Iterator[RawRow], no_header: bool) -> list[RawRow]:
    """Return the first rows, up to any fault: a wrong separator causes faults, and a real one is met again later."""
    if no_header:  # even the first row may be a bad one
        return sample_rows(islice(rows, 2 * SAMPLE_ROWS))
    return sample_rows(takewhile(lambda row: not row.fault, rows))


def _numbered_columns(sample: list[RawRow]) -> list[str]:
    """A row with more fields than most has a separator in its text, and adds no column."""
    lengths = Counter(len(row.cells) for row in sample)
    usual = max(lengths, key=lambda length: (lengths[length], -length), default=0)
    return numbered_columns([row for row in sample if len(row.cells) <= usual])


def _rank_without_header(sample: list[RawRow], separator: str) -> tuple[float, ...]:
    """Rank a separator: it splits the rows alike, and is no punctuation, which a space would follow."""
    if not sample:
        return ()
    width = len(_numbered_columns(sample))
    alike = [row for row in sample if row.extent <= width <= len(row.cells)]
    splits = width > 1 and len(alike) > 0.8 * len(sample)
    is_punctuation = all(any(cell_text(cell).startswith(" ") for cell in row.cells[1:]) for row in sample)
    return splits, _count_lines(alike), splits and separator == "\t", not is_punctuation, width


def _rank(sample: list[RawRow], header: Sequence[str] | None, expect: Sequence[str]) -> tuple[float, ...]:
    """Rank a separator: it yields the expected names, splits the header, needs no title, and splits rows alike."""
    if not sample:
        return ()
    if header:
        return (sum(len(row.cells) == len(header) for row in sample),)
    position = find_header(sample, expect)
    top = sample[position]
    width = len(top.cells)
    alike = [row for row in sample[position:] if top.extent <= len(row.cells) and row.extent <= width]
    named = len(set(map(fold, expect)).intersection(top.filled))
    # Commas in the texts of a semicolon file can look regular, but then the real header passes for a title.
    return named, width > 1, _count_lines(alike), -position, width


def _count_lines(rows: list[RawRow]) -> int:
    """Rows would be no fair measure, as a wrong separator makes a row of each line of a quoted text."""
    return len(rows) + sum(cell_text(cell).count("\n") for row in rows for cell in row.cells)
