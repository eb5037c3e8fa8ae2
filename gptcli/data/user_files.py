"""Turn the rows of a user's table into examples, and predictions back into the user's words."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from gptcli.data.answers import find_answer, infer_answer_style, read_choices, spell_answer
from gptcli.data.column_roles import find_choice_columns
from gptcli.data.examples import Example, Layout
from gptcli.data.labels import clean_text, label_key, read_label
from gptcli.data.tables import Row, Table, fold
from gptcli.data.tables.cells import excerpt
from gptcli.errors import UsageError

_MIN_ROWS_TO_SPLIT = 10
_DEV_SHARE = 0.1
_SPLIT_SEED = 0


def read_examples(table: Table, layout: Layout, *, labelled: bool = True) -> Iterator[tuple[Row, Example]]:
    """Yield each row with its example. Columns and labels are matched by name; a missing column is raised at once."""
    text_columns = [table.column(name) for name in layout.text_columns]
    choice_columns = _match_choice_columns(table, layout)
    label_of = _label_reader(table, layout, choice_columns) if labelled else None

    def read(row: Row) -> tuple[Row, Example]:
        texts = tuple(_read_text(table, row, column) for column in text_columns)
        # A question needs no passage.
        if labelled and not (any(texts) if choice_columns else all(texts)):
            column = text_columns[texts.index("")]
            raise UsageError(f'{table.where(row)}: the text in column "{column}" is empty. Add it, or remove the row.')
        choices = read_choices(table, row, choice_columns) if choice_columns else ()
        return row, Example(texts, choices, label_of(row, choices) if label_of else None)

    return map(read, table.rows())


def spell_label(layout: Layout, example: Example, position: int) -> str:
    """Return the class or the answer at a position, as the training file spells it."""
    if layout.format == "multiple-choice":
        return spell_answer(position, example.choices, layout.answer_style)
    return layout.labels[position]


def hold_out(examples: Sequence[Example], layout: Layout) -> tuple[list[Example], list[Example]]:
    """Split into train and dev, the same way every time, each in the given order.

    Each class, or each quantile of a regression target, gives about a tenth of its rows. Rows with the same texts
    stay together, and every class keeps a row in train.
    """
    generator = random.Random(_SPLIT_SEED)
    in_train = Counter(example.label for example in examples)
    has_classes = bool(layout.labels)
    dev: set[int] = set()
    due = 0.0  # Carried over, so that small strata add up to their share.
    for stratum in _stratify(examples, layout):
        size = sum(map(len, stratum))
        due += _DEV_SHARE * size
        wanted = max(round(due), int(size * _DEV_SHARE >= 0.5))
        generator.shuffle(stratum)
        taken = 0
        for group in sorted(stratum, key=lambda group: len(group) > 2 * wanted)[:-1]:
            if taken >= wanted:
                break
            labels = Counter(examples[position].label for position in group)
            if not has_classes or all(in_train[label] > count for label, count in labels.items()):
                in_train.subtract(labels)
                dev.update(group)
                taken += len(group)
        due -= taken
    if not dev or len(examples) < _MIN_ROWS_TO_SPLIT:
        raise UsageError(
            f"{len(examples):,} rows are too few, or too alike, to hold some out for evaluation. That takes "
            f"{_MIN_ROWS_TO_SPLIT} rows, with different texts in a class. Add rows, or give a second file with --dev."
        )
    train = [example for position, example in enumerate(examples) if position not in dev]
    return train, [examples[position] for position in sorted(dev)]


def _stratify(examples: Sequence[Example], layout: Layout) -> list[list[list[int]]]:
    """Return strata of groups, a group being the positions of the examples that have the same texts."""
    # Where one question, such as "Which is right?", serves most rows, the answers are what tells them apart.
    told_apart_by_answers = len({example.texts for example in examples}) < _MIN_ROWS_TO_SPLIT
    by_text: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for position, example in enumerate(examples):
        texts = sorted(example.texts) if layout.format == "similarity" else example.texts
        by_text[(*texts, *sorted(example.choices if told_apart_by_answers else ()))].append(position)
    groups = sorted(by_text.values(), key=lambda group: examples[group[0]].label or 0)
    quantiles = max(1, min(10, round(len(groups) * _DEV_SHARE)))
    strata: dict[object, list[list[int]]] = defaultdict(list)
    for rank, group in enumerate(groups):
        strata[rank * quantiles // len(groups) if layout.regression else examples[group[0]].label].append(group)
    return list(strata.values())


def _read_text(table: Table, row: Row, column: str) -> str:
    if isinstance(row.cells[column], list | dict):
        raise UsageError(f'{table.where(row)}: column "{column}" holds a list or an object. Write it as one text.')
    return clean_text(row.cells[column])


def _match_choice_columns(table: Table, layout: Layout) -> list[str]:
    """Match the answers' columns by name. A file may have more or fewer of them than the training file."""
    known = list(map(fold, layout.choice_columns))
    if not known or (layout.choices_were_named and all(map(table.has_column, known))):
        return [table.column(name) for name in layout.choice_columns]
    other_roles = set(map(fold, [*layout.text_columns, layout.label_column]))
    found = find_choice_columns([name for name in table.columns if fold(name) not in other_roles])
    is_same_run = all(fold(name) == other for name, other in zip(found, known, strict=False))
    if found and (is_same_run or not any(map(table.has_column, known))):
        if len(found) != len(known) or not is_same_run:
            table.note(f"{table.path}: read the answers from {', '.join(found)}.")
        return found
    return [table.column(name) for name in layout.choice_columns]


def _label_reader(
    table: Table, layout: Layout, choice_columns: list[str]
) -> Callable[[Row, tuple[str, ...]], int | float | None]:
    column = table.column(layout.label_column)
    if layout.regression:
        return lambda row, _: table.number(row, column)
    if choice_columns:
        style = infer_answer_style(table, column, choice_columns, layout.answer_style)
        return lambda row, choices: find_answer(read_label(table, row, column), choices, style)
    positions = {label_key(label): position for position, label in enumerate(layout.labels)}

    def find_class(row: Row, _: tuple[str, ...]) -> int:
        label = read_label(table, row, column)
        if (position := positions.get(label_key(label))) is None:
            known = ", ".join(layout.labels[:20]) + (", ..." if len(layout.labels) > 20 else "")
            raise UsageError(
                f"{table.where(row)}: the label {excerpt(label)} is not one of the training file's: {known}. "
                "Correct it, or remove the row."
            )
        return position

    return find_class
