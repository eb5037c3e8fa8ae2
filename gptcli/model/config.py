"""A model's configuration, which is stored as config.json. The defaults are the paper's."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, create_model
from transformers import PreTrainedConfig

from gptcli.errors import UsageError
from gptcli.records import Record, validate
from gptcli.settings import MAX_LAYERS, MAX_TOKENS, MAX_WIDTH, Activation, Backbone, Pooling, Positions

MODEL_FORMAT_VERSION = 1
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Probability = Annotated[float, Field(ge=0, le=1)]


class ConfigError(UsageError, ValueError):
    """A config holds a value that no model can have."""


class GptcliConfig(PreTrainedConfig):
    """A model's architecture, and the few other facts that are stored with its weights.

    Attributes:
        norm: "post" is the paper's block. "pre" is GPT-2's, which adds a final norm.
        backbone: "transformer", "lstm" for the paper's ablation, or "stock" for any decoder of Transformers.
        stock: The Transformers config of that decoder, if the backbone is "stock".
        lora_rank, base_model, base_commit, base_fingerprint: Set if the folder stores only LoRA adapters.
        dropout: The dropout probability for embeddings, attention weights and residual branches.
        kernels: If False, attention and the language-model loss use their plain formulas, and no fast kernels.
        task_format: The input format that a fine-tuned head expects.
        prompt: The words before, between and after the texts. They replace the paper's three task tokens.
        target_mean, target_std: These convert a regression head's standardised output back to the target's units.
        class_weights: How much an example of each class counts in the loss.
        pretraining_tokens: How many tokens the weights were pretrained on, where that is known.
        finetune_lr: The learning rate for fine-tuning this model, if it is not the paper's.
        lacks_top_layers: The base model's top layers were removed, so this one cannot predict text.
        blends_ngrams: Predictions blend the head's logits with the n-gram model that is stored beside the weights.
        out_of_scope_threshold: A text whose cosine to every class's centroid is below this belongs to none of them.
    """

    model_type = "gptcli"
    attribute_map = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    keys_to_ignore_at_inference = ["cache"]

    format_version: Annotated[int, Field(le=MODEL_FORMAT_VERSION)] = MODEL_FORMAT_VERSION
    vocab_size: Tokens = 40478
    n_positions: Tokens = 512
    n_embd: Width = 768
    n_layer: Annotated[int, Field(ge=1, le=MAX_LAYERS)] = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    norm: Literal["post", "pre"] = "post"
    activation: Activation = "gelu"
    positions: Positions = "learned"
    tie_embeddings: bool = True
    backbone: Backbone = "transformer"
    stock: dict[str, Any] | None = None
    lstm_units: Width = 2048
    layer_norm_epsilon: NonNegativeFloat = 1e-5
    initializer_range: NonNegativeFloat = 0.02
    dropout: Probability = 0.1
    head_dropout: Probability = 0.1
    kernels: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    task_format: Literal["classification", "entailment", "similarity", "multiple-choice"] | None = None
    pooling: Pooling = "last"
    prompt: list[str] | None = None
    target_mean: float = 0.0
    target_std: PositiveFloat = 1.0
    class_weights: list[NonNegativeFloat] | None = None
    pretraining_tokens: int | None = None
    finetune_lr: PositiveFloat | None = None
    lacks_top_layers: bool = False
    blends_ngrams: bool = False
    out_of_scope_threshold: float | None = None
    lora_rank: PositiveInt | None = None
    base_model: str | None = None
    base_commit: str | None = None
    base_fingerprint: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # Such a key can name code on the Hub, which Transformers would fetch. These models have no use for one.
        super().__post_init__(**{key: value for key, value in kwargs.items() if "implementation" not in key})
        try:
            self.update(dict(validate(_CheckedFields, {name: getattr(self, name) for name in _FIELDS}, "The config")))
        except UsageError as error:
            raise ConfigError(str(error)) from None
        if self.backbone == "transformer" and self.n_embd % self.n_head:
            raise ConfigError(f"The config n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}).")
        if (self.backbone == "stock") != bool(self.stock):
            raise ConfigError('The config stock must be given if, and only if, the backbone is "stock".')

    @property
    def shape_summary(self) -> str:
        body = f"LSTM of {self.lstm_units:,} units" if self.backbone == "lstm" else f"{self.n_layer} layers"
        family = f"{self.stock.get('model_type')}, " if self.stock else ""
        return f"{family}{body}, width {self.n_embd}"


_FIELDS: dict[str, Any] = {name: (kind, ...) for name, kind in GptcliConfig.__annotations__.items()}
KNOWN_KEYS = {*_FIELDS, "id2label", "label2id", "problem_type", "architectures"}
_CheckedFields = create_model("_CheckedFields", __base__=Record, **_FIELDS)
