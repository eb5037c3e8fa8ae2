"""Add a fine-tuned model's predictions to the rows of a file, a few at a time."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from gptcli.data.own.new_files import match_columns, open_for
from gptcli.data.tasks.answers import spell_answer
from gptcli.data.tasks.examples import Example, FileFlags, Layout
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.errors import UsageError
from gptcli.jobs.outputs import check_may_write_predictions
from gptcli.records import validate
from gptcli.results import PredictResult
from gptcli.runs.models import find_model
from gptcli.scoring.predictions import Answer, Predictor
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.tables import Row, Rows, Table, write_table

log = logging.getLogger(__name__)


class LoadedModel:
    """A fine-tuned run whose weights are read once, however often it predicts."""

    def __init__(self, model: str | Path, device: str = "auto", precision: str = "auto") -> None:
        self._hardware, self._stored = Hardware(device, precision), find_model(model)
        if self._hardware.processes > 1:
            raise UsageError("predict runs in one process. Start it without a launcher.")
        log.info(self._stored.describe())
        self._task = self._stored.task

    @cached_property
    def _predictor(self) -> Predictor:
        return self._stored.predictor(self._hardware)

    def predict(
        self,
        file: Rows,
        out: str | Path | None = None,
        *,
        probabilities: bool = False,
        batch_size: int = 512,
        overwrite: bool = False,
        **how_to_read: Any,
    ) -> PredictResult:
        """As `predict`."""
        flags = validate(FileFlags, how_to_read, "Option")
        if batch_size < 1:
            raise UsageError("--batch-size must be at least 1.")
        original = open_for(self._task, file, flags)
        if out is not None:
            check_may_write_predictions(Path(out), "--out", [original.path], overwrite)
        table, layout = match_columns(self._task, original, flags)
        if probabilities and layout.regression:
            raise UsageError("A model that predicts a number has no --probabilities.")
        total, names = _survey(table, layout)  # so that a bad last row is found before the work
        added = ["prediction", *["confidence"] * (not layout.regression)]
        added += [f"probability_{name}" for name in names if probabilities]
        truncated = 0

        def predicted() -> Iterator[tuple[Row, list[object]]]:
            nonlocal truncated
            rows, done = read_examples(table, layout, labelled=False), 0
            with progress.track("Predicting", total) as advance:
                while batch := list(islice(rows, batch_size)):
                    found = self._predictor([example for _, example in batch])
                    for (row, example), answer in zip(batch, found.answers, strict=True):
                        yield row, _cells(layout, example, answer, len(names))[: len(added)]
                    done, truncated = done + len(batch), truncated + found.truncated
                    advance(done, f"{done:,} rows")

        kept = []
        if out is None:
            kept = [dict(zip(added, cells, strict=True)) for _, cells in predicted()]
        elif clashes := [name for name in added if name in original.columns]:
            raise UsageError(f'{table.path} already has a column "{clashes[0]}", which the output needs. Rename it.')
        else:
            with write_table(Path(out), [*original.columns, *added]) as write:
                for row, cells in predicted():
                    write([*(row.cells[name] for name in original.columns), *cells])
        table.log_notes()
        counts = {"rows": total, "truncated": truncated, "skipped_rows": len(table.skipped)}
        return PredictResult.model_validate(counts | {"out": out and str(out), "predictions": kept})


def load(model: str | Path, *, device: str = "auto", precision: str = "auto") -> LoadedModel:
    """Load a fine-tuned run, to call its `predict` many times."""
    loaded = LoadedModel(model, device, precision)
    loaded._predictor  # noqa: B018 (reads the weights now)
    return loaded


def predict(
    model: str | Path,
    file: Rows,
    out: str | Path | None = None,
    *,
    batch_size: int = 512,
    text_columns: Sequence[str] = (),
    choice_columns: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    probabilities: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> PredictResult:
    """Write `file` to `out` with `prediction` and `confidence` added, or without `out`, return those.

    Only `batch_size` rows of a file are in memory at once.
    """
    reading |= {"text_columns": text_columns, "choice_columns": choice_columns}
    return LoadedModel(model, device, precision).predict(
        file, out, probabilities=probabilities, batch_size=batch_size, overwrite=overwrite, **reading
    )


def _survey(table: Table, layout: Layout) -> tuple[int, list[str]]:
    """Return the number of rows, and the names of the classes, or of the most answers that a row has."""
    total = most = 0
    for _, example in read_examples(table, layout, labelled=False):
        total, most = total + 1, max(most, len(example.choices))
    positions = [str(number + 1) for number in range(most)]
    return total, layout.labels or [spell_answer(number, positions, layout.answer_style) for number in range(most)]


def _cells(layout: Layout, example: Example, answer: Answer, width: int) -> list[object]:
    probabilities = [*answer.probabilities, *[0.0] * width][:width]  # for answers that this row does not have
    return [spell_label(layout, example, answer.value), answer.confidence, *probabilities]
