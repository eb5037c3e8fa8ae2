"""A refusal of a file advises the flag that gets past it, and no flag where none can."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from gptcli.data.corpus.sources import find_corpus
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.user.task import read_labelled, read_task
from gptcli.errors import UsageError
from gptcli.settings import Reading
from tests.label_files import CLASSES, CODES, ONE, QUIZ, REPLIES, SETS, TEXTS, bit_columns, lines, refusal, save
from tests.support import MICRO, error_of


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: save("a.jsonl", id=range(30), data=[{"text": t} for t in TEXTS], done=[1, 2] * 15), "nested data"),
        (lambda: save("a.jsonl", text=TEXTS, marks=[[{"value": name}] for name in CLASSES]), "Labels are a name"),
        (lambda: lines("a.yml", ["animals:", *(f"  - {text}" for text in TEXTS)]), "not a table"),
        (lambda: lines("a.csv", ["label;text", *(f"bird;'{text}; twice'" for text in TEXTS)]), "not single ones"),
        (
            lambda: Path("a").mkdir() or Path(lines("a/texts.txt", TEXTS)).parent,
            "a folder of text files for each class",
        ),
    ],
)
def test_where_no_flag_can_help_the_cause_is_named_and_none_is_advised(make, cause):
    message = refusal(make())
    assert cause in message and "--" not in message


def test_a_conversation_is_no_corpus():
    save("a.jsonl", messages=[[{"role": "user", "content": text}] for text in TEXTS])
    assert 'the field "messages" is not text' in error_of("pretrain", "a.jsonl", *MICRO)


PAIRS = [f'"{name}","{text}","{reply}"' for name, text, reply in zip(CLASSES, TEXTS, REPLIES, strict=True)]
# A file, the flags that it is refused with, and each set of flags that the refusal advises.
ADVICE = [
    (
        lambda: save("a.csv", text=TEXTS, label=["1.1", "1.2", "2.1", "2.1.3", "2.2"] * 6),
        "",
        ["--format classification"],
    ),
    (lambda: save("a.csv", text=TEXTS, reason=REPLIES, score=np.arange(30) / 4), "", ["--text-column text"]),
    (lambda: save("a.jsonl", text=TEXTS, label=[*ONE[:-1], [None]]), "", ["--multi-label", "--skip-bad-rows"]),
    (lambda: save("a.csv", x=TEXTS[:15] * 2, z=sorted(TEXTS[:15] * 2)), "", ["--label-column z"]),
    (
        lambda: save("a.csv", question=TEXTS, options=REPLIES, x=REPLIES, answer=["A", "B"] * 15),
        "--text-column question",
        ["--choice-column options --choice-column x"],
    ),
    (lambda: save("a.csv", text=TEXTS, label=CODES), "", ["--regression", "--format classification"]),
    (
        lambda: save("a.csv", text=TEXTS, age=[*range(0, 75, 3), *[3] * 5]),
        "",
        ["--regression", "--format classification"],
    ),
    (lambda: save("a.csv", text=TEXTS, label=["3", "7", "3,7"] * 10), "", ["--multi-label", "--regression"]),
    (lambda: save("a.csv", text=TEXTS, label=range(0, 90, 3)), "", ["--regression"]),
    (lambda: save("a.jsonl", text=TEXTS, label=SETS), "", ["--multi-label"]),
    (lambda: save("a.csv", text=TEXTS, **bit_columns(SETS)), "", ["--multi-label", "--label-column fish"]),
    (
        lambda: save("a.csv", text=TEXTS, **bit_columns(SETS)),
        "--label-column bird --label-column fish",
        ["--multi-label --label-column toad"],
    ),
    (lambda: save("a.csv", text=TEXTS, label=["x"] * 30, seen=CLASSES), "", ["--label-column seen"]),
    (lambda: save("a.csv", text=["", *TEXTS[1:]], label=CLASSES), "", ["--skip-bad-rows"]),
    (lambda: save("a.csv", text=["__label__x", *TEXTS[1:]], label=CLASSES), "", ["--skip-bad-rows"]),
    (lambda: save("a.csv", p=TEXTS, q=REPLIES, r=TEXTS, label=CLASSES), "", ["--text-column p"]),
    (
        lambda: save("a.csv", p=TEXTS, q=REPLIES, r=TEXTS, label=CLASSES),
        "--text-column p --text-column q --text-column r",
        ["--format classification"],
    ),
    (lambda: save("a.jsonl", **QUIZ, working=REPLIES), "", ["--text-column question"]),
    (
        lambda: save("a.csv", q=TEXTS, x=REPLIES, z=TEXTS, label=["A", "B"] * 15),
        "--format multiple-choice",
        ["--choice-column x --choice-column z"],
    ),
    (lambda: save("a.csv", email=TEXTS, bird=CLASSES), "", ["--text-column email"]),
    (lambda: lines("a.csv", map("{},{}".format, TEXTS, CLASSES)), "", ["--no-header"]),
    (lambda: lines("a.csv", ["bird,bird", *map("{},{}".format, TEXTS, CLASSES)]), "", ["--no-header"]),
    (
        lambda: lines("a.csv", PAIRS),
        "--no-header",
        [
            "--format classification --text-column 2 --text-column 3",
            "--format entailment",
            "--format similarity",
            "--text-column 2",
        ],
    ),
    (lambda: lines("a.txt", ["text~label", *map("{}~{}".format, TEXTS, CLASSES)]), "", ["--separator '~'"]),
    (lambda: lines("a.txt", map("{} {}".format, CLASSES, TEXTS)), "", ["--separator space --no-header"]),
    (lambda: save("a.csv", text=TEXTS, label=["é", "e"] * 15), "--encoding ascii", ["--encoding utf-8"]),
]


@pytest.mark.parametrize(("make", "flags", "hints"), ADVICE)
def test_every_flag_that_a_refusal_advises_gets_past_it(make, flags, hints):
    command = ["finetune", "--train", make(), "--model", "./no-model", *shlex.split(flags)]
    message = error_of(*command)
    assert "no-model" not in message
    for hint in hints:
        assert hint.split()[0] in message
        assert "no-model" in error_of(*command, *shlex.split(hint))  # the model is looked for after the data


@pytest.mark.parametrize(
    ("columns", "hint"),
    [
        ({"p": TEXTS, "q": REPLIES, "label": CLASSES}, {"text_columns": ["p", "q"]}),
        ({"premise": TEXTS, "hypothesis": REPLIES, "seen": CLASSES}, {"label_column": "seen"}),
    ],
)
def test_advice_on_a_file_for_a_trained_model_gets_past_it(columns, hint):
    task = read_task(save("a.csv", premise=TEXTS, hypothesis=REPLIES, label=CLASSES), None, FileFlags()).task
    with pytest.raises(UsageError, match="--" + next(iter(hint)).replace("_", "-").removesuffix("s")):
        read_labelled(task, save("b.csv", **columns), FileFlags())
    assert read_labelled(task, "b.csv", FileFlags(**hint))[1] == read_labelled(task, "a.csv", FileFlags())[1]


def test_advice_on_a_corpus_gets_past_it():
    def pieces(name, **options):
        return list(filter(None, find_corpus([name], **options).pieces()))

    Path("short.txt").write_text("a", encoding="utf-16-le")
    with pytest.raises(UsageError, match="--encoding"):
        pieces("short.txt")
    assert pieces("short.txt", reading=Reading(encoding="utf-16-le")) == ["a"]
    with pytest.raises(UsageError, match=r"text_column=NAME.*--no-header"):
        pieces(lines("a.csv", PAIRS))
    assert pieces("a.csv", text_column="2", reading=Reading(no_header=True)) == TEXTS
