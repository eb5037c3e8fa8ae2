import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gptcli import api
from tests.support import error_of, read_lines, read_rows, run, run_json, sets, write_rows, write_task

TASKS = "mnli snli scitail qnli rte story_cloze race cola sst2 mrpc stsb qqp".split()  # noqa: SIM905
SUBMISSIONS = {
    "cola": (["CoLA.tsv"], {"0", "1"}),
    "qqp": (["QQP.tsv"], {"0", "1"}),
    "rte": (["RTE.tsv"], {"entailment", "not_entailment"}),
    "mnli": (["MNLI-m.tsv", "MNLI-mm.tsv"], {"entailment", "neutral", "contradiction"}),
}


@pytest.fixture
def finetune(pretrained, published):
    return ["finetune", "--model", pretrained, "--data", published, "--steps", 2, "--task"]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_fine_tunes_and_eval_repeats_its_score(finetune, task):
    result = run_json(*finetune, task)
    assert {"out", "steps", "train_examples", "examples_per_second", "train_loss"} < result.keys()
    assert result["paper"].keys() <= result["metrics"].keys()
    assert run_json("eval", f"runs/{task}").items() <= result.items()


@pytest.mark.parametrize("task", SUBMISSIONS)
def test_an_unlabelled_split_gives_a_submission_and_no_score(finetune, task):
    run(*finetune, task)
    result, (names, spellings) = run_json("eval", f"runs/{task}", "--split", "test"), SUBMISSIONS[task]
    assert result["metrics"] == {} and [Path(path).name for path in result["submission"]] == names
    for rows in map(read_rows, result["submission"]):
        assert list(rows[0]) == ["index", "prediction"] and {row["prediction"] for row in rows} <= spellings
        assert [row["index"] for row in rows] == [str(100 + number) for number in range(11)]


@pytest.mark.parametrize(("shift", "bound"), [(99.0, "5"), (-99.0, "0")])
def test_an_stsb_submission_is_clipped(finetune, shift, bound):
    run(*finetune, "STS-B")
    path = Path("runs/stsb/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_mean": shift}))
    run("eval", "runs/stsb", "--split", "test", "--out", "glue")
    assert {row["prediction"] for row in read_rows("glue/STS-B.tsv")} == {bound}


def test_a_sample_says_that_it_is_one_and_ignores_the_seed(finetune):
    output = run(*finetune, "rte", "--max-examples", 5, "--out", "a").stdout
    assert "a sample of 5 of the 11" in output and "dev, a sample of 5 of 11" in output
    run(*finetune, "rte", "--max-examples", 5, "--seed", 9, "--out", "b")
    first, second = (json.loads(Path(name, "run.json").read_text())["fingerprints"] for name in "ab")
    assert first == second


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], ("wte", "wpe", "h.0", "h.1")),
        (["--transfer-layers", 1], ("wte", "wpe", "h.0")),
        (["--transfer-layers", 0], ("wte", "wpe")),
        (sets(pretrained=False), ()),
    ],
)
def test_exactly_the_asked_for_tensors_come_from_pretraining(finetune, pretrained, flags, kept):
    run(*finetune, "rte", "--lr", 1e-20, *flags)
    before, after = load_file(pretrained / "model.safetensors"), load_file("runs/rte/model.safetensors")
    same = {name for name, tensor in before.items() if torch.allclose(tensor, after[name][: len(tensor)], 0, 1e-12)}
    assert same == {name for name in before if name.removeprefix("transformer.").startswith(kept)}


def test_a_fine_tuned_run_starts_another_task_with_a_new_head(finetune):
    run(*finetune, "qnli")
    run(*finetune, "rte", "--model", "runs/qnli", "--lr", 1e-20, "--seed", 1)
    before, after = (load_file(f"runs/{name}/model.safetensors") for name in ("qnli", "rte"))
    assert [name for name in before if not torch.allclose(before[name], after[name], 0, 1e-12)] == ["score.weight"]


