"""Work out the task that a user's table poses. What is not clear from the file is an error that names the flag."""

import logging
import re
from typing import Any

from gptcli.data.own import column_roles, label_sets
from gptcli.data.own.column_roles import ambiguity
from gptcli.data.own.columns import LABEL_WORDS, SCORE_WORDS, Profile, check_header, profile_columns, words
from gptcli.data.tasks.answers import STYLE_NAMES, infer_answer_style
from gptcli.data.tasks.examples import FileFlags, Format, Layout, text_counts
from gptcli.data.tasks.labels import LABEL_SHAPES, MAX_CLASSES, count_labels, find_missing, first_of, is_structure
from gptcli.errors import UsageError
from gptcli.tables import Table, cell_text
from gptcli.tables.cells import excerpt, number_readings

log = logging.getLogger(__name__)

# More different numbers than this may as well be measurements as the numbers of classes.
_FEW_NUMBERS = 20
_FEW_VALUES = 5
_CODE = re.compile(r"\d+\.\d\d?\.[\d.]+|0\d+\.\d+")  # 1.2.3 and 01.5
_CLASS_WORDS = {"class", "category", "code", "topic", "intent", "section"}
_AMOUNTS_OR_CLASSES = "For amounts, add --regression. For classes, give --format, such as --format classification."
_NO_SEPARATOR = "\0"


def infer_layout(table: Table, flags: FileFlags) -> Layout:
    """Complete what the flags leave open, from the table's column names and contents."""
    profiles = profile_columns(table)
    check_header(table, [*flags.text_columns, *flags.label_column])
    format = flags.format
    texts = [table.column(name, "--text-column") for name in flags.text_columns]
    choices = [table.column(name, "--choice-column") for name in flags.choice_columns]
    labels = [table.column(name, "--label-column") for name in flags.label_column]
    _check_flags(flags, texts, labels, choices)

    def free() -> list[Profile]:
        taken = (*texts, *choices, *labels)
        return [column for column in profiles if not (column.is_id or column.nested_cell or column.name in taken)]

    if not (choices or flags.regression or flags.multi_label) and format in (None, "multiple-choice"):
        choices = _find_choices(table, format, taken=[*texts, *labels])
    format = "multiple-choice" if choices else format
    column_roles.refuse_nested(table, profiles, labels, choices)
    if flags.multi_label:
        labels = labels or column_roles.choose_label_set_columns(free())
    labels = labels or column_roles.choose_label_columns(table, free(), texts, choices)
    texts = texts or column_roles.choose_text_columns(table, free(), format)
    known: dict[str, Any] = {"text_columns": texts, "label_column": labels[0], "reading": flags.reading}

    if format == "multiple-choice":
        known |= {"choice_columns": choices, "choices_were_named": bool(flags.choice_columns)}
        return Layout(format=format, answer_style=infer_answer_style(table, labels[0], choices), **known)
    known |= _infer_labels(table, labels, flags)
    return Layout(format=format or _infer_format(table, texts, known.get("regression", False)), **known)


def _infer_labels(table: Table, columns: list[str], flags: FileFlags) -> dict[str, Any]:
    """Return the layout's fields that say what the labels are, and how a row gives them."""
    column = columns[0]
    if flags.regression:
        return {"regression": True}
    if len(columns) > 1:
        return {"labels": columns} | ({"multi_label": "columns"} if flags.multi_label else {"label_columns": columns})
    if flags.multi_label:
        given = {"space": " ", "tab": "\t"}.get(flags.label_separator or "", flags.label_separator)
        separator = given or label_sets.find_separator(table, column)
        form, names = label_sets.find_label_sets(table, column, separator)
        _check_names(table, column, names)
        return {"labels": names, "multi_label": form, "label_separator": separator}
    counts = count_labels(table, column)
    if any(map(is_structure, counts)):  # classes, if each row turns out to list only one
        names = label_sets.find_label_sets(table, column, _NO_SEPARATOR)[1]
        _check_names(table, column, names)
        return {"labels": names}
    if _is_regression(table, column, counts, flags.format):
        return {"regression": True}
    _check_classes(table, column, counts)
    return {"labels": list(counts)}


