"""Files in the shapes that people bring. Each gives its right result, or a refusal whose advice leads to it."""

import bz2
import gzip
import json
import lzma
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from gptcli.data.corpus.sources import find_corpus
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.rows import read_examples
from gptcli.data.user.new_files import match_columns, open_for
from gptcli.data.user.task import read_task
from gptcli.errors import UsageError
from gptcli.settings import Reading
from tests.support import MICRO, THINGS, error_of, read_lines, read_rows, run, run_json

MOODS = ["up", "down"] * 10
TEXTS = [f"the {THINGS[n % 6]} was {mood} on day {n}" for n, mood in enumerate(MOODS)]
ROWS = list(zip(TEXTS, MOODS, strict=True))
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"


def save(name, header, lines, encoding="utf-8"):
    Path(name).write_text("".join(f"{line}\n" for line in [*filter(None, [header]), *lines]), encoding=encoding)
    return name


def read(source, **flags):
    """Return the classes, and every row that is trained or scored on."""
    data = read_task(source, None, FileFlags(**flags))
    examples = data.examples["train"] + data.examples["dev"]
    labels = data.task.labels
    return labels, {e.texts[-1]: labels[e.label] if labels and isinstance(e.label, int) else e.label for e in examples}


def refusal(source, **flags):
    with pytest.raises(UsageError) as error:
        read(source, **flags)
    return str(error.value)


def text_of(*sources, **options):
    return "".join("|" if piece is None else piece for piece in find_corpus(sources, **options).pieces())


CLEAN = (["down", "up"], dict(ROWS))


def test_the_first_full_row_is_the_header_whatever_a_later_one_holds(classifier):
    save("posts.csv", "id,kind,content", [f"{n},text,{text}" for n, text in enumerate(TEXTS)])
    assert text_of("posts.csv") == "|".join(TEXTS) + "|"
    assert run_json("predict", classifier, "posts.csv", "--out", "out.csv")["rows"] == 20


def test_class_names_in_parquets_metadata_decide():
    for name, names in (("a", ["down", "up"]), ("b", ["up", "down"])):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
        datasets.Dataset.from_dict({"text": TEXTS, "label": MOODS}, features).to_parquet(f"{name}.parquet")
        assert read(f"{name}.parquet") == CLEAN


@pytest.mark.parametrize("texts", [TEXTS[:4], ["fine", "not good", "grim", "well, yes"]])
def test_predict_loses_no_text_as_a_header(classifier, texts):
    command = ["predict", classifier, save("new.txt", None, texts), "--out", "out.jsonl"]
    assert "--no-header" in error_of(*command)
    run(*command, "--no-header")
    assert [row["1"] for row in read_lines("out.jsonl")] == texts


def test_a_wide_file_without_a_header():
    save(
        "a.csv",
        None,
        [f'"{4 * (mood == "up")}","{700 + 3 * n}","n{n % 3}","{text}"' for n, (text, mood) in enumerate(ROWS)],
    )
    assert "--no-header" in refusal("a.csv") and "--no-header" in refusal("a.csv", label_column="4")
    assert sorted(read("a.csv", no_header=True, label_column="1", text_columns="4")[1]) == sorted(TEXTS)


def test_a_central_european_code_page(caplog):
    caplog.set_level("INFO")
    save(
        "a.csv",
        "tekst;ocena",
        [f"Żółć {n} wygląda źle i się psuje;{'zły' if n % 2 else 'miły'}" for n in range(12)],
        "cp1250",
    )
    assert read("a.csv")[0] == ["miły", "zły"] and "cp1250" in caplog.text


def test_labels_that_look_missing_and_spellings_that_are_merged(caplog):
    caplog.set_level("INFO")
    save("a.csv", "text,stars", [f"{text},{['#N/A', 'NaN', 1, 2, 3][n % 5]}" for n, text in enumerate(TEXTS)])
    names, rows = read("a.csv")
    assert (names, len(rows)) == (["1", "2", "3"], 12) and "the row has no label" in caplog.text
    read(save("b.csv", "text,label", [f"{text},{['Polish', 'polish', 'wax'][n % 3]}" for n, text in enumerate(TEXTS)]))
    assert 'one class: "Polish" and "polish"' in caplog.text


