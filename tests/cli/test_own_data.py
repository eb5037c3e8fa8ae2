import tracemalloc
from pathlib import Path

import openpyxl
import pytest

from gptcli import api
from tests.support import (
    error_of,
    read_lines,
    read_rows,
    run,
    run_json,
    task_rows,
    unseen_rows,
    weights_of,
    write_rows,
    write_task,
)


@pytest.mark.parametrize("kind", ["classification", "entailment", "similarity", "multiple-choice", "regression"])
def test_each_format_is_recognised_learnt_and_predicted(pretrained, kind):
    write_task("task.csv", kind, 600)
    result = run_json(
        "finetune", "--train", "task.csv", "--model", pretrained, "--lr", 2e-3, "--batch-size", 16, "--epochs", 4
    )
    assert result["metrics"]["pearson" if kind == "regression" else "accuracy"] > 0.95
    assert result["train_examples"] + result["examples"] == 600
    assert run_json("eval", "runs/task")["metrics"] == result["metrics"]

    rows = task_rows(kind, 40, seed=1)
    truth = [row.popitem()[1] for row in rows]
    run("predict", "runs/task", write_rows("new.csv", rows), "--out", "out.csv", "--batch-size", 7)
    found = read_rows("out.csv")
    added = {"regression": [], "multiple-choice": ["confidence"]}.get(kind, ["confidence", "out_of_scope"])
    assert list(found[0]) == [*rows[0], "prediction", *added]
    assert all(row.items() <= written.items() for row, written in zip(rows, found, strict=True))
    if kind == "regression":
        assert [float(row["prediction"]) for row in found] == pytest.approx(truth, abs=1)
    else:
        assert sum(row["prediction"] == str(label) for row, label in zip(found, truth, strict=True)) >= 38


def test_a_file_scores_the_same_however_it_is_saved_spelt_or_ordered(classifier):
    rows = unseen_rows(30, seed=3)
    rows[0]["label"] = "Bad" if rows[0]["label"] == "Good" else "Good"
    clean = run_json("eval", classifier, "--file", write_rows("clean.csv", rows))
    lines = [
        "Export of today",
        "",
        " LABEL ;Text",
        *(f"{row['label'].upper()} ;{row['text']}" for row in rows[::-1]),
        ";",
    ]
    Path("messy.csv").write_text("\r\n".join(lines), encoding="utf-16", newline="")
    assert run_json("eval", classifier, "--file", "messy.csv") == clean | {"split": "messy.csv"}
    assert clean["metrics"]["accuracy"] == 29 / 30
    assert "Most confused" in run("eval", classifier, "--file", "clean.csv").stdout


def test_an_unknown_label_counts_as_out_of_scope(classifier):
    Path("new.csv").write_text("text,label\nthe cat,Good\nthe dog,Middling\n")
    result = run("eval", classifier, "--file", "new.csv", "--json")
    assert "no class Middling" in result.stderr and '"out_of_scope_examples": 1' in result.stdout


def test_users_text_stays_text_everywhere(pretrained):
    labels = {"Good": "[bold]=1+1\x1b[2J", "Bad": "=<b>|$x^$"}
    rows = [row | {"label": labels[row["label"]]} for row in task_rows("classification", 40)]
    file = write_rows("$_$ [red].csv", rows)
    output = run(
        "finetune", "--train", file, "--encoding", "utf-8", "--model", pretrained, "--steps", 1, "--out", "run"
    )
    assert r"[bold]=1+1\x1b[2J" in output.stdout and "\x1b" not in output.output
    write_rows("new.csv", [{"text": "=cmd() <|extract|>", "amount": "-1"}])
    run("predict", "run", "new.csv", "--out", "out.csv")
    run("predict", "run", "new.csv", "--out", "out.jsonl")
    assert [read_rows("out.csv")[0][key] for key in ("text", "amount")] == ["'=cmd() <|extract|>", "-1"]
    assert read_lines("out.jsonl")[0]["prediction"] in labels.values()


def test_predict_never_overwrites_its_input_nor_leaves_half_an_output(classifier):
    before = write_task("in.csv", "classification", 5).read_bytes()
    Path("link.csv").symlink_to("in.csv")
    assert "never overwrites" in error_of("predict", classifier, "in.csv", "--out", "link.csv")
    Path("broken.csv").write_text("text,n\nfine,1\nbad,2,3\n")
    assert "line 3" in error_of("predict", classifier, "broken.csv", "--out", "in.csv", "--overwrite")
    assert Path("in.csv").read_bytes() == before


