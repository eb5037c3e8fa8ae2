"""The paired difference of two fine-tuned runs, judged as a study's claims are."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from gptcli.data.own.task import read_labelled
from gptcli.data.tasks.examples import Example, FileFlags
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.errors import UsageError
from gptcli.jobs.arguments import validate_keywords
from gptcli.jobs.evaluate import find_data
from gptcli.jobs.finetune_plan import splits_for
from gptcli.records import plain_name
from gptcli.results import CompareResult
from gptcli.runs.models import find_model
from gptcli.runs.record import read_run
from gptcli.scoring.intervals import Jackknife, difference_interval, jackknife
from gptcli.scoring.predictions import read_predictions
from gptcli.system import progress
from gptcli.system.files import fingerprint
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows


class _Side:
    """One run, with the examples that it is compared on."""

    def __init__(
        self, folder: Path, split: str | None, file: Rows | None, data: str | Path | None, flags: FileFlags
    ) -> None:
        run = read_run(folder)
        if run is None or run.task is None:
            raise UsageError(f"{folder} is not the folder of a fine-tuned run.")
        self.folder, self.is_stored = folder, False
        self.task: Task = run.task
        self.whole_dev: list[Example] = []
        settings = run.finetune_settings()
        if file is not None:
            name, examples = read_labelled(run.task, file, flags)
            self.split = Split(name, examples, len(examples))
            return
        found = find_data(run, str(folder), run.task, data)
        _, *scored = splits_for(found, settings)
        self.whole_dev = found.split(scored[0].name).examples
        self.split = found.split(split) if split else scored[0]
        is_unchanged = fingerprint([one.fingerprint for one in scored]) == run.fingerprints["data to score"]
        self.is_stored = bool(run.result) and is_unchanged and self.split in scored

    def relabelled(self, examples: list[Example], task: Task) -> list[Example]:
        """Return the examples with their labels numbered as in `task`."""
        return [replace(example, label=self._renumbered(example.label, task)) for example in examples]

    def score(self, task: Task, hardware: Hardware) -> Jackknife:
        if self.is_stored:
            answers = read_predictions(self.folder / f"scores-{self.split.name}.jsonl", self.split)
        else:
            answers = find_model(self.folder).predictor(hardware)(self.split.examples, f"Scoring {self.folder}").values
        examples = self.relabelled(self.split.examples, task)
        return jackknife(task, examples, [self._renumbered(answer, task) for answer in answers])

    def _renumbered(self, label: Any, task: Task) -> Any:
        own, theirs = _label_names(self.task), _label_names(task)
        if own == theirs or label is None:
            return label
        return tuple(label[own.index(name)] for name in theirs) if task.is_multi_label else theirs.index(own[label])


def _label_names(task: Task) -> list[str]:
    return [plain_name(label) for label in task.labels]


def _question(task: Task) -> tuple[str, list[str]]:
    """The order of the labels plays no part, except in F1, which is that of the second."""
    metric, names = task.metrics[0], _label_names(task)
    is_ordered = metric == "f1" or len(set(names)) < len(names)
    return metric, names if is_ordered else sorted(names)


def _content(examples: list[Example]) -> Counter[object]:
    return Counter((example.texts, example.choices, example.label) for example in examples)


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
    """Compare on the dev examples that both were scored on, or else on a whole `split` or a labelled `file`."""
    if split and file is not None:
        raise UsageError("Give --split or --file, not both.")
    flags, hardware = validate_keywords(FileFlags, how_to_read, compare), Hardware(device, precision)
    a = _Side(Path(run_a), split, file, data, flags)
    with progress.quietly():
        b = _Side(Path(run_b), split, file, data, flags)
    if _question(a.task) != _question(b.task):
        raise UsageError(f"{run_a} and {run_b} have different labels or metrics, so their scores cannot be compared.")
    if _content(a.split.examples) != _content(b.relabelled(b.split.examples, a.task)):
        way_out = "a labelled --file that neither was trained on."
        if not split and a.whole_dev and _content(a.whole_dev) == _content(b.relabelled(b.whole_dev, a.task)):
            way_out = f"a whole split with --split dev, or on {way_out}"
        else:
            way_out += " --split does not help here."
        raise UsageError(f"{run_a} and {run_b} were scored on different examples. Compare them on {way_out}")
    if not a.split.is_labelled:
        raise UsageError(f"The {a.split.name} split has no labels. {a.task.how_to_get_test_labels}")

    first, second = a.score(a.task, hardware), b.score(a.task, hardware)
    difference = second.value - first.value
    if not math.isfinite(difference):
        raise UsageError(f"One run gives the same answer to every example, so its {a.task.metrics[0]} is undefined.")
    _, gain = difference_interval([[(second, first)]])
    low, high = sorted(first.metric.sign * end for end in gain) if gain else (None, None)
    scores = {"metric": a.task.metrics[0], "a": first.value, "b": second.value, "difference": difference}
    return CompareResult.model_validate(
        scores | {"low": low, "high": high, "split": a.split.name, "examples": len(a.split.examples)}
    )
