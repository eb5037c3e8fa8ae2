"""What the columns of a user's table look like, and whether their names are really its first row of data."""

import re
from collections.abc import Sequence
from itertools import islice, pairwise
from statistics import fmean

from gptcli.data.tasks.labels import as_bit, find_missing, is_structure, label_items, label_key
from gptcli.errors import UsageError
from gptcli.tables import Table, cell_text, fold
from gptcli.tables.cells import excerpt, number_readings
from gptcli.tables.header import USUAL_NAMES

_FIRST_ROWS, _SAMPLE_ROWS = 500, 2_000
# The last alternative is the empty name, which pandas gives its index.
_ID_NAME = re.compile(r"(.* )?(id|idx|index|uid|uuid|guid)( \d+)?|qid \d|no|nr|row|unnamed \d+|index level \d+|")
LABEL_WORDS = {"label", "labels", "class", "target", "category", "sentiment", "intent", "topic", "emotion", "y"}
LABEL_WORDS |= {"tags", "categories", "topics", "genres", "cats"}
SCORE_WORDS = {"score", "rating", "stars", "similarity", "duplicate"}
TEXT_WORDS = {
    *("text", "sentence", "review", "comment", "message", "tweet", "content", "body", "document", "utterance"),
    *("premise", "hypothesis", "question", "passage", "article", "context", "story", "prompt", "title", "description"),
}
_TEXT_HEADERS = TEXT_WORDS | {"input", "feedback", "post", "headline", "query", "abstract", "phrase", "remark"}
_TIME_WORDS = re.compile(
    r"(?i:\b(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|\b(?:[ap]m|at)\b)"
    r"|\b[A-Z]{2,3}[TC]\b|(?<=\d)(?:[TZ]|st|nd|rd|th)"
)


