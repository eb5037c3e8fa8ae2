"""A task's texts are read without outer white space and with plain line ends. An export's tokenizer must do that."""

import json
import re
from typing import Any

import tokenizers

_SPACE, _NOT_SPACE = r"[\s\x1c-\x1f]", r"[^\s\x1c-\x1f]"  # as `str.strip` has it
_WORD_START = "▁"


def with_trimming(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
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
