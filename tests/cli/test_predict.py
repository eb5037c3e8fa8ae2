"""What predict takes, where its rows go, and which files predict and eval may replace."""

import csv
import datetime
import errno
import io
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from gptcli import api
from gptcli.cli import predict as predict_command
from gptcli.cli.app import app
from gptcli.data.tokenizer import Tokenizer
from tests.support import error_of, read_rows, run, run_json, run_python, task_rows, unseen_rows, write_rows, write_task

GOOD, BAD = "the dog is good. the cat is kind.", "the dog was bad, the cat was grim."


def printed(*words, stdin=None):
    result = CliRunner().invoke(app, ["predict", *map(str, words), "--debug"], input=stdin, catch_exceptions=False)
    return list(csv.DictReader(io.StringIO(result.stdout_bytes.decode(), newline="")))


def test_without_out_a_pipe_gets_the_bytes_of_the_csv_file(classifier):
    write_rows("new.csv", [{"id": "é", "text": GOOD}, {"id": "=1+1", "text": f'"{BAD}"\nand so on'}])
    run("predict", classifier, "new.csv", "--out", "out.csv")
    assert run("predict", classifier, "new.csv").stdout_bytes == Path("out.csv").read_bytes()
    result = run_json("predict", classifier, "new.csv")
    assert result["out"] is None and [row["prediction"] for row in result["predictions"]] == ["Good", "Bad"]


def test_a_terminal_gets_a_table_in_which_text_stays_text(classifier, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    predict_command.run({"model": classifier, "text": ["[red]x\x1b[2J", GOOD]})
    shown = capsys.readouterr().out
    assert r"[red]x\x1b[2J" in shown and "\x1b[2J" not in shown and "Good" in shown


def test_texts_are_rows_even_where_one_names_a_file(classifier):
    Path("new.csv").write_text("text\na\nb\nc\n")
    rows = printed(classifier, "--text", GOOD, "--text", BAD, "--text", "new.csv")
    assert [row["text"] for row in rows] == [GOOD, BAD, "new.csv"]
    assert [row["prediction"] for row in rows[:2]] == ["Good", "Bad"]
    assert "one of these" in error_of("predict", classifier)
    assert "one of these" in error_of("predict", classifier, "new.csv", "--text", GOOD)


def test_a_pair_takes_two_texts_and_multiple_choice_a_table(pretrained):
    for kind in ("entailment", "multiple-choice"):
        api.finetune(train=write_task(f"{kind}.csv", kind, 20), model=pretrained, steps=1)
        assert api.predict(f"runs/{kind}", []).predictions == []
    (pair,) = api.predict("runs/entailment", [{"premise": GOOD, "hypothesis": BAD}]).predictions
    assert run_json("predict", "runs/entailment", "--text", GOOD, "--text", BAD)["predictions"] == [pair]
    assert "twice" in error_of("predict", "runs/entailment", "--text", GOOD)
    assert "table" in error_of("predict", "runs/multiple-choice", "--text", GOOD)


@pytest.mark.parametrize(
    ("stdin", "flags"),
    [
        (f"{GOOD}\n{BAD}\n".encode(), []),
        (f"{GOOD}\r\n{BAD}".encode("utf-16"), []),
        (f'id,Review\n1,{GOOD}\n2,"{BAD}"\n'.encode("utf-8-sig"), []),
        (f'Reviews in May,\n\nid,text\n1,{GOOD}\n2,"{BAD}"\n'.encode(), ["--text-column", "text"]),
        (f"id\twords\n1\t{GOOD}\n2\t{BAD}\n".encode(), ["--text-column", "words"]),
        (f'{{"text": "{GOOD}"}}\n{{"text": "{BAD}"}}\n'.encode(), []),
        (pd.DataFrame({"text": [GOOD, BAD]}).to_parquet(), []),
    ],
    ids=["lines", "utf-16 lines", "csv", "below a title", "tsv", "jsonl", "parquet"],
)
def test_standard_input_is_lines_of_text_or_a_table(classifier, stdin, flags):
    rows = printed(classifier, "-", *flags, stdin=stdin)
    assert [list(row.values())[-4:-2] for row in rows] == [[GOOD, "Good"], [BAD, "Bad"]]


def test_empty_standard_input_gives_no_rows(classifier):
    assert printed(classifier, "-", stdin=b"") == []


@pytest.mark.parametrize(
    "lines", [["Ring me, text, whatever"], ["text"], ["id,remark", "1,a dog"], [GOOD, "", " ", '"half', "{braces}"]]
)
def test_every_line_of_standard_input_gets_a_prediction(classifier, lines):
    assert [row["text"] for row in printed(classifier, "-", stdin="\n".join(lines) + "\n")] == lines


def test_from_python_a_str_is_a_text_even_if_a_file_has_that_name(classifier):
    model = api.load(classifier)
    write_task("new.csv", "classification", 3)
    for text in (GOOD, "", "new.csv", "data/new", GOOD * 1000):
        assert model.predict(text) == model.predict([text])
    assert model.predict(Path("new.csv")).rows == model.predict(file="new.csv").rows == 3
    with pytest.raises(api.UsageError, match="as a Path or as file="):
        model.predict("new.csv", "out.csv")
    assert "Cannot read" in error_of("predict", classifier, "good")


def test_threads_can_share_a_loaded_model(classifier):
    model, texts = api.load(classifier), [f"{GOOD} " * (1 + number % 7) for number in range(60)]
    expected = list(map(model.predict, texts))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, texts)) == expected
    assert list(map(model.predict, texts)) == expected


