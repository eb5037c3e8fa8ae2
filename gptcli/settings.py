"""The settings of a run. Training settings decide its result. Execution settings only decide how it is carried out.

The descriptions here are the source of docs/settings.md.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gptcli.errors import UsageError, suggest
from gptcli.records import Record, as_list, validate

LENGTH_KEYS = ("steps", "epochs", "minutes")
PAPER_FINETUNE_LR = 6.25e-5
LORA_FINETUNE_LR = 5e-4
# These limits are far above real use. They catch a mistyped number before it fills the memory.
MAX_LAYERS, MAX_WIDTH, MAX_TOKENS, MAX_STEPS = 1_000, 2**16, 2**21, 10**8 - 1
Backbone = Literal["transformer", "lstm", "stock"]
LongText = Literal["head", "tail", "both"]
Activation = Literal["gelu", "relu", "silu", "squared-relu"]
Positions = Literal["learned", "rotary", "none"]
Method = Literal["paper", "prompt"]
Schedule = Literal["cosine", "linear", "hold-decay"]
Pooling = Literal["last", "mean"]
# The settings that apply only to the paper's Transformer, each with its name in a model's config.
ARCHITECTURE = {
    "activation": "activation",
    "positions": "positions",
    "ffn_width": "n_inner",
    "tie_embeddings": "tie_embeddings",
}
PAPER_MODEL, GPT2_MODEL = "openai-community/openai-gpt", "openai-community/gpt2"
PROMPT_MODEL = "HuggingFaceTB/SmolLM2-135M"
PRETRAIN_OUT = Path("runs/pretrain")


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [] if value is None else as_list(value)


Names = Annotated[list[str], BeforeValidator(_split_commas)]


class Reading(Record):
    """Options for reading a user's files, for what cannot be detected."""

    encoding: str | None = Field(None, description="The files' encoding, such as cp1250. If unset, it is detected.")
    separator: str | None = Field(None, min_length=1, description="What separates fields. If unset, it is detected.")
    no_header: bool = Field(False, description="Read a table's first row as data, and name its columns 1, 2 and so on.")
    skip_bad_rows: bool = Field(False, description="Skip the rows that cannot be read, and report how many.")

    @field_validator("separator")
    @classmethod
    def _spell_out(cls, separator: str | None) -> str | None:
        return {"\\t": "\t", "tab": "\t", "space": " "}.get(separator or "", separator)

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("there is no such encoding; try utf-8, cp1252, cp1250, latin-1 or shift_jis") from None
        return name

    @property
    def reading(self) -> "Reading":
        """Return these settings alone, out of a record that has more."""
        return Reading(**self.model_dump(include=set(Reading.model_fields)))


class Execution(Record):
    """How a run is carried out. These settings may be changed when a run is resumed."""

    device: str = Field("auto", description="The device to run on: auto, cpu, cuda, cuda:N or mps.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="The number format: fp32, bf16 or fp16. auto takes the fastest that suits the model."
    )
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="The most tokens in one forward pass. If unset, it is chosen to fit the memory."
    )
    threads: int | None = Field(None, ge=1, le=1024, description="The number of CPU threads for each process.")
    gradient_checkpointing: bool = Field(False, description="Save memory by recomputing activations, which is slower.")
    compile: bool = Field(False, description="Compile the model's layers with torch.compile.")
    deterministic: bool = Field(False, description="Make a run on a GPU exactly reproducible, which is slower.")
    save_every: int | None = Field(None, ge=1, description="Also save a checkpoint after every this many steps.")
    save_minutes: float = Field(3, gt=0, description="Save a checkpoint after at most this many minutes.")
    log_every: int = Field(1, ge=1, description="Write a line to metrics.jsonl after every this many steps.")
    tracker: Names = Field([], description="Also send the metrics to these trackers, such as tensorboard or wandb.")
    save_weights: bool = Field(True, description="Keep the final weights. Studies turn this off to save disk space.")


class Training(Record):
    """The settings that pretraining and fine-tuning share. The defaults are the paper's."""

    steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="Train for at most this many steps.")
    epochs: float | None = Field(None, gt=0, le=100_000, description="Make at most this many passes over the data.")
    least_steps: int = Field(0, ge=0, le=MAX_STEPS, description="Add epochs until there are this many steps.")
    batch_size: int = Field(64, ge=1, le=2**16, description="The number of examples in a step, over all processes.")
    lr: float = Field(2.5e-4, gt=0, description="The highest learning rate, which is reached after the warm-up.")
    schedule: Schedule = Field(
        "cosine", description="The learning rate's decay: cosine, linear or hold-decay (flat, then linear)."
    )
    warmup: float = Field(0.002, ge=0, le=1, description="The fraction of the run in which the learning rate rises.")
    warmup_steps: int | None = Field(None, ge=0, description="The warm-up's length in steps. It replaces warmup.")
    optimizer: Literal["adamw", "muon"] = Field(
        "adamw", description="Use adamw, or muon, which trains the layers' matrices with Muon and the rest with AdamW."
    )
    muon_lr: float | None = Field(None, gt=0, description="The learning rate of Muon. If unset, it equals lr.")
    beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's decay rate for its average of gradients.")
    beta2: float = Field(0.999, ge=0, lt=1, description="AdamW's decay rate for its average of squared gradients.")
    epsilon: float = Field(1e-8, gt=0, description="The constant that AdamW adds to avoid dividing by zero.")
    weight_decay: float = Field(0.01, ge=0, description="The weight decay. Biases and layer norms get none.")
    clip_norm: float = Field(1.0, gt=0, description="Scale the gradient down if its norm is larger than this.")
    dropout: float = Field(0.1, ge=0, lt=1, description="The dropout probability in the embeddings and every layer.")
    kernels: bool = Field(True, description="Use fast kernels. Turn this off after editing the attention or loss code.")
    seed: int = Field(0, ge=0, lt=2**32, description="The random seed for new weights, the data order and dropout.")


