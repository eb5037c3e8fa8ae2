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
    """Return the config, and whether its weights are in a stock layout."""
    try:
        values = read_json(path)
        model_type = str(values.get("model_type"))
    except FileNotFoundError as error:
        raise UsageError(f"{name} is not a model: it has no config.json.") from error
    except (ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged: it is not a JSON object. Restore it, or download it again.") from error
    try:
        config = _config_of_type(model_type, values, name)
        parameters = count_parameters(config)
    except (ValueError, TypeError, AttributeError, KeyError, ZeroDivisionError, RuntimeError) as error:
        raise UsageError(f"{path}: {str(error).removeprefix('The config ')} Restore or correct it.") from error
    require_memory(parameters, BYTES_TO_LOAD, torch.device("cpu"), name, "Take a smaller model.")
    if to_train_on:
        require_memory(parameters, BYTES_TO_TRAIN, to_train_on, name, "Take a smaller one, or fine-tune with --lora 8.")
    return config, model_type != GptcliConfig.model_type


def count_parameters(config: GptcliConfig) -> int:
    """Count the weights without making any."""
    with torch.device("meta"):
        return GptcliForCausalLM(config).num_parameters()


def _config_of_type(model_type: Any, values: dict[str, Any], name: str) -> GptcliConfig:
    if model_type == GptcliConfig.model_type:
        return GptcliConfig(**{key: value for key, value in values.items() if key in KNOWN_KEYS})
    if model_type in stock.NORM_OF_TYPE:
        return stock.config_from_stock(values, name)
    if not isinstance(values.get("model_type"), str):
        raise ValueError("it names no model_type.")
    if is_decoder(model_type):
        return config_from_decoder(values, name)
    raise UsageError(
        f'{name} is a model of type "{model_type}", which is not a causal decoder that Transformers knows. '
        f"gptcli takes no encoder and runs no model's own code. Try --model {GPT2_MODEL}."
    )
