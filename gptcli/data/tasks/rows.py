"""Turn a table's rows into examples, and predictions back into the table's words."""

import re
from collections.abc import Callable, Iterator

from gptcli.data.tasks.answers import find_answer, infer_answer_style, read_choices, spell_answer
from gptcli.data.tasks.examples import AnswerStyle, Example, Label, Schema
from gptcli.data.tasks.labels import (
    clean_text,
    is_unlabelled,
    label_key,
    label_positions,
    label_set_reader,
    read_label,
    unknown_label,
)
from gptcli.data.tasks.recipe import Source, Task
from gptcli.errors import UsageError
from gptcli.tables import Row, Table, cell_text
from gptcli.tables.cells import ClassName, excerpt, is_bracketed

_STYLE_OF_FIRST_ANSWER: dict[str, AnswerStyle] = {"A": "letter", "0": "position-from-0", "1": "position-from-1"}
_AND = " + "  # between the names of the columns that a recipe joins into one text


def schema_of(task: Task, source: Source) -> Schema:
    """Say in a schema's terms what a recipe says of one of its sources."""
    columns = source.columns
    style = _STYLE_OF_FIRST_ANSWER.get((source.label_values or [""])[0], "text")
    return Schema(
        format=task.format,
        text_columns=[text if isinstance(text, str) else _AND.join(text) for text in columns.texts],
        label_column=columns.label,
        choice_columns=columns.choices,
        labels=task.labels,
        regression=task.regression,
        answer_style=style if columns.choices else None,
    )


def read_examples(
    table: Table, schema: Schema, *, labelled: bool = True, source: Source | None = None
) -> Iterator[tuple[Row, Example]]:
    """Yield each row with its example. Columns and labels are matched by name; a missing column is raised at once.

    The rows of a recipe's `source` are taken as they are published, empty texts and answers included.
    """
    table.may_skip_rows = source is None
    if table.spells_out_rows and not (labelled or source):  # predictions must line up with the records
        table.keeps_blank_rows = True
    text_columns = [_columns_of_text(table, name) for name in schema.text_columns]
    choice_columns = [table.column(name) for name in schema.choice_columns]
    label_of = _label_reader(table, schema, choice_columns, source) if labelled else None

    def read(row: Row) -> tuple[Row, Example]:
        texts = tuple(" ".join(_read_text(table, row, column) for column in joined) for joined in text_columns)
        if schema.format == "classification":
            texts = ("\n".join(filter(None, texts)),)  # a title and its body
        choices = read_choices(table, row, choice_columns, is_published=bool(source)) if choice_columns else ()
        label = label_of(row, choices) if label_of else None
        has_text = any(texts) if choice_columns else all(texts)  # a question needs no passage
        if label is not None and not (has_text or source):
            raise table.bad(row, f'the text in column "{schema.text_columns[texts.index("")]}" is empty. Add it.')
        if labelled and not source and re.search(r"__label__\w", "".join(texts)):
            raise table.bad(row, "a label is left in the text. Set each __label__ off from the text with a space.")
        return row, Example(texts, choices, label)

    return table.map(read)


def spell_label(schema: Schema, example: Example, label: Label) -> str | float | list[str]:
    """Return a class, an answer or a set of labels as the training file spells it. A number stays as it is."""
    if isinstance(label, tuple):
        return [name for name, applies in zip(schema.labels, label, strict=True) if applies]
    if schema.format == "multiple-choice":
        return spell_answer(int(label), example.choices, schema.answer_style)
    return label if schema.regression else schema.labels[int(label)]


def _columns_of_text(table: Table, name: str) -> list[str]:
    return [table.column(part) for part in ([name] if table.has_column(name) else name.split(_AND))]


def _read_text(table: Table, row: Row, column: str) -> str:
    cell = row.cells[column]
    if isinstance(cell, list | dict | bytes):
        hint = "Decode the bytes." if isinstance(cell, bytes) else "Nested data is not read: write it as one text."
        raise table.bad(row, f'column "{column}" holds {excerpt(cell_text(cell))}, which is not a text. {hint}')
    return clean_text(cell)


def _label_reader(
    table: Table, schema: Schema, choice_columns: list[str], source: Source | None
) -> Callable[[Row, tuple[str, ...]], Label | None]:
    read_set = label_set_reader(table, schema)
    columns = [table.column(name) for name in schema.columns_with_labels]

    def read_bits(row: Row, choices: tuple[str, ...]) -> Label | None:
        cells = [row.cells[name] for name in columns]
        is_empty_set = len(cells) == 1 and not clean_text(cells[0])
        if all(is_unlabelled(cell, schema.labels) for cell in cells) and not is_empty_set:
            return None
        return read_set(row) if schema.multi_label else _only_class(table, row, read_set(row))

    if schema.multi_label or schema.label_columns:
        return read_bits
    column = table.column(schema.label_column)
    spellings = (source and source.label_values) or []
    positions = label_positions(schema.labels) | label_positions(spellings)
    style: AnswerStyle = "text"
    if choice_columns and not source:
        style = infer_answer_style(table, column, choice_columns, schema.answer_style)

    def read(row: Row, choices: tuple[str, ...]) -> Label | None:
        cell = row.cells[column]
        # A recipe says itself what each class number means, and some models know only the numbers.
        number = str(cell.number) if isinstance(cell, ClassName) else ""
        if source and (number or clean_text(cell)) in source.no_label:
            return None
        if not source and is_unlabelled(cell, choices or schema.labels):
            return None
        if schema.regression:
            return table.number(row, column)
        label = number if source and number else read_label(table, row, column)
        if not positions:
            position = find_answer(label, choices, style)
        else:
            position = positions.get(label_key(label), positions.get(number))
        if position is None and label == "[]" and not source:  # how labelling tools write a row that nobody has done
            return None
        if position is None and schema.labels and is_bracketed(label):
            return _only_class(table, row, read_set(row))
        if position is None or 0 < len(choices) <= position:
            raise unknown_label(table, row, label, spellings or schema.labels or choices)
        return position

    return read


def _only_class(table: Table, row: Row, bits: tuple[int, ...]) -> int:
    if sum(bits) > 1:
        hint = "Train with --multi-label, or name the one column to predict with --label-column."
        raise UsageError(f"{table.where(row)}: the row has {sum(bits)} labels. {hint}")
    if not any(bits):
        raise table.bad(row, "the row has no label. Give it one, or train with --multi-label.")
    return bits.index(1)