@pytest.mark.parametrize(
    ("name", "header", "form", "bad"),
    [
        ("a.csv", "v1,v2,,,", "{1},{0},,,", "up,it hums, and rattles,,"),
        ("a.csv", "text,label", "{0},{1}", ",up"),
        ("a.csv", "text,label", "{0},{1}", '"never closed,up'),
        ("a.tsv", "text\tlabel", "{0}\t{1}", "no label"),
        ("a.jsonl", " ", '{{"text": "{0}", "label": "{1}"}}', '{"text": "half \\ud83d", "label": "up"}'),
        ("a.jsonl", " ", '{{"text": "{0}", "label": "{1}"}}', '{"text": "cut sh'),
    ],
)
def test_bad_rows_are_named_wherever_they_are_and_can_be_skipped(name, header, form, bad, caplog):
    good = [form.format(*row) for row in ROWS]
    save(name, header, [*good[:3], bad, *good * 6, bad, *good])
    message = refusal(name)
    assert "line 5:" in message and "--skip-bad-rows" in message
    assert read(name, skip_bad_rows=True) == CLEAN and "Left out 2 bad" in caplog.text


def test_a_corpus_skips_bad_rows_too():
    save("a.jsonl", None, ['{"text": "one"}', '{"text": "\\udc00"}', '{"text": "two"}'])
    assert "--skip-bad-rows" in error_of("pretrain", "a.jsonl", *MICRO)
    assert text_of("a.jsonl", reading=Reading(skip_bad_rows=True)) == "one|two|"


@pytest.mark.parametrize("separator", ["@", "::"])
def test_a_rare_separator_is_asked_for_and_remembered(pretrained, separator):
    texts = [f"{'so , well , ' * (n % 3 == 0)}{text}" for n, text in enumerate(TEXTS)]
    save("a.txt", None, [f"{text}{separator}{mood}" for text, mood in zip(texts, MOODS, strict=True)])
    assert "--no-header" in refusal("a.txt") and "--separator" in refusal("a.txt", no_header=True)
    run("finetune", "--train", "a.txt", "--separator", separator, "--no-header", "--model", pretrained, "--steps", 1)
    score = run_json("eval", "runs/a", "--file", "a.txt")
    assert score["examples"] + score["overlap"] == 20
    for header in (None, "text"):
        run("predict", "runs/a", save("new.txt", header, texts), "--out", "out.csv", "--overwrite")
        assert [row[header or "1"] for row in read_rows("out.csv")] == texts


def test_a_label_before_the_text():
    assert read(save("a.txt", None, [f"__label__{mood} {text}" for text, mood in ROWS])) == CLEAN
    assert read(save("a.txt", None, [f"{n % 2} {text}, yes" for n, text in enumerate(TEXTS)]))[0] == ["0", "1"]
    assert "--separator space" in refusal(save("a.txt", None, [f"{mood} {text}" for text, mood in ROWS]))
    assert read("a.txt", separator="space", no_header=True) == CLEAN


def test_a_folder_for_each_class():
    for number, (text, mood) in enumerate(ROWS):
        Path("classes", mood).mkdir(parents=True, exist_ok=True)
        Path("classes", mood, f"{number}.txt").write_text(text + "\r\n", encoding="utf-16" if number % 3 else "utf-8")
    Path("classes/up/.DS_Store").write_bytes(b"\0\0\0\1")
    assert read("classes") == CLEAN


@pytest.mark.parametrize(
    "shape",
    [
        lambda text, keys: {"question": text, "choices": {"text": THINGS[:3], "label": list(keys)}},
        lambda text, keys: {"question": text, "options": dict(zip(keys, THINGS, strict=False))},
        lambda text, keys: {
            "question": {"stem": text, "choices": [{"text": t, "label": k} for k, t in zip(keys, THINGS, strict=False)]}
        },
    ],
)
def test_answers_nested_in_an_object(shape):
    keys = ["ABC", "123"] * 10
    save("a.jsonl", None, [json.dumps(shape(t, keys[n]) | {"answerKey": keys[n][n % 3]}) for n, t in enumerate(TEXTS)])
    assert read("a.jsonl")[1] == {text: number % 3 for number, text in enumerate(TEXTS)}


