"""The paper's Figure 1: how the texts of each kind of task become sequences, and how long ones are cut."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gptcli.data.tasks.examples import Format
from gptcli.settings import LongText

Tokens = list[int]


class Special(NamedTuple):
    """What stands around the texts. In the paper each is one new token; with `--method prompt`, a few words."""

    start: Sequence[int]
    delimiter: Sequence[int]
    extract: Sequence[int]


def classification(special: Special, text: Tokens) -> list[Tokens]:
    return [[*special.start, *text, *special.extract]]


def entailment(special: Special, premise: Tokens, hypothesis: Tokens) -> list[Tokens]:
    return [[*special.start, *premise, *special.delimiter, *hypothesis, *special.extract]]


def similarity(special: Special, first: Tokens, second: Tokens) -> list[Tokens]:
    """Neither text comes first, so the model reads both orders."""
    return entailment(special, first, second) + entailment(special, second, first)


def multiple_choice(special: Special, document: Tokens, question: Tokens, *answers: Tokens) -> list[Tokens]:
    return [[*special.start, *document, *question, *special.delimiter, *answer, *special.extract] for answer in answers]


FORMATS: dict[Format, Callable[..., list[Tokens]]] = {
    "classification": classification,
    "entailment": entailment,
    "similarity": similarity,
    "multiple-choice": multiple_choice,
}


def shorten(tokens: Tokens, length: int, keep: LongText) -> Tokens:
    from_head = {"head": length, "tail": 0, "both": length // 2}[keep]
    return tokens[:from_head] + tokens[len(tokens) - (length - from_head) :]


def cut_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """Cut the longer of two lengths until both have room. Ties go as in the `longest_first` of Transformers."""
    if first > second:
        return cut_pair(second, first, room)[::-1]
    first = min(first, room // 2) if first + second > room else first
    return first, min(second, room - first)


def room_for_text(format: Format, special: Special, max_length: int) -> int:
    delimiter = 0 if format == "classification" else len(special.delimiter)
    return max_length - len(special.start) - delimiter - len(special.extract)


def kept_lengths(format: Format, lengths: Sequence[int], room: int) -> list[int]:
    """Return how much of each part stays. In multiple choice the parts are passage, question, then the answers."""
    if format == "classification":
        return [min(lengths[0], room)]
    if format != "multiple-choice":
        return list(cut_pair(lengths[0], lengths[1], room))
    passage, question, *answers = lengths
    question, longest = cut_pair(question, max(answers), room)
    return [min(passage, room - question - longest), question, *(min(answer, longest) for answer in answers)]
