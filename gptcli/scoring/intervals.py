"""95% intervals for a score, and for the difference of two scores on the same examples.

Both rest on a jackknife: leave out one group of examples, compute the reported statistic again, and see how far it
moves. Examples that share a passage or a premise tend to be right or wrong together, so they stay in one group.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit  # the quantile of Student's t

from gptcli.data.tasks.examples import Example, Label
from gptcli.data.tasks.recipe import Task
from gptcli.metrics import METRICS, Metric

_MAX_GROUPS = 100
_FEWEST_SHARED_TEXTS = 10
_WINDOWS_IN_A_PASSAGE = 4


@dataclass(frozen=True)
class Jackknife:
    """The headline score of some predictions, and that score with each group of examples left out in turn."""

    metric: Metric
    value: float
    left_out: np.ndarray
    units: int  # how many passages, premises or single examples were scored


def jackknife(task: Task, examples: Sequence[Example], predictions: Sequence[Label]) -> Jackknife:
    metric = METRICS[task.metrics[0]]
    truth, guess = np.array([example.label for example in examples]), np.array(predictions)
    parts = [np.full(len(examples), True)]
    if task.whole == "mean":
        names = np.array([example.part or "" for example in examples])
        parts = [names == name for name in np.unique(names)]

    def headline(kept: np.ndarray) -> float:
        chosen = [kept & part for part in parts]
        values = [metric.formula(truth[rows], guess[rows]) if rows.any() else math.nan for rows in chosen]
        return float(np.mean(values))

    units = _number_units(examples)
    groups = units % _MAX_GROUPS
    with np.errstate(all="ignore"):  # an undefined score is NaN, and gets no interval
        left_out = np.array([headline(groups != group) for group in np.unique(groups)])
        return Jackknife(metric, headline(groups >= 0), left_out, int(units.max()) + 1)


def held_out_jackknife(sizes: np.ndarray, bits: np.ndarray) -> Jackknife:
    """Of bits per byte, given each held-out window's. Neighbours are one passage, so they stay in one group."""
    metric, count = METRICS["bits_per_byte"], min(max(len(sizes) // _WINDOWS_IN_A_PASSAGE, 2), _MAX_GROUPS)
    groups = np.arange(len(sizes)) * count // len(sizes)
    with np.errstate(all="ignore"):  # a single window has no interval
        left_out = np.array([metric.formula(sizes[groups != n], bits[groups != n]) for n in np.unique(groups)])
    return Jackknife(metric, float(metric.formula(sizes, bits)), left_out, count)


def score_interval(score: Jackknife) -> tuple[float, float] | None:
    """Return Wilson's interval, which stays within the metric's range and is not fooled by a perfect score."""
    variance = _variance(score.left_out)
    if not math.isfinite(variance + score.value):
        return None
    quantile = stdtrit(len(score.left_out) - 1, 0.975)
    if score.metric.highest == math.inf:  # so the margin is a factor
        factor = math.exp(quantile * math.sqrt(variance) / score.value) if score.value else 1.0
        return score.value / factor, score.value * factor

    lowest, span = score.metric.lowest, score.metric.span
    share = min(max((score.value - lowest) / span, 0.0), 1.0)
    # The number of coin tosses that would have this variance.
    tosses = share * (1 - share) * span**2 / variance if variance > 1e-12 and 0 < share < 1 else score.units
    pull = quantile**2 / tosses
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return lowest + span * max(centre - margin, 0.0), lowest + span * min(centre + margin, 1.0)


def difference_interval(
    pairs: Sequence[Sequence[tuple[Jackknife, Jackknife]]], is_paired: bool = True
) -> tuple[float, tuple[float, float] | None]:
    """Return the first scores' mean gain, and its interval. `pairs` has a row per task and a pair per seed.

    It adds the chance in which examples were scored and, given two or more seeds, the chance in the seed.
    Sides that were not scored on the same examples each bring a chance of their own.
    """
    sources = []  # each is a variance, with its degrees of freedom
    for row in pairs:
        first, second = (np.mean([two[side].left_out for two in row], axis=0) for side in (0, 1))
        # Two runs that happen to differ alike on every example are still one example away from differing otherwise.
        least = 1 / row[0][0].units ** 2 if row[0][0].metric.is_fraction else 0.0
        for left_out in [first - second] if is_paired else [first, second]:
            sources.append((max(_variance(left_out), least) / len(pairs) ** 2, len(left_out) - 1))
    by_seed = np.mean([[_gain(a, b) for a, b in row] for row in pairs], axis=0)
    if len(by_seed) > 1:
        sources.append((by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
    difference, margin = float(by_seed.mean()), welch_margin(sources)
    if not math.isfinite(difference + margin):
        return difference, None
    furthest = max(row[0][0].metric.span for row in pairs)  # that two scores can be apart
    return difference, (max(difference - margin, -furthest), min(difference + margin, furthest))


def _gain(better: Jackknife, worse: Jackknife) -> float:
    """Return by how much the first score is the better one. A lower error is better."""
    return better.metric.sign * (better.value - worse.value)


def welch_margin(sources: Sequence[tuple[float, int]]) -> float:
    """Return half the width of a t interval for a sum of variances, with the Welch-Satterthwaite degrees of freedom."""
    variance = sum(part for part, _ in sources)
    if variance == 0 or not math.isfinite(variance):
        return variance
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in sources)
    return float(stdtrit(freedom, 0.975) * math.sqrt(variance))


def _variance(left_out: np.ndarray) -> float:
    return float((len(left_out) - 1) * left_out.var()) if len(left_out) > 1 else math.nan


def _number_units(examples: Sequence[Example]) -> np.ndarray:
    """Give examples with the same first text the same number. Content decides, so the order of rows plays no part."""
    keys = [example.texts[0] for example in examples]
    if len(set(keys)) < _FEWEST_SHARED_TEXTS:  # one prompt, such as "Which is right?", ties no rows together
        keys = [repr((example.texts, example.choices)) for example in examples]
    digests = [hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16] for key in keys]
    return np.unique(digests, return_inverse=True)[1]
