"""Add a model's predictions to the rows of a file, a few at a time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from gptcli.classifier.thresholds import ABSTAIN, apply_threshold, check_threshold
from gptcli.classifier.zero_shot import Labels, zero_shot_predictor, zero_shot_task
from gptcli.data.tasks.answers import spell_answer
from gptcli.data.tasks.examples import Example, FileFlags, Schema
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.data.user.new_files import match_columns
from gptcli.data.user.predict_input import open_rows
from gptcli.errors import UsageError
from gptcli.records import validate_keywords
from gptcli.results import PredictResult
from gptcli.runs.models import find_model
from gptcli.scoring.outputs import free_name
from gptcli.scoring.predictions import Prediction, Predictor
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.system.outputs import check_output
from gptcli.tables import Row, Rows, Table, write_table
from gptcli.tables.writer import TABLE_SUFFIXES, in_batches

log = logging.getLogger(__name__)


class PredictOptions(FileFlags):
    file: Any = None  # a table's path, as a str too
    text: Any = None  # one text or a list; for a model that reads pairs, every two are a row
    probabilities: bool = False
    threshold: float | None = None
    batch_size: int = Field(512, ge=1)  # at most this many rows, or about a million characters, are in memory at once
    overwrite: bool = False


class LoadedModel:
    """A fine-tuned run, or a plain language model with `labels`. Its weights are read only once."""

    def __init__(
        self, model: str | Path, device: str = "auto", precision: str = "auto", labels: Labels | None = None
    ) -> None:
        task = None if labels is None else zero_shot_task(labels)
        self._hardware, self._stored = Hardware(device, precision), find_model(model)
        if self._hardware.processes > 1:
            raise UsageError("predict runs in one process. Start it without a launcher.")
        log.info(self._stored.describe())
        self._stored.refuse_unknown_classifier()
        self._is_fine_tuned = bool(self._stored.run and self._stored.run.task)
        if task and self._is_fine_tuned:
            raise UsageError(f"{model} is fine-tuned, and has its own labels. --labels takes a plain language model.")
        if not task and not self._is_fine_tuned:
            raise UsageError(
                f"{model} is not a fine-tuned run. Name the classes, as in --labels billing,delivery,login."
            )
        self._task = task or self._stored.task

    @cached_property
    def _predictor(self) -> Predictor:
        if self._is_fine_tuned:
            return self._stored.predictor(self._hardware)
        return zero_shot_predictor(self._stored, self._task.labels, self._hardware)

    def predict(self, rows: Rows | None = None, out: str | Path | None = None, **options: Any) -> PredictResult:
        """Write `rows` to `out` with `prediction` and `confidence` added, or without `out`, return those.

        As `rows`, a str is always one text. A file is a Path there, or is given as `file`: see `PredictOptions`.
        """
        asked = validate_keywords(PredictOptions, options, self.predict)
        if sum(given is not None for given in (rows, asked.file, asked.text)) != 1:
            raise UsageError("Give one of these: a file, - for standard input, or --text.")
        if isinstance(rows, str) and out is not None:
            raise UsageError("A str is a text, never a file. Give a file as a Path or as file=, and a text as text=.")
        file, text = (
            (asked.file, asked.text) if rows is None else (None, rows) if isinstance(rows, str) else (rows, None)
        )
        if asked.probabilities and self._task.regression:
            raise UsageError("A model that predicts a number has no --probabilities.")
        check_threshold(self._task, asked.threshold)
        with open_rows(self._task, file, text, asked.file_flags) as (table, flags):
            if out is not None:
                inputs = [table.path, *self._stored.input_files()]
                check_output(Path(out), "--out", TABLE_SUFFIXES, inputs, asked.overwrite)
            return self._predict_table(table, flags, out, asked)

    def _predict_table(
        self, original: Table, flags: FileFlags, out: str | Path | None, asked: PredictOptions
    ) -> PredictResult:
        table, schema = match_columns(self._task, original, flags)
        total, classes = _survey(table, schema)  # so that a bad last row is found before the work
        added = ["prediction"] if schema.regression else ["prediction", "confidence"]
        scope = self._stored.config.out_of_scope_threshold
        if scope is not None:
            added.append("out_of_scope")
        if asked.probabilities:
            added += [f"probability_{name}" for name in classes]

        kept: list[dict[str, object]] = []
        done = truncated = unanswered = out_of_scope = 0
        rows = read_examples(table, schema, labelled=False)
        with _output(out, original.columns, added, kept) as write, progress.track("Predicting", total) as advance:
            for batch in in_batches(rows, lambda pair: pair[0].cells.values(), asked.batch_size):
                found = self._predictor([example for _, example in batch])
                found = apply_threshold(self._task, found, asked.threshold, scope)
                for (row, example), answer in zip(batch, found.answers, strict=True):
                    write(row, _cells(schema, example, answer, scope, len(added)))
                    out_of_scope += answer.is_out_of_scope(scope)
                done += len(batch)
                truncated += found.truncated
                unanswered += 0 if schema.regression else found.values.count(ABSTAIN)
                advance(done, f"{done:,} rows")
        table.log_notes()
        counts = {"rows": total, "truncated": truncated, "unanswered": unanswered, "skipped_rows": len(table.skipped)}
        counts["out_of_scope"] = out_of_scope
        return PredictResult.model_validate(counts | {"out": out and str(out), "predictions": kept})


def load(
    model: str | Path, *, device: str = "auto", precision: str = "auto", labels: Labels | None = None
) -> LoadedModel:
    """Load a fine-tuned run, or a plain language model with `labels`, to call its `predict` many times."""
    loaded = LoadedModel(model, device, precision, labels)
    loaded._predictor  # noqa: B018 (reads the weights now)
    return loaded


def predict(
    model: str | Path,
    rows: Rows | None = None,
    out: str | Path | None = None,
    *,
    labels: Labels | None = None,
    device: str = "auto",
    precision: str = "auto",
    **options: Any,
) -> PredictResult:
    """Load a model and call its `predict`. With `labels`, a plain language model classifies by the classes' names."""
    validate_keywords(PredictOptions, options, predict)  # before the model, which may have to be downloaded
    loaded = LoadedModel(model, device, precision, labels)
    loaded._stored = replace(loaded._stored, mapped=bool(options.get("text")))  # a few texts are done in a moment
    return loaded.predict(rows, out, **options)


