"""No score is computed on rows that the model, or a run that it continues, was trained on."""

import json
import random
from pathlib import Path

import pytest

from gptcli import api
from tests.support import (
    MICRO,
    error_of,
    nonsense,
    read_lines,
    read_rows,
    run,
    run_json,
    sets,
    stop_at,
    task_rows,
    weights_of,
    write_rows,
)


def rows_of(numbers, **columns):
    return [{"text": nonsense(n), "label": "ab"[n % 2], **columns} for n in numbers]


def disguised(rows):
    return [row | {"text": f" {row['text'].upper().replace(' ', ',  ')}!"} for row in rows]


@pytest.fixture
def finetune(pretrained):
    """Train for one step on a.csv, which has 30 rows."""
    write_rows("a.csv", rows_of(range(30)))
    return ["finetune", "--model", pretrained, "--steps", 1, "--train", "a.csv"]


def test_dev_rows_that_are_also_training_rows_are_left_out(finetune):
    assert "trained on all 30 rows" in error_of(*finetune, "--dev", "a.csv") and not Path("runs").exists()
    write_rows("dev.csv", disguised(rows_of(range(20, 35))))
    for result in (run_json(*finetune, "--dev", "dev.csv"), run_json("eval", "runs/a")):
        assert (result["examples"], result["overlap"]) == (5, 10)
    assert "10 rows are left out" in run("eval", "runs/a").stdout
    assert run_json("eval", "runs/a", "--split", "train")["examples"] == 30


def test_a_file_is_scored_and_compared_only_on_its_unseen_rows(finetune):
    run(*finetune, "--folds", 2, "--out", "a")
    run(*finetune, "--folds", 2, "--seed", 1, "--out", "b")
    write_rows("more.csv", disguised(rows_of(range(26, 40))))
    for command in (["eval", "a"], ["compare", "a", "b"]):
        assert "trained on" in error_of(*command, "--file", "a.csv")
        result = run_json(*command, "--file", "more.csv")
        assert (result["examples"], result["overlap"]) == (10, 4)


def test_eval_and_compare_use_the_stored_out_of_fold_scores_of_a_capped_run(finetune):
    command = [*finetune, "--folds", 2, "--max-train-examples", 20, "--lr", 0.01, "--steps", 8]
    a, b = (run_json(*command, "--seed", seed, "--out", name) for seed, name in enumerate("ab"))
    Path("a.csv").unlink()
    for folder in "ab":
        Path(folder, "model.safetensors").write_text("not read")
    compared, scored = run_json("compare", "a", "b"), run_json("eval", "a")
    assert [compared["a"], compared["b"]] == pytest.approx([one["metrics"]["accuracy"] for one in (a, b)])
    assert all(scored[key] == a[key] for key in ("metrics", "examples", "split", "bag_of_words", "interval"))


def test_rows_that_any_ancestor_has_seen_are_not_scored(finetune, corpus):
    run(*finetune, "--folds", 2, "--out", "first")
    assert "trained on all 30 rows" in error_of(*finetune, "--folds", 2, "--model", "first")
    run("pretrain", corpus, *MICRO[:2], "--model", "first", "--steps", 1, "--out", "second")
    Path("first").rename("gone")
    write_rows("b.csv", rows_of(range(20, 42)))
    result = run_json("finetune", "--train", "b.csv", "--model", "second", "--steps", 1, "--folds", 2, "--out", "third")
    assert (result["examples"], result["overlap"], result["train_examples"]) == (12, 10, 22)
    assert "trained on all 30 rows" in error_of("eval", "third", "--file", "a.csv")


@pytest.mark.parametrize("seed", range(3))
def test_no_chain_of_runs_scores_a_seen_row(seed, pretrained):
    rng, model, seen = random.Random(seed), pretrained, set()
    for turn in range(3):
        rows = [rng.choice([row, *disguised([row])]) for row in rows_of(rng.choices(range(40 + 40 * turn), k=40))]
        way = rng.choice([{}, {"folds": 2}, {"dev": rows_of(rng.sample(range(200), 30))}, {"new_rows_only": True}])
        result = api.finetune(train=rows, model=model, steps=1, out=f"run-{turn}", **way)
        stored = read_lines(f"{result.out}/examples.jsonl")
        number_of = {nonsense(n).replace(" ", ""): n for n in range(200)}
        numbers = [number_of["".join(filter(str.isalpha, row["texts"][0].lower()))] for row in stored]
        trained = {number for number, row in zip(numbers, stored, strict=True) if row["split"] == "train"}
        if result.folds:
            folds = {(number, row["fold"]) for number, row in zip(numbers, stored, strict=True) if "fold" in row}
            assert len(folds) == len(dict(folds)) and not dict(folds).keys() & seen
            assert result.examples == sum("fold" in row for row in stored)
        else:
            dev = [number for number, row in zip(numbers, stored, strict=True) if row["split"] == "dev"]
            assert result.examples == sum(number not in seen | trained for number in dev) > 0
        model, seen = result.out, seen | trained
        assert api.evaluate(model, file=rows_of(range(200))).overlap == len(seen)


