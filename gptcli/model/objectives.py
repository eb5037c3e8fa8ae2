"""The paper's three objectives. It maximises log-likelihoods; these are their negatives, which training minimises.

Axes: B sequences or examples, L length, V vocabulary.
"""

import torch.nn.functional as F
from torch import Tensor

NOT_PREDICTED = -100  # in place of a token, as in Transformers


def language_model_loss(logits: Tensor, next_tokens: Tensor) -> Tensor:
    """L1 = Σ log P(ui | ui-k … ui-1) (Eq. 1), as a mean over tokens. `logits` are (…, V), and `next_tokens` (…).

    A kernel in fast/lm_loss.py replaces this and `auxiliary_loss`. If you change either, train with
    `--set kernels=false`.
    """
    return F.cross_entropy(logits.flatten(0, -2).float(), next_tokens.flatten(), ignore_index=NOT_PREDICTED)


def task_loss(logits: Tensor, labels: Tensor, problem_type: str | None = None, weights: Tensor | None = None) -> Tensor:
    """L2 = Σ log P(y | x1 … xm) (Eq. 4), as a mean over examples. `logits` are (B, classes).

    The paper has one class for each example. Regression uses the squared error, and multi-label classification a
    binary loss for each label. `weights` make the examples of rare classes count for more.
    """
    if problem_type == "regression":
        return F.mse_loss(logits, labels.view_as(logits).to(logits.dtype))
    if problem_type == "multi_label_classification":
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), pos_weight=weights)
    return F.cross_entropy(logits, labels, weights, reduction="none").mean()


def auxiliary_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    """L1 on a task's own text. It is averaged within each sequence first, so long ones do not outweigh short ones."""
    predictions = logits[:, :-1].transpose(1, 2).float()  # (B, V, L - 1)
    targets = tokens[:, 1:]  # (B, L - 1)
    token_losses = F.cross_entropy(predictions, targets, ignore_index=NOT_PREDICTED, reduction="none")
    predicted = (targets != NOT_PREDICTED).sum(dim=1)
    return (token_losses.sum(dim=1) / predicted.clamp_min(1)).mean()


def finetuning_loss(l2: Tensor, l1: Tensor, lm_coef: float) -> Tensor:
    """L3 = L2 + λ·L1 (Eq. 5). The paper's λ is 0.5."""
    return l2 + lm_coef * l1