def test_flags_that_cannot_apply_are_refused_or_pointed_out(classifier):
    assert "do not apply to --text" in error_of("predict", classifier, "--text", GOOD, "--text-column", "a")
    Path("a.jsonl").write_text(json.dumps({"text": GOOD}))
    assert "for multiple choice" in error_of("predict", classifier, "a.jsonl", "--choice-column", "text")
    notes = run("predict", classifier, "a.jsonl", "--separator", ";", "--no-header").stderr
    assert "--separator does not apply" in notes and "--no-header does not apply" in notes


def test_no_rows_give_no_predictions(classifier):
    model = api.load(classifier)
    for nothing in ([], iter([]), pd.DataFrame({"text": []})):
        assert model.predict(nothing).predictions == []
    assert model.predict([], "out.csv").rows == 0
    assert Path("out.csv").read_text() == "text,prediction,confidence,out_of_scope\n"


def test_parquet_keeps_the_types_of_the_input(classifier):
    rows = [{"text": text, "id": 7, "day": datetime.date(2020, 1, 2), "tags": ["=a"]} for text in (GOOD, BAD)]
    pd.DataFrame(rows).to_parquet("new.parquet")
    for _ in range(2):  # the second time, over earlier predictions
        run("predict", classifier, "new.parquet", "--out", "out.parquet", "--overwrite")
    added = api.predict(classifier, rows).predictions
    assert pq.read_table("out.parquet").to_pylist() == [row | more for row, more in zip(rows, added, strict=True)]


def test_a_column_of_the_files_own_is_never_replaced(classifier):
    write_rows("new.csv", [{"text": GOOD, "confidence": "high"}])
    for _ in range(2):
        assert '"confidence_2"' in run("predict", classifier, "new.csv", "--out", "out.csv", "--overwrite").stderr
    (row,) = printed(classifier, "out.csv")
    assert list(row)[:4] == ["text", "confidence", "prediction", "confidence_2"]
    assert list(row)[4:] == ["out_of_scope", "prediction_2", "confidence_3", "out_of_scope_2"]
    assert (row["confidence"], row["prediction"]) == ("high", "Good") and float(row["confidence_2"]) > 0.5


