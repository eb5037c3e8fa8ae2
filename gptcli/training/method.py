"""A fine-tuning method, and the model that it starts from: pretrained weights, a new head, and what may be trained."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gptcli.data.tasks.examples import Format
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.data.tokenizer import Tokenizer
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.weights.lora import add_lora
from gptcli.model.weights.transfer import freeze_layers, start_task_model, with_first_layers
from gptcli.runs.models import StoredModel
from gptcli.runs.saving import special_token_ids
from gptcli.scoring.predictions import Predictor
from gptcli.settings import GPT2_MODEL, FinetuneSettings, default_model

_ENOUGH_ROWS_IN_A_CLASS = 20


class Method:
    """The paper's method: three new task tokens and a random head. `PromptMethod` overrides what it does otherwise."""

    trains_all_weights = True  # by default, which decides how much memory a base model needs

    def default_model(self, task: Task) -> str:
        """Return the base model to use when none is named. The paper's own reads only lower-case English."""
        return default_model() if task.sources else GPT2_MODEL

    def default_settings(self, task: Task, base: StoredModel, asked: Mapping[str, Any]) -> dict[str, Any]:
        """Return the method's defaults for this task and base model, given the settings that were `asked` for."""
        return {}

    def prompt(self, settings: FinetuneSettings, format: Format) -> list[str] | None:
        """Return the words before, between and after the texts, or None if the task tokens stand there."""
        return None

    def initialise_head(
        self, predictor: Predictor, features: Callable[[], list[Tensor]], labels: Tensor, balanced: bool
    ) -> None:
        """Set the head's weights before the first step. The paper leaves them random."""

    def tokenizer(self, base: Tokenizer, settings: FinetuneSettings, format: Format) -> Tokenizer:
        prompt = self.prompt(settings, format)
        return base.with_prompt(*prompt) if prompt else base.with_task_tokens()


def initial_model(
    method: Method, task: Task, settings: FinetuneSettings, start: StoredModel, tokenizer: Tokenizer, train: Split
) -> TaskModel:
    """Build the model as it is before the first step."""
    changes = special_token_ids(tokenizer, for_task=True) | {
        "vocab_size": max(tokenizer.size, start.config.vocab_size),
        "task_format": task.format,
        "dropout": settings.dropout,
        "head_dropout": settings.head_dropout,
        "kernels": settings.kernels,
        "pooling": settings.pooling,
        "prompt": method.prompt(settings, task.format),
        "id2label": dict(enumerate(task.labels or ["score"])),
        "label2id": {label: number for number, label in enumerate(task.labels or ["score"])},
    }
    if task.regression:
        targets = torch.tensor([example.label for example in train.examples], dtype=torch.float64)
        spread = float(targets.std(correction=0)) or 1.0
        changes |= {"problem_type": "regression", "target_mean": float(targets.mean()), "target_std": spread}
    elif task.labels:
        changes["problem_type"] = f"{'multi' if task.is_multi_label else 'single'}_label_classification"
    if settings.class_weight:
        changes["class_weights"] = class_weights(task, train, settings.class_weight)
    changes |= with_first_layers(start.config, settings.keep_layers)
    if (settings.keep_layers or start.config.n_layer) < start.config.n_layer:
        changes["lacks_top_layers"] = True
    config = start.config_with(**changes | ({} if settings.pretrained else {"pretraining_tokens": 0}))
    torch.manual_seed(settings.seed)
    if settings.pretrained:
        new_tokens = range(start.tokenizer.size, tokenizer.size)
        model = start_task_model(config, start.weights(), new_tokens, settings.transfer_layers, start.name)
    else:
        model = task_model_class(config)(config)
    if settings.lora:
        add_lora(model, settings.lora, () if settings.prompt else tokenizer.task_ids, settings.freeze_layers or 0)
        model.config.update({"lora_rank": settings.lora, **start.as_base()})
    elif settings.freeze_layers:
        freeze_layers(model, settings.freeze_layers)
    return model


def class_weights(task: Task, train: Split, rule: str) -> list[float]:
    """Return how much a row of each class counts in the loss. With sets of labels, a row without the label counts 1.

    "balanced" makes every class count alike. "rare" changes only the classes with very few rows: one that has fewer
    than half of `min(20, the average class's rows)` counts as if it had that many.
    """
    counts, rows = torch.tensor(train.class_counts(len(task.labels))).clamp_min(1), len(train.examples)
    average = rows / (2 if task.is_multi_label else len(counts))
    if rule == "rare":
        enough = min(_ENOUGH_ROWS_IN_A_CLASS, average)
        return torch.where(counts < enough / 2, enough / counts, 1).tolist()
    return ((rows - counts).clamp_min(1) / counts if task.is_multi_label else average / counts).tolist()
