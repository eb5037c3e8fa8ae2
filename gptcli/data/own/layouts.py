"""Work out the task that a user's table poses. What is not clear from the file is an error that names the flag."""

import logging
from typing import Any

from gptcli.data.own import column_roles, label_sets
from gptcli.data.own.column_roles import LABEL_WORDS, SCORE_WORDS, Profile, ambiguity, words
from gptcli.data.tasks.answers import STYLE_NAMES, infer_answer_style
from gptcli.data.tasks.examples import FileFlags, Format, Layout, text_counts
from gptcli.data.tasks.labels import MAX_CLASSES, count_labels, find_missing
from gptcli.errors import UsageError
from gptcli.tables import Table
from gptcli.tables.cells import excerpt, number_readings

log = logging.getLogger(__name__)

# More different numbers than this may as well be measurements as the numbers of classes.
_FEW_NUMBERS = 20


def infer_layout(table: Table, flags: FileFlags) -> Layout:
    """Complete what the flags leave open, from the table's column names and contents."""
    profiles = column_roles.profile_columns(table)
    column_roles.check_header(table, [*flags.text_columns, *flags.label_column])
    format, regression = flags.format, flags.regression
    texts = [table.column(name, "--text-column") for name in flags.text_columns]
    choices = [table.column(name, "--choice-column") for name in flags.choice_columns]
    labels = [table.column(name, "--label-column") for name in flags.label_column]
    _check_flags(flags, texts, labels, choices)

    def free() -> list[Profile]:
        return [column for column in profiles if not column.is_id and column.name not in (*texts, *choices, *labels)]

    if not (choices or regression or flags.multi_label) and format in (None, "multiple-choice"):
        choices = _find_choices(table, format, taken=[*texts, *labels])
    if choices:
        format = "multiple-choice"
    if flags.multi_label:
        labels = labels or column_roles.choose_label_set_columns(free())
    labels = labels or [
        column_roles.choose_label_column(table, free(), has_texts=bool(texts), has_choices=bool(choices))
    ]
    texts, label = texts or column_roles.choose_text_columns(table, free(), format), labels[0]
    known: dict[str, Any] = {"text_columns": texts, "label_column": label, "reading": flags.reading}

    if format == "multiple-choice":
        known |= {"choice_columns": choices, "choices_were_named": bool(flags.choice_columns)}
        return Layout(format=format, answer_style=infer_answer_style(table, label, choices), **known)
    if flags.multi_label:
        form, names = label_sets.find_label_sets(table, labels)
        if not 2 <= len(names) <= MAX_CLASSES:
            raise UsageError(f'{table.path}: column "{label}" must hold from 2 to {MAX_CLASSES:,} different labels.')
        return Layout(format=format or _infer_format(table, texts, False), labels=names, multi_label=form, **known)

    counts = count_labels(table, label)
    regression = regression or _is_regression(table, label, counts, format)
    _check_labels(table, label, counts, regression)
    format = format or _infer_format(table, texts, regression)
    return Layout(format=format, labels=[] if regression else list(counts), regression=regression, **known)


def describe_layout(layout: Layout) -> str:
    """Say in one sentence what was chosen."""
    texts = " and ".join(f'"{name}"' for name in layout.text_columns)
    label = f'"{layout.label_column}"'
    if layout.format == "multiple-choice":
        answers = ", ".join(f'"{name}"' for name in layout.choice_columns)
        style = STYLE_NAMES[layout.answer_style or "text"]
        return (
            f"Multiple choice: reading {texts}, with the answers in {answers} and the right one in {label}, as {style}."
        )
    if layout.regression:
        kind = "Regression" if layout.format == "classification" else f"{layout.format.capitalize()} regression"
        return f"{kind}: predicting the number in {label} from {texts}."
    classes = ", ".join(layout.labels[:10]) + (", ..." if len(layout.labels) > 10 else "")
    if layout.multi_label:
        return f"Multi-label: predicting from {texts} which of {len(layout.labels)} labels apply ({classes})."
    kind = layout.format.capitalize()
    return f"{kind}: predicting {label} from {texts}, in {len(layout.labels)} classes ({classes})."


