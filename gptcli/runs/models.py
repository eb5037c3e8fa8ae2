"""What `--model` names: a run folder, or stock weights in a folder or on the Hub. Loading never runs their code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file
from torch import Tensor

from gptcli.data.tasks.recipe import Task
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import Unavailable, UsageError
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.heads import task_model_class
from gptcli.model.weights import stock
from gptcli.model.weights.lora import merge_lora
from gptcli.model.weights.stock import read_decoder
from gptcli.model.weights.transfer import assemble
from gptcli.runs.checkpoints import Checkpoints, Unfinished
from gptcli.runs.configs import read_config
from gptcli.runs.folder import RunFolder, differences
from gptcli.runs.record import Identity, RunRecord, read_run
from gptcli.runs.saving import ADAPTER_FILE, without_progress_bars
from gptcli.scoring.predictions import Predictor
from gptcli.settings import GPT2_MODEL, LongText
from gptcli.system import hub
from gptcli.system.files import file_fingerprint, fingerprint, refuse_lfs_pointer, weight_files
from gptcli.system.hardware import Hardware

KEPT_START = "checkpoints/start"
_SHAPE = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "norm", "backbone", "lstm_units", "n_inner")
_OF_TASK = {"id2label", "label2id", "problem_type", "task_format", "target_mean", "target_std", "class_weights"}
_OF_TASK |= {"architectures", "lora_rank", "base_model", "base_fingerprint"}


@dataclass(frozen=True)
class StoredModel:
    """A model that has been found and checked. Its tokenizer and weights are read only when asked for."""

    name: str
    folder: Path
    config: GptcliConfig
    is_stock: bool
    run: RunRecord | None
    unfinished: Unfinished | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder, self.name)
        if self.is_stock and tokenizer.size > self.config.vocab_size:
            tokenizer = tokenizer.without_special_tokens_from(self.config.vocab_size)
        recorded = (self.run and self.run.tokenizer_fingerprint) or tokenizer.fingerprint
        if tokenizer.size > self.config.vocab_size or recorded != tokenizer.fingerprint:
            raise UsageError(f"The tokenizer in {self.name} is not the one that its weights were trained with.")
        return tokenizer

    @property
    def shape_fingerprint(self) -> str:
        shape = [getattr(self.config, key) for key in _SHAPE] + [self.config.stock] * bool(self.config.stock)
        return fingerprint([shape, self.tokenizer.fingerprint])

    @cached_property
    def fingerprint(self) -> str:
        files = [self.unfinished.checksum] if self.unfinished else list(map(file_fingerprint, self.weight_files()))
        return fingerprint([self.shape_fingerprint, files, *filter(None, [self.config.base_fingerprint])])

    @property
    def task(self) -> Task:
        """The task that the model was fine-tuned on."""
        if self.run is None or self.run.task is None:
            raise UsageError(
                f"{self.name} is not a fine-tuned run. Fine-tune it first (`gptcli finetune --model {self.name} …`), "
                "or score it as a language model with `gptcli eval` and --text or --zero-shot."
            )
        return self.run.task

    def describe(self) -> str:
        config = self.config
        tokens = f", pretrained on {config.pretraining_tokens:,} tokens" if config.pretraining_tokens else ""
        step = f", unfinished, as it was at step {self.unfinished.step:,}" if self.unfinished else ""
        return f"Model: {self.name} ({config.shape_in_words}{tokens}){step}"

    def config_with(self, **changes: Any) -> GptcliConfig:
        """Return the config of a new model on these weights, without what belonged to their task."""
        kept = {key: value for key, value in self.config.to_dict().items() if key not in _OF_TASK}
        return GptcliConfig(**kept | changes)

    def weight_files(self) -> list[Path]:
        files = list(self.folder.glob(ADAPTER_FILE)) if self.config.lora_rank else weight_files(self.folder)
        if not files:
            raise UsageError(f"{self.name} has no weights: it needs model.safetensors or pytorch_model.bin.")
        if missing := [path.name for path in files if not path.exists()]:
            raise UsageError(f"{self.name} lacks {missing[0]}, a part of its weights. Copy or download it again.")
        for path in files:
            refuse_lfs_pointer(path)
        return files

    def weights(self) -> dict[str, Tensor]:
        if self.is_stock and self.config.stock:
            with without_progress_bars():
                return read_decoder(self.folder, self.config, self.name)
        weights = load(self.unfinished.weights) if self.unfinished else {}
        for path in [] if self.unfinished else self.weight_files():
            try:
                weights |= torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
            except Exception as error:
                raise UsageError(
                    f"{path} is damaged, or holds more than plain tensors. Restore or download it again."
                ) from error
        if self.config.lora_rank:
            return self._merged_with_base(weights)
        return stock.weights_from_stock(weights, self.name) if self.is_stock else weights

    def keep_copy(self, folder: Path) -> None:
        """Write an unfinished run's model as it was found, for a run that starts from it."""
        assert self.unfinished is not None
        self.config.save_pretrained(folder)
        self.tokenizer.save(folder, self.config.n_positions, for_task=self.config.task_format is not None)
        (folder / (ADAPTER_FILE if self.config.lora_rank else "model.safetensors")).write_bytes(self.unfinished.weights)

    def _merged_with_base(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        name = str(self.config.base_model)
        needs = f"{self.name} holds only what LoRA trained, and needs its base model {name}"
        way_out = "If it has moved, correct base_model in config.json."
        try:
            base = find_model(self.folder / name if name == KEPT_START else name)
        except UsageError as error:
            raise UsageError(f"{needs}. {way_out}\n{error}") from error
        if base.fingerprint != self.config.base_fingerprint:
            raise UsageError(f"{needs}, which has changed since. {way_out}")
        try:
            return merge_lora(self.config, base.weights(), trained, self.tokenizer.task_ids, base.tokenizer.size)
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"{self.folder / ADAPTER_FILE} is damaged, or is another model's.") from error

    def language_model(self, **changes: Any) -> GptcliForCausalLM:
        weights = {key: tensor for key, tensor in self.weights().items() if key != "score.weight"}
        return assemble(GptcliForCausalLM, self.config_with(**changes), weights, self.name)

    def predictor(self, hardware: Hardware) -> Predictor:
        model = assemble(task_model_class(self.config), self.config, self.weights(), self.name)
        return Predictor(hardware.place(model), self.tokenizer, self.max_length, hardware, self.long_text)

    @property
    def max_length(self) -> int:
        return (self.run.settings if self.run else {}).get("max_length", self.config.n_positions)

    @property
    def long_text(self) -> LongText:
        return (self.run.settings if self.run else {}).get("long_text", "head")


