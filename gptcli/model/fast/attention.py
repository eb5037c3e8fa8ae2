"""The attention kernel, which replaces the formula `attention` in transformer.py on a flat batch.

It is mostly the fused kernels of SDPA. To train on a CPU, though, SDPA with dropout would fall back to fp32 and the
full square of scores, and its backward pass is slow in a low precision. In those two cases, each band of queries is
multiplied only with the keys up to its end, and the backward pass is written by hand.

Axes: N tokens, R rows, H heads, G heads of keys and values, L length, D the width of a head, Q the queries of a band,
E the keys up to its end.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptcli.model.fast.batch import FlatBatch
from gptcli.model.fast.dropout import keep_mask, keep_scale

_BAND = 128
# Not cuDNN, which builds a plan for every new shape, and flat batches bring new ones in every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.compiler.disable  # it is one kernel already, and has new shapes in every batch
def flat_attention(batch: FlatBatch, p: float, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Map queries, keys and values, each (N, H, D), to the mixed values, one group of rows at a time."""
    mixed = []
    for group, q, k, v in zip(batch.groups, *map(batch.to_rows, (queries, keys, values)), strict=True):
        if group.shared:  # as from a cache, each row gets the keys and values of the prompt's start
            k = torch.cat([keys[: group.shared].expand(group.rows, -1, -1, -1), k], dim=1)
            v = torch.cat([values[: group.shared].expand(group.rows, -1, -1, -1), v], dim=1)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mixed.append(attention_kernel(q, k, v, group.mask, p).transpose(1, 2))
    return batch.from_rows(mixed)


def attention_kernel(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, p: float) -> Tensor:
    """Compute attention on rows, (R, H, L, D), with dropout probability `p`.

    The mask `visible`, (R, 1, L, keys), is at least causal, and None means plain causal attention. Keys and values may
    have fewer heads than the queries (grouped-query attention), and may begin with a shared prefix.
    """
    is_cpu = queries.device.type == "cpu"
    if is_cpu and values.requires_grad and (p or values.dtype != torch.float32):
        if values.dtype == torch.float16:  # scores can pass its largest number, so fused kernels hold them in fp32 too
            with torch.autocast("cpu", enabled=False):
                return attention_kernel(queries.float(), keys.float(), values.float(), visible, p).half()
        return _BandedAttention.apply(queries, keys, values, visible, p)
    is_grouped = keys.shape[1] < queries.shape[1]
    if is_grouped and not is_cpu:  # only the CPU's fused kernel takes both fewer heads and a mask
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    if queries.device.type == "mps" and p and not (queries.requires_grad or values.requires_grad):
        with torch.enable_grad():  # a frozen layer: MPS has dropout only in the kernel that it takes for a gradient
            return attention_kernel(queries, keys, values.detach().requires_grad_(), visible, p).detach()
    with sdpa_kernel(_BACKENDS):
        options = {"is_causal": visible is None, "enable_gqa": is_grouped and is_cpu}
        return F.scaled_dot_product_attention(queries, keys, values, visible, p, **options)


def _bands(length: int) -> list[tuple[int, int]]:
    count = -(-length // _BAND)
    size = -(-length // (16 * count)) * 16
    return [(start, min(start + size, length)) for start in range(0, length, size)]


def _stacked(x: Tensor, count: int) -> Tensor:
    """Turn (R, H, L, D) into `count` = R·G matrices. The query heads that share keys are stacked in one of them."""
    return x.contiguous().view(count, -1, x.shape[-1])


def _zeros_by_token(like: Tensor) -> Tensor:
    """Return (R, H, L, D) with each token's heads side by side in memory, as a flat batch wants them."""
    return torch.zeros_like(like.transpose(1, 2), memory_format=torch.contiguous_format).transpose(1, 2)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, p: float) -> Tensor:
        rows, heads, length, width = queries.shape
        count, shared = rows * keys.shape[1], keys.shape[2] - length
        mixed = _zeros_by_token(queries)
        if visible is None:
            bias = queries.new_full((1, 1, length, length), -torch.inf).triu_(1)
        else:
            bias = visible.view(torch.uint8).to(queries.dtype).sub_(1).mul_(torch.finfo(queries.dtype).max)
        saved: list[Tensor | None] = []
        for start, end in _bands(length):
            k, v = (_stacked(x[:, :, : shared + end], count) for x in (keys, values))
            scores = torch.bmm(_stacked(queries[:, :, start:end], count) * width**-0.5, k.mT)  # (R·G, H/G·Q, E)
            scores.view(rows, heads, end - start, -1).add_(bias[:, :, start:end, : shared + end])
            weights = scores.softmax(-1)
            keep = keep_mask(weights.shape, p) if p else None
            kept = weights if keep is None else scores.copy_(keep).mul_(weights)
            mixed[:, :, start:end] = torch.bmm(kept, v).view(rows, heads, -1, width)
            saved += [weights, keep]
        ctx.save_for_backward(queries, keys, values, *saved)
        ctx.scale = keep_scale(p)
        return mixed.mul_(ctx.scale) if p else mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values, *saved = ctx.saved_tensors
        rows, heads, length, width = queries.shape
        count, shared = rows * keys.shape[1], keys.shape[2] - length
        grad = grad if ctx.scale == 1 else grad * ctx.scale
        grad_queries, grad_keys, grad_values = map(_zeros_by_token, (queries, keys, values))
        for (start, end), weights, keep in zip(_bands(length), saved[::2], saved[1::2], strict=True):
            q, grad_mixed = (_stacked(x[:, :, start:end], count) for x in (queries, grad))
            k, v = (_stacked(x[:, :, : shared + end], count) for x in (keys, values))
            grad_weights = torch.bmm(grad_mixed, v.mT)
            kept = weights
            if keep is not None:
                kept = keep.to(weights.dtype)
                grad_weights.mul_(kept)
                kept.mul_(weights)
            grad_values[:, :, : shared + end] += torch.bmm(kept.mT, grad_mixed).unflatten(0, (rows, -1))
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_queries[:, :, start:end] = torch.bmm(grad_scores, k).view(rows, heads, -1, width)
            grad_keys[:, :, : shared + end] += torch.bmm(grad_scores.mT, q).unflatten(0, (rows, -1))
        return grad_queries.mul_(width**-0.5), grad_keys.mul_(width**-0.5), grad_values, None, None