def test_another_tasks_labels_are_matched_by_name(finetune):
    run(*finetune, "rte")
    run("recipes", "copy", "rte", "turned.yaml")
    recipe = Path("turned.yaml")
    recipe.write_text(recipe.read_text().replace("[entailment, not_entailment]", "[not_entailment, entailment]"))
    straight, turned = run_json("eval", "runs/rte"), run_json("eval", "runs/rte", "--task", recipe)
    assert turned["metrics"] == straight["metrics"] and turned["classes"] == straight["classes"][::-1]
    for threshold, counts in [(0, [0, 11]), (1, [11, 0])]:  # it is for the scored task's second class
        confusion = run_json("eval", "runs/rte", "--task", recipe, "--threshold", threshold)["confusion"]
        assert [sum(column) for column in zip(*confusion, strict=True)] == counts
    assert "knows the labels entailment, not_entailment" in error_of("eval", "runs/rte", "--task", "mnli")


def test_eval_looks_for_data_beside_a_recipe_first(finetune, pretrained, published):
    run(*finetune, "sst2")
    Path("sub").mkdir()
    run("recipes", "copy", "sst2", "sub/t.yaml")
    for name in ("train", "dev"):
        Path(f"sub/{name}.tsv").write_text("sentence\tlabel\nfine\t1\ngrim\t0\npoor\t0\n")
    assert run_json("eval", "runs/sst2", "--task", "sub/t.yaml")["examples"] == 3
    assert api.evaluate_zero_shot(pretrained, task="sub/t.yaml", split="dev").examples == 3
    both = api.evaluate_zero_shot(pretrained, task="sst2,cola", data=published)
    assert both == api.evaluate_zero_shot(pretrained, task=["sst2", "cola"], data=published)


def test_a_copied_and_edited_recipe_runs(finetune):
    run("recipes", "copy", "SST-2", "mine.yaml")
    recipe = Path("mine.yaml")
    recipe.write_text(
        recipe.read_text().replace("settings: {}", "settings: {lr: 1e-3}").replace("negative, positive]", "no, yes]")
    )
    assert [score["label"] for score in run_json(*finetune, recipe, "--out", "run")["classes"]] == ["no", "yes"]
    assert json.loads(Path("run/run.json").read_text())["settings"]["lr"] == 1e-3
    assert "already exists" in error_of("recipes", "copy", "rte", recipe)
    assert "never overwrites" in error_of("recipes", "copy", recipe, recipe, "--overwrite")


def test_recipes_are_listed_and_shown_as_the_model_receives_them(pretrained):
    listed = run_json("recipes", "list")
    assert set(TASKS) < listed["tasks"].keys()
    for name in (name for names in listed.values() for name in names):
        assert "format_version: 1" in run("recipes", "show", name).stdout
    assert (
        "Why is there no ferry in January?<|delimiter|>The crew rests.<|extract|>"
        in run("recipes", "show", "race").stdout
    )
    lines = run("recipes", "show", "cola", "--model", pretrained).stdout.splitlines()
    assert lines[1] == "<|start|>The kettle boiled the slowly.<|extract|>" and "' the'" in lines[4]
    assert lines[3].startswith(f"Its {len(lines[5].split())} tokens")


def test_keep_best_keeps_the_best_epoch_and_says_so(pretrained):
    # Dev has the opposite labels, so the more the model learns, the worse it scores.
    train, dev = write_task("train.csv", "classification", 100), write_task("dev.csv", "classification", 50, seed=1)
    dev.write_text(dev.read_text().replace("Good", "?").replace("Bad", "Good").replace("?", "Bad"))
    command = [
        "finetune",
        "--train",
        train,
        "--dev",
        dev,
        "--model",
        pretrained,
        "--lr",
        2e-3,
        "--epochs",
        12,
        "--keep-best",
    ]
    assert "chosen on dev" in run(*command).stdout
    by_epoch = [entry["dev_accuracy"] for entry in read_lines("runs/train/metrics.jsonl") if "dev_accuracy" in entry]
    assert len(by_epoch) == 12 and by_epoch[-1] < max(by_epoch) == run_json("eval", "runs/train")["metrics"]["accuracy"]
    assert "chosen on dev" in run("eval", "runs/train").stdout
    assert run_json(*command)["best_epoch"] == 1 + by_epoch.index(max(by_epoch))