def find_model(name: str | Path, to_train_on: torch.device | None = None) -> StoredModel:
    """Find a model and say what it is. One that is too large to load, or to train in full, is not downloaded."""
    name, folder, run, unfinished = str(name), Path(name), None, None
    if folder.is_dir():
        run = read_run(folder)
        if run is not None and run.status != "finished":
            unfinished = Checkpoints(folder / "checkpoints").newest_weights() if _has_config(folder) else None
            if unfinished is None and (run := read_run(folder)) and run.status != "finished":
                raise UsageError(
                    f"The run in {name} is unfinished, and has no checkpoint to use yet. "
                    f"Wait for one, or give its `gptcli {run.command}` command again."
                )
        if run is not None and unfinished is None and not run.execution.save_weights:
            raise UsageError(f"The run in {name} kept no weights. In a study, ask for them with --keep-weights.")
        config, is_stock = read_config(folder / "config.json", name, to_train_on)
    elif folder.exists():
        raise UsageError(f"{name} is a file. A model is the folder that holds config.json and the weights.")
    elif hub.could_be_hub_id(name):
        try:
            config, is_stock = read_config(hub.download_config(name), name, to_train_on)
            folder = hub.download_model(name)
        except hub.HubError as error:
            other = "" if name == GPT2_MODEL else f", or another Hub model, such as --model {GPT2_MODEL}"
            raise Unavailable(
                f"The model {name} is not a folder here, and cannot be downloaded: {error}. "
                f"Give --model a local folder (`gptcli pretrain` makes one){other}."
            ) from error
    else:
        raise UsageError(f"The model folder {name} does not exist. `gptcli pretrain --out {name}` would make it.")
    model = StoredModel(name, folder, config, is_stock, run, unfinished)
    if not unfinished:
        model.weight_files()
    elif run and run.command == "pretrain" and config.pretraining_tokens is not None:
        config.pretraining_tokens += unfinished.tokens
    return model


def find_start(
    name: str | Path,
    out: Path,
    overwrite: bool,
    to_train_on: torch.device | None,
    identity_with: Callable[[StoredModel], Identity],
) -> StoredModel:
    """A run that began from an unfinished one goes on from its own copy, however far that one has come since."""
    earlier, kept = read_run(out), out / KEPT_START
    if earlier is None or earlier.inputs.model_step is None or (overwrite and earlier.status == "finished"):
        return find_model(name, to_train_on)
    if not _has_config(kept) or Path(name).resolve() != Path(earlier.inputs.model or "").resolve():
        return find_model(name, to_train_on)
    model = find_model(kept)
    weights = Unfinished(earlier.inputs.model_step, 0, model.weight_files()[0].read_bytes())
    model = replace(model, name=str(name), unfinished=weights)
    starts_anew = overwrite and differences(earlier, identity_with(model))
    return find_model(name, to_train_on) if starts_anew else model


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").exists()


def find_tokenizer(name: str | Path) -> Tokenizer:
    if Path(name).is_dir():
        return Tokenizer.load(Path(name), str(name))
    if not hub.could_be_hub_id(str(name)) or Path(name).exists():
        raise UsageError(f"--tokenizer takes a Hub id or a folder with tokenizer.json, and {name} is neither.")
    try:
        return Tokenizer.load(hub.download_model(str(name), weights=False), str(name))
    except hub.HubError as error:
        raise UsageError(f"The tokenizer {name} cannot be downloaded: {error}. Give --tokenizer a folder.") from error


def tokenizer_for_run(tokenizer: Tokenizer, run: RunFolder) -> Tokenizer:
    """A run goes on with the inputs that it began with, and one that version 0.2 began has no start-of-text token."""
    is_resumed = run.record.tokenizer_fingerprint is not None and (run.path / "tokenizer.json").exists()
    if is_resumed and tokenizer.text_opening and not Tokenizer.load(run.path, str(run.path)).text_opening:
        return tokenizer.without_start_of_text()
    return tokenizer


def refuse_writing_over(model: StoredModel, out: Path) -> None:
    if model.folder == out / KEPT_START and model.unfinished:
        return
    if model.folder.resolve() == out.resolve() or out.resolve() / "checkpoints" in model.folder.resolve().parents:
        raise UsageError(f"--out {out} is where the model itself lies. Use another --out.")
