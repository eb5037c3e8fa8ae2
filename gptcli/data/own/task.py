"""From a user's files to a task's data: file, rows, the columns' roles, examples."""

import logging
from contextlib import suppress
from pathlib import Path

from gptcli.data.own.column_roles import with_nested_answers
from gptcli.data.own.layouts import describe_layout, infer_layout, name_unused_columns
from gptcli.data.own.new_files import match_columns, open_for, with_answers_of, with_labels_as_spelt
from gptcli.data.tasks.examples import Example, FileFlags, Layout
from gptcli.data.tasks.recipe import LABEL_SET_METRICS, NUMBER_METRICS, Task
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.data.tasks.splits import TaskData, hold_out
from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables import Rows, Table, fold, open_table
from gptcli.tables.cells import ClassName, cell_text, excerpt
from gptcli.tables.text import unpacked_name

log = logging.getLogger(__name__)


def read_task(
    train: Rows,
    dev: Rows | None,
    flags: FileFlags,
    earlier: Layout | None = None,
    overwrite: bool = False,
    all_rows: bool = False,
) -> TaskData:
    """`earlier` is the layout of the run that the output folder holds. With `all_rows`, both splits are every row."""
    try:
        table = _open(train, flags.reading, [*flags.text_columns, *flags.label_column])
        layout = infer_layout(table, flags)
        if earlier and _was_numbered(table, layout, earlier):
            layout = layout.model_copy(update={"labels": earlier.labels})
        log.info(describe_layout(layout))
        name_unused_columns(table, layout)
        return _task_data(table, train, dev, layout, all_rows)
    except UsageError:
        # The version that began that run may not have asked this, and its command must still find the run.
        if earlier and not overwrite and _agrees(flags, earlier):
            with suppress(UsageError):
                found = read_task_again(train, dev, earlier, all_rows)
                log.info(f"As in the run that is there already: {describe_layout(earlier)}")
                return found
        raise


def read_task_again(train: Rows, dev: Rows | None, layout: Layout, all_rows: bool = False) -> TaskData:
    table = _open(train, layout.reading, [*layout.text_columns, layout.label_column])
    return _task_data(table, train, dev, layout, all_rows)


def read_labelled(task: Task, source: Rows, flags: FileFlags) -> tuple[str, list[Example]]:
    """Return the name and the examples of a new file, for a model that is trained already."""
    table, layout = match_columns(task, open_for(task, source, flags), flags)
    return table.path.name, _examples(table, with_labels_as_spelt(task, table, layout))


def name_of_file(path: Path) -> str:
    return path.resolve().name if path.is_dir() else unpacked_name(path).stem


def _open(source: Rows, reading: Reading, expect: list[str]) -> Table:
    return with_nested_answers(open_table(source, reading, expect=expect))


def _agrees(flags: FileFlags, layout: Layout) -> bool:
    """Tell whether the flags ask for nothing other than the layout has."""
    given_columns = (flags.text_columns, flags.label_column, flags.choice_columns)
    stored_columns = (layout.text_columns, layout.columns_with_labels, layout.choice_columns)
    for given, stored in zip(given_columns, stored_columns, strict=True):
        if given and list(map(fold, given)) != list(map(fold, stored)):
            return False
    is_same_kind = flags.multi_label == bool(layout.multi_label) and (layout.regression or not flags.regression)
    is_read_alike = flags.reading == layout.reading and not flags.label_separator
    return is_same_kind and is_read_alike and flags.format in (None, layout.format)


def _was_numbered(table: Table, layout: Layout, earlier: Layout) -> bool:
    """Version 0.1 did not read Parquet's class names. A run that it began keeps their numbers."""
    has_names = isinstance(next(table.rows()).cells[layout.label_column], ClassName)
    return has_names and len(earlier.labels) == len(layout.labels) and all(map(str.isdecimal, earlier.labels))


def _task_data(table: Table, train: Rows, dev: Rows | None, layout: Layout, all_rows: bool) -> TaskData:
    metrics = NUMBER_METRICS if layout.regression else ("accuracy", "f1_macro") if layout.labels else ("accuracy",)
    metrics = LABEL_SET_METRICS if layout.multi_label else metrics
    shared = layout.model_dump(include={"format", "labels", "regression"})
    task = Task(name=name_of_file(table.path), metrics=list(metrics), layout=layout, **shared)
    sources = {"train": train} | ({} if dev is None else {"dev": dev})
    files = {key: str(Path(source).resolve()) for key, source in sources.items() if isinstance(source, str | Path)}

    examples = _examples(table, layout)
    if not layout.choice_columns and len({example.label for example in examples}) == 1:
        shown = excerpt(cell_text(spell_label(layout, examples[0], examples[0].label or 0)))
        raise UsageError(f"Every row of {table.path} has the same labels, {shown}, so there is nothing to learn.")
    if all_rows:
        kept, held_out = examples, examples
    elif dev is None:
        kept, held_out = hold_out(examples, layout)
        log.info(f"Holding out {len(held_out):,} of the {len(examples):,} rows as dev.")
    else:
        kept, held_out = examples, _examples(_open(dev, layout.reading, layout.text_columns), layout)
    return TaskData(task, files if len(files) == len(sources) else {}, examples={"train": kept, "dev": held_out})


def _examples(table: Table, layout: Layout) -> list[Example]:
    rows = read_examples(table, with_answers_of(table, layout))
    examples = [example for _, example in rows if example.label is not None]
    table.log_notes()
    if len(table.unreadable) > len(examples):
        raise UsageError(f"Most rows of {table.path} are bad, so it may be misread. {table.separator_doubt}".strip())
    if not examples:
        raise UsageError(f"{table.path} has no rows.")
    return examples
