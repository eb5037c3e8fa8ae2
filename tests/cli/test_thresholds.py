"""The AUC, thresholds and calibration, against figures worked out by hand and against predict's own rows."""

from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

from gptcli import api
from gptcli.classifier.thresholds import apply_threshold, with_confidence
from gptcli.data.tasks.examples import Example, Schema
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.scoring.predictions import Prediction, Predictions
from gptcli.scoring.scores import score_predictions
from tests.support import error_of, read_rows, run, run_json, task_rows, unseen_rows, write_rows, write_task


def scored(labels, truth, probabilities, multi_label=None):
    layout = Schema(format="classification", text_columns=["text"], label_column="label", multi_label=multi_label)
    metrics = ["f1_micro" if multi_label else "accuracy"]
    task = Task(name="a", format="classification", labels=labels, metrics=metrics, layout=layout)
    split = Split("dev", [Example((str(number),), label=label) for number, label in enumerate(truth)], len(truth))
    answers = [Prediction(row.index(max(row)), max(row), row) for row in probabilities]
    predictions = apply_threshold(task, Predictions(answers, 0), 0.5 if multi_label else None, None)
    return with_confidence(score_predictions(task, split, predictions.values), task, split, predictions, None)


def at(score, threshold):
    return [(t.label, t.predicted, t.precision, t.recall) for t in score.thresholds if t.threshold == threshold]


def test_two_classes():
    score = scored(["no", "yes"], [0, 0, 1, 1], [[1 - p, p] for p in (0.1, 0.6, 0.4, 0.9)])
    assert score.auc == 0.75 and "auc" not in score.metrics
    assert at(score, 0.3) == [("yes", 3, 2 / 3, 1), ("no", 1, 1, 0.5)]
    assert [(one.low, one.examples, one.accuracy) for one in score.confidence_bins] == [(0.5, 2, 0), (0.85, 2, 1)]
    assert score.calibration_error == pytest.approx((0.6 + 0.1) / 2)
    assert scored(["no", "yes"], [0, 0], [[0.8, 0.2]] * 2).auc is None


def test_sets_of_labels_leave_out_a_label_that_has_no_auc():
    truth = [(1, 0, 0), (1, 1, 0), (0, 1, 0)]
    score = scored(["a", "b", "c"], truth, [[0.9, 0.5, 0.1], [0.8, 0.4, 0.1], [0.2, 0.6, 0.8]], "list")
    assert score.auc == (1 + 0.5) / 2 and at(score, 0.7) == [(None, 3, 2 / 3, 0.5)]


def test_many_classes():
    score = scored(["a", "b", "c"], [0, 1, 2, 2], [[0.8, 0.1, 0.1], [0.8, 0.1, 0.1], [0.3, 0.3, 0.4], [0, 0, 1]])
    assert score.auc is None and at(score, 0.7) == [(None, 3, 2 / 3, 0.5)]


def test_the_table_of_thresholds_is_what_eval_and_predict_then_do(pretrained):
    api.finetune(train=write_task("a.csv", "classification", 60), model=pretrained, steps=2, lr=3e-3)
    file = write_rows("new.csv", unseen_rows(60))
    plain = run_json("eval", "runs/a", "--file", file)
    rows = api.predict("runs/a", file, probabilities=True).predictions
    chances = [row["probability_Good"] for row in rows]
    assert plain["auc"] == pytest.approx(roc_auc_score([row["label"] == "Good" for row in read_rows(file)], chances))
    for row in plain["thresholds"][::2]:
        good = api.evaluate("runs/a", file=file, threshold=row["threshold"]).classes[1]
        assert (good.label, good.precision, good.recall) == (row["label"], row["precision"], row["recall"])
    threshold = sorted(chances)[-10]
    strict = run_json("predict", "runs/a", file, "--threshold", threshold)["predictions"]
    decided = ["Good" if chance >= threshold else "Bad" for chance in chances]
    expected = [None if row["out_of_scope"] else name for row, name in zip(rows, decided, strict=True)]
    assert [row["prediction"] for row in strict] == expected
    assert "from 0 to 1" in error_of("eval", "runs/a", "--threshold", 90)


def test_with_many_classes_a_less_confident_prediction_is_empty_and_counted(pretrained):
    file = write_rows("a.csv", task_rows("entailment", 40))
    api.finetune(train=file, model=pretrained, steps=3)  # a high rate would round every confidence to 1
    longer = [row | {"premise": f"{row['premise']} {row['premise']}"} for row in task_rows("entailment", 40)]
    file = write_rows("unseen.csv", longer)
    rows = api.predict("runs/a", file).predictions
    threshold = sorted(row["confidence"] for row in rows)[20]
    is_sure = [row["confidence"] >= threshold and not row["out_of_scope"] for row in rows]
    empty = is_sure.count(False)
    assert f"{empty} of the 40" in run("predict", "runs/a", file, "--threshold", threshold, "--out", "out.csv").stdout
    written = read_rows("out.csv")
    assert [bool(row["prediction"]) for row in written] == is_sure and empty > 0
    command = ["eval", "runs/a", "--file", file, "--mistakes", "wrong.csv", "--threshold"]
    score, right = run_json(*command, threshold), sum(row["prediction"] == row["label"] for row in written)
    assert (score["examples"], score["unanswered"]) == (40 - empty, empty)
    assert score["metrics"]["accuracy"] == pytest.approx(right / (40 - empty))
    assert len(read_rows("wrong.csv")) == 40 - empty - right
    assert "40 rows are under the threshold" in run(*command, 1, "--overwrite").stdout
    assert "two classes" in error_of("eval", "runs/a", "--picture", "a.png")


def test_eval_shows_the_tables_and_draws_the_picture(classifier):
    shown = run("eval", classifier, "--picture", "new/a.png").stdout
    assert all(words in shown for words in ("AUC", "Predicted Good", "Mean confidence", "new/a.png"))
    assert Path("new/a.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in error_of("eval", classifier, "--picture", "new/a.png")
    Path("new/a.png").write_bytes(b"")
    run("eval", classifier, "--picture", "new/a.png")