@pytest.mark.parametrize("time", ["Sun Jun {} 22:05:10 PDT 2019", "{} March 2020 at 4:05 pm", "2020-03-{}T04:05:06Z"])
def test_a_time_is_no_second_text(time):
    lines = [f"{mood},{time.format(10 + n)},{text}" for n, (text, mood) in enumerate(ROWS)]
    assert read(save("a.csv", "label,when,text", lines)) == CLEAN


@pytest.mark.parametrize("flags", [{}, {"format": "classification", "text_columns": ["title", "description"]}])
def test_a_title_and_a_body_are_joined(flags):
    save("a.csv", "label,title,description", [f"{mood},news of day {n},{text}" for n, (text, mood) in enumerate(ROWS)])
    assert read("a.csv", **flags)[1] == {f"news of day {n}\n{text}": mood for n, (text, mood) in enumerate(ROWS)}


SETS = [[3], [7], [12], [3, 7], [7, 12]] * 4


@pytest.mark.parametrize(
    ("header", "spell", "names"),
    [
        ("tags", lambda ids: ",".join(map(str, ids)), ["3", "7", "12"]),
        ("tags", lambda ids: "|".join(f"t{n:02}" for n in ids), ["t03", "t07", "t12"]),
        ("tags", lambda ids: str([f"a, {n:02}" for n in ids]), ["a, 03", "a, 07", "a, 12"]),
        ("labels", lambda ids: str([int(n in ids) for n in (3, 7, 12)]), ["0", "1", "2"]),
        ("labels", lambda ids: f"[{' '.join(f'{int(n in ids)}.' for n in (3, 7, 12))}]", ["0", "1", "2"]),
        ("x\ty\tz", lambda ids: "\t".join(str(int(n in ids)) for n in (3, 7, 12)), ["x", "y", "z"]),
    ],
)
def test_every_form_of_label_sets(header, spell, names):
    save("a.tsv", f"text\t{header}", [f"{text}\t{spell(ids)}" for text, ids in zip(TEXTS, SETS, strict=True)])
    expected = {text: tuple(int(n in ids) for n in (3, 7, 12)) for text, ids in zip(TEXTS, SETS, strict=True)}
    assert read("a.tsv", multi_label=True) == (names, expected)


def test_label_sets_are_not_taken_for_numbers_or_classes_in_silence():
    save("a.tsv", "text\tlabel", [f"{text}\t{','.join(map(str, ids))}" for text, ids in zip(TEXTS, SETS, strict=True)])
    assert "--multi-label" in refusal("a.tsv") and "--regression" in refusal("a.tsv")
    assert read("a.tsv", regression=True)[1][TEXTS[3]] == 3.7
    save("b.tsv", "text\tlabel", [f"{text}\t(1, {n % 2})" for n, text in enumerate(TEXTS)])
    assert "--multi-label" in refusal("b.tsv")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_in_a_model_is_named(pretrained, name):
    Path(shutil.copytree(pretrained, "model"), name).write_text(POINTER)
    assert "git lfs pull" in error_of("generate", "model", "the")


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.json", "a.jsonl.gz"])
def test_a_git_lfs_pointer_in_data_is_named(name):
    Path("corpus").mkdir()
    Path("corpus", name).write_text(POINTER)
    assert "git lfs pull" in error_of("pretrain", "corpus") and "git lfs pull" in refusal(f"corpus/{name}")


def test_compressed_shards():
    Path("shards").mkdir()
    packers = {
        "bz2": bz2.compress,
        "gz": gzip.compress,
        "xz": lzma.compress,
        "zst": lambda b: pa.compress(b, "zstd", True),
    }
    for suffix, pack in packers.items():
        Path(f"shards/a.jsonl.{suffix}").write_bytes(
            pack(b'{"text": "one"}\n') + pack(b'{"text": "%s"}' % suffix.encode())
        )
        Path(f"cut.txt.{suffix}").write_bytes(pack(" ".join(TEXTS).encode())[:-20])
        assert "damaged" in error_of("pretrain", f"cut.txt.{suffix}")
    assert text_of("shards") == "one|bz2|one|gz|one|xz|one|zst|"


