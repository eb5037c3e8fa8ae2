"""Find duplicate and near-duplicate rows, so that no score rests on a row that the model has in effect seen."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.recipe import Task

# Returns a group number for each example. The examples of one group stay on one side of every split.
GroupFinder = Callable[[Sequence[Example], Format], list[int]]
# The hashes of the rows that a model and its ancestors were trained on, by `source_of_seen_rows`.
SeenRows = dict[str, set[int]]

_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_LEADING_TAGS = re.compile(r"^(\s*([^\W\d]{1,3}:|\[[^\]]{0,20}\]))+")  # such as "RE:" and "[external]"
_MIN_WORDS_OF_A_COPY, _MIN_WORDS_OF_A_SHARED_ENDING = 5, 8
_MAX_WORDS_BEFORE, _MAX_WORDS_AFTER = 12, 3
_MAX_TEXTS_WITH_ONE_ENDING = 10  # an ending that more texts share is a signature or a template
_MIN_DISTINCT_QUESTIONS = 10


class _PunctuationToSpace(dict[int, str]):
    def __missing__(self, code: int) -> str:
        self[code] = " " if unicodedata.category(chr(code))[0] in "PZC" else chr(code)
        return self[code]


_TRANSLATION = _PunctuationToSpace()


def _without_punctuation(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_TRANSLATION)


def normalize(text: str) -> str:
    """Return the text without case, spacing and punctuation. One that is all punctuation, like ":)", keeps it."""
    return _without_punctuation(text).replace(" ", "") or "".join(text.split())


def row_hash(example: Example, format: Format) -> int:
    """Return a 64-bit hash that is the same for rows whose normalised texts are the same, whatever their labels."""
    texts = list(map(normalize, example.texts))
    parts = [*(sorted(texts) if format == "similarity" else texts), *sorted(map(normalize, example.choices))]
    return int.from_bytes(hashlib.blake2b("\0".join(parts).encode(errors="replace"), digest_size=8).digest())


def texts_to_group_by(examples: Sequence[Example], format: Format) -> list[tuple[str, ...]]:
    """Return each example's texts. Where one question serves most rows, the answers are what tells them apart."""
    with_choices = len({example.texts for example in examples}) < _MIN_DISTINCT_QUESTIONS
    return [
        (*(sorted(e.texts) if format == "similarity" else e.texts), *sorted(e.choices if with_choices else ()))
        for e in examples
    ]


def near_duplicate_groups(examples: Sequence[Example], format: Format) -> list[int]:
    """Group the examples whose texts are equal once normalised, or nearly so.

    With numbers left out, two texts are near-duplicates if one is the other with a few words added at either end, or
    if they differ only in their first few words. Each text looks up a bounded number of its own trimmed forms in a
    hash table, so the time is linear in the number of rows.
    """
    return _groups(tuple(texts_to_group_by(examples, format)), format)


@lru_cache(maxsize=2)  # a study plans many runs on the same rows
def _groups(rows: tuple[tuple[str, ...], ...], format: Format) -> list[int]:
    parents = list(range(len(rows)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    def join(row: int, other: int) -> None:
        parents[root(row)] = root(other)

    words_of = [_words(texts) for texts in rows]
    whole_texts = {hash(words): row for row, words in enumerate(words_of)}
    equal_texts: dict[int, int] = {}
    endings: dict[int, set[int]] = defaultdict(set)
    for row, words in enumerate(words_of):
        join(row, equal_texts.setdefault(row_hash(Example(rows[row]), format), row))
        spare = len(words) - _MIN_WORDS_OF_A_COPY
        for before in range(min(spare, _MAX_WORDS_BEFORE, len(words) // 2) + 1):
            if len(words) - before >= max(_MIN_WORDS_OF_A_SHARED_ENDING, 3 * before):
                endings[hash(words[before:])].add(whole_texts[hash(words)])
            for after in range(min(spare - before, _MAX_WORDS_AFTER) + 1):
                join(row, whole_texts.get(hash(words[before : len(words) - after]), row))
    for first, *others in endings.values():
        for other in others if len(others) < _MAX_TEXTS_WITH_ONE_ENDING else ():
            join(first, other)
    return [root(row) for row in range(len(rows))]


def _words(texts: tuple[str, ...]) -> tuple[str, ...]:
    plain = _without_punctuation(" ".join(_LEADING_TAGS.sub("", text) for text in texts))
    return tuple(word for word in _WORD.findall(plain) if not any(map(str.isdigit, word)))


def source_of_seen_rows(task: Task) -> str:
    """Return the key under which a run records the rows of this task: its name if it is one of the paper's."""
    return task.name if task.paper else ""


def unscorable_rows(seen: SeenRows, task: Task) -> set[int]:
    """Return the hashes to leave out of a score on the task. One of the paper's keeps its publisher's splits."""
    return {row for source, rows in seen.items() if not (task.paper and source == task.name) for row in rows}
