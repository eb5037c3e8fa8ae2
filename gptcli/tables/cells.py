"""What a cell says, as text or as a number, whichever file type held it."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import datetime, time
from typing import Any

MAX_FIELD_CHARACTERS = 10_000_000
TOO_LONG = f"is longer than the limit of {MAX_FIELD_CHARACTERS:,} characters"
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
BEFORE_FORMULA = re.compile(f"^'(?={FORMULA_START.pattern})")  # the apostrophe that makes it text

# Full-width ASCII, the minus sign, and marks of no width.
_PLAIN_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-"), 0xFEFF: None, 0x200B: None}
_PLAIN_NUMBER = r"[+-]?(?:\d+(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"
_GROUPED_NUMBER = r"[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{point}\d+)?"
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(f"{_PLAIN_NUMBER}|{_GROUPED_NUMBER}".format(point=f"[{mark}]", group=f"[{other} '’\xa0\u202f]"))
    for mark, other in (".,", ",.")
}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


def cell_text(cell: object) -> str:
    """Return the text of a cell as a CSV file would hold it: the number 1.0 is "1", and an empty cell is ""."""
    match cell:
        case str():
            return cell
        case None:
            return ""
        case bool():
            return "true" if cell else "false"
        case float() if math.isnan(cell):  # How pandas writes an empty cell.
            return ""
        case float():
            return repr(float(cell)).removesuffix(".0")
        case datetime() if cell.time() == time():  # Spreadsheets keep a date as its midnight.
            return cell.date().isoformat()
        case list() | tuple() | dict():
            return json.dumps(cell, ensure_ascii=False, default=cell_text)
    return str(cell)


def plain_value(value: Any) -> Any:
    """Return a Python, NumPy or pandas value in JSON's terms. A set becomes a sorted list, and pd.NA None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain_value(inner) for key, inner in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain_value, value), key=cell_text)
    if isinstance(value, list | tuple):
        return list(map(plain_value, value))
    if isinstance(value, bytearray):
        return bytes(value)
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()", "{}")


def parse_cell(cell: object) -> Any:
    """Return the list or dict that JSON, Python or NumPy saved as a cell's text. Any other cell stays as it is."""
    text = cell.strip() if isinstance(cell, str) else ""
    if text == "set()":
        return []
    if not is_bracketed(text):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text[0] == "[" and not re.search("[,:]", _QUOTED.sub("", text)):  # NumPy writes no commas
        text = "[" + ",".join(re.findall(rf"{_QUOTED.pattern}|\S+", text[1:-1])) + "]"
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if isinstance(value := plain_value(ast.literal_eval(text)), list | dict):
            return value
    return cell


def is_blank(cell: object) -> bool:
    return not cell_text(cell).strip()


def fold(name: str) -> str:
    """Return the form in which names are compared: without case, width, outer spaces or invisible marks."""
    return " ".join(unicodedata.normalize("NFC", name.translate(_PLAIN_FORMS)).casefold().split())


def excerpt(text: str) -> str:
    """Quote the start of a text for a message."""
    line = " ".join(text[:200].split())
    return f'"{line}"' if len(line) <= 60 else f'"{line[:57]}..."'


def number_readings(text: str) -> dict[str, float]:
    """Return the value of a text under each decimal mark that it may have: "1,234" is {".": 1234.0, ",": 1.234}."""
    text = text.translate(_PLAIN_FORMS).strip()
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(",", "."))
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(text)
    }


class ClassName(str):
    """A label that its file stores as a number, with the names beside the table."""

    number: int
