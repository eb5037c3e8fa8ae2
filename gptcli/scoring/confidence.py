"""What a classifier's probabilities are worth: its AUC, its calibration, and what a threshold would do."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.errors import UsageError
from gptcli.results import ConfidenceBin, Score, ThresholdScore
from gptcli.scoring.predictions import Answer, Predictions

NO_ANSWER = -1  # in place of a class, where the model is less confident than the threshold
_THRESHOLDS, _LEAST_CONFIDENCES = (0.1, 0.3, 0.5, 0.7, 0.9), (0.5, 0.7, 0.9, 0.95)
_BIN_EDGES = (0, 0.5, 0.7, 0.85, 0.95, 1)
_MOST_CURVES = 10


def is_yes_or_no(task: Task) -> bool:
    """Tell whether each label is one decision, yes or no, as it is with two classes or with sets of labels."""
    return task.is_multi_label or len(task.labels) == 2


def check_threshold(task: Task, threshold: float | None) -> None:
    if threshold is not None and task.regression:
        raise UsageError("A model that predicts a number has no probabilities, so it takes no --threshold.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold is a probability from 0 to 1, such as 0.9, and not {threshold:g}.")


def threshold_in_words(task: Task, threshold: float) -> str:
    if task.is_multi_label:
        return f"A label applies where its probability is at least {threshold:g}."
    if len(task.labels) == 2:
        first, second = task.labels
        return f'Predicting "{second}" where its probability is at least {threshold:g}, and "{first}" elsewhere.'
    return f"A prediction whose confidence is under {threshold:g} is left empty."


def apply_threshold(task: Task, predictions: Predictions, threshold: float | None) -> Predictions:
    if threshold is None:
        return predictions
    return replace(predictions, answers=[_decide(task, answer, threshold) for answer in predictions.answers])


def _decide(task: Task, answer: Answer, threshold: float) -> Answer:
    probabilities = answer.probabilities
    if task.is_multi_label:
        applies = tuple(int(p >= threshold) for p in probabilities)
        return Answer(applies, min(p if p >= threshold else 1 - p for p in probabilities), probabilities)
    if len(task.labels) == 2:
        chosen = int(probabilities[1] >= threshold)
        return Answer(chosen, probabilities[chosen], probabilities)
    return answer if max(probabilities) >= threshold else answer._replace(value=NO_ANSWER)


def with_confidence(score: Score, task: Task, split: Split, predictions: Predictions) -> Score:
    """Add the AUC, thresholds and calibration to the score of a task on a user's file. Any other stays as it is."""
    if task.layout is None or task.regression or not split.is_labelled:
        return score
    confidences = np.array(predictions.confidences)
    is_right = np.array([e.label == value for e, value in zip(split.examples, predictions.values, strict=True)])
    bins = _confidence_bins(confidences, is_right)
    error = sum(one.examples * abs(one.confidence - one.accuracy) for one in bins) / len(confidences)
    if is_yes_or_no(task):
        truth, probabilities = _by_label(task, split, predictions)
        auc = _auc(truth, probabilities) if task.is_multi_label else _auc(truth[1:], probabilities[1:])
        thresholds = [row for at in _THRESHOLDS for row in _at_threshold(task, truth, probabilities, at)]
    else:
        auc = None
        thresholds = [_counted(at, None, confidences >= at, is_right, len(is_right)) for at in _LEAST_CONFIDENCES]
    added = {"auc": auc, "thresholds": thresholds, "confidence_bins": bins, "calibration_error": error}
    return score.model_copy(update=added)


def _confidence_bins(confidences: np.ndarray, is_right: np.ndarray) -> list[ConfidenceBin]:
    numbers = np.digitize(confidences, _BIN_EDGES[1:-1])
    bins = []
    for number in np.unique(numbers):
        inside = numbers == number
        means = {"confidence": confidences[inside].mean(), "accuracy": is_right[inside].mean()}
        bins.append(ConfidenceBin(low=_BIN_EDGES[number], high=_BIN_EDGES[number + 1], examples=inside.sum(), **means))
    return bins


def _by_label(task: Task, split: Split, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each label applies, and its probability. Both are (labels, examples)."""
    labels = np.array([example.label for example in split.examples])
    truth = labels.T == 1 if task.is_multi_label else np.array([labels == 0, labels == 1])
    return truth, np.array([answer.probabilities for answer in predictions.answers]).T


def _auc(truth: np.ndarray, probabilities: np.ndarray) -> float | None:
    """A label that all of the examples have, or none of them, has no AUC."""
    from sklearn.metrics import roc_auc_score

    each = [roc_auc_score(has, p) for has, p in zip(truth, probabilities, strict=True) if has.any() and not has.all()]
    return float(np.mean(each)) if each else None


def _at_threshold(task: Task, truth: np.ndarray, probabilities: np.ndarray, at: float) -> list[ThresholdScore]:
    if task.is_multi_label:
        return [_counted(at, None, probabilities >= at, truth, truth.sum())]
    is_second = probabilities[1] >= at
    return [
        _counted(at, task.labels[1], is_second, truth[1], truth[1].sum()),
        _counted(at, task.labels[0], ~is_second, truth[0], truth[0].sum()),
    ]


def _counted(at: float, label: str | None, chosen: np.ndarray, is_right: np.ndarray, wanted: int) -> ThresholdScore:
    hits, predicted = (chosen & is_right).sum(), chosen.sum()
    precision = hits / predicted if predicted else None
    recall = hits / wanted if wanted else None
    return ThresholdScore(threshold=at, label=label, precision=precision, recall=recall, predicted=predicted)


def draw_precision_recall(task: Task, split: Split, predictions: Predictions, path: Path) -> None:
    """Draw a curve for each of the commonest labels, as a PNG. The task must be `is_yes_or_no`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from sklearn.metrics import precision_recall_curve

    truth, probabilities = _by_label(task, split, predictions)
    counts = truth.sum(axis=1)
    shown = [number for number in np.argsort(-counts, kind="stable") if counts[number]][:_MOST_CURVES]
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(7.5, 4.5), dpi=130, layout="constrained")
        axes = figure.subplots()
        curves, names = [], []
        for number in shown:
            precision, recall, _ = precision_recall_curve(truth[number], probabilities[number])
            curves += axes.step(recall, precision, where="post")
            names.append(f"{task.labels[number][:24]} ({counts[number]:,})")
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
        axes.set_title(f"{task.display_name}: {split.name}, {len(split.examples):,} examples")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(curves, names, title="Label (examples)", loc="outside right center", frameon=False)
        figure.savefig(path, format="png")
