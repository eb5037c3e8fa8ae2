import csv

import pytest

from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.labels import MAX_CLASSES
from gptcli.data.tasks.rows import read_examples
from gptcli.data.user.schema import describe_schema, infer_schema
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
        return infer_schema(open_table(tmp_path / "a.csv"), FileFlags(**flags))

    return run


@pytest.mark.parametrize(
    ("text", "label"),
    [("text", "label"), ("foo", "bar"), ("a", "b"), ("0", "1"), ("Text", "up")],
)
def test_two_columns_need_no_flag_in_either_order(infer, text, label):
    for columns in ({text: TEXTS, label: MOODS}, {label: MOODS, text: TEXTS}):
        schema = infer(columns)
        assert (schema.format, schema.text_columns, schema.label_column) == ("classification", [text], label)
        assert schema.labels == ["down", "up"]


def test_ids_and_constants_are_ignored(infer):
    schema = infer({"": range(30), "userID": MOODS, "source": ["web"] * 30, "said": TEXTS, "mood": MOODS})
    assert describe_schema(schema) == 'Classification: predicting "mood" from "said", in 2 classes (down, up).'


def test_labels_take_their_commonest_spelling(infer):
    assert infer({"text": TEXTS, "label": ["good ", "Good", "Good", "BAD", "bad", "bad"] * 5}).labels == ["bad", "Good"]
    assert infer({"text": TEXTS, "label": ["10", "-1", "2", "2", "2.0"] * 6}).labels == ["-1", "2", "10"]


@pytest.mark.parametrize(
    ("columns", "flags", "format", "texts"),
    [
        ({"hypothesis": TEXTS, "premise": OTHERS, "label": MOODS}, {}, "entailment", ["premise", "hypothesis"]),
        ({"question1": TEXTS, "question2": OTHERS, "same": MOODS}, {}, "similarity", ["question1", "question2"]),
        ({"Sentence1": TEXTS, "Sentence2": OTHERS, "x": SCORES}, {}, "similarity", ["Sentence1", "Sentence2"]),
        ({"a": TEXTS, "b": OTHERS, "label": MOODS}, {"format": "entailment"}, "entailment", ["a", "b"]),
        ({"a": TEXTS, "b": OTHERS, "label": MOODS}, {"text_columns": ["B"]}, "classification", ["b"]),
        ({**ANSWERS, "passage": OTHERS, "answer": "AB" * 15}, {}, "multiple-choice", ["passage", "question"]),
    ],
)
def test_format(infer, columns, flags, format, texts):
    schema = infer(columns, **flags)
    assert (schema.format, schema.text_columns) == (format, texts)


def test_a_full_width_digit_is_the_same_class(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,1\ngood,１\npoor,0\nawful,0\nTotal,2\n", encoding="utf-8")
    table = open_table(tmp_path / "a.csv")
    assert infer_schema(table, FileFlags()).labels == ["0", "1", "2"]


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
    schema = infer({**ANSWERS, "answer": labels * 15})
    assert (schema.answer_style, schema.choice_columns) == (style, ["option_a", "option_b"])


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"sentence1": TEXTS, "sentence2": OTHERS, "label": MOODS}, {}, "sentence1, sentence2, label.*--format"),
        ({"text": TEXTS, "mood": MOODS, "tone": MOODS}, {}, "text, mood, tone.*--label-column"),
        ({"p": TEXTS, "q": OTHERS, "r": TEXTS, "label": MOODS}, {}, "--text-column"),
        ({"text": TEXTS, "label": MOODS}, {"format": "multiple-choice"}, "--choice-column"),
        ({"text": TEXTS, "label": MOODS}, {"label_column": "text", "text_columns": ["text"]}, "named twice"),
        ({"text": TEXTS, "age": [3, *range(0, 87, 3)]}, {}, "--regression"),
        ({"text": TEXTS, "label": ["up"] * 30}, {}, "single class"),
        ({"premise": TEXTS, "hypothesis": OTHERS}, {}, "--label-column"),
        ({"text": TEXTS, "label": OTHERS}, {}, "differs in every row"),
        ({"left": TEXTS, "right": OTHERS, "score": SCORES}, {}, "--format similarity"),
        ({"text": TEXTS}, {}, "one of labels"),
        ({"a first remark": TEXTS, "up": MOODS}, {}, "no header"),
        ({"text": [], "label": []}, {}, "no rows"),
        ({"text": ["a b"] * 1_100, "label": [f"c{n}" for n in range(1_100)]}, {}, f"{MAX_CLASSES:,} classes"),
        ({**ANSWERS, "answer": "1" * 30}, {}, "line 2: .*position from 0 or a position from 1"),
        ({**ANSWERS, "answer": "ABC" * 10}, {}, "line 4: .*names none"),
    ],
)
def test_what_is_unclear_is_refused_with_a_hint(infer, columns, flags, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        infer(columns, **flags)


def test_a_header_that_is_also_a_label_is_accepted_once_it_is_named(infer):
    columns = {"email": TEXTS, "spam": ["spam", "ham"] * 15}
    with pytest.raises(UsageError, match="--text-column"):
        infer(columns)
    assert infer(columns, text_columns="email").label_column == "spam"


def test_split_and_review_columns_have_no_other_role(infer):
    added = {"review_2": ["check", ""] * 15, "suggestion": MOODS, "confidence": SCORES}
    schema = infer({"review": TEXTS, "mood": MOODS, "Split": ["train", "train", "test"] * 10} | added)
    assert (schema.text_columns, schema.label_column, schema.split_column) == (["review"], "mood", "Split")


def test_a_row_with_an_empty_label_is_unlabelled(infer, tmp_path):
    schema = infer({"text": TEXTS, "label": [" ", *MOODS[1:]]})
    examples = [example for _, example in read_examples(open_table(tmp_path / "a.csv"), schema)]
    assert [example.label for example in examples[:3]] == [None, 0, 1]


@pytest.mark.parametrize(
    ("columns", "label", "classes"),
    [
        ({}, "label", []),
        ({"n": range(30)}, "label", []),
        ({"Category": [""] * 30}, "Category", []),
        ({"mood": ["up", "N/A", ""] * 10}, "mood", ["up"]),
        ({"mood": ["up", *[""] * 29]}, "mood", ["up"]),
    ],
)
def test_a_sheet_to_review_may_have_one_class_or_none(tmp_path, columns, label, classes):
    columns = {"text": TEXTS} | columns
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    schema = infer_schema(open_table(tmp_path / "a.csv"), FileFlags(), allow_unlabelled=True)
    assert (schema.text_columns, schema.label_column, schema.labels) == (["text"], label, classes)


def test_a_class_that_differs_from_another_by_a_full_stop_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,good\nnice,Good.\npoor,bad\nawful,bad\n", encoding="utf-8")
    table = open_table(tmp_path / "a.csv")
    with pytest.raises(UsageError, match=r'whether "Good\." in "label" means "Good"'):
        infer_schema(table, FileFlags())
    assert len(infer_schema(table, FileFlags(format="classification")).labels) == 3
