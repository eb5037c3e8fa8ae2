"""Save a model's weights, config and tokenizer, and write its model card."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.model import GptcliConfig
from gptcli.model.backbone import GptcliPreTrainedModel
from gptcli.results import FinetuneResult, PretrainResult, format_metric
from gptcli.runs.exported import is_builtin
from gptcli.runs.record import RunRecord
from gptcli.system.files import read_json
from gptcli.system.templates import render

ADAPTER_FILE = "adapter.safetensors"


def save_model(model: GptcliPreTrainedModel, tokenizer: Tokenizer, folder: Path, max_length: int) -> None:
    save_all_but_weights(model, tokenizer, folder, max_length)
    if model.config.lora_rank:
        save_file(model.trained_weights(), folder / ADAPTER_FILE)
    else:
        with without_progress_bars():
            model.save_pretrained(folder, max_shard_size="1TB", save_original_format=False)


def save_all_but_weights(model: GptcliPreTrainedModel, tokenizer: Tokenizer, folder: Path, max_length: int) -> None:
    model.config.save_pretrained(folder)
    tokenizer.save(folder, max_length, model.config.task_format)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    shows_progress = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if shows_progress:
            transformers_logging.enable_progress_bar()


def generation_config(config: GptcliConfig, source: Path | None) -> GenerationConfig:
    """Return the defaults for generation. A chat model lists the tokens that end its turn in its `source` folder."""
    generation = GenerationConfig.from_model_config(config)
    if source is not None:
        with suppress(OSError, ValueError, LookupError, TypeError, UsageError):  # the model is sound without this file
            ends = read_json(source / "generation_config.json")["eos_token_id"]
            generation.eos_token_id = TypeAdapter(int | list[int]).validate_python(ends)
    if config.n_positions < 512:  # a pipeline asks for 256 new tokens by default, and fails past the context
        generation.max_new_tokens = config.n_positions // 2
    return generation


def special_token_ids(tokenizer: Tokenizer, *, for_task: bool) -> dict[str, Any]:
    start, end = tokenizer.start_of_text_id, tokenizer.end_of_text_id
    pad = tokenizer.id_of(tokenizer.pad_token(for_task))
    return {"bos_token_id": end if start is None else start, "eos_token_id": end, "pad_token_id": pad}


def model_card(config: GptcliConfig, run: RunRecord | None, **values: Any) -> str:
    """Return the README of a run or an export. It may be published, so it names only Hub models and built-in tasks."""
    kind, command = (FinetuneResult, "finetune") if config.task_format else (PretrainResult, "pretrain")
    result = kind(**run.result) if run and run.result and run.command == command else None
    base = run.inputs if run and run.inputs.model_commit and run.settings.get("pretrained", True) else None
    task = run.task.name if run and run.task and is_builtin(run.task) else None
    return render("card.md", config=config, result=result, task=task, metric=format_metric, **{"base": base} | values)
