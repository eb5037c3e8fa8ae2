"""A run's metrics log (metrics.jsonl), its loss plot, and any trackers that mirror it."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from pydantic import TypeAdapter

from gptcli.errors import UsageError, suggest
from gptcli.system.files import write_text

_ENTRY = TypeAdapter(dict[str, int | float | None])
_LINES = {"loss": "training loss", "task_loss": "task loss (L2)", "lm_loss": "language-model loss (L1)"}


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
                entries.append(_ENTRY.validate_json(line))
    return [entry for entry in entries if entry.get("step") is not None]


@contextmanager
def open_log(folder: Path, step: int, accelerator: Accelerator) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yield a function that logs a step's metrics. Entries after `step` were lost in a crash, and are dropped."""
    if not accelerator.is_main_process:
        yield lambda step, values: None
        return
    path = folder / "metrics.jsonl"
    write_text(path, "".join(json.dumps(entry) + "\n" for entry in read_log(folder) if entry["step"] <= step))

    def write(step: int, values: dict[str, float]) -> None:
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        file.write(json.dumps({"step": step} | dict.fromkeys(values) | finite) + "\n")
        accelerator.log(finite, step=step)

    try:
        with path.open("a", encoding="utf-8", buffering=1) as file:
            yield write
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def draw_losses(entries: list[dict[str, Any]], title: str, path: Path) -> None:
    """Plot the training losses of the log's entries, smoothed, with the held-out loss and the unigram loss."""
    from matplotlib.figure import Figure

    def series(key: str) -> np.ndarray:
        return np.array([(entry["step"], entry[key]) for entry in entries if entry.get(key)]).reshape(-1, 2).T

    figure = Figure(figsize=(7, 4), dpi=130)
    axes = figure.add_axes((0.1, 0.12, 0.87, 0.8))  # an automatic layout would draw everything twice
    for key, label in _LINES.items():
        steps, losses = series(key)
        if len(steps):
            window = max(len(steps) // 50, 1)
            smooth = [np.convolve(values, np.ones(window) / window, "valid") for values in (steps, losses)]
            (line,) = axes.plot(*smooth, label=label, linewidth=1.5, marker="." if len(steps) < 10 else None)
            axes.plot(steps, losses, color=line.get_color(), alpha=0.2, linewidth=0.6)
    if (held_out := series("val_sample_loss")).size:
        axes.plot(*held_out, "o", color="black", markersize=4, label="held-out loss (a sample)")
    for loss in series("unigram_loss")[1]:
        axes.axhline(loss, color="grey", linestyle="--", linewidth=1, label="unigram loss (token frequencies alone)")
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(frameon=False)
    figure.savefig(path)
