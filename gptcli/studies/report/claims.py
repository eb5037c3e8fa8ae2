"""Give each claim a verdict, from the 95% interval of a difference in score that is averaged over tasks and seeds."""

import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.jobs.pretrain import UNIGRAM_MARGIN, PretrainPlan
from gptcli.metrics import METRICS, best_constant_f1
from gptcli.results import CellScore, ClaimResult, can_be_averaged
from gptcli.runs.legacy import stored_settings
from gptcli.scoring.intervals import Jackknife, difference_interval, jackknife
from gptcli.scoring.predictions import read_predictions
from gptcli.settings import PretrainSettings
from gptcli.studies.cell import Cell
from gptcli.studies.expand import run_from_scratch
from gptcli.studies.recipe import Claim
from gptcli.studies.report.scores import read_held_out
from gptcli.studies.report.tables import StudyScores
from gptcli.training.schedule import peak_rate

# These do not make two pretrainings differ. Their length is compared in steps.
_IGNORED_KEYS = {"snapshots", "minutes", "epochs", "fit_to_minutes", "match_parameters"}
# Setting one of these keys also changes the other.
_GOES_WITH = {"epochs": "steps", "lr": "full_rate_warmup", "warmup": "warmup_steps", "warmup_steps": "warmup"}
_jackknives: dict[tuple[Path, int], Jackknife] = {}  # the report is written many times


def judge(
    study: str, claim: Claim, tasks: list[Task], scores: list[CellScore], splits: Mapping[str, Split]
) -> ClaimResult:
    """Compare two variants. `scores` has one split of each task, and `splits` the scored examples by cell folder."""
    by_key = {(s.variant, s.task, s.seed): s for s in scores if s.status == "done" and s.seed is not None}

    def pair(task: Task, seed: int) -> list[CellScore]:
        found = [by_key.get((variant, task.name, seed)) for variant in (claim.better, claim.worse)]
        return [score for score in found if score and score.metrics[task.metrics[0]] is not None]

    def resampled(task: Task, seed: int) -> tuple[Jackknife, Jackknife]:
        better, worse = (_jackknife_of(task, score, splits[str(score.folder)]) for score in pair(task, seed))
        return better, worse

    every_seed = sorted({seed for *_, seed in by_key if seed is not None})
    tasks = [task for task in tasks if claim.covers(task.name)]
    tasks = [task for task in tasks if any(len(pair(task, seed)) == 2 for seed in every_seed)]
    seeds = [seed for seed in every_seed if tasks and all(len(pair(task, seed)) == 2 for task in tasks)]
    if not seeds:
        return ClaimResult(study=study, claim=claim.text, verdict="not measured")

    metrics = [task.metrics[0] for task in tasks]
    known = {"study": study, "claim": claim.text, "tasks": [task.name for task in tasks], "seeds": len(seeds)}
    if not can_be_averaged(metrics):
        reason = "an RMSE cannot be averaged with another task's score, so limit the claim to one task"
        return ClaimResult.model_validate(known | {"verdict": "no verdict", "reason": reason})
    if len(set(metrics)) == 1:
        known["metric"] = metrics[0]

    pairs = [[resampled(task, seed) for seed in seeds] for task in tasks]
    is_paired = all(len({splits[str(s.folder)].fingerprint for s in pair(task, seeds[0])}) == 1 for task in tasks)
    difference, interval = difference_interval(pairs, is_paired)
    result = _with_verdict(known, difference, interval if is_paired else None)
    if result.low is None:
        return result
    compared = [(task, score) for task in tasks for seed in seeds for score in pair(task, seed)]
    if all(_is_at_chance(task, score, splits[str(score.folder)]) for task, score in compared):
        return without_verdict(result, "both sides are at chance")
    if (fewest := min(score.train_examples or 0 for _, score in compared)) < claim.least_train_examples:
        needed = f"{claim.least_train_examples:,} training examples or more"
        return without_verdict(result, f"it needs {needed}, and a run had {fewest:,}")
    return result


def judge_pretraining(claim: Claim, models: list[Cell]) -> ClaimResult:
    """Compare held-out bits per byte, in a study without tasks."""
    better, worse = ([m for m in models if m.variant.name == name] for name in (claim.better, claim.worse))
    seeds = [(a, b) for a, b in zip(map(read_held_out, better), map(read_held_out, worse), strict=True) if a and b]
    known = {"study": models[0].study.name, "claim": claim.text, "metric": "bits_per_byte", "seeds": len(seeds)}
    if not seeds:
        return ClaimResult.model_validate(known | {"verdict": "not measured"})
    # Another tokenizer or context cuts the held-out text in other places.
    is_paired = all(a.sizes == b.sizes for a, b in seeds)
    result = _with_verdict(known, *difference_interval([[(a.jackknife, b.jackknife) for a, b in seeds]], is_paired))
    one, other = _pretraining_of(better[0]) or {}, _pretraining_of(worse[0]) or {}
    if any(one.get(key) != other.get(key) for key in ("corpus", "max_tokens")):
        return without_verdict(result, "the two sides were scored on different texts")
    return result


