"""Read and write a tokenizer's template (its post-processor), and add NFC or trimming to its normalizer."""

import json
from typing import Any, NamedTuple

from tokenizers import Tokenizer as Backend
from tokenizers.models import WordLevel

_SPACE, _NOT_SPACE = r"[\s\x1c-\x1f]", r"[^\s\x1c-\x1f]"  # as `str.strip` has it
_START, _END = r"(?<![\s\S])", r"(?![\s\S])"  # JavaScript has no \A or \z
_WORD_START = "▁"


class Template(NamedTuple):
    """One text is read as `opening + text + closing`, and a pair as `opening + a + between + b + closing`."""

    opening: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()


def read_template(backend: Backend) -> Template:
    """Find the ids that a tokenizer adds around texts by running its post-processor, whatever its type."""
    text = Backend(WordLevel({"text": 0})).encode("text")
    lone, pair = backend.post_process(text), backend.post_process(text, text)
    indices = [index for index, is_added in enumerate(pair.special_tokens_mask) if not is_added]
    return Template(
        opening=tuple(lone.ids[: lone.special_tokens_mask.index(0)]),  # a language model's may have no rule for pairs
        between=tuple(pair.ids[indices[0] + 1 : indices[-1]]),
        closing=tuple(pair.ids[indices[-1] + 1 :]),
    )


def with_template(backend: Backend, template: Template, *, always_pair: bool = False) -> Backend:
    """Return a copy with this post-processor. Other programs take an entry's name for its token, so the two are equal.

    Transformers passes on a pair whose second text is empty as one text, which `always_pair` reads as that pair.
    """
    names = {token: backend.id_to_token(token) for piece in template for token in piece}
    opening, between, closing = ([{"SpecialToken": {"id": names[i], "type_id": 0}} for i in ids] for ids in template)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    processor = {
        "type": "TemplateProcessing",
        "single": [*opening, first, *(between if always_pair else []), *closing],
        "pair": [*opening, first, *between, second, *closing],
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]} for token, name in names.items()},
    }
    return Backend.from_str(json.dumps(json.loads(backend.to_str()) | {"post_processor": processor}))


def with_nfc(backend: Backend) -> Backend:
    """Return a copy that reads "é" the same whether it is one code point or two."""
    definition = json.loads(backend.to_str())
    has_nfc = backend.normalizer and len(set(map(backend.normalizer.normalize_str, ["\u00e9", "e\u0301"]))) == 1
    return _with_first_steps(definition, [] if has_nfc else [{"type": "NFC"}])


def with_trimming(backend: Backend) -> Backend:
    """Return a copy that strips outer whitespace and normalizes line ends, as gptcli does when it reads a task."""
    definition = json.loads(backend.to_str())
    added = [token for token in definition["added_tokens"] if not token["special"]]
    # Text is cut at added tokens that are not normalized, and then each part would be trimmed.
    for token in added:
        content = token["content"]
        is_unchanged = backend.normalizer is None or backend.normalizer.normalize_str(content) == content
        if is_unchanged and _WORD_START not in content:
            token["normalized"] = True

    # Added tokens go through the normalizer too, and one that is only white space must not come out empty.
    blanks = [token["content"] for token in added if token["normalized"] and token["content"].isspace()]
    spelled = "|".join("".join(f"\\u{ord(character):04x}" for character in blank) for blank in blanks)
    not_a_token = f"(?!(?:{spelled}){_END})" if blanks else ""
    # Metaspace marks the first word only if nothing was removed before it. It makes the same mark of a space.
    marks_first_word = '"prepend_scheme": "first"' in json.dumps(definition["pre_tokenizer"])
    replacements = {
        f"{_START}{not_a_token}{_SPACE}+{_END}": "",
        f"(?<={_NOT_SPACE}){_SPACE}+{_END}": "",
        f"{_START}{_SPACE}+(?={_NOT_SPACE})": " " if marks_first_word else "",
        r"\r\n?": "\n",
    }
    steps = [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in replacements.items()]
    return _with_first_steps(definition, steps)


def _with_first_steps(definition: dict[str, Any], steps: list[Any]) -> Backend:
    if steps:
        definition["normalizer"] = {
            "type": "Sequence",
            "normalizers": [*steps, *filter(None, [definition["normalizer"]])],
        }
    return Backend.from_str(json.dumps(definition))