def _survey(table: Table, schema: Schema) -> tuple[int, list[str]]:
    """Return the number of rows, and the names of the classes, or of the most answers that a row has."""
    total = most = 0
    for _, example in read_examples(table, schema, labelled=False):
        total, most = total + 1, max(most, len(example.choices))
    positions = [str(number + 1) for number in range(most)]
    return total, schema.labels or [spell_answer(number, positions, schema.answer_style) for number in range(most)]


def _cells(schema: Schema, example: Example, answer: Prediction, scope: float | None, count: int) -> list[object]:
    """Return the first `count` of the prediction, its confidence, whether it is out of scope, and the probabilities."""
    is_empty = answer.value == ABSTAIN and not schema.regression
    prediction = None if is_empty else spell_label(schema, example, answer.value)
    padding = [0.0] * count  # for answers that other rows have, and this one does not
    flag = [] if scope is None else [answer.is_out_of_scope(scope)]
    cells: list[object] = [prediction, answer.confidence, *flag, *answer.probabilities, *padding]
    return cells[:count]


@contextmanager
def _output(
    out: str | Path | None, columns: list[str], added: list[str], kept: list[dict[str, object]]
) -> Iterator[Callable[[Row, list[object]], None]]:
    """Yield what writes a row and its added cells to `out`, or without one, appends those cells to `kept`."""
    if out is None:
        yield lambda row, cells: kept.append(dict(zip(added, cells, strict=True)))
        return
    with write_table(Path(out), [*columns, *(free_name(name, columns) for name in added)]) as write:
        yield lambda row, cells: write([*(row.cells[name] for name in columns), *cells])
