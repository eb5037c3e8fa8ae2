"""Read the scores of cells and pretrainings from their folders, and sum them up over seeds."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from gptcli.metrics import find_metric
from gptcli.records import plain_name
from gptcli.results import CellScore, Score, format_interval, format_metric, interval_of
from gptcli.scoring.intervals import Jackknife, held_out_jackknife, score_interval, welch_margin
from gptcli.studies.plan import Cell, VariantModel
from gptcli.studies.starts import StartingModel
from gptcli.studies.work import Work

_COPIED = CellScore.model_fields.keys() & Score.model_fields.keys() - {"task"}


class _Window(BaseModel):
    bytes: int
    bits: float


@dataclass(frozen=True)
class HeldOut:
    sizes: list[int]  # of its windows, in bytes
    jackknife: Jackknife


def read_held_out(start: StartingModel) -> HeldOut | None:
    """None unless the model is a finished pretraining that has recorded its bits per byte."""
    result = start.pretraining_result
    if start.folder is None or result is None or result.bits_per_byte is None:
        return None
    path = start.folder / "scores-held-out.jsonl"
    try:
        windows = [_Window.model_validate_json(line) for line in path.read_bytes().splitlines()]
        sizes, bits = zip(*((window.bytes, window.bits) for window in windows), strict=True)
    except (OSError, ValueError):
        return None  # the run's own figures still stand, without an interval
    return HeldOut(list(sizes), held_out_jackknife(np.array(sizes), np.array(bits)))


def held_out_score(model: VariantModel) -> CellScore:
    start, work = model.start, model.start.pretraining
    facts: dict[str, Any] = {"study": model.study.name, "variant": model.variant.name, "task": "", "split": "held-out"}
    facts |= {"seed": model.seed, "step": None, **_status(start, work), **_pretraining_facts(start)}
    if result := start.pretraining_result:
        facts |= {"status": "done", "metrics": {"bits_per_byte": result.bits_per_byte}}
    if held_out := read_held_out(start):
        facts |= {"interval": score_interval(held_out.jackknife), "examples": len(held_out.sizes)}
    return CellScore.model_validate(facts)


def _pretraining_facts(start: StartingModel) -> dict[str, Any]:
    result = start.pretraining_result
    if result is None:
        return {}
    return {"held_out_loss": result.val_loss, "bits_per_byte": result.bits_per_byte, "parameters": result.parameters}


def _status(start: StartingModel, work: Work | None) -> dict[str, Any]:
    """`work` is None while a cell waits for its starting model."""
    if start.why_unavailable:
        return {"status": "unavailable", "reason": start.why_unavailable}
    if work is None:
        reason = start.pretraining and start.pretraining.failure()
        return {"status": "failed", "reason": f"Its pretraining failed. {reason}"} if reason else {"status": "pending"}
    reason = None if work.result() else work.failure()
    status = "done" if work.result() else "failed" if reason else "pending"
    is_other = work.is_from_other_code() or bool(start.pretraining and start.pretraining.is_from_other_code())
    run = {"command": work.command, "folder": str(work.folder), "from_other_code": is_other}
    return {"status": status, "reason": reason, **run}


def scores_of(cell: Cell) -> list[CellScore]:
    facts: dict[str, Any] = {"study": cell.study.name, "variant": cell.variant.name, "task": cell.task.name}
    facts |= {"seed": cell.seed, "step": cell.step, **_status(cell.start, cell.work)}
    pretraining = cell.start.pretraining_result
    if cell.study.zero_shot and pretraining and cell.step != pretraining.steps:
        facts["parameters"] = pretraining.parameters  # its held-out figures are of the last snapshot alone
    elif cell.settings.pretrained:
        facts |= _pretraining_facts(cell.start)
    result = cell.work and cell.work.result()
    if not result:
        return [CellScore.model_validate(facts | {"split": split}) for split in cell.splits]
    by_split = {plain_name(score["split"]): score for score in (*result.get("other_splits", []), result)}
    splits = cell.splits[:1] if cell.study.zero_shot else cell.splits
    found = [by_split[plain_name(split).replace("validation", "dev")] for split in splits]
    facts["train_examples"] = result.get("train_examples")
    return [CellScore.model_validate(facts | {key: score[key] for key in _COPIED & score.keys()}) for score in found]


@dataclass(frozen=True)
class Summary:
    """One metric over seeds."""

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
        """Add the chance in the seed to that in the scored examples."""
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
