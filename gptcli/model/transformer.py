"""The Transformer block (paper, Eq. 2). Its layers act on the last axis, so one block serves both batch layouts."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.config import GptcliConfig
from gptcli.model.kernels.dropout import dropout

Attend = Callable[[Tensor], Tensor]  # queries, keys and values side by side, to the mixed values


class ResidualProjection(nn.Linear):
    """The last layer of a residual branch. It has its own class because pre-norm models start it smaller."""


class Attention(nn.Module):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = ResidualProjection(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        return self.c_proj(attend(self.c_attn(x)))


class MLP(nn.Module):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, inner)
        self.c_proj = ResidualProjection(inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class TransformerBlock(nn.Module):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        self.is_pre_norm, self.dropout = config.norm == "pre", config.dropout
        self.attn = Attention(config)
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        if self.is_pre_norm:
            x = x + self.drop(self.attn(self.ln_1(x), attend))
            return x + self.drop(self.mlp(self.ln_2(x)))
        x = self.ln_1(x + self.drop(self.attn(x, attend)))
        return self.ln_2(x + self.drop(self.mlp(x)))

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout, self.training)
