"""Task heads: P(y | x) = softmax(h·Wy) at the extract token, trained with L3 = L2 + λ·L1 (paper, Eq. 3 to 5).

Axes: B examples, K sequences of an example (two orders, or one for each answer), L length, C width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from gptcli.model.backbone import GptcliModel, GptcliPreTrainedModel
from gptcli.model.batch import TaskBatch
from gptcli.model.config import GptcliConfig
from gptcli.model.kernels.lm_loss import lm_loss


class TaskModel(GptcliPreTrainedModel):
    loss_names: tuple[str, ...] = ("loss", "task_loss", "lm_loss")

    def __init__(self, config: GptcliConfig) -> None:
        super().__init__(config)
        self.transformer = GptcliModel(config)
        self.score = nn.Linear(config.n_embd, self.outputs(), bias=False)
        self.post_init()

    @property
    def is_regression(self) -> bool:
        return self.config.problem_type == "regression"

    def outputs(self) -> int:
        """Return the number of rows in Wy."""
        raise NotImplementedError

    def head(self, vectors: Tensor, present: Tensor) -> Tensor:
        """Map the extract tokens' vectors, (B, K, C), of which `present` (B, K) are real, to logits."""
        raise NotImplementedError

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
    ) -> SequenceClassifierOutput:
        """Score padded sequences, (B, L) or (B, K, L), that end with the extract token. The loss is L2 alone."""
        if self.config.task_format in ("similarity", "multiple-choice") and input_ids.ndim != 3:
            raise ValueError("This head reads both orders of a pair, or all answers: pass (batch, sequences, length).")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        input_ids, mask = input_ids.reshape(-1, input_ids.shape[-1]), mask.reshape(len(mask), -1, mask.shape[-1])
        hidden = self.transformer(input_ids, mask.flatten(0, 1)).last_hidden_state.unflatten(0, mask.shape[:2])
        last = (mask * torch.arange(mask.shape[-1], device=mask.device)).argmax(-1)  # (B, K)
        logits = self._logits(hidden.take_along_dim(last[..., None, None], 2)[:, :, 0], mask.any(-1))
        return SequenceClassifierOutput(
            loss=None if labels is None else self._example_losses(logits, labels).mean(), logits=logits
        )

    def flat_logits(self, batch: TaskBatch) -> Tensor:
        return self._logits(self.transformer.forward_flat(batch.flat)[batch.extract], batch.extract >= 0)

    def flat_losses(self, batch: TaskBatch) -> Tensor:
        """Return this micro-batch's share of each of `loss_names`."""
        assert batch.labels is not None
        hidden = self.transformer.forward_flat(batch.flat)
        logits = self._logits(hidden[batch.extract], batch.extract >= 0)
        task = self._example_losses(logits, batch.labels).sum() * batch.example_weight
        language = torch.zeros_like(task)
        if (targets := batch.targets) is not None:
            language = lm_loss(targets.select(hidden), self.transformer.wte.weight, targets.tokens, targets.weights)
        return torch.stack([task + batch.lm_coef * language, task, language])

    def _logits(self, vectors: Tensor, present: Tensor) -> Tensor:
        # One mask for all of an example's sequences, so that dropout does not favour one answer.
        keep = F.dropout(torch.ones_like(vectors[:, :1]), self.config.head_dropout, self.training)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.head((vectors * keep).to(self.score.weight.dtype), present)

    def _example_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.is_regression:
            return ((logits[:, 0] - labels.view(-1)) / self.config.target_std).square()
        return F.cross_entropy(logits, labels, reduction="none")


class GptcliForSequenceClassification(TaskModel):
    """Classification, entailment and similarity. A similarity pair comes in both orders, whose vectors are added."""

    def outputs(self) -> int:
        return len(self.config.id2label or ())

    def head(self, vectors: Tensor, present: Tensor) -> Tensor:
        logits = self.score(vectors.sum(1))
        return logits * self.config.target_std + self.config.target_mean if self.is_regression else logits


class GptcliForMultipleChoice(TaskModel):
    def outputs(self) -> int:
        return 1

    def head(self, vectors: Tensor, present: Tensor) -> Tensor:
        return self.score(vectors)[..., 0].masked_fill(~present, -torch.inf)
