"""Test a claim that one variant beats another. The difference in headline score is a mean over tasks and seeds."""

from collections.abc import Mapping
from pathlib import Path

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.metrics import METRICS
from gptcli.results import CellScore, ClaimResult, can_be_averaged
from gptcli.scoring.intervals import Jackknife, difference_interval, jackknife
from gptcli.scoring.predictions import read_predictions
from gptcli.settings import PretrainSettings
from gptcli.studies.plan import VariantModel
from gptcli.studies.recipe import Claim
from gptcli.studies.report.scores import read_held_out
from gptcli.training.schedule import peak_rate

_NO_MATTER = {"snapshots", "minutes", "epochs", "fit_to_minutes"}  # the length is compared in steps
# Setting one of these keys also changes the other.
_GOES_WITH = {"epochs": "steps", "lr": "full_rate_warmup", "warmup": "warmup_steps", "warmup_steps": "warmup"}
_jackknives: dict[tuple[Path, int], Jackknife] = {}  # the report is written many times


def judge(
    study: str, claim: Claim, tasks: list[Task], scores: list[CellScore], splits: Mapping[str, Split]
) -> ClaimResult:
    """`scores` are one split's for each task, and `splits` has the examples that each cell's folder was scored on."""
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


def judge_pretraining(claim: Claim, models: list[VariantModel]) -> ClaimResult:
    """Compare held-out bits per byte, in a study without tasks."""
    better, worse = ([m.start for m in models if m.variant.name == name] for name in (claim.better, claim.worse))
    seeds = [(a, b) for a, b in zip(map(read_held_out, better), map(read_held_out, worse), strict=True) if a and b]
    known = {"study": models[0].study.name, "claim": claim.text, "metric": "bits_per_byte", "seeds": len(seeds)}
    if not seeds:
        return ClaimResult.model_validate(known | {"verdict": "not measured"})
    # Another tokenizer or context cuts the held-out text in other places.
    is_paired = all(a.sizes == b.sizes for a, b in seeds)
    result = _with_verdict(known, *difference_interval([[(a.jackknife, b.jackknife) for a, b in seeds]], is_paired))
    one, other = better[0].provenance or {}, worse[0].provenance or {}
    if any(one.get(key) != other.get(key) for key in ("corpus", "max_tokens")):
        return without_verdict(result, "the two sides were scored on different texts")
    return result


def _with_verdict(known: Mapping[str, object], difference: float, interval: tuple[float, float] | None) -> ClaimResult:
    result = {**known, "difference": difference, "verdict": "not resolved"}
    if interval:
        low, high = interval
        verdict = "supported" if low > 0 else "contradicted" if high < 0 else "not resolved"
        result |= {"low": low, "high": high, "verdict": verdict}
    return ClaimResult.model_validate(result)


def without_verdict(result: ClaimResult, reason: str) -> ClaimResult:
    return result.model_copy(update={"verdict": "no verdict", "reason": reason})


def unnamed_differences(better: VariantModel, worse: VariantModel) -> str | None:
    """Say how the starting weights of two variants differ, beyond what the variants themselves name."""
    variants = (better.variant, worse.variant)
    if better.start is worse.start or better.variant.model != worse.variant.model:
        return None
    one, other = better.start.provenance, worse.start.provenance
    if one is None or other is None:
        return "the two sides were not pretrained on the same text for as long"
    named = {key for variant in variants for key in variant.pretraining}
    named |= {_GOES_WITH[key] for key in named if key in _GOES_WITH} | _NO_MATTER
    named |= {"corpus"} if better.variant.corpus != worse.variant.corpus else set()
    unnamed = [key for key in one if key not in named and one[key] != other[key]]
    if unnamed:
        return f"the two sides' pretraining also differs in {', '.join(unnamed)}"
    rates = [peak_rate(PretrainSettings.model_construct(**side), side["steps"]) for side in (one, other)]
    if rates[0] != rates[1] and "full_rate_warmup" not in named:  # naming lr names that too
        return (
            f"a short warm-up lowered a post-norm model's rate, so the sides had {rates[0]:.3g} and {rates[1]:.3g}. "
            "Pretrain for longer, or with --set full_rate_warmup=0"
        )
    return None


def _is_at_chance(task: Task, score: CellScore, split: Split) -> bool:
    """Tell whether a score's interval leaves room for doing no better than a constant answer."""
    metric = task.metrics[0]
    if score.interval is None or score.predicts_one_class:
        return score.predicts_one_class
    chance = score.baseline.get(metric) or 0.0
    if metric == "f1":  # its best constant answer is always "yes", however rare that is
        positives = sum(example.label == 1 for example in split.examples)
        chance = 2 * positives / (positives + len(split.examples))
    return score.interval[1] >= chance if METRICS[metric].sign < 0 else score.interval[0] <= chance


def _jackknife_of(task: Task, score: CellScore, split: Split) -> Jackknife:
    path = Path(str(score.folder), f"scores-{score.split}.jsonl")
    key = (path.resolve(), path.stat().st_mtime_ns if path.exists() else 0)
    if key not in _jackknives:
        _jackknives[key] = jackknife(task, split.examples, read_predictions(path, split))
    return _jackknives[key]
