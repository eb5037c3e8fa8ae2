import pytest

from gptcli.data.tasks.examples import Example, Schema
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.data.user.new_files import with_answers_of
from gptcli.errors import UsageError
from gptcli.tables import open_table

CLASSES = Schema(format="classification", text_columns=["text"], label_column="label", labels=["-1", "Good"])
REGRESSION = CLASSES.model_copy(update={"labels": [], "regression": True})
CHOICE = Schema(
    format="multiple-choice",
    text_columns=["q"],
    label_column="answer",
    choice_columns=["A", "B", "C"],
    answer_style="position-from-1",
)


@pytest.fixture
def read(tmp_path):
    def run(content, layout, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        table = open_table(tmp_path / name)
        return [example for _, example in read_examples(table, with_answers_of(table, layout), **options)]

    return run


def test_columns_and_labels_are_matched_by_name(read):
    examples = read('LABEL , Text\r\ngood ," two\r\nlines "\r\n-1.0,None\r\n', CLASSES)
    assert examples == [Example(("two\nlines",), label=1), Example(("None",), label=0)]
    assert spell_label(CLASSES, examples[0], 1) == "Good"


def test_regression_reads_decimal_commas(read):
    assert [example.label for example in read("text;label\na;-0,5\nb;2\n", REGRESSION)] == [-0.5, 2.0]


def test_unlabelled_rows_keep_an_empty_text(read):
    expected = [Example(("a",)), Example(("",))]
    assert read("text,label\na,unheard of\n,x\n", CLASSES, labelled=False) == expected
    assert read('text\na\n""\n', CLASSES, labelled=False) == expected


def test_any_number_of_answers_in_any_clear_style(read):
    expected = [Example(("one",), ("x", "y"), 1), Example(("two",), ("w", "x", "y", "z"), 3)]
    for first, second in ("24", "bD", "yz"):
        assert read(f"q,A,B,C,D,answer\none,x,y,,,{first}\ntwo,w,x,y,z,{second}\n", CHOICE) == expected
    assert read('{"q": "one", "choices": ["x", "y"], "answer": 2}', CHOICE, "a.jsonl") == expected[:1]


def test_the_training_style_settles_an_unclear_file(read):
    assert read("q,A,B,answer\none,x,y,1\n", CHOICE)[0].label == 0


@pytest.mark.parametrize(
    ("style", "spelt"),
    [("letter", "B"), ("lowercase-letter", "b"), ("position-from-0", "1"), ("position-from-1", "2"), ("text", "y")],
)
def test_an_answer_is_spelt_in_the_users_style(style, spelt):
    assert spell_label(CHOICE.model_copy(update={"answer_style": style}), Example(("q",), ("x", "y")), 1) == spelt


@pytest.mark.parametrize(
    ("content", "layout", "message"),
    [
        ("text,label\na,good\nb,fine\n", CLASSES, 'line 3: the label "fine" .*-1, Good'),
        ("text,label\n ,good\n", CLASSES, "line 2: .*empty"),
        ("text\na\n", CLASSES, 'no column named "label"'),
        ("text,label\na,high\n", REGRESSION, "line 2: .*not a finite number"),
        ("q,A,B,C,answer\none,x,,z,1\n", CHOICE, "line 2: answer 2 is empty"),
    ],
)
def test_a_bad_row_is_refused(read, content, layout, message):
    with pytest.raises(UsageError, match=rf"a\.csv.*{message}"):
        read(content, layout)
