"""Write a model's files, and its card."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.model import GptcliConfig
from gptcli.model.backbone import GptcliPreTrainedModel
from gptcli.results import FinetuneResult, PretrainResult, format_metric
from gptcli.runs.record import RunRecord
from gptcli.system import hub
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
    save_tokenizer(tokenizer, model.config, folder, max_length)


def save_tokenizer(tokenizer: Tokenizer, config: GptcliConfig, folder: Path, max_length: int, **options: bool) -> None:
    for_task = config.task_format is not None
    for_pairs = for_task and config.task_format != "classification"
    tokenizer.save(folder, max_length, for_task=for_task, for_pairs=for_pairs, **options)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    shows_progress = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if shows_progress:
            transformers_logging.enable_progress_bar()


class _Ends(BaseModel):
    eos_token_id: int | list[int]


def generation_config(config: GptcliConfig, source: Path | None) -> GenerationConfig:
    """`source` is the folder that the weights came from. A chat model lists there the tokens that end its turn."""
    generation = GenerationConfig.from_model_config(config)
    if source is not None:
        with suppress(OSError, ValueError, UsageError):  # it is no part of the model, which is sound without it
            generation.eos_token_id = _Ends.model_validate(read_json(source / "generation_config.json")).eos_token_id
    if config.n_positions < 512:  # a pipeline asks for 256 new tokens by default, and fails past the context
        generation.max_new_tokens = config.n_positions // 2
    return generation


def special_token_ids(tokenizer: Tokenizer, *, for_task: bool) -> dict[str, Any]:
    start, end = tokenizer.start_of_text_id, tokenizer.end_of_text_id
    pad = tokenizer.id_of(tokenizer.pad_token(for_task))
    return {"bos_token_id": end if start is None else start, "eos_token_id": end, "pad_token_id": pad}


def run_card(config: GptcliConfig, result: PretrainResult | FinetuneResult, settings: Any, rates: str) -> str:
    base = result.model if isinstance(result, FinetuneResult) and settings.pretrained else None
    return _card(config, result, base, settings=settings, rates=rates)


def export_card(config: GptcliConfig, run: RunRecord | None, source: str, name: str) -> str:
    """`source` is the model that was exported, and `name` what the export is called."""
    result: PretrainResult | FinetuneResult | None = None
    if run and run.result and run.command == "pretrain":
        result = PretrainResult(**run.result)
    elif run and run.result and config.task_format:
        result = FinetuneResult(**run.result)
    base, commit = (run.inputs.model, run.inputs.model_commit) if run else (source, None)
    is_from_scratch = run is not None and not run.settings.get("pretrained", True)
    return _card(config, result, None if is_from_scratch else base, commit, quoted_name=repr(name))


def _card(config: GptcliConfig, result: Any, base: str | None, commit: str | None = None, **values: Any) -> str:
    is_on_hub = base is not None and (commit is not None or ("/" in base and hub.could_be_hub_model(base)))
    if base is not None:  # a card may be published, so it gives a folder's name and not its path
        base = hub.at_commit(base, commit) if is_on_hub else Path(base).resolve().name
    values |= {"base": base, "hub_id": hub.split_revision(base)[0] if base and is_on_hub else None}
    return render("card.md", config=config, result=result, metric=format_metric, **values)
