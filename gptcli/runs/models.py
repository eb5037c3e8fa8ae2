"""What `--model` names: a run folder, or stock weights in a folder or on the Hub. Loading never runs their code."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load
from torch import Tensor

from gptcli.data.tasks.duplicates import SeenRows
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import TaskData
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import Unavailable, UsageError
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.ngrams import NGRAMS_FILE, NgramModel
from gptcli.model.weights import stock
from gptcli.model.weights.lora import merge_lora
from gptcli.model.weights.transfer import assemble
from gptcli.records import as_list
from gptcli.runs import legacy
from gptcli.runs.checkpoints import Checkpoints, Unfinished
from gptcli.runs.configs import count_parameters, read_config
from gptcli.runs.examples import EXAMPLES_FILE, SEEN_FILE, find_data, seen_rows, write_seen
from gptcli.runs.exported import EXPORT_FILE, read_export
from gptcli.runs.folder import resume_command
from gptcli.runs.record import RunRecord, read_run
from gptcli.runs.saving import ADAPTER_FILE, without_progress_bars
from gptcli.scoring.predictions import CENTROIDS_FILE, Predictor
from gptcli.settings import GPT2_MODEL, LongText
from gptcli.system import hub
from gptcli.system.files import file_fingerprint, fingerprint, refuse_lfs_pointer, weight_files
from gptcli.system.hardware import Hardware
from gptcli.system.windows import command_line

KEPT_START = "checkpoints/start"
_SHAPE = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "norm", "backbone", "lstm_units", "n_inner")
# Older fingerprints were made without these, so each counts only where it differs from this value.
_LATER_SHAPE = {"activation": "gelu", "positions": "learned", "tie_embeddings": True, "pooling": "last"}
_OF_TASK = {"id2label", "label2id", "problem_type", "task_format", "target_mean", "target_std", "class_weights"}
_OF_TASK |= {"prompt", "pooling", "architectures", "lora_rank", "base_model", "base_commit", "base_fingerprint"}
_OF_TASK |= {"out_of_scope_threshold", "blends_ngrams"}


@dataclass(frozen=True)
class StoredModel:
    """A model that has been found and checked. Its tokenizer and weights are read only when asked for."""

    name: str
    folder: Path
    config: GptcliConfig
    is_stock: bool
    run: RunRecord | None
    unfinished: Unfinished | None = None
    commit: str | None = None  # of a model on the Hub
    mapped: bool = False  # score straight from the file: quicker, but safe only while nothing writes to it

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder, self.name)
        if self.is_stock and tokenizer.size > self.config.vocab_size:
            tokenizer = tokenizer.without_special_tokens_from(self.config.vocab_size)
        recorded = self.run and self.run.tokenizer_fingerprint
        if tokenizer.size > self.config.vocab_size or (recorded and recorded != tokenizer.fingerprint):
            raise UsageError(f"The tokenizer in {self.name} is not the one that its weights were trained with.")
        return tokenizer

    @cached_property
    def parameters(self) -> int:
        return count_parameters(self.config)

    @property
    def shape_fingerprint(self) -> str:
        shape = [getattr(self.config, key) for key in _SHAPE]
        if self.config.stock:
            shape.append(self.config.stock)
        for key, usual in _LATER_SHAPE.items():
            if (value := getattr(self.config, key)) != usual:
                shape.append({key: value})
        return fingerprint([shape, self.tokenizer.base_fingerprint])

    @cached_property
    def fingerprint(self) -> str:
        files = [self.unfinished.checksum] if self.unfinished else list(map(file_fingerprint, self.weight_files()))
        return fingerprint([self.shape_fingerprint, files, *filter(None, [self.config.base_fingerprint])])

    @property
    def is_export(self) -> bool:
        """An exported classifier's `run` has its task and a few settings, but nothing of its training rows."""
        return self.is_stock and self.config.task_format is not None

    def refuse_unknown_classifier(self) -> None:
        """Refuse a Transformers classifier that has no gptcli.json, rather than discard its head."""
        if self.is_stock and not self.is_export and "ForSequenceClassification" in str(self.config.architectures):
            raise UsageError(
                f"{self.name} is a classifier without {EXPORT_FILE}, such as an export from before gptcli 0.4. "
                "Use the run that it was exported from, or export that run again. Transformers can still load it."
            )

    @property
    def task(self) -> Task:
        """The task that the model was fine-tuned on."""
        self.refuse_unknown_classifier()
        if self.run is None or self.run.task is None:
            command = command_line(["gptcli", "finetune", "--model", self.name])
            raise UsageError(
                f"{self.name} is not a fine-tuned run. Fine-tune it first (`{command} …`), "
                "or score it as a language model with `gptcli eval` and --text or --zero-shot."
            )
        return self.run.task

    def describe(self) -> str:
        config = self.config
        tokens = f", pretrained on {config.pretraining_tokens:,} tokens" if config.pretraining_tokens else ""
        step = f", unfinished, as it was at step {self.unfinished.step:,}" if self.unfinished else ""
        return f"Model: {self.name} ({config.shape_summary}{tokens}){step}"

    def examples(self) -> TaskData | None:
        """Return the user's rows that the run was fine-tuned and scored on, or None if they are not at hand."""
        if not (self.run and self.run.task and self.run.task.layout and self.run.fingerprints):
            return None
        with nullcontext() if (self.folder / EXAMPLES_FILE).exists() else suppress(UsageError):
            found = find_data(self.folder, self.run)
            return found if self.run.was_trained_on(found) else None
        return None

    def seen_rows(self, skipped_task: str = "") -> SeenRows | None:
        return seen_rows(self.folder, skipped_task)

    @property
    def lacks_top_layers(self) -> bool:
        return self.config.lacks_top_layers or legacy.removed_top_layers(self.folder)

    def require_language_model(self) -> None:
        if self.lacks_top_layers:
            raise UsageError(
                f"{self.name} is a classifier without the top layers of its base model, so it cannot predict text. "
                "Use the base model, or fine-tune with --set keep_layers=none."
            )

    def input_files(self) -> list[Path]:
        """Return the model's training files and the tables in its run's folder, which no output may replace."""
        inputs = as_list(self.run.inputs.train) + as_list(self.run.inputs.dev) if self.run else []
        return [*map(Path, inputs), *(self.folder.glob("*.jsonl") if self.run else [])]

    def as_input(self) -> dict[str, Any]:
        """Return what a run that starts from this model records of it."""
        step = self.unfinished.step if self.unfinished else None
        return {"model": self.name, "model_step": step, "model_commit": self.commit}

    def as_base(self) -> dict[str, Any]:
        """Return what the config of a LoRA on this model needs to find it again."""
        if self.unfinished:
            name = KEPT_START
        elif self.commit:
            name = self.name
        else:
            name = str(self.folder.resolve())
        return {"base_model": name, "base_commit": self.commit, "base_fingerprint": self.fingerprint}

    @cached_property
    def base(self) -> "StoredModel":
        """The model that this LoRA was trained on."""
        name = str(self.config.base_model)
        needs = f"{self.name} holds only what LoRA trained, and needs its base model {name}"
        hint = "If it has moved, correct base_model in config.json."
        place = str(self.folder / name) if name == KEPT_START else name
        try:
            base = find_as_it_was(place, self.config.base_commit, self.config.base_fingerprint)
        except UsageError as error:
            raise UsageError(f"{needs}. {hint}\n{error}") from error
        if base.fingerprint != self.config.base_fingerprint:
            raise UsageError(f"{needs}, which has changed since. {hint}")
        return base

    def with_bases(self) -> Iterator["StoredModel"]:
        """Yield this model, then each that it cannot be loaded without."""
        yield self
        if self.config.lora_rank:
            with suppress(UsageError):  # a base that is lost is reported when the weights are read
                yield from self.base.with_bases()

    def config_with(self, **changes: Any) -> GptcliConfig:
        """Return the config of a new model on these weights, without what belonged to their task."""
        kept = {key: value for key, value in self.config.to_dict().items() if key not in _OF_TASK}
        kept["lacks_top_layers"] = self.lacks_top_layers
        return GptcliConfig(**kept | changes)

    def weight_files(self) -> list[Path]:
        files = list(self.folder.glob(ADAPTER_FILE)) if self.config.lora_rank else weight_files(self.folder)
        if not files:
            raise UsageError(f"{self.name} has no weights: it needs model.safetensors or pytorch_model.bin.")
        if missing := [path.name for path in files if not path.exists()]:
            raise UsageError(f"{self.name} lacks {missing[0]}, a part of its weights. Copy or download it again.")
        for path in files:
            refuse_lfs_pointer(path)
        return [*files, *self.folder.glob(hub.OUTPUT_LAYER_FILE)] if self.is_stock else files

    def weights(self) -> dict[str, Tensor]:
        if self.is_stock and self.config.stock:
            with without_progress_bars():
                return stock.read_decoder(self.folder, self.config, self.name)
        weights = load(self.unfinished.weights) if self.unfinished else _read_weights(self.weight_files(), self.mapped)
        if self.config.lora_rank:
            return self._merged_with_base(weights)
        return stock.weights_from_stock(weights, self.name, self.config.tie_embeddings) if self.is_stock else weights

    def keep_copy(self, folder: Path) -> None:
        """Write an unfinished run's model as it was found, for a run that starts from it."""
        assert self.unfinished is not None
        self.config.save_pretrained(folder)
        write_seen(self.seen_rows() or {}, folder / SEEN_FILE)
        self.tokenizer.save(folder, self.config.n_positions, self.config.task_format)
        (folder / (ADAPTER_FILE if self.config.lora_rank else "model.safetensors")).write_bytes(self.unfinished.weights)
        if self.config.base_model == KEPT_START:  # its own base is such a copy, which goes when its run is replaced
            shutil.copytree(self.folder / KEPT_START, folder / KEPT_START)

    def _merged_with_base(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        base = self.base
        try:
            return merge_lora(self.config, base.weights(), trained, self.tokenizer.task_ids, base.tokenizer.size)
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"{self.folder / ADAPTER_FILE} is damaged, or is another model's.") from error

    def language_model(self, **changes: Any) -> GptcliForCausalLM:
        self.require_language_model()
        weights = {key: tensor for key, tensor in self.weights().items() if key != "score.weight"}
        return assemble(GptcliForCausalLM, self.config_with(**changes), weights, self.name)

    def task_model(self) -> TaskModel:
        return assemble(task_model_class(self.config), self.config, self.weights(), self.name, self.mapped)

    def predictor(self, hardware: Hardware) -> Predictor:
        ngrams = self._read(NGRAMS_FILE, NgramModel.load) if self.config.blends_ngrams else None
        model = hardware.place(self.task_model())
        return Predictor(model, self.tokenizer, self.max_length, hardware, self.long_text, ngrams, self.centroids())

    def centroids(self) -> torch.Tensor | None:
        is_stored = self.config.out_of_scope_threshold is not None
        return torch.from_numpy(self._read(CENTROIDS_FILE, np.load)) if is_stored else None

    def _read(self, name: str, load: Callable[[Path], Any]) -> Any:
        try:
            return load(self.folder / name)
        except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
            raise UsageError(f"{self.folder / name} is damaged or missing. Restore it.") from error

    @property
    def max_length(self) -> int:
        return (self.run.settings if self.run else {}).get("max_length", self.config.n_positions)

    @property
    def long_text(self) -> LongText:
        return (self.run.settings if self.run else {}).get("long_text", "head")