def _check_flags(flags: FileFlags, texts: list[str], labels: list[str], choices: list[str]) -> None:
    format, named = flags.format, [*texts, *choices, *labels]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise UsageError(f'The column "{repeated[0]}" is named twice. Give each column one role.')
    if choices and format not in (None, "multiple-choice"):
        raise UsageError(f"--choice-column is for multiple choice. Leave out either it or --format {format}.")
    if flags.regression + flags.multi_label + bool(choices or format == "multiple-choice") > 1:
        raise UsageError("--regression, --multi-label and multiple choice exclude each other. Give one.")
    if len(labels) > 1 and not flags.multi_label:
        raise UsageError("Give --label-column once or, for several 0/1 columns, add --multi-label.")
    allowed = text_counts(format)
    if texts and len(texts) not in allowed and format != "classification":
        raise UsageError(
            f"{f'--format {format}' if format else 'A task'} takes {' or '.join(map(str, allowed))} --text-column, "
            f"not {len(texts)}. Entailment and similarity read two texts, and --format classification joins any number."
        )


def _find_choices(table: Table, format: Format | None, taken: list[str]) -> list[str]:
    choices = column_roles.find_choice_columns([name for name in table.columns if name not in taken])
    # Without room for a question and a label, columns "a" and "b" are a pair of texts, or a text and its label.
    if choices and len(table.columns) >= len(choices) + 2:
        return choices
    if format == "multiple-choice":
        raise ambiguity(table, "which columns hold the answers", "Name each, in order, with --choice-column.")
    return []


def _is_regression(table: Table, label: str, counts: dict[str, int], format: Format | None) -> bool:
    missing = find_missing(counts)
    counts = {name: count for name, count in counts.items() if name not in missing}
    is_named_label = not LABEL_WORDS.difference({"target", "y"}).isdisjoint(words(label))
    is_named_score = not SCORE_WORDS.isdisjoint(words(label))
    expects_decimals = table.decimal_comma_likely or is_named_score
    if label_sets.may_be_joined_ids(list(counts), expects_ids=is_named_label, expects_decimals=expects_decimals):
        if format in ("classification", "entailment") and len(counts) <= _FEW_NUMBERS:
            return False
        example = excerpt(next(name for name in counts if "," in name))
        question = f'whether {example} in "{label}" is several labels or one number'
        raise ambiguity(table, question, "For labels, add --multi-label. For a number, add --regression.")
    numbers = [min(readings.values()) for readings in map(number_readings, counts) if readings]
    if len(numbers) <= max(2, len(counts) / 2):
        return False
    are_few = len(counts) <= _FEW_NUMBERS
    if not all(number.is_integer() for number in numbers):
        return not (are_few and format in ("classification", "entailment"))
    if are_few or format or is_named_label:
        return False
    raise ambiguity(
        table,
        f'whether the many whole numbers of "{label}" are amounts or classes',
        "For amounts, add --regression. For classes, give --format, such as --format classification.",
    )


def _check_labels(table: Table, label: str, counts: dict[str, int], regression: bool) -> None:
    column = f'{table.path}: column "{label}"'
    way_out = f"{table.list_columns()}\nName another with --label-column, or add --regression if it holds numbers."
    if not counts:
        raise UsageError(f"{column} has no labels. {way_out}")
    if not regression and label_sets.look_like_sets(list(counts)):
        log.warning(f"{column} seems to hold sets of labels, and each set is now a class. If so, add --multi-label.")
    if len(counts) == 1:
        raise UsageError(
            f"{column} has a single {'value' if regression else 'class'}, {excerpt(next(iter(counts)))}. "
            f"{table.list_columns()}\nAdd rows with another label, or name another column with --label-column."
        )
    if not regression and len(counts) > MAX_CLASSES:
        raise UsageError(f"{column} has more than the limit of {MAX_CLASSES:,} classes. {way_out}")
    if not regression and len(counts) >= 10 and max(counts.values()) == 1:
        raise UsageError(f"{column} differs in every row, so it holds no classes to learn. {way_out}")
    if not regression and (lone := [excerpt(name) for name, count in counts.items() if count == 1]):
        more = f" and {len(lone) - 5} more" if len(lone) > 5 else ""
        table.note(f"{column} has {', '.join(lone[:5])}{more} in only one row. Check for a typing slip or a total row.")


def _infer_format(table: Table, texts: list[str], regression: bool) -> Format:
    if len(texts) == 1:
        return "classification"
    format = column_roles.format_of_pair(texts)
    if regression and format != "entailment":
        return "similarity"
    if format:
        return format
    raise ambiguity(
        table,
        f'how "{texts[0]}" and "{texts[1]}" relate',
        "Add --format entailment if their order matters, or --format similarity if it does not. "
        "To join them, add --format classification. To read only one, name it with --text-column.",
    )
