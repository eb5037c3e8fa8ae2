"""Choose the text, label and answer columns of a user's table.

The rule: use the flag; else the column with a usual name; else the only column of prose as the text and the only one
with few values as the label; else the only column that is left. Otherwise, refuse and name the flag.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from statistics import median
from typing import Literal

from gptcli.data.tasks.examples import Format, text_counts
from gptcli.data.tasks.labels import as_bit, is_structure, label_key
from gptcli.errors import UsageError
from gptcli.tables import Row, Table, cell_text, fold
from gptcli.tables.cells import excerpt, is_blank, number_readings

REVIEW_COLUMNS = ("review", "suggestion", "confidence")
# The last alternative is the empty name, which pandas gives its index.
_ID_NAME = re.compile(r"(.* )?(id|idx|index|uid|uuid|guid)( \d+)?|qid \d|no|nr|row|unnamed \d+|index level \d+|")
_LABEL_NAMES = ({"gold label"}, {"label", "labels"}, {"class", "target"})  # in order of precedence
LABEL_WORDS = {"label", "labels", "class", "category", "sentiment", "intent", "topic", "emotion", "tags", "cats"}
SCORE_WORDS = {"score", "rating", "stars", "similarity"}
_ANSWER_WORDS = {"answer", "correct", "solution", "gold", "key"}
_TITLE_WORDS = {"title", "subject", "headline", "summary"}
_BODY_WORDS = {"text", "body", "description", "content", "abstract", "review", "message", "article"}
_QUESTION_WORDS = {"question", "query", "prompt", "stem"}
_PASSAGE_WORDS = {"passage", "context", "story", "paragraph", "document", "premise", "sentence"} | _BODY_WORDS
TEXT_WORDS = {"comment", "tweet", "utterance", "hypothesis"} | _TITLE_WORDS | _QUESTION_WORDS | _PASSAGE_WORDS
PAIRS: dict[tuple[str, ...], Format | None] = {
    ("premise", "hypothesis"): "entailment",
    ("question 1", "question 2"): "similarity",
    ("sentence 1", "sentence 2"): None,
}
_TOTAL = re.compile(r"((grand |sub)?total[se]?|sum(me)?|gesamt|totaal|итого|合計|合计):?( \(?\d+( rows)?\)?)?")
_CHOICE_NAME = re.compile(r"(|choice|option|opt|answer|ending|alternative|candidate) ?([a-z]|\d+)")
_CHOICE_LIST_NAMES = {"choices", "options", "answers", "endings", "alternatives", "candidates"}

Kind = Literal["text", "few values", "0/1", "nested", "id", "empty", "other"]


def spaced_name(name: str) -> str:
    """Spell a column's name as lower-case words: "pairID", "Pair ID" and "pair_id" are all "pair id"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def is_named(name: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(spaced_name(name).split())


def ambiguity(table: Table, question: str, hint: str) -> UsageError:
    return UsageError(f"Cannot tell {question} in {table.path}. {table.list_columns()}\n{hint}")


def too_few_columns(table: Table, free: dict[str, Kind]) -> UsageError:
    hint = "It needs a plain column of texts and one of labels."
    if name := next((name for name in free if free[name] == "nested"), None):
        hint += f' "{name}" holds nested data or bytes, such as {excerpt("".join(first_cells(table, name)[:1]))}.'
    return ambiguity(table, "which columns to read", hint)


def added_review_columns(columns: Sequence[str]) -> dict[str, str]:
    """Return the file's names, such as `review_2`, for the last three columns if `gptcli review` added them."""
    added = dict(zip(REVIEW_COLUMNS, columns[-3:], strict=False))
    are_added = len(columns) > 3 and all(re.fullmatch(rf"{name}(_\d+)?", fold(added[name])) for name in added)
    return added if are_added else {}


def column_kinds(table: Table, max_rows: int | None = None) -> dict[str, Kind]:
    """Return each column's kind. Training looks at every row, because its file may be sorted by class."""
    if not (rows := list(islice(table.rows(), max_rows))):
        raise UsageError(f"{table.path} has a header but no rows. Add a row for each example.")
    return {name: _kind(name, [row.cells[name] for row in rows]) for name in table.columns}


