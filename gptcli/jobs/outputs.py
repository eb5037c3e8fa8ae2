"""What `predict` and `eval` write: which earlier files it may replace, the mistakes, and GLUE's submissions."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gptcli.data.tasks.examples import Layout
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.rows import spell_label
from gptcli.data.tasks.splits import Split
from gptcli.errors import UsageError
from gptcli.scoring.confidence import draw_precision_recall, is_yes_or_no
from gptcli.scoring.predictions import Answer, Predictions
from gptcli.system.files import replacing
from gptcli.tables import Table, cell_text, open_table, write_table
from gptcli.tables.writer import check_can_write

log = logging.getLogger(__name__)

# These match a table's columns, each with a \0 before it.
_LAST_COLUMNS_OF_PREDICTIONS = re.compile(r"\0prediction(_\d+)?(\0confidence(_\d+)?)?(\0probability_[^\0]*)*$")
_COLUMNS_OF_MISTAKES = re.compile(r"\0(text|text_1\0text_2)(\0choices)?\0label\0prediction(\0confidence)?")


def check_may_write(
    path: Path, flag: str, inputs: Sequence[Path], overwrite: bool, is_of_same_kind: Callable[[Table], bool]
) -> None:
    """Without `overwrite`, only an empty file or an earlier output of the same kind is replaced. An input never is."""
    check_can_write(path)
    if not path.is_file():
        return
    if any(other.exists() and path.samefile(other) for other in inputs):
        raise UsageError(f"{flag} {path} is an input file, which gptcli never overwrites. Name another file.")
    if overwrite or not path.stat().st_size:
        return
    with suppress(UsageError):
        if is_of_same_kind(open_table(path, expect=["prediction"])):
            return
    raise UsageError(f"{path} exists, and is not an earlier output of {flag}. Name another file, or add --overwrite.")


def holds_predictions(table: Table) -> bool:
    return "prediction" in table.columns and bool(_LAST_COLUMNS_OF_PREDICTIONS.search(_joined_columns(table)))


def holds_mistakes(table: Table) -> bool:
    """Predictions for a labelled file may have the same columns, but they are not all wrong and the worst first."""
    if not _COLUMNS_OF_MISTAKES.fullmatch(_joined_columns(table)):
        return False
    badness = []
    for row in table.rows():
        if cell_text(row.cells["label"]) == cell_text(row.cells["prediction"]):
            return False
        if "confidence" in table.columns:
            badness.append(table.number(row, "confidence"))
        else:
            badness.append(abs(table.number(row, "label") - table.number(row, "prediction")))
    return badness == sorted(badness, reverse=True)


def _joined_columns(table: Table) -> str:
    return "".join(f"\0{name}" for name in table.columns)


def write_mistakes(path: Path, task: Task, split: Split, answers: Sequence[Answer]) -> None:
    """The most confident come first. In regression, every row is written, the furthest off first."""
    layout = task.layout or Layout(
        format=task.format, text_columns=[], label_column="", labels=task.labels, regression=task.regression
    )
    wrong: list[Any] = [pair for pair in zip(split.examples, answers, strict=True) if pair[0].label != pair[1].value]
    wrong.sort(key=lambda pair: -(abs(pair[0].label - pair[1].value) if task.regression else pair[1].confidence))
    columns = ["text_1", "text_2"] if split.examples and len(split.examples[0].texts) == 2 else ["text"]
    if task.format == "multiple-choice":
        columns.append("choices")
    columns += ["label", "prediction"] if task.regression else ["label", "prediction", "confidence"]
    with write_table(path, columns) as write:
        for example, answer in wrong:
            choices = [list(example.choices)] if example.choices else []
            labels = [spell_label(layout, example, label) for label in (example.label, answer.value)]
            confidence = [] if task.regression else [answer.confidence]
            write([*example.texts, *choices, *labels, *confidence])


def check_may_draw(path: Path, task: Task, overwrite: bool) -> None:
    if not is_yes_or_no(task):
        raise UsageError("--picture draws precision against recall, which takes two classes or a multi-label task.")
    check_can_write(path, [".png"])
    if path.exists() and path.stat().st_size and not overwrite:
        raise UsageError(f"{path} exists. Name another file, or add --overwrite.")


def write_picture(path: Path, task: Task, split: Split, predictions: Predictions) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        draw_precision_recall(task, split, predictions, scratch)


def submission_files(task: Task, split: Split, folder: Path) -> dict[str | None, Path]:
    """Return the file for each part of the split."""
    files = {}
    for part in dict.fromkeys(example.part for example in split.examples):
        name = f"{split.name}_{part}" if part else split.name
        published_name = task.submission and task.submission.files.get(name)
        files[part] = folder / Path(published_name or f"{task.name}-{name}.tsv").name
    return files


def write_submission(task: Task, split: Split, values: Sequence[Any], folder: Path) -> list[str]:
    """Write predictions as GLUE wants them: a file for each part, with the publisher's index and label spelling."""
    spellings = (task.files and task.files.label_values) or task.labels
    bounds = (task.submission and task.submission.clip) or (-math.inf, math.inf)
    if len(split.examples) < split.total:
        log.warning("These predictions are for a sample. A submission needs every row: leave out --max-examples.")
    files = submission_files(task, split, folder)
    for part, path in files.items():
        with write_table(path, ["index", "prediction"]) as write:
            for example, value in zip(split.examples, values, strict=True):
                if example.part == part:
                    prediction = spellings[int(value)] if spellings else round(float(np.clip(value, *bounds)), 3)
                    write([example.index, prediction])
    return list(map(str, files.values()))
