"""Small labelled files in any shape, and what is read from them."""

import json
from pathlib import Path

import pytest

from gptcli.data.tasks.examples import FileFlags
from gptcli.data.user.task import read_task
from gptcli.errors import UsageError
from tests.support import nonsense, write_rows

NAMES = ["bird", "fish", "toad"]
TEXTS = [f"we saw it by the pond at {nonsense(n, 2)}" for n in range(30)]
REPLIES = [f"and then it hid for {n} hours" for n in range(30)]
ONE = [[NAMES[n % 3]] for n in range(30)]
SETS = [["bird"], ["fish"], ["toad"], ["bird", "fish"], ["toad", "fish"]] * 6
CLASSES = [names[0] for names in ONE]
CODES = ["1.1", "1.10", "1.2"] * 10
QUIZ = {"question": TEXTS, "options": [["up", "down"]] * 30, "correct": ["A", "B"] * 15}
MULTI = {"multi_label": True}


def bits(names):
    return [int(name in names) for name in NAMES]


def bit_columns(sets, suffix=""):
    return {name + suffix: [int(name in names) for names in sets] for name in NAMES}


def save(name, **columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    if name.endswith(".csv"):
        return str(write_rows(name, rows))
    return lines(name, map(json.dumps, rows))


def lines(name, texts):
    Path(name).write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    return name


def read(source, **flags):
    """Return each text's labels, sorted, by name."""
    data = read_task(source, None, FileFlags(**flags))
    names, found = data.task.labels, {}
    for example in data.examples["train"] + data.examples["dev"]:
        if isinstance(example.label, tuple):
            found[example.texts[0]] = [name for name, bit in zip(names, example.label, strict=True) if bit]
        else:
            found[example.texts[0]] = [names[example.label]] if names else example.label
    return found


def right(sets):
    return dict(zip(TEXTS, map(sorted, sets), strict=True))


def refusal(source, **flags):
    with pytest.raises(UsageError) as error:
        read(source, **flags)
    return str(error.value)
