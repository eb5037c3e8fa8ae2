"""`--method prompt`: a prompt in place of the task tokens, a head fitted before the first step, and then LoRA."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gptcli.classifier.features import FeatureExtractor
from gptcli.classifier.head_init import binary_head, classification_head, regression_head
from gptcli.classifier.recipe import RECIPE
from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.errors import UsageError
from gptcli.runs.models import StoredModel
from gptcli.scoring.predictions import Predictor
from gptcli.settings import PROMPT_MODEL, FinetuneSettings
from gptcli.system.hub import split_revision
from gptcli.training.method import Method


class PromptMethod(Method):
    trains_all_weights = False

    def default_model(self, task: Task) -> str:
        return PROMPT_MODEL

    def default_settings(self, task: Task, base: StoredModel, asked: Mapping[str, Any]) -> dict[str, Any]:
        prompt = default_prompt(task.format, base, int(asked.get("max_length") or base.config.n_positions))
        settings = RECIPE.settings | {"prompt": prompt}
        if task.regression:  # a head that is trained with dropout is off by a constant without it
            settings["dropout"] = 0.0
        if task.labels:
            settings["class_weight"] = "rare"
        if not _is_large(base):
            return settings | RECIPE.small_model_settings
        kept = layers_to_keep(task.format, base)
        layers = int(asked.get("keep_layers", kept) or base.config.n_layer)
        settings |= RECIPE.large_model_settings | {"keep_layers": kept}
        settings["ngrams"] = task.format == "classification" and not task.regression
        settings["freeze_layers"] = max(layers - RECIPE.tuned_layers, 0)
        settings["temperature"] = 1.0 if task.regression else RECIPE.temperature
        if asked.get("lora", True):
            settings |= RECIPE.lora_settings | {"merge_lora": "lora" not in asked}
        return settings

    def prompt(self, settings: FinetuneSettings, format: Format) -> list[str]:
        return prompt_pieces(settings.prompt or "", format)

    def initialise_head(
        self, predictor: Predictor, features: Callable[[], list[Tensor]], labels: Tensor, balanced: bool
    ) -> None:
        model, config, each = predictor.model, predictor.model.config, features()
        vectors = torch.stack([some.sum(dim=0) for some in each])  # both orders of a pair are added, as the head does
        log_weights = torch.tensor([1.0] if balanced else config.class_weights or [1.0]).log()
        if config.task_format == "multiple-choice":
            is_right = torch.cat([torch.arange(len(some)) == label for some, label in zip(each, labels, strict=True)])
            weights = binary_head(torch.cat(each), is_right[:, None].long())
        elif config.problem_type == "regression":
            weights = regression_head(vectors, (labels - config.target_mean) / config.target_std)
            if config.lora_rank and model.transformer.num_parameters(only_trainable=True):
                model.score.requires_grad_(False)  # at LoRA's learning rate, one step would move every prediction far
        elif config.problem_type == "multi_label_classification":
            weights = binary_head(vectors, labels, balanced, log_weights)
        else:
            names = label_embeddings(list((config.id2label or {}).values()), predictor)
            weights = classification_head(vectors, labels, names, balanced, log_weights)
        model.score.load_state_dict({"weight": weights})


METHODS = {"paper": Method(), "prompt": PromptMethod()}


def default_prompt(format: Format, base: StoredModel, max_length: int) -> str:
    if _is_large(base) and min(max_length, base.config.n_positions) >= RECIPE.min_length_for_prompt:
        return RECIPE.prompts[format]
    return "{text}\n" if format == "classification" else "{text}\n{other}\n"


def layers_to_keep(format: Format, base: StoredModel) -> int | None:
    """Return the number of layers that the recipe keeps of this model, or None for all."""
    name = split_revision(base.name)[0].casefold()
    kept = next((one.keep_layers.get(format) for key, one in RECIPE.models.items() if key.casefold() == name), None)
    return kept if _is_large(base) else None


def _is_large(base: StoredModel) -> bool:
    return base.parameters >= RECIPE.min_parameters


def prompt_pieces(prompt: str, format: Format) -> list[str]:
    """Return the words before, between and after the texts."""
    fields = ["{text}"] if format == "classification" else ["{text}", "{other}"]
    pieces = re.split(r"\{text\}|\{other\}", prompt)
    if re.findall(r"\{text\}|\{other\}", prompt) != fields or not pieces[-1]:
        raise UsageError(
            f"The prompt needs {' and then '.join(fields)}, and must end with words of its own, "
            f"as in: {' and '.join(fields)} is about"
        )
    return [pieces[0], "".join(pieces[1:-1]), pieces[-1]]


def verbalize_label(label: str) -> str:
    """Write a label as words: `card_arrival` and `CardArrival` are both "card arrival"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.:/-]", " ", label)
    return " ".join(spaced.lower().split()) or label


def label_embeddings(labels: Sequence[str], predictor: Predictor) -> Tensor:
    """Return each label's features, read as if it were a text. A label cannot stand for a pair, which gets zeros."""
    if predictor.model.config.task_format != "classification":
        return torch.zeros(len(labels), predictor.model.score.in_features)
    spoken = [verbalize_label(label) for label in labels]
    # Labels such as -1 and 1, or B+ and B-, differ only in the marks that `verbalize_label` takes for spaces.
    texts = [label if spoken.count(words) > 1 else words for label, words in zip(labels, spoken, strict=True)]
    examples = [Example((text,)) for text in texts]
    inputs = Inputs(examples, "classification", predictor.tokenizer, predictor.max_length)
    return torch.cat(FeatureExtractor(predictor, inputs).vectors())
