"""A cell is one run of a study: a job and its keyword arguments. Its folder is named by a hash of what the run is."""

import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.jobs.finetune import run_finetuning
from gptcli.jobs.pretrain import PretrainPlan, run_pretraining
from gptcli.records import plain_name
from gptcli.results import PretrainResult
from gptcli.runs.folder import RunFolder
from gptcli.runs.legacy import changed_from_version_1
from gptcli.runs.models import StoredModel
from gptcli.runs.record import Identity, RunRecord, read_run
from gptcli.scoring.zero_shot import ZeroShotScorer
from gptcli.settings import Execution, FinetuneSettings, PretrainSettings
from gptcli.studies.recipe import Study, StudyRequest, Variant
from gptcli.system.files import fingerprint, read_json, write_json
from gptcli.system.hardware import Hardware
from gptcli.system.windows import command_line
from gptcli.training.finetune_plan import FinetunePlan

CHECKPOINT = re.compile(r"(?:step|snapshot|checkpoint)[-_]?(\d+)")  # how a model's name gives its training step
_FAILURE_FILE = "failure.json"


@dataclass(frozen=True)
class ZeroShotPlan:
    start: StoredModel
    task: Task
    scored: list[Split]
    train: Split | None  # sets the threshold, if the task's rule has one
    hardware: Hardware

    @property
    def identity(self) -> Identity:
        assert self.task.zero_shot is not None
        fingerprints = {
            "task": fingerprint({"zero_shot": self.task.zero_shot.as_named, "metrics": self.task.metrics}),
            "data": [split and split.fingerprint for split in (*self.scored, self.train)],
            "model": self.start.fingerprint,
        }
        return Identity(command="eval", settings={}, fingerprints=fingerprints)

    def run(self, out: Path, overwrite: bool) -> None:
        folder, model = RunFolder(out, self.identity, overwrite), self.hardware.place(self.start.language_model())
        score = ZeroShotScorer(model, self.start.tokenizer, self.hardware).score(self.task, self.scored[0], self.train)
        folder.start(hardware=self.hardware.describe())
        folder.update(status="finished", result=score.as_json())


