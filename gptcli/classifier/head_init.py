"""Head initialisation: a linear head fitted in closed form to the frozen model's features, before the first step.

Each `…_head` function returns Wy, (outputs, C). `vectors`, (B, C), are the features, one row for each example.
`boost` is added to the bias: the logarithm of each class's weight in the loss.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.classifier.recipe import RECIPE

INITIAL_LOGIT_SCALE = RECIPE.head.initial_logit_scale


def classification_head(
    vectors: Tensor, labels: Tensor, names: Tensor, balanced: bool = False, boost: Tensor | float = 0
) -> Tensor:
    """Fit by linear discriminant analysis. `names`, (classes, C), are the label embeddings."""
    rows, spread = _standardised(vectors)
    names = _centred(names - names.mean(dim=0), vectors.mean(dim=0)) / spread
    counts = labels.bincount(minlength=len(names))
    prior = torch.zeros(len(names)) if balanced else (counts + 1).log() - (counts + 1).log().mean()

    # The logits are calibrated on out-of-fold predictions.
    fold = labels.argsort(stable=True).argsort() % RECIPE.head.folds  # which spreads each class over the folds
    unseen = torch.empty(len(rows), len(names))
    for is_left_out in (fold == number for number in range(RECIPE.head.folds)):
        weights, bias = _discriminant(rows[~is_left_out], labels[~is_left_out], names)
        unseen[is_left_out] = rows[is_left_out] @ weights.T + bias
    scale = _best_scale(unseen, prior, labels)

    weights, bias = _discriminant(rows, labels, names)
    return INITIAL_LOGIT_SCALE * _as_one_matrix(
        scale * weights / spread, scale * bias + prior + boost, vectors.mean(dim=0)
    )


def binary_head(vectors: Tensor, targets: Tensor, balanced: bool = False, boost: Tensor | float = 0) -> Tensor:
    """Fit by ridge regression on `targets`, (B, outputs) of 0 or 1. Platt scaling then turns that into log odds."""
    from sklearn.linear_model import LogisticRegression

    rows, spread = _standardised(vectors)
    base_rates = targets.float().mean(dim=0)
    influence = _solve(rows, rows)  # (B, C)
    weights = (targets - base_rates).T @ influence
    leverage = (influence * rows).sum(dim=1, keepdim=True) + 1 / len(rows)
    errors = targets - base_rates - rows @ weights.T
    unseen = targets - errors / (1 - leverage).clamp_min(1e-3)  # each row's value, had it been left out of the fit
    line = LogisticRegression(C=1000, class_weight="balanced" if balanced else None)
    if targets.min() == targets.max():  # as in a fold that lacks the only rows with a label
        slope, offset = 1.0, (2 * float(targets.max()) - 1) * math.log(targets.numel() + 1)
    else:
        line.fit(unseen.reshape(-1, 1), targets.flatten())
        slope, offset = max(line.coef_.item(), 1.0), line.intercept_.item()
    return INITIAL_LOGIT_SCALE * _as_one_matrix(
        slope * weights / spread, slope * base_rates + offset + boost, vectors.mean(dim=0)
    )


def regression_head(vectors: Tensor, targets: Tensor) -> Tensor:
    """Fit by ridge regression, to targets whose mean is 0."""
    rows, spread = _standardised(vectors)
    return _as_one_matrix(_solve(rows, targets[None] @ rows) / spread, torch.zeros(1), vectors.mean(dim=0))


def _standardised(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vectors centred and scaled to a mean squared length of 1, and what each column was divided by."""
    centred = _centred(vectors, vectors.mean(dim=0))
    spread = centred.std(dim=0, correction=0).clamp_min(1e-3 * float(vectors.abs().mean())) * vectors.shape[1] ** 0.5
    return centred / spread, spread


def _centred(vectors: Tensor, mean: Tensor) -> Tensor:
    """Centre by projecting out the mean. That is close to subtracting it, and a head without a bias can do it."""
    return vectors - torch.outer(vectors @ mean / mean.dot(mean), mean)


def _discriminant(rows: Tensor, labels: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
    """Return LDA's weights and bias. A label's embedding counts as one more row, which matters where rows are few."""
    members = F.one_hot(labels, len(names)).float()  # (B, classes)
    sums, counts = members.T @ rows, members.sum(dim=0)[:, None]
    centres = (sums + names) / (counts + 1)
    within_classes = rows - (sums / counts.clamp_min(1))[labels]
    weights = _solve(within_classes, centres)
    return weights, -0.5 * (weights * centres).sum(dim=1)


def _solve(rows: Tensor, wanted: Tensor) -> Tensor:
    scatter = rows.T @ rows + RECIPE.head.shrinkage * torch.eye(rows.shape[1])
    return torch.linalg.solve(scatter, wanted.T).T


def _best_scale(scores: Tensor, prior: Tensor, labels: Tensor) -> Tensor:
    """Return the scale with the lowest cross-entropy. Label smoothing keeps it finite if every prediction is right."""
    scales = torch.logspace(-2, 2, 81) / scores.std(dim=1).mean().clamp_min(1e-9)
    losses = [F.cross_entropy(scale * scores + prior, labels, label_smoothing=1 / len(labels)) for scale in scales]
    return scales[torch.stack(losses).argmin()]


def _as_one_matrix(weights: Tensor, bias: Tensor, mean: Tensor) -> Tensor:
    """Fold the centring and the bias into Wy. It has no bias, but h·mean / |mean|² is nearly 1, and can carry one."""
    return weights + torch.outer(bias - weights @ mean, mean / mean.dot(mean))
