"""The ids that stand around a text, or a pair of texts. A tokenizer file keeps them as its template."""

from typing import NamedTuple

import tokenizers
from tokenizers import processors


class Wrapping(NamedTuple):
    """One text is read as `opening + text + closing`, and a pair as `opening + a + between + b + closing`."""

    opening: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()


def read_template(backend: tokenizers.Tokenizer) -> Wrapping:
    """See what a tokenizer puts around texts, whatever kind of post-processor does it."""
    text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0})).encode("text")
    lone, pair = backend.post_process(text), backend.post_process(text, text)
    places = [place for place, is_added in enumerate(pair.special_tokens_mask) if not is_added]
    return Wrapping(
        opening=tuple(lone.ids[: lone.special_tokens_mask.index(0)]),  # a language model's may have no rule for pairs
        between=tuple(pair.ids[places[0] + 1 : places[-1]]),
        closing=tuple(pair.ids[places[-1] + 1 :]),
    )


def write_template(backend: tokenizers.Tokenizer, wrapping: Wrapping, *, always_pair: bool = False) -> None:
    """`always_pair` reads a lone text as a pair whose second is empty, which Transformers passes on as a lone text."""
    pieces = [
        {"id": name, "ids": list(ids), "tokens": [backend.id_to_token(token) for token in ids]}
        for name, ids in wrapping._asdict().items()
    ]
    backend.post_processor = processors.TemplateProcessing(
        single="opening $A between closing" if always_pair else "opening $A closing",
        pair="opening $A between $B:0 closing",
        special_tokens=pieces,
    )
