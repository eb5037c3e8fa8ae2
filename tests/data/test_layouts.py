import csv

import pytest

from gptcli.data.own.layouts import describe_layout, infer_layout
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.labels import MAX_CLASSES
from gptcli.errors import UsageError
from gptcli.tables import open_table

TEXTS = [f"this is remark number {n}" for n in range(30)]
OTHERS = [f"and here is reply {n}" for n in range(30)]
MOODS = ["up", "down"] * 15
SCORES = [n / 4 for n in range(30)]
ANSWERS = {"question": TEXTS, "option_a": ["red"] * 30, "option_b": ["blue"] * 30}


@pytest.fixture
def infer(tmp_path):
    def run(columns, **flags):
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return infer_layout(open_table(tmp_path / "a.csv"), FileFlags(**flags))

    return run


@pytest.mark.parametrize(
    ("text", "label"),
    [("text", "label"), ("foo", "bar"), ("a", "b"), ("0", "1"), ("Text", "up"), ("title", "group_id")],
)
def test_two_columns_need_no_flag_in_either_order(infer, text, label):
    for columns in ({text: TEXTS, label: MOODS}, {label: MOODS, text: TEXTS}):
        layout = infer(columns)
        assert (layout.format, layout.text_columns, layout.label_column) == ("classification", [text], label)
        assert layout.labels == ["down", "up"]


def test_ids_and_constants_are_ignored(infer):
    layout = infer({"": range(30), "userID": MOODS, "source": ["web"] * 30, "said": TEXTS, "mood": MOODS})
    assert describe_layout(layout) == 'Classification: predicting "mood" from "said", in 2 classes (down, up).'


def test_labels_take_their_commonest_spelling(infer):
    assert infer({"text": TEXTS, "label": ["good ", "Good", "Good", "BAD", "bad", "bad"] * 5}).labels == ["bad", "Good"]
    assert infer({"text": TEXTS, "label": ["10", "-1", "2", "2", "2.0"] * 6}).labels == ["-1", "2", "10"]


@pytest.mark.parametrize(
    ("columns", "flags", "format", "texts"),
    [
        ({"hypothesis": TEXTS, "premise": OTHERS, "label": MOODS}, {}, "entailment", ["premise", "hypothesis"]),
        ({"question1": TEXTS, "question2": OTHERS, "same": MOODS}, {}, "similarity", ["question1", "question2"]),
        ({"left": TEXTS, "right": OTHERS, "score": SCORES}, {}, "similarity", ["left", "right"]),
        ({"a": TEXTS, "b": OTHERS, "label": MOODS}, {"format": "entailment"}, "entailment", ["a", "b"]),
        ({"a": TEXTS, "b": OTHERS, "label": MOODS}, {"text_columns": ["B"]}, "classification", ["b"]),
        ({**ANSWERS, "passage": OTHERS, "answer": "AB" * 15}, {}, "multiple-choice", ["passage", "question"]),
    ],
)
def test_format(infer, columns, flags, format, texts):
    layout = infer(columns, **flags)
    assert (layout.format, layout.text_columns) == (format, texts)


def test_a_class_of_one_row_is_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,1\ngood,１\npoor,0\nawful,0\nTotal,2\n", encoding="utf-8")
    table = open_table(tmp_path / "a.csv")
    assert infer_layout(table, FileFlags()).labels == ["0", "1", "2"]
    assert '"2" in only one row' in table.notes[-1]


def test_regression(infer):
    assert infer({"text": TEXTS, "score": [str(score).replace(".", ",") for score in SCORES]}).regression
    stars = {"text": TEXTS, "stars": [1, 2, 3, 4, 5] * 6}
    assert not infer(stars).regression
    assert infer(stars, regression=True).labels == []


@pytest.mark.parametrize(
    ("labels", "style"),
    [
        ("AB", "letter"),
        ("ab", "lowercase-letter"),
        ("01", "position-from-0"),
        ("12", "position-from-1"),
        (["Red", "blue"], "text"),
    ],
)
def test_answer_style(infer, labels, style):
    layout = infer({**ANSWERS, "answer": labels * 15})
    assert (layout.answer_style, layout.choice_columns) == (style, ["option_a", "option_b"])


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"sentence1": TEXTS, "sentence2": OTHERS, "label": MOODS}, {}, "sentence1, sentence2, label.*--format"),
        ({"text": TEXTS, "mood": MOODS, "tone": MOODS}, {}, "text, mood, tone.*--label-column"),
        ({"p": TEXTS, "q": OTHERS, "r": TEXTS, "label": MOODS}, {}, "--text-column"),
        ({"text": TEXTS, "label": MOODS}, {"format": "multiple-choice"}, "--choice-column"),
        ({"text": TEXTS, "label": MOODS}, {"label_column": "text", "text_columns": ["text"]}, "named twice"),
        ({"text": TEXTS, "age": range(0, 90, 3)}, {}, "--regression"),
        ({"text": TEXTS, "label": ["up"] * 30}, {}, "single class"),
        ({"text": TEXTS, "label": [*MOODS[1:], " "]}, {}, "line 31: the label .* is missing"),
        ({"premise": TEXTS, "hypothesis": OTHERS}, {}, "differs in every row"),
        ({"id": range(30), "text": TEXTS}, {}, "one of labels"),
        ({"a first remark": TEXTS, "up": MOODS}, {}, "no header"),
        ({"text": [], "label": []}, {}, "no rows"),
        ({"text": ["a b"] * 1_100, "label": [f"c{n}" for n in range(1_100)]}, {}, f"{MAX_CLASSES:,} classes"),
        ({**ANSWERS, "answer": "1" * 30}, {}, "line 2: .*position from 0 or a position from 1"),
        ({**ANSWERS, "answer": "ABC" * 10}, {}, "line 4: .*names none"),
    ],
)
def test_what_is_unclear_is_refused_with_the_way_out(infer, columns, flags, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        infer(columns, **flags)


def test_a_header_that_is_also_a_label_is_accepted_once_it_is_named(infer):
    columns = {"email": TEXTS, "spam": ["spam", "ham"] * 15}
    with pytest.raises(UsageError, match="--text-column"):
        infer(columns)
    assert infer(columns, text_columns="email").label_column == "spam"
    assert sorted(infer(columns, label_column="spam").labels) == ["ham", "spam"]
