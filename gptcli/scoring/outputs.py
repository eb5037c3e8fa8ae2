"""The files that `eval` writes: the list of mistakes, and submissions to GLUE."""

import logging
import math
from collections.abc import Collection, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from gptcli.data.tasks.examples import RowSource, Schema
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.rows import spell_label
from gptcli.data.tasks.splits import Split
from gptcli.scoring.predictions import Prediction
from gptcli.tables import write_table

log = logging.getLogger(__name__)


def write_mistakes(path: Path, task: Task, split: Split, answers: Sequence[Prediction]) -> None:
    """Write the wrong rows, the most confident first, each with its source and its other columns.

    In regression every row is written, the furthest off first.
    """
    schema = task.layout or Schema(
        format=task.format, text_columns=[], label_column="", labels=task.labels, regression=task.regression
    )
    wrong: list[Any] = [pair for pair in zip(split.examples, answers, strict=True) if pair[0].label != pair[1].value]
    wrong.sort(key=lambda pair: -(abs(pair[0].label - pair[1].value) if task.regression else pair[1].confidence))
    columns = ["text_1", "text_2"] if split.examples and len(split.examples[0].texts) == 2 else ["text"]
    if task.format == "multiple-choice":
        columns.append("choices")
    columns += ["label", "prediction"] if task.regression else ["label", "prediction", "confidence"]
    sources = [example.source for example in split.examples if example.source]
    others = list(dict.fromkeys(name for source in sources for name in source.cells))
    for name in ["file", "row", *others] if sources else ():
        columns.append(free_name(name, columns))
    with write_table(path, columns) as write:
        for example, answer in wrong:
            source = example.source or RowSource("", 0, {})
            rest = [source.file, source.row, *map(source.cells.get, others)] if sources else []
            choices = [list(example.choices)] if example.choices else []
            labels = [spell_label(schema, example, label) for label in (example.label, answer.value)]
            confidence = [] if task.regression else [answer.confidence]
            write([*example.texts, *choices, *labels, *confidence, *rest])


def free_name(name: str, taken: Collection[str]) -> str:
    """Return the name for a new column, with a number after it if a column has that name already."""
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    if (free := next(candidate for candidate in candidates if candidate not in taken)) != name:
        log.info(f'The file has a column "{name}" already, so the new one is "{free}".')
    return free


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
