"""Settings, of two kinds: what a run is, and how it is carried out. Only the first kind decides the result.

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
# Each is far above real use, and keeps a slip of the finger from running away.
MOST_LAYERS, MOST_WIDTH, MOST_TOKENS, MOST_STEPS = 1_000, 2**16, 2**21, 10**8 - 1
Backbone = Literal["transformer", "lstm", "stock"]
LongText = Literal["head", "tail", "both"]
Activation = Literal["gelu", "relu", "silu", "squared-relu"]
Positions = Literal["learned", "rotary", "none"]
Method = Literal["paper", "prompt"]
Pooling = Literal["last", "mean"]
# What only the paper's Transformer can vary. Each setting is followed by its name in a model's config.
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
    """How to read a user's files, where they cannot tell that themselves."""

    encoding: str | None = Field(None, description="Of text files, such as cp1250. Unset: detected.")
    separator: str | None = Field(None, min_length=1, description="Between the fields of a table. Unset: detected.")
    no_header: bool = Field(False, description="A table's first row is data. Its columns are named 1, 2 and so on.")
    skip_bad_rows: bool = Field(False, description="Leave out, and count, the rows that cannot be read.")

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
    """How a run is carried out. These may change between tries of one run."""

    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="auto: bf16 if native, or a GPU's fp16."
    )
    micro_batch_tokens: int | None = Field(None, ge=1, description="Tokens in one pass. Unset: sized from memory.")
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads for each process.")
    gradient_checkpointing: bool = Field(False, description="Recompute activations, to save memory.")
    compile: bool = Field(False, description="Compile the blocks with torch.compile.")
    deterministic: bool = Field(False, description="Use only kernels that repeat bit for bit, as a CPU's do.")
    save_every: int | None = Field(None, ge=1, description="Also take a checkpoint every this many updates.")
    save_minutes: float = Field(3, gt=0, description="Take a checkpoint at least this often.")
    log_every: int = Field(1, ge=1, description="Updates between lines of metrics.jsonl.")
    tracker: Names = Field([], description="Accelerate trackers to log to, such as tensorboard.")
    save_weights: bool = Field(True, description="Keep the final weights. Study cells turn this off.")


class Training(Record):
    """What pretraining and fine-tuning have in common. The defaults are the paper's."""

    steps: int | None = Field(None, ge=1, le=MOST_STEPS, description="Length in updates. The shortest length holds.")
    epochs: float | None = Field(None, gt=0, le=100_000, description="Length in passes over the data.")
    least_steps: int = Field(0, ge=0, le=MOST_STEPS, description="More epochs are added to reach this many updates.")
    batch_size: int = Field(64, ge=1, le=2**16, description="Examples in one update, over all processes.")
    lr: float = Field(2.5e-4, gt=0, description="Peak learning rate of AdamW.")
    schedule: Literal["cosine", "linear", "hold-decay"] = Field("cosine", description="How the rate falls to zero.")
    warmup: float = Field(0.002, ge=0, le=1, description="Warm-up, as a share of the run.")
    warmup_steps: int | None = Field(None, ge=0, description="Warm-up in updates, in place of a share.")
    optimizer: Literal["adamw", "muon"] = Field("adamw", description="muon: Muon for matrices, AdamW for the rest.")
    muon_lr: float | None = Field(None, gt=0, description="Peak rate of Muon, on AdamW's scale. Unset: lr.")
    beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's β1.")
    beta2: float = Field(0.999, ge=0, lt=1, description="AdamW's β2.")
    epsilon: float = Field(1e-8, gt=0, description="AdamW's ε.")
    weight_decay: float = Field(0.01, ge=0, description="Decoupled decay, on all but biases and gains.")
    clip_norm: float = Field(1.0, gt=0, description="The gradient's norm is clipped to this.")
    dropout: float = Field(0.1, ge=0, lt=1, description="On embeddings, attention weights and residual branches.")
    kernels: bool = Field(True, description="false: train through the plain formulas of attention and L1, as written.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides new weights, data order and dropout.")