class PretrainSettings(Reading, Training):
    minutes: float | None = Field(None, gt=0, le=10**6, description="Train for about this many minutes.")
    fit_to_minutes: bool = Field(False, description="Choose the model's size to suit minutes, as --preset auto does.")
    max_tokens: int | None = Field(None, ge=16, description="Use only this many tokens from the corpus's start.")
    layers: int = Field(12, ge=1, le=MAX_LAYERS, description="The number of Transformer layers.")
    width: int = Field(768, ge=1, le=MAX_WIDTH, description="The size of the embeddings and hidden states.")
    heads: int = Field(12, ge=1, le=1024, description="The number of attention heads in each layer.")
    context: int = Field(512, ge=8, le=MAX_TOKENS, description="The context length, in tokens.")
    vocab_size: int = Field(40478, ge=257, le=MAX_TOKENS, description="The vocabulary size of a new tokenizer.")
    norm: Literal["post", "pre"] = Field("post", description="Where layer norms go: post (the paper) or pre (GPT-2).")
    activation: Activation = Field("gelu", description="The activation function: gelu, relu, silu or squared-relu.")
    positions: Positions = Field("learned", description="How positions are encoded: learned, rotary or none.")
    ffn_width: int | None = Field(
        None, ge=1, le=8 * MAX_WIDTH, description="The feed-forward layers' inner size. If unset, it is 4 × width."
    )
    tie_embeddings: bool = Field(True, description="Use the token embeddings as the output layer's weights too.")
    backbone: Backbone = Field(
        "transformer", description="The architecture: transformer, lstm, or stock, which is nanochat's."
    )
    embedding_lr: float | None = Field(None, gt=0, description="The embeddings' learning rate. If unset, it is lr.")
    lstm_units: int | None = Field(None, ge=1, le=MAX_WIDTH, description="The size of the LSTM's hidden state.")
    match_parameters: bool = Field(
        True,
        description="If lstm_units is unset, an LSTM below the paper's size gets as many parameters as the Transformer "
        "of the same settings. Otherwise it gets 2,048 units at width 768, and proportionally more or fewer.",
    )
    full_rate_warmup: int = Field(
        0, ge=0, description="If a post-norm model's warm-up has fewer steps than this, lr is lowered in proportion."
    )
    finetune_lr: float | None = Field(None, gt=0, description="The default learning rate for fine-tuning this model.")
    val_share: float = Field(
        0.01, gt=0, le=0.5, description="The fraction of the corpus to hold out for validation, up to 262,144 tokens."
    )
    snapshots: int = Field(0, ge=0, le=1000, description="Keep this many copies of the model, from log-spaced steps.")
    unwrap: bool = Field(True, description="Join the lines of prose that was wrapped at a fixed width.")
    end_of_document: str | None = Field(
        None, min_length=1, description="A line of only this text ends a document. By default, it is GPT-2's marker."
    )
    text_column: str | None = Field(None, description="The field that holds the text, if the corpus is a table.")

    @field_validator("positions", mode="before")
    @classmethod
    def _none_is_a_kind(cls, positions: Any) -> Any:
        return "none" if positions is None else positions  # which is how --set reads that word

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.backbone == "transformer" and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.positions == "rotary" and self.width % (2 * self.heads):
            raise ValueError(f"rotary positions need a width ({self.width}) that is a multiple of twice the heads")
        changed = self.model_dump(include=set(ARCHITECTURE), exclude_defaults=True)
        if changed and self.backbone != "transformer":
            raise ValueError(
                f"{next(iter(changed))} is a setting of the backbone transformer, and not of {self.backbone}"
            )
        return self


