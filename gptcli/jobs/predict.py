"""Add a model's predictions to the rows of a file, a few at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from gptcli.data.own.new_files import match_columns
from gptcli.data.tasks.answers import spell_answer
from gptcli.data.tasks.examples import Example, FileFlags, Layout
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.errors import UsageError
from gptcli.jobs.arguments import validate_keywords
from gptcli.jobs.finetune_prompt import default_prompt, label_in_words, prompt_pieces, useful_layers, vectors_of
from gptcli.jobs.outputs import check_may_write, holds_predictions
from gptcli.jobs.rows_to_predict import open_rows
from gptcli.model.head_start import likeness_to_names
from gptcli.model.weights.transfer import start_task_model, with_first_layers
from gptcli.records import as_list
from gptcli.results import PredictResult
from gptcli.runs.models import StoredModel, find_model
from gptcli.scoring.confidence import NO_ANSWER, apply_threshold, check_threshold, threshold_in_words
from gptcli.scoring.predictions import Answer, Predictor
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.tables import Row, Rows, Table, write_table
from gptcli.tables.writer import in_batches

log = logging.getLogger(__name__)

Labels = str | Sequence[str]  # a str has commas between the names
_MOST_TOKENS_WITH_LABELS = 512


class LoadedModel:
    """A fine-tuned run, or a plain language model with `labels`. Its weights are read only once."""

    def __init__(
        self, model: str | Path, device: str = "auto", precision: str = "auto", labels: Labels | None = None
    ) -> None:
        task = None if labels is None else _task_of_labels(labels)
        self._hardware, self._stored = Hardware(device, precision), find_model(model)
        if self._hardware.processes > 1:
            raise UsageError("predict runs in one process. Start it without a launcher.")
        log.info(self._stored.describe())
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
        return _predictor_of_labels(self._stored, self._task.labels, self._hardware)

    def predict(
        self,
        file: Rows | None = None,
        out: str | Path | None = None,
        *,
        text: str | Sequence[str] | None = None,
        probabilities: bool = False,
        threshold: float | None = None,
        batch_size: int = 512,
        overwrite: bool = False,
        **how_to_read: Any,
    ) -> PredictResult:
        """As `predict`."""
        flags = validate_keywords(FileFlags, how_to_read, self.predict)
        if batch_size < 1:
            raise UsageError("--batch-size must be at least 1.")
        if probabilities and self._task.regression:
            raise UsageError("A model that predicts a number has no --probabilities.")
        check_threshold(self._task, threshold)
        if threshold is not None:
            log.info(threshold_in_words(self._task, threshold))
        with open_rows(self._task, file, text, flags) as (original, flags):
            if out is not None:
                inputs = [original.path, *self._stored.folder.glob("scores-*.jsonl")]
                check_may_write(Path(out), "--out", inputs, overwrite, holds_predictions)
            return self._predict_table(original, flags, out, probabilities, threshold, batch_size)

    def _predict_table(
        self,
        original: Table,
        flags: FileFlags,
        out: str | Path | None,
        probabilities: bool,
        threshold: float | None,
        batch_size: int,
    ) -> PredictResult:
        table, layout = match_columns(self._task, original, flags)
        total, classes = _survey(table, layout)  # so that a bad last row is found before the work
        added = ["prediction"] if layout.regression else ["prediction", "confidence"]
        if probabilities:
            added += [f"probability_{name}" for name in classes]

        kept: list[dict[str, object]] = []
        done = truncated = unanswered = 0
        rows = read_examples(table, layout, labelled=False)
        with _output(out, original.columns, added, kept) as write, progress.track("Predicting", total) as advance:
            for batch in in_batches(rows, lambda pair: pair[0].cells.values(), batch_size):
                found = self._predictor([example for _, example in batch])
                found = apply_threshold(self._task, found, threshold)
                for (row, example), answer in zip(batch, found.answers, strict=True):
                    write(row, _cells(layout, example, answer, len(added)))
                done += len(batch)
                truncated += found.truncated
                if threshold is not None:
                    unanswered += found.values.count(NO_ANSWER)
                advance(done, f"{done:,} rows")
        table.log_notes()
        counts = {"rows": total, "truncated": truncated, "unanswered": unanswered, "skipped_rows": len(table.skipped)}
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
    file: Rows | None = None,
    out: str | Path | None = None,
    *,
    text: str | Sequence[str] | None = None,
    labels: Labels | None = None,
    batch_size: int = 512,
    text_columns: Sequence[str] = (),
    choice_columns: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    probabilities: bool = False,
    threshold: float | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> PredictResult:
    """Write `file` to `out` with `prediction` and `confidence` added, or without `out`, return those.

    With `labels`, a plain language model sorts the texts into those classes by the meaning of their names.
    A `file` that is a str is one text, unless that file exists. If it does not, but the str looks like a file's name
    (it ends in an extension, or has a slash and no space), it is refused. `text` and a list are never a file's name.
    At most `batch_size` rows of a file, or about a million characters, are in memory at once.
    """
    reading |= {"text_columns": text_columns, "choice_columns": choice_columns}
    validate_keywords(FileFlags, reading, predict)  # before the model, which may have to be downloaded
    return LoadedModel(model, device, precision, labels).predict(
        file,
        out,
        text=text,
        probabilities=probabilities,
        threshold=threshold,
        batch_size=batch_size,
        overwrite=overwrite,
        **reading,
    )


def _task_of_labels(labels: Labels) -> Task:
    names = [name.strip() for name in (labels.split(",") if isinstance(labels, str) else as_list(labels))]
    if len(names) < 2 or not all(names) or len(set(map(label_key, names))) < len(names):
        raise UsageError("--labels takes two or more different names, joined by commas: billing,delivery,login.")
    layout = Layout(format="classification", text_columns=["text"], label_column="label", labels=names)
    return Task(name="labels", format="classification", labels=names, layout=layout)


def _predictor_of_labels(stored: StoredModel, labels: list[str], hardware: Hardware) -> Predictor:
    """Each name is read as a text would be, and a text gets the name that it is most like. No row affects another."""
    max_length = min(stored.config.n_positions, _MOST_TOKENS_WITH_LABELS)
    pieces = prompt_pieces(default_prompt("classification", stored.config, max_length), "classification")
    tokenizer = stored.tokenizer.with_prompt(*pieces)
    layers = with_first_layers(stored.config, useful_layers("classification", stored.config))
    config = stored.config_with(task_format="classification", id2label=dict(enumerate(labels)), **layers)
    model = start_task_model(config, stored.weights(), range(tokenizer.size, tokenizer.size), None, stored.name)
    predictor = Predictor(hardware.place(model), tokenizer, max_length, hardware)

    names = vectors_of(list(map(label_in_words, labels)), predictor).to(hardware.device)
    model.head = lambda vectors, is_present: likeness_to_names(vectors[:, 0], names)  # type: ignore[method-assign]
    return predictor


def _survey(table: Table, layout: Layout) -> tuple[int, list[str]]:
    """Return the number of rows, and the names of the classes, or of the most answers that a row has."""
    total = most = 0
    for _, example in read_examples(table, layout, labelled=False):
        total, most = total + 1, max(most, len(example.choices))
    positions = [str(number + 1) for number in range(most)]
    return total, layout.labels or [spell_answer(number, positions, layout.answer_style) for number in range(most)]


def _cells(layout: Layout, example: Example, answer: Answer, count: int) -> list[object]:
    """Return the first `count` of the prediction, its confidence and the probabilities."""
    is_empty = answer.value == NO_ANSWER and not layout.regression
    prediction = None if is_empty else spell_label(layout, example, answer.value)
    padding = [0.0] * count  # for answers that other rows have, and this one does not
    cells: list[object] = [prediction, answer.confidence, *answer.probabilities, *padding]
    return cells[:count]


@contextmanager
def _output(
    out: str | Path | None, columns: list[str], added: list[str], kept: list[dict[str, object]]
) -> Iterator[Callable[[Row, list[object]], None]]:
    """Yield what writes a row and its added cells to `out`, or without one, appends those cells to `kept`."""
    if out is None:
        yield lambda row, cells: kept.append(dict(zip(added, cells, strict=True)))
        return
    with write_table(Path(out), [*columns, *(_free_name(name, columns) for name in added)]) as write:
        yield lambda row, cells: write([*(row.cells[name] for name in columns), *cells])


def _free_name(name: str, taken: list[str]) -> str:
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name}_{number}"
    if free != name:
        log.info(f'The file has a column "{name}" already, so the new one is "{free}".')
    return free