def test_a_line_can_end_a_document():
    save("a.txt", None, ["one <|endoftext|> still", "<|endoftext|>", "two", "", "more", "<|endoftext|>"])
    assert text_of("a.txt") == "one <|endoftext|> still\n|two\n\nmore\n|"
    assert (
        text_of("a.txt", end_of_document="two") == "one <|endoftext|> still\n<|endoftext|>\n|\nmore\n<|endoftext|>\n|"
    )


LINES = [f"{text},{mood}" for text, mood in ROWS]


def to_predict(task, source, **given):
    flags = FileFlags(**given)
    table, layout = match_columns(task, open_for(task, source, flags), flags)
    return [example.texts[0] for _, example in read_examples(table, layout, labelled=False)]


def trained(header, lines, **flags):
    return read_task(save("train.csv", header, lines), None, FileFlags(**flags)).task


@pytest.mark.parametrize(
    "lines",
    [
        ["Splendid", *TEXTS],
        ["Quite good", *TEXTS],
        [f"{n % 3 + 1} stars as {text}" for n, text in enumerate(TEXTS)],
        ['"So it began', "and went on", 'and ended"'],
    ],
)
def test_plain_lines_are_predicted_whole_or_refused(lines):
    task = trained("text,label", LINES)
    with pytest.raises(UsageError, match="--no-header"):
        to_predict(task, save("new.txt", None, lines))
    assert to_predict(task, "new.txt", no_header=True, separator="tab") == lines


def test_quote_marks_join_no_plain_lines():
    lines = ['"So it began', "and went on", 'and ended"']
    assert to_predict(trained("text,label", LINES), save("new.txt", None, lines), no_header=True) == lines


def test_a_cell_that_spells_the_models_column_makes_no_header():
    task = trained("text,label", LINES)
    save("new.csv", None, [f"{n + 2},text,{text}" for n, text in enumerate(TEXTS)])
    for flags in ({}, {"text_columns": "2"}):
        with pytest.raises(UsageError, match="--no-header"):
            to_predict(task, "new.csv", **flags)
    assert to_predict(task, "new.csv", no_header=True, text_columns="3") == TEXTS


@pytest.mark.parametrize(("form", "flags"), [("{0},{1}", {}), ("{1} {0}", {"separator": "space"})])
def test_remembered_settings_cut_no_text(form, flags):
    task = trained(None, [form.format(*row) for row in ROWS], no_header=True, **flags)
    assert to_predict(task, "train.csv") == TEXTS
    lines = [f"well, {text}" for text in TEXTS]
    with pytest.raises(UsageError, match="--separator tab"):
        to_predict(task, save("new.txt", None, lines))
    assert to_predict(task, "new.txt", no_header=True, separator="tab") == lines


def test_an_empty_record_gets_a_prediction():
    save("new.jsonl", None, ['{"text": "one"}', '{"text": null}', "", "{}", '{"text": "two"}'])
    assert to_predict(trained("text,label", LINES), "new.jsonl") == ["one", "", "", "two"]


@pytest.mark.parametrize("title", ["Review", "Moods, May", "Moods, May, second week, all"])
def test_a_title_directly_above_the_header(title):
    assert read(save("a.csv", title, ["id,text,label", *(f"{n},{line}" for n, line in enumerate(LINES))])) == CLEAN


def test_a_column_may_have_no_name():
    assert read(save("a.csv", ",mood", LINES)) == CLEAN
    assert read(save("a.jsonl", None, [json.dumps({"": text, "mood": mood}) for text, mood in ROWS])) == CLEAN


def test_a_short_first_text_is_no_header():
    assert "--no-header" in refusal(save("a.csv", "Fine story,up", LINES))


@pytest.mark.parametrize("separator", ["\t", ";"])
def test_commas_in_every_text_of_a_file_without_a_header(separator):
    save("a.txt", None, [f"so, then, {text}{separator}{mood}" for text, mood in ROWS])
    flags = {"separator": ";"} if separator == ";" else {}
    assert not flags or "Cannot tell" in refusal("a.txt", no_header=True)
    assert read("a.txt", no_header=True, **flags)[1] == {f"so, then, {text}": mood for text, mood in ROWS}


