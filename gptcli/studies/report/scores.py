"""Read each cell's scores from its folder, and sum them up over seeds."""

import statistics
from dataclasses import dataclass

from gptcli.metrics import find_metric
from gptcli.records import plain_name
from gptcli.results import CellScore, Score, format_interval, format_metric, interval_of
from gptcli.scoring.intervals import welch_margin
from gptcli.studies.plan import Cell

_COPIED = CellScore.model_fields.keys() & Score.model_fields.keys() - {"task"}


def scores_of(cell: Cell, since: float) -> list[CellScore]:
    work, source = cell.work, cell.start.pretraining
    known = {"study": cell.study.name, "variant": cell.variant.name, "task": cell.task.data.task.name}
    facts = known | {"seed": cell.seed, "step": cell.step, "status": "pending"}
    if work:
        facts |= {"command": work.command, "folder": str(work.folder)}
    if result := work.result() if work else None:
        by_split = {plain_name(score["split"]): score for score in (*result.get("other_splits", []), result)}
        facts |= {"status": "done", "train_examples": result.get("train_examples")}
        found = [
            by_split[plain_name(split).replace("validation", "dev")]
            for split in cell.splits[: 1 if cell.step else None]
        ]
        return [
            CellScore.model_validate(facts | {key: score[key] for key in _COPIED & score.keys()}) for score in found
        ]
    if cell.start.why_unavailable:
        facts |= {"status": "unavailable", "reason": cell.start.why_unavailable}
    elif reason := work.failure(since) if work else source and source.failure(since):
        facts |= {"status": "failed", "reason": reason if work else f"Its pretraining failed. {reason}"}
    return [CellScore.model_validate(facts | {"split": split}) for split in cell.splits]


@dataclass(frozen=True)
class Summary:
    """One metric over seeds."""

    metric: str
    values: list[float]
    statuses: frozenset[str]
    predicts_one_class: bool = False
    margins: tuple[float, float] | None = None  # below and above the score, of its interval over the scored examples

    @classmethod
    def of(cls, scores: list[CellScore], metric: str) -> "Summary":
        known = [(value, score) for score in scores if (value := score.metrics.get(metric)) is not None]
        intervals = [(value, interval_of(score, metric)) for value, score in known]
        ends = [(value - interval[0], interval[1] - value) for value, interval in intervals if interval]
        below, above = (statistics.fmean(side) for side in zip(*ends or [(0, 0)], strict=True))
        statuses, is_constant = frozenset(s.status for s in scores), any(s.predicts_one_class for s in scores)
        return cls(metric, [value for value, _ in known], statuses, is_constant, (below, above) if ends else None)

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
        return "\n".join(lines)