class FinetuneSettings(Training):
    method: Method = Field("paper", description="The method: paper (default with --task) or prompt (with --train).")
    prompt: str | None = Field(
        None, description="The prompt method's words around {text}, and around {other} too for a pair."
    )
    folds: int | None = Field(
        None,
        ge=2,
        le=100,
        description="Cross-validate with this many folds, then train on all rows. none holds out a tenth.",
    )
    epochs: float | None = Field(3, gt=0, le=100_000, description="Make at most this many passes over the data.")
    batch_size: int = Field(32, ge=1, le=2**16, description="The number of examples in a step, over all processes.")
    lr: float = Field(PAPER_FINETUNE_LR, gt=0, description="The highest learning rate. Some models bring their own.")
    schedule: Schedule = Field("linear", description="How the learning rate falls: cosine, linear or hold-decay.")
    lm_coef: float = Field(0.5, ge=0, description="The weight of the auxiliary language-model loss (the paper's λ).")
    head_dropout: float = Field(0.1, ge=0, lt=1, description="The dropout probability before the task's head.")
    max_length: int = Field(512, ge=8, description="Truncate inputs to this many tokens, or to the model's context.")
    long_text: LongText = Field("head", description="Which part of a truncated text to keep: head, tail or both.")
    class_weight: Literal["rare", "balanced"] | None = Field(
        None, description="Weight classes in the loss: rare lifts those with very few rows, balanced makes all equal."
    )
    ngrams: bool = Field(False, description="Blend in an n-gram model if it beats the frozen model on these rows.")
    max_examples: int | None = Field(None, ge=1, description="Use a fixed sample of this size from each split.")
    transfer_layers: int | None = Field(
        None, ge=0, description="Keep the embeddings and this many pretrained layers, and reset the rest."
    )
    freeze_layers: int | None = Field(None, ge=0, description="Do not train the embeddings and this many layers.")
    keep_layers: int | None = Field(None, ge=1, description="Keep only this many layers, and remove those above.")
    temperature: float = Field(1.0, gt=0, description="After training, divide the logits by this to adjust confidence.")
    pooling: Pooling = Field("last", description="What the head reads: the last token, or the mean of all tokens.")
    pretrained: bool = Field(True, description="Start from the model's weights. If false, start from random ones.")
    lora: int | None = Field(None, ge=1, le=1024, description="Train only the head and LoRA adapters of this rank.")
    merge_lora: bool = Field(False, description="With the prompt method, save a whole model instead of adapters.")
    max_train_examples: int | None = Field(None, ge=1, description="Train on at most this many examples.")
    keep_best: bool = Field(False, description="Keep the epoch with the best dev score, instead of the last one.")
    also_score: Names = Field([], description="Score these splits as well as dev. For train, 1,000 rows are scored.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lora and (not self.pretrained or self.transfer_layers is not None):
            raise ValueError("lora keeps every pretrained weight: leave out transfer_layers and pretrained")
        if self.method == "paper" and (self.prompt is not None or self.merge_lora):
            raise ValueError("prompt and merge_lora go with --method prompt")
        if self.folds and self.keep_best:
            raise ValueError("keep_best would choose the weights by the rows that --folds scores: leave one out")
        return self

    @property
    def train_cap(self) -> int | None:
        return min(filter(None, [self.max_examples, self.max_train_examples]), default=None)


Settings = TypeVar("Settings", bound=Training)


def merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings, later ones winning. A length or a warm-up replaces every earlier way of giving it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for alternatives in (LENGTH_KEYS, ("warmup", "warmup_steps")):
            if any(layer.get(key) is not None for key in alternatives):
                merged = {key: value for key, value in merged.items() if key not in alternatives}
        if layer.get("epochs") is not None:
            merged.pop("least_steps", None)
        if "lr" in layer:
            merged.pop("full_rate_warmup", None)
        merged |= layer
    return merged


def require_known(keys: Iterable[str], *kinds: type[Training]) -> None:
    records: list[type[Record]] = [*(kinds or (PretrainSettings, FinetuneSettings)), Execution]
    known = {key: None for record in records for key in record.model_fields}
    for key in keys:
        if key not in known:
            where = " for this command" if kinds else ""
            raise UsageError(f'There is no setting "{key}"{where}. {suggest(str(key), known)}')


def resolve(kind: type[Settings], *layers: Mapping[str, Any]) -> tuple[Settings, Execution]:
    """Merge and validate layers of settings, such as a recipe and then flags. Return training and execution apart."""
    merged = merge_layers({"epochs": kind.model_fields["epochs"].default}, *layers)
    require_known(merged, kind)
    if all(merged.get(key) is None for key in LENGTH_KEYS):
        raise UsageError("The run has no length. Set steps or epochs.")
    what = {"epochs": None} | {key: value for key, value in merged.items() if key in kind.model_fields}
    how = {key: value for key, value in merged.items() if key in Execution.model_fields}
    return validate(kind, what, "Setting"), validate(Execution, how, "Setting")


def default_model() -> str:
    """Return the model that a task starts from when none is named."""
    has_run = (PRETRAIN_OUT / "run.json").exists() or (PRETRAIN_OUT / "config.json").exists()
    return str(PRETRAIN_OUT) if has_run else PAPER_MODEL
