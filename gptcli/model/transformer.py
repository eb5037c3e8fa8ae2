"""The Transformer decoder (paper, section 3.1, Eq. 2).

    h0 = U·We + Wp
    hl = transformer_block(hl-1), for each of the n layers

Axes: B sequences, L their length, C the width, H heads, D = C / H the width of a head. A padded batch is (B, L, C).
Training uses flat batches, (tokens, C), which have no padding. Only attention can tell the two apart.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from gptcli.model.backbone import GptcliModel
from gptcli.model.config import GptcliConfig
from gptcli.model.fast.attention import flat_attention
from gptcli.model.fast.batch import FlatBatch
from gptcli.model.fast.dropout import Dropout, dropout

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries, keys and values to the mixed values, all (…, H, D)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "squared-relu": lambda x: F.relu(x).square(),
}


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Return softmax(Q·Kᵀ / √D)·V, (B, H, L, D), and the softmax's weights, which are dropped out with probability `p`.

    A kernel in fast/attention.py replaces this formula. If you change it, train with `--set kernels=false`.
    """
    scores = queries @ keys.transpose(2, 3) / math.sqrt(keys.shape[-1])  # (B, H, L, L)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return dropout(weights, p) @ values, weights


class Attention(nn.Module):
    """Masked multi-head self-attention."""

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        self.heads = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = ResidualProjection(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        projected = self.c_attn(x).unflatten(-1, (3, self.heads, -1))  # (…, 3, H, D)
        queries, keys, values = projected.unbind(-3)
        mixed = attend(queries, keys, values)  # (…, H, D)
        return self.c_proj(mixed.flatten(-2))  # (…, C)


class FeedForward(nn.Module):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, inner)
        self.c_proj = ResidualProjection(inner, config.n_embd)
        self.activation = config.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(ACTIVATIONS[self.activation](self.c_fc(x)))


class Block(GradientCheckpointingLayer):
    """A Transformer block (Figure 1, left)."""

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        self.is_pre_norm = config.norm == "pre"
        self.attn = Attention(config)
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.drop = Dropout(config.dropout)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        if self.is_pre_norm:  # GPT-2's order
            x = x + self.drop(self.attn(self.ln_1(x), attend))
            return x + self.drop(self.mlp(self.ln_2(x)))
        x = self.ln_1(x + self.drop(self.attn(x, attend)))
        return self.ln_2(x + self.drop(self.mlp(x)))


class Transformer(GptcliModel):
    kind = "transformer"
    attends_flat = True

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # We
        if config.positions == "learned":
            self.wpe = nn.Embedding(config.n_positions, config.n_embd)  # Wp
        self.drop = Dropout(config.dropout)
        self.h = nn.ModuleList([Block(config) for _ in range(config.n_layer)])
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon) if config.norm == "pre" else nn.Identity()
        if not config.tie_embeddings:
            self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.post_init()

    def decode(self, embeddings: Tensor, positions: Tensor, attend: Attend, seen: list[Tensor] | None = None) -> Tensor:
        """Run the decoder (Eq. 2) on a padded or a flat batch. `seen` collects the input of each block."""
        if self.config.positions == "learned":
            embeddings = embeddings + self.wpe(positions)
        if self.config.positions == "rotary":
            attend = partial(attend_rotated, attend, positions)
        h = self.drop(embeddings)
        for block in self.h:
            if seen is not None:
                seen.append(h)
            h = block(h, attend)
        return self.ln_f(h)  # only GPT-2 has this last norm

    def run_flat(self, batch: FlatBatch) -> Tensor:
        attend = partial(flat_attention, batch, self.drop.active_p)
        return self.decode(self.wte(batch.tokens), batch.positions, attend)

    def hidden_states(
        self,
        embeddings: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        attentions: list[Tensor] | None = None,
    ) -> list[Tensor]:
        cached = 0 if cache is None else cache.get_seq_length()  # earlier tokens, while generating
        if attention_mask is None:
            attention_mask = torch.ones(1, cached + embeddings.shape[1], device=embeddings.device)
        if position_ids is None:
            position_ids = (attention_mask.long().cumsum(1) - 1).clamp_min(0)[:, cached:]  # padding takes no position
        visible = causal_mask(attention_mask)[:, :, cached:]
        layers = count()

        def attend(*projected: Tensor) -> Tensor:
            queries, keys, values = (x.transpose(1, 2) for x in projected)  # each (B, H, L, D)
            if cache is not None:
                keys, values = cache.update(keys, values, next(layers))
            mixed, weights = attention(queries, keys, values, visible, self.drop.active_p)
            if attentions is not None:
                attentions.append(weights)
            return mixed.transpose(1, 2)

        seen: list[Tensor] = []
        last = self.decode(embeddings, position_ids, attend, seen)
        return [*seen, last]

    def output_layer(self) -> nn.Linear:
        return super().output_layer() if self.config.tie_embeddings else self.lm_head

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ResidualProjection) and self.config.norm == "pre":
            # Without a norm on the stream, the branches of all layers add up.
            init.normal_(module.weight, std=self.config.initializer_range / (2 * self.config.n_layer) ** 0.5)
            init.zeros_(module.bias)
        else:
            super()._init_weights(module)


class ResidualProjection(nn.Linear):
    """The last layer of a residual branch. It has its own class so pre-norm models can initialise it smaller."""


def attend_rotated(attend: Attend, positions: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021): turn each pair of features by an angle that grows with the position."""
    pairs = queries.shape[-1] // 2
    speeds = 10_000 ** (-torch.arange(pairs, device=positions.device) / pairs)
    angles = positions[..., None, None] * speeds  # (…, 1, D / 2)
    cos, sin = angles.cos(), angles.sin()

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

    return attend(rotate(queries), rotate(keys), values)


def causal_mask(attention_mask: Tensor) -> Tensor:
    """Return True where a query may see a key, (B, 1, L, L): itself, and the earlier tokens that are not padding."""
    indices = torch.arange(attention_mask.shape[1], device=attention_mask.device)
    is_earlier = indices[None, :] < indices[:, None]
    is_itself = indices[None, :] == indices[:, None]
    return (is_earlier & attention_mask[:, None, None, :].bool()) | is_itself