def _read_weights(files: list[Path], mapped: bool) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in files:
        try:
            if path.suffix == ".bin":
                weights |= torch.load(path, "cpu", weights_only=True)
            else:
                with safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
                    for key in file.offset_keys():  # each is cloned at once, so that the weights are never held twice
                        weights[key] = file.get_tensor(key) if mapped else file.get_tensor(key).clone()
        except Exception as error:
            cause = "is damaged, or holds more than plain tensors"
            raise UsageError(f"{path} {cause}. Restore or download it again.") from error
    return weights


def find_model(name: str | Path, to_train_on: torch.device | None = None, commit: str | None = None) -> StoredModel:
    """Find a model and say what it is. One that is too large to load, or to train in full, is not downloaded.

    `commit` takes the place of the revision that the name of a Hub model gives or implies.
    """
    name, folder, run, unfinished = str(name), Path(name), None, None
    if folder.is_dir():
        run = read_run(folder)
        if run is not None and run.status != "finished":
            unfinished = Checkpoints(folder / "checkpoints").newest_weights() if has_config(folder) else None
            # Its checkpoints go when it finishes, which may have been just now.
            if unfinished is None and (run := read_run(folder)) and run.status != "finished":
                raise UsageError(
                    f"The run in {name} is unfinished, and has no checkpoint to use yet. "
                    f"Wait for one, or if it has stopped: {resume_command(folder)}"
                )
        if run is not None and unfinished is None and not run.execution.save_weights:
            raise UsageError(f"The run in {name} kept no weights. In a study, ask for them with --keep-weights.")
        config, is_stock = read_config(folder / "config.json", name, to_train_on)
    elif folder.exists():
        raise UsageError(f"{name} is a file. A model is the folder that holds config.json and the weights.")
    elif hub.could_be_hub_model(name):
        try:
            config_file = hub.download_config(hub.at_commit(name, commit))
            config, is_stock = read_config(config_file, name, to_train_on)
            folder = hub.download_model(hub.at_commit(name, commit))
            commit = folder.name
            if folder != config_file.parent:  # the branch has moved on since its config alone was cached
                config, is_stock = read_config(folder / "config.json", name, to_train_on)
        except hub.HubError as error:
            other = "" if name == GPT2_MODEL else f", or another Hub model, such as --model {GPT2_MODEL}"
            raise Unavailable(
                f"The model {name} is not a folder here, and cannot be downloaded: {error}. "
                f"Give --model a local folder (`gptcli pretrain` makes one){other}."
            ) from error
    else:
        command = command_line(["gptcli", "pretrain", "--out", name])
        raise UsageError(f"The model folder {name} does not exist. `{command}` would make it.")
    if is_stock and (folder / EXPORT_FILE).exists():
        config, run = read_export(folder, config)
    model = StoredModel(name, folder, config, is_stock, run, unfinished, commit)
    if not unfinished:
        model.weight_files()
    elif run and run.command == "pretrain" and config.pretraining_tokens is not None:
        config.pretraining_tokens += unfinished.tokens
    return model


def find_as_it_was(
    name: str, commit: str | None, wanted: str | None, to_train_on: torch.device | None = None
) -> StoredModel:
    """Find the commit of a Hub model that has the wanted fingerprint, or else the model as it is today.

    Runs of version 0.2 recorded no commit, so every one in the cache is tried.
    """
    if hub.could_be_hub_model(name):
        recorded = [commit] if commit else []
        for candidate in dict.fromkeys(recorded + hub.cached_commits(name)):
            with suppress(UsageError):
                model = find_model(name, to_train_on, candidate)
                if model.fingerprint == wanted:
                    return model
    return find_model(name, to_train_on)


def has_config(folder: Path) -> bool:
    return (folder / "config.json").exists()


def find_tokenizer(name: str | Path) -> Tokenizer:
    if Path(name).is_dir():
        return Tokenizer.load(Path(name), str(name))
    if not hub.could_be_hub_model(str(name)):
        raise UsageError(f"--tokenizer takes a Hub id or a folder with tokenizer.json, and {name} is neither.")
    try:
        return Tokenizer.load(hub.download_model(str(name), weights=False), str(name))
    except hub.HubError as error:
        raise UsageError(f"The tokenizer {name} cannot be downloaded: {error}. Give --tokenizer a folder.") from error
