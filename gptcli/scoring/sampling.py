"""Sample tokens from a language model, with temperature, top-k and top-p."""

from collections.abc import Sequence

import torch
from pydantic import Field
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gptcli.data.tokenizer import Tokenizer
from gptcli.model import GptcliForCausalLM
from gptcli.records import Record
from gptcli.scoring.precision import suited_to
from gptcli.system.hardware import Hardware


class Sampling(Record):
    max_new_tokens: int = Field(100, ge=1, le=1_000_000)
    temperature: float = Field(0.8, ge=0)
    top_k: int = Field(50, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)


@torch.no_grad()
def sample(
    model: GptcliForCausalLM,
    tokenizer: Tokenizer,
    prompt: list[int],
    sampling: Sampling,
    hardware: Hardware,
    first_tokens: Sequence[int] = (),
) -> list[int]:
    """Return the new tokens. Unlike `model.generate`, this continues past a full context by keeping its latest half.

    What the model sees always begins with the start-of-text token, if the tokenizer has one.
    If there are `first_tokens`, the first new token is one of them.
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
            if first_tokens and len(ids) == known:
                is_allowed = torch.isin(torch.arange(logits.shape[1]), torch.tensor(first_tokens))
                logits = logits.cpu().masked_fill(~is_allowed, -torch.inf)
            scores = filters(unseen, logits.cpu())  # type: ignore[arg-type]
            token = int(
                torch.multinomial(scores.softmax(-1), 1, generator=random) if sampling.temperature else scores.argmax()
            )
            if token == end:
                break
            ids.append(token)
    return ids[known:]
