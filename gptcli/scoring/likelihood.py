"""Log-likelihoods under a language model: of continuations for zero-shot scoring, and of texts for perplexity."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gptcli.data.corpus.batches import opened_with
from gptcli.data.corpus.token_cache import Tokens
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import RunError, UsageError
from gptcli.model import GptcliForCausalLM
from gptcli.model.fast.batch import Targets, TextBatch
from gptcli.model.fast.packing import as_indices, merge, pack
from gptcli.results import TextScore
from gptcli.scoring.batched import score_in_batches
from gptcli.system.hardware import Hardware


@dataclass(frozen=True)
class Span:
    """A sequence of which the last `scored` tokens count. At least one token comes before them."""

    ids: np.ndarray
    scored: int


def span_log_probs(
    model: GptcliForCausalLM, groups: Sequence[Sequence[Span]], hardware: Hardware, title: str | None
) -> list[list[float]]:
    """Return the summed log-probability of each span. The spans of a group run their common prefixes once."""

    def score(numbers: list[int]) -> list[list[float]]:
        spans = [span for number in numbers for span in groups[number]]
        if model.transformer.can_share_prefixes:
            rows = [merge([span.ids[:-1] for span in groups[number]]) for number in numbers]
        else:
            rows = [merge([span.ids[:-1]]) for span in spans]
        flat, paths = pack(rows)
        targets = as_indices([span.ids[len(span.ids) - span.scored :] for span in spans])
        sources = as_indices([path[len(path) - span.scored :] for span, path in zip(spans, paths, strict=True)])
        batch = TextBatch(flat, Targets(targets, None, sources))
        per_token = model(flat=batch.to(hardware.device))["log_probs"].cpu().double()
        sums = (float(piece.sum()) for piece in per_token.split([span.scored for span in spans]))
        return [[next(sums) for _ in groups[number]] for number in numbers]

    def size(group: Sequence[Span]) -> int:
        sequences = [span.ids[:-1] for span in group]
        return len(merge(sequences)) if model.transformer.can_share_prefixes else sum(map(len, sequences))

    return score_in_batches(model, [size(group) for group in groups], score, hardware, title)


def windows(ids: np.ndarray, context: int, stride: int, opening: Sequence[int] = ()) -> Iterator[Span]:
    """Yield sliding windows that together score every token after the first exactly once.

    With 6 tokens, context 3 and stride 2: [0 1 2 3] scores 1 2 3, then [2 3 4 5] scores 4 5.
    """
    start, reached = 0, 1
    while reached < len(ids):
        end = min(start + context + 1, len(ids))
        yield Span(opened_with(opening, ids[start:end]), end - reached)
        start, reached = start + stride, end


def window_losses(
    model: GptcliForCausalLM,
    texts: Sequence[np.ndarray],
    context: int,
    stride: int,
    hardware: Hardware,
    title: str | None = None,
    opening: Sequence[int] = (),
) -> list[tuple[Span, float]]:
    """Return each window of the texts, with the summed loss of its scored tokens in nats."""
    spans = [span for ids in texts for span in windows(np.asarray(ids), context, stride, opening)]
    totals = span_log_probs(model, [[span] for span in spans], hardware, title)
    return [(span, -total) for span, (total,) in zip(spans, totals, strict=True)]


def mean_loss(losses: Sequence[tuple[Span, float]]) -> tuple[float, int]:
    """Return the mean loss per token, and the number of tokens scored."""
    tokens = sum(span.scored for span, _ in losses)
    return sum(loss for _, loss in losses) / tokens, tokens


def perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss < 700 else None  # beyond that it overflows


def score_text(
    model: GptcliForCausalLM, tokenizer: Tokenizer, tokens: Tokens, context: int, stride: int, hardware: Hardware
) -> TextScore:
    """Return the loss, perplexity and bits per byte of a tokenised text."""
    ids, opening = tokens.ids, tokenizer.text_opening
    if len(ids) < 2:
        raise UsageError("The text has a single token, which leaves nothing to predict.")
    # A start-of-text token is given and never predicted, so each document is then scored by itself.
    start = tokenizer.start_of_text_id
    texts = [ids] if start is None else np.split(ids, np.flatnonzero(ids == start)[1:])
    loss, count = mean_loss(window_losses(model, texts, context, stride, hardware, "Scoring", opening))
    if not math.isfinite(loss):
        raise RunError("The model's loss is not finite. Try --precision fp32.")
    unscored = "" if opening else tokenizer.decode(ids[:1].tolist())
    scored_bytes = max(tokens.text_bytes - len(unscored.encode()), 1)
    metrics = {"loss": loss, "perplexity": perplexity(loss), "bits_per_byte": loss * count / math.log(2) / scored_bytes}
    return TextScore(tokens=count, context=context, stride=stride, metrics=metrics)
