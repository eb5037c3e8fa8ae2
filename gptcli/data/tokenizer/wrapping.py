"""What a tokenizer file does at the edges of a text: its template puts ids around it, and an export's trims it."""

import json
import re
from typing import Any, NamedTuple

import tokenizers
from tokenizers import processors

_SPACE, _NOT_SPACE = r"[\s\x1c-\x1f]", r"[^\s\x1c-\x1f]"  # as `str.strip` has it
_WORD_START = "▁"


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


def with_trimming(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A task's texts are read without outer white space and with plain line ends. Return a copy that does that."""
    definition = json.loads(backend.to_str())
    added = [token for token in definition["added_tokens"] if not token["special"]]
    # Text is cut at added tokens that are not normalized, and then each part would be trimmed.
    for token in added:
        content = token["content"]
        is_unchanged = backend.normalizer is None or backend.normalizer.normalize_str(content) == content
        if is_unchanged and _WORD_START not in content:
            token["normalized"] = True

    # Added tokens go through the normalizer too, and one that is only white space must not come out empty.
    blanks = [re.escape(token["content"]) for token in added if token["normalized"] and token["content"].isspace()]
    not_a_token = rf"(?!(?:{'|'.join(blanks)})\z)" if blanks else ""
    # Metaspace marks the first word only if nothing was removed before it. It makes the same mark of a space.
    marks_first_word = '"prepend_scheme": "first"' in json.dumps(definition["pre_tokenizer"])
    steps = [
        _replace(rf"\A{not_a_token}{_SPACE}+\z", ""),
        _replace(rf"(?<={_NOT_SPACE}){_SPACE}+\z", ""),
        _replace(rf"\A{_SPACE}+(?={_NOT_SPACE})", " " if marks_first_word else ""),
        _replace(r"\r\n?", "\n"),
    ]
    if definition["normalizer"]:
        steps.append(definition["normalizer"])
    definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
