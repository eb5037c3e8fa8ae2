"""The head's start in `--method prompt`: fitted to what the pretrained model makes of the texts, before any update.

Each `head_for` returns Wy, (outputs, C). `vectors`, (B, C), are what the head reads, one for each example.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SHRINKAGE = 20.0  # added to the scatter of vectors whose mean squared length is 1
_FOLDS = 5
_MODESTY = 0.5  # a head that is as sure as it could be leaves the layers little to learn
_SHARPNESS = 8.0  # from a cosine to a logit


def head_for_classes(vectors: Tensor, labels: Tensor, names: Tensor, balanced: bool = False) -> Tensor:
    """Linear discriminant analysis. `names`, (classes, C), are the vectors of the classes' names, read as texts."""
    rows, spread = _standardised(vectors)
    names = _centred(names - names.mean(dim=0), vectors.mean(dim=0)) / spread
    counts = labels.bincount(minlength=len(names))
    prior = torch.zeros(len(names)) if balanced else (counts + 1).log() - (counts + 1).log().mean()

    # The scores are scaled to be honest on rows that were left out of the fit.
    fold = labels.argsort(stable=True).argsort() % _FOLDS  # which spreads each class over the folds
    unseen = torch.empty(len(rows), len(names))
    for is_left_out in (fold == number for number in range(_FOLDS)):
        weights, bias = _discriminant(rows[~is_left_out], labels[~is_left_out], names)
        unseen[is_left_out] = rows[is_left_out] @ weights.T + bias
    scale = _best_scale(unseen, prior, labels)

    weights, bias = _discriminant(rows, labels, names)
    return _MODESTY * _as_one_matrix(scale * weights / spread, scale * bias + prior, vectors.mean(dim=0))


def head_for_yes_or_no(vectors: Tensor, answers: Tensor, balanced: bool = False) -> Tensor:
    """Ridge regression on `answers`, (B, outputs) of 0 or 1, turned into log odds by one line for all outputs."""
    from sklearn.linear_model import LogisticRegression

    rows, spread = _standardised(vectors)
    shares = answers.float().mean(dim=0)
    influence = _solve(rows, rows)  # (B, C)
    weights = (answers - shares).T @ influence
    leverage = (influence * rows).sum(dim=1, keepdim=True) + 1 / len(rows)
    errors = answers - shares - rows @ weights.T
    unseen = answers - errors / (1 - leverage).clamp_min(1e-3)  # each row's value, had it been left out of the fit
    line = LogisticRegression(C=1000, class_weight="balanced" if balanced else None)
    line.fit(unseen.reshape(-1, 1), answers.flatten())
    slope, offset = max(line.coef_.item(), 1.0), line.intercept_.item()
    return _MODESTY * _as_one_matrix(slope * weights / spread, slope * shares + offset, vectors.mean(dim=0))


def head_for_amounts(vectors: Tensor, targets: Tensor) -> Tensor:
    """Ridge regression, to targets of mean 0."""
    rows, spread = _standardised(vectors)
    return _as_one_matrix(_solve(rows, targets[None] @ rows) / spread, torch.zeros(1), vectors.mean(dim=0))


def likeness_to_names(vectors: Tensor, names: Tensor) -> Tensor:
    """With no labelled rows there is nothing to fit. Return logits: each cosine with a name, seen from their mean."""
    centre = names.mean(dim=0)
    return _SHARPNESS * F.normalize(vectors - centre) @ F.normalize(names - centre).T


def _standardised(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vectors centred and scaled to a mean squared length of 1, and what each column was divided by."""
    centred = _centred(vectors, vectors.mean(dim=0))
    spread = centred.std(dim=0, correction=0).clamp_min(1e-3 * float(vectors.abs().mean())) * vectors.shape[1] ** 0.5
    return centred / spread, spread


def _centred(vectors: Tensor, mean: Tensor) -> Tensor:
    """Take out each vector's part along the mean. That is nearly the mean itself, and a matrix alone can do it."""
    return vectors - torch.outer(vectors @ mean / mean.dot(mean), mean)


def _discriminant(rows: Tensor, labels: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
    """A class's name counts as one more of its rows: it matters where they are few, and fades where they are many."""
    members = F.one_hot(labels, len(names)).float()  # (B, classes)
    sums, counts = members.T @ rows, members.sum(dim=0)[:, None]
    centres = (sums + names) / (counts + 1)
    within_classes = rows - (sums / counts.clamp_min(1))[labels]
    weights = _solve(within_classes, centres)
    return weights, -0.5 * (weights * centres).sum(dim=1)


def _solve(rows: Tensor, wanted: Tensor) -> Tensor:
    scatter = rows.T @ rows + _SHRINKAGE * torch.eye(rows.shape[1])
    return torch.linalg.solve(scatter, wanted.T).T


def _best_scale(scores: Tensor, prior: Tensor, labels: Tensor) -> Tensor:
    """Smoothing the labels keeps it finite if every answer is right."""
    scales = torch.logspace(-2, 2, 81) / scores.std(dim=1).mean().clamp_min(1e-9)
    losses = [F.cross_entropy(scale * scores + prior, labels, label_smoothing=1 / len(labels)) for scale in scales]
    return scales[torch.stack(losses).argmin()]


def _as_one_matrix(weights: Tensor, bias: Tensor, mean: Tensor) -> Tensor:
    """Fold in the centring and the bias. Wy has none, but h·mean / |mean|² is nearly 1 for every h, and carries it."""
    return weights + torch.outer(bias - weights @ mean, mean / mean.dot(mean))
