"""The prompt method's prompts and constants. recipes/methods/prompt.yaml holds and explains them."""

from typing import Any

from gptcli.data.tasks.examples import Format
from gptcli.records import Recipe, Record, read_recipe, recipes_root


class HeadConstants(Record):
    shrinkage: float
    folds: int
    initial_logit_scale: float
    zero_shot_logit_scale: float


class ModelConstants(Record):
    keep_layers: dict[Format, int] = {}


class PromptRecipe(Recipe):
    settings: dict[str, Any]
    min_parameters: int
    small_model_settings: dict[str, Any]
    large_model_settings: dict[str, Any]
    lora_settings: dict[str, Any]
    tuned_layers: int
    temperature: float
    prompts: dict[Format, str]
    min_length_for_prompt: int
    min_lead_of_ngrams: float
    head: HeadConstants
    models: dict[str, ModelConstants]


RECIPE = read_recipe(PromptRecipe, recipes_root() / "methods" / "prompt.yaml")
