"""Work out which columns of a user's table hold the texts, the answers and the label, from names and contents."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import fmean

from gptcli.data.tasks.examples import Format, text_counts
from gptcli.data.tasks.labels import LABEL_SHAPES, as_bit, find_missing, is_structure, label_items, label_key
from gptcli.errors import UsageError
from gptcli.tables import Row, Table, cell_text, fold
from gptcli.tables.cells import excerpt, number_readings
from gptcli.tables.header import USUAL_NAMES

_FIRST_ROWS, _SAMPLE_ROWS = 500, 2_000
# The last alternative is the empty name, which pandas gives its index.
_ID_NAME = re.compile(r"(.* )?(id|idx|index|uid|uuid|guid)( \d+)?|qid \d|no|nr|row|unnamed \d+|index level \d+|")
_LABEL_NAMES = ({"gold label"}, {"label", "labels"}, {"class", "target"})
_ANSWER_WORDS = {"answer", "correct", "solution", "gold", "key", "right"}
LABEL_WORDS = {"label", "labels", "class", "target", "category", "sentiment", "intent", "topic", "emotion", "y"}
LABEL_WORDS |= {"tags", "categories", "topics", "genres", "cats"}
SCORE_WORDS = {"score", "rating", "stars", "similarity", "duplicate"}
TEXT_WORDS = {
    *("text", "sentence", "review", "comment", "message", "tweet", "content", "body", "document", "utterance"),
    *("premise", "hypothesis", "question", "passage", "article", "context", "story", "prompt", "title", "description"),
}
_TEXT_HEADERS = TEXT_WORDS | {"input", "feedback", "post", "headline", "query", "abstract", "phrase", "remark"}
_QUESTION_WORDS = {"question", "query", "prompt"}
_PASSAGE_WORDS = {"passage", "article", "context", "ctx", "story", "text", "paragraph", "document", "premise"}
_PASSAGE_WORDS |= {"sentence", "content", "body", "background", "scenario", "dialogue", "stem", "q"}
_EXPLANATION_WORDS = _ANSWER_WORDS | {"rationale", "explanation", "reason", "reasoning", "justification", "feedback"}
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
_TIME_WORDS = re.compile(
    r"(?i:\b(?:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|\b(?:[ap]m|at)\b)"
    r"|\b[A-Z]{2,3}[TC]\b|(?<=\d)(?:[TZ]|st|nd|rd|th)"
)
_CHOICE_NAME = re.compile(r"(?:(choice|option|opt|answer|ending|alternative|candidate) ?([a-z]|\d+))|([a-z])")
_CHOICE_LIST_NAMES = {"choices", "options", "answers", "endings", "alternatives", "candidates"}


def words(name: str) -> list[str]:
    """Split a column's name into lower-case words: "pairID", "Pair ID" and "pair_id" are alike."""
    return re.findall(r"[^\W\d_]+|\d+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def _is_text_name(name: str) -> bool:
    """Match "Review", "review_text" and "Email text", but not a text such as "Great story"."""
    parts = [part.removesuffix("s") for part in words(name)]
    if len(name.split()) == 1:
        return bool(_TEXT_HEADERS.intersection(parts))
    return len(parts) == 2 and (parts[1] == "text" or _TEXT_HEADERS.issuperset(parts))


def _plain(name: str) -> str:
    return " ".join(words(name))


@dataclass(frozen=True)
class Profile:
    """What the first rows of a column look like."""

    name: str
    distinct: int
    mean_words: float
    mean_characters: float
    is_numeric: bool
    is_id: bool
    is_constant: bool
    is_binary: bool
    is_time: bool
    is_structure: bool  # lists or objects, which are never a text
    nested_cell: str  # one of its cells, if they are not labels either

    def is_named(self, vocabulary: set[str]) -> bool:
        return not vocabulary.isdisjoint(words(self.name))


def profile_columns(table: Table) -> list[Profile]:
    """Profile the columns that are not empty."""
    rows = list(islice(table.rows(), _SAMPLE_ROWS))
    if not rows:
        raise UsageError(f"{table.path} has a header but no rows. Add a row for each example.")
    profiles = []
    for name in table.columns:
        cells = [cell for row in rows if cell_text(cell := row.cells[name]).strip() not in ("", "[]", "{}")]
        if not cells:
            continue
        # A column that is named as a text may well hold JSON as text.
        others = [cell for cell in cells if not (isinstance(cell, str) and _is_text_name(name))]
        structures = [cell for cell in others if isinstance(cell, bytes) or is_structure(cell)]
        nested = [cell for cell in structures if label_items(cell) is None]
        texts = [cell_text(cell).strip()[:500] for cell in cells]
        is_structured = 2 * len(structures) > len(cells)
        distinct = len(set(map(fold, texts)))
        is_counter = len(texts) > 3 and all(
            low.isdecimal() and high.isdecimal() and int(high) - int(low) == 1 for low, high in pairwise(texts)
        )
        is_unnamed_index = name == "column 1" and all(map(str.isdecimal, texts)) and distinct == len(texts)
        worded = [" ".join(label_items(cell) or [])[:500] for cell in structures] if is_structured else texts
        mean_words = fmean(map(_count_words, worded))
        has_id_name = bool(_ID_NAME.fullmatch(_plain(name))) and mean_words < 2
        # A category_id can be the label, and so can any column of a pair whose values repeat.
        may_be_label = not (LABEL_WORDS | SCORE_WORDS).isdisjoint(words(name)) or (
            len(table.columns) == 2 and (distinct < len(texts) or not has_id_name)
        )
        is_numeric = _are_numbers(texts)
        profiles.append(
            Profile(
                name,
                distinct,
                mean_words=mean_words,
                mean_characters=fmean(map(len, texts)),
                is_numeric=is_numeric,
                is_id=(has_id_name or is_counter or is_unnamed_index) and not may_be_label,
                is_constant=distinct == 1 and len(rows) < _SAMPLE_ROWS,  # A longer file may be sorted by class.
                is_binary=_are_bits(texts),
                is_time=not is_numeric and all(map(_is_time, texts)),
                is_structure=is_structured,
                nested_cell=cell_text(nested[0]) if 2 * len(nested) > len(cells) else "",
            )
        )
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


def ambiguity(table: Table, question: str, way_out: str) -> UsageError:
    return UsageError(f"Cannot tell {question} in {table.path}. {table.list_columns()}\n{way_out}")


def find_choice_columns(names: Sequence[str]) -> list[str]:
    """Return the columns named as a run of answers (option_a, option_b; A, B, C) or as a list of them, if any."""
    runs: dict[str | None, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := _CHOICE_NAME.fullmatch(_plain(name)):
            place = match[2] or match[3]
            runs[match[1]][int(place) if place.isdecimal() else ord(place) - ord("a")] = name
    found = []
    for run in runs.values():
        first = min(run)
        length = next(length for length in range(len(run) + 1) if first + length not in run)
        if first <= 1 and length > 1:
            found.append([run[first + step] for step in range(length)])
    found = found or [[name] for name in names if _plain(name.rpartition(".")[2]) in _CHOICE_LIST_NAMES]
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
    return _plain(name) in ("label", "labels", "tags", "cats")


def choose_label_set_columns(free: list[Profile]) -> list[str]:
    """Return the 0/1 columns, if there are several and no other column is named as the labels."""
    binary = [column.name for column in free if column.is_binary]
    has_named = any(_is_label_name(column.name) and not column.is_binary for column in free)
    return binary if len(binary) > 1 and not has_named else []


def choose_label_columns(table: Table, free: list[Profile], texts: list[str], choices: list[str]) -> list[str]:
    """Pick the label, or its one-hot columns, among those without a role. `texts` are those named by flags."""
    has_texts, has_choices = bool(texts), bool(choices)
    for names in _LABEL_NAMES:
        named = [column for column in free if _plain(column.name) in names]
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
    rows = ([as_bit(cell_text(row.cells[name])) for name in names] for row in table.rows())
    return all(bits.count(1) == 1 and None not in bits for bits in rows)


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
        raise ambiguity(table, "which column holds the text", "It needs a column of plain texts. A list is not one.")
    worded = [column for column in free if not column.is_numeric and not column.is_time] or free
    if format == "multiple-choice":  # an explanation gives the answer away
        worded = [column for column in worded if not column.is_named(_EXPLANATION_WORDS)] or worded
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
    by_plain = {_plain(name): name for name in names}
    return next(([by_plain[name] for name in pair] for pair in _PAIRS if by_plain.keys() >= set(pair)), [])


def format_of_pair(names: Sequence[str]) -> Format | None:
    """Return the format that the names of two text columns settle, if they do."""
    bodies = [name for name in names if _TITLE_WORDS.isdisjoint(words(name))]
    if len(bodies) == 1 and _BODY_WORDS.intersection(words(bodies[0])):
        return "classification"
    return next((format for pair, format in _PAIRS.items() if set(pair) == set(map(_plain, names))), None)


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
