"""Split on tabs, or a rare separator. Quote marks are text, unless a field is wholly quoted and rows stay apart.

Spreadsheets quote TSV fields as in CSV, while most data sets never quote and hold stray quote marks. Two strays can
look like one field over many lines, so a line that is a whole row is never joined to a later one that is too.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator

from gptcli.tables.cells import MAX_FIELD_CHARACTERS
from gptcli.tables.header import RawRow

_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')
_WHOLLY_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def split_tsv(
    lines: Iterator[str], separator: str, width: int | None, quotes_are_text: bool, note: Callable[[str], None]
) -> Iterator[RawRow]:
    """Yield the rows. `width` is the header's number of fields, or None while the header is being looked for."""
    ahead: deque[str] = deque()
    is_noted = False

    def look_ahead(distance: int) -> str:
        if len(ahead) < distance:
            ahead.append(next(lines, ""))
        return ahead[distance - 1]

    number = 1
    while line := ahead.popleft() if ahead else next(lines, ""):
        content = line.rstrip("\r\n")
        cells = content.split(separator) if content else []
        extra_lines = 0
        if not quotes_are_text and (content.startswith('"') or f'{separator}"' in content):
            quoted, extra_lines = _split_quoted(line, separator, look_ahead)
            full = width or len(cells)
            if not extra_lines:
                is_valid = width is None or len(quoted) >= full or len(cells) < full
            elif are_whole_rows([line, ahead[extra_lines - 1]], separator, full) and (width or full > 1):
                is_valid = False
                if width and not is_noted:
                    is_noted = True
                    note(f"line {number}: a quote mark that closes only in a later row was kept as text.")
            else:
                is_valid = width is None or (len(quoted) >= full and not any(quoted[full:]))
            cells, extra_lines = (quoted, extra_lines) if is_valid else (list(map(_unquote, cells)), 0)
        yield RawRow(number, cells)
        for _ in range(extra_lines):
            ahead.popleft()
        number += 1 + extra_lines


def are_whole_rows(lines: list[str], separator: str, width: int) -> bool:
    return all(line.count(separator) + 1 >= width for line in lines)


def _unquote(field: str) -> str:
    return field[1:-1].replace('""', '"') if _WHOLLY_QUOTED.fullmatch(field) else field


def _split_quoted(line: str, separator: str, look_ahead: Callable[[int], str]) -> tuple[list[str], int]:
    """Split a row, taking every validly quoted field as one. Return the fields and the further lines they took."""
    fields, position, extra_lines = [], 0, 0
    while True:
        if line.startswith('"', position) and (
            closed := _close_quote(line, position, separator, extra_lines, look_ahead)
        ):
            field, line, position, extra_lines = closed
        else:
            field = line[position:].partition(separator)[0].rstrip("\r\n")
            position += len(field)
        fields.append(field)
        if not line.startswith(separator, position):
            return fields, extra_lines
        position += len(separator)


def _close_quote(
    line: str, position: int, separator: str, extra_lines: int, look_ahead: Callable[[int], str]
) -> tuple[str, str, int, int] | None:
    """Read a quoted field. Return its text, its last line, where it ends and the lines taken, or None if invalid."""
    parts, size = [], 0
    position += 1
    while line and size <= MAX_FIELD_CHARACTERS:
        parts.append(next(_QUOTED_TEXT.finditer(line, position))[0])
        size += len(parts[-1])
        end = position + len(parts[-1]) + 1
        if end <= len(line):
            if end < len(line) and not line.startswith((separator, "\r", "\n"), end):
                return None
            return "".join(parts).replace('""', '"'), line, end, extra_lines
        extra_lines += 1
        line, position = look_ahead(extra_lines), 0
    return None
