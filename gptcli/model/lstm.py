"""The LSTM of the paper's ablation: one layer, projected back to the embedding width so that the output stays tied."""

import torch
from torch import Tensor, nn

from gptcli.model.batch import FlatBatch
from gptcli.model.config import GptcliConfig
from gptcli.model.kernels.dropout import dropout


class LstmBlock(nn.Module):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        # Embeddings start at 0.02 and states lie within ±1. The norms give both the scale that a Transformer's have.
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lstm = nn.LSTM(config.n_embd, config.lstm_units, batch_first=True)
        self.c_proj = nn.Linear(config.lstm_units, config.n_embd)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Run padded sequences, (batch, length, width). Padding is moved to the end, where it cannot reach a token."""
        if attention_mask is None:
            return self._project(self.lstm(self.ln_1(x))[0])
        order = torch.argsort(1 - attention_mask.long(), dim=1, stable=True)[..., None]
        states = self.lstm(self.ln_1(x).take_along_dim(order, 1))[0]
        return self._project(states.take_along_dim(order.argsort(1), 1))

    def forward_flat(self, x: Tensor, batch: FlatBatch) -> Tensor:
        if any(block.visible_until is not None for block in batch.blocks):
            raise ValueError("An LSTM needs plain sequences, not shared prefixes.")
        return self._project(batch.from_blocks([self.lstm(rows)[0] for rows in batch.to_blocks(self.ln_1(x))]))

    def _project(self, states: Tensor) -> Tensor:
        return self.ln_2(self.c_proj(dropout(states, self.dropout, self.training)).to(self.ln_2.weight.dtype))
