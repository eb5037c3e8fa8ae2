"""Work out which columns of a user's table hold the texts, the answers and the label, from names and contents."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gptcli.data.own.columns import LABEL_WORDS, SCORE_WORDS, TEXT_WORDS, Profile, spaced_name, words
from gptcli.data.tasks.examples import Format, text_counts
from gptcli.data.tasks.labels import LABEL_SHAPES, as_bit
from gptcli.errors import UsageError
from gptcli.tables import Row, Table, cell_text
from gptcli.tables.cells import excerpt

_LABEL_NAMES = ({"gold label"}, {"label", "labels"}, {"class", "target"})
_ANSWER_WORDS = {"answer", "correct", "solution", "gold", "key", "right"}
_QUESTION_WORDS = {"question", "query", "prompt"}
_PASSAGE_WORDS = {"passage", "article", "context", "ctx", "story", "text", "paragraph", "document", "premise"}
_PASSAGE_WORDS |= {"sentence", "content", "body", "background", "scenario", "dialogue", "stem", "q"}
EXPLANATION_WORDS = {"rationale", "explanation", "reason", "reasoning", "justification", "feedback"}
_PAIRS: dict[tuple[str, str], Format | None] = {
    ("premise", "hypothesis"): "entailment",
    ("text", "hypothesis"): "entailment",
    ("question 1", "question 2"): "similarity",
    ("sentence 1", "sentence 2"): None,
    ("sentence a", "sentence b"): None,
    ("text 1", "text 2"): None,
    ("text a", "text b"): None,
}
_TITLE_WORDS = {"title", "subject", "headline", "summary"}
_BODY_WORDS = {"body", "description", "content", "text", "abstract", "review", "message", "article"}
_CHOICE_NAME = re.compile(r"(?:(choice|option|opt|answer|ending|alternative|candidate) ?([a-z]|\d+))|([a-z])")
_CHOICE_LIST_NAMES = {"choices", "options", "answers", "endings", "alternatives", "candidates"}


def ambiguity(table: Table, question: str, way_out: str) -> UsageError:
    return UsageError(f"Cannot tell {question} in {table.path}. {table.list_columns()}\n{way_out}")


def find_choice_columns(names: Sequence[str]) -> list[str]:
    """Return the columns named as a run of answers (option_a, option_b; A, B, C) or as a list of them, if any."""
    runs: dict[str | None, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := _CHOICE_NAME.fullmatch(spaced_name(name)):
            place = match[2] or match[3]
            runs[match[1]][int(place) if place.isdecimal() else ord(place) - ord("a")] = name
    found = []
    for run in runs.values():
        first = min(run)
        length = next(length for length in range(len(run) + 1) if first + length not in run)
        if first <= 1 and length > 1:
            found.append([run[first + step] for step in range(length)])
    found = found or [[name] for name in names if spaced_name(name.rpartition(".")[2]) in _CHOICE_LIST_NAMES]
    return found[0] if len(found) == 1 else []


def refuse_nested(table: Table, profiles: list[Profile], labels: list[str], choices: list[str]) -> None:
    """Refuse a table whose label is nested data, or that lacks a text or a label unless they are inside such data."""
    nested = [column for column in profiles if column.nested_cell and column.name not in choices]
    has_label = labels or any(column.is_named(LABEL_WORDS) and not column.nested_cell for column in profiles)
    as_label = [each for each in nested if each.name in labels or (_is_label_name(each.name) and not has_label)]
    if as_label:
        cell = excerpt(as_label[0].nested_cell)
        raise UsageError(f'{table.path}: column "{as_label[0].name}" holds {cell}. {LABEL_SHAPES}')
    usable = [column for column in profiles if column not in nested and not (column.is_id or column.is_time)]
    usable = [column for column in usable if not column.is_constant or column.name in labels]
    if nested and (len(usable) < 2 or not any(column.mean_words and not column.is_structure for column in usable)):
        column = max(nested, key=lambda column: column.distinct)
        raise UsageError(
            f'{table.path}: column "{column.name}" holds nested data or bytes, such as {excerpt(column.nested_cell)}, '
            "which are not read. Save the text and the label as plain columns of their own."
        )


def _is_label_name(name: str) -> bool:
    return spaced_name(name) in ("label", "labels", "tags", "cats")


def choose_label_set_columns(free: list[Profile]) -> list[str]:
    """Return the 0/1 columns, if there are several and no other column is named as the labels."""
    binary = [column.name for column in free if column.is_binary]
    has_named = any(_is_label_name(column.name) and not column.is_binary for column in free)
    return binary if len(binary) > 1 and not has_named else []


def choose_label_columns(table: Table, free: list[Profile], texts: list[str], choices: list[str]) -> list[str]:
    """Pick the label, or its one-hot columns, among those without a role. `texts` are those named by flags."""
    has_texts, has_choices = bool(texts), bool(choices)
    for usual in _LABEL_NAMES:
        named = [column for column in free if spaced_name(column.name) in usual]
        if len(named) == 1:
            return [named[0].name]
    if len(free) + has_texts < 2:
        way_out = f"It needs a column of texts and one of labels. {table.separator_doubt}".strip()
        raise ambiguity(table, "which column holds the label", way_out)
    if has_texts and len(free) == 1:
        return [free[0].name]
    varied = [column for column in free if not column.is_constant]
    if len(free) > 2 and len(varied) + has_texts >= 2:
        free = varied
    if len(free) == 2 and not has_texts and not has_choices:
        return [_choose_from_two(table, free)]
    short = [column for column in free if column.is_numeric or not _is_text(column, free)]
    short = [column for column in short if not column.is_time] or short
    named = [column for column in free if has_choices and column.is_named(_ANSWER_WORDS)]
    named = named or [column for column in short if column.is_named(LABEL_WORDS | SCORE_WORDS)]
    candidates = named or short
    names = [column.name for column in candidates]
    if len(names) == 1 or (names and not has_choices and _are_one_hot(table, names)):
        return names
    way_out = "Name the one to predict with --label-column."
    if not has_choices and sum(column.is_binary for column in free) > 1:
        way_out += " For all the 0/1 columns, add --multi-label."
    raise ambiguity(table, "which column holds the label", way_out)


def _are_one_hot(table: Table, names: list[str]) -> bool:
    """A few rows may have an odd cell or no label. They are named when they are read."""
    rows = [[as_bit(cell_text(row.cells[name])) for name in names] for row in table.rows()]
    good = sum(bits.count(1) == 1 and None not in bits for bits in rows)
    return good >= 0.9 * len(rows) and all(bits.count(1) <= 1 for bits in rows)


def _choose_from_two(table: Table, pair: list[Profile]) -> str:
    def likeness_to_text(column: Profile) -> tuple[float, ...]:
        by_name = column.is_named(TEXT_WORDS) - column.is_named(LABEL_WORDS)
        return not (column.is_numeric or column.is_structure), column.distinct, by_name, column.mean_characters

    label, text = sorted(pair, key=likeness_to_text)
    if likeness_to_text(label) == likeness_to_text(text):
        raise ambiguity(table, "which column holds the label", "Name the one to predict with --label-column.")
    return label.name


def _is_text(column: Profile, among: list[Profile]) -> bool:
    """Texts have several words and seldom repeat, unlike a label such as "very good"."""
    if column.is_named(TEXT_WORDS) and not column.is_named(LABEL_WORDS | SCORE_WORDS) and column.mean_words > 0:
        return column.mean_words > 1.5 or len(words(column.name)) == 1 or words(column.name)[-1].isdecimal()
    repeats = column.distinct * 5 <= max(other.distinct for other in among)
    return column.mean_words >= (6 if repeats else 1.5)


def choose_text_columns(table: Table, free: list[Profile], format: Format | None) -> list[str]:
    """Pick the one or two text columns among those that have no role yet."""
    if not (free := [column for column in free if not column.is_structure]):
        raise ambiguity(table, "which column holds the text", "No other column holds plain texts. Add one.")
    worded = [column for column in free if not column.is_numeric and not column.is_time] or free
    if format == "multiple-choice":  # an explanation gives the answer away
        worded = [column for column in worded if not column.is_named(EXPLANATION_WORDS | _ANSWER_WORDS)] or worded
    texts = [column for column in worded if _is_text(column, free)]
    named = [column for column in texts if column.is_named(TEXT_WORDS)]
    is_pair = format in ("entailment", "similarity")
    if format not in ("classification", "multiple-choice") and (pair := _find_pair([each.name for each in worded])):
        return pair
    if named and not is_pair:  # Beside a column called "text", an author's name is not a second text.
        texts = [column for column in texts if column in named or (column.mean_words >= 3 and not column.is_constant)]
    is_joined = format == "classification" and (len(texts) == 2 or texts == named != [])
    if len(texts) < 1 + is_pair:
        texts = worded
    is_title_and_body = len(texts) == 2 and format_of_pair([column.name for column in texts]) == "classification"
    if format == "classification" and len(named) == 1 and not is_title_and_body:
        texts = named
    if len(texts) not in text_counts(format) and not (is_joined or is_title_and_body):
        way_out = "Name each, in order, with --text-column. To join more than two, add --format classification too."
        raise ambiguity(table, "which columns hold the text", way_out)
    if format == "multiple-choice" and len(texts) == 2:
        if unknown := [column.name for column in texts if not column.is_named(_PASSAGE_WORDS | _QUESTION_WORDS)]:
            way_out = "Name the passage, if there is one, and then the question with --text-column."
            raise ambiguity(table, f'whether the model may read "{unknown[0]}", which might give the answer', way_out)
        texts.sort(key=lambda column: column.is_named(_QUESTION_WORDS))
    return [column.name for column in texts]


def _find_pair(names: Sequence[str]) -> list[str]:
    by_words = {spaced_name(name): name for name in names}
    return next(([by_words[name] for name in pair] for pair in _PAIRS if by_words.keys() >= set(pair)), [])


def format_of_pair(names: Sequence[str]) -> Format | None:
    """Return the format that the names of two text columns settle, if they do."""
    bodies = [name for name in names if _TITLE_WORDS.isdisjoint(words(name))]
    if len(bodies) == 1 and _BODY_WORDS.intersection(words(bodies[0])):
        return "classification"
    return next((format for pair, format in _PAIRS.items() if set(pair) == set(map(spaced_name, names))), None)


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
