"""A split's examples, tokenised once and handed out in their format."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from zipfile import BadZipFile

import numpy as np

from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.formats import FORMATS, Special, kept_lengths, room_for_text, shorten
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.settings import LongText
from gptcli.system.files import cache_folder, fingerprint, replacing
from gptcli.tables.writer import in_batches

_TEXTS_AT_ONCE = 4096
_CACHE_FROM_CHARS = 8_000_000
_MAX_CHARS_PER_TOKEN = 100


class Inputs:
    """Examples as the model receives them. Each distinct text is tokenised once."""

    def __init__(
        self,
        examples: Sequence[Example],
        format: Format,
        tokenizer: Tokenizer,
        max_length: int,
        long_text: LongText = "head",
        *,
        cache: bool = False,
    ) -> None:
        self.format, self.special, self.long_text = format, Special(*tokenizer.template), long_text
        self.task_tokens = tokenizer.task_ids
        # How many tokens a batch can run once for all. The paper's start token keeps its own dropout in each sequence.
        self.prompt_start = 0 if self.special.start[-1:] == self.task_tokens[:1] else len(self.special.start)
        room = room_for_text(format, self.special, max_length)
        if room < 1:
            raise UsageError(
                f"The prompt leaves no room for text in {max_length} tokens. Shorten it, or raise max_length."
            )
        numbers: dict[str, int] = {}
        self._parts = [[numbers.setdefault(text, len(numbers)) for text in _parts(e, format)] for e in examples]
        texts = [_ends_of(text, max_length) for text in numbers]
        is_large = cache and sum(map(len, texts)) > _CACHE_FROM_CHARS
        self._ids, sizes = _encode_cached(texts, tokenizer) if is_large else _encode(texts, tokenizer)
        self._offsets, size_of = np.cumsum([0, *sizes]), sizes.tolist()
        lengths = [[size_of[part] for part in parts] for parts in self._parts]
        self._kept = [kept_lengths(format, whole, room) for whole in lengths]
        self.truncated = sum(kept != whole for kept, whole in zip(self._kept, lengths, strict=True))

    def __len__(self) -> int:
        return len(self._parts)

    def sequences(self, number: int) -> list[np.ndarray]:
        whole = [self._ids[self._offsets[part] : self._offsets[part + 1]].tolist() for part in self._parts[number]]
        parts = [shorten(tokens, kept, self.long_text) for tokens, kept in zip(whole, self._kept[number], strict=True)]
        return [np.array(sequence) for sequence in FORMATS[self.format](self.special, *parts)]


def _parts(example: Example, format: Format) -> Sequence[str]:
    if format == "multiple-choice":
        passage, question = (*example.texts, "")[:2]
        return [passage, f" {question}" if passage and question else question, *example.choices]
    # Sorted, so that not even truncation or rounding can tell the two orders of a similarity pair apart.
    return sorted(example.texts) if format == "similarity" else example.texts


def max_characters(max_length: int) -> int:
    return 2 * _MAX_CHARS_PER_TOKEN * max(max_length, 512)


def _ends_of(text: str, max_length: int) -> str:
    """Drop the middle of a huge text before it is tokenised, which would take 200 bytes for each character."""
    end = max_characters(max_length) // 2
    return text if len(text) <= 2 * end else text[:end] + text[-end:]


def _encode(texts: list[str], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    ids, sizes = [], list[int]()
    for batch in in_batches(texts, lambda text: [text], _TEXTS_AT_ONCE):
        encoded = tokenizer.encode(batch)
        ids.append(np.fromiter(chain.from_iterable(encoded), np.int32))
        sizes += map(len, encoded)
    return np.concatenate(ids), np.array(sizes)


def _encode_cached(texts: list[str], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    path = cache_folder("inputs") / f"{fingerprint([texts, tokenizer.cache_key])}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:
        return stored["ids"], stored["sizes"]
    ids, sizes = _encode(texts, tokenizer)
    with suppress(OSError), replacing(path) as scratch:  # a full disk costs only the next run's time
        np.savez(scratch, ids=ids, sizes=sizes)
    return ids, sizes
