"""Read and build the config of a Transformers decoder. It is untrusted, so only architecture keys are kept."""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from gptcli.errors import UsageError
from gptcli.model.config import GptcliConfig
from gptcli.settings import MAX_LAYERS, MAX_TOKENS

# These families let gptcli replace their attention function. Each is tested against its plain `forward`.
FLAT_FAMILIES = ("gemma", "gpt_neox", "llama", "nanochat", "olmo2", "phi", "qwen2", "qwen3")
_CARRIED = ("pretraining_tokens", "finetune_lr")
_NOT_OF_THE_MODEL = {field.name for field in fields(PreTrainedConfig)} | {"use_cache", "num_labels", *_CARRIED}


def is_decoder(model_type: object) -> bool:
    """Tell whether the type is decoder-only. Encoders have causal classes too, but not the weights for them."""
    others = {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    is_causal = isinstance(model_type, str) and model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return is_causal and model_type not in others


def config_from_decoder(values: dict[str, Any], name: str) -> GptcliConfig:
    if values.get("quantization_config"):
        raise UsageError(f"{name} is quantised. Give --model the weights in full precision.")
    stock = _build(values)
    context = getattr(stock, "max_position_embeddings", None) or getattr(stock, "max_seq_len", None) or 2048
    rope = getattr(stock, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this, one long text would change the positions of its whole batch
        context = rope.get("original_max_position_embeddings", context)
    return GptcliConfig(
        backbone="stock",
        stock=_plain(values),
        norm="pre",
        vocab_size=stock.vocab_size,
        n_positions=min(context, MAX_TOKENS),
        n_embd=stock.hidden_size,
        n_layer=stock.num_hidden_layers,
        n_head=getattr(stock, "num_attention_heads", 1),
        pretraining_tokens=values.get("pretraining_tokens"),
        finetune_lr=values.get("finetune_lr"),
    )


def nanochat_config(layers: int, width: int, heads: int, context: int) -> dict[str, Any]:
    """Return a nanochat config: rotary positions, QK norm, squared ReLU, no biases and an untied output layer."""
    if width % (2 * heads):
        raise UsageError(f"Rotary positions need a width ({width}) that is a multiple of twice the heads ({heads}).")
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    shape |= {"num_attention_heads": heads, "max_position_embeddings": context}
    return {"model_type": "nanochat", "final_logit_softcapping": None, **shape}


def stock_config_of(config: GptcliConfig, **changes: Any) -> Any:
    tokens = {"vocab_size": config.vocab_size, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    stock = _build((config.stock or {}) | tokens | {"attention_dropout": config.dropout})
    stock.update(changes)
    return stock


def rope_for_version_4(publishers: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Return the rotary settings under their old names too. Transformers 4 silently ignores `rope_parameters`."""
    old = {key: value for key, value in publishers.items() if key.startswith(("rope_", "rotary_"))}
    rope = saved.get("rope_parameters") or {}
    names = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
    if saved["model_type"] == "gpt_neox":
        names |= {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
    old |= {name: rope[key] for name, key in names.items() if key in rope}
    if rope.get("rope_type", "default") != "default":
        old["rope_scaling"] = {key: value for key, value in rope.items() if key not in names}
    return old


def may_run_flat(stock: Any) -> bool:
    """Tell whether the model may run on unpadded batches, whose attention does not implement a sliding window."""
    has_window = getattr(stock, "sliding_window", None) and getattr(stock, "use_sliding_window", True)
    return stock.model_type in FLAT_FAMILIES and not has_window


def logit_scale(stock: Any) -> float:
    """Return what the family multiplies its logits by. Others have keys of these names, with other meanings."""
    if stock.model_type.startswith("granite"):
        return 1 / getattr(stock, "logits_scaling", 1)
    return getattr(stock, "logit_scale", 1) if stock.model_type.startswith("cohere") else 1


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Keep the family's declared fields, and any number, since older configs use other names. None can name code."""
    if not is_decoder(values.get("model_type")):
        raise ValueError(f"{values.get('model_type')} is not a kind of causal decoder.")
    own = {field.name for field in fields(CONFIG_MAPPING[values["model_type"]])} | {"model_type", "rope_scaling"}

    def describes_the_model(key: str) -> bool:
        is_foreign = key in _NOT_OF_THE_MODEL or key.startswith("_") or "implementation" in key
        return not is_foreign and (key in own or isinstance(values[key], int | float))

    return {key: values[key] for key in filter(describes_the_model, values)}


def _build(values: dict[str, Any]) -> Any:
    plain = _plain(values)
    kind: Any = CONFIG_MAPPING[plain.pop("model_type")]
    for key, part in kind.sub_configs.items():
        if isinstance(plain.get(key), dict):
            if getattr(part, "model_type", True):  # MPT's part is no model, only the settings of its attention
                raise ValueError("it is made of several models, and gptcli takes a single decoder.")
            plain[key] = {name: value for name, value in plain[key].items() if name in part.__annotations__}
    if any(isinstance(size, int) and size > MAX_LAYERS for key, size in plain.items() if key.endswith("layers")):
        raise ValueError(f"it has more than {MAX_LAYERS:,} layers.")
    try:
        return kind(**plain)
    except Exception as error:  # the configs' own checks raise errors of several classes
        raise ValueError(" ".join(str(error).split())) from error
