"""The flat batch: real tokens, their positions, and who may attend to whom.

Axes: N real tokens, R rows of a block, L its padded length, T predicted tokens, B examples, K sequences of an example.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Tensors:
    def to(self, device: torch.device) -> Self:
        def move(value: object) -> object:
            if isinstance(value, Tensor):  # a copy from pinned memory does not make the host wait for the GPU
                return value.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else value.to(device)
            if isinstance(value, list):
                return [move(item) for item in value]
            return value.to(device) if isinstance(value, _Tensors) else value

        return replace(self, **{field.name: move(getattr(self, field.name)) for field in fields(self)})


@dataclass(frozen=True)
class Block(_Tensors):
    """Rows of like length, which attention handles in one call.

    A row is a sequence, or a tree of sequences with shared prefixes, laid out depth first. A token is then visible
    from its own place up to the end of its subtree, so one number for each token describes the whole mask.
    """

    rows: int
    length: int
    visible_until: Tensor | None = None  # (R, L); None if every row is a plain sequence

    @cached_property
    def mask(self) -> Tensor | None:
        """Return True where a query may see a key, (R, 1, L, L), or None for plain causal attention."""
        if self.visible_until is None:
            return None
        place = torch.arange(self.length, device=self.visible_until.device)
        return (place[:, None] >= place) & (place[:, None] < self.visible_until[:, None, None, :])


@dataclass(frozen=True)
class FlatBatch(_Tensors):
    tokens: Tensor  # (N,)
    positions: Tensor  # (N,)
    blocks: list[Block]
    slots: Tensor | None = None  # (N,) each token's place in the blocks laid end to end; None if they need no padding
    padding: Tensor | None = None  # the places that hold no token
    compile: bool = False  # run it through torch.compile

    def to_blocks(self, flat: Tensor) -> list[Tensor]:
        """Regroup (N, C) into one (R, L, C) for each block, with zeros after the end of each row."""
        if self.slots is not None and self.padding is not None:
            flat = pad_rows(flat, self.slots, self.padding)
        pieces = flat.split([block.rows * block.length for block in self.blocks]) if len(self.blocks) > 1 else [flat]
        return [piece.view(block.rows, block.length, -1) for piece, block in zip(pieces, self.blocks, strict=True)]

    def from_blocks(self, pieces: list[Tensor]) -> Tensor:
        flat = torch.cat([piece.flatten(0, 1) for piece in pieces]) if len(pieces) > 1 else pieces[0].flatten(0, 1)
        return flat if self.slots is None or self.padding is None else unpad_rows(flat, self.slots, self.padding)


@dataclass(frozen=True)
class Targets(_Tensors):
    """Next-token predictions. The weights are shares of the whole update, so micro-batches simply add up."""

    tokens: Tensor  # (T,)
    weights: Tensor | None  # (T,); None when scoring
    sources: Tensor | None = None  # (T,) the token that predicts each target; None if every token does, in order

    def select(self, hidden: Tensor) -> Tensor:
        return hidden if self.sources is None else hidden.index_select(0, self.sources)


@dataclass(frozen=True)
class TextBatch(_Tensors):
    flat: FlatBatch
    targets: Targets


@dataclass(frozen=True)
class TaskBatch(_Tensors):
    flat: FlatBatch
    extract: Tensor  # (B, K) the place of each sequence's extract token; -1 where a question has fewer answers
    labels: Tensor | None = None  # (B,)
    share: float = 1.0  # of the whole update's examples
    targets: Targets | None = None  # None when the auxiliary loss is off
    lm_coef: float = 0.0


def _pad(flat: Tensor, slots: Tensor, padding: Tensor) -> Tensor:
    sources = slots.new_zeros(len(slots) + len(padding))
    sources[slots] = torch.arange(len(slots), device=slots.device)
    return flat.index_select(0, sources).index_fill_(0, padding, 0)


class _Regroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, padding: Tensor, pads: bool) -> Tensor:
        ctx.save_for_backward(slots, padding)
        ctx.pads = pads
        return _pad(rows, slots, padding) if pads else rows.index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        slots, padding = ctx.saved_tensors
        return grad.index_select(0, slots) if ctx.pads else _pad(grad, slots, padding), None, None, None


def pad_rows(flat: Tensor, slots: Tensor, padding: Tensor) -> Tensor:
    return _Regroup.apply(flat, slots, padding, True)


def unpad_rows(padded: Tensor, slots: Tensor, padding: Tensor) -> Tensor:
    return _Regroup.apply(padded, slots, padding, False)
