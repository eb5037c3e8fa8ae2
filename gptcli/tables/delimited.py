"""Read CSV and TSV: CleverCSV chooses the separator, and the csv module splits the rows."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from clevercsv.consistency import ConsistencyDetector
from clevercsv.dialect import SimpleDialect

from gptcli.settings import Reading
from gptcli.tables.cells import BEFORE_FORMULA, MAX_FIELD_CHARACTERS, TOO_LONG
from gptcli.tables.header import SAMPLE_ROWS, RawRow, find_header, sample_rows, table_of_rows
from gptcli.tables.table import Table
from gptcli.tables.text import content_suffix, read_lines

_OPEN_QUOTE = (
    "a field opens with a quote mark but does not close with one. "
    'Put quotes around the whole field, and write each quote mark inside it twice ("").'
)
_NO_SEPARATOR = "\x1f"  # for a CSV file of one column, whose commas are text
_CSV_SEPARATORS = (",", ";", "|", _NO_SEPARATOR)
_OUR_HEADER = re.compile(r".*[,;\t](prediction|suggestion(_\d+)?[,;\t]confidence)")  # of predict and review
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]', re.IGNORECASE)  # Excel's way to name the separator
_WHOLLY_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def open_delimited(
    path: Path, start: str, reading: Reading, header: Sequence[str] | None, quotes_are_text: bool, expect: Sequence[str]
) -> Table:
    """Open a file whose first characters are `start`. The other arguments are as for `open_table`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    declared = _SEPARATOR_LINE.match(start)

    def split(separator: str) -> Iterator[RawRow]:
        lines = read_lines(path, reading.encoding)
        lines = chain("\n", islice(lines, 1, None)) if declared else lines
        if separator == " ":  # a label, and then the text with all its spaces
            return (RawRow(number, line.strip().split(maxsplit=1)) for number, line in enumerate(lines, 1))
        if quotes_are_text and separator == "\t":
            return (RawRow(number, line.rstrip("\r\n").split("\t")) for number, line in enumerate(lines, 1))
        if len(separator) > 1:
            return (RawRow(number, _split_line(line, separator)) for number, line in enumerate(lines, 1))
        skips_spaces = separator in _CSV_SEPARATORS and re.search(re.escape(separator) + r' +"(?!")', start)
        rows = _split_csv(lines, separator, bool(skips_spaces))
        return map(_without_apostrophes, rows) if _OUR_HEADER.match(start) else rows

    suffix = content_suffix(path)
    if named := reading.separator or (declared and declared[1]):
        separator = named
    elif suffix != ".csv" and "\t" in start.partition("\n")[0]:
        separator = "\t"
    else:
        samples = {mark: sample_rows(split(mark)) for mark in ",;\t|"}
        are_lines = suffix == ".tsv" or (reading.no_header and suffix != ".csv")  # which quote marks never join
        plain = "\t" if are_lines else _NO_SEPARATOR
        separator = _choose_separator(start, samples, None if header or reading.no_header else expect) or plain
    table = table_of_rows(path, lambda: split(separator), reading, header, expect, unit="line")
    table.separator = separator.replace(_NO_SEPARATOR, ",")
    return table


def _choose_separator(start: str, samples: dict[str, list[RawRow]], expect: Sequence[str] | None) -> str | None:
    """Return the best of the marks that split the header, or most rows if `expect` is None because there is none."""
    if expect is None:
        marks = [mark for mark, rows in samples.items() if 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)]
    else:
        marks = [mark for mark, rows in samples.items() if rows and len(rows[find_header(rows, expect)].cells) > 1]
    if len(marks) < 2:
        return marks[0] if marks else None
    sample = "\n".join(start.split("\n")[:SAMPLE_ROWS])
    scores = ConsistencyDetector().compute_consistency_scores(sample, [SimpleDialect(mark, '"', "") for mark in marks])
    return max(scores, key=lambda dialect: scores[dialect].Q or 0).delimiter


def _without_apostrophes(row: RawRow) -> RawRow:
    """Undo what the writer does to keep a spreadsheet from running a text as a formula."""
    return row._replace(cells=[BEFORE_FORMULA.sub("", str(cell)) for cell in row.cells])


def _split_csv(lines: Iterator[str], separator: str, skip_spaces: bool) -> Iterator[RawRow]:
    """Yield the rows. A stray quote mark affects only its own line: the lines that it swallowed are read again.

    In CSV that line is a bad row. With tabs or a rare separator the mark is text, as most such files never quote.
    """
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    number, width = 1, 0
    while True:
        cause = _OPEN_QUOTE
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=skip_spaces, strict=True):
                if separator not in _CSV_SEPARATORS and has_stray_quotes(taken, separator, len(cells), width):
                    break
                yield RawRow(number, cells)
                number, width = number + len(taken), len(cells) or width
                taken.clear()
            else:
                return
        except csv.Error as error:
            cause = f"a field {TOO_LONG}. Close its quote." if "limit" in str(error) else cause
        is_csv = separator in _CSV_SEPARATORS
        yield RawRow(number, [], cause) if is_csv else RawRow(number, _split_line(taken[0], separator))
        again.extendleft(reversed(taken[1:]))
        number += 1
        taken.clear()


def has_stray_quotes(lines: list[str], separator: str, fields: int, width: int) -> bool:
    """Tell whether quote marks that make these lines one row of `fields` fields would merge rows or columns.

    They would if the first line has the table's `width` only without them, or if the last line is a whole row too.
    """
    first, last = (line.count(separator) + 1 for line in (lines[0], lines[-1]))
    return (first == width and fields != width) or (len(lines) > 1 and min(first, last) >= fields)


def _split_line(line: str, separator: str) -> list[str]:
    """Split at every separator, and unquote only the fields that are wholly quoted."""
    fields = line.rstrip("\r\n").split(separator)
    return [field[1:-1].replace('""', '"') if _WHOLLY_QUOTED.fullmatch(field) else field for field in fields]