def describe_layout(layout: Layout) -> str:
    """Say in one sentence what was chosen."""
    texts = " and ".join(f'"{name}"' for name in layout.text_columns)
    label = "the column that holds a 1" if layout.label_columns else f'"{layout.label_column}"'
    if layout.format == "multiple-choice":
        answers = ", ".join(f'"{name}"' for name in layout.choice_columns)
        style = STYLE_NAMES[layout.answer_style or "text"]
        return (
            f"Multiple choice: reading {texts}, with the answers in {answers} and the right one in {label}, as {style}."
        )
    if layout.regression:
        kind = "Regression" if layout.format == "classification" else f"{layout.format.capitalize()} regression"
        return f"{kind}: predicting the number in {label} from {texts}."
    classes = first_of(layout.labels, 10)
    if layout.multi_label:
        return f"Multi-label: predicting from {texts} which of {len(layout.labels)} labels apply ({classes})."
    kind = layout.format.capitalize()
    return f"{kind}: predicting {label} from {texts}, in {len(layout.labels)} classes ({classes})."


def name_unused_columns(table: Table, layout: Layout) -> None:
    """A column of a few values may say that some rows are rejected, or are for testing, so that is a warning."""
    used = {*layout.text_columns, *layout.choice_columns, *layout.columns_with_labels}
    values = {name: set[str]() for name in table.columns if name not in used}
    for row in table.rows() if values else ():
        for name, seen in values.items():
            if len(seen) <= _FEW_VALUES:
                seen.add(cell_text(row.cells[name]).strip()[:20] or "empty")
    few = {name: f" ({', '.join(sorted(seen))})" for name, seen in values.items() if 2 <= len(seen) <= _FEW_VALUES}
    listing = "Columns that are not used: " + first_of([f'"{name}"{few.get(name, "")}' for name in values], 40)
    if few:
        log.warning(
            f"{listing}. Every row counts, whatever they hold: remove rejected rows, and give test rows as --dev."
        )
    elif values:
        log.info(f"{listing}.")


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
        # As numbers, the codes 2.1 and 2.10 would be one value.
        has_codes = len(set(numbers)) < len(numbers) or any(map(_CODE.fullmatch, counts))
        may_be_codes = not is_named_score and (has_codes or not _CLASS_WORDS.isdisjoint(words(label)))
        if may_be_codes and not format:
            example = excerpt(first_of(list(counts), 5))
            raise ambiguity(table, f'whether {example} in "{label}" are amounts or classes', _AMOUNTS_OR_CLASSES)
        return not ((are_few or may_be_codes) and format in ("classification", "entailment"))
    if are_few or format or is_named_label:
        return False
    raise ambiguity(table, f'whether the many whole numbers of "{label}" are amounts or classes', _AMOUNTS_OR_CLASSES)


def _check_names(table: Table, column: str, names: list[str]) -> None:
    """Check the labels as they were read, however that was done."""
    place = f'{table.path}: column "{column}"'
    way_out = f"{table.list_columns()}\nCorrect it, or name another column with --label-column."
    if len(names) < 2:
        raise UsageError(f"{place} has {f'a single class, {excerpt(names[0])}' if names else 'no labels'}. {way_out}")
    if len(names) > MAX_CLASSES:
        raise UsageError(f"{place} has more than the limit of {MAX_CLASSES:,} classes. {way_out}")
    if marked := next(filter(label_sets.MARKUP.search, names), None):
        raise UsageError(f"{place} gives the label {excerpt(marked)}, which has markup left in it. {LABEL_SHAPES}")


def _check_classes(table: Table, column: str, counts: dict[str, int]) -> None:
    place = f'{table.path}: column "{column}"'
    if label_sets.look_like_sets(list(counts)):
        log.warning(f"{place} seems to hold sets of labels, and each set is now a class. If so, add --multi-label.")
    _check_names(table, column, list(counts))
    if len(counts) >= 10 and max(counts.values()) == 1:
        raise UsageError(
            f"{place} differs in every row, so it holds no classes to learn. {table.list_columns()}\n"
            "Name another with --label-column, or add --regression if it holds numbers."
        )
    if lone := [excerpt(name) for name, count in counts.items() if count == 1]:
        table.note(f"{place} has {first_of(lone, 5)} in only one row. Check for a typing slip or a total row.")


def _infer_format(table: Table, texts: list[str], regression: bool) -> Format:
    if len(texts) == 1:
        return "classification"
    format = column_roles.format_of_pair(texts)
    has_explanation = not column_roles.EXPLANATION_WORDS.isdisjoint(words(" ".join(texts)))  # it may state the score
    if regression and format != "entailment" and (format or not has_explanation):
        return "similarity"
    if format:
        return format
    raise ambiguity(
        table,
        f'how "{texts[0]}" and "{texts[1]}" relate',
        "Add --format entailment if their order matters, or --format similarity if it does not. "
        "To join them, add --format classification and name both with --text-column. "
        "To read only one, name it with --text-column.",
    )
