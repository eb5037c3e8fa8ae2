"""A backbone that wraps any causal decoder of Transformers, and runs that library's own layers."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, Cache, DynamicCache

from gptcli.errors import UsageError
from gptcli.model.backbone import GptcliModel
from gptcli.model.config import GptcliConfig
from gptcli.model.fast.attention import flat_attention
from gptcli.model.fast.batch import FlatBatch
from gptcli.model.fast.elementwise import elementwise_kernels
from gptcli.model.fast.packing import merge, pack
from gptcli.model.weights.decoder_config import logit_scale, may_run_flat, stock_config_of

_TOLERANCE = 2e-3  # relative; pythia's activations are so large that rounding alone gives 1e-4


class StockDecoder(GptcliModel):
    kind = "stock"

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        stock = stock_config_of(config)
        self.decoder = AutoModel.from_config(stock, dtype=torch.float32, trust_remote_code=False)
        self.plain_attention = self.decoder.config._attn_implementation
        self.attends_flat = self.has_cache = may_run_flat(stock)
        self._logit_cap, self._logit_scale = getattr(stock, "final_logit_softcapping", None), logit_scale(stock)

        with torch.device("meta"):
            head = AutoModelForCausalLM.from_config(stock_config_of(config)).get_output_embeddings()
        has_bias = head.bias is not None
        is_tied = getattr(stock, "tie_word_embeddings", False) and not has_bias
        self.lm_head = None if is_tied else nn.Linear(head.in_features, config.vocab_size, bias=has_bias)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.decoder.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.decoder.set_input_embeddings(value)

    def run_flat(self, batch: FlatBatch) -> Tensor:
        """Run the whole batch as one long row. Only the attention function has to tell its sequences apart."""
        if not self.attends_flat:
            return self.run_padded(batch)
        embeddings = self.get_input_embeddings()(batch.tokens)
        with elementwise_kernels(self.decoder):
            output = self.run(embeddings[None], "gptcli_flat", position_ids=batch.positions[None], flat_batch=batch)
        return output.last_hidden_state[0]

    def hidden_states(
        self,
        embeddings: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        attentions: list[Tensor] | None = None,
    ) -> list[Tensor]:
        if position_ids is None and attention_mask is not None:  # padding takes no position
            position_ids = (attention_mask.long().cumsum(1) - 1).clamp_min(0)[:, -embeddings.shape[1] :]
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache}
        if attentions is None:
            output = self.run(embeddings, self.plain_attention, output_hidden_states=True, **given)
        else:
            output = self.run(embeddings, "eager", output_hidden_states=True, output_attentions=True, **given)
            attentions += [x for x in output.get("attentions", ()) if x.ndim == 4]  # Mamba and RWKV have no weights
        return [*output.hidden_states[:-1], output.last_hidden_state]

    def run(self, embeddings: Tensor, attention: str, **given: Any) -> Any:
        self.decoder.config._attn_implementation = attention
        given = {key: value for key, value in given.items() if value is not None}
        embeddings = F.dropout(embeddings, self.config.dropout, self.training)
        return self.decoder(inputs_embeds=embeddings, use_cache="cache" in given, **given)

    def bytes_per_token(self, element_bytes: int, checkpointing: bool) -> int:
        return 2 * super().bytes_per_token(element_bytes, checkpointing)  # its norms and gates keep more

    def output_layer(self) -> nn.Linear:
        return self.lm_head or super().output_layer()

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self._logit_cap
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return cap * torch.tanh(logits / cap) if cap else logits

    @property
    def has_plain_logits(self) -> bool:
        return not self._logit_cap and self._logit_scale == 1 and (self.lm_head is None or self.lm_head.bias is None)

    def as_stock(self, auto_class: Any = AutoModelForCausalLM, **changes: Any) -> Any:
        """Return the Transformers model, built around these weights without copying them."""
        with init_empty_weights():
            model = auto_class.from_config(stock_config_of(self.config, **changes), dtype=torch.float32)
        setattr(model, model.base_model_prefix, self.decoder)
        self.decoder.config._attn_implementation = self.plain_attention
        if model.get_output_embeddings() is not None:
            model.set_output_embeddings(self.output_layer())
        return model.eval()

    @torch.no_grad()
    def verify(self, name: str, check_logits: bool = True) -> None:
        """Compare with Transformers' `forward` on a short input. If only the flat path differs, turn it off."""
        trunk = (torch.arange(8) * 37 + 11) % self.config.vocab_size
        ids = torch.stack([trunk, torch.cat([trunk[:4], trunk[:4]])])
        try:
            hidden = self(ids).last_hidden_state
            is_faithful = _is_close(hidden[0, :4], hidden[1, :4])
            if check_logits:
                is_faithful &= _is_close(self.logits(hidden), self.as_stock()(ids, use_cache=False).logits)
        except (RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{name} does not run as a plain causal decoder: {error}") from error
        if not is_faithful:
            raise UsageError(f"{name} looks ahead, or changes its logits in a way that gptcli does not follow.")
        tree, paths = pack([merge(list(ids.numpy()))])
        if self.attends_flat and not _is_close(self.run_flat(tree)[np.stack(paths)], hidden):
            self.attends_flat = False
        self.has_cache = self.has_cache or self._can_continue_from_cache(ids, hidden)

    def _can_continue_from_cache(self, ids: Tensor, hidden: Tensor) -> bool:
        """Test the key-value cache. A model with a recurrent state needs more, and may raise any error."""
        cache = DynamicCache()
        with suppress(Exception):
            self.hidden_states(self.get_input_embeddings()(ids[:, :-1]), None, None, cache)
            last = self.hidden_states(self.get_input_embeddings()(ids[:, -1:]), None, None, cache)[-1]
            return _is_close(last, hidden[:, -1:])
        return False

    @torch.no_grad()
    def start_for_pretraining(self) -> None:
        """Initialise as nanochat does: zero residual branches, large embeddings, near-uniform predictions."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Embedding):
                module.weight.normal_(std=1.0)
            elif isinstance(module, nn.Linear) and name.endswith(("o_proj", "fc2")):
                module.weight.zero_()
            elif isinstance(module, nn.Linear):
                module.weight.normal_(std=0.001 if module is self.lm_head else module.in_features**-0.5)


def _flat_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, flat_batch: FlatBatch, scaling: float, **given: Any
) -> tuple[Tensor, None]:
    """Map (1, heads, tokens, width of a head) to (1, tokens, heads, width). Keys and values may have fewer heads."""
    width = q.shape[-1]
    if not math.isclose(scaling, width**-0.5):
        q = q * (scaling * width**0.5)
    queries, keys, values = (x[0].to(v.dtype).transpose(0, 1) for x in (q, k, v))
    return flat_attention(flat_batch, given.get("dropout", 0.0), queries, keys, values)[None], None


AttentionInterface.register("gptcli_flat", _flat_attention)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())
