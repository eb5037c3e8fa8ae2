"""Compare two fine-tuned runs on the same rows: the paired difference of their scores, with its interval."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptcli.data.tasks.duplicates import row_hash, unscorable_rows
from gptcli.data.tasks.examples import Example, FileFlags
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.merge import renumber
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.data.user.task import read_labelled
from gptcli.errors import UsageError
from gptcli.records import validate_keywords
from gptcli.results import CompareResult
from gptcli.runs.examples import find_data, seen_rows
from gptcli.runs.models import find_model
from gptcli.runs.record import read_run
from gptcli.scoring.intervals import Jackknife, difference_interval, jackknife
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows
from gptcli.training.finetune_plan import stored_predictions


class _Side:
    """One run: the rows that it has seen, and the predictions that it stored for the rows that it scored."""

    def __init__(self, folder: Path, uses_own_rows: bool, data: str | Path | None) -> None:
        run = read_run(folder)
        if run is None or run.task is None:
            raise UsageError(f"{folder} is not the folder of a fine-tuned run.")
        self.folder, self.task = folder, run.task
        seen = seen_rows(folder, run.task.name if uses_own_rows else "")
        self.is_checked = seen is not None
        self._seen = unscorable_rows(seen or {}, run.task) if uses_own_rows else set().union(*(seen or {}).values())
        self._stored: dict[object, Any] = {}
        if uses_own_rows:
            self.data = find_data(folder, run, None, data)
            self.dev, answers = stored_predictions(folder, run, self.data, self._seen)
            self._stored = {_key(example): one.value for example, one in zip(self.dev.examples, answers, strict=False)}

    def has_seen(self, example: Example) -> bool:
        """An out-of-fold prediction comes from a model that has not seen its row."""
        return _key(example) not in self._stored and row_hash(example, self.task.format) in self._seen

    def score(self, task: Task, examples: list[Example], hardware: Hardware) -> Jackknife:
        """Score examples whose labels are numbered as in `task`."""
        values = dict(self._stored)
        if missing := [example for example in examples if _key(example) not in values]:
            predicted = find_model(self.folder).predictor(hardware)(missing, f"Scoring {self.folder}").values
            values |= dict(zip(map(_key, missing), predicted, strict=True))
        return jackknife(task, examples, [renumber(values[_key(e)], self.task.labels, task.labels) for e in examples])

    def renumbered(self, split: Split, task: Task) -> Split:
        examples = [replace(e, label=renumber(e.label, self.task.labels, task.labels)) for e in split.examples]
        return Split(split.name, examples, split.total)


def _key(example: Example) -> object:
    return example.texts, tuple(example.choices)


def _can_stand_for(task: Task, other: Task) -> bool:
    """Tell whether `task` asks what `other` does, perhaps with more classes. F1 is that of the second of two."""
    names, others = (list(map(label_key, one.labels)) for one in (task, other))
    has_classes = names == others if task.metrics[0] == "f1" else set(others) <= set(names)
    return task.metrics[0] == other.metrics[0] and bool(names) == bool(others) and has_classes


def compare(
    run_a: str | Path,
    run_b: str | Path,
    *,
    split: str | None = None,
    file: Rows | None = None,
    data: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    **how_to_read: Any,
) -> CompareResult:
    """Compare on the rows that the runs were scored on, or on a whole `split` or a labelled `file`.

    Rows that either model was trained on are left out. One run may have classes that the other lacks.
    """
    if split and file is not None:
        raise UsageError("Give --split or --file, not both.")
    flags, hardware = validate_keywords(FileFlags, how_to_read, compare), Hardware(device, precision)
    a, b = (_Side(Path(run), file is None, data) for run in (run_a, run_b))
    wider, other = (b, a) if _can_stand_for(b.task, a.task) else (a, b)
    task = wider.task
    if not _can_stand_for(task, other.task):
        raise UsageError(f"{run_a} and {run_b} have different labels or metrics, so their scores cannot be compared.")

    if file is not None:
        name, examples = read_labelled(task, file, flags)
        rows = Split(name, examples, len(examples))
    else:
        rows, theirs = (side.renumbered(side.data.split(split) if split else side.dev, task) for side in (wider, other))
        if task.sources and set(rows.examples) != set(theirs.examples):
            hint = "a labelled --file" if split else "a whole split with --split dev, or on a labelled --file"
            raise UsageError(f"{run_a} and {run_b} were scored on different examples. Compare them on {hint}.")
    if not rows.is_labelled:
        raise UsageError(f"The {rows.name} split has no labels. {task.how_to_get_test_labels}")
    if split != "train":
        rows = rows.without(lambda example: a.has_seen(example) or b.has_seen(example))
    if not rows.examples:
        raise UsageError(
            f"One of the models was trained on each of the {rows.overlap:,} rows of {rows.name}. "
            "Compare them on a labelled --file that neither was trained on."
        )

    first, second = a.score(task, rows.examples, hardware), b.score(task, rows.examples, hardware)
    difference = second.value - first.value
    if not math.isfinite(difference):
        raise UsageError(f"One run predicts the same for every example, so its {task.metrics[0]} is undefined.")
    _, gain = difference_interval([[(second, first)]])
    low, high = sorted(first.metric.sign * end for end in gain) if gain else (None, None)
    scores = {"metric": task.metrics[0], "a": first.value, "b": second.value, "difference": difference}
    counts = {"examples": len(rows.examples), "overlap": rows.overlap if a.is_checked and b.is_checked else None}
    return CompareResult.model_validate(scores | counts | {"low": low, "high": high, "split": rows.name})
