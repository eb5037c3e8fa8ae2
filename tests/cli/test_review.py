"""gptcli review"""

import csv
from pathlib import Path

import pytest

from gptcli import api
from tests.support import error_of, read_rows, run, run_json, task_rows, write_rows


def sheet(count, labelled):
    distinct = list({row["text"]: row for row in task_rows("classification", 2 * count)}.values())[:count]
    rows = [{"id": f"00{n}", **row, "note": "=1+1" if n == 2 else ""} for n, row in enumerate(distinct)]
    return rows, [row | {"label": row["label"] if n < labelled else ""} for n, row in enumerate(rows)]


def marked(rows, mark):
    return [number for number, row in enumerate(rows) if row["review"] == mark]


def test_a_second_round_refreshes_the_columns_and_computes_no_features(pretrained, monkeypatch):
    truth, rows = sheet(120, 0)
    write_rows("sheet.csv", [{key: row[key] for key in ("id", "text")} for row in rows])
    first = run_json("review", "sheet.csv", "--model", pretrained, "--count", 24, "--out", "1.csv")
    assert (first["rows"], first["to_label"], first["accuracy"]) == (120, 24, None)
    rows = read_rows("1.csv")
    assert list(rows[0]) == ["id", "text", "label", "review", "suggestion", "confidence"]
    chosen = marked(rows, "label")
    for number in chosen:
        rows[number]["label"] = truth[number]["label"]
    rows.reverse()

    monkeypatch.setattr("gptcli.classifier.features.FeatureExtractor._compute", only_for_label_names())
    command = ["review", write_rows("1.csv", rows), "--model", pretrained, "--count", 10, "--out", "2.csv"]
    assert "Cross-validated accuracy so far" in run(*command).stdout
    again = read_rows("2.csv")
    assert list(again[0]) == list(rows[0]) and [row["id"] for row in again] == [row["id"] for row in rows]
    assert len(marked(again, "label")) == 10 and not any(again[number]["label"] for number in marked(again, "label"))
    assert sum(row["suggestion"] == true["label"] for row, true in zip(again, truth[::-1], strict=True)) > 105


def only_for_label_names():
    from gptcli.classifier.features import FeatureExtractor

    compute = FeatureExtractor._compute

    def checked(self, chunk, part):
        assert len(chunk) <= 2, "the rows' features were not cached"
        return compute(self, chunk, part)

    return checked


def test_wrong_labels_are_marked_and_a_reviewed_sheet_trains(pretrained):
    _, rows = sheet(120, 100)
    for number in (5, 40, 77):
        rows[number]["label"] = "Good" if rows[number]["label"] == "Bad" else "Bad"
    result = api.review(write_rows("sheet.csv", rows), "out.jsonl", model=pretrained, count=0)
    assert result.interval[0] < result.accuracy < result.interval[1] and result.accuracy > 0.9
    run("review", "out.jsonl", "--model", pretrained, "--out", "out.csv")
    reviewed = read_rows("out.csv")
    assert {5, 40, 77} <= set(marked(reviewed, "check")) and len(marked(reviewed, "check")) <= 10
    assert [row["id"] for row in reviewed] == [row["id"] for row in rows] and reviewed[2]["note"] == "'=1+1"
    trained = run_json("finetune", "--train", "out.csv", "--model", pretrained, "--steps", 1)
    assert (trained["unlabelled"], trained["train_examples"] + trained["examples"]) == (20, 100)
    assert [one["label"] for one in trained["classes"]] == ["Bad", "Good"]


def test_a_sheet_with_semicolons_keeps_them(pretrained):
    _, rows = sheet(30, 20)
    Path("sheet.csv").write_text("text;label;price\n" + "".join(f"{row['text']};{row['label']};1,5\n" for row in rows))
    run("review", "sheet.csv", "--model", pretrained, "--out", "out.csv")
    with Path("out.csv").open(newline="") as file:
        written = list(csv.DictReader(file, delimiter=";"))
    assert [(row["text"], row["price"]) for row in written] == [(row["text"], "1,5") for row in rows]


def test_labels_name_classes_without_rows_and_a_column_of_the_sheet_keeps_its_name(pretrained):
    rows = [{"review": row["text"], "label": ""} for row in sheet(12, 0)[1]]
    run("review", write_rows("a.csv", rows), "--labels", "good,bad", "--model", pretrained, "--out", "b.csv")
    run("review", "b.csv", "--labels", "good,bad", "--model", pretrained, "--out", "c.csv")
    reviewed = read_rows("c.csv")
    assert list(reviewed[0]) == ["review", "label", "review_2", "suggestion", "confidence"]
    assert {row["suggestion"] for row in reviewed} <= {"good", "bad"} and reviewed[0]["review"] == rows[0]["review"]


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--out", "a.csv", "--overwrite"], "never"), (["--out", "b.csv"], "exists")]
)
def test_review_replaces_no_file(pretrained, flags, cause):
    write_rows("b.csv", sheet(5, 0)[1])
    assert cause in error_of("review", write_rows("a.csv", sheet(12, 4)[1]), "--model", pretrained, *flags)
