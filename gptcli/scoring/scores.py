"""Predictions to a score, with all that is needed to judge it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.metrics import compute
from gptcli.results import ClassScore, Metrics, Score, mean_of_all
from gptcli.scoring.intervals import jackknife, score_interval


def score_predictions(task: Task, split: Split, predictions: Sequence[Any], truncated: int = 0) -> Score:
    known = {"task": task.name, "split": split.name, "examples": len(split.examples), "split_examples": split.total}
    known["overlap"] = split.overlap
    if not split.examples:
        return Score.model_validate(known | {"metrics": dict.fromkeys(task.metrics)})
    if not split.is_labelled:
        return Score.model_validate(known | {"metrics": {}, "truncated": truncated})
    truth: list[Any] = [example.label for example in split.examples]
    commonest = sum(truth) / len(truth) if task.regression else max(sorted(set(truth)), key=Counter(truth).__getitem__)
    parts = _parts(task, split, predictions)
    details = {
        "metrics": metrics_of(task, split, predictions),
        "interval": score_interval(jackknife(task, split.examples, predictions)),
        "part_intervals": {
            f"{task.metrics[0]}_{part}": score_interval(jackknife(task, *parts[part])) for part in parts
        },
        "metric_examples": {f"{name}_{part}": len(parts[part][0]) for part in parts for name in task.metrics},
        "baseline": metrics_of(task, split, [commonest] * len(truth)),
        "paper": _paper_scores(task, split),
        "truncated": truncated,
        "predicts_one_class": len(set(predictions)) == 1 and len(predictions) > 1,
    }
    by_class = _by_class(task.labels, truth, predictions) if task.labels else {}
    return Score.model_validate(known | details | by_class)


def _paper_scores(task: Task, split: Split) -> dict[str, float]:
    """A split that is one part, such as test_middle, stands beside the paper's score for that part."""
    suffix = next((f"_{part}" for part in task.parts if split.name.endswith(f"_{part}")), "")
    return {name.removesuffix(suffix): value for name, value in task.paper.items() if name.endswith(suffix)}


def metrics_of(task: Task, split: Split, predictions: Sequence[Any]) -> Metrics:
    truth = [example.label for example in split.examples]
    by_part = {}
    for part, (examples, guesses) in _parts(task, split, predictions).items():
        by_part[part] = compute(task.metrics, guesses, [example.label for example in examples])
    if by_part and task.whole == "mean":
        whole = {name: mean_of_all([values[name] for values in by_part.values()]) for name in task.metrics}
    else:
        whole = compute(task.metrics, predictions, truth)
    return whole | {f"{name}_{part}": value for part, values in by_part.items() for name, value in values.items()}


def _parts(task: Task, split: Split, predictions: Sequence[Any]) -> dict[str, tuple[list[Example], list[Any]]]:
    """Return the examples and predictions of each part that the split has, such as RACE's middle and high."""
    parts = {}
    for part in task.parts:
        if rows := [number for number, example in enumerate(split.examples) if example.part == part]:
            parts[part] = [split.examples[row] for row in rows], [predictions[row] for row in rows]
    return parts


def _by_class(labels: list[str], truth: Sequence[Any], predictions: Sequence[Any]) -> dict[str, object]:
    is_set = isinstance(truth[0], tuple)
    actual, predicted = (np.array(one) if is_set else np.eye(len(labels))[list(one)] for one in (truth, predictions))
    classes, counts = [], zip((actual * predicted).sum(0), predicted.sum(0), actual.sum(0), strict=True)
    for label, (hits, guesses, rows) in zip(labels, counts, strict=True):
        precision, recall, f1 = (hits / total if total else None for total in (guesses, rows, (guesses + rows) / 2))
        classes.append(ClassScore(label=label, precision=precision, recall=recall, f1=f1, examples=rows))
    return {"classes": classes, "confusion": [] if is_set else (actual.T @ predicted).astype(int).tolist()}
