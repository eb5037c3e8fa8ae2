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
from safetensors import SafetensorError

from gptcli import __version__
from gptcli.errors import RunError, UsageError
from gptcli.files import flush_to_disk, read_json, write_json

log = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "numpy")
_STAGING = ".staging"
# Everything that a run writes, and so everything that --overwrite may remove. Without run.json it is not a run.
_OWN_FILES = (
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "metrics.jsonl",
    "loss.png",
    "README.md",
    "scores-*.jsonl",
    "checkpoints/step-[0-9]*",
    "checkpoints/snapshot-[0-9]*",
    "checkpoints/partial",
    "trackers",
    "submission/*.tsv",
)


class FolderInUse(UsageError):
    """Another command holds the folder."""


def read_run(folder: Path) -> dict[str, Any] | None:
    """Return the content of a folder's run.json, or None if it has none."""
    path = folder / "run.json"
    try:
        record = read_json(path)
        format_version = int(record["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or was not written by gptcli. Use another folder.") from error
    if format_version > RUN_FORMAT_VERSION:
        raise UsageError(f"{folder} has format version {format_version}, which needs a newer gptcli.")
    return record


def snapshots_in(folder: Path) -> dict[int, Path]:
    return {int(path.name.partition("-")[2]): path for path in sorted(folder.glob("checkpoints/snapshot-[0-9]*"))}


class RunFolder:
    """Held by the main process. Nothing is written or removed until `start`, so a bad command costs nothing.

    Args:
        identity: What the run is: its command, its settings, and fingerprints of its data and starting weights.
    """

    def __init__(self, path: Path, identity: dict[str, Any], overwrite: bool) -> None:
        self.path, self.identity = path, identity
        earlier = read_run(path)
        if earlier is None and (foreign := self._own_files()):
            raise UsageError(
                f"{path} is not a run folder, and a run would replace its {foreign[0].name}. Use another --out."
            )
        changes = _differences(earlier, identity) if earlier else []
        if changes and not overwrite:
            raise UsageError(
                f"{path} holds a different run: {'; '.join(changes)}. "
                "Use another --out, or replace it with --overwrite."
            )
        # The same command must resume a stopped run even if it has --overwrite, as a requeued job's does.
        starts_anew = earlier is None or changes or (overwrite and earlier["status"] == "finished")
        self.record: dict[str, Any] = {} if earlier is None or starts_anew else earlier

    @property
    def result(self) -> dict[str, Any] | None:
        return self.record.get("result")

    def start(self, **facts: Any) -> None:
        if not self.record:
            if old := self._own_files():  # a kill while they go must not leave the old run looking finished
                write_json(self.path / "run.json", {**(read_run(self.path) or {}), "status": "running", "result": None})
            for path in [*old, *self.path.glob(".*.partial.*")]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.record = {"format_version": RUN_FORMAT_VERSION, "status": "running", **self.identity}
        versions = {"gptcli": __version__, "python": platform.python_version()}
        self.update(**facts, versions=versions | {library: version(library) for library in _LIBRARIES})

    def update(self, **facts: Any) -> None:
        self.record |= facts
        write_json(self.path / "run.json", self.record)

    def finish(self, result: dict[str, Any]) -> None:
        self.update(status="finished", result=result)

    def add_files(self, write: Callable[[Path], object], subfolder: str | None = None) -> None:
        """Let `write` fill a scratch folder, then move each whole file into place, or the folder as `subfolder`."""
        staging = self.path / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            write(staging)
            for file in sorted(staging.iterdir()):
                file.chmod((self.path / "run.json").stat().st_mode)  # safetensors writes for the owner alone
                flush_to_disk(file)
                if subfolder is None:
                    file.replace(self.path / file.name)
            if subfolder is not None and not (self.path / subfolder).exists():
                (self.path / subfolder).parent.mkdir(exist_ok=True)
                staging.rename(self.path / subfolder)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Cannot write to {self.path}: {getattr(error, 'strerror', None) or error}. "
                "Free some disk space, and the same command resumes the run."
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _own_files(self) -> list[Path]:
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
            if is_new and platform.system() != "Windows" and [entry.name for entry in path.iterdir()] == [".lock"]:
                shutil.rmtree(path, ignore_errors=True)


def _differences(earlier: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    if earlier.get("command") != identity["command"]:
        return [f"it was made by {earlier.get('command')}"]
    # A setting that the earlier version did not have cannot have changed.
    changes = [
        f"{key} was {earlier['settings'][key]} and is now {value}"
        for key, value in identity["settings"].items()
        if earlier["settings"].get(key, value) != value
    ]
    prints = identity["fingerprints"]
    return changes + [f"the {key} has changed" for key in prints if earlier["fingerprints"].get(key) != prints[key]]
