"""Continuing a run on new rows, and texts that belong to none of a model's classes."""

import json
import shutil
from pathlib import Path

from tests.support import error_of, nonsense, read_lines, read_rows, run, run_json, task_rows, write_rows

NEW_CLASS = [{"text": nonsense(n), "label": "Other"} for n in range(20)]


def test_a_continued_run_trains_on_the_stored_rows_too_and_keeps_the_old_classes(classifier):
    stored = read_lines(classifier / "examples.jsonl")
    corrected = {"text": stored[0]["texts"][0].upper(), "label": "other"}
    command = ["finetune", "--train", write_rows("new.csv", [*NEW_CLASS, corrected]), "--model", classifier]
    result = run_json(*command, "--lr", 2e-3, "--steps", 30)
    assert [one["label"] for one in result["classes"]][2:] == ["Other"] and result["metrics"]["accuracy"] > 0.9
    now = read_lines("runs/new/examples.jsonl")
    assert [row["label"] for row in now if row["texts"][0].lower() == stored[0]["texts"][0]] == [2]
    held_out = [{tuple(row["texts"]) for row in rows if row["split"] == "dev"} for rows in (stored, now)]
    assert held_out[0] < held_out[1]

    compared = run_json("compare", classifier, "runs/new")
    assert compared["examples"] == result["examples"] and compared["b"] > compared["a"]
    assert run_json("compare", "runs/new", classifier)["difference"] == -compared["difference"]
    assert "single class" in error_of(*command, "--new-rows-only", "--out", "alone")


def test_rows_of_another_kind_of_task_are_not_added(classifier):
    command = ["finetune", "--train", write_rows("pairs.csv", task_rows("entailment", 30)), "--model", classifier]
    result = run_json(*command, "--steps", 1)
    assert result["train_examples"] + result["examples"] == 30


def test_texts_like_none_of_the_classes_are_flagged_counted_and_left_unanswered(classifier):
    rows = task_rows("classification", 200, seed=7)
    run("predict", classifier, write_rows("new.csv", rows + NEW_CLASS), "--out", "out.jsonl")
    flags = [row["out_of_scope"] for row in read_lines("out.jsonl")]
    assert sum(flags[:200]) <= 30 and sum(flags[200:]) >= 16  # 15% and 80%

    score = run_json("eval", classifier, "--file", "new.csv")
    assert score["out_of_scope_recall"] == sum(flags[200:]) / 20 and score["examples"] + score["overlap"] == 200
    assert run_json("eval", classifier, "--file", write_rows("other.csv", NEW_CLASS))["out_of_scope_examples"] == 20
    run("predict", classifier, "new.csv", "--threshold", 0.5, "--out", "out.csv")
    assert [row["prediction"] == "" for row in read_rows("out.csv")] == flags


def test_the_out_of_scope_threshold_is_fitted_on_held_out_rows_alone(classifier):
    threshold = json.loads(Path(classifier, "config.json").read_text())["out_of_scope_threshold"]
    assert threshold == min(row["similarity"] for row in read_lines(classifier / "scores-dev.jsonl"))  # 1 in about 30


def test_a_class_with_one_row_is_queried_unless_the_stored_rows_have_more(classifier):
    rows = NEW_CLASS[:12]
    rows = [row | {"label": "Good"} for row in rows[:10]] + [rows[10] | {"label": "Bad"}, rows[11] | {"label": "Godo"}]
    said = run("finetune", "--train", write_rows("new.csv", rows), "--model", classifier, "--steps", 1).stderr
    assert 'typing slip: "Godo".' in said


def test_a_run_without_its_centroids_is_refused(classifier):
    shutil.copytree(classifier, "copy")
    Path("copy/centroids.npy").unlink()
    assert "centroids.npy is damaged or missing" in error_of("predict", "copy", "--text", "the cat is good.")