@dataclass(eq=False)
class Cell:
    """Each variant has a cell for its model, which is the `base` of the cells that fine-tune or score that model.

    Attributes:
        job: None if there is nothing to run, because the model is given or because the cell is `unavailable`.
        model: The variant's model. If the study pretrains it, this holds only its config.
        plan: What the job makes of the arguments. Planning checks them, and reads the data.
        step: The pretraining step of the snapshot that a zero-shot cell scores.
    """

    request: StudyRequest
    study: Study
    variant: Variant
    model: StoredModel
    job: Literal["pretrain", "finetune", "eval"] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    plan: PretrainPlan | FinetunePlan | ZeroShotPlan | None = None
    base: "Cell | None" = None
    data: TaskData | None = None
    seed: int | None = None
    step: int | None = None
    unavailable: str | None = None  # the reason
    _record: RunRecord | None = None

    def __str__(self) -> str:
        which = f"step {self.step:,}" if self.step is not None else "" if self.seed is None else f"seed {self.seed}"
        what = self.data.task.display_name if self.data else "pretraining"
        return ", ".join(filter(None, [self.variant.display_name, what, which]))

    @property
    def task(self) -> Task:
        assert self.data is not None
        return self.data.task

    @property
    def splits(self) -> list[str]:
        """The names of the splits to report. If test is one of several, it is left out where it has no labels."""
        assert self.data is not None
        asked = self.study.splits or [self.task.report_split]
        return [name for name in asked if name != "test" or len(asked) == 1 or self.data.has_test_labels]

    @property
    def scored(self) -> dict[int, Split]:
        """The examples of each of `splits`, by that split's position among all those that the job scores."""
        if not isinstance(self.plan, FinetunePlan):
            return dict(enumerate(self.plan.scored)) if isinstance(self.plan, ZeroShotPlan) else {}
        names = list(dict.fromkeys(["dev", *self.plan.settings.also_score]))
        return {names.index(name): self.plan.scored[names.index(name)] for name in self.splits}

    @cached_property
    def folder(self) -> Path | None:
        """The run's folder. It is None until the base model exists, because its weights are part of the hash."""
        if self.plan is None:
            return None if self.unavailable else self.model.folder
        if self.base and self.base.job and self.plan.start is self.model:  # it was planned from the config alone
            return None
        identity = dict(self.plan.identity)
        if isinstance(self.plan, ZeroShotPlan):
            return self.request.out / "cells" / f"{plain_name(self.task.name)}zeroshot-{fingerprint(identity)}"
        digest = fingerprint(identity | {"settings": changed_from_version_1(self.plan.settings)})
        if isinstance(self.plan, PretrainPlan):
            return self.request.out / "pretraining" / f"{self.plan.settings.backbone}-{digest}"
        return self.request.out / "cells" / f"{plain_name(self.task.name)}-{digest}"

    @property
    def command(self) -> str:
        """The command that repeats this run on its own."""
        flags = dict(self.arguments)
        if self.job == "eval":
            return format_command(["eval", flags.pop("model"), "--zero-shot"], flags, {})
        flags.pop("save_weights", None)
        known = (PretrainSettings if self.job == "pretrain" else FinetuneSettings).model_fields | Execution.model_fields
        settings = {key: flags.pop(key) for key in list(flags) if key in known}
        out = Path("runs", self.folder.name if self.folder else "")
        return format_command([self.job, *flags.pop("corpus", [])], flags | {"out": out}, settings)

    @property
    def record(self) -> RunRecord | None:
        """The record of the finished run. For a given model, it is that of its pretraining, if gptcli did that."""
        if self.job is None:
            return self.model.run if self.model.run and self.model.run.command == "pretrain" else None
        if self._record is None and self.folder:
            record = read_run(self.folder)
            self._record = record if record and record.result and not self._must_replace(record) else None
        return self._record

    @property
    def pretraining_result(self) -> PretrainResult | None:
        record = (self.base or self).record
        return PretrainResult.model_validate(record.result) if record else None

    @property
    def is_done(self) -> bool:
        return self.record is not None if self.job else not self.unavailable

    @property
    def is_from_other_code(self) -> bool:
        return bool(self.job and self.record and self.record.is_from_other_code)

    def failure(self) -> str | None:
        """Return why the run failed, if it failed during this command. An earlier failure is tried again."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            failure = read_json(self.folder / _FAILURE_FILE) if self.job and self.folder else {}
            return failure["reason"] if failure["time"] >= self.request.began else None
        return None

    def record_failure(self, reason: str) -> None:
        assert self.folder is not None
        write_json(self.folder / _FAILURE_FILE, {"reason": reason, "time": time.time()})

    def run(self) -> None:
        """Start or resume the run. The caller holds the folder's lock."""
        assert self.folder is not None and self.plan is not None
        (self.folder / _FAILURE_FILE).unlink(missing_ok=True)
        earlier = read_run(self.folder)
        overwrite = earlier is not None and self._must_replace(earlier)
        if earlier and overwrite and earlier.status != "finished":  # the job would resume it, even with `overwrite`
            # run.json goes last, so that after a kill the folder is still known as a run's.
            for path in sorted(self.folder.glob("[!.]*"), key=lambda path: path.name == "run.json"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if isinstance(self.plan, PretrainPlan):
            run_pretraining(self.plan, self.folder, overwrite)
        elif isinstance(self.plan, FinetunePlan):
            run_finetuning(self.plan, self.folder, overwrite)
        else:
            self.plan.run(self.folder, overwrite)

    def _must_replace(self, record: RunRecord) -> bool:
        lacks_weights = record.status == "finished" and not record.execution.save_weights
        wants_weights = self.job == "finetune" and self.arguments["save_weights"]
        return (wants_weights and lacks_weights) or (self.request.rerun and record.is_from_other_code)


def format_command(words: Sequence[object], flags: dict[str, Any], settings: dict[str, Any]) -> str:
    """Write keyword arguments as a command line. A list repeats its flag, and True gives the flag alone."""
    words = ["gptcli", *words]
    for key, value in flags.items():
        flag = "--" + key.replace("columns", "column").replace("_", "-")
        for one in value if isinstance(value, list) else [] if value is None else [value]:
            words += [flag] if one is True else [flag, one]
    for key, value in settings.items():
        text = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
        words += ["--set", f"{key}={','.join(value) if isinstance(value, list) else text}"]
    return command_line(words)
