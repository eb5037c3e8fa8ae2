"""Tokens to hidden states (paper, Eq. 2).

`forward` is the usual padded form, in plain PyTorch. `forward_flat` is the fast form, and is tested against it.
"""

from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast

from gptcli.model.batch import FlatBatch
from gptcli.model.config import GptcliConfig
from gptcli.model.kernels.attention import attend
from gptcli.model.kernels.dropout import dropout
from gptcli.model.kernels.embedding import look_up
from gptcli.model.lstm import LstmBlock
from gptcli.model.transformer import Attend, ResidualProjection, TransformerBlock


class GptcliPreTrainedModel(PreTrainedModel):
    config: GptcliConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # each loss is a mean over its own batch, which Trainer must know to accumulate
    _supports_sdpa = True

    def _init_weights(self, module: nn.Module) -> None:
        std = self.config.initializer_range
        if isinstance(module, ResidualProjection) and self.config.norm == "pre":
            std /= (2 * self.config.n_layer) ** 0.5  # without a norm on the stream, the branches add up
        if isinstance(module, nn.Linear | nn.Embedding):
            init.normal_(module.weight, std=std)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
        elif isinstance(module, nn.LSTM):
            for parameter in module.parameters():
                init.uniform_(parameter, -(module.hidden_size**-0.5), module.hidden_size**-0.5)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            init.zeros_(module.bias)


def _call(block: nn.Module, x: Tensor, attend: Attend) -> Tensor:
    return block(x, attend)


class GptcliModel(GptcliPreTrainedModel):
    _input_embed_layer = "wte"

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.is_lstm = config.backbone == "lstm"
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = None if self.is_lstm else nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(
            [LstmBlock(config)] if self.is_lstm else [TransformerBlock(config) for _ in range(config.n_layer)]
        )
        has_final_norm = config.norm == "pre" and not self.is_lstm
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon) if has_final_norm else nn.Identity()
        self.gradient_checkpointing = False
        self._train_block = _call
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if self.is_lstm:
            if cache is not None:
                raise ValueError("The LSTM backbone has no cache: generate with use_cache=False.")
            return BaseModelOutputWithPast(
                last_hidden_state=self.h[0](self._embed(self.wte(input_ids), None), attention_mask)
            )
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        seen = cache.get_seq_length() if cache is not None else 0
        keys = torch.arange(seen + input_ids.shape[1], device=input_ids.device)
        queries = keys[seen:, None]
        mask = queries >= keys
        if attention_mask is not None:
            mask = (mask & attention_mask[:, None, None, :].bool()) | (queries == keys)  # padding sees itself
        if position_ids is None:
            position_ids = keys if attention_mask is None else (attention_mask.long().cumsum(1) - 1).clamp_min(0)
            position_ids = position_ids[..., seen:]
        x = self._embed(self.wte(input_ids), position_ids)
        for layer, block in enumerate(self.h):
            x = self._run(block, x, partial(self._attend_padded, mask, cache, layer))
        return BaseModelOutputWithPast(last_hidden_state=self.ln_f(x), cache=cache)

    def forward_flat(self, batch: FlatBatch) -> Tensor:
        """Return the last layer's output for each real token, (tokens, width)."""
        x = self._embed(look_up(self.wte.weight, batch.tokens), batch.positions)
        if self.is_lstm:
            return cast(LstmBlock, self.h[0]).forward_flat(x, batch)
        masks = [block.mask for block in batch.blocks]
        for block in self.h:
            x = self._run(block, x, partial(self._attend_flat, batch, masks))
        return self.ln_f(x)

    def compile_blocks(self) -> None:
        """Compile the blocks for training. Scoring and sampling are too brief to repay compiling them again.

        Attention is left out: it is already one kernel, and its shapes differ in every batch.
        """
        self._attend_flat = torch.compiler.disable(self._attend_flat)  # type: ignore[method-assign]
        self._train_block = torch.compile(_call)

    def _embed(self, embedded: Tensor, positions: Tensor | None) -> Tensor:
        x = embedded if self.wpe is None else embedded + self.wpe(positions)
        return dropout(x, self.config.dropout, self.training)

    def _run(self, block: nn.Module, x: Tensor, attend: Attend) -> Tensor:
        if not self.training:
            return block(x, attend)
        if self.gradient_checkpointing:
            return checkpoint(self._train_block, block, x, attend, use_reentrant=False)
        return self._train_block(block, x, attend)

    def _attend_padded(self, mask: Tensor, cache: Cache | None, layer: int, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, self.config.n_head, -1)).permute(2, 0, 3, 1, 4)  # (batch, head, length, dim)
        if cache is not None:
            k, v = cache.update(k, v, layer)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=self.config.dropout * self.training)
        return mixed.transpose(1, 2).flatten(2)

    def _attend_flat(self, batch: FlatBatch, masks: list[Tensor | None], qkv: Tensor) -> Tensor:
        heads, rate = self.config.n_head, self.config.dropout * self.training
        pieces = zip(batch.to_blocks(qkv), masks, strict=True)
        return batch.from_blocks([attend(rows, heads, mask, rate) for rows, mask in pieces])
