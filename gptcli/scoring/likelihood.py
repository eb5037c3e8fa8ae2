"""The log-probability of the ends of sequences, for the zero-shot rules, and of whole texts, for perplexity."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gptcli.data.corpus.batches import opened_with
from gptcli.model import GptcliForCausalLM
from gptcli.model.fast.batch import Targets, TextBatch
from gptcli.model.fast.packing import as_indices, merge, pack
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
    """Cover every token after the first exactly once. Each window scores what the one before did not reach.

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
    """Return the loss for each token, and the number of tokens scored."""
    tokens = sum(span.scored for span, _ in losses)
    return sum(loss for _, loss in losses) / tokens, tokens


def perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss < 700 else None  # beyond that it overflows
