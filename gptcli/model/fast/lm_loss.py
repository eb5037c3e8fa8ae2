"""The language-model loss kernel, which replaces L1. It works on slices of tokens, so the whole logits never exist.

Axes: T predicted tokens, C width, V vocabulary.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gptcli.model.backbone import GptcliModel
from gptcli.model.fast.batch import Targets

# A smaller slice spends its time adding up the embeddings' gradient.
_CPU_SLICE_TOKENS, _GPU_SLICE_BYTES = 1024, 2**31
_GPU_BYTES_PER_LOGIT = 10  # the logit in low precision, and two copies in fp32
_ROWS_IN_CACHE = 2048
_PLAIN_SLICE = 512
_ROW_MULTIPLE = {"cuda": 64}  # its fast kernels need sizes that 8 divides, and no GPT vocabulary has one
_tables: ContextVar[dict[tuple[int, torch.dtype], Tensor] | None] = ContextVar("tables", default=None)


def _slice_tokens(vocab_size: int, device: torch.device) -> int:
    return _CPU_SLICE_TOKENS if device.type == "cpu" else _GPU_SLICE_BYTES // (_GPU_BYTES_PER_LOGIT * vocab_size)


def logits_bytes(tokens: int, vocab_size: int, device: torch.device) -> int:
    """Return the most memory that the logits of a pass take at any moment."""
    bytes_each = 4 if device.type == "cpu" else _GPU_BYTES_PER_LOGIT  # a CPU's softmax works in place
    return min(tokens, _slice_tokens(vocab_size, device)) * vocab_size * bytes_each


def _slices(hidden: Tensor, vocab_size: int) -> list[slice]:
    count = math.ceil(len(hidden) / _slice_tokens(vocab_size, hidden.device))
    return [slice(len(hidden) * number // count, len(hidden) * (number + 1) // count) for number in range(count)]


def _logits(hidden: Tensor, table: Tensor, vocab_size: int) -> Tensor:
    logits = hidden.to(table.dtype) @ table.T
    logits[:, vocab_size:] = -torch.inf  # the table's spare rows
    return logits


class WeightedCrossEntropy(torch.autograd.Function):
    """Cross-entropy that computes its gradient in the forward pass, slice by slice, and so stores no logits.

    It returns Σ weight · -log P(target), from hidden states (T, C) and the output embeddings (V, C).
    The gradient of -log P(target) by the logits is the probabilities, less 1 at the target: `errors` below.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, embeddings: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        table = output_table(embeddings)  # (V, C)
        in_place = hidden.device.type == "cpu" and table.dtype != torch.float16  # fp16 cannot hold small probabilities
        norm = weights.norm()  # dividing by it keeps fp16 products in range
        loss, grad_hidden, grad_table = weights.new_zeros(()), torch.empty_like(hidden), None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _slices(hidden, len(embeddings)):
                weight = weights[rows, None]
                # Plain indexing, because on a CPU `scatter_` first copies all of a bf16 tensor to fp32.
                at_target = (torch.arange(len(weight), device=hidden.device), targets[rows])
                probs = _logits(hidden[rows], table, len(embeddings))
                probs = torch.softmax(probs, -1, out=probs) if in_place else probs.softmax(-1, dtype=torch.float32)
                right = probs[at_target]
                loss -= right.float().clamp_min(torch.finfo(torch.float32).tiny).log() @ weights[rows]
                errors = probs.index_put_(at_target, right - 1).to(table.dtype)  # the gradient of the logits
                grad_hidden[rows] = (errors @ table) * weight
                if ctx.needs_input_grad[1]:
                    part = errors.T @ (hidden[rows] * (weight / norm)).to(table.dtype)
                    grad_table = part if grad_table is None else _add(grad_table.float(), part)
                del probs, errors  # so that the next slice takes their place
        grad_table = None if grad_table is None else grad_table[: len(embeddings)]
        ctx.save_for_backward(grad_hidden, grad_table, norm)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        grad_hidden, grad_table, norm = ctx.saved_tensors
        if grad_table is not None:
            grad_table = grad_table.float().mul_(grad * norm)
        return grad_hidden * grad, grad_table, None, None