def test_a_bad_first_row_without_a_header_can_be_skipped():
    assert read(save("a.csv", '"Oh" it said,up', LINES), no_header=True, skip_bad_rows=True) == CLEAN


def test_text_that_spills_in_most_rows_is_not_cut():
    lines = [f"{mood},{text},{'and more' * (n > 3)}," for n, (text, mood) in enumerate(ROWS)]
    assert "line 6" in refusal(save("a.csv", "v1,v2,,", lines))


def test_most_rows_may_lack_a_label():
    assert read(save("a.csv", "text,label", LINES + ["to do,", "later,#NAME?"] * 20)) == CLEAN


def test_more_forms_of_labelled_lines():
    lines = [f"__label__{mood} , {text}" for text, mood in ROWS]
    assert read(save("a.csv", None, lines)) == CLEAN
    assert read(save("a.txt", "no label", lines), skip_bad_rows=True) == CLEAN
    assert read(save("a.txt", None, [f"{n % 2} {text * 50}" for n, text in enumerate(TEXTS)]))[0] == ["0", "1"]
    assert "--no-header" in refusal(save("a.txt", None, [f"{n % 2} ; {text}" for n, text in enumerate(TEXTS)]))


def test_files_below_a_classs_folder_are_not_passed_over():
    for number, (text, mood) in enumerate(ROWS):
        Path("classes", mood, "old").mkdir(parents=True, exist_ok=True)
        Path("classes", mood, "old" * (number == 3), f"{number}.txt").write_text(text)
    assert "3.txt" in refusal("classes")


@pytest.mark.parametrize(("separator", "cells"), [("\t", ["4", "2,19", "0,26"]), (";", ["4", "9", "4,9"])])
def test_joined_ids_are_no_decimals(separator, cells):
    lines = [f"{text}{separator}{cells[n % 3]}" for n, text in enumerate(TEXTS)]
    assert "--multi-label" in refusal(save("a.csv", f"text{separator}label", lines))
    assert not read(save("a.csv", f"text{separator}score", [*lines, f"more{separator}1,1"]))[0]


@pytest.mark.parametrize("cells", [["x|y", "y|z"], ["0 1 0", "1 1 0"], ["4", "4 9"]])
def test_more_forms_of_label_sets_are_asked_about(cells):
    save("a.tsv", "text\tlabel", [f"{text}\t{cells[n % 2]}" for n, text in enumerate(TEXTS)])
    assert "--multi-label" in refusal("a.tsv")


@pytest.mark.parametrize(("cells", "bad"), [(["0,1", "1,2"], "N/A"), (["[0, 1, 1]", "[1, 0, 0]"], "[1, 0]")])
def test_a_bad_set_of_labels_can_be_skipped(cells, bad):
    save("a.tsv", "text\tlabel", [f"odd\t{bad}", *(f"{text}\t{cells[n % 2]}" for n, text in enumerate(TEXTS))])
    names, rows = read("a.tsv", multi_label=True, skip_bad_rows=True)
    assert names == ["0", "1", "2"] and sorted(rows) == sorted(TEXTS)


@pytest.mark.parametrize("names", ["title,abstract", "headline,text", "Review Title,Review Text"])
@pytest.mark.parametrize("format", [None, "classification"])
def test_neither_title_nor_body_is_dropped(names, format):
    save("a.csv", f"{names},label", [f"news of day {n},{line}" for n, line in enumerate(LINES)])
    assert f"news of day 0\n{TEXTS[0]}" in read("a.csv", format=format)[1]


def test_a_date_is_no_label():
    assert read(save("a.csv", "day,said,mood", [f"2021-04-{n + 10},{line}" for n, line in enumerate(LINES)])) == CLEAN


def test_answers_that_pandas_saved_as_a_list():
    save("a.csv", "question,choices,answer", [f"{text},\"['up', 'down']\",{mood}" for text, mood in ROWS])
    assert read("a.csv")[1] == {text: number % 2 for number, text in enumerate(TEXTS)}
