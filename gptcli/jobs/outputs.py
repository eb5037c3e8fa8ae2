"""Files of predictions: which earlier files they may replace, GLUE's submissions, and the list of mistakes."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gptcli.data.tasks.examples import Layout
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.rows import spell_label
from gptcli.data.tasks.splits import Split
from gptcli.errors import UsageError
from gptcli.scoring.predictions import Answer
from gptcli.tables import open_table, write_table

log = logging.getLogger(__name__)

_OUR_LAST_COLUMNS = re.compile(r"\0prediction(\0confidence)?(\0probability_[^\0]*)*$")


def check_may_write_predictions(path: Path, flag: str, inputs: Sequence[Path], overwrite: bool) -> None:
    """Without `overwrite`, only an empty file or earlier predictions are replaced. An input never is."""
    if not path.is_file():
        return
    if any(other.exists() and path.samefile(other) for other in inputs):
        raise UsageError(f"{flag} {path} is an input file, which gptcli never overwrites. Name another file.")
    if overwrite or not path.stat().st_size:
        return
    with suppress(UsageError):
        if _OUR_LAST_COLUMNS.search("\0" + "\0".join(open_table(path, expect=["prediction"]).columns)):
            return
    raise UsageError(f"{path} exists, and does not hold earlier predictions. Name another file, or add --overwrite.")


def write_mistakes(path: Path, task: Task, split: Split, answers: Sequence[Answer]) -> None:
    """The most confident come first. In regression, every row is written, the furthest off first."""
    layout = task.layout or Layout(
        format=task.format, text_columns=[], label_column="", labels=task.labels, regression=task.regression
    )
    wrong: list[Any] = [pair for pair in zip(split.examples, answers, strict=True) if pair[0].label != pair[1].value]
    wrong.sort(key=lambda pair: -(abs(pair[0].label - pair[1].value) if task.regression else pair[1].confidence))
    first = split.examples[0]
    texts = ["text"] if len(first.texts) == 1 else ["text_1", "text_2"]
    columns = [
        *texts,
        *["choices"] * bool(first.choices),
        "label",
        "prediction",
        *["confidence"] * (not task.regression),
    ]
    with write_table(path, columns) as write:
        for example, answer in wrong:
            labels = [spell_label(layout, example, label) for label in (example.label, answer.value)]
            choices = [list(example.choices)] * bool(example.choices)
            write([*example.texts, *choices, *labels, answer.confidence][: len(columns)])


def write_submission(task: Task, split: Split, values: Sequence[Any], folder: Path, overwrite: bool) -> list[str]:
    """Write predictions as GLUE wants them: a file for each part, with the publisher's index and label spelling."""
    spellings = (task.files and task.files.label_values) or task.labels
    bounds = (task.submission and task.submission.clip) or (-math.inf, math.inf)
    if len(split.examples) < split.total:
        log.warning("These predictions are for a sample. A submission needs every row: leave out --max-examples.")
    written = []
    for part in dict.fromkeys(example.part for example in split.examples):
        name = f"{split.name}_{part}" if part else split.name
        path = folder / Path((task.submission and task.submission.files.get(name)) or f"{task.name}-{name}.tsv").name
        check_may_write_predictions(path, "--out", [], overwrite)
        with write_table(path, ["index", "prediction"]) as write:
            for example, value in zip(split.examples, values, strict=True):
                if example.part == part:
                    prediction = spellings[int(value)] if spellings else round(float(np.clip(value, *bounds)), 3)
                    write([example.index, prediction])
        written.append(str(path))
    return written
