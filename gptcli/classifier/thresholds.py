"""Decision thresholds, and the scores of a classifier's probabilities: AUC, calibration."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.errors import UsageError
from gptcli.results import ConfidenceBin, Score, ThresholdScore
from gptcli.scoring.predictions import Prediction, Predictions, label_set
from gptcli.system.files import replacing

log = logging.getLogger(__name__)

ABSTAIN = -1  # in place of a class, where the model is less confident than the threshold
_THRESHOLDS, _MIN_CONFIDENCES = (0.1, 0.3, 0.5, 0.7, 0.9), (0.5, 0.7, 0.9, 0.95)
_BIN_EDGES = (0, 0.5, 0.7, 0.85, 0.95, 1)
_MAX_CURVES = 10


def is_binary(task: Task) -> bool:
    """Tell whether each label is one decision, yes or no, as it is with two classes or with sets of labels."""
    return task.is_multi_label or len(task.labels) == 2


def check_threshold(task: Task, threshold: float | None) -> None:
    """Refuse a threshold that cannot apply, and otherwise say what it does."""
    if threshold is None:
        return
    if task.regression or not 0 <= threshold <= 1:
        raise UsageError("--threshold is a probability from 0 to 1. A model that predicts a number takes none.")
    if is_binary(task):
        label = "A label" if task.is_multi_label else f'The class "{task.labels[1]}"'
        log.info(f"{label} is predicted where its probability is at least {threshold:g}.")


def apply_threshold(task: Task, predictions: Predictions, threshold: float | None, scope: float | None) -> Predictions:
    """Decide by the probability `threshold`, and abstain on texts under the out-of-scope threshold `scope`."""
    if threshold is None:
        return predictions
    return replace(predictions, answers=[_decide(task, answer, threshold, scope) for answer in predictions.answers])


def _decide(task: Task, answer: Prediction, threshold: float, scope: float | None) -> Prediction:
    if task.is_multi_label:
        return label_set(answer.probabilities, threshold)
    if answer.is_out_of_scope(scope):
        return answer._replace(value=ABSTAIN)
    if len(task.labels) == 2:
        chosen = int(answer.probabilities[1] >= threshold)
        return answer._replace(value=chosen, confidence=answer.probabilities[chosen])
    return answer if max(answer.probabilities) >= threshold else answer._replace(value=ABSTAIN)


def with_confidence(score: Score, task: Task, split: Split, predictions: Predictions, scope: float | None) -> Score:
    """Add the AUC, thresholds and calibration to the score of a task on a user's file. Any other stays as it is.

    As `--threshold` does, the table of thresholds leaves rows under the out-of-scope threshold `scope` unanswered.
    """
    if task.layout is None or task.regression or not split.is_labelled or not split.examples:
        return score
    confidences = np.array(predictions.confidences)
    is_right = np.array([e.label == value for e, value in zip(split.examples, predictions.values, strict=True)])
    bins = _confidence_bins(confidences, is_right)
    error = sum(one.examples * abs(one.confidence - one.accuracy) for one in bins) / len(confidences)
    kept = np.array([not answer.is_out_of_scope(scope) for answer in predictions.answers])
    if is_binary(task):
        truth, probabilities = _by_label(task, split, predictions)
        auc = _auc(truth, probabilities) if task.is_multi_label else _auc(truth[1:], probabilities[1:])
        truth, probabilities = truth[:, kept], probabilities[:, kept]
        thresholds = [row for at in _THRESHOLDS for row in _at_threshold(task, truth, probabilities, at)]
    else:
        auc = None
        thresholds = [_counted(at, None, kept & (confidences >= at), is_right, len(kept)) for at in _MIN_CONFIDENCES]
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
    """Draw a curve for each of the commonest labels, as a PNG. The task must be `is_binary`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from sklearn.metrics import precision_recall_curve

    truth, probabilities = _by_label(task, split, predictions)
    counts = truth.sum(axis=1)
    shown = [number for number in np.argsort(-counts, kind="stable") if counts[number]][:_MAX_CURVES]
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
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            figure.savefig(scratch, format="png")
