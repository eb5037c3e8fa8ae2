"""Flat batches: the tokens of several sequences laid end to end without padding, and which may attend to which.

Linear layers run on the flat tokens. Only attention and the LSTM need rows, which `to_rows` makes for them.

Axes: N real tokens, R rows of a group, L its padded length, T predicted tokens, B examples, K sequences of an example.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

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
class RowGroup(_Tensors):
    """Rows of similar length, which attention handles in one call.

    A row is a sequence, or a tree of sequences with shared prefixes, laid out depth first. A token is then visible
    from its own index up to the end of its subtree, so one number for each token describes the whole mask.
    """

    rows: int
    length: int
    visible_until: Tensor | None = None  # (R, L); None if every row is a plain sequence
    shared: int = 0  # P, the batch's first tokens, which every row continues

    @cached_property
    def mask(self) -> Tensor | None:
        """Return True where a query may see a key, (R, 1, L, P + L), or None for plain causal attention."""
        if self.visible_until is None:
            return None
        index = torch.arange(self.length, device=self.visible_until.device)
        own = (index[:, None] >= index) & (index[:, None] < self.visible_until[:, None, None, :])
        return torch.nn.functional.pad(own, (self.shared, 0), value=True)


@dataclass(frozen=True)
class FlatBatch(_Tensors):
    tokens: Tensor  # (N,)
    positions: Tensor  # (N,)
    groups: list[RowGroup]
    slots: Tensor | None = None  # (N,) each token's index in the rows laid end to end; None if they need no padding

    def to_rows(self, flat: Tensor) -> list[Tensor]:
        """Turn (N, …) into one (R, L, …) for each group, with zeros after the end of each row."""
        sizes = [group.rows * group.length for group in self.groups]
        if self.slots is not None:
            flat = flat.new_zeros(sum(sizes), *flat.shape[1:]).index_copy_(0, self.slots, flat)
        pieces = flat.split(sizes) if len(sizes) > 1 else [flat]
        return [piece.unflatten(0, (group.rows, -1)) for piece, group in zip(pieces, self.groups, strict=True)]

    def from_rows(self, pieces: list[Tensor]) -> Tensor:
        flat = torch.cat([piece.flatten(0, 1) for piece in pieces]) if len(pieces) > 1 else pieces[0].flatten(0, 1)
        return flat if self.slots is None else flat.index_select(0, self.slots)

    @torch.compiler.disable
    def map_rows(self, function: Callable[[Tensor], Tensor], flat: Tensor) -> Tensor:
        return self.from_rows([function(rows) for rows in self.to_rows(flat)])


@dataclass(frozen=True)
class Targets(_Tensors):
    """Next-token predictions. The weights are fractions of the whole step, so micro-batches add up."""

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
    indices: Tensor  # (B, K, L) where in `flat` each sequence's tokens are, and then -1
    last_tokens: Tensor  # the indices where a sequence ends, each once
    labels: Tensor | None = None  # (B,)
    example_fraction: float = 1.0  # this micro-batch's fraction of the whole step
    sequence_fraction: float = 1.0
    targets: Targets | None = None  # None when the auxiliary loss is off
    lm_coef: float = 0.0
    frozen_layers: int = 0
    frozen_states: Tensor | None = None  # (N, width) the cached output of those layers
