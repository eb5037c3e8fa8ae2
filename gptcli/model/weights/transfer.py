"""Build a model from stored weights, and transfer, remove or freeze some of its layers."""

import re
from collections import Counter
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import CONFIG_MAPPING

from gptcli.errors import UsageError
from gptcli.model.config import GptcliConfig
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.language_model import GptcliForCausalLM
from gptcli.model.weights.decoder_config import stock_config_of

Model = TypeVar("Model", bound=GptcliForCausalLM | TaskModel)
_PAPER_HIDDEN_NORM, _MAX_HIDDEN_NORM = 23, 300  # GPT-2's is 220, and pythia-70m's 440


def without_weights(kind: type[Model], config: GptcliConfig) -> Model:
    """Return a model whose weights have shapes and no memory. Buffers, such as rotary frequencies, are real."""
    with init_empty_weights(include_buffers=False) if config.stock else torch.device("meta"):
        return kind(config)


def embeddings_key(model: Any) -> str:
    table = model.get_input_embeddings().weight
    return next(key for key, parameter in model.named_parameters() if parameter is table)


def with_new_rows(table: Tensor, new_tokens: range, rows: Tensor) -> Tensor:
    known, unused = table[: new_tokens.start], table[new_tokens.stop :]  # a table may be padded with spare rows
    return torch.cat([known.float(), rows.expand(len(new_tokens), *table.shape[1:]), unused.float()])


def grow_output_layer(weights: dict[str, Tensor], new_tokens: range) -> None:
    """Extend an untied output layer with its mean row for each new token, which keeps them unlikely."""
    for key in weights.keys() & {"transformer.lm_head.weight", "transformer.lm_head.bias"}:
        weights[key] = with_new_rows(weights[key], new_tokens, weights[key][: new_tokens.start].float().mean(0))


def assemble(
    kind: type[Model], config: GptcliConfig, weights: dict[str, Tensor], name: str, mapped: bool = False
) -> Model:
    """Build the model from exactly these weights, which it takes over. A missing or unexpected tensor is refused.

    A `mapped` model uses the tensors where they lie in their file, and only its task head. Its next-token logits are
    not checked, as that would read the whole embedding table.
    """
    model = without_weights(kind, config)
    expected = {key: tensor.shape for key, tensor in model.state_dict().items()}
    errors = [f"{key} is missing" for key in expected if key not in weights]
    errors += [f"{key} has no place" for key in weights if key not in expected]
    errors += [f"{key} has the wrong shape" for key in weights if expected.get(key) not in (None, weights[key].shape)]
    if errors:
        more = f", and {len(errors) - 3} more" if len(errors) > 3 else ""
        raise UsageError(f"The weights of {name} do not fit its config.json: {', '.join(errors[:3])}{more}.")
    if not mapped:
        _move_to_own_memory(weights)
    model.load_state_dict({key: tensor.float() for key, tensor in weights.items()}, assign=True)
    model.eval().transformer.verify(name, check_logits=not mapped)
    return model


def _move_to_own_memory(weights: dict[str, Tensor]) -> None:
    """Copy each tensor that lies in a file, which may be replaced later, or shares its memory, or is transposed."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in weights.values())
    for key, tensor in weights.items():
        storage = tensor.untyped_storage()  # only memory that torch has allocated is resizable
        if not storage.resizable() or users[storage.data_ptr()] > 1 or not tensor.is_contiguous():
            weights[key] = torch.empty(tensor.shape).copy_(tensor)


def start_task_model(
    config: GptcliConfig, pretrained: dict[str, Tensor], new_tokens: range, layers: int | None, name: str
) -> TaskModel:
    """Return a model with a new head, the pretrained embeddings, and the first `layers` pretrained layers (None: all).

    New tokens get the paper's N(0, 0.02). In a pre-norm model that is around the mean embedding: around zero, they
    would outscore every real token in GPT-2, whose logits are all far below zero.
    """
    kind = task_model_class(config)
    weights = {key: tensor for key, tensor in pretrained.items() if key.startswith("transformer.")}
    del pretrained  # so that the tensors which are replaced or left out are freed
    weights = {key: tensor for key, tensor in weights.items() if depth_of(key, config) < config.n_layer}
    empty = without_weights(kind, config)
    if new_tokens and (key := embeddings_key(empty)) in weights:
        known = weights[key][: new_tokens.start].float()
        is_tied = "transformer.lm_head.weight" not in weights
        new = (config.initializer_range if is_tied else known.std()) * torch.randn(len(new_tokens), known.shape[1])
        weights[key] = with_new_rows(weights[key], new_tokens, new + known.mean(0) if config.norm == "pre" else new)
    grow_output_layer(weights, new_tokens)
    weights["score.weight"] = config.initializer_range * torch.randn(empty.score.weight.shape)
    if layers is not None:
        fresh = kind(config).state_dict()
        weights |= {key: tensor for key, tensor in fresh.items() if depth_of(key, config) >= layers}
    model = assemble(kind, config, weights, name)
    _shrink_head_if_too_large(model)
    return model


@torch.no_grad()
def _shrink_head_if_too_large(model: TaskModel) -> None:
    """Scale the new head down for very large hidden states, on which it would start out overconfident."""
    config = model.config
    ids = (torch.arange(min(8, config.n_positions)) * 37 + 11) % config.vocab_size
    size = model.transformer(ids[None]).last_hidden_state.norm(dim=-1).median()
    if size > _MAX_HIDDEN_NORM:
        model.score.weight *= _PAPER_HIDDEN_NORM / size


def with_first_layers(config: GptcliConfig, layers: int | None) -> dict[str, Any]:
    """Return the changes to a config that remove the layers above these."""
    if layers is None or not config.stock:
        return {"n_layer": layers or config.n_layer}
    names = CONFIG_MAPPING[config.stock["model_type"]].attribute_map
    stock = config.stock | {names.get("num_hidden_layers", "num_hidden_layers"): layers}
    for key, value in stock.items():
        if isinstance(value, list) and len(value) == config.n_layer:  # such as each layer's kind of attention
            stock[key] = value[:layers]
    if stock["model_type"] == "gpt_neo":  # it lists its layers' kinds of attention as patterns that repeat
        stock["attention_types"] = [[stock_config_of(config).attention_layers[:layers], 1]]
    return {"n_layer": layers, "stock": stock}


def freeze_layers(model: TaskModel, layers: int) -> None:
    """Freeze the embeddings and the first layers. With all layers frozen, only the head is trained."""
    for key, parameter in model.named_parameters():
        if not key.startswith("score.") and depth_of(key, model.config) < layers:
            parameter.requires_grad_(False)


def depth_of(key: str, config: GptcliConfig) -> int:
    """Return the layer that a tensor belongs to. The final norm goes with the last; embeddings and head are -1."""
    if match := re.search(r"\.(\d+)\.", key):
        return int(match[1])
    return config.n_layer - 1 if re.match(r"transformer\.(decoder\.)*(ln_f|norm|final_)", key) else -1
