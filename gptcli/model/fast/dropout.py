"""Fast dropout for CPUs, where `F.dropout` costs more than the matrix products around it.

One random byte decides each element, so the probability is rounded to a multiple of 1/256, within 0.002 of the one
asked for. The scale matches the rounded probability, which keeps the mean unchanged.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _threshold(p: float) -> int:
    return min(round(p * 256), 255)


def keep_scale(p: float) -> float:
    return 256 / (256 - _threshold(p))


def keep_mask(shape: torch.Size, p: float) -> Tensor:
    """Return 1 for each element to keep and 0 for the rest, as bytes, drawn from torch's own generator."""
    count = math.prod(shape)
    words = torch.empty(-(-count // 8), dtype=torch.int64).random_(-(2**63), None)
    keep = words.numpy().view("uint8")[:count] >= _threshold(p)  # NumPy compares bytes several times faster
    return torch.from_numpy(keep.view("uint8")).view(shape)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        keep = keep_mask(x.shape, p)
        ctx.save_for_backward(keep)
        ctx.scale = keep_scale(p)
        return keep.to(x.dtype).mul_(x).mul_(ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (keep,) = ctx.saved_tensors
        return keep.to(grad.dtype).mul_(grad).mul_(ctx.scale), None


_cpu_dropout = torch.compiler.disable(_Dropout.apply)  # compiled random numbers are far slower


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    return _cpu_dropout(x, p)


class Dropout(torch.nn.Dropout):
    @property
    def active_p(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.active_p)
