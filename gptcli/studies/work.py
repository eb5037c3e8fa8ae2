"""The runs of a study. Each is an ordinary run folder, named by a hash of what the run is."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptcli.data.corpus.token_cache import learn_tokenizer
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.data.tokenizer import Tokenizer
from gptcli.jobs.finetune import run_finetuning
from gptcli.jobs.finetune_plan import FinetunePlan
from gptcli.jobs.pretrain import PretrainPlan, run_pretraining
from gptcli.records import Record, plain_name
from gptcli.runs.folder import RunFolder
from gptcli.runs.models import StoredModel
from gptcli.runs.record import Identity, RunRecord, read_run
from gptcli.scoring.zero_shot import ZeroShotScorer
from gptcli.system.files import fingerprint, read_json, write_json
from gptcli.system.hardware import Hardware
from gptcli.system.windows import command_line

Words = Sequence[object]  # of a command line
_FAILURE = "failure.json"


@dataclass(frozen=True)
class Workplace:
    """The study's folder and the machine, as one command sees it."""

    out: Path
    hardware: Hardware
    began: float  # a failure from before this time is tried again
    rerun: bool  # what other code has left counts as not done


class Work:
    subfolder = "cells"

    def __init__(
        self, place: Workplace, name: str, identity: Identity, command: Words, settings: Record | None = None
    ) -> None:
        self.identity, self._place = identity, place
        # Defaults are left out, so that a setting added by a later version renames no run.
        changed = {"settings": settings.model_dump(exclude_defaults=True)} if settings else {}
        self.folder = place.out / self.subfolder / f"{plain_name(name)}-{fingerprint(dict(identity) | changed)}"
        out = ["--out", Path("runs", self.folder.name)] if settings else []
        self.command = command_line([*command, *out])
        self._finished: RunRecord | None = None

    def run(self) -> None:
        """Run or resume the work. The caller holds the folder."""
        earlier = read_run(self.folder)
        is_replaced = earlier is not None and not self._is_enough(earlier)
        if earlier and is_replaced and earlier.status != "finished":  # which even --overwrite would resume
            self._empty_folder()
        self._run(overwrite=is_replaced)

    def _run(self, overwrite: bool) -> None:
        raise NotImplementedError

    def finished_run(self) -> RunRecord | None:
        if self._finished is None and (record := read_run(self.folder)) and record.result and self._is_enough(record):
            self._finished = record
        return self._finished

    def result(self) -> dict[str, Any] | None:
        run = self.finished_run()
        return run.result if run else None

    def is_from_other_code(self) -> bool:
        run = self.finished_run()
        return run is not None and run.is_from_other_code

    def has_ended(self) -> bool:
        return bool(self.result() or self.failure())

    def failure(self) -> str | None:
        """Return why the work failed, if it did so during this command."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            failure = read_json(self.folder / _FAILURE)
            return failure["reason"] if failure["time"] >= self._place.began else None
        return None

    def set_failure(self, reason: str | None) -> None:
        if reason is None:
            (self.folder / _FAILURE).unlink(missing_ok=True)
        else:
            write_json(self.folder / _FAILURE, {"reason": reason, "time": time.time()})

    def _is_enough(self, record: RunRecord) -> bool:
        return not (self._place.rerun and record.is_from_other_code)

    def _empty_folder(self) -> None:
        """run.json goes last, so that after a kill the folder is still known as a run's."""
        for path in sorted(self.folder.iterdir(), key=lambda path: path.name == "run.json"):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != ".lock":
                path.unlink()


class Pretraining(Work):
    subfolder = "pretraining"

    def __init__(self, place: Workplace, plan: PretrainPlan, command: Words) -> None:
        super().__init__(place, plan.settings.backbone, plan.identity, command, plan.settings)
        self.plan = plan

    def _run(self, overwrite: bool) -> None:
        run_pretraining(self.plan, self.folder, overwrite)

    def tokenizer(self) -> Tokenizer:
        return self.plan.tokenizer or learn_tokenizer(self.plan.corpus, self.plan.settings.vocab_size)


class Finetuning(Work):
    def __init__(self, place: Workplace, plan: FinetunePlan, command: Words) -> None:
        super().__init__(place, plan.task.name, plan.identity, command, plan.settings)
        self.plan = plan

    def _run(self, overwrite: bool) -> None:
        run_finetuning(self.plan, self.folder, overwrite)

    def _is_enough(self, record: RunRecord) -> bool:
        lacks_weights = record.status == "finished" and not record.execution.save_weights
        return super()._is_enough(record) and not (self.plan.execution.save_weights and lacks_weights)


class ZeroShotScoring(Work):
    """`splits` are those of `zero_shot_splits`: the one to score, and the training split if the rule needs it."""

    def __init__(
        self, place: Workplace, model: StoredModel, task: Task, splits: tuple[Split, Split | None], command: Words
    ) -> None:
        assert task.zero_shot is not None
        fingerprints = {
            "task": fingerprint({"zero_shot": task.zero_shot.as_named, "metrics": task.metrics}),
            "data": [split and split.fingerprint for split in splits],
            "model": model.fingerprint,
        }
        identity = Identity(command="eval", settings={}, fingerprints=fingerprints)
        super().__init__(place, f"{task.name}zeroshot", identity, command)
        self._model, self._task, self._splits = model, task, splits

    def _run(self, overwrite: bool) -> None:
        hardware, folder = self._place.hardware, RunFolder(self.folder, self.identity, overwrite)
        scorer = ZeroShotScorer(hardware.place(self._model.language_model()), self._model.tokenizer, hardware)
        score = scorer.score(self._task, *self._splits)
        folder.start(hardware=hardware.describe())
        folder.update(status="finished", result=score.as_json())


def as_flags(options: dict[str, Any]) -> list[str]:
    """A list repeats its flag, and True is the flag alone."""
    words = []
    for key, value in options.items():
        flag = "--" + key.replace("columns", "column").replace("_", "-")
        for one in value if isinstance(value, list) else [value]:
            words += [flag] if one is True else [flag, _spell(one)]
    return words


def as_assignments(settings: dict[str, Any], left_out: Sequence[str] = ()) -> list[str]:
    shown = {key: value for key, value in settings.items() if key not in left_out}
    return [word for key, value in shown.items() for word in ("--set", f"{key}={_spell(value)}")]


def _spell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
