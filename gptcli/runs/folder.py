"""A run folder: who may write to it, which run it holds, and whether that run is finished."""

import logging
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gptcli import __version__
from gptcli.errors import DifferentRun, UsageError
from gptcli.runs.legacy import stored_settings
from gptcli.runs.record import RUN_FORMAT_VERSION, Identity, RunRecord, code_digest, read_run
from gptcli.settings import FinetuneSettings, PretrainSettings
from gptcli.system.files import naming_failed_writes, scratch_folder, seal_files
from gptcli.system.windows import command_line, is_windows, rename

log = logging.getLogger(__name__)
_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "numpy")
# Everything that a run writes, and so everything that --overwrite may remove. Without run.json it is not a run.
_OWN_FILES = (
    "model.safetensors",
    "adapter.safetensors",
    "checkpoints/start",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "examples.jsonl",
    "seen.npz",
    "ngrams.npz",
    "centroids.npy",
    "metrics.jsonl",
    "loss.png",
    "precision-recall.png",
    "README.md",
    "scores-*.jsonl",
    "checkpoints/step-[0-9]*",
    "checkpoints/snapshot-[0-9]*",
    "checkpoints/partial",
    "checkpoints/features",
    "trackers",
    "folds/[0-9]*",
    "submission/*.tsv",
)


class FolderInUse(UsageError):
    """Another command holds the folder."""


def library_versions() -> dict[str, str]:
    own = {"gptcli": __version__, "python": platform.python_version(), "system": platform.platform()}
    return own | {library: version(library) for library in _LIBRARIES}


def snapshots_in(folder: Path) -> dict[int, Path]:
    return {int(path.name.partition("-")[2]): path for path in sorted(folder.glob("checkpoints/snapshot-[0-9]*"))}


def resume_command(folder: Path) -> str:
    """A fold, or a run of a study, goes on with the whole that it is a part of."""
    whole = folder.parent.parent
    is_part = folder.parent.name in ("folds", "cells", "pretraining")
    if is_part and ((whole / "run.json").exists() or (whole / "study.json").exists()):
        folder = whole
    return command_line(["gptcli", "resume", folder])


class RunFolder:
    """Held by the main process. Nothing is written or removed until `start`, so a bad command costs nothing."""

    def __init__(self, path: Path, identity: Identity, overwrite: bool) -> None:
        self.path, self.identity = path, identity
        earlier = read_run(path)
        if earlier is None and (foreign := self.own_files()):
            raise UsageError(
                f"{path} is not a run folder, and a run would replace its {foreign[0].name}. Use another --out."
            )
        changes = differences(earlier, identity) if earlier else []
        if changes and not overwrite:
            hint = "Use another --out, or replace it with --overwrite."
            if earlier and earlier.versions.get("gptcli") != __version__:
                hint = f"Defaults have changed since it was made, so open it with `{resume_command(path)}`. {hint}"
            elif earlier and earlier.status == "running":
                hint = f"To continue that run, give `{resume_command(path)}`. {hint}"
            raise DifferentRun(f"{path} holds a different run: {'; '.join(changes)}.", hint)
        # The same command must resume a stopped run even if it has --overwrite, as a requeued job's does.
        self._starts_anew = bool(earlier is None or changes or (overwrite and earlier.status == "finished"))
        fresh = RunRecord(format_version=RUN_FORMAT_VERSION, status="running", **dict(identity))
        self.record = fresh if earlier is None or self._starts_anew else earlier

    def start(self, **facts: Any) -> None:
        if self._starts_anew:
            if earlier := read_run(self.path):  # a kill while its files go must not leave it looking finished
                earlier.model_copy(update={"status": "running", "result": None}).write(self.path)
            for path in [*self.own_files(), *self.path.glob(".*.partial.*")]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        code = code_digest()
        if not self._starts_anew and self.record.is_from_other_code:
            log.warning(
                f"The run in {self.path} was begun by other code: an edit, or another version. It goes on with this "
                "code. To run it all with one, remove its folder or use another --out."
            )
            code = "mixed"
        self.update(**facts, versions=library_versions(), code=code, started_in=str(Path.cwd()))

    def update(self, **facts: Any) -> None:
        self.record = self.record.model_copy(update=facts)
        self.record.write(self.path)

    def add_files(self, write: Callable[[Path], object], subfolder: str | None = None) -> None:
        """Let `write` fill a scratch folder, then move each whole file into place, or the folder as `subfolder`."""
        hint = "and the same command resumes the run"
        with naming_failed_writes(self.path, hint), scratch_folder(self.path / ".staging") as staging:
            write(staging)
            seal_files(staging)
            if subfolder is None:
                for file in sorted(staging.iterdir()):
                    rename(file, self.path / file.name)
            elif not (self.path / subfolder).exists():
                (self.path / subfolder).parent.mkdir(exist_ok=True)
                rename(staging, self.path / subfolder)

    def own_files(self) -> list[Path]:
        return [path for pattern in _OWN_FILES for path in self.path.glob(pattern)]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a folder, or raise FolderInUse. The system frees the lock when its process dies, however it dies."""
    is_new = not path.exists()
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / ".lock", blocking=False, is_singleton=True))
        except Timeout as error:
            raise FolderInUse(f"{path} is in use by another command. Wait for it, or use another --out.") from error
        except OSError as error:
            raise UsageError(f"Cannot use {path} as a folder: {error.strerror}. Use another --out.") from error
        try:
            yield
        finally:
            if is_new and not is_windows() and [entry.name for entry in path.iterdir()] == [".lock"]:
                shutil.rmtree(path, ignore_errors=True)


def differences(earlier: Identity, now: Identity) -> list[str]:
    if earlier.command != now.command:
        return [f"it was made by {earlier.command}"]
    kind = PretrainSettings if now.command == "pretrain" else FinetuneSettings
    before = stored_settings(kind, earlier.settings)
    changes = [
        f"{key} was {before[key]} and is now {value}" for key, value in now.settings.items() if before[key] != value
    ]
    prints = now.fingerprints
    return changes + [f"the {key} has changed" for key in prints if earlier.fingerprints.get(key) != prints[key]]
