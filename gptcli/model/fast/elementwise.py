"""Kernels for the cheap parts of a Transformers decoder: its RMS norms, rotary positions and activations.

The library writes each as a chain of operations, and on a CPU every link reads and writes the whole tensor, forwards
and backwards. These compute the same with about half as many passes, and keep fewer tensors for the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.fast.shortcuts import is_fixed, with_forwards

# The families that have these parts in the same form, and the direction in which each turns its pairs of features.
_ROTATION_SIGNS = {"llama": 1, "nanochat": -1, "qwen2": 1, "qwen3": 1}


@contextmanager
def elementwise_kernels(decoder: Any) -> Iterator[None]:
    sign = _ROTATION_SIGNS.get(decoder.config.model_type)
    if sign is None or decoder.device.type != "cpu" or is_fixed(decoder.layers[-1]):
        yield
        return
    forwards: dict[nn.Module, Any] = {}
    for module in decoder.modules():
        if type(module).__name__.endswith("RMSNorm"):
            forwards[module] = partial(_rms_norm, module, decoder.config.rms_norm_eps)
        elif type(module).__name__ == "ReLUSquaredActivation":
            forwards[module] = _SquaredReLU.apply
        elif hasattr(module, "gate_proj") and decoder.config.hidden_act == "silu" and "forward" not in vars(module):
            forwards[module] = partial(_gated_mlp, module)
    rotary = patch(f"{type(decoder).__module__}.apply_rotary_pos_emb", partial(_rotate_both, sign))
    with with_forwards(forwards), rotary:
        yield


def _rms_norm(module: Any, epsilon: float, x: Tensor) -> Tensor:
    normalised = _RMSNorm.apply(x.float(), epsilon).to(x.dtype)
    return normalised * module.weight if hasattr(module, "weight") else normalised


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(normalised := x * scale, scale)
        return normalised

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        normalised, scale = ctx.saved_tensors
        product = grad * normalised
        return torch.addcmul(grad, normalised, product.mean(-1, keepdim=True), value=-1, out=product).mul_(scale), None


class _SquaredReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, *ctx.saved_tensors, value=2)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_SwiGLU.apply(mlp.gate_proj(x), mlp.up_proj(x)))


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def _rotate_both(sign: int, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [_Rotation.apply(x, cos[:, None], sin[:, None, :, : sin.shape[-1] // 2], sign) for x in (queries, keys)]


class _Rotation(torch.autograd.Function):
    """Turn each pair of features. The gradient is turned back by the same angle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        ctx.reverse = (cos, sin, -sign)
        turned = x * cos
        (first, second), (new_first, new_second) = x.chunk(2, dim=-1), turned.chunk(2, dim=-1)
        new_first.addcmul_(second, sin, value=-sign)
        new_second.addcmul_(first, sin, value=sign)
        return turned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotation.apply(grad, *ctx.reverse), None, None, None
