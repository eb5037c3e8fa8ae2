"""Convert weights and configs to and from Transformers: `openai-gpt` and `gpt2` by renaming, other decoders whole."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from gptcli.errors import UsageError
from gptcli.model.config import GptcliConfig
from gptcli.model.stock_decoder import StockDecoder
from gptcli.model.weights.decoder_config import rope_for_version_4, stock_config_of
from gptcli.system.files import read_json, write_json
from gptcli.system.hub import OUTPUT_LAYER_FILE

NORM_OF_TYPE: dict[str, Any] = {"openai-gpt": "post", "gpt2": "pre"}
_OPENAI_NAMES = {"wte": "tokens_embed", "wpe": "positions_embed"}
# Transformers' projections are stored (in, out). Some are square, so a missed transpose would raise no error.
_TRANSPOSED = re.compile(r"\.(c_attn|c_proj|c_fc)\.weight$")
_CONSTANT_BUFFERS = re.compile(r"\.attn\.(bias|masked_bias)$|position_ids$")
_SHAPE_FIELDS = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "layer_norm_epsilon")
_CARRIED_FIELDS = ("pretraining_tokens", "finetune_lr", "tie_embeddings")
_ACTIVATION_KEYS = {"post": "afn", "pre": "activation_function"}
# From Transformers' names to ours. Our GELU is the tanh form, which GPT-2 does not call "gelu".
_ACTIVATIONS = {
    "post": {"gelu": "gelu", "relu": "relu", "silu": "silu"},
    "pre": {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "silu": "silu", "relu2": "squared-relu"},
}
_SUPPORTED_VALUES = {
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def config_from_stock(stock: dict[str, Any], name: str) -> GptcliConfig:
    norm = NORM_OF_TYPE[stock["model_type"]]
    activation_key, activations = _ACTIVATION_KEYS[norm], _ACTIVATIONS[norm]
    for key, supported in (_SUPPORTED_VALUES | {activation_key: tuple(activations)}).items():
        if stock.get(key, supported[0]) not in supported:
            known = " or ".join(map(str, supported))
            raise UsageError(f"{name} has {key}={stock[key]}, and gptcli's model has only {key}={known}.")
    fields: dict[str, Any] = {"vocab_size": 50257, "n_positions": 1024} if stock["model_type"] == "gpt2" else {}
    fields |= {key: stock[key] for key in (*_SHAPE_FIELDS, *_CARRIED_FIELDS, "n_inner") if key in stock}
    if activation_key in stock:
        fields["activation"] = activations[stock[activation_key]]
    return GptcliConfig(norm=norm, **fields)


def weights_from_stock(stock: dict[str, Tensor], name: str, is_tied: bool) -> dict[str, Tensor]:
    """Rename GPT or GPT-2 tensors for gptcli's model. An unexpected one is kept, so that loading refuses it."""
    weights = {}
    for key, tensor in stock.items():
        if _CONSTANT_BUFFERS.search(key) or (key == "lm_head.weight" and is_tied):
            continue
        if key != "score.weight":
            key = "transformer." + key.removeprefix("transformer.")
        for ours, theirs in _OPENAI_NAMES.items():
            key = key.replace(theirs, ours)
        weights[key] = tensor.T if _TRANSPOSED.search(key) else tensor
    if is_tied and (output := stock.get("lm_head.weight")) is not None:
        embeddings = weights.setdefault("transformer.wte.weight", output)
        if not torch.equal(output, embeddings):
            raise UsageError(f"{name} has an output layer apart from its embeddings, and gptcli's model ties them.")
    return weights


def unsupported_setting(config: GptcliConfig) -> str | None:
    """Return a setting of the model that no Transformers class can express, if it has one."""
    if config.backbone == "stock":
        return None
    if config.backbone == "lstm":
        return "an LSTM in place of the Transformer"
    if config.positions == "rotary":
        return "positions=rotary"
    if config.activation not in _ACTIVATIONS[config.norm].values():
        return f"activation={config.activation} with norm={config.norm}"
    if config.norm == "post" and config.n_inner not in (None, 4 * config.n_embd):
        return f"ffn_width={config.n_inner} with norm=post"
    return None


def unsupported_head(config: GptcliConfig) -> str | None:
    """Describe the task head if no Transformers class can express it."""
    if config.pooling != "last":
        return f"pooling={config.pooling}"
    if config.problem_type == "regression":
        return "a regression head"
    has_class = not config.stock or config.stock["model_type"] in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not has_class or config.task_format not in ("classification", "entailment"):
        return f"a {config.task_format} head"
    return None


