"""The LSTM of the paper's ablation: one layer, projected back to the embedding width so that the output stays tied."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers import initialization as init

from gptcli.model.backbone import GptcliModel
from gptcli.model.config import GptcliConfig
from gptcli.model.fast.batch import FlatBatch
from gptcli.model.fast.dropout import Dropout
from gptcli.settings import PretrainSettings
from gptcli.system.hardware import cpu_has_bf16

Recur = Callable[[Tensor], Tensor]


class Lstm(GptcliModel):
    kind = "lstm"
    has_cache = False

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.drop = Dropout(config.dropout)
        self.h = nn.ModuleList([LstmBlock(config)])
        self.gradient_checkpointing = False  # it would save nothing with one layer
        self.post_init()

    def run_flat(self, batch: FlatBatch) -> Tensor:
        return self.h[0](self.drop(self.wte(batch.tokens)), batch.map_rows)

    def hidden_states(
        self,
        embeddings: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        attentions: list[Tensor] | None = None,
    ) -> list[Tensor]:
        if attentions is not None:
            raise ValueError("An LSTM has no attention weights.")
        mask = torch.ones_like(embeddings[..., 0]) if attention_mask is None else attention_mask
        padding_last = torch.argsort(1 - mask.long(), dim=1, stable=True)[..., None]  # so no state sees it

        def map_rows(recur: Recur, x: Tensor) -> Tensor:
            return recur(x.take_along_dim(padding_last, 1)).take_along_dim(padding_last.argsort(1), 1)

        x = self.drop(embeddings)
        return [x, self.h[0](x, map_rows)]

    def flops_per_token(self, length: float) -> float:
        return super().flops_per_token(0)  # it has no attention

    def bytes_per_token(self, element_bytes: int, checkpointing: bool) -> int:
        return 24 * self.config.lstm_units * element_bytes

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.LSTM):
            for parameter in module.parameters():
                init.uniform_(parameter, -(module.hidden_size**-0.5), module.hidden_size**-0.5)


class LstmBlock(nn.Module):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__()
        # Embeddings start at 0.02 and states lie within ±1. The norms give both the scale that a Transformer's have.
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lstm = nn.LSTM(config.n_embd, config.lstm_units, batch_first=True)
        self.drop = Dropout(config.dropout)
        self.c_proj = nn.Linear(config.lstm_units, config.n_embd)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: Tensor, map_rows: Callable[[Recur, Tensor], Tensor]) -> Tensor:
        """`map_rows` applies a function to the batch's sequences, as rows."""
        states = map_rows(self.recur, self.ln_1(x))
        return self.ln_2(self.c_proj(self.drop(states)).to(x.dtype))

    def recur(self, x: Tensor) -> Tensor:
        """Run the LSTM, in fp32 except on a CPU with bf16. Other CPUs lack the kernels, and cuDNN would use fp16."""
        if x.device.type == "cpu" and torch.get_autocast_dtype("cpu") == torch.bfloat16 and cpu_has_bf16():
            return self.lstm(x)[0]
        with torch.autocast(x.device.type, enabled=False):
            return self.lstm(x.float())[0]


def default_lstm_units(settings: PretrainSettings) -> int:
    """Return the paper's 2,048 units at the paper's size, and below it the number that matches the Transformer's size.

    The paper's ratio of units to width would give a small LSTM far more parameters than a shallow Transformer has.
    """
    width, layers = settings.width, settings.layers
    if not settings.match_parameters or layers * width**2 >= 12 * 768**2:
        return 16 * max(round(2048 * width / 768 / 16), 1)
    # Both have the same token embeddings. Apart from those, an LSTM of u units has 4u² + (5w + 8)u + 5w parameters.
    transformer = layers * (12 * width**2 + 13 * width) + settings.context * width
    slope = 5 * width + 8
    units = (math.sqrt(slope**2 + 16 * (transformer - 5 * width)) - slope) / 8
    aligned = 8 * round(units / 8)  # matrix products are faster at multiples of 8
    return aligned if abs(aligned - units) < 0.02 * units else round(units)
