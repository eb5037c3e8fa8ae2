"""Read a model's config.json, and refuse a model that is of the wrong kind or too large."""

from pathlib import Path
from typing import Any

import torch

from gptcli.errors import UsageError
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.config import KNOWN_KEYS
from gptcli.model.weights import stock
from gptcli.model.weights.decoder_config import config_from_decoder, is_decoder
from gptcli.settings import GPT2_MODEL
from gptcli.system.files import read_json
from gptcli.system.memory import BYTES_TO_LOAD, BYTES_TO_TRAIN, require_memory


def read_config(path: Path, name: str, to_train_on: torch.device | None) -> tuple[GptcliConfig, bool]:
    """Return the config, and whether the weights are named as in Transformers rather than as in gptcli."""
    try:
        values = read_json(path)
        config = _config_from(values, name)
        config.architectures = values.get("architectures")
        parameters = count_parameters(config)
    except FileNotFoundError as error:
        raise UsageError(f"{name} is not a model: it has no config.json.") from error
    except (ValueError, TypeError, AttributeError, KeyError, ZeroDivisionError, RuntimeError) as error:
        raise UsageError(
            f"{path} is damaged: {str(error).removeprefix('The config ').rstrip('.')}. Restore or correct it."
        ) from error
    require_memory(parameters, BYTES_TO_LOAD, torch.device("cpu"), name, "Use a smaller model.")
    if to_train_on:
        require_memory(parameters, BYTES_TO_TRAIN, to_train_on, name, "Use a smaller one, or fine-tune with --lora 8.")
    return config, values["model_type"] != GptcliConfig.model_type


def count_parameters(config: GptcliConfig) -> int:
    """Count the parameters without allocating them."""
    with torch.device("meta"):
        return GptcliForCausalLM(config).num_parameters()


def _config_from(values: Any, name: str) -> GptcliConfig:
    if not isinstance(values, dict) or not isinstance(model_type := values.get("model_type"), str):
        raise ValueError("it names no model_type")
    if model_type == GptcliConfig.model_type:
        return GptcliConfig(**{key: value for key, value in values.items() if key in KNOWN_KEYS})
    if model_type in stock.NORM_OF_TYPE:
        return stock.config_from_stock(values, name)
    if is_decoder(model_type):
        return config_from_decoder(values, name)
    raise UsageError(
        f'{name} is a model of type "{model_type}", which is not a causal decoder that Transformers knows. '
        f"gptcli does not load encoders or run a model's own code. Try --model {GPT2_MODEL}."
    )