def write_model(model: Any, folder: Path) -> str:
    """Write the weights and config.json, and return the name of the Transformers class."""
    backbone, config, is_classifier = model.transformer, model.config, model.config.task_format is not None
    weights = model.state_dict()
    if isinstance(backbone, StockDecoder):
        kind = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
        exported = backbone.as_stock(kind, **_carried_out(config))
        if is_classifier:
            exported.load_state_dict({"score.weight": weights["score.weight"]}, strict=False, assign=True)
        if any(parameter.is_meta for parameter in exported.parameters()):
            raise UsageError(f"{type(exported).__name__} has another kind of head. Use --onnx or --language-model.")
        exported.save_pretrained(folder, max_shard_size="1TB")
        saved = read_json(folder / "config.json")
        write_json(folder / "config.json", rope_for_version_4(config.stock, saved) | saved)
        output_layer = backbone.lm_head.state_dict() if backbone.lm_head else {}
    else:
        weights = weights_to_stock(weights, config)
        output_layer = {key: weights.pop(key) for key in ["lm_head.weight"] if is_classifier and key in weights}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        write_json(folder / "config.json", config_to_stock(config))
    if is_classifier and output_layer:  # a classifier has no place for it, and fine-tuning the export again needs it
        save_file(output_layer, folder / OUTPUT_LAYER_FILE)
    return read_json(folder / "config.json")["architectures"][0]


def _carried_out(config: GptcliConfig) -> dict[str, Any]:
    """Return the fields that every exported config copies from gptcli's."""
    keys = ["bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tokens", "finetune_lr"]
    if config.task_format is not None:
        keys += ["id2label", "label2id", "problem_type"]
    return {key: getattr(config, key) for key in keys}


def config_to_stock(config: GptcliConfig) -> dict[str, Any]:
    is_gpt2 = config.norm == "pre"
    family = "GPT2" if is_gpt2 else "OpenAIGPT"
    stock = {key: getattr(config, key) for key in (*_SHAPE_FIELDS, "tie_embeddings")} | _carried_out(config)
    stock |= dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.dropout)
    stock |= {"model_type": "gpt2", "n_inner": config.n_inner} if is_gpt2 else {"model_type": "openai-gpt"}
    stock["tie_word_embeddings"] = config.tie_embeddings
    activations = _ACTIVATIONS[config.norm]
    stock[_ACTIVATION_KEYS[config.norm]] = next(key for key in activations if activations[key] == config.activation)
    kind = "LMHeadModel" if config.task_format is None else "ForSequenceClassification"
    return stock | {"architectures": [family + kind]}


def weights_to_stock(weights: dict[str, Tensor], config: GptcliConfig) -> dict[str, Tensor]:
    if config.positions == "none":  # Transformers always adds position embeddings, so they are zero
        weights = weights | {"transformer.wpe.weight": torch.zeros(config.n_positions, config.n_embd)}
    stock = {}
    for key, tensor in weights.items():
        key = key.replace("transformer.lm_head.", "lm_head.")
        if config.norm == "post":
            for ours, theirs in _OPENAI_NAMES.items():
                key = key.replace(ours, theirs)
        stock[key] = (tensor.T if _TRANSPOSED.search(key) else tensor).contiguous()
    return stock


def read_decoder(folder: Path, config: GptcliConfig, name: str) -> dict[str, Tensor]:
    """Load a decoder's weights through Transformers, and return them under gptcli's names."""
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False, "output_loading_info": True}
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(folder, config=stock_config_of(config), **options)
    except Exception as error:
        raise UsageError(f"The weights of {name} are damaged, or do not fit its config.json.") from error
    model, report = loaded
    head = model.get_output_embeddings()
    head_name = next(name for name, module in model.named_modules() if module is head)
    missing = sorted(report["missing_keys"])
    if missing and all(key.startswith(f"{head_name}.") for key in missing):
        _load_output_layer(head, folder / OUTPUT_LAYER_FILE, name)
        missing = []
    errors = [f"{key} is missing" for key in missing]
    errors += [f"{key} has no place" for key in sorted(report["unexpected_keys"]) if key != "score.weight"]
    if errors:
        raise UsageError(f"The weights of {name} do not fit its config.json: {', '.join(errors[:3])}.")

    weights = model.base_model.state_dict(prefix="transformer.decoder.")
    if head.weight is not model.get_input_embeddings().weight or head.bias is not None:
        weights |= head.state_dict(prefix="transformer.lm_head.")
    if config.task_format and "score.weight" in report["unexpected_keys"]:
        with safe_open(folder / "model.safetensors", "pt") as file:
            weights["score.weight"] = file.get_tensor("score.weight")
    return weights


def _load_output_layer(layer: torch.nn.Module, path: Path, name: str) -> None:
    try:
        layer.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise UsageError(
            f"{name} has no output layer that can be read, as is usual for a classifier. Give the run that "
            "it was exported from, or export that again, or give the language model that it was fine-tuned from."
        ) from error