def judge_zero_shot(scores: StudyScores, models: list[Cell]) -> list[ClaimResult]:
    """Test whether each zero-shot score rises from the first snapshot to the last, and ends above chance."""
    claims = []
    for (title, snapshots), column in product(scores.snapshots().items(), scores.averaged_columns()):
        assert column.task is not None
        text = f"{title} improves on {column.title} during pretraining"
        known = {"study": scores.study.name, "claim": text, "tasks": [column.task.name], "metric": column.metric}
        first, last = (column.summary(variant, step) for step, variant in (snapshots[0], snapshots[-1]))
        if len(snapshots) < 2 or not (first.interval and last.interval):
            claims += [ClaimResult.model_validate(known | {"verdict": "not measured"})] if len(snapshots) > 1 else []
            continue
        # The two intervals are combined as if they were independent (Newcombe's method).
        gain = last.mean - first.mean
        low = gain - math.hypot(last.mean - last.interval[0], first.interval[1] - first.mean)
        high = gain + math.hypot(last.interval[1] - last.mean, first.mean - first.interval[0])
        result = _with_verdict(known | {"seeds": 1}, gain, (low, high))
        reason = stalled_pretraining([model for model in models if model.variant is snapshots[-1][1]])
        if last.interval[0] <= (column.baseline or 0) and result.verdict != "contradicted":
            reason = reason or "the last snapshot does not score clearly above chance"
        claims.append(without_verdict(result, reason) if reason else result)
    return claims


def is_stalled(model: Cell) -> bool:
    """Tell whether a variant rests on a pretraining that ended at or near the unigram loss."""
    result, is_used = model.pretraining_result, model.variant.settings.get("pretrained") is not False
    return is_used and result is not None and result.val_loss > result.unigram_loss - UNIGRAM_MARGIN


def stalled_pretraining(models: list[Cell]) -> str | None:
    return "a pretraining ended at or near the unigram loss" if any(map(is_stalled, models)) else None


def _with_verdict(known: Mapping[str, object], difference: float, interval: tuple[float, float] | None) -> ClaimResult:
    result = {**known, "difference": difference, "verdict": "not resolved"}
    if interval:
        low, high = interval
        verdict = "supported" if low > 0 else "contradicted" if high < 0 else "not resolved"
        result |= {"low": low, "high": high, "verdict": verdict}
    return ClaimResult.model_validate(result)


def without_verdict(result: ClaimResult, reason: str) -> ClaimResult:
    return result.model_copy(update={"verdict": "no verdict", "reason": reason})


def unnamed_differences(better: Cell, worse: Cell) -> str | None:
    """Describe any confound: a difference between two variants' base models that the variants do not name."""
    variants = (better.variant, worse.variant)
    if better.folder == worse.folder or better.variant.model != worse.variant.model:
        return None
    one, other = _pretraining_of(better), _pretraining_of(worse)
    if one is None or other is None:
        return "the two sides were not pretrained on the same text for as long"
    named = {key for variant in variants for key in variant.pretraining}
    named |= {_GOES_WITH[key] for key in named if key in _GOES_WITH} | _IGNORED_KEYS
    named |= {"corpus"} if better.variant.corpus != worse.variant.corpus else set()
    unnamed = [key for key in one if key not in named and one[key] != other[key]]
    if unnamed:
        return f"the two sides' pretraining also differs in {', '.join(unnamed)}"
    rates = [peak_rate(PretrainSettings.model_construct(**side), side["steps"]) for side in (one, other)]
    if rates[0] != rates[1] and "full_rate_warmup" not in named:  # naming lr names that too
        return (
            f"a short warm-up lowered a post-norm model's learning rate, so the sides had "
            f"{rates[0]:.3g} and {rates[1]:.3g}. "
            "Pretrain for longer, or with --set full_rate_warmup=0"
        )
    return None


def _pretraining_of(model: Cell) -> dict[str, Any] | None:
    """Return the corpus and the settings of a model's pretraining, if gptcli did all of it."""
    if isinstance(model.plan, PretrainPlan):
        steps = model.record.steps if model.record else model.plan.settings.steps
        return model.plan.settings.model_dump() | {"corpus": model.plan.corpus.fingerprint, "steps": steps}
    if run := run_from_scratch(model.model):
        settings = stored_settings(PretrainSettings, run.settings)
        return settings | {"corpus": run.fingerprints["corpus"], "steps": run.steps}
    return None


def _is_at_chance(task: Task, score: CellScore, split: Split) -> bool:
    """Tell whether a score's interval leaves room for doing no better than a constant answer."""
    metric = task.metrics[0]
    if score.interval is None or score.predicts_one_class:
        return score.predicts_one_class
    chance = score.baseline.get(metric) or 0.0
    if metric == "f1":
        chance = best_constant_f1(sum(example.label == 1 for example in split.examples), len(split.examples))
    return score.interval[1] >= chance if METRICS[metric].sign < 0 else score.interval[0] <= chance


def _jackknife_of(task: Task, score: CellScore, split: Split) -> Jackknife:
    path = Path(str(score.folder), f"scores-{split.name}.jsonl")
    key = (path.resolve(), path.stat().st_mtime_ns if path.exists() else 0)
    if key not in _jackknives:
        _jackknives[key] = jackknife(task, split.examples, read_predictions(path, split))
    return _jackknives[key]
