"""metrics.jsonl, and any trackers that mirror it."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from gptcli.errors import UsageError, suggest
from gptcli.files import write_text
from gptcli.hardware import Hardware


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UsageError(f'There is no tracker "{name}". {suggest(name, LOGGER_TYPE_TO_CLASS)}')
        if name not in map(str, get_available_trackers()):
            raise UsageError(f"The tracker {name} is not installed. Install it: pip install {name}")


def read_log(folder: Path) -> list[dict[str, Any]]:
    entries = []
    with suppress(FileNotFoundError):
        for line in (folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a kill can cut the last line short
                entries.append(json.loads(line))
    return entries


class Logbook:
    """Writes nothing outside `open`, which is how processes other than the main one stay silent."""

    def __init__(self) -> None:
        self._file: Any = None
        self._accelerator: Accelerator | None = None

    @contextmanager
    def open(
        self, folder: Path, step: int, trackers: list[str], settings: dict[str, Any], hardware: Hardware
    ) -> Iterator[None]:
        """Go on from `step`. Later lines belong to updates that were lost and will be made again."""
        path = folder / "metrics.jsonl"
        write_text(path, "".join(json.dumps(entry) + "\n" for entry in read_log(folder) if entry["step"] <= step))
        if trackers:
            self._accelerator = hardware.accelerator(log_with=trackers, project_dir=str(folder / "trackers"))
            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
            self._accelerator.init_trackers("gptcli", plain)
        try:
            with path.open("a", encoding="utf-8", buffering=1) as self._file:
                yield
        finally:
            for tracker in self._accelerator.trackers if self._accelerator else []:
                tracker.finish()

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._file is None:
            return
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        self._file.write(json.dumps({"step": step} | dict.fromkeys(values) | finite) + "\n")
        if self._accelerator:
            self._accelerator.log(finite, step=step)
