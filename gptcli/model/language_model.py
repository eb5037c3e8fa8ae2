"""The language model: P(u) = softmax(hn·Weᵀ) (paper, Eq. 2), trained with L1."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from gptcli.model.backbone import GptcliModel, GptcliPreTrainedModel
from gptcli.model.config import GptcliConfig
from gptcli.model.fast.batch import TextBatch
from gptcli.model.fast.lm_loss import l1_kernel, target_log_probs
from gptcli.model.objectives import language_model_loss


class GptcliForCausalLM(GptcliPreTrainedModel, GenerationMixin):
    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.transformer = GptcliModel(config)  # transformer.py's, unless config.backbone names another
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        flat: TextBatch | None = None,
        **kwargs: Any,
    ) -> Any:
        """Return next-token logits and, given the tokens as `labels`, L1. Training passes a `flat` batch instead."""
        if flat is not None:
            return self.forward_flat(flat)
        output = self.transformer(input_ids, attention_mask, position_ids, cache, use_cache, inputs_embeds, **kwargs)
        logits = self.transformer.logits(output.last_hidden_state[:, -logits_to_keep:])
        loss: Any = None if labels is None else language_model_loss(logits[:, :-1], labels[:, 1:])
        details = {"cache": output.cache, "hidden_states": output.hidden_states, "attentions": output.attentions}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **details)

    def forward_flat(self, batch: TextBatch) -> dict[str, Tensor]:
        """Return this micro-batch's part of the step's L1 or, when scoring, each target's log-probability."""
        hidden, targets = self.transformer.flat_hidden_states(batch.flat), batch.targets
        if targets.weights is None:  # as they are when scoring
            return {"log_probs": target_log_probs(self.transformer, hidden, targets)}
        if self.config.kernels:  # the same value as the lines below, without making all the logits
            return {"loss": l1_kernel(self.transformer, hidden, targets)}
        logits = self.transformer.logits(targets.select(hidden))
        fraction_of_step = targets.weights.sum()
        return {"loss": language_model_loss(logits, targets.tokens) * fraction_of_step}

    def get_output_embeddings(self) -> nn.Linear:
        return self.transformer.output_layer()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        """A tied output layer is made from the embedding table when asked for, so it cannot come untied."""
        if not self.config.tie_embeddings:
            self.transformer.lm_head = new_embeddings