def test_near_duplicates_share_a_fold(finetune):
    forms = ["{}", "RE: {}", "{} (case 1093)"]
    write_rows("a.csv", [row | {"text": form.format(row["text"])} for row in rows_of(range(12)) for form in forms])
    assert "24 rows are duplicates or near-duplicates" in run(*finetune, "--folds", 3).stderr
    folds = [row["fold"] for row in read_lines("runs/a/examples.jsonl")]
    assert folds[::3] == folds[1::3] == folds[2::3] and len(set(folds)) == 3


def test_a_files_own_split_column_is_honoured(finetune):
    rows = rows_of(range(20), split="Train") + rows_of(range(20, 27), split="test")
    write_rows("a.csv", rows)
    result = run_json(*finetune)
    assert (result["train_examples"], result["examples"], result["split"]) == (20, 7, "test")
    assert run_json("eval", "runs/a")["metrics"] == result["metrics"]
    assert "split column" in error_of(*finetune, "--folds", 2) and "test rows" in error_of(*finetune, "--keep-best")
    write_rows("a.csv", rows + rows_of(range(30, 34), split="validation"))
    assert run_json(*finetune, "--overwrite")["examples"] == 4
    assert run_json("eval", "runs/a", "--split", "test")["examples"] == 7
    write_rows("a.csv", rows + rows_of([40], split="spare"))
    assert 'line 29: column "split" holds "spare"' in error_of(*finetune)


def test_a_small_file_is_cross_validated_and_its_mistakes_keep_their_rows(finetune, default_folds):
    rows = [row | {"customer id": f"c-{n}"} for n, row in enumerate(rows_of(range(30)))]
    rows[3]["label"] = ""
    write_rows("a.csv", rows)
    result = run_json(*finetune)
    assert (result["folds"], result["examples"], result["train_examples"], result["unlabelled"]) == (5, 29, 29, 1)
    Path("a.csv").unlink()
    run("eval", "runs/a", "--mistakes", "wrong.csv")
    wrong = read_rows("wrong.csv")
    assert len(wrong) == round(29 * (1 - result["metrics"]["accuracy"])) > 0
    assert all(rows[int(row["row"]) - 2].items() <= row.items() and row["file"] == "a.csv" for row in wrong)
    write_rows("a.csv", rows)
    assert run_json(*finetune, *sets(folds="none"), "--out", "held-out")["split"] == "dev"


def test_a_few_rows_give_no_verdict_against_the_baseline(finetune):
    write_rows("a.csv", task_rows("classification", 60))
    write_rows("dev.csv", task_rows("classification", 4, seed=1))
    assert "does not beat" not in run(*finetune, "--dev", "dev.csv", "--method", "paper").stdout


def test_too_many_folds_are_refused_before_training(finetune):
    assert "too few for 31 folds" in error_of(*finetune, "--folds", 31) and not Path("runs").exists()


def test_a_fold_without_any_label_still_gives_a_result(finetune):
    write_rows("a.csv", [row | {"label": "" if n else "x;y"} for n, row in enumerate(rows_of(range(20)))])
    assert run_json(*finetune, "--multi-label", "--folds", 2)["examples"] == 20


def test_several_training_files_are_joined(finetune):
    write_rows("b.csv", [{"message": nonsense(n), "category": "AC"[n % 2]} for n in range(30, 50)])
    write_rows("c.csv", [{"text": nonsense(n), "label": "d"} for n in range(50, 60)])
    result = run_json(*finetune, "--train", "b.csv", "--train", "c.csv", "--folds", 2)
    assert {one["label"]: one["examples"] for one in result["classes"]} == {"a": 25, "b": 15, "C": 10, "d": 10}
    assert "never overwrites" in error_of("predict", "runs/a", "a.csv", "--out", "c.csv", "--overwrite")


def test_a_run_on_rows_from_python_resumes_from_its_folder(pretrained, monkeypatch):
    options = {"train": task_rows("multiple-choice", 20), "model": pretrained, "steps": 3}
    api.finetune(**options, out="unbroken")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 1)
        api.finetune(**options, out="stopped")
    run("resume", "stopped")
    assert weights_of("stopped") == weights_of("unbroken")
    lines = Path("stopped/examples.jsonl").read_text().splitlines()
    Path("stopped/examples.jsonl").write_text("\n".join([json.dumps(json.loads(lines[0]) | {"texts": ["x"]}), *lines]))
    assert "was edited" in error_of("eval", "stopped")
