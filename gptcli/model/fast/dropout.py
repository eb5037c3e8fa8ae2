"""Dropout cut from bulk random bits. On a CPU, `F.dropout` costs more than the matrix products around it.

One byte decides each element, so the rate is the nearest multiple of 1/256, within 0.002 of the one asked for.
The scale matches the rate in effect, which keeps the mean unchanged.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _threshold(rate: float) -> int:
    return min(round(rate * 256), 255)


def keep_scale(rate: float) -> float:
    return 256 / (256 - _threshold(rate))


def keep_mask(shape: torch.Size, rate: float) -> Tensor:
    """Return 1 for each element to keep and 0 for the rest, as bytes, drawn from torch's own generator."""
    count = math.prod(shape)
    words = torch.empty(-(-count // 8), dtype=torch.int64).random_(-(2**63), None)
    keep = words.numpy().view("uint8")[:count] >= _threshold(rate)  # NumPy compares bytes several times faster
    return torch.from_numpy(keep.view("uint8")).view(shape)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        keep = keep_mask(x.shape, rate)
        ctx.save_for_backward(keep)
        ctx.scale = keep_scale(rate)
        return keep.to(x.dtype).mul_(x).mul_(ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (keep,) = ctx.saved_tensors
        return keep.to(grad.dtype).mul_(grad).mul_(ctx.scale), None


@torch.library.custom_op("gptcli::keep_mask_like", mutates_args=())
def _keep_mask_like(x: Tensor, rate: float) -> Tensor:
    """torch.compile calls this as it is. The random numbers that it would write itself are far slower."""
    return keep_mask(x.shape, rate)


_keep_mask_like.register_fake(lambda x, rate: x.new_empty(x.shape, dtype=torch.uint8))


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, rate)
    if torch.compiler.is_compiling():
        return x * _keep_mask_like(x.detach(), rate) * keep_scale(rate)
    return _Dropout.apply(x, rate)


class Dropout(torch.nn.Dropout):
    @property
    def rate(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate)
