"""Match a new table's columns to a model that is already trained, for `predict` and `eval --file`."""

import logging
from contextlib import suppress
from pathlib import Path

from gptcli.data.own.column_roles import find_choice_columns, with_nested_answers
from gptcli.data.own.columns import TEXT_WORDS, check_header, first_cells, profile_columns
from gptcli.data.tasks.examples import FileFlags, Layout, text_counts
from gptcli.data.tasks.labels import count_labels, first_of, label_key
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.rows import layout_of
from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables import Rows, Table, fold, open_table
from gptcli.tables.cells import excerpt
from gptcli.tables.text import guessed_code_page

log = logging.getLogger(__name__)


def text_columns_of(task: Task) -> list[str]:
    return task.layout.text_columns if task.layout else task.sources[0].columns.text_names


def open_for(task: Task, source: Rows, flags: FileFlags) -> Table:
    """Open a file at the sheet and header row with the model's columns or, failing that, as its training file was."""
    given, expect = flags.reading, flags.text_columns or text_columns_of(task)
    trained = task.layout.reading if task.layout else Reading()
    if not (isinstance(source, str | Path) and Path(source).is_file()):
        return open_table(source, given)
    if trained.encoding and not given.encoding and guessed_code_page(Path(source)):
        given = given.model_copy(update={"encoding": trained.encoding})
    if not (trained.no_header or trained.separator):
        return open_table(source, given, expect=expect)
    with suppress(UsageError):
        table = open_table(source, given, expect=expect)
        has_known_names = not any(map(str.isdecimal, expect)) and all(map(table.has_column, expect))
        has_usual_name = any(fold(name) in TEXT_WORDS for name in table.columns)
        if not given.no_header and (has_known_names or has_usual_name):
            return table
    log.info(f"Reading {source} with the header and separator settings of the training file.")
    kept = {"no_header": given.no_header or trained.no_header, "separator": given.separator or trained.separator}
    return open_table(source, given.model_copy(update=kept), expect=expect)


def match_columns(task: Task, table: Table, flags: FileFlags) -> tuple[Table, Layout]:
    """Return the layout by the flags, or else by the names that the model was trained with, or else by content."""
    table, layout, texts = with_nested_answers(table), task.layout, []
    if layout is None:
        matching = [source for source in task.sources if all(map(table.has_column, source.columns.text_names))]
        source = max(matching or task.sources, key=lambda source: table.has_column(source.columns.label))
        layout = layout_of(task, source)
        texts = layout.text_columns if matching else []
    check_header(table, flags.text_columns, layout.text_columns)
    changes: dict[str, object] = {}
    if flags.label_column:
        changes |= _named_labels(table, layout, flags.label_column)
    if flags.choice_columns:
        changes["choice_columns"] = [table.column(name, "--choice-column") for name in flags.choice_columns]
        changes["choices_were_named"] = True
    layout = layout.model_copy(update=changes)
    texts = [table.column(name, "--text-column") for name in flags.text_columns] or texts or _find_texts(table, layout)
    if not flags.text_columns:
        _check_texts_are_in_place(table, layout, texts)
    if len(texts) not in text_counts(layout.format) and layout.format != "classification":
        raise UsageError(f"This model reads {len(layout.text_columns)} text(s). Give --text-column once for each.")
    return table, with_answers_of(table, layout.model_copy(update={"text_columns": texts}))


def with_answers_of(table: Table, layout: Layout) -> Layout:
    """Match the answers' columns by name. A file may have more or fewer of them than the training file."""
    known = list(map(fold, layout.choice_columns))
    if not known or (layout.choices_were_named and all(map(table.has_column, known))):
        return layout
    other_roles = set(map(fold, [*layout.text_columns, layout.label_column]))
    found = find_choice_columns([name for name in table.columns if fold(name) not in other_roles])
    is_same_run = all(fold(name) == other for name, other in zip(found, known, strict=False))
    if not found or (not is_same_run and any(map(table.has_column, known))):
        return layout
    if len(found) != len(known) or not is_same_run:
        table.note(f"{table.path}: read the answers from {', '.join(found)}.")
    return layout.model_copy(update={"choice_columns": found})


