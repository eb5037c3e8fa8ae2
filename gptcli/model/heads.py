"""Task heads: P(y | x) = softmax(h·Wy), with h the last layer's output at the extract token (paper, Eq. 3).

Axes: B examples, K sequences of an example (two orders, or one for each answer), L length, C width,
N all the tokens of a batch. `indices`, (B, K, L), says where among those each sequence's tokens are, with -1 for none.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from gptcli.model import objectives
from gptcli.model.backbone import GptcliModel, GptcliPreTrainedModel
from gptcli.model.config import GptcliConfig
from gptcli.model.fast.batch import TaskBatch
from gptcli.model.fast.lm_loss import l1_kernel
from gptcli.model.fast.shortcuts import cached_first_blocks, last_block_only_at


@dataclass
class TaskOutput(SequenceClassifierOutput):
    """The output of a task model. With `lm_coef`, `loss` is L3, and these are its two terms."""

    task_loss: Tensor | None = None
    lm_loss: Tensor | None = None


class TaskModel(GptcliPreTrainedModel):
    """A backbone with a linear head. A subclass says how the head turns pooled vectors into logits."""

    outputs: int | None = None  # the rows of Wy; None for one for each label

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.transformer = GptcliModel(config)  # transformer.py's, unless config.backbone names another
        width = self.transformer.output_layer().weight.shape[1]  # n_embd, unless it is projected, as in OPT
        self.score = nn.Linear(width, self.outputs or len(config.id2label or ()), bias=False)  # Wy
        self.post_init()

    def pool(self, hidden: Tensor, indices: Tensor) -> Tensor:
        """Map the hidden states, (N, C), to one vector for each sequence, (B, K, C)."""
        if self.config.pooling == "last":  # the extract token
            return hidden[indices.amax(dim=-1)]
        is_token = (indices >= 0)[..., None]  # (B, K, L, 1)
        by_sequence = F.embedding(indices.clamp_min(0), hidden)  # (B, K, L, C)
        return (by_sequence * is_token).sum(dim=2) / is_token.sum(dim=2).clamp_min(1)

    def logits(self, vectors: Tensor, is_present: Tensor) -> Tensor:
        """Map the pooled vectors to logits. `is_present`, (B, K), is False where a question has fewer answers."""
        # One mask for all of an example's sequences, so that dropout does not favour one answer.
        keep = F.dropout(torch.ones_like(vectors[:, :1]), self.config.head_dropout, self.training)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.head((vectors * keep).to(self.score.weight.dtype), is_present)

    def forward_flat(self, batch: TaskBatch) -> dict[str, Tensor]:
        """Return this micro-batch's part of the step's L3 and of its two terms or, without labels, its outputs."""
        hidden = self.hidden_states_of(batch)
        vectors = self.pool(hidden, batch.indices)
        logits = self.logits(vectors, batch.indices.amax(dim=-1) >= 0)
        if batch.labels is None:
            return {"logits": logits, "vectors": vectors.sum(dim=1)}
        l2 = self.task_loss(logits, batch.labels) * batch.example_fraction
        if batch.targets is None:
            l1 = torch.zeros_like(l2)
        elif self.config.kernels:
            l1 = l1_kernel(self.transformer, hidden, batch.targets)
        else:
            l1 = self.auxiliary_loss(hidden, batch.flat.tokens, batch.indices) * batch.sequence_fraction
        return {"loss": objectives.finetuning_loss(l2, l1, batch.lm_coef), "task_loss": l2, "lm_loss": l1}

    def hidden_states_of(self, batch: TaskBatch) -> Tensor:
        """Run the backbone, skipping cached frozen layers and outputs that the head does not read."""
        backbone = self.transformer
        with ExitStack() as shortcuts:
            if batch.frozen_states is not None:
                shortcuts.enter_context(cached_first_blocks(backbone, batch.frozen_layers, batch.frozen_states))
            if batch.targets is None and backbone.can_share_prefixes and self._pools_the_last_token:
                shortcuts.enter_context(last_block_only_at(backbone, batch.last_tokens))
            return backbone.flat_hidden_states(batch.flat)

    @cached_property
    def _pools_the_last_token(self) -> bool:
        """Tell whether `pool` reads only the last token. It is tried, so that an edit to it is noticed."""
        hidden = torch.zeros(2, self.score.in_features, device=self.device)
        hidden[0] = torch.nan
        return bool(self.pool(hidden, torch.arange(2, device=self.device).view(1, 1, 2)).isfinite().all())

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        lm_coef: float = 0.0,
        flat: TaskBatch | None = None,
        **kwargs: Any,
    ) -> Any:
        """Score padded sequences, (B, L) or (B, K, L), that end with the extract token.

        Given `labels`, the loss is L2, or with `lm_coef` L3. Training passes a `flat` batch instead.
        """
        if flat is not None:
            return self.forward_flat(flat)
        embeddings = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        if self.config.task_format in ("similarity", "multiple-choice") and embeddings.ndim != 4:
            raise ValueError("This head reads both orders of a pair, or all answers: pass (batch, sequences, length).")
        examples, length = len(embeddings), embeddings.shape[-2]
        embeddings = embeddings.flatten(0, -3)  # (B·K, L, C)
        mask = torch.ones_like(embeddings[..., 0]) if attention_mask is None else attention_mask.reshape(-1, length)
        asked = {key: kwargs.get(key) for key in ("output_hidden_states", "output_attentions")}
        output = self.transformer(attention_mask=mask, inputs_embeds=embeddings, **asked)

        hidden = output.last_hidden_state.flatten(0, 1)  # (N, C)
        indices = torch.arange(len(hidden), device=mask.device).masked_fill(mask.flatten() == 0, -1)
        indices = indices.view(examples, -1, length)
        logits = self.logits(self.pool(hidden, indices), indices.amax(dim=-1) >= 0)
        known: dict[str, Any] = {"hidden_states": output.hidden_states, "attentions": output.attentions}
        known["logits"] = logits
        if labels is None:
            return TaskOutput(**known)
        l2: Any = self.task_loss(logits, labels)
        if not lm_coef:
            return TaskOutput(loss=l2, **known)
        if input_ids is None:
            raise ValueError("The auxiliary loss predicts tokens, so lm_coef needs input_ids.")
        l1 = self.auxiliary_loss(hidden, input_ids.flatten(), indices)
        l3: Any = objectives.finetuning_loss(l2, l1, lm_coef)
        return TaskOutput(loss=l3, task_loss=l2, lm_loss=l1, **known)

    def auxiliary_loss(self, hidden: Tensor, tokens: Tensor, indices: Tensor) -> Tensor:
        """Compute the auxiliary language-model loss L1 by the plain formula."""
        indices = indices[indices.amax(dim=-1) >= 0]  # (sequences, L)
        text = self.text_tokens(tokens[indices], indices >= 0, indices.argmax(dim=1))
        return objectives.auxiliary_loss(self.transformer.logits(hidden[indices]), text)

    def text_tokens(self, tokens: Tensor, mask: Tensor, extract: Tensor) -> Tensor:
        """Mask the three task tokens out of the targets, as no pretrained model expects them."""
        number = mask.long().cumsum(dim=1)  # 1 for the first token, which nothing predicts
        left_out = (mask == 0) | (number == 1)
        if not self.config.prompt:
            is_start = (number == 2) & (tokens.roll(1, dims=1) == self.config.bos_token_id)  # after a model's own
            is_delimiter = tokens == self.config.pad_token_id  # it also pads
            is_extract = F.one_hot(extract, tokens.shape[1]).bool()
            left_out |= is_start | is_delimiter | is_extract
        return tokens.masked_fill(left_out, objectives.NOT_PREDICTED)

    def head(self, vectors: Tensor, is_present: Tensor) -> Tensor:
        raise NotImplementedError

    def task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return objectives.task_loss(logits, labels)


class GptcliForSequenceClassification(TaskModel):
    """Classification, entailment and similarity. A similarity pair comes in both orders, whose vectors are added."""

    def head(self, vectors: Tensor, is_present: Tensor) -> Tensor:
        return self.score(vectors.sum(dim=1)) * self.config.target_std + self.config.target_mean

    def task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute L2. Without a `problem_type`, the head's size and the labels' type decide its kind."""
        kind = "multi_label_classification" if labels.is_floating_point() else None
        kind = self.config.problem_type or ("regression" if logits.shape[-1] == 1 else kind)
        weights = _on_device(tuple(self.config.class_weights), logits.device) if self.config.class_weights else None
        return objectives.task_loss(logits, labels, kind, weights) / self.config.target_std**2


class GptcliForMultipleChoice(TaskModel):
    """Each answer gets one score, and the softmax runs across the answers."""

    outputs = 1

    def head(self, vectors: Tensor, is_present: Tensor) -> Tensor:
        return self.score(vectors)[..., 0].masked_fill(~is_present, -torch.inf)


def task_model_class(config: GptcliConfig) -> type[TaskModel]:
    return GptcliForMultipleChoice if config.task_format == "multiple-choice" else GptcliForSequenceClassification


@lru_cache(maxsize=4)
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cache values on the device. Copying them for each micro-batch would make the host wait for a GPU."""
    return torch.tensor(values, device=device)
