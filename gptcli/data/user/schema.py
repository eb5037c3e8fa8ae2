"""Infer the schema of a user's table: its columns' roles, its format and its labels."""

import logging
from typing import Any

from gptcli.data.tasks.answers import STYLE_NAMES, infer_answer_style
from gptcli.data.tasks.examples import FileFlags, Format, Schema, text_counts
from gptcli.data.tasks.labels import first_of
from gptcli.data.user import columns as rule
from gptcli.data.user.columns import Kind, added_review_columns, ambiguity, spaced_name
from gptcli.data.user.targets import infer_target
from gptcli.errors import UsageError
from gptcli.tables import Table

log = logging.getLogger(__name__)


def infer_schema(table: Table, flags: FileFlags, *, allow_unlabelled: bool = False) -> Schema:
    """Complete what the flags leave open, by the rule in columns.py. What that leaves unclear is an error.

    With `allow_unlabelled`, the label column may hold one class or none, or be absent from the table.
    """
    if len(table.columns) == 1 and table.separator and not allow_unlabelled:
        hint = "Name its --separator or, if each line begins with a label, add --separator space --no-header."
        raise UsageError(f"{table.path} has one column, but needs one of texts and one of labels.\n{hint}")
    rule.check_header(table, [*flags.text_columns, *flags.label_column])
    texts = [table.column(name, "--text-column") for name in flags.text_columns]
    choices = [table.column(name, "--choice-column") for name in flags.choice_columns]
    is_new = allow_unlabelled and len(flags.label_column) == 1 and not table.has_column(flags.label_column[0])
    labels = flags.label_column if is_new else [table.column(name, "--label-column") for name in flags.label_column]
    _check_flags(flags, texts, labels, choices)
    if not (choices or flags.regression or flags.multi_label) and flags.format in (None, "multiple-choice"):
        choices = rule.find_choice_columns([name for name in table.columns if name not in texts + labels])
        # Without room for a question and a label, columns "a" and "b" are a pair of texts, or a text and its label.
        choices = choices if len(table.columns) >= len(choices) + 2 else []
    if flags.format == "multiple-choice" and not choices:
        raise ambiguity(table, "which columns hold the answers", "Name each, in order, with --choice-column.")
    format = "multiple-choice" if choices else flags.format

    split = next((name for name in table.columns if spaced_name(name) == "split" and name not in texts + labels), None)
    taken = {*texts, *choices, *labels, split, *added_review_columns(table.columns).values()}
    free = {name: kind for name, kind in rule.column_kinds(table).items() if name not in taken}
    labels = labels or _choose_labels(table, free, flags, bool(choices), allow_unlabelled)
    texts = texts or rule.choose_text_columns(table, {name: free[name] for name in free if name not in labels}, format)

    known: dict[str, Any] = {"text_columns": texts, "label_column": labels[0], "split_column": split}
    if format == "multiple-choice":
        known |= {"choice_columns": choices, "choices_were_named": bool(flags.choice_columns)}
        known["answer_style"] = infer_answer_style(table, labels[0], choices)
    elif labels[0] in table.columns:
        known |= infer_target(table, labels, flags, min_classes=0 if allow_unlabelled else 2)
    format = format or _infer_format(table, texts, known.get("regression", False))
    return Schema(format=format, reading=flags.reading, **known)


def _choose_labels(
    table: Table, free: dict[str, Kind], flags: FileFlags, has_choices: bool, may_add: bool
) -> list[str]:
    """Return the label's column, or the 0/1 column of each label."""
    found = rule.find_label_columns(free, has_choices=has_choices, multi_label=flags.multi_label)
    are_bits = {free[name] for name in found} == {"0/1"} and not (has_choices or flags.regression)
    if may_add and not has_choices and (not found or len(table.columns) == 1):
        return ["label"]
    if len(found) == 1 or are_bits:
        return found
    if sum(kind not in ("nested", "empty") for kind in free.values()) + len(flags.text_columns) < 2:
        raise rule.too_few_columns(table, free)
    raise ambiguity(table, "which column holds the label", "Name the one to predict with --label-column.")


def describe_schema(schema: Schema) -> str:
    """Say in one sentence what was chosen."""
    texts = " and ".join(f'"{name}"' for name in schema.text_columns)
    label = "the column that holds a 1" if schema.label_columns else f'"{schema.label_column}"'
    if schema.format == "multiple-choice":
        answers, style = first_of(schema.choice_columns, 10), STYLE_NAMES[schema.answer_style or "text"]
        return f"Multiple choice: reading {texts}, with answers in {answers} and the right one in {label}, as {style}."
    if schema.regression:
        return f"Regression: predicting the number in {label} from {texts}."
    classes = first_of(schema.labels, 10)
    if schema.multi_label:
        label = "the 0/1 columns" if schema.multi_label == "columns" else label
        return f"Multi-label: predicting {label} from {texts}, with {len(schema.labels)} labels ({classes})."
    kind = schema.format.capitalize()
    found = f"in {len(schema.labels)} classes ({classes})" if classes else "but no row has a label yet"
    return f"{kind}: predicting {label} from {texts}, {found}."


def name_unused_columns(table: Table, schema: Schema) -> None:
    used = {*schema.text_columns, *schema.choice_columns, *schema.columns_with_labels, schema.split_column}
    used |= set(added_review_columns(table.columns).values())
    if unused := [f'"{name}"' for name in table.columns if name not in used]:
        log.info(f"Columns that are not used: {first_of(unused, 40)}.")


def _check_flags(flags: FileFlags, texts: list[str], labels: list[str], choices: list[str]) -> None:
    format, named = flags.format, [*texts, *choices, *labels]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise UsageError(f'The column "{repeated[0]}" is named twice. Give each column one role.')
    if choices and format not in (None, "multiple-choice"):
        raise UsageError(f"--choice-column is for multiple choice. Leave out either it or --format {format}.")
    if flags.regression + flags.multi_label + bool(choices or format == "multiple-choice") > 1:
        raise UsageError("--regression, --multi-label and multiple choice exclude each other. Give one.")
    if len(labels) > 1 and (flags.regression or choices or format == "multiple-choice"):
        raise UsageError("For a number, and in multiple choice, give --label-column once.")
    if flags.label_separator and not flags.multi_label:
        raise UsageError("--label-separator goes with --multi-label. Add that.")
    if texts and len(texts) not in text_counts(format) and format != "classification":
        raise UsageError("Give --text-column twice for a pair. To join any number, add --format classification.")


def _infer_format(table: Table, texts: list[str], regression: bool) -> Format:
    if len(texts) == 1 or rule.are_title_and_body(texts):
        return "classification"
    pair = next((pair for pair in rule.PAIRS if set(pair) == set(map(spaced_name, texts))), None)
    if pair and (rule.PAIRS[pair] or regression):
        return rule.PAIRS[pair] or "similarity"
    hint = (
        "Add --format entailment if their order matters, or --format similarity if it does not. To read only one, "
        "name it with --text-column. To join them, name both and add --format classification."
    )
    raise ambiguity(table, f'how "{texts[0]}" and "{texts[1]}" relate', hint)