def test_predict_holds_a_bounded_number_of_rows(classifier):
    def peak(count):
        write_rows("in.csv", [{"text": "the cat", "note": f"{number} " + "x" * 2000} for number in range(count)])
        tracemalloc.start()
        assert api.predict(classifier, Path("in.csv"), "out.csv", batch_size=100, overwrite=True).rows == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1500) < peak(500) + 1_000_000  # holding the extra rows would take twice that


def test_a_recipes_model_reads_files_with_the_publishers_columns(pretrained, published):
    run("finetune", "--task", "story_cloze", "--data", published, "--model", pretrained, "--steps", 1)
    (file,) = (published / "files").glob("cloze_test_test*")
    expected = run_json("eval", "runs/story_cloze", "--split", "test")["metrics"]["accuracy"]
    assert run_json("eval", "runs/story_cloze", "--file", file)["metrics"]["accuracy"] == expected
    run("predict", "runs/story_cloze", file, "--out", "out.csv")
    assert sum(row["prediction"] == row["AnswerRightEnding"] for row in read_rows("out.csv")) / 15 == expected


def test_eval_needs_no_training_file(pretrained):
    file = write_task("task.csv", "classification", 40)
    result = run_json("finetune", "--train", file, "--model", pretrained, "--steps", 1)
    file.unlink()
    assert run_json("eval", "runs/task").items() <= result.items()


def test_answers_named_by_flags_are_the_only_answers(pretrained):
    rows = [row for row in task_rows("multiple-choice", 60) if row["answer"] != "C"]
    write_rows("three.csv", rows)
    write_rows("two.csv", [{key: row[key] for key in row if key != "option_c"} for row in rows])
    flags = ["--model", pretrained, "--steps", 2, "--choice-column", "option_a", "--choice-column", "option_b"]
    flags += ["--text-column", "passage", "--text-column", "question"]
    for name in ("two", "three"):
        run("finetune", "--train", f"{name}.csv", *flags)
        run("predict", f"runs/{name}", f"{name}.csv", "--out", f"{name}.jsonl")
    assert weights_of("runs/three") == weights_of("runs/two")
    two, three = ([row["confidence"] for row in read_lines(f"{name}.jsonl")] for name in ("two", "three"))
    assert three == two


def test_eval_finds_the_sheet_that_training_read(pretrained):
    workbook = openpyxl.Workbook()
    for number in range(5):
        workbook.active.append([f"note {number}", "by someone"])
    sheet = workbook.create_sheet("rows")
    for row in [("text", "label"), *(row.values() for row in task_rows("classification", 40))]:
        sheet.append(list(row))
    workbook.save("book.xlsx")
    result = run_json("finetune", "--train", "book.xlsx", "--text-column", "text", "--model", pretrained, "--steps", 1)
    assert run_json("eval", "runs/book")["metrics"] == result["metrics"]
    assert run_json("eval", "runs/book", "--file", "book.xlsx")["overlap"] == 36


def test_from_python_one_name_is_a_list_of_one_and_a_mistake_is_a_usage_error(pretrained, classifier, published):
    file = write_task("task.csv", "classification", 40)
    assert api.evaluate(classifier, file=file, text_columns="text").overlap == 36
    assert api.predict(classifier, file, "out.csv", text_columns="text").rows == 40
    assert api.evaluate_zero_shot(pretrained, task="sst2", data=published).task == "sst2"
    cells = api.ablate("table2", model=pretrained, data=published, tasks="rte", dry_run=True).cells
    assert [cell.task for cell in cells] == ["rte"]
    with pytest.raises(api.UsageError, match='Did you mean "classification"'):
        api.finetune(train=file, model=pretrained, text_columns="text", format="clasification")
    with pytest.raises(api.UsageError, match="at least 1"):
        api.evaluate(classifier, max_examples=0)


def test_eval_scores_the_named_field_of_a_table_as_it_would_the_text(pretrained):
    Path("plain.txt").write_text("the cat is good.")
    write_rows("rows.csv", [{"title": "a title", "story": "the cat is good."}])
    assert "--text-column" in error_of("eval", pretrained, "--text", "rows.csv")
    named = run_json("eval", pretrained, "--text", "rows.csv", "--text-column", "story")
    assert named == run_json("eval", pretrained, "--text", "plain.txt")
