"""Match a new table's columns to a model that is already trained, for `predict` and `eval --file`."""

import logging
from contextlib import suppress
from pathlib import Path

from gptcli.data.tasks.examples import FileFlags, Schema, text_counts
from gptcli.data.tasks.labels import count_labels, first_of, label_key
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.rows import schema_of
from gptcli.data.user import columns as rule
from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables import Rows, Table, fold, open_table
from gptcli.tables.text import guessed_code_page

log = logging.getLogger(__name__)


def text_columns_of(task: Task) -> list[str]:
    return task.layout.text_columns if task.layout else task.sources[0].columns.text_names


def open_for(task: Task, source: Rows, flags: FileFlags) -> Table:
    """Open a file as it is if it has the model's text columns, and else with the settings of the training file."""
    given, expect = flags.reading, flags.text_columns or text_columns_of(task)
    trained = task.layout.reading if task.layout else Reading()
    if not (isinstance(source, str | Path) and Path(source).is_file()):
        return open_table(source, given)
    if trained.encoding and not given.encoding and guessed_code_page(Path(source)):
        given = given.model_copy(update={"encoding": trained.encoding})
    if trained.no_header or trained.separator:
        with suppress(UsageError):
            table = open_table(source, given, expect=expect)
            if table.has_column("text") or all(table.has_column(name) and not name.isdecimal() for name in expect):
                return table
        log.info(f"Reading {source} with the header and separator settings of the training file.")
    kept = {"no_header": given.no_header or trained.no_header, "separator": given.separator or trained.separator}
    return open_table(source, given.model_copy(update=kept), expect=expect)


def match_columns(task: Task, table: Table, flags: FileFlags) -> tuple[Table, Schema]:
    """Return the table's schema: by the flags, else by the model's column names, else by the only text column."""
    if flags.format or flags.regression or flags.multi_label or flags.label_separator:
        raise UsageError("A trained model keeps its own format, regression, multi_label and label_separator.")
    if flags.choice_columns and task.format != "multiple-choice":
        raise UsageError("--choice-column is for multiple choice, which this model does not do. Leave it out.")
    table, schema, texts = rule.with_nested_answers(table), task.layout, []
    if schema is None:
        matching = [source for source in task.sources if all(map(table.has_column, source.columns.text_names))]
        source = max(matching or task.sources, key=lambda source: table.has_column(source.columns.label))
        schema = schema_of(task, source)
        texts = schema.text_columns if matching else []
    rule.check_header(table, [*flags.text_columns, *schema.text_columns])
    changes = _named_labels(table, schema, flags.label_column) if flags.label_column else {}
    if choices := [table.column(name, "--choice-column") for name in flags.choice_columns]:
        changes |= {"choice_columns": choices, "choices_were_named": True}
    schema = schema.model_copy(update=changes)
    texts = [table.column(name, "--text-column") for name in flags.text_columns] or texts or _find_texts(table, schema)
    if len(texts) not in text_counts(schema.format) and schema.format != "classification":
        raise UsageError(f"This model reads {len(schema.text_columns)} text(s). Give --text-column once for each.")
    return table, with_answers_of(table, schema.model_copy(update={"text_columns": texts}))


def with_answers_of(table: Table, schema: Schema) -> Schema:
    """Match the answers' columns by name. A file may have more or fewer of them than the training file."""
    known = list(map(fold, schema.choice_columns))
    if not known or (schema.choices_were_named and all(map(table.has_column, known))):
        return schema
    other_roles = set(map(fold, [*schema.text_columns, schema.label_column]))
    found = rule.find_choice_columns([name for name in table.columns if fold(name) not in other_roles])
    is_same_run = all(fold(name) == other for name, other in zip(found, known, strict=False))
    if not found or (not is_same_run and any(map(table.has_column, known))):
        return schema
    if len(found) != len(known) or not is_same_run:
        table.note(f"{table.path}: read the answers from {', '.join(found)}.")
    return schema.model_copy(update={"choice_columns": found})


def with_labels_as_spelt(task: Task, table: Table, schema: Schema) -> Schema:
    """A recipe's classes may come by name, or as its publisher spells them (0 and 1 in CoLA)."""
    if schema.multi_label or schema.label_columns:
        return schema
    column = table.column(schema.label_column, "--label-column")
    if task.files and task.files.label_values and task.labels:
        found = set(map(label_key, count_labels(table, column)))
        if found <= set(map(label_key, task.files.label_values)):
            return schema.model_copy(update={"labels": task.files.label_values})
    return schema


def _named_labels(table: Table, schema: Schema, names: list[str]) -> dict[str, object]:
    """One column holds a row's labels. Several are 0/1 columns: the labels' own, or else one for each, in order."""
    columns = [table.column(name, "--label-column") for name in names]
    if len(columns) == 1:
        form = "list" if schema.multi_label == "columns" else schema.multi_label
        return {"label_column": columns[0], "label_columns": [], "multi_label": form}
    if len(set(columns)) != len(schema.labels):
        raise UsageError(f"Give --label-column once, or once for each of the labels: {first_of(schema.labels, 20)}.")
    if set(map(fold, columns)) == set(map(fold, schema.labels)):
        return {"label_columns": schema.labels}
    log.info(f"Reading {first_of(schema.labels, 20)} from {first_of(columns, 20)}, in that order.")
    return {"label_columns": columns}


def _find_texts(table: Table, schema: Schema) -> list[str]:
    if table.reading.no_header and len(table.columns) == len(schema.text_columns):
        return table.columns
    hint = "Name the text's column with --text-column. If each line is one text, add --no-header --separator tab."
    # Lines without a header may have been cut inside their texts, unless the model's labels are in their place.
    if table.separator and not table.has_header_row and not _has_labels(table, schema):
        raise rule.ambiguity(table, "which column holds the text", hint)
    if any(map(table.has_column, schema.text_columns)):
        return [table.column(name, "--text-column") for name in schema.text_columns]
    taken = set(map(fold, [schema.label_column, *schema.choice_columns]))
    free = {name: kind for name, kind in rule.column_kinds(table, 2_000).items() if fold(name) not in taken}
    texts = [table.column("text")] if table.has_column("text") else rule.find_text_columns(free)
    if len(texts) != 1 or (len(schema.text_columns) > 1 and schema.format != "classification"):
        raise rule.ambiguity(table, f'which column stands for "{schema.text_columns[0]}"', hint)
    log.info(f'Reading the text from "{texts[0]}", as there is no column "{schema.text_columns[0]}".')
    return texts


def _has_labels(table: Table, schema: Schema) -> bool:
    cells, known = rule.first_cells(table, schema.label_column), set(map(label_key, schema.labels))
    if not known or schema.multi_label or schema.label_columns:  # not a single class, so any cell will do
        return bool(cells)
    return 2 * sum(label_key(cell) in known for cell in cells) > len(cells)
