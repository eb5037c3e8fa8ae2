import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptcli.data.tasks import inputs
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.formats import kept_lengths
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tokenizer import Tokenizer

TOKENIZER = Tokenizer.learn([], 257).with_task_tokens()  # one token for each byte


def shown(format, texts, choices=(), max_length=100):
    encoded = Inputs([Example(texts, choices)], format, TOKENIZER, max_length)
    texts = [TOKENIZER.decode(ids.tolist()) for ids in encoded.sequences(0)]
    return [
        t.replace("<|start|>", "[").replace("<|delimiter|>", "$").replace("<|extract|>", "]") for t in texts
    ], encoded.truncated


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("classification", ("text",)), (["[text]"], 0)),
        (("entailment", ("b", "a")), (["[b$a]"], 0)),
        (("similarity", ("b", "a")), (["[a$b]", "[b$a]"], 0)),
        (("multiple-choice", ("story",), ("x", "yy")), (["[story$x]", "[story$yy]"], 0)),
        (("multiple-choice", ("doc", "why"), ("x", "y")), (["[doc why$x]", "[doc why$y]"], 0)),
        (("classification", ("0123456789",), (), 8), (["[012345]"], 1)),
        (("entailment", ("0123456789", "ab"), (), 9), (["[0123$ab]"], 1)),
        (("multiple-choice", ("0123456789", "why"), ("x", "yy"), 12), (["[012 why$x]", "[012 why$yy]"], 1)),
        (("multiple-choice", ("0123456789", "why"), ("x", "yyyyyyyyy"), 12), (["[ why$x]", "[ why$yyyyy]"], 1)),
    ],
)
def test_each_format_is_the_papers(arguments, expected):
    assert shown(*arguments) == expected


@given(st.lists(st.integers(0, 60), min_size=4, max_size=7), st.integers(8, 120))
def test_the_passage_goes_first_and_nothing_is_cut_without_need(lengths, max_length):
    kept = kept_lengths("multiple-choice", lengths, max_length - 3)
    assert all(0 <= new <= old for new, old in zip(kept, lengths, strict=True))
    assert 3 + kept[0] + kept[1] + max(kept[2:]) == min(max_length, 3 + lengths[0] + lengths[1] + max(lengths[2:]))
    assert kept[1:] == lengths[1:] or kept[0] == 0


@given(st.integers(1, 40), st.integers(1, 40), st.integers(8, 60))
def test_a_pair_is_cut_from_its_longer_part(first, second, max_length):
    a, b = kept_lengths("entailment", [first, second], max_length - 3)
    assert a + b == min(first + second, max_length - 3)
    assert (a == first or a >= b - 1) and (b == second or b >= a - 1)


def test_cached_inputs_equal_fresh_ones(monkeypatch):
    monkeypatch.setattr(inputs, "_CACHE_FROM_CHARS", 0)
    examples = [Example(("one", "two")), Example(("three", "one"))]
    fresh = Inputs(examples, "entailment", TOKENIZER, 50, cache=True)
    monkeypatch.setattr(inputs, "_encode", None)
    cached = Inputs(examples, "entailment", TOKENIZER, 50, cache=True)
    assert [cached.sequences(n)[0].tolist() for n in (0, 1)] == [fresh.sequences(n)[0].tolist() for n in (0, 1)]