def with_labels_as_spelt(task: Task, table: Table, layout: Layout) -> Layout:
    """A recipe's classes may come by name, or as its publisher spells them (0 and 1 in CoLA)."""
    if layout.multi_label or layout.label_columns:
        return layout
    column = table.column(layout.label_column, "--label-column")
    if task.files and task.files.label_values and task.labels:
        found = set(map(label_key, count_labels(table, column)))
        if found <= set(map(label_key, task.files.label_values)):
            return layout.model_copy(update={"labels": task.files.label_values})
    return layout


def _named_labels(table: Table, layout: Layout, names: list[str]) -> dict[str, object]:
    """One column holds a row's labels. Several are 0/1 columns: the labels' own, or else one for each, in order."""
    columns = [table.column(name, "--label-column") for name in names]
    if len(columns) == 1:
        form = "list" if layout.multi_label == "columns" else layout.multi_label
        return {"label_column": columns[0], "label_columns": [], "multi_label": form}
    if len(set(columns)) != len(layout.labels):
        raise UsageError(f"Give --label-column once, or once for each of the labels: {first_of(layout.labels, 20)}.")
    if set(map(fold, columns)) == set(map(fold, layout.labels)):
        return {"label_columns": layout.labels}
    log.info(f"Reading {first_of(layout.labels, 20)} from {first_of(columns, 20)}, in that order.")
    return {"label_columns": columns}


def _find_texts(table: Table, layout: Layout) -> list[str]:
    if table.reading.no_header and len(table.columns) == len(layout.text_columns):
        return table.columns
    if any(map(table.has_column, layout.text_columns)):
        return [table.column(name, "--text-column") for name in layout.text_columns]
    reads_one = len(layout.text_columns) == 1 or layout.format == "classification"
    if reads_one and table.has_column("text"):
        free = [table.column("text")]
    else:
        taken = set(map(fold, [layout.label_column, *layout.choice_columns]))
        plain = [column.name for column in profile_columns(table) if not (column.is_id or column.is_structure)]
        free = [name for name in plain if fold(name) not in taken]
    if len(free) != 1 or not reads_one:  # the order of a pair is not to be guessed
        raise _no_text_found(table, f'no column named "{layout.text_columns[0]}"')
    log.info(f'Reading the text from "{free[0]}", as there is no column "{layout.text_columns[0]}".')
    return free


def _check_texts_are_in_place(table: Table, layout: Layout, texts: list[str]) -> None:
    """Where columns have no names, the model's labels must show that the file is laid out like the training file."""
    is_numbered = table.reading.no_header and all(map(str.isdecimal, table.columns))
    label = "label" if table.has_guessed_labels else layout.label_column
    if not (is_numbered or table.has_guessed_labels) or len(table.columns) == len(texts):
        return
    if label not in table.columns or layout.multi_label or layout.label_columns or layout.choice_columns:
        return
    known = set(map(label_key, layout.labels))
    cells = first_cells(table, label)
    # A mark or a number may fill the place of a label, but a number that begins a line may belong to the text.
    strange = [cell for cell in cells if label_key(cell) not in known]
    strange = [cell for cell in strange if (table.has_guessed_labels and known) or any(map(str.isalpha, cell))]
    if len(strange) > len(cells) / 2:
        raise _no_text_found(table, f"{excerpt(strange[0])} in the place of a label")


def _no_text_found(table: Table, instead: str) -> UsageError:
    way_out = "Name the text's column with --text-column."
    if table.unit == "line" and not table.spells_out_rows and (table.reading.no_header or table.has_guessed_labels):
        way_out += " If each line is one text, add --no-header --separator tab."
    return UsageError(f"{table.path} has {instead}. {table.list_columns()}\n{way_out}")
