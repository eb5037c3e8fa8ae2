"""A stock decoder's config, in and out. It may be anyone's, so only keys that describe the model are kept."""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from gptcli.errors import UsageError
from gptcli.model.config import GptcliConfig
from gptcli.settings import MOST_LAYERS, MOST_TOKENS

# Their attention is all in the function that can be swapped, and each is tested against its plain `forward`.
FLAT_FAMILIES = ("gemma", "gpt_neox", "llama", "nanochat", "olmo2", "phi", "qwen2", "qwen3")
_CARRIED = ("pretraining_tokens", "finetune_lr")
_NOT_OF_THE_MODEL = {field.name for field in fields(PreTrainedConfig)} | {"use_cache", "num_labels", *_CARRIED}


def is_decoder(model_type: object) -> bool:
    """Encoders and encoder-decoders have causal classes too, but not the weights for them."""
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
        n_positions=min(context, MOST_TOKENS),
        n_embd=stock.hidden_size,
        n_layer=stock.num_hidden_layers,
        n_head=getattr(stock, "num_attention_heads", 1),
        pretraining_tokens=values.get("pretraining_tokens"),
        finetune_lr=values.get("finetune_lr"),
    )


def nanochat_config(layers: int, width: int, heads: int, context: int) -> dict[str, Any]:
    """Rotary positions, normed queries and keys, squared ReLU, no biases, and an output table of its own."""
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


def may_run_flat(stock: Any) -> bool:
    """A short input cannot show a sliding window."""
    has_window = getattr(stock, "sliding_window", None) and getattr(stock, "use_sliding_window", True)
    return stock.model_type in FLAT_FAMILIES and not has_window


def logit_scale(stock: Any) -> float:
    """Return what the family multiplies its logits by. Others have keys of these names, with other meanings."""
    if stock.model_type.startswith("granite"):
        return 1 / getattr(stock, "logits_scaling", 1)
    return getattr(stock, "logit_scale", 1) if stock.model_type.startswith("cohere") else 1


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Keep the family's own fields, and numbers, as older configs name some differently. Neither can name code."""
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
    if any(isinstance(size, int) and size > MOST_LAYERS for key, size in plain.items() if key.endswith("layers")):
        raise ValueError(f"it has more than {MOST_LAYERS:,} layers.")
    try:
        return kind(**plain)
    except Exception as error:  # the configs' own checks raise errors of several classes
        raise ValueError(" ".join(str(error).split())) from error