class PretrainSettings(Reading, Training):
    minutes: float | None = Field(None, gt=0, le=10**6, description="Length in minutes, fixed as steps at the start.")
    fit_to_minutes: bool = Field(False, description="Choose the size, vocabulary, context and batch for `minutes`.")
    max_tokens: int | None = Field(None, ge=16, description="Read at most this much. A Hub data set is then streamed.")
    layers: int = Field(12, ge=1, le=MOST_LAYERS, description="Transformer blocks.")
    width: int = Field(768, ge=1, le=MOST_WIDTH, description="Size of the embeddings and hidden states.")
    heads: int = Field(12, ge=1, le=1024, description="Attention heads.")
    context: int = Field(512, ge=8, le=MOST_TOKENS, description="Tokens in one training sequence.")
    vocab_size: int = Field(40478, ge=257, le=MOST_TOKENS, description="Size of the tokenizer to learn.")
    norm: Literal["post", "pre"] = Field("post", description="post is the paper's block, pre is GPT-2's.")
    activation: Activation = Field("gelu", description="In the feed-forward layer: gelu, relu, silu or squared-relu.")
    positions: Positions = Field("learned", description="learned embeddings, rotary queries and keys, or none.")
    ffn_width: int | None = Field(None, ge=1, le=8 * MOST_WIDTH, description="Of the feed-forward. Unset: 4 × width.")
    tie_embeddings: bool = Field(True, description="false: the output layer has weights of its own.")
    backbone: Backbone = Field("transformer", description="lstm is the paper's ablation. A new stock one is nanochat.")
    embedding_lr: float | None = Field(None, gt=0, description="Peak rate of the token embeddings. Unset: lr.")
    lstm_units: int | None = Field(None, ge=1, le=MOST_WIDTH, description="Unset: 2,048 at width 768, or pro rata.")
    full_rate_warmup: int = Field(0, ge=0, description="A shorter warm-up, in updates, lowers a post-norm model's lr.")
    finetune_lr: float | None = Field(None, gt=0, description="The fine-tuning rate that this model brings with it.")
    val_share: float = Field(0.01, gt=0, le=0.5, description="Share of the tokens held out, up to 262,144 of them.")
    snapshots: int = Field(
        0, ge=0, le=1000, description="Models to keep from log-spaced updates, the last one included."
    )
    unwrap: bool = Field(True, description="Join the lines of hard-wrapped paragraphs.")
    end_of_document: str | None = Field(None, min_length=1, description="A line that holds only this ends a document.")
    text_column: str | None = Field(None, description="The field of a JSON Lines, Parquet or Hub corpus to read.")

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
    method: Method = Field("paper", description="paper, or prompt, which is the default for --train and has its own.")
    prompt: str | None = Field(None, description="For that method: words around {text}, or around {text} and {other}.")
    folds: int | None = Field(None, ge=2, le=100, description="Score every row once, and train on all of them.")
    epochs: float | None = Field(3, gt=0, le=100_000, description="Length in passes over the data.")
    batch_size: int = Field(32, ge=1, le=2**16, description="Examples in one update, over all processes.")
    lr: float = Field(PAPER_FINETUNE_LR, gt=0, description="Peak learning rate, unless the model brings its own.")
    schedule: Literal["cosine", "linear", "hold-decay"] = Field("linear", description="How the rate falls to zero.")
    lm_coef: float = Field(0.5, ge=0, description="λ, the weight of the auxiliary language-model loss.")
    head_dropout: float = Field(0.1, ge=0, lt=1, description="Dropout before the task head.")
    max_length: int = Field(512, ge=8, description="Inputs are cut to this many tokens, or to the model's context.")
    long_text: LongText = Field("head", description="What stays of a text that is cut: head, tail, or both ends.")
    class_weight: Literal["balanced"] | None = Field(None, description="balanced: each class counts alike in the loss.")
    max_examples: int | None = Field(None, ge=1, description="Cap every split, with a sample that ignores the seed.")
    transfer_layers: int | None = Field(None, ge=0, description="Keep the embeddings and this many layers only.")
    freeze_layers: int | None = Field(None, ge=0, description="Leave the embeddings and this many layers untrained.")
    keep_layers: int | None = Field(None, ge=1, description="Remove the layers above this many.")
    temperature: float = Field(1.0, gt=0, description="After training, the head's scores are divided by this.")
    pooling: Pooling = Field("last", description="What the head reads: the last token, or the mean of all.")
    pretrained: bool = Field(True, description="false: take the model's shape and tokenizer, and none of its weights.")
    lora: int | None = Field(None, ge=1, le=1024, description="Train only LoRA matrices of this rank, and the head.")
    merge_lora: bool = Field(
        False, description="With the method prompt: store whole weights, and not what LoRA trained."
    )
    max_train_examples: int | None = Field(None, ge=1, description="Cap the training split alone.")
    keep_best: bool = Field(False, description="Keep the epoch with the best dev score, not the last.")
    also_score: Names = Field([], description="Splits to score besides dev. train is scored on a sample of 1,000.")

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
    """Later layers win. One that sets the run's length, warm-up or rate replaces every earlier way of giving it."""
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
    """Check layers of settings, such as a recipe and then flags, and sort them into the two kinds."""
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
