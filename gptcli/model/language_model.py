"""The language model: P(u) = softmax(h·Weᵀ), trained with L1 (paper, Eq. 1 and 2)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from gptcli.model.backbone import GptcliModel, GptcliPreTrainedModel
from gptcli.model.batch import TextBatch
from gptcli.model.config import GptcliConfig
from gptcli.model.kernels.lm_loss import lm_loss, log_probs


class GptcliForCausalLM(GptcliPreTrainedModel, GenerationMixin):
    """The output layer is the embedding table itself, so there is no second tensor that could come untied."""

    loss_names: tuple[str, ...] = ("loss",)

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.transformer = GptcliModel(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        output = self.transformer(input_ids, attention_mask, position_ids, cache, use_cache)
        logits = F.linear(output.last_hidden_state[:, -logits_to_keep:], self.transformer.wte.weight)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=output.cache)

    def flat_losses(self, batch: TextBatch) -> Tensor:
        """Return this micro-batch's share of each of `loss_names`."""
        hidden = batch.targets.select(self.transformer.forward_flat(batch.flat))
        return lm_loss(hidden, self.transformer.wte.weight, batch.targets.tokens, batch.targets.weights)[None]

    def flat_log_probs(self, batch: TextBatch) -> Tensor:
        hidden = batch.targets.select(self.transformer.forward_flat(batch.flat))
        return log_probs(hidden, self.transformer.wte.weight, batch.targets.tokens)
