"""Test a claim that one variant beats another.

The difference in headline score is averaged over tasks and seeds. Its 95% interval covers two sources of chance:
which examples were scored (a paired jackknife over groups of them) and, given two or more seeds, the seed.
"""

import json
import math
import warnings
from pathlib import Path

import numpy as np

from gptcli.data.tasks import Task
from gptcli.records import match_name
from gptcli.results import CellScore, ClaimResult
from gptcli.studies.recipe import Claim

_GROUPS = 20
_jackknives: dict[tuple[Path, float, str], np.ndarray] = {}  # the report is written many times


def judge(study: str, claim: Claim, tasks: list[Task], scores: list[CellScore]) -> ClaimResult:
    """`scores` are one split's for each task."""
    by_key = {(s.variant, s.task, s.seed): s for s in scores if s.status == "done" and s.seed is not None}

    def pair(task: Task, seed: int) -> list[CellScore]:
        found = [by_key.get((variant, task.name, seed)) for variant in (claim.better, claim.worse)]
        return [score for score in found if score and score.metrics[task.metrics[0]] is not None]

    every_seed = sorted({seed for *_, seed in by_key if seed is not None})
    tasks = [task for task in tasks if not claim.tasks or match_name(task.name, claim.tasks)]
    tasks = [task for task in tasks if any(len(pair(task, seed)) == 2 for seed in every_seed)]
    seeds = [seed for seed in every_seed if tasks and all(len(pair(task, seed)) == 2 for task in tasks)]
    if not seeds:
        return ClaimResult(study=study, claim=claim.text, verdict="not measured")

    differences, example_variance = np.zeros((len(tasks), len(seeds))), 0.0
    for row, task in enumerate(tasks):
        metric = task.metrics[0]
        pairs = [pair(task, seed) for seed in seeds]
        sign = -1 if metric == "rmse" else 1
        differences[row] = [sign * ((a.metrics[metric] or 0) - (b.metrics[metric] or 0)) for a, b in pairs]
        left_out = np.mean([_jackknife(a, metric) - _jackknife(b, metric) for a, b in pairs], axis=0)
        example_variance += (len(left_out) - 1) * left_out.var() / len(tasks) ** 2
    difference = float(differences.mean())
    margin = margin_of(differences.mean(0), example_variance)
    known = {"study": study, "claim": claim.text, "tasks": [task.name for task in tasks], "seeds": len(seeds)}
    if not math.isfinite(margin):
        return ClaimResult.model_validate(known | {"difference": difference, "verdict": "not resolved"})
    low, high = difference - margin, difference + margin
    verdict = "supported" if low > 0 else "contradicted" if high < 0 else "not resolved"
    return ClaimResult.model_validate(known | {"difference": difference, "low": low, "high": high, "verdict": verdict})


def margin_of(by_seed: np.ndarray, example_variance: float) -> float:
    """Return half the width of a 95% t interval, with the Welch-Satterthwaite degrees of freedom."""
    from scipy import stats

    parts = [(example_variance, _GROUPS - 1)]
    if len(by_seed) > 1:
        parts.append((by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return 0.0
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    return float(stats.t.ppf(0.975, freedom) * math.sqrt(variance))


def _jackknife(score: CellScore, metric: str) -> np.ndarray:
    """Return the metric with each group of examples left out in turn."""
    from gptcli.scoring.metrics import FORMULAS

    path = Path(str(score.folder), f"scores-{score.split}.jsonl")
    key = (path.resolve(), path.stat().st_mtime, metric)
    if key not in _jackknives:
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        both = np.array([[row["label"] for row in rows], [row["prediction"] for row in rows]])
        groups = np.arange(len(rows)) % _GROUPS
        with warnings.catch_warnings(action="ignore"):
            values = (
                [FORMULAS[metric](*both[:, groups != g]) for g in np.unique(groups)] if len(rows) > 1 else [math.nan]
            )
        _jackknives[key] = np.array(values, dtype=float)
    return _jackknives[key]
