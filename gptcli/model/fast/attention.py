"""The kernel that stands in for `attention` in transformer.py, and its use on a flat batch.

SDPA's fused kernels serve GPUs, and CPUs when scoring. To train on a CPU, SDPA with dropout would fall back to fp32
and the full square of scores. There, bands of queries meet only the keys before them, with a hand-written backward.

Axes: N tokens, R rows, H heads, L length, D the width of a head, Q the queries of a band, E the keys up to its end.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptcli.model.fast.batch import FlatBatch
from gptcli.model.fast.dropout import keep_mask, keep_scale

_BAND = 128
# Not cuDNN, which builds a plan for every new shape, and flat batches bring new ones in every update.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.compiler.disable  # it is one kernel already, and has new shapes in every batch
def flat_attention(batch: FlatBatch, rate: float, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Map queries, keys and values, each (N, H, D), to the mixed values, one group of rows at a time."""
    mixed = []
    for group, q, k, v in zip(batch.groups, *map(batch.to_rows, (queries, keys, values)), strict=True):
        if group.shared:  # as from a cache, each row gets the keys and values of the prompt's start
            k = torch.cat([keys[: group.shared].expand(group.rows, -1, -1, -1), k], dim=1)
            v = torch.cat([values[: group.shared].expand(group.rows, -1, -1, -1), v], dim=1)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mixed.append(attention_kernel(q, k, v, group.mask, rate).transpose(1, 2))
    return batch.from_rows(mixed)


def attention_kernel(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, rate: float) -> Tensor:
    """All are (R, H, L, D). `visible`, (R, 1, L, L), is at least causal, and None is just that.

    Keys and values may have fewer heads, each of which serves several of the queries', and may begin earlier.
    """
    is_cpu = queries.device.type == "cpu"
    is_banded = is_cpu and values.requires_grad and keys.shape[2] == queries.shape[2]
    is_grouped = keys.shape[1] < queries.shape[1]
    if is_grouped and (is_banded or not is_cpu):  # only the CPU's fused kernel takes both fewer heads and a mask
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    if is_banded:
        if values.dtype == torch.float16:  # scores can pass its largest number, so fused kernels hold them in fp32 too
            with torch.autocast("cpu", enabled=False):
                return attention_kernel(queries.float(), keys.float(), values.float(), visible, rate).half()
        return _BandedAttention.apply(queries, keys, values, visible, rate)
    if queries.device.type == "mps" and rate and not (queries.requires_grad or values.requires_grad):
        with torch.enable_grad():  # a frozen layer: MPS has dropout only in the kernel that it takes for a gradient
            return attention_kernel(queries, keys, values.detach().requires_grad_(), visible, rate).detach()
    with sdpa_kernel(_BACKENDS):
        options = {"is_causal": visible is None, "enable_gqa": is_grouped and is_cpu}
        return F.scaled_dot_product_attention(queries, keys, values, visible, rate, **options)


def _bands(length: int) -> list[tuple[int, int]]:
    count = -(-length // _BAND)
    size = -(-length // (16 * count)) * 16
    return [(start, min(start + size, length)) for start in range(0, length, size)]


def _stacked(x: Tensor) -> Tensor:
    return x.contiguous().flatten(0, 1)  # (R, H, L, D) to (R·H, L, D)


def _zeros_by_token(like: Tensor) -> Tensor:
    """Return (R, H, L, D) with each token's heads side by side in memory, as a flat batch wants them."""
    return torch.zeros_like(like.transpose(1, 2), memory_format=torch.contiguous_format).transpose(1, 2)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, rate: float) -> Tensor:
        rows, heads, length, width = queries.shape
        mixed = _zeros_by_token(queries)
        if visible is None:
            bias = queries.new_full((1, 1, length, length), -torch.inf).triu_(1)
        else:
            bias = visible.view(torch.uint8).to(queries.dtype).sub_(1).mul_(torch.finfo(queries.dtype).max)
        saved: list[Tensor | None] = []
        for start, end in _bands(length):
            q = _stacked(queries[:, :, start:end]) * width**-0.5
            scores = torch.bmm(q, _stacked(keys[:, :, :end]).mT)  # (R·H, Q, E)
            scores.view(rows, heads, -1, end).add_(bias[:, :, start:end, :end])
            weights = scores.softmax(-1)
            keep = keep_mask(weights.shape, rate) if rate else None
            kept = weights if keep is None else scores.copy_(keep).mul_(weights)
            mixed[:, :, start:end] = torch.bmm(kept, _stacked(values[:, :, :end])).view(rows, heads, -1, width)
            saved += [weights, keep]
        ctx.save_for_backward(queries, keys, values, *saved)
        ctx.scale = keep_scale(rate)
        return mixed.mul_(ctx.scale) if rate else mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values, *saved = ctx.saved_tensors
        rows, heads, length, width = queries.shape
        unstacked = (rows, heads, -1, width)
        grad = grad * ctx.scale
        grad_queries, grad_keys, grad_values = map(_zeros_by_token, (queries, keys, values))
        for (start, end), weights, keep in zip(_bands(length), saved[::2], saved[1::2], strict=True):
            grad_mixed = _stacked(grad[:, :, start:end])
            grad_weights = torch.bmm(grad_mixed, _stacked(values[:, :, :end]).mT)
            kept = weights
            if keep is not None:
                kept = keep.to(weights.dtype)
                grad_weights.mul_(kept)
                kept.mul_(weights)
            grad_values[:, :, :end] += torch.bmm(kept.mT, grad_mixed).view(unstacked)
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_queries[:, :, start:end] = torch.bmm(grad_scores, _stacked(keys[:, :, :end])).view(unstacked)
            grad_keys[:, :, :end] += torch.bmm(grad_scores.mT, _stacked(queries[:, :, start:end])).view(unstacked)
        return grad_queries.mul_(width**-0.5), grad_keys.mul_(width**-0.5), grad_values, None, None