def _kind(name: str, cells: list[object]) -> Kind:
    if not (cells := [cell for cell in cells if cell_text(cell).strip() not in ("", "[]", "{}")]):
        return "empty"
    texts = [cell_text(cell).strip()[:500] for cell in cells[:: 1 + len(cells) // 2_000]]
    has_text_name = is_named(name, TEXT_WORDS) and not is_named(name, LABEL_WORDS)
    is_json_text = has_text_name and isinstance(cells[0], str)
    if not is_json_text and all(isinstance(cell, bytes) or is_structure(cell) for cell in cells[:5]):
        return "nested"
    distinct = len(set(map(fold, texts)))
    repeats, words = 2 * distinct <= len(texts), median(map(_count_words, texts))
    if distinct > 1 and words >= (6 if repeats else 3):
        return "text"
    is_counter = all(map(str.isdecimal, texts)) and distinct == len(texts) > 3
    if is_counter or _ID_NAME.fullmatch(spaced_name(name)):
        return "id"
    if has_text_name and (words > 1 or fold(name) == "text"):
        return "text"
    if distinct <= 4 and sum(as_bit(text) is None for text in texts) <= 0.1 * len(texts):  # an odd cell is a bad row
        return "0/1"
    return "few values" if distinct > 1 and (repeats or all(map(number_readings, texts))) else "other"


def _count_words(text: str) -> float:
    """Count the words of a text. A short one that is full of digits, such as a date, counts as a single word."""
    unspaced = len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text))  # Thai, Japanese and Chinese
    count = sum(any(map(str.isalpha, word)) for word in text.split()) + unspaced / 2
    return min(count, 1) if len(text) < 40 and 4 * sum(map(str.isdecimal, text)) > len(text) else count


def find_label_columns(free: dict[str, Kind], *, has_choices: bool, multi_label: bool) -> list[str]:
    """Return the columns that the rule leaves for the label. There are several if it does not settle on one."""
    for names in _LABEL_NAMES:
        if named := [name for name in free if spaced_name(name) in names]:
            return named
    vocabulary = _ANSWER_WORDS if has_choices else LABEL_WORDS | SCORE_WORDS
    named = [name for name in free if is_named(name, vocabulary) and (has_choices or free[name] != "text")]
    bits = [name for name in free if free[name] == "0/1"]
    if multi_label and len(bits) > 1 and set(named) <= set(bits):
        return bits
    few = [name for name in free if free[name] in ("few values", "0/1")]
    return named or few or [name for name in free if free[name] in ("other", "nested")]


def find_text_columns(free: dict[str, Kind]) -> list[str]:
    texts = [name for name in free if free[name] == "text"]
    return texts or [name for name in free if free[name] in ("few values", "other")]


def choose_text_columns(table: Table, free: dict[str, Kind], format: Format | None) -> list[str]:
    """Return the text column, the two of a pair, or a title and a body, among the columns that have no role yet."""
    by_name = {spaced_name(name): name for name in free}
    pair = next((pair for pair in PAIRS if by_name.keys() >= set(pair)), None)
    if pair and format not in ("classification", "multiple-choice"):
        return [by_name[name] for name in pair]
    texts = find_text_columns(free)
    if not texts:
        raise too_few_columns(table, free)
    if format == "multiple-choice" and len(texts) > 1:  # Another text, such as an explanation, may give the answer.
        if not set(spaced_name(" ".join(texts)).split()) <= _PASSAGE_WORDS | _QUESTION_WORDS:
            raise ambiguity(table, "which columns hold the passage and the question", "Name them with --text-column.")
        texts.sort(key=lambda name: is_named(name, _QUESTION_WORDS))
    if len(texts) not in text_counts(format) and not are_title_and_body(texts):
        hint = "Name each, in order, with --text-column. To join several, add --format classification too."
        raise ambiguity(table, "which columns hold the text", hint)
    return texts


def are_title_and_body(names: Sequence[str]) -> bool:
    bodies = [name for name in names if not is_named(name, _TITLE_WORDS)]
    return len(names) == 2 and len(bodies) == 1 and is_named(bodies[0], _BODY_WORDS)