def _add(total: Tensor, part: Tensor) -> Tensor:
    step = _ROWS_IN_CACHE if total.device.type == "cpu" else len(total)  # a CPU first makes an fp32 copy of `part`
    for total_rows, part_rows in zip(total.split(step), part.split(step), strict=True):
        total_rows.add_(part_rows)
    return total


def l1_kernel(backbone: GptcliModel, hidden: Tensor, targets: Targets) -> Tensor:
    """Return a micro-batch's part of the step's L1, from the hidden states of all its tokens."""
    assert targets.weights is not None
    if not backbone.has_plain_logits:
        return -(target_log_probs(backbone, hidden, targets) * targets.weights).sum()
    embeddings = backbone.output_layer().weight
    return WeightedCrossEntropy.apply(targets.select(hidden), embeddings, targets.tokens, targets.weights)


def target_log_probs(backbone: GptcliModel, hidden: Tensor, targets: Targets) -> Tensor:
    hidden = targets.select(hidden)
    if backbone.has_plain_logits and backbone.config.kernels:
        return log_probs(hidden, backbone.output_layer().weight, targets.tokens)

    def of_slice(hidden: Tensor, tokens: Tensor) -> Tensor:
        return -F.cross_entropy(backbone.logits(hidden).float(), tokens, reduction="none")

    # Logits with a bias or a cap are made a slice at a time too, and again for the backward pass.
    slices = zip(hidden.split(_PLAIN_SLICE), targets.tokens.split(_PLAIN_SLICE), strict=True)
    return torch.cat([checkpoint(of_slice, *rows, use_reentrant=False) for rows in slices])


@torch.no_grad()
def log_probs(hidden: Tensor, embeddings: Tensor, targets: Tensor) -> Tensor:
    """Return log P(target) for each token, (T,), normalised in fp32."""
    table = output_table(embeddings)
    step = 64 if hidden.device.type == "cpu" else len(hidden)  # the fp32 copy of a few rows stays in the cache
    results = []
    for rows in _slices(hidden, len(embeddings)):
        logits = _logits(hidden[rows], table, len(embeddings))
        for some_logits, target in zip(logits.split(step), targets[rows, None].split(step), strict=True):
            results.append(some_logits.float().log_softmax(-1).gather(1, target)[:, 0])
    return torch.cat(results)


@contextmanager
def weights_unchanged(device: torch.device) -> Iterator[None]:
    """Cache the low-precision copies of weights inside the block, in which no weight may change."""
    token = _tables.set({})
    try:
        with torch.autocast(device.type, enabled=False):  # autocast keeps its casts until the outermost block ends
            yield
    finally:
        _tables.reset(token)


def output_table(embeddings: Tensor) -> Tensor:
    """Return the output embeddings in the autocast precision, for use in a softmax but not for raw logits.

    In low precision the mean row is taken out, which changes no probability and no gradient. GPT-2's logits lie
    around -100, where bf16 counts in steps of 0.5; centred, they lie around 0. On a GPU, rows of zeros follow.
    """
    device, rows = embeddings.device.type, len(embeddings)
    is_cast, spare_rows = torch.is_autocast_enabled(device), -rows % _ROW_MULTIPLE.get(device, 1)
    if not is_cast and not spare_rows:
        return embeddings.detach()
    dtype = torch.get_autocast_dtype(device) if is_cast else embeddings.dtype
    tables = {} if (cached := _tables.get()) is None else cached
    key = (id(embeddings), dtype)
    if key not in tables:
        embeddings = embeddings.detach()
        mean = embeddings.mean(0)
        table = tables[key] = embeddings.new_empty(rows + spare_rows, embeddings.shape[1], dtype=dtype)
        table[rows:] = 0
        step = _ROWS_IN_CACHE if device == "cpu" else rows
        for cast, some in zip(table[:rows].split(step), embeddings.split(step), strict=True):
            torch.sub(some, mean, out=cast)
    return tables[key]
