"""`--method prompt`: words in place of the task tokens, a head that starts from the labels' names, gentle tuning."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.errors import UsageError
from gptcli.model import GptcliConfig
from gptcli.model.head_start import head_for_amounts, head_for_classes, head_for_yes_or_no
from gptcli.runs.configs import count_parameters
from gptcli.scoring.predictions import Predictor
from gptcli.scoring.vectors import TrainingTexts

_EXAMPLES = """Each text in one word.
"What a wonderful day it was!" = happy
"The team won the match in extra time." = sports
"How do I reset my password?" = password
"The food was cold and the waiter rude." = bad
"""
# Words before the text run once for a whole batch. Each one after it costs as much as a word of the text.
_PROMPTS: dict[Format, str] = {
    "classification": _EXAMPLES + '"{text}" =',
    "entailment": '"{text}" Does this mean that "{other}"? Answer:',
    "similarity": '"{text}" Does this mean that "{other}"? Answer:',
    "multiple-choice": "{text}\nAnswer: {other}\nThis answer is",
}
_LEAST_PARAMETERS = 50_000_000  # a smaller model knows too little to follow a prompt, or to be left mostly frozen
_LEAST_LENGTH = 128  # in fewer tokens, a prompt would crowd out the text
_TUNED_LAYERS = 10
# Measured for SmolLM2-135M, whose top layers serve only to choose the next token: for one text, and for two.
_USEFUL_LAYERS = {("llama", 30, 576): (24, 20)}


def prompt_settings(task: Task, config: GptcliConfig, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the method's defaults for this model, given the settings that were `asked` for."""
    settings: dict[str, Any] = {"batch_size": 16, "warmup": 0.1, "lm_coef": 0.0, "head_dropout": 0.0}
    settings["prompt"] = default_prompt(task.format, config, int(asked.get("max_length") or config.n_positions))
    if task.regression:  # a head that is trained with dropout is off by a constant without it
        settings["dropout"] = 0.0
    if not _is_large(config):
        return settings | {"least_steps": 100}
    kept = useful_layers(task.format, config)
    layers = int(asked.get("keep_layers", kept) or config.n_layer)
    settings |= {"keep_layers": kept, "freeze_layers": max(layers - _TUNED_LAYERS, 0), "dropout": 0.0}
    settings |= {"least_steps": 15, "temperature": 1.0 if task.regression else 1.3}
    if asked.get("lora", True):
        settings |= {"lora": 8, "lr": 1e-3, "merge_lora": "lora" not in asked}
    return settings


def default_prompt(format: Format, config: GptcliConfig, max_length: int) -> str:
    if _is_large(config) and min(max_length, config.n_positions) >= _LEAST_LENGTH:
        return _PROMPTS[format]
    return "{text}\n" if format == "classification" else "{text}\n{other}\n"


def useful_layers(format: Format, config: GptcliConfig) -> int | None:
    shape = ((config.stock or {}).get("model_type", ""), config.n_layer, config.n_embd)
    for_one, for_two = _USEFUL_LAYERS.get(shape, (None, None))
    return for_one if format == "classification" else for_two


def _is_large(config: GptcliConfig) -> bool:
    return count_parameters(config) >= _LEAST_PARAMETERS


def prompt_pieces(prompt: str, format: Format) -> list[str]:
    """Return the words before, between and after the texts."""
    places = ["{text}"] if format == "classification" else ["{text}", "{other}"]
    pieces = re.split(r"\{text\}|\{other\}", prompt)
    if re.findall(r"\{text\}|\{other\}", prompt) != places or not pieces[-1]:
        raise UsageError(
            f"The prompt needs {' and then '.join(places)}, and must end with words of its own, "
            f"as in: {' and '.join(places)} is about"
        )
    return [pieces[0], "".join(pieces[1:-1]), pieces[-1]]


def fit_head(texts: TrainingTexts, labels: Tensor, balanced: bool) -> None:
    model, config, each = texts.model, texts.model.config, texts.vectors()
    vectors = torch.stack([some.sum(dim=0) for some in each])  # both orders of a pair are added, as the head does
    if config.task_format == "multiple-choice":
        is_right = torch.cat([torch.arange(len(some)) == label for some, label in zip(each, labels, strict=True)])
        weights = head_for_yes_or_no(torch.cat(each), is_right[:, None].long())
    elif config.problem_type == "regression":
        weights = head_for_amounts(vectors, (labels - config.target_mean) / config.target_std)
        if config.lora_rank and model.transformer.num_parameters(only_trainable=True):
            model.score.requires_grad_(False)  # at LoRA's rate, one update of it would move every answer far
    elif config.problem_type == "multi_label_classification":
        weights = head_for_yes_or_no(vectors, labels, balanced)
    else:
        names = [label_in_words(label) for label in (config.id2label or {}).values()]
        is_one_text = config.task_format == "classification"  # a name cannot stand for a pair
        named = vectors_of(names, texts.predictor) if is_one_text else torch.zeros(len(names), vectors.shape[1])
        weights = head_for_classes(vectors, labels, named, balanced)
    model.score.load_state_dict({"weight": weights})


def label_in_words(label: str) -> str:
    """`card_arrival` and `CardArrival` are both "card arrival"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.:/-]", " ", label)
    return " ".join(spaced.lower().split()) or label


def vectors_of(texts: Sequence[str], predictor: Predictor) -> Tensor:
    inputs = Inputs([Example((text,)) for text in texts], "classification", predictor.tokenizer, predictor.max_length)
    return torch.cat(TrainingTexts(predictor, inputs).vectors())