def check_header(table: Table, named: Sequence[str]) -> None:
    """Refuse a header that looks like data, unless it has a usual name, or one `named` by a flag or by the model."""
    if not table.has_header_row or table.columns[:2] in (["0", "1"], ["1", "2"]):  # pandas numbers its columns
        return
    like_data = [name for name in table.columns if _is_like(name, first_cells(table, name))]
    expected = {*map(spaced_name, named), *TEXT_WORDS, *LABEL_WORDS, *SCORE_WORDS, "id"}
    if any(spaced_name(name) in expected for name in table.columns if name not in like_data):
        return
    sentences = [name for name in table.columns if len(name.split()) > 3 and not name.endswith(("?", ":"))]
    if suspects := like_data + sentences + (table.columns if len(table.columns) == 1 else []):
        raise UsageError(
            f"{table.path} seems to have no header: its first row, with {excerpt(suspects[0])}, is like the others. "
            "Add --no-header. If it has a header, name the text's column with --text-column."
        )


def first_cells(table: Table, column: str) -> list[str]:
    return [text for row in islice(table.read(), 500) if (text := cell_text(row.cells.get(column)).strip()[:200])]


def _is_like(name: str, cells: list[str]) -> bool:
    """Match a header that is one of its column's values, or a number among numbers."""
    is_numeric = sum(bool(number_readings(cell)) for cell in cells) > 0.8 * len(cells)
    return bool(is_numeric and number_readings(name)) or label_key(name) in map(label_key, cells)


def find_choice_columns(names: Sequence[str]) -> list[str]:
    """Return the columns named as a run of answers (option_a, option_b; A, B, C) or as a list of them, if any."""
    matches = {name: match for name in names if (match := _CHOICE_NAME.fullmatch(spaced_name(name)))}
    places = {name: int(m[2]) if m[2].isdecimal() else ord(m[2]) - ord("a") for name, m in matches.items()}
    run = sorted((name for name in places if not name.isdecimal()), key=places.__getitem__)
    is_one_run = len(run) > 1 and len({matches[name][1] for name in run}) == 1 and places[run[0]] <= 1
    if is_one_run and places[run[-1]] - places[run[0]] == len(run) - 1:
        return run
    lists = [name for name in names if spaced_name(name.rpartition(".")[2]) in _CHOICE_LIST_NAMES]
    return lists if len(lists) == 1 else []


def without_totals_and_rejects(table: Table, label_columns: Sequence[str]) -> Table:
    """Leave out the rows that are no examples: a last row of totals, and labels that were rejected in Prodigy."""
    has_verdicts = "answer" not in map(fold, label_columns) and table.has_column("label")

    def read() -> Iterator[Row]:
        rejected = 0
        filled = (row for row in table.read() if row.fault or not all(map(is_blank, row.cells.values())))
        for row, following in pairwise(chain(filled, [Row(0, {})])):
            cells = [] if following.line else [text for cell in row.cells.values() if (text := fold(cell_text(cell)))]
            if table.has_header_row and cells and _TOTAL.fullmatch(cells[0]) and all(map(number_readings, cells[1:])):
                table.note(f"{table.where(row)}: left out 1 row of totals.")
            elif has_verdicts and row.cells.get("answer") in ("reject", "ignore"):
                rejected += 1
            else:
                yield row
        if rejected:
            table.note(f'{table.path}: left out {rejected:,} rows whose "answer" is reject or ignore.')

    return replace(table, read=read)


def with_nested_answers(table: Table) -> Table:
    """Open up a column of objects that hold a question with its answers, as `question.stem` and `question.choices`."""
    first = next((row.cells for row in table.read() if not row.fault), {})
    nested = {name: cell for name, cell in first.items() if isinstance(cell, dict) and cell.keys() & _CHOICE_LIST_NAMES}
    inner = {f"{name}.{key}": (name, key) for name, cell in nested.items() for key in cell}

    def read() -> Iterator[Row]:
        for row in table.read():
            objects = {name: cell if isinstance(cell := row.cells.get(name), dict) else {} for name in nested}
            opened = {column: objects[name].get(key) for column, (name, key) in inner.items()}
            yield replace(row, cells=row.cells | opened)

    columns = [*(name for name in table.columns if name not in nested), *inner]
    return replace(table, columns=columns, read=read) if nested else table
