"""The head's start in `--method prompt`: fitted to what the pretrained model makes of the texts, before any update.

Each function returns Wy, (outputs, C). `vectors`, (B, C), are what the head reads, one for each example.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_SHRINKAGE = 2.0  # added to the scatter of vectors whose mean squared length is 1
_FOLDS = 5


def head_for_classes(vectors: Tensor, labels: Tensor, names: Tensor, balanced: bool = False) -> Tensor:
    """Linear discriminant analysis. `names`, (classes, C), are the vectors of the classes' names, read as texts."""
    rows, spread = _standardised(vectors)
    names = (names - names.mean(dim=0)) / spread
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
    return _as_one_matrix(scale * weights / spread, scale * bias + prior, vectors.mean(dim=0))


def head_for_yes_or_no(vectors: Tensor, answers: Tensor, balanced: bool = False) -> Tensor:
    """`answers` are (B, outputs), each 0 or 1. Each output is two classes that have no names."""
    no_names = vectors.new_zeros(2, vectors.shape[1])
    heads = [head_for_classes(vectors, column, no_names, balanced) for column in answers.long().T]
    return torch.stack([yes - no for no, yes in heads])


def head_for_amounts(vectors: Tensor, targets: Tensor) -> Tensor:
    """Ridge regression, to targets of mean 0."""
    rows, spread = _standardised(vectors)
    return _as_one_matrix(_solve(rows, targets[None] @ rows) / spread, torch.zeros(1), vectors.mean(dim=0))


def head_from_words(vectors: Tensor, words: Tensor) -> Tensor:
    """With no labels at all: `words`, (classes, C), are the output embeddings of the classes' names."""
    words = words - words.mean(dim=0)
    spread = (vectors @ words.T).std(dim=0).clamp_min(1e-6)
    return _as_one_matrix(2 * words / spread[:, None], torch.zeros(len(words)), vectors.mean(dim=0))


def _standardised(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vectors centred and scaled to a mean squared length of 1, and what each column was divided by."""
    spread = vectors.std(dim=0, correction=0).clamp_min(1e-3 * float(vectors.abs().mean())) * vectors.shape[1] ** 0.5
    return (vectors - vectors.mean(dim=0)) / spread, spread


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
    """Return W with W·h ≈ weights·(h − mean) + bias. Wy has no bias, but h·mean / |mean|² is nearly 1 for every h."""
    return weights + torch.outer(bias - weights @ mean, mean / mean.dot(mean))
