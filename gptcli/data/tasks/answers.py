"""Multiple choice: a row's answers, and how its label names the right one."""

import re
from collections.abc import Sequence
from typing import Any

from gptcli.data.tasks.examples import AnswerStyle, KeyedChoices
from gptcli.data.tasks.labels import clean_text, label_key, read_label
from gptcli.errors import UsageError
from gptcli.tables import Row, Table
from gptcli.tables.cells import excerpt, parse_cell

STYLE_NAMES: dict[AnswerStyle, str] = {
    "letter": "a letter",
    "lowercase-letter": "a letter",
    "position-from-0": "a position from 0",
    "position-from-1": "a position from 1",
    "text": "the answer's text",
    "key": "the answer's own key",
}
_STYLES: tuple[AnswerStyle, ...] = ("key", "text", "letter", "position-from-0", "position-from-1")
_LETTER = re.compile(r"\(?([a-z])[.)]?")


def read_choices(table: Table, row: Row, columns: Sequence[str], *, is_published: bool = False) -> tuple[str, ...]:
    """Return a row's answers, from a column each or from one column that holds them all."""
    cells, keys = [row.cells[column] for column in columns], list[object]()
    if is_published and len(cells) == 1 and isinstance(cells[0], list):
        return tuple(map(clean_text, cells[0]))
    if len(cells) == 1:
        cells, keys = _unpack_choices(parse_cell(cells[0]))
        if not cells:
            raise table.bad(
                row,
                f'column "{columns[0]}" is not a list of answers, such as ["red", "blue"]. '
                "Write one, or give each answer a column and name each with --choice-column.",
            )
    if any(isinstance(cell, list | dict | bytes) for cell in cells):
        raise table.bad(row, "an answer is a list, an object or bytes. Write each answer as a text.")
    texts = list(map(clean_text, cells))
    while texts and not texts[-1]:
        texts.pop()
    if "" in texts:
        raise table.bad(row, f"answer {texts.index('') + 1} is empty, but not the last. Fill it in.")
    if len(texts) < 2:
        raise table.bad(row, "the row has fewer than two answers. Add them.")
    if len(keys) < len(texts) or None in keys:
        return tuple(texts)
    choices = KeyedChoices(texts)
    choices.keys = list(map(clean_text, keys[: len(texts)]))
    return choices


def _unpack_choices(cell: Any) -> tuple[list[object], list[object]]:
    """Return the answers in a cell, and their names if it gives them."""
    match cell:
        case {"text": list(texts), "label": list(keys)}:
            return texts, keys
        case {"text": list(texts)}:
            return texts, []
        case dict():
            return list(cell.values()), list(cell)
        case list() if all(isinstance(item, dict) and "text" in item for item in cell):
            return [item["text"] for item in cell], [item.get("label") for item in cell]
    return (cell if isinstance(cell, list) else []), []


def find_answer(label: str, choices: Sequence[str], style: AnswerStyle) -> int | None:
    """Return the position that a label names in the given style, or None if it names none."""
    key = label_key(label)
    if style == "key":
        keys = list(map(label_key, choices.keys)) if isinstance(choices, KeyedChoices) else []
        return keys.index(key) if key in keys else None
    if style == "text":
        if label in choices:  # Answers may differ in nothing but case.
            return choices.index(label)
        matches = [choice for choice in choices if label_key(choice) == key]
        return choices.index(matches[0]) if len(set(matches)) == 1 else None
    if style in ("letter", "lowercase-letter"):
        position = ord(match[1]) - ord("a") if (match := _LETTER.fullmatch(key)) else -1
    else:
        position = int(key) - (style == "position-from-1") if key.isdecimal() and len(key) < 9 else -1
    return position if 0 <= position < len(choices) else None


def spell_answer(position: int, choices: Sequence[str], style: AnswerStyle | None) -> str:
    if style == "key" and isinstance(choices, KeyedChoices):
        return choices.keys[position]
    if style in ("position-from-0", "position-from-1"):
        return str(position + (style == "position-from-1"))
    if style in ("letter", "lowercase-letter") and position < 26:
        return chr(ord("A" if style == "letter" else "a") + position)
    return choices[position]


def infer_answer_style(
    table: Table, label_column: str, choice_columns: Sequence[str], preferred: AnswerStyle | None = None
) -> AnswerStyle:
    """Return the one style that explains every row. `preferred`, the training file's, is taken whenever it does."""
    styles = list(_STYLES)
    first_conflict: dict[tuple[AnswerStyle, AnswerStyle], tuple[Row, str]] = {}
    lowercase_lead = 0

    def try_styles(row: Row) -> tuple[Row, str, dict[AnswerStyle, int]]:
        label, choices = read_label(table, row, label_column), read_choices(table, row, choice_columns)
        positions = {style: found for style in styles if (found := find_answer(label, choices, style)) is not None}
        if label and not positions:
            ways = " or ".join(STYLE_NAMES[style] for style in styles if style != "key" or len(styles) == 1)
            cause = f"the label {excerpt(label)} names none of the row's {len(choices)} answers."
            raise table.bad(row, f"{cause} Write {ways}, the same way in every row.")
        return row, label, positions

    for row, label, positions in table.map(try_styles):
        if not label:
            continue
        styles = list(positions)
        for pair in ((one, other) for one in positions for other in positions if positions[one] != positions[other]):
            first_conflict.setdefault(pair, (row, label))
        lowercase_lead += 1 if label.islower() else -1
    if "key" in styles:
        return "key"
    if preferred and ("letter" if preferred == "lowercase-letter" else preferred) in styles:
        return preferred
    for (one, other), (row, label) in first_conflict.items():
        if one in styles and other in styles:
            raise UsageError(
                f"{table.where(row)}: the label {excerpt(label)} may be {STYLE_NAMES[one]} or {STYLE_NAMES[other]}, "
                f"and no row settles it. Write the labels as {STYLE_NAMES['text' if 'letter' in styles else 'letter']}."
            )
    return "lowercase-letter" if styles[0] == "letter" and lowercase_lead > 0 else styles[0]
