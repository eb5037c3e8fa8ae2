"""Sample text from a language model."""

import logging
import secrets
from pathlib import Path

import torch
from pydantic import Field
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.model import GptcliForCausalLM
from gptcli.records import Record, validate
from gptcli.results import GenerateResult
from gptcli.runs.models import find_model
from gptcli.scoring.precision import suited_to
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)


class Sampling(Record):
    max_new_tokens: int = Field(100, ge=1, le=1_000_000)
    temperature: float = Field(0.8, ge=0)
    top_k: int = Field(50, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)


def generate(
    model: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> GenerateResult:
    """Continue a prompt. Temperature 0 takes the likeliest token, and top-k 0 sets no limit."""
    seed = secrets.randbelow(2**31) if seed is None else seed
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling = validate(Sampling, options | {"seed": seed}, "Option")
    hardware, stored = Hardware(device, precision), find_model(model)
    log.info(stored.describe())
    tokenizer = stored.tokenizer
    (ids,) = tokenizer.encode([prompt])
    if not ids and not tokenizer.text_opening and tokenizer.end_of_text_id is None:
        raise UsageError(f"{model} has no start-of-text token, so it needs a prompt with at least one word.")
    if len(ids) > (room := stored.config.n_positions - len(tokenizer.text_opening)):
        log.warning(f"The prompt has {len(ids):,} tokens, and the model sees only the last {room}.")
    new = sample(hardware.place(stored.language_model()), tokenizer, ids, sampling, hardware)
    whole, known = tokenizer.decode(ids + new), tokenizer.decode(ids)
    continuation = whole.removeprefix(known) if whole.startswith(known) else tokenizer.decode(new)
    return GenerateResult(
        prompt=prompt, continuation=continuation, text=prompt + continuation, tokens=len(new), seed=seed
    )


@torch.no_grad()
def sample(
    model: GptcliForCausalLM, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, hardware: Hardware
) -> list[int]:
    """Return the new tokens. Unlike `model.generate`, this goes on past the context, from its latest half.

    What the model sees always begins with the start-of-text token, if the tokenizer has one.
    """
    filters = LogitsProcessorList(
        [TemperatureLogitsWarper(sampling.temperature or 1.0), TopPLogitsWarper(sampling.top_p)]
    )
    if sampling.top_k:
        filters.insert(1, TopKLogitsWarper(sampling.top_k))
    random = torch.Generator().manual_seed(sampling.seed)
    opening, end = list(tokenizer.text_opening), tokenizer.end_of_text_id
    context = model.config.n_positions - len(opening)
    ids = list(prompt) if prompt or opening else [end or 0]
    known, first, cache = len(ids), max(len(ids) - context, 0), None
    with suited_to(model.transformer, hardware).autocast():
        for _ in range(sampling.max_new_tokens):
            if len(ids) - first > context:
                first, cache = len(ids) - context // 2, None
            unseen = torch.tensor([opening + ids[first:] if cache is None else ids[-1:]], device=hardware.device)
            output = model.transformer(unseen, cache=cache, use_cache=True)
            cache = output.cache
            with torch.autocast(hardware.device.type, enabled=False):  # in bf16, the likeliest tokens often tie
                logits = model.transformer.logits(output.last_hidden_state[:, -1].float())[:, : tokenizer.size]
            scores = filters(unseen, logits.cpu())  # type: ignore[arg-type]
            token = int(
                torch.multinomial(scores.softmax(-1), 1, generator=random) if sampling.temperature else scores.argmax()
            )
            if token == end:
                break
            ids.append(token)
    return ids[known:]
