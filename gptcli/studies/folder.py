"""study.json: the mark of a study's folder, and the plans that `--minutes` has made in it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gptcli.errors import UsageError
from gptcli.system.files import read_json, write_json

STUDY_FORMAT_VERSION = 1


class Fit(BaseModel):
    """What was chosen for a study to end in its time."""

    tasks: list[str]
    max_train_examples: int | None
    seeds: int
    pretraining_steps: int | None = None
    seconds: float
    unanswered: list[str] = []

    @property
    def settings(self) -> dict[str, int]:
        chosen = {"max_train_examples": self.max_train_examples, "pretraining.steps": self.pretraining_steps}
        return {key: value for key, value in chosen.items() if value}


class StudyRecord(BaseModel):
    format_version: int = STUDY_FORMAT_VERSION
    fits: dict[str, Fit] = {}  # by a fingerprint of the command

    def write(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / "study.json", self.model_dump())


def read_study(out: Path, figures: list[str]) -> StudyRecord:
    """Refuse a folder in which a report would replace something else."""
    path = out / "study.json"
    if not path.exists():
        files = [*out.glob("report.*"), *(out / name for name in ("run.json", *figures))]
        if out.is_file() or any(file.exists() for file in files):
            raise UsageError(f"{out} holds something other than a study. Use another --out.")
        return StudyRecord()
    try:
        values: Any = read_json(path)
        if values["format_version"] > STUDY_FORMAT_VERSION:
            raise UsageError(f"The study in {out} needs a newer gptcli.")
        return StudyRecord.model_validate(values)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f'{path} is damaged. Restore it, or write {{"format_version": 1}} in it.') from error
