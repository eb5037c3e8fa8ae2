"""Read the scores of cells and pretrainings from their folders, and sum them up over seeds."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from gptcli.metrics import find_metric
from gptcli.results import CellScore, Score, format_interval, format_metric, interval_of
from gptcli.scoring.intervals import Jackknife, held_out_jackknife, score_interval, welch_margin
from gptcli.studies.cell import Cell

_COPIED = CellScore.model_fields.keys() & Score.model_fields.keys() - {"task"}


class _Window(BaseModel):
    bytes: int
    bits: float


@dataclass(frozen=True)
class HeldOut:
    sizes: list[int]  # of its windows, in bytes
    jackknife: Jackknife


def read_held_out(model: Cell) -> HeldOut | None:
    """Read the loss of each held-out window, if the model is a finished pretraining that has recorded them."""
    if model.folder is None or model.record is None:
        return None
    try:
        lines = (model.folder / "scores-held-out.jsonl").read_bytes().splitlines()
        sizes, bits = zip(*((one.bytes, one.bits) for one in map(_Window.model_validate_json, lines)), strict=True)
    except (OSError, ValueError):
        return None  # the run's own figures still stand, without an interval
    return HeldOut(list(sizes), held_out_jackknife(np.array(sizes), np.array(bits)))


def scores_of(cell: Cell) -> list[CellScore]:
    """Return a cell's score on each split to report. A model's own score is that of its held-out text."""
    base, pretraining = cell.base or cell, cell.pretraining_result
    reason = cell.unavailable or cell.failure() or (base.failure() and f"Its pretraining failed. {base.failure()}")
    status = "done" if cell.record else "unavailable" if cell.unavailable else "failed" if reason else "pending"
    facts: dict[str, Any] = {"study": cell.study.name, "variant": cell.variant.name, "seed": cell.seed}
    facts |= {"step": cell.step, "status": status, "reason": None if cell.record else reason}
    if cell.job and cell.folder:
        is_other = cell.is_from_other_code or base.is_from_other_code
        facts |= {"command": cell.command, "folder": str(cell.folder), "from_other_code": is_other}
    if pretraining and cell.arguments.get("pretrained") is not False:
        facts["parameters"] = pretraining.parameters
        if cell.job != "eval" or cell.step == pretraining.steps:  # the held-out figures are of the last snapshot
            facts |= {"held_out_loss": pretraining.val_loss, "bits_per_byte": pretraining.bits_per_byte}
    if cell.data is None:
        facts["metrics"] = {"bits_per_byte": pretraining.bits_per_byte} if pretraining else {}
        if held_out := read_held_out(cell):
            facts |= {"interval": score_interval(held_out.jackknife), "examples": len(held_out.sizes)}
        return [CellScore(task="", split="held-out", **facts)]
    result = cell.record and cell.record.result
    if not result:
        return [CellScore(task=cell.task.name, split=split, **facts) for split in cell.splits]
    facts |= {"task": cell.task.name, "train_examples": result.get("train_examples")}
    found = [[result, *result.get("other_splits", [])][position] for position in cell.scored]
    return [CellScore(**facts, **{key: score[key] for key in _COPIED & score.keys()}) for score in found]


@dataclass(frozen=True)
class Summary:
    """The values of one metric over seeds."""

    metric: str
    values: list[float]
    statuses: frozenset[str]
    predicts_one_class: bool = False
    margins: tuple[float, float] | None = None  # below and above the score, of its interval over the scored examples
    from_other_code: bool = False

    @classmethod
    def of(cls, scores: list[CellScore], metric: str) -> "Summary":
        known = [(value, score) for score in scores if (value := score.metrics.get(metric)) is not None]
        intervals = [(value, interval_of(score, metric)) for value, score in known]
        ends = [(value - interval[0], interval[1] - value) for value, interval in intervals if interval]
        below, above = (statistics.fmean(side) for side in zip(*ends or [(0, 0)], strict=True))
        statuses, is_constant = frozenset(s.status for s in scores), any(s.predicts_one_class for s in scores)
        margins, is_other = (below, above) if ends else None, any(score.from_other_code for score in scores)
        return cls(metric, [value for value, _ in known], statuses, is_constant, margins, is_other)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval, which combines the variance over seeds with that over the scored examples."""
        if self.margins is None:
            return None
        seeds, (below, above) = len(self.values), self.margins
        of_seed = [((self.spread or 0) ** 2 / seeds, max(seeds - 1, 1))]
        low, high = (welch_margin([((side / 1.96) ** 2, 10**6), *of_seed]) for side in (below, above))
        metric = find_metric(self.metric)
        return max(self.mean - low, metric.lowest), min(self.mean + high, metric.highest)

    def text(self) -> str:
        mark = "†" if self.predicts_one_class else ""
        if not self.values:
            worst = [status for status in ("failed", "unavailable", "pending") if status in self.statuses]
            return (worst[0] if worst else "undefined") + mark
        lines = [format_metric(self.metric, self.mean) + mark]
        if self.interval:
            lines.append(format_interval(self.metric, self.interval))
        if self.spread is not None:
            lines.append(f"± {format_metric(self.metric, self.spread)} over {len(self.values)} seeds")
        if "failed" in self.statuses:
            lines.append("some failed")
        if self.from_other_code:
            lines.append("from other code")
        return "\n".join(lines)
