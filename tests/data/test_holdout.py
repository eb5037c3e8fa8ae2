"""Near-duplicates, and the splits that keep them on one side."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptcli.data.tasks.duplicates import near_duplicate_groups, row_hash
from gptcli.data.tasks.examples import Example, Schema
from gptcli.data.tasks.holdout import fold_numbers, split_rows
from gptcli.data.tasks.splits import TaskData
from gptcli.data.user.task import task_of
from gptcli.errors import UsageError
from tests.support import nonsense

CLASSES = Schema(format="classification", text_columns=["text"], label_column="label", labels=list("abcdef"))
REGRESSION = CLASSES.model_copy(update={"labels": [], "regression": True})
TEXT = "the lamp that I ordered came with a cracked shade"


def groups_of(*texts):
    return near_duplicate_groups([Example((text,)) for text in texts], "classification")


def hold_out(examples, schema=CLASSES):
    data = TaskData(task_of("a", schema), {}, examples={"train": examples, "dev": []}, is_split=False)
    splits = split_rows(data)[0].examples
    return splits["train"], splits["dev"]


@pytest.mark.parametrize(
    "copies",
    [
        [TEXT, TEXT.upper() + "!!", TEXT.replace(" ", "  ")],
        [TEXT, f"RE: {TEXT}", f"Hello again, team: {TEXT}"],
        ["RE: my lamp came in pieces", "Fwd: [urgent] my lamp came in pieces"],
        [f"Dear team, {TEXT}", f"Second try: {TEXT}"],
        [f"{TEXT} (ref 4411)", f"{TEXT} (ref 9)", f"#A-17 {TEXT}", TEXT],
        ["can't log in", "Cant login."],
        ["đèn bị vỡ", "đe\u0300n bi\u0323 vo\u031b\u0303"],
        ["我订的台灯到货时灯罩已经裂了", "回复：我订的台灯到货时灯罩已经裂了"],
    ],
)
def test_copies_of_a_text_are_one_group(copies):
    *groups, other = groups_of(*copies, "I cannot find the invoice for last month")
    assert len(set(groups)) == 1 and other not in groups


@pytest.mark.parametrize(
    "texts",
    [
        ["good", "not good", "very good", "good enough"],
        ["order 12", "order 13"],
        [":)", ":(", "I like it 😀", "I like it 😡"],
        ["कल", "काल", "कील"],
        [f"I was billed two times for the {thing}" for thing in ("lamp", "rug", "desk")],
        [f"{word} {nonsense(0, 30)}" for word in nonsense(1, 40).split()[:25:2]],  # a long signature
    ],
)
def test_different_texts_stay_apart(texts):
    assert len(set(groups_of(*texts))) == len(set(texts))


def test_a_similarity_pair_is_the_same_row_in_either_order_but_an_entailment_is_not():
    pair, turned = Example(("a lamp", "a rug")), Example(("A rug.", "A lamp."))
    assert row_hash(pair, "similarity") == row_hash(turned, "similarity")
    assert row_hash(pair, "entailment") != row_hash(turned, "entailment")


def test_the_hold_out_is_stratified_and_repeatable():
    examples = [Example((f"text {n}",), label=int(n >= 180)) for n in range(200)]
    train, dev = hold_out(examples)
    assert Counter(example.label for example in dev) == {0: 18, 1: 2}
    assert (train, dev) == hold_out(examples)


def test_the_hold_out_covers_the_range_of_a_regression_target():
    _, dev = hold_out([Example((f"text {n}",), label=float(n)) for n in range(100)], REGRESSION)
    assert [example.label // 10 for example in dev] == list(range(10))


def test_too_few_rows_are_refused():
    with pytest.raises(UsageError, match="--dev"):
        hold_out([Example(("a",), label=0), Example(("b",), label=1)])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), max_size=60))
def test_the_hold_out_loses_and_leaks_nothing(pairs):
    rng, pairs = random.Random(0), [*pairs, *((n, 0) for n in range(40, 50))]
    forms = ["{}", "RE: {}", "{} (ticket 77)", "{}!"]
    examples = [Example((rng.choice(forms).format(nonsense(n)),), label=label, index=str(n)) for n, label in pairs]
    train, dev = hold_out(examples)
    assert dev and Counter(train + dev) == Counter(examples)
    assert {example.label for example in train} == {example.label for example in examples}

    assert not {example.index for example in train} & {example.index for example in dev}


def test_folds_spread_each_class_and_keep_equal_texts_together():
    examples, task = [Example((f"text {n}",), label=int(n >= 30)) for n in range(40)] * 2, task_of("a", CLASSES)
    groups = near_duplicate_groups(examples, task.format)
    folds = fold_numbers(examples, groups, task, 5)
    assert folds == fold_numbers(examples, groups, task, 5) and folds[:40] == folds[40:]
    assert Counter(folds[:30]) == dict.fromkeys(range(5), 6) and Counter(folds[30:40]) == dict.fromkeys(range(5), 2)
    with pytest.raises(UsageError, match="--folds"):
        fold_numbers(examples, groups, task, 41)