def test_long_texts_are_tokenised_a_few_at_a_time(classifier, monkeypatch):
    model, sizes = api.load(classifier), []
    monkeypatch.setattr(Tokenizer, "encode", lambda _, texts: sizes.append(sum(map(len, texts))) or [[5]] * len(texts))
    assert model.predict([f"{number} " + "x" * 50_000 for number in range(100)]).rows == 100
    assert sum(sizes) > 5_000_000 and max(sizes) < 1_100_000


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_full_disk_names_the_file_and_leaves_the_old_one(classifier, name):
    resource = pytest.importorskip("resource")
    command = ["predict", classifier, write_task("new.csv", "classification", 300), "--out", name, "--overwrite"]
    run(*command)
    before, limits = Path(name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = error_of(*command, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{os.strerror(errno.EFBIG)}: {name}" in message
    assert Path(name).read_bytes() == before and len(list(Path().iterdir())) == 2


def test_what_a_killed_writer_left_is_removed_but_not_a_living_ones_file(classifier):
    program = "import os, pathlib; from gptcli.system.files import replacing\n"
    run_python("-c", program + "with replacing(pathlib.Path('[a].csv')) as path: path.touch(); os._exit(9)")
    assert len(list(Path().glob(".*"))) == 1
    living = Path(f".{os.getppid()}-0000.partial.[a].csv")
    living.touch()
    run("predict", classifier, "--text", GOOD, "--out", "[a].csv")
    assert list(Path().glob(".*")) == [living]


def test_mistakes_replace_no_file_without_overwrite(classifier):
    rows = unseen_rows(12)
    rows[0]["label"], rows[1]["label"] = ("Bad" if row["label"] == "Good" else "Good" for row in rows[:2])
    command = ["eval", classifier, "--file", write_rows("a.csv", rows), "--mistakes", "out.csv"]
    run("predict", classifier, "a.csv", "--out", "out.csv")
    assert "--overwrite" in error_of(*command) and len(read_rows("out.csv")) == 12
    run(*command, "--overwrite")
    assert "--overwrite" in error_of(*command) and len(read_rows("out.csv")) == 2


def test_a_regression_takes_no_threshold(pretrained):
    rows = [{"text": row["sentence1"], "label": number / 7} for number, row in enumerate(task_rows("regression", 30))]
    api.finetune(train=write_rows("a.csv", rows), model=pretrained, steps=1, regression=True)
    assert "takes none" in error_of("predict", "runs/a", "a.csv", "--threshold", 0.5)


def test_an_output_that_cannot_be_written_is_refused_before_the_weights_are_read(classifier, monkeypatch):
    monkeypatch.setattr("gptcli.runs.models.StoredModel.weights", None)
    Path("folder.csv").mkdir()
    Path("file").touch()
    scores = classifier / "scores-dev.jsonl"
    for path, cause in [("a.doc", ".csv"), ("folder.csv", "a folder"), ("file/a.csv", "write"), (scores, "never")]:
        assert cause in error_of("eval", classifier, "--mistakes", path, "--overwrite")
        assert cause in error_of("predict", classifier, "--text", GOOD, "--out", path, "--overwrite")


def test_a_misspelt_keyword_is_refused_with_the_right_one(classifier):
    calls = {
        "split": lambda: api.evaluate(classifier, splt="train"),
        "encoding": lambda: api.evaluate(classifier, encodng="utf-8"),
        "file": lambda: api.compare(classifier, classifier, fiel="a.csv"),
        "stride": lambda: api.evaluate_text(classifier, "a.txt", strid=2),
        "probabilities": lambda: api.predict(classifier, [GOOD], probabilites=True),
        "threshold": lambda: api.LoadedModel(classifier).predict([GOOD], treshold=0.5),
    }
    for meant, call in calls.items():
        with pytest.raises(api.UsageError, match=f'Did you mean "{meant}"'):
            call()


def test_eval_names_a_setting_from_a_later_version(classifier):
    path = Path(shutil.copytree(classifier, "run"), "run.json")
    record = json.loads(path.read_text())
    record["settings"]["momentum"] = 0.9
    path.write_text(json.dumps(record))
    for flags in ([], ["--file", write_rows("a.csv", unseen_rows(5))]):
        assert '"momentum", which needs a newer gptcli' in error_of("eval", "run", *flags)
