"""The runs of a study. Each is an ordinary run folder, named by a hash of what the run is."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptcli.data.corpus.token_cache import learn_tokenizer, tokenise
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.data.tokenizer import Tokenizer
from gptcli.jobs.finetune import FinetunePlan, run_finetuning
from gptcli.jobs.pretrain import PretrainPlan, run_pretraining
from gptcli.records import Record, plain_name
from gptcli.runs.folder import RunFolder
from gptcli.runs.models import StoredModel
from gptcli.runs.record import Identity, RunRecord, read_run
from gptcli.scoring.zero_shot import ZeroShotScorer
from gptcli.system.files import fingerprint, read_json, write_json
from gptcli.system.hardware import Hardware

_FAILURE = "failure.json"


class Work:
    def __init__(
        self, parent: Path, name: str, identity: Identity, command: Sequence[object], settings: Record | None = None
    ) -> None:
        self.identity = identity
        # Defaults are left out, so that a setting added by a later version renames no run.
        changed = {"settings": settings.model_dump(exclude_defaults=True)} if settings else {}
        self.folder = parent / f"{plain_name(name)}-{fingerprint(dict(identity) | changed)}"
        out = ["--out", Path("runs", self.folder.name)] if settings else []
        self.command = shlex.join(map(str, [*command, *out]))
        self._result: dict[str, Any] | None = None

    def run(self) -> None:
        """Run, resume or pass over the work. The caller holds the folder."""
        raise NotImplementedError

    def result(self) -> dict[str, Any] | None:
        if self._result is None and (record := read_run(self.folder)) and self._is_enough(record):
            self._result = record.result
        return self._result

    def failure(self, since: float) -> str | None:
        """Return why the work failed. A failure from before this command began is tried again."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            failure = read_json(self.folder / _FAILURE)
            return failure["reason"] if failure["time"] >= since else None
        return None

    def set_failure(self, reason: str | None) -> None:
        if reason is None:
            (self.folder / _FAILURE).unlink(missing_ok=True)
        else:
            write_json(self.folder / _FAILURE, {"reason": reason, "time": time.time()})

    def _is_enough(self, record: RunRecord) -> bool:
        return True


class Pretraining(Work):
    def __init__(self, out: Path, plan: PretrainPlan, command: Sequence[object]) -> None:
        super().__init__(out / "pretraining", plan.settings.backbone, plan.identity, command, plan.settings)
        self.plan = plan

    def run(self) -> None:
        run_pretraining(self.plan, self.folder)

    def tokenizer(self) -> Tokenizer:
        return self.plan.tokenizer or learn_tokenizer(self.plan.corpus, self.plan.settings.vocab_size)

    def fill_token_cache(self) -> None:
        if self.result() is None:
            tokenise(self.plan.corpus, self.tokenizer())


class Finetuning(Work):
    def __init__(self, out: Path, plan: FinetunePlan, command: Sequence[object]) -> None:
        super().__init__(out / "cells", plan.task.name, plan.identity, command, plan.settings)
        self.plan = plan

    def run(self) -> None:
        record = read_run(self.folder)
        run_finetuning(self.plan, self.folder, overwrite=bool(record and not self._is_enough(record)))

    def _is_enough(self, record: RunRecord) -> bool:
        lacks_weights = record.status == "finished" and not record.execution.save_weights
        return not (self.plan.execution.save_weights and lacks_weights)


@dataclass(frozen=True)
class ZeroShotPlan:
    model: StoredModel
    task: Task
    split: Split
    train: Split | None
    hardware: Hardware


class ZeroShotScoring(Work):
    def __init__(self, out: Path, plan: ZeroShotPlan, command: Sequence[object]) -> None:
        assert plan.task.zero_shot is not None
        fingerprints = {
            "task": fingerprint({"zero_shot": plan.task.zero_shot.as_named, "metrics": plan.task.metrics}),
            "data": [plan.split.fingerprint, plan.train and plan.train.fingerprint],
            "model": plan.model.fingerprint,
        }
        identity = Identity(command="eval", settings={}, fingerprints=fingerprints)
        super().__init__(out / "cells", f"{plan.task.name}zeroshot", identity, command)
        self.plan = plan

    def run(self) -> None:
        plan, folder = self.plan, RunFolder(self.folder, self.identity, overwrite=False)
        scorer = ZeroShotScorer(plan.hardware.place(plan.model.language_model()), plan.model.tokenizer, plan.hardware)
        score = scorer.score(plan.task, plan.split, plan.train)
        folder.start(hardware=plan.hardware.describe())
        folder.update(status="finished", result=score.as_json())


def as_assignments(settings: dict[str, Any]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={spell(value)}")]


def spell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
