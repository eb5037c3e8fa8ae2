"""run.json: what a run is, how it was carried out, and its result."""

from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import TaskData
from gptcli.errors import UsageError
from gptcli.records import Record, validate
from gptcli.results import FinetuneResult, PretrainResult, Result, Score
from gptcli.runs.legacy import stored_settings
from gptcli.settings import Execution, FinetuneSettings, PretrainSettings, Settings
from gptcli.system.files import fingerprint, read_versioned, write_json

RUN_FORMAT_VERSION = 1
_KINDS: dict[str, tuple[type[Record], type[Result]]] = {
    "pretrain": (PretrainSettings, PretrainResult),
    "finetune": (FinetuneSettings, FinetuneResult),
    "eval": (Record, Score),
}
_DECIDING_SOURCE = ["model/**/*.py", "training/*.py", "data/**/*.py", "scoring/*.py", "metrics.py"]
_DECIDING_SOURCE += ["jobs/pretrain.py", "jobs/finetune.py", "classifier/*.py"]
_HINT = "Restore it, or remove its folder to start anew. Without it, the other files still serve as --model."


class Identity(Record):
    """What a run is. It decides whether a folder is resumed or refused, and names the cells of a study."""

    command: Literal["pretrain", "finetune", "eval"]
    settings: dict[str, Any]
    fingerprints: dict[str, Any]  # of the content of its data and starting weights


class RunInputs(Record):
    """Where the inputs were found, in the terms of the flags that would find them again."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    model_step: int | None = None  # if that model was still in training
    model_commit: str | None = None  # if that model is on the Hub
    corpus: list[str] = []
    corpus_reader: int = 1  # the version of the code that read the corpus
    data: str | None = None
    train: str | list[str] | None = None
    dev: str | None = None
    unlabelled: int = 0  # rows of the training files


class RunRecord(Identity):
    model_config = ConfigDict(extra="allow")  # a later version may add to it

    format_version: int = Field(le=RUN_FORMAT_VERSION)
    status: Literal["running", "finished"]
    inputs: RunInputs = RunInputs()
    tokenizer_fingerprint: str | None = None
    task: Task | None = None
    steps: int | None = None
    execution: Execution = Execution()
    hardware: dict[str, Any] = {}
    versions: dict[str, str] = {}
    code: str | None = None  # the digest of the source that made it
    started_in: str | None = None  # the folder that its command was given in
    training_seconds: float | None = None
    peak_gpu_bytes: int | None = None
    result: dict[str, Any] | None = None  # as --json prints it

    @model_validator(mode="after")
    def _check(self) -> Self:
        """What is stored as a plain mapping must still be what its command wrote."""
        settings, result = _KINDS[self.command]
        known = {key: value for key, value in self.settings.items() if key in settings.model_fields}
        try:
            settings.model_validate(known)
            if self.status == "finished":
                result.model_validate(self.result)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, fault['loc'])) or 'result'}: {fault['msg']}") from None
        return self

    @property
    def is_from_other_code(self) -> bool:
        return self.code != code_digest()

    def settings_as(self, kind: type[Settings]) -> Settings:
        if later := [key for key in self.settings if key not in kind.model_fields]:
            raise UsageError(f'This run has the setting "{later[0]}", which needs a newer gptcli.')
        return kind(**stored_settings(kind, self.settings))

    def finetune_settings(self) -> FinetuneSettings:
        return self.settings_as(FinetuneSettings)

    def was_trained_on(self, data: TaskData) -> bool:
        return data.split("train", self.finetune_settings().train_cap).fingerprint == self.fingerprints["training data"]

    def write(self, folder: Path) -> None:
        values = self.model_dump(mode="json", exclude_unset=True)
        if self.task:
            values["task"] = self.task.model_dump(mode="json", exclude_none=True)
        write_json(folder / "run.json", values)


@cache
def code_digest() -> str:
    """Return a hash of the source that decides a run's numbers."""
    package = Path(__file__).parents[1]
    files = sorted(path.as_posix() for pattern in _DECIDING_SOURCE for path in package.glob(pattern))
    return fingerprint([Path(file).read_text(encoding="utf-8") for file in files])


def read_run(folder: Path) -> RunRecord | None:
    """Return the record of a folder, or None if it is not a run's."""
    path = folder / "run.json"
    try:
        values = read_versioned(path, RUN_FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise UsageError(f"{path} is damaged, or was not written by gptcli. {_HINT}") from error
    try:
        return validate(RunRecord, values, f"{path} is damaged:")
    except UsageError as error:
        raise UsageError(f"{error} {_HINT}") from None
