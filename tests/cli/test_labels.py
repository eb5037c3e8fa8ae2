"""Labels in the shapes that labelling tools and data sets write."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.labels import label_items
from gptcli.data.user.task import read_labelled, read_task
from gptcli.tables import open_table, write_table
from tests.label_files import (
    CLASSES,
    CODES,
    MULTI,
    NAMES,
    ONE,
    QUIZ,
    REPLIES,
    SETS,
    TEXTS,
    bit_columns,
    bits,
    lines,
    read,
    refusal,
    right,
    save,
)
from tests.support import error_of, run, run_json, stop_at

STRUCTURES = {
    "list": list,
    "object": lambda names: dict(zip(NAMES, map(float, bits(names)), strict=True)),
    "object of booleans": lambda names: dict.fromkeys(names, True),
    "JSON as text": json.dumps,
    "tuple as text": lambda names: str(tuple(names)),
    "set as text": lambda names: str(set(names)),
    "NumPy as text": lambda names: str(np.array(names)),
}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("shape", STRUCTURES)
def test_a_structured_cell_gives_a_set_or_one_class(name, shape):
    spell = STRUCTURES[shape]
    save(name, text=TEXTS, seen=map(spell, SETS))
    assert read(name, **MULTI) == right(SETS)
    assert "--multi-label" in refusal(name)
    save(name, text=TEXTS, seen=map(spell, ONE))
    assert read(name) == read(name, **MULTI) == right(ONE)


@given(st.lists(st.text("aé ,'\"\\[]#", min_size=1).map(str.strip).filter(bool), max_size=4))
def test_a_list_of_names_reads_back_however_it_was_saved(names):
    for text in (json.dumps(names), json.dumps(names, ensure_ascii=False), str(names), str(np.array(names))):
        assert label_items(text) == names


def test_an_escape_in_a_list_of_one_makes_no_other_label():
    sets = [[f"{name} é" for name in names] for names in SETS]
    assert read(save("a.csv", text=TEXTS, labels=map(json.dumps, sets)), **MULTI) == right(sets)


@pytest.mark.parametrize("flags", [{}, MULTI])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda n: [0.75, 0.25] if n % 2 else [0.25, 0.75],
        lambda n: {"bird": 0.75, "fish": 0.25},
        lambda n: [[0, 4, NAMES[n % 3]]],
        lambda n: [0, 4, NAMES[n % 3]],
        lambda n: {"animal": {"name": NAMES[n % 3]}},
        lambda n: [{"name": NAMES[n % 3]}],
        lambda n: ["O", "O", NAMES[n % 3]],
    ],
)
def test_any_other_structure_is_refused_with_its_cell(name, spell, flags):
    message = refusal(save(name, text=TEXTS, label=map(spell, range(30))), **flags)
    assert 'column "label"' in message and "list of 0s and 1s" in message
    assert "0.75" in message or "bird" in message


@pytest.mark.parametrize("joiner", [",", "; ", "|", "#", " ", " / ", "\n", "::", "_", " and "])
def test_joined_labels_are_split_at_a_usual_or_a_named_mark_and_never_taken_for_classes(joiner):
    save("a.csv", text=TEXTS, label=map(joiner.join, SETS))
    assert "--multi-label" in refusal("a.csv")
    assert read("a.csv", format="classification") == right([joiner.join(names)] for names in SETS)
    flags = {} if joiner in (",", "; ", "|", "\n") else {"label_separator": joiner}
    assert not flags or "--label-separator" in refusal("a.csv", **MULTI)
    assert read("a.csv", **MULTI, **flags) == right(SETS)


@pytest.mark.parametrize(
    ("names", "joiner"),
    [(["wild duck", "pike", "green frog"], "#"), (["c#", "c++", "c"], " "), (["ducks, geese", "pike", "frog"], "|")],
)
def test_a_mark_inside_a_name_does_not_split_it(names, joiner):
    for sets in (ONE, SETS):
        renamed = [[names[NAMES.index(name)] for name in one] for one in sets]
        flags = {} if joiner == "|" and sets is SETS else {"label_separator": joiner}
        assert read(save("a.csv", text=TEXTS, labels=map(joiner.join, renamed)), **MULTI, **flags) == right(renamed)


def test_names_that_share_a_word_are_asked_about():
    names = ["wild duck", "wild boar", "pike"] * 10
    message = refusal(save("a.csv", text=TEXTS, labels=names), **MULTI)
    assert "--label-separator space" in message and "--label-separator '|'" in message
    assert read("a.csv", label_separator="|", **MULTI) == right([name] for name in names)
    assert read("a.csv", label_separator="space", **MULTI) == right(map(str.split, names))


def test_rows_that_nobody_has_labelled_are_left_out():
    assert read(save("a.jsonl", text=TEXTS + REPLIES[:9], label=ONE + [[]] * 9, notes=[[]] * 39)) == right(ONE)


def test_one_hot_labels_are_plain_classes():
    task = read_task(save("a.csv", text=TEXTS, **bit_columns(ONE)), None, FileFlags()).task
    assert task.labels == NAMES and not task.is_multi_label
    assert read("a.csv") == read("a.csv", label_column=NAMES) == right(ONE)
    assert read(save("a.jsonl", text=TEXTS, label=map(bits, ONE))) == right([str(n % 3)] for n in range(30))
    _, examples = read_labelled(task, save("b.csv", text=TEXTS, kind=CLASSES), FileFlags(label_column="kind"))
    assert [example.label for example in examples] == [0, 1, 2] * 10


def test_one_hot_columns_as_numpy_saves_them_and_with_an_odd_cell():
    columns = {name: [f"{bit:.3e}" for bit in column] for name, column in bit_columns(ONE).items()}
    assert read(save("a.csv", text=TEXTS, **columns)) == right(ONE)
    columns["fish"][3] = "NA"
    assert "line 5" in refusal(save("a.csv", text=TEXTS, **columns))


def test_a_gap_in_an_object_is_a_0_only_where_no_0_is_written():
    assert label_items({"bird": 1, "fish": None}) == ["bird"]
    assert label_items({"bird": 0, "fish": None}) is label_items({"bird": 1, "fish": float("nan")}) is None


@pytest.mark.parametrize("odd", ["NA", "", "yes", "2"])
def test_one_odd_cell_spoils_its_row_and_not_its_column(odd):
    columns = bit_columns(SETS)
    columns["toad"][7] = odd
    assert 'line 9: the labels are "0, 0' in refusal(save("a.csv", text=TEXTS, **columns), **MULTI)
    assert read("a.csv", skip_bad_rows=True, **MULTI) == {k: v for k, v in right(SETS).items() if k != TEXTS[7]}


def test_eval_scores_the_columns_that_are_named(pretrained):
    save("a.csv", text=TEXTS, **bit_columns(SETS), **bit_columns(ONE, "_again"))

    def named(names):
        return [word for name in names for word in ("--label-column", name)]

    run("finetune", "--train", "a.csv", "--multi-label", *named(NAMES), "--model", pretrained, "--steps", 1)

    unseen = [f"{text} too" for text in TEXTS]
    save("a.csv", text=unseen, **bit_columns(SETS), **bit_columns(ONE, "_again"))
    save("b.csv", text=unseen, **bit_columns(ONE))

    def score(file, names=()):
        return run_json("eval", "runs/a", "--file", file, *named(names))["metrics"]

    assert score("a.csv", [f"{name}_again" for name in NAMES]) == score("b.csv") != score("a.csv")
    assert score("a.csv", NAMES[::-1]) == score("a.csv")
    assert "once for each" in error_of("eval", "runs/a", "--file", "a.csv", *named(NAMES[:2]))


@pytest.mark.parametrize("between", [" ", ", ", ",", " , ", "; "])
def test_fasttext_labels_with_commas(between):
    marked = [between.join(f"__label__{name}" for name in names) for names in SETS]
    assert read(lines("a.txt", map("{} {}".format, marked, TEXTS)), **MULTI) == right(SETS)


@pytest.mark.parametrize("form", ["__label__{0}\t{1}", "{1}\t__label__{0}"])
def test_a_tab_ends_a_fasttext_label_of_several_words(form):
    names = ["wild duck", "wild boar", "pike"] * 10
    assert read(lines("a.txt", map(form.format, names, TEXTS))) == right([name] for name in names)
    sets = [[f"wild {name}" for name in names] for names in SETS]
    assert read(lines("a.txt", map(form.format, map(" __label__".join, sets), TEXTS)), **MULTI) == right(sets)


@pytest.mark.parametrize("form", ["c('{}')", "['{}'", "[np.str_('{}')]", "b'{}'", "<i>{}</i>", "{}:0.9", "{}\\u00e9"])
@pytest.mark.parametrize("flags", [{}, MULTI])
def test_markup_left_in_a_label_stops_the_run(form, flags):
    assert "markup" in refusal(save("a.csv", text=TEXTS, label=map(form.format, CLASSES)), **flags)


@pytest.mark.parametrize(
    "names",
    [
        ["[BUG]", "[FAQ]", "(none)"],
        ["(0, 9]", "[9, 18]", "[18, 25]"],
        ["children's", '12" disc', ":)"],
        ["<=5", ">5", "A:b"],
    ],
)
def test_names_with_marks_in_them_are_no_markup(names):
    assert read(save("a.csv", text=TEXTS, label=names * 10)) == right([name] for name in names * 10)


def test_the_result_is_checked_whatever_led_to_it():
    assert "same labels" in refusal(save("a.jsonl", text=TEXTS, label=[NAMES] * 30), **MULTI)
    assert "same labels" in refusal(save("a.csv", text=TEXTS, **bit_columns([NAMES] * 30)), **MULTI)
    assert "label is left in the text" in refusal(
        lines("a.txt", map("__label__{} so:__label__x {}".format, CLASSES, TEXTS))
    )


@pytest.mark.parametrize(
    "cells", [["bird:1,fish:0", "bird:0,fish:1"], ["0.75 0.25", "0.25 0.75"], ["0.75,0.25", "1,0"]]
)
def test_weights_without_brackets_are_no_labels(cells):
    assert "list of 0s and 1s" in refusal(save("a.csv", text=TEXTS, label=cells * 15), **MULTI)


@pytest.mark.parametrize("flags", [{}, MULTI])
@pytest.mark.parametrize(
    "votes", [[[3, 0, 1], [0, 3, 1], [1, 3, 0]], [[3, 0, 1], [0, 5, 1], [2, 0, 0]], [[3, 0], [1, 2], [2, 1]]]
)
def test_counts_of_votes_are_no_ids(votes, flags):
    assert "list of 0s and 1s" in refusal(save("a.jsonl", text=TEXTS, label=votes * 10), **flags)


def test_two_ids_in_every_row_are_no_votes():
    sets = [["0", "3"], ["1", "3"], ["0", "2"]] * 10
    assert read(save("a.jsonl", text=TEXTS, label=[list(map(int, ids)) for ids in sets]), **MULTI) == right(sets)


def parquet(**columns):
    pq.write_table(pa.table(columns), "a.parquet")
    return "a.parquet"


def test_parquet_maps_and_text_that_is_stored_as_bytes():
    pairs = [list(zip(NAMES, bits(names), strict=True)) for names in SETS]
    assert read(parquet(text=TEXTS, label=pa.array(pairs, pa.map_(pa.string(), pa.int8()))), **MULTI) == right(SETS)
    assert read(parquet(text=list(map(str.encode, TEXTS)), label=SETS), **MULTI) == right(SETS)


def test_parquet_bytes_that_are_not_utf8_are_no_text():
    photos = [b"\xff\xd8 a photo of day %d" % n for n in range(30)]
    assert read(parquet(photo=photos, text=TEXTS, label=CLASSES)) == right(ONE)
    assert "bytes" in refusal(parquet(photo=photos, label=CLASSES))
    assert "bytes" in refusal(parquet(text=[*TEXTS[1:], "привет".encode("cp1251")], label=CLASSES))


def test_python_values():
    def keys(names):
        return dict.fromkeys(names).keys()

    for spell in (set, frozenset, keys, tuple, np.array, lambda names: {name: np.int64(1) for name in names}):
        rows = [{"text": text, "label": spell(names)} for text, names in zip(TEXTS, SETS, strict=True)]
        assert read(rows, **MULTI) == read(pd.DataFrame(rows), **MULTI) == right(SETS)
    rows = [{"text": text, "label": name} for text, name in zip(TEXTS, CLASSES, strict=True)]
    assert read([*rows, {"text": "more", "label": pd.NA}]) == right(ONE)
    assert "row 31: the text" in refusal([*rows, {"text": pd.NaT, "label": "bird"}])
    for column in ("text", "label"):
        assert "bytes" in refusal([*rows, rows[0] | {column: b"bird"}])
        assert "bytes" in refusal([*rows, rows[0] | {column: bytearray(b"bird")}])
        assert "bytes" in refusal([row | {column: row[column].encode()} for row in rows])
    assert read([row | {"photo": b"\xff\xd8"} for row in rows]) == right(ONE)


def test_only_a_passage_is_read_beside_a_question():
    data = read_task(save("a.jsonl", **QUIZ, paragraph=REPLIES), None, FileFlags())
    assert data.task.layout.text_columns == ["paragraph", "question"]
    for name in ("rationale", "explanation_text"):
        assert "--text-column" in refusal(save("a.jsonl", **QUIZ, **{name: REPLIES}))


def test_a_list_or_an_object_is_never_guessed_to_be_the_text_or_the_label(caplog):
    caplog.set_level("INFO")
    extra = {"meta": [{"from": f"the long walk of day {n}"} for n in range(30)], "tokens": list(map(str.split, TEXTS))}
    for name in ("a.jsonl", "a.csv"):
        assert read(save(name, said=TEXTS, seen=CLASSES, **extra)) == right(ONE)
    assert 'not used: "meta", "tokens"' in caplog.text
    assert read(save("a.jsonl", text=TEXTS, label=CLASSES, tags=extra["meta"])) == right(ONE)


def test_dotted_codes_stay_apart():
    assert read(save("a.csv", text=TEXTS, label=CODES), format="classification") == right([code] for code in CODES)


@pytest.mark.parametrize("cells", [[1, 2, 3] * 10, ["3", "7", "3,7"] * 10])
def test_overwrite_forgets_that_a_stopped_run_was_a_regression(pretrained, monkeypatch, cells):
    command = ["finetune", "--train", save("a.csv", text=TEXTS, label=cells), "--model", pretrained, "--steps", 2]
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*command, "--regression", status=130)
    if "3,7" in cells:
        assert "--regression" in error_of(*command, "--overwrite")
    else:
        assert "accuracy" in run_json(*command, "--overwrite")["metrics"]


@pytest.mark.parametrize("columns", [["text", "label", "prediction"], ["text", "label"]])
def test_a_file_that_gptcli_wrote_reads_back_without_its_apostrophes(columns):
    texts = [f"@someone {text}" for text in TEXTS] if "prediction" in columns else TEXTS
    task = read_task(save("a.csv", text=texts, label=["+ve", "-ve"] * 15), None, FileFlags()).task
    with write_table(Path("out.csv"), columns) as write:
        for row in open_table("a.csv").rows():
            write([*row.cells.values(), "+ve"][: len(columns)])
    assert "'+ve" in Path("out.csv").read_text()
    assert read_labelled(task, "out.csv", FileFlags())[1] == read_labelled(task, "a.csv", FileFlags())[1]
