"""From a user's files to a task's data: file, rows, the columns' roles, examples."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gptcli.data.tasks.examples import Example, FileFlags, RowSource, Schema
from gptcli.data.tasks.labels import count_labels, first_of, label_key
from gptcli.data.tasks.merge import Part, is_same_kind, join_parts, with_earlier_rows
from gptcli.data.tasks.recipe import LABEL_SET_METRICS, NUMBER_METRICS, Task
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.data.tasks.splits import TaskData
from gptcli.data.user.columns import added_review_columns, with_nested_answers, without_totals_and_rejects
from gptcli.data.user.new_files import match_columns, open_for, with_answers_of, with_labels_as_spelt
from gptcli.data.user.schema import describe_schema, infer_schema, name_unused_columns
from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables import Rows, Table, fold, open_table
from gptcli.tables.cells import cell_text, excerpt, is_bracketed
from gptcli.tables.text import unpacked_name

log = logging.getLogger(__name__)

Sources = Rows | Sequence[Rows]
SPLIT_NAMES = dict.fromkeys(["", "train", "training"], "train") | dict.fromkeys(["test", "testing"], "test")
SPLIT_NAMES |= dict.fromkeys(["dev", "val", "valid", "validation"], "dev")


def read_task(train: Sources, dev: Rows | None, flags: FileFlags, earlier: TaskData | None = None) -> TaskData:
    """Read a user's files as a task, together with the `earlier` rows of the base model's run. Nothing is held out."""
    sources = as_sources(train)
    parts, tables, unlabelled = list[Part](), list[Table](), 0
    for source in sources:
        table = open_training_file(source, flags.reading, [*flags.text_columns, *flags.label_column])
        table = without_totals_and_rejects(table, flags.label_column)
        schema = infer_schema(table, _like(earlier, table, flags), allow_unlabelled=bool(earlier or sources[1:]))
        log.info(describe_schema(schema))
        name_unused_columns(table, schema)
        if parts and not is_same_kind(schema, parts[0].schema):
            raise UsageError(
                f"{table.path} holds another kind of task than {tables[0].path}, so they cannot be joined."
            )
        splits, without_label = read_splits(table, schema)
        parts, tables, unlabelled = [*parts, Part(schema, splits)], [*tables, table], unlabelled + without_label
    joined = join_parts(parts, parts[0].schema)
    schema, splits = with_earlier_rows(joined, earlier) if earlier else joined
    if not splits["train"]:
        raise UsageError(f'The column "{schema.split_column}" of {tables[0].path} marks no row as train.')
    if not schema.choice_columns and len({example.label for example in splits["train"]}) == 1:
        shown = excerpt(cell_text(spell_label(schema, splits["train"][0], splits["train"][0].label or 0)))
        raise UsageError(f"Every row of {tables[0].path} has the same labels, {shown}, so there is nothing to learn.")
    if schema.labels and not schema.multi_label:
        counts = Counter(example.label for examples in splits.values() for example in examples)
        if lone := [excerpt(name) for label, name in enumerate(schema.labels) if counts[label] == 1]:
            log.warning(f"These classes have only one row each, so check them for a typing slip: {first_of(lone, 5)}.")
    if dev is not None:
        table = open_training_file(dev, schema.reading, schema.text_columns)
        splits["dev"] += read_rows(without_totals_and_rejects(table, schema.columns_with_labels), schema)
    files = [str(Path(source).resolve()) for source in sources if isinstance(source, str | Path)]
    origin = {"train": files if files[1:] else next(iter(files), None), "unlabelled": unlabelled}
    origin["dev"] = str(Path(dev).resolve()) if isinstance(dev, str | Path) else None
    return TaskData(task_of(name_of_file(tables[0].path), schema), origin, examples=splits, is_split=False)


def as_sources(train: Sources) -> list[Rows]:
    """Tell a list of files or tables from a list of rows."""
    is_many = isinstance(train, list | tuple) and train and not isinstance(train[0], Mapping | list | tuple)
    return list(train) if is_many else [train]  # type: ignore[arg-type]


def read_labelled(task: Task, source: Rows, flags: FileFlags, other_labels: bool = False) -> tuple[str, list[Example]]:
    """Return a new file's name and examples. With `other_labels`, unknown classes are numbered after the task's."""
    table, schema = match_columns(task, open_for(task, source, flags), flags)
    table = without_totals_and_rejects(table, schema.columns_with_labels)
    schema = with_labels_as_spelt(task, table, schema)
    if other_labels and not schema.label_columns:
        known = set(map(label_key, schema.labels))
        found = count_labels(table, table.column(schema.label_column, "--label-column"))
        if others := [name for name in found if label_key(name) not in known and not is_bracketed(name)]:
            log.info(f"The model has no class {first_of(others, 10)}, so those rows count as out of scope.")
            schema = schema.model_copy(update={"labels": schema.labels + others})
    return table.path.name, read_rows(table, schema)


def name_of_file(path: Path) -> str:
    return path.resolve().name if path.is_dir() else unpacked_name(path).stem


def open_training_file(source: Rows, reading: Reading, expect: list[str]) -> Table:
    return with_nested_answers(open_table(source, reading, expect=expect))


def task_of(name: str, schema: Schema) -> Task:
    metrics = NUMBER_METRICS if schema.regression else ("accuracy", "f1_macro") if schema.labels else ("accuracy",)
    metrics = LABEL_SET_METRICS if schema.multi_label else metrics
    shared = schema.model_dump(include={"format", "labels", "regression"})
    return Task(name=name, metrics=list(metrics), layout=schema, **shared)


def read_rows(table: Table, schema: Schema) -> list[Example]:
    """Return the labelled rows, whatever a split column says of them."""
    return read_splits(table, schema.model_copy(update={"split_column": None}))[0]["train"]


def read_splits(table: Table, schema: Schema) -> tuple[dict[str, list[Example]], int]:
    """Return the labelled rows by split, each with its source, and the number of unlabelled rows."""
    schema = with_answers_of(table, schema)
    used = [*schema.text_columns, *schema.choice_columns, *schema.columns_with_labels]
    used = list(map(fold, [*used, *added_review_columns(table.columns).values()]))
    others = [name for name in table.columns if fold(name) not in used]
    splits: dict[str, list[Example]] = {}
    unlabelled = 0
    for row, example in read_examples(table, schema):
        if example.label is None:
            unlabelled += 1
            continue
        marked = cell_text(row.cells[schema.split_column]) if schema.split_column else ""
        if (split := SPLIT_NAMES.get(fold(marked))) is None:
            hint = "Write train, dev or test, or rename the column if it means something else."
            raise UsageError(f'{table.where(row)}: column "{schema.split_column}" holds {excerpt(marked)}. {hint}')
        source = RowSource(row.file or table.path.name, row.line, {name: row.cells[name] for name in others})
        splits.setdefault(split, []).append(replace(example, source=source))
    table.log_notes()
    if not splits:
        raise UsageError(f"{table.path} has no {'labelled ' * bool(unlabelled)}rows.")
    if unlabelled:
        log.info(f"{unlabelled:,} rows of {table.path} have no label, and are left out.")
    return splits, unlabelled


def _like(earlier: TaskData | None, table: Table, flags: FileFlags) -> FileFlags:
    """Read a file that has the columns of the base model's training file as that was read, unless flags name others."""
    schema = earlier and earlier.task.layout
    if not schema or flags.text_columns or flags.label_column or flags.format or schema.choice_columns:
        return flags
    if not all(map(table.has_column, [*schema.text_columns, *schema.columns_with_labels])):
        return flags
    columns = {"text_columns": schema.text_columns, "label_column": schema.columns_with_labels}
    return flags.model_copy(update=columns | {"format": schema.format})
