"""The base class of backbones: embeddings in, hidden states out, and an output layer."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast

from gptcli.model.config import GptcliConfig
from gptcli.model.fast.batch import FlatBatch

_BACKBONES: dict[str, type[Any]] = {}


class GptcliPreTrainedModel(PreTrainedModel):
    config: GptcliConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # each loss is a mean over its own batch, which Trainer must know to accumulate
    _supports_sdpa = True

    def trained_weights(self) -> dict[str, Tensor]:
        """Return the state dict without the backbone's frozen weights."""
        backbone = self.base_model.named_parameters(self.base_model_prefix)
        frozen = {name for name, parameter in backbone if not parameter.requires_grad}
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen}

    def own_weights(self) -> dict[str, Tensor]:
        """Return the weights for a checkpoint. A LoRA run leaves out those of its base model."""
        return self.trained_weights() if self.config.base_model else self.state_dict()

    def _init_weights(self, module: nn.Module) -> None:
        """Initialise weights from N(0, 0.02), gains to one and biases to zero."""
        if isinstance(module, nn.Linear | nn.Embedding):
            init.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            init.zeros_(module.bias)


class GptcliModel(GptcliPreTrainedModel):
    """A backbone. `GptcliModel(config)` builds the subclass whose `kind` is `config.backbone`."""

    kind: ClassVar[str]
    has_cache = True
    attends_flat = False  # whether `run_flat` applies a flat batch's attention masks
    _input_embed_layer = "wte"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _BACKBONES.setdefault(getattr(cls, "kind", ""), cls)

    def __new__(cls, config: GptcliConfig | None = None, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(_BACKBONES[config.backbone] if config and cls is GptcliModel else cls)

    def hidden_states(
        self, embeddings: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None
    ) -> list[Tensor]:
        """Return h0 and the output of each layer, all (batch, length, width) as the token embeddings are.

        A backbone with attention also takes a list `attentions`, and adds the weights of each layer to it.
        """
        raise NotImplementedError

    def flat_hidden_states(self, batch: FlatBatch) -> Tensor:
        """Return the last layer's output for each real token, (tokens, width)."""
        return self.run_flat(batch) if self.config.kernels else self.run_padded(batch)

    def run_flat(self, batch: FlatBatch) -> Tensor:
        """Run a flat batch. A backbone may override this, to spend no work on padding."""
        return self.run_padded(batch)

    def run_padded(self, batch: FlatBatch) -> Tensor:
        """Send a flat batch through the plain `forward`."""
        if any(group.mask is not None for group in batch.groups):
            raise ValueError("Sequences that share a prefix cannot be run padded.")
        rows = zip(batch.to_rows(batch.tokens), batch.to_rows(torch.ones_like(batch.tokens)), strict=True)
        return batch.from_rows([self(tokens, mask).last_hidden_state for tokens, mask in rows])

    @property
    def can_share_prefixes(self) -> bool:
        """Tell whether a common prefix can run once. That takes attention on flat batches."""
        return self.attends_flat and self.config.kernels

    @property
    def blocks(self) -> nn.ModuleList:
        return next(module for module in self.modules() if isinstance(module, nn.ModuleList))

    def flops_per_token(self, length: float) -> float:
        """Return the FLOPs of the blocks' forward pass: their matrices, and causal attention."""
        weights = sum(parameter.numel() for parameter in self.blocks.parameters() if parameter.ndim > 1)
        return 2.0 * (weights + self.config.n_layer * int(length) * self.config.n_embd)

    def bytes_per_token(self, element_bytes: int, checkpointing: bool) -> int:
        """Estimate the activation memory that the blocks keep for the backward pass."""
        config = self.config
        activations = (20 * element_bytes + 12) * config.n_embd
        attention_weights = (element_bytes + 1) * config.n_head * min(config.n_positions, 512)
        return (activations + attention_weights) * (2 if checkpointing else config.n_layer + 1)

    def start_for_pretraining(self) -> None:
        """Initialise a new model's weights, if this backbone does that differently from the paper."""

    def output_layer(self) -> nn.Linear:
        """Return the layer from hidden states to next-token logits. In the paper, its weight is the embedding table."""
        layer = nn.Linear(self.config.n_embd, self.config.vocab_size, bias=False, device="meta")
        layer.weight = self.get_input_embeddings().get_parameter("weight")
        return layer

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output_layer()(hidden)

    @property
    def has_plain_logits(self) -> bool:
        """Tell whether the logits are a product with the output layer's weight, and nothing more."""
        return True

    def verify(self, name: str, check_logits: bool = True) -> None:
        """Check the model once its weights are loaded, and refuse it if its outputs would be wrong."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if cache is not None and not self.has_cache:
            raise ValueError(f"The {self.kind} backbone has no cache: generate with use_cache=False.")
        if cache is None and use_cache and self.has_cache and not (self.training and self.is_activation_checkpointing):
            cache = DynamicCache()
        wants_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        wants_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        asked: dict[str, Any] = {"attentions": []} if wants_attentions else {}

        embeddings = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        states: list[Any] = self.hidden_states(embeddings, attention_mask, position_ids, cache, **asked)
        return BaseModelOutputWithPast(
            last_hidden_state=states[-1],
            hidden_states=tuple(states) if wants_states else None,
            attentions=tuple(asked["attentions"]) if wants_attentions else None,
            cache=cache,
        )
