"""The paired difference of two fine-tuned runs, judged as a study's claims are."""

import math
from pathlib import Path
from typing import Any

from gptcli.data.own.task import read_labelled
from gptcli.data.tasks.examples import FileFlags, Label
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.errors import UsageError
from gptcli.jobs.evaluate import find_data
from gptcli.jobs.finetune import splits_for
from gptcli.records import plain_name, validate
from gptcli.results import CompareResult
from gptcli.runs.models import find_model
from gptcli.runs.record import read_run
from gptcli.scoring.intervals import difference_margin, jackknife
from gptcli.scoring.predictions import read_predictions
from gptcli.settings import FinetuneSettings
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
        self.whole_dev: str | None = None  # its fingerprint
        if file is not None:
            name, examples = read_labelled(run.task, file, flags)
            self.split = Split(name, examples, len(examples))
            return
        found = find_data(run, str(folder), run.task, data)
        _, *scored = splits_for(found, FinetuneSettings(**run.settings))
        self.whole_dev = found.split(scored[0].name).fingerprint
        self.split = found.split(split) if split else scored[0]
        is_unchanged = fingerprint([one.fingerprint for one in scored]) == run.fingerprints["data to score"]
        self.is_stored = bool(run.result) and is_unchanged and self.split in scored

    def predictions(self, hardware: Hardware) -> list[Label]:
        if self.is_stored:
            return read_predictions(self.folder / f"scores-{self.split.name}.jsonl", self.split)
        return find_model(self.folder).predictor(hardware)(self.split.examples, f"Scoring {self.folder}").values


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
    flags, hardware = validate(FileFlags, how_to_read, "Option"), Hardware(device, precision)
    a = _Side(Path(run_a), split, file, data, flags)
    with progress.quietly():
        b = _Side(Path(run_b), split, file, data, flags)
    if len({(t.metrics[0], *map(plain_name, t.labels)) for t in (a.task, b.task)}) > 1:
        raise UsageError(f"{run_a} and {run_b} have different labels or metrics, so their scores cannot be compared.")
    if a.split.fingerprint != b.split.fingerprint:
        way_out = "a labelled --file that neither was trained on."
        if not split and a.whole_dev and a.whole_dev == b.whole_dev:
            way_out = f"a whole split with --split dev, or on {way_out}"
        else:
            way_out += " --split does not help here."
        raise UsageError(f"{run_a} and {run_b} were scored on different examples. Compare them on {way_out}")
    if not a.split.is_labelled:
        raise UsageError(f"The {a.split.name} split has no labels. {a.task.how_to_get_test_labels}")

    first, second = (jackknife(a.task, a.split.examples, side.predictions(hardware)) for side in (a, b))
    difference, margin = second.value - first.value, difference_margin([[(second, first)]])
    if not math.isfinite(difference):
        raise UsageError(f"One run gives the same answer to every example, so its {a.task.metrics[0]} is undefined.")
    low, high = (difference - margin, difference + margin) if math.isfinite(margin) else (None, None)
    scores = {"metric": a.task.metrics[0], "a": first.value, "b": second.value, "difference": difference}
    return CompareResult.model_validate(
        scores | {"low": low, "high": high, "split": a.split.name, "examples": len(a.split.examples)}
    )