def words(name: str) -> list[str]:
    """Split a column's name into lower-case words: "pairID", "Pair ID" and "pair_id" are alike."""
    return re.findall(r"[^\W\d_]+|\d+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def _is_text_name(name: str) -> bool:
    """Match "Review", "review_text" and "Email text", but not a text such as "Great story"."""
    parts = [part.removesuffix("s") for part in words(name)]
    if len(name.split()) == 1:
        return bool(_TEXT_HEADERS.intersection(parts))
    return len(parts) == 2 and (parts[1] == "text" or _TEXT_HEADERS.issuperset(parts))


def spaced_name(name: str) -> str:
    return " ".join(words(name))


class Profile:
    """What a column looks like, from those of its cells in the first rows that are not empty."""

    def __init__(self, table: Table, name: str, cells: list[object], *, are_all_rows: bool) -> None:
        texts = [cell_text(cell).strip()[:500] for cell in cells]
        # A column that is named as a text may well hold JSON as text.
        others = [cell for cell in cells if not (isinstance(cell, str) and _is_text_name(name))]
        structures = [cell for cell in others if isinstance(cell, bytes) or is_structure(cell)]
        nested = [cell for cell in structures if label_items(cell) is None]
        self.name = name
        self.is_structure = 2 * len(structures) > len(cells)  # lists or objects, which are never a text
        self.nested_cell = cell_text(nested[0]) if 2 * len(nested) > len(cells) else ""  # if they are no labels either
        worded = [" ".join(label_items(cell) or [])[:500] for cell in structures] if self.is_structure else texts
        self.mean_words = fmean(map(_count_words, worded))
        self.mean_characters = fmean(map(len, texts))
        self.distinct = len(set(map(fold, texts)))
        self.is_constant = self.distinct == 1 and are_all_rows  # A longer file may be sorted by class.
        self.is_numeric = _are_numbers(texts)
        self.is_binary = _are_bits(texts)
        self.is_time = not self.is_numeric and all(map(_is_time, texts))

        are_whole, repeats = all(map(str.isdecimal, texts)), self.distinct < len(texts)
        is_counter = are_whole and len(texts) > 3 and all(int(high) - int(low) == 1 for low, high in pairwise(texts))
        is_unnamed_index = name == "column 1" and are_whole and not repeats
        has_id_name = bool(_ID_NAME.fullmatch(spaced_name(name))) and self.mean_words < 2
        # A category_id can be the label, and so can any column of a pair whose values repeat.
        is_half_of_pair = len(table.columns) == 2 and (repeats or not has_id_name)
        may_be_label = self.is_named(LABEL_WORDS | SCORE_WORDS) or is_half_of_pair
        self.is_id = (has_id_name or is_counter or is_unnamed_index) and not may_be_label

    def is_named(self, vocabulary: set[str]) -> bool:
        return not vocabulary.isdisjoint(words(self.name))


def profile_columns(table: Table) -> list[Profile]:
    """Profile the columns that are not empty."""
    rows = list(islice(table.rows(), _SAMPLE_ROWS))
    if not rows:
        raise UsageError(f"{table.path} has a header but no rows. Add a row for each example.")
    profiles = []
    for name in table.columns:
        if cells := [row.cells[name] for row in rows if cell_text(row.cells[name]).strip() not in ("", "[]", "{}")]:
            profiles.append(Profile(table, name, cells, are_all_rows=len(rows) < _SAMPLE_ROWS))
    return profiles


def first_cells(table: Table, column: str) -> list[str]:
    cells = (cell_text(row.cells.get(column)).strip()[:200] for row in islice(table.read(), _FIRST_ROWS))
    return list(filter(None, cells))


def check_header(table: Table, named: Sequence[str], known: Sequence[str] = ()) -> None:
    """Refuse a file whose first example would be lost as its header, and point out one that might be.

    Args:
        named: The columns that flags name.
        known: The text columns of the model that is to read the file, if it is trained already.
    """
    if not table.has_header_row:
        return
    below = {name: first_cells(table, name) for name in table.columns}
    text = max(below, key=lambda name: fmean(map(_count_words, below[name] or [""])))
    named, known = list(map(fold, named)), list(map(fold, known))
    is_lone_column = len(below) == 1 and bool(known)  # a list of texts, where nothing else tells a name from a text
    is_name = fold(text) in known or _is_text_name(text) or (text.isdecimal() and not is_lone_column)
    if fold(text) in named or (is_name and not (is_lone_column and table.title)):
        return
    like_data = [name for name, cells in below.items() if _is_like(name, cells)]
    unlike_data = {fold(name) for name in below if name not in like_data}
    is_short = len(text.split()) <= 2 and not text.endswith((".", "!", "?"))
    if not is_lone_column and unlike_data & {*named, *known, *(USUAL_NAMES if is_short else ())}:
        return
    is_vouched_for = is_short and any(fold(name) in named and not number_readings(name) for name in like_data)
    if is_lone_column or (len(below) > 1 and like_data and not is_vouched_for):
        raise UsageError(
            f"{table.path} seems to have no header: its first row, with {table.title or excerpt(text)}, is like the "
            "others. Add --no-header. If it has a header, name the text's column with --text-column."
        )
    if like_data or not is_short:
        table.header_doubt = f"If the row with {excerpt(text)} is data, and not the header, add --no-header."


def _is_like(name: str, cells: list[str]) -> bool:
    """Match a header that is one of its column's values, or a number among numbers."""
    if number_readings(name) and _are_numbers(cells):
        return True
    return label_key(name) in map(label_key, cells)


def _are_numbers(texts: list[str]) -> bool:
    return sum(bool(number_readings(text)) for text in texts) > 0.8 * len(texts)


def _are_bits(texts: list[str]) -> bool:
    """An odd cell makes a bad row, and not a column of another kind."""
    missing = set(find_missing(set(texts)))
    bits = [as_bit(text) for text in texts if text not in missing]
    return bool(bits) and bits.count(None) <= 0.1 * len(bits) and len(set(map(label_key, texts))) <= 4 + len(missing)


def _is_time(text: str) -> bool:
    return sum(map(str.isdecimal, text)) >= 4 and not re.search(r"[^\W\d]", _TIME_WORDS.sub("", text))


def _count_words(text: str) -> float:
    unspaced = len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text))  # Thai, Japanese and Chinese
    return sum(any(map(str.isalpha, word)) for word in text.split()) + unspaced / 2
