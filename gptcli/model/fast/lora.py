"""The LoRA kernel, which replaces the `forward` of PEFT's linear layer: x·Wᵀ + scale · x·Aᵀ·Bᵀ.

It adds the low-rank product in place, and casts the frozen W to a low precision once rather than in every step.

Axes: N tokens, I inputs, O outputs, r the rank.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoraKernel:
    def __init__(self, base: nn.Linear, a: nn.Linear, b: nn.Linear, scale: float) -> None:
        self.base, self.a, self.b, self.scale = base, a, b, scale
        self._cast: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler fuses the formula itself
            return self.base(x) + self.scale * self.b(self.a(x))
        weight, bias = self.base.weight.data, self.base.bias
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            if self._cast is None or (self._cast.dtype, self._cast.device) != (dtype, weight.device):
                self._cast = weight.to(dtype)
            weight = self._cast
        rows, a, b = (tensor.to(weight.dtype) for tensor in (x.flatten(0, -2), self.a.weight, self.b.weight))
        return _LoraProduct.apply(rows, weight, bias, a, b, self.scale).unflatten(0, x.shape[:-1])


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        low = (x @ a.T).mul_(scale)  # (N, r)
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale = scale
        return F.linear(x, weight, bias).addmm_(low, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor, Tensor, None]:
        # Each thin product has r rows. With r columns, as autograd would order them, a CPU takes three times as long.
        x, weight, a, b, low = ctx.saved_tensors
        grad_low = (b.T @ grad.T).mul_(ctx.scale)  # (r, N)
        grad_x = (grad @ weight).addmm_(grad_low.T, a) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_low @ x, (low.T @ grad).T, None
