"""Blend the classifier with the n-gram baseline where that is the better model, as in an unfamiliar language."""

import logging
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.classifier.baseline import BagOfWords, fit_ridge
from gptcli.classifier.head_init import INITIAL_LOGIT_SCALE, binary_head, classification_head
from gptcli.classifier.recipe import RECIPE
from gptcli.data.tasks.duplicates import near_duplicate_groups
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.holdout import fold_numbers
from gptcli.data.tasks.recipe import Task

log = logging.getLogger(__name__)

_MAX_ROWS = 2_000  # enough to choose two weights


def out_of_fold_scores(task: Task, examples: Sequence[Example], fit: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Cross-validate a cheap model. `fit` takes the indices to train on and those to score, and returns the scores."""
    groups = near_duplicate_groups(examples, task.format)
    folds = torch.tensor(fold_numbers(examples, groups, task, min(RECIPE.head.folds, len(set(groups)))))
    scores, indices = torch.zeros(len(examples), len(task.labels)), torch.arange(len(examples))
    for fold in folds.unique() if folds.any() else ():
        scores[folds == fold] = fit(indices[folds != fold], indices[folds == fold]).float()
    return scores


def probe_logits(task: Task, vectors: Tensor, labels: Tensor, names: Tensor, others: Tensor) -> Tensor:
    """Fit a head to frozen features, and return its calibrated logits for the `others`."""
    head = binary_head(vectors, labels) if task.is_multi_label else classification_head(vectors, labels, names)
    return others @ head.T / INITIAL_LOGIT_SCALE


def choose_blend(task: Task, examples: list[Example], vectors: Tensor, names: Tensor) -> np.ndarray | None:
    """Return the weights of the model's logits and of the n-gram scores, or None if the model is better alone.

    Both are cross-validated on the training rows, the model by a head on its frozen features, `vectors`.
    """
    every = -(-len(examples) // _MAX_ROWS)
    examples, vectors = examples[::every], vectors[::every]
    labels, baseline = torch.tensor([example.label for example in examples]), BagOfWords(task, examples)
    features, targets = baseline.features(examples), baseline.targets(examples)

    def fit_ngrams(train: Tensor, scored: Tensor) -> Tensor:
        weights, bias = fit_ridge(features[train.numpy()], targets[train.numpy()])
        return torch.from_numpy(features[scored.numpy()] @ weights + bias)

    logits = out_of_fold_scores(
        task, examples, lambda a, b: probe_logits(task, vectors[a], labels[a], names, vectors[b])
    )
    scores = out_of_fold_scores(task, examples, fit_ngrams)
    ours, theirs = _quality(logits, labels), _quality(scores, labels)
    if theirs <= ours + RECIPE.min_lead_of_ngrams:
        return None
    log.info(f"In cross-validation n-grams score {theirs:.1%} and the frozen model {ours:.1%}, so the two are blended.")
    loss = F.binary_cross_entropy_with_logits if task.is_multi_label else F.cross_entropy
    truth = labels.float() if task.is_multi_label else labels
    grid = product(np.linspace(0, 1, 11), np.geomspace(0.5, 10, 20))
    return np.array(min(grid, key=lambda weights: float(loss(weights[0] * logits + weights[1] * scores, truth))))


def _quality(scores: Tensor, labels: Tensor) -> float:
    """Return the accuracy, or for sets of labels the micro F1."""
    if labels.ndim == 1:
        return float((scores.argmax(dim=1) == labels).float().mean())
    return float(2 * ((scores > 0) * labels).sum() / ((scores > 0).sum() + labels.sum()).clamp_min(1))
