"""Checkpoints that count only once whole. The newest two are kept, so that a damaged one is not the only one."""

import logging
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gptcli.errors import RunError
from gptcli.system import files
from gptcli.system.windows import rename

log = logging.getLogger(__name__)
CHECKPOINT_FORMAT_VERSION = 1
Tensors = dict[str, Tensor]


@dataclass
class TrainingState:
    """All that a run must remember, besides tensors. Data order and dropout follow from `step`."""

    step: int = 0
    tokens: int = 0
    recent_losses: list[float] = field(default_factory=list)
    skipped_updates: int = 0
    loss_scale: float = 1.0
    updates_at_scale: int = 0  # the scale doubles after enough of them without an overflow
    best_score: float | None = None
    best_step: int | None = None
    # Speeds leave out set-up, saving, scoring and the first update of each try.
    timed_seconds: float = 0.0
    timed_tokens: int = 0
    timed_examples: int = 0

    @property
    def train_loss(self) -> float | None:
        return sum(self.recent_losses) / len(self.recent_losses) if self.recent_losses else None

    def per_second(self, amount: int) -> float | None:
        return amount / self.timed_seconds if self.timed_seconds else None

    def format_progress(self, steps: int) -> str:
        parts = [f"step {self.step:,}/{steps:,}"]
        if self.train_loss is not None:
            parts.append(f"loss {self.train_loss:.3f}")
        if speed := self.per_second(self.timed_tokens):
            parts.append(f"{speed:,.0f} tokens/s")
        if self.skipped_updates:
            parts.append(f"{self.skipped_updates} skipped")
        return "  ".join(parts)


@dataclass(frozen=True)
class Unfinished:
    """The weights of a checkpoint, in memory, as the run may delete its file at any moment."""

    step: int
    tokens: int
    weights: bytes = field(repr=False)

    @property
    def checksum(self) -> str:
        return files.bytes_fingerprint(self.weights)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, state: TrainingState, parts: dict[str, Tensors]) -> None:
        try:
            with files.scratch_folder(self.folder / "partial") as scratch:
                checksums = {}
                for name, tensors in parts.items():
                    save_file(tensors, scratch / f"{name}.safetensors")
                    checksums[name] = files.file_fingerprint(scratch / f"{name}.safetensors")
                content = {"format_version": CHECKPOINT_FORMAT_VERSION, "state": asdict(state), "checksums": checksums}
                files.write_json(scratch / "state.json", files.with_checksum(content))
                files.seal_files(scratch)
                rename(scratch, self.folder / f"step-{state.step:08d}")
        except (OSError, SafetensorError) as error:
            kept = f"{earlier[0].name} is intact" if (earlier := self._newest_first()) else "There is no earlier one"
            raise RunError(
                f"Cannot write a checkpoint in {self.folder}: {getattr(error, 'strerror', None) or error}. "
                f"{kept}. Free some disk space, and the same command resumes the run."
            ) from error
        for old in self._newest_first()[2:]:
            self._discard(old)

    def newest_intact(self) -> Path | None:
        for path in self._newest_first():
            if _is_intact(path):
                return path
            log.warning(f"The checkpoint {path} is damaged. Going back to the one before, or else to the start.")
            self._discard(path)
        return None

    def newest_weights(self) -> Unfinished | None:
        """Change nothing, as the run may be under way. It may also have gone on by the time a file is opened."""
        tried: set[Path] = set()
        while path := next((path for path in self._newest_first() if path not in tried), None):
            tried.add(path)
            with suppress(OSError):
                if content := _read_state(path):
                    state = content["state"]
                    found = Unfinished(state["step"], state["tokens"], (path / "model.safetensors").read_bytes())
                    if found.checksum == content["checksums"]["model"]:
                        return found
        return None

    def clear(self) -> None:
        """Remove the checkpoints and the saved features, and leave any snapshots."""
        for path in [*self._newest_first(), self.folder / "partial", self.folder / "features"]:
            shutil.rmtree(path, ignore_errors=True)
        if self.folder.exists() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def _discard(self, path: Path) -> None:
        scratch = self.folder / "partial"
        shutil.rmtree(scratch, ignore_errors=True)
        rename(path, scratch)  # first, so that a kill leaves no half of it
        shutil.rmtree(scratch, ignore_errors=True)

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-" + "[0-9]" * 8), reverse=True)


def read_checkpoint(path: Path) -> tuple[TrainingState, dict[str, Tensors]]:
    if not path.exists():
        raise RunError(f"This process cannot see {path}. To resume on several nodes, --out must be on a shared disk.")
    content = files.read_json(path / "state.json")
    parts = {name: load_file(path / f"{name}.safetensors") for name in content["checksums"]}
    return TrainingState(**content["state"]), parts


def _read_state(path: Path) -> dict[str, Any] | None:
    """Return None if it is damaged."""
    try:
        content = files.read_versioned(path / "state.json", CHECKPOINT_FORMAT_VERSION)
    except (FileNotFoundError, ValueError):
        return None
    return content if content == files.with_checksum(content) else None


def _is_intact(path: Path) -> bool:
    if (content := _read_state(path)) is None:
        return False
    checksums = {path / f"{name}.safetensors": checksum for name, checksum in content["checksums"].items()}
    return all(file.exists() and files.file_fingerprint(file) == checksum for file, checksum in checksums.items())