@pytest.fixture
def with_test_labels(published):
    shutil.copytree(published / "files", "mine")
    Path("mine/test-labels").mkdir()
    rows = [{"text": f"the cat number {n}", "label": n % 2, "label_text": "as on the Hub"} for n in range(1821)]
    return write_rows("mine/test-labels/sst2.csv", rows)


def test_a_labelled_test_split_stands_beside_the_papers_and_leaves_the_submission_alone(finetune, with_test_labels):
    run(*finetune, "sst2")
    assert "SetFit/sst2" in run("eval", "runs/sst2", "--split", "test").stderr
    submitted = Path("runs/sst2/submission/SST-2.tsv").read_text()
    score = run_json("eval", "runs/sst2", "--split", "test", "--data", "mine")
    assert (score["split"], score["examples"], score["paper"]) == ("test", 1821, {"accuracy": 0.913})
    assert Path(*score["submission"]).read_text() == submitted
    as_file = run_json("eval", "runs/sst2", "--file", with_test_labels)
    assert (as_file["metrics"], as_file["paper"]) == (score["metrics"], score["paper"])
    assert run_json("eval", "runs/sst2", "--file", "mine/glue/SST-2/dev.tsv")["paper"] == {}


def test_a_study_scores_test_for_the_tasks_that_have_its_labels(pretrained, with_test_labels):
    command = ["ablate", "table4", "--tasks", "sst2,cola", "--model", pretrained, "--steps", 1, "--data", "mine"]
    assert "test labels for SST-2" in run(*command, "--dry-run").stderr
    cells = run_json(*command, "--splits", "dev,test")["cells"]
    found = [(cell["task"], cell["split"], cell["examples"]) for cell in cells]
    assert found == [("cola", "dev", 11), ("sst2", "dev", 11), ("sst2", "test", 1821)]
    assert "there are no labels: CoLA test" in Path("runs/ablate/report.md").read_text()


def test_mistakes_never_replace_a_tasks_own_file(pretrained, published):
    shutil.copytree(published / "files", "data")
    run("finetune", "--task", "rte", "--model", pretrained, "--steps", 1)
    file = next(Path("data").rglob("RTE/train.tsv"))
    before = file.read_bytes()
    assert "is an input file" in error_of("eval", "runs/rte", "--mistakes", file, "--overwrite")
    assert file.read_bytes() == before


def test_rte_is_scored_on_its_labelled_test_set(finetune, published):
    run(*finetune, "rte")
    assert "RTE-5" in run("eval", "runs/rte", "--split", "test").stderr
    shutil.copytree(published / "files", "mine")
    Path("mine/test-labels").mkdir()
    labels = ["entailment", "not_entailment"]
    rows = [{"sentence1": f"cat {n}", "sentence2": "dog", "label": labels[n % 2]} for n in range(3000)]
    Path("mine/test-labels/rte.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    score = run_json("eval", "runs/rte", "--split", "test", "--data", "mine")
    assert (score["split"], score["examples"], score["paper"]) == ("test", 3000, {"accuracy": 0.56})


def test_the_result_names_a_small_model_and_gives_the_command_for_the_papers_weights(pretrained, published):
    shutil.copytree(pretrained, "runs/pretrain")
    printed = run("finetune", "--task", "rte", "--data", published / "files", "--steps", 1, "--lr", 1e-9).stdout
    assert "from runs/pretrain" in printed and "the majority class" in printed
    assert "gptcli finetune --task rte --model openai-community/openai-gpt --data" in printed
