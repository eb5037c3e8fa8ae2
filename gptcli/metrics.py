"""What each metric is: its formula, which way is better, its range, and how it is shown.

The formulas are in NumPy because an interval calls one a hundred times, and scikit-learn checks its input in each.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def _accuracy(truth: np.ndarray, guess: np.ndarray) -> float:
    return float(np.mean(truth == guess))


def _counts(truth: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return, for each class, how often it was rightly predicted, was predicted, and was true."""
    truth, guess = truth.astype(int), guess.astype(int)
    if truth.ndim == 2:  # a 0 or 1 for each label
        return (truth * guess).sum(0), guess.sum(0), truth.sum(0)
    size = max(truth.max(), guess.max(), 1) + 1
    return tuple(np.bincount(values, minlength=size).astype(float) for values in (truth[truth == guess], guess, truth))


def _f1(truth: np.ndarray, guess: np.ndarray) -> float:
    right, predicted, actual = _counts(truth, guess)
    return 2 * right[1] / max(predicted[1] + actual[1], 1)


def best_constant_f1(positives: int, examples: int) -> float:
    """Return the F1 of always predicting the positive class, which is the best constant however rare that class is."""
    return 2 * positives / (positives + examples)


def _f1_micro(truth: np.ndarray, guess: np.ndarray) -> float:
    right, predicted, actual = _counts(truth, guess)
    return 2 * right.sum() / max(predicted.sum() + actual.sum(), 1)


def _f1_macro(truth: np.ndarray, guess: np.ndarray) -> float:
    """As in scikit-learn, a class that nobody names is left out, while every label of a label set counts."""
    right, predicted, actual = _counts(truth, guess)
    each = 2 * right / np.maximum(predicted + actual, 1)
    return float(np.mean(each if truth.ndim == 2 else each[predicted + actual > 0]))


def _matthews(truth: np.ndarray, guess: np.ndarray) -> float:
    right, predicted, actual = _counts(truth, guess)
    total = len(truth)
    spread = math.sqrt((total**2 - predicted @ predicted) * (total**2 - actual @ actual))
    return (total * right.sum() - predicted @ actual) / spread if spread else 0.0


def _pearson(truth: np.ndarray, guess: np.ndarray) -> float:
    is_constant = np.ptp(truth) == 0 or np.ptp(guess) == 0
    return math.nan if is_constant else np.corrcoef(truth, guess)[0, 1]


def _spearman(truth: np.ndarray, guess: np.ndarray) -> float:
    return _pearson(_ranks(truth), _ranks(guess))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    in_order = np.sort(values)
    return (in_order.searchsorted(values, "left") + in_order.searchsorted(values, "right")) / 2


def _rmse(truth: np.ndarray, guess: np.ndarray) -> float:
    return math.sqrt(np.mean((truth - guess) ** 2))


def _bits_per_byte(sizes: np.ndarray, bits: np.ndarray) -> float:
    return bits.sum() / sizes.sum()


@dataclass(frozen=True)
class Metric:
    title: str
    formula: Callable[[np.ndarray, np.ndarray], float]  # of the truth and the guesses
    lowest: float = 0
    highest: float = 1
    sign: int = 1  # -1 where less is better
    scale: int = 100  # fractions are shown × 100, and anything else in its own unit
    digits: str = "z.1f"

    @property
    def is_fraction(self) -> bool:
        return self.scale == 100

    def format(self, value: float) -> str:
        return format(self.scale * value, self.digits)

    @property
    def span(self) -> float:
        return self.highest - self.lowest


METRICS = {
    "accuracy": Metric("accuracy", _accuracy),
    "f1": Metric("F1", _f1),
    "f1_micro": Metric("micro F1", _f1_micro),
    "f1_macro": Metric("macro F1", _f1_macro),
    "matthews_correlation": Metric("Matthews", _matthews, lowest=-1),
    "pearson": Metric("Pearson", _pearson, lowest=-1),
    "spearmanr": Metric("Spearman", _spearman, lowest=-1),
    "rmse": Metric("RMSE", _rmse, highest=math.inf, sign=-1, scale=1, digits=".4g"),
    "bits_per_byte": Metric("bits per byte", _bits_per_byte, highest=math.inf, sign=-1, scale=1, digits="z.3f"),
}
_ANY_FRACTION = Metric("score", _accuracy, lowest=-1)  # such as an average over tasks


def find_metric(name: str) -> Metric:
    """The name may end in a part of a split, as accuracy_matched does."""
    candidates = [known for known in METRICS if f"{name}_".startswith(f"{known}_")]
    return METRICS[max(candidates, key=len)] if candidates else _ANY_FRACTION


def compute(names: Sequence[str], predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float | None]:
    """Return each metric, or None where it is undefined. An item is a number or, for sets of labels, a row of them."""
    truth, guess = np.array(references, float), np.array(predictions, float)
    values = {name: float(METRICS[name].formula(truth, guess)) for name in names}
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
