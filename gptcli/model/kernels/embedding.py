"""Look up embeddings without making a whole new table of gradients for each micro-batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def adds_in_place(table: Tensor) -> bool:
    """On a CPU, a fresh gradient of the table's size is worth avoiding, and the training loop keeps one to add to."""
    return table.device.type == "cpu" and table.grad is not None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor) -> Tensor:
        ctx.table, ctx.tokens = table, tokens
        return table.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.table.grad.index_add_(0, ctx.tokens, grad)
        return None, None


def look_up(table: Tensor, tokens: Tensor) -> Tensor:
    """Return the rows of `table` for flat `tokens`."""
    return _Lookup.apply(table, tokens) if adds_in_place(table) else F.embedding(tokens, table)
