"""Generate text with a language model."""

import logging
import secrets
from pathlib import Path

from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.records import validate
from gptcli.results import GenerateResult
from gptcli.runs.models import find_model
from gptcli.scoring.sampling import Sampling, sample
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)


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
    """Continue a prompt. Temperature 0 always takes the most likely token, and top-k 0 sets no limit."""
    seed = secrets.randbelow(2**31) if seed is None else seed
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling = validate(Sampling, options | {"seed": seed}, "Option")
    hardware, stored = Hardware(device, precision), find_model(model)
    log.info(stored.describe())
    tokenizer = stored.tokenizer
    # Token healing: a space belongs to the next word's token, so a model has rarely seen one stand alone. A trailing
    # space is therefore left out, and the first new token must begin with a space.
    is_healed = prompt.endswith(" ") and not prompt.isspace()
    (ids,) = tokenizer.encode([prompt[:-1] if is_healed else prompt])
    first_tokens = _tokens_that_add_a_space(tokenizer, ids[-1:]) if is_healed else []
    if not ids and not tokenizer.text_opening and tokenizer.end_of_text_id is None:
        raise UsageError(f"{model} has no start-of-text token, so it needs a prompt with at least one word.")
    if len(ids) > (room := stored.config.n_positions - len(tokenizer.text_opening)):
        log.warning(f"The prompt has {len(ids):,} tokens, and the model sees only the last {room}.")
    new = sample(hardware.place(stored.language_model()), tokenizer, ids, sampling, hardware, first_tokens)
    whole, known = tokenizer.decode(ids + new), tokenizer.decode(ids)
    continuation = whole.removeprefix(known) if whole.startswith(known) else tokenizer.decode(new)
    continuation = continuation.removeprefix(" ") if is_healed else continuation
    return GenerateResult(
        prompt=prompt, continuation=continuation, text=prompt + continuation, tokens=len(new), seed=seed
    )


def _tokens_that_add_a_space(tokenizer: Tokenizer, before: list[int]) -> list[int]:
    start = tokenizer.decode(before) + " "
    return [token for token in range(tokenizer.size) if tokenizer.decode([*before, token]).startswith(start)]
