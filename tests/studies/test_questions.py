"""A study that fits its time, a user's own comparisons, and verdicts that would mislead."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support import MICRO, error_of, prose, run, run_json, sets, write_task

pytestmark = pytest.mark.usefixtures("drawn")


def pretend_that_an_example_takes(monkeypatch, seconds):
    monkeypatch.setattr("gptcli.training.estimate.Estimator.forward_seconds", lambda *given: seconds)


def test_minutes_cap_the_training_examples_alone_and_the_same_command_keeps_its_cap(pretrained, monkeypatch):
    pretend_that_an_example_takes(monkeypatch, 0.1)
    write_task("a.csv", "classification", 1000)
    write_task("b.csv", "classification", 50, seed=1)
    settings = "{method: paper, epochs: 1, batch_size: 100}"
    Path("mine.yaml").write_text(f"tasks: [{{train: a.csv, dev: b.csv}}]\nsettings: {settings}\n")
    command = ["ablate", "mine.yaml", "--model", pretrained, "--minutes", 4.3]
    (cell,) = run_json(*command)["cells"]
    assert cell["train_examples"] == 600 and cell["examples"] == cell["split_examples"]  # 700 take 4.8 minutes

    pretend_that_an_example_takes(monkeypatch, 0.001)
    again = run(*command, "--set", "threads=1").stderr
    assert "up to 600 examples" in again and "Running" not in again
    assert "Running" not in run("resume", "runs/ablate").stderr
    repeat = shlex.split(Path("runs/ablate/report.md").read_text().splitlines()[-1])
    assert "--minutes" not in repeat and "max_train_examples=600" in repeat
    assert "all of its examples" in run(*command, "--seeds", 2, "--dry-run").stderr


def test_a_time_that_can_settle_nothing_is_refused_with_one_that_can(pretrained, monkeypatch):
    pretend_that_an_example_takes(monkeypatch, 1)
    write_task("a.csv", "classification", 1000)
    Path("mine.yaml").write_text("tasks: [a.csv]\n")
    command = ["ablate", "mine.yaml", "--model", pretrained, "--minutes"]
    message = error_of(*command, 60)
    assert "too short to settle anything" in message and not Path("runs").exists()
    said = run(*command, re.search(r"needs --minutes (\d+)", message)[1], "--dry-run").stderr
    assert 500 <= int(re.search(r"up to (\d+) examples", said)[1]) < 600


def test_what_a_study_varies_is_never_levelled_without_a_word(pretrained, monkeypatch):
    pretend_that_an_example_takes(monkeypatch, 0.1)
    write_task("a.csv", "classification", 400)
    Path("mine.yaml").write_text("tasks: [a.csv]\nvary: {max_train_examples: [40, 300]}\nleast_train_examples: 1\n")
    command = ["ablate", "mine.yaml", "--model", pretrained]
    assert "which this study varies" in error_of(*command, "--minutes", 3)
    assert "replaced the variants' own max_train_examples" in run(*command, "--max-train-examples", 8).stdout


def test_workers_are_started_and_each_cell_is_run_by_one_of_them(pretrained, published):
    command = ["ablate", "table4", "--tasks", "cola,mrpc", "--model", pretrained, "--data", published, "--steps", 1]
    done = run(*command, "--workers", 2, "--json")
    assert (
        "Running" not in done.stderr and [cell["status"] for cell in json.loads(done.stdout)["cells"]] == ["done"] * 2
    )


def test_variants_have_their_own_model_corpus_or_pretraining(pretrained, corpus):
    write_task("a.csv", "classification", 30)
    Path("other.txt").write_text(prose(100, seed=9))
    variants = f"[{{name: given, model: '{pretrained}'}}, {{name: new, corpus: other.txt}}]"
    Path("mine.yaml").write_text(f"tasks: [a.csv]\nvariants: {variants}\n")
    Path("deep.yaml").write_text("tasks: [a.csv]\nvary: {pretraining.layers: [1, 3]}\n")
    Path("models.yaml").write_text(f"tasks: [a.csv]\nvary: {{model: ['{pretrained}']}}\n")

    def starts(*words):
        cells = run_json("ablate", *words, "--preset", "tiny", *sets(width=16, vocab_size=300), "--steps", 1)["cells"]
        models = [json.loads(Path(cell["folder"], "run.json").read_text())["inputs"]["model"] for cell in cells]
        return [json.loads(Path(model, "run.json").read_text()) for model in models]

    assert [Path(run["inputs"]["corpus"][0]).name for run in starts("mine.yaml")] == [corpus.name, "other.txt"]
    assert [run["settings"]["layers"] for run in starts("deep.yaml", "--corpus", corpus)] == [1, 3]
    assert [run["steps"] for run in starts("models.yaml")] == [300]


def test_a_variant_is_named_as_written_and_gets_all_that_it_asks_for(pretrained, corpus):
    Path("sub").mkdir()
    write_task("sub/a.csv", "classification", 30)
    run("export", pretrained, "--out", "sub/m")
    for seed, name in enumerate(["a.txt", "b.txt"]):
        Path("sub", name).write_text(prose(100, seed))

    def study(text):
        Path("sub/mine.yaml").write_text(f"tasks: [a.csv]\n{text}\n")
        return ["ablate", "sub/mine.yaml", "--model", pretrained, "--corpus", corpus, "--steps", 1]

    assert [cell["variant"] for cell in run_json(*study("vary: {model: [m]}"))["cells"]] == ["model=m"]
    (cell,) = run_json(*study("vary: {corpus: [[a.txt, b.txt]]}"), *MICRO[:-2])["cells"]
    model = json.loads(Path(cell["folder"], "run.json").read_text())["inputs"]["model"]
    sources = json.loads(Path(model, "run.json").read_text())["inputs"]["corpus"]
    assert [Path(source).parts[-2:] for source in sources] == [("sub", "a.txt"), ("sub", "b.txt")]
    assert "corpus would go unused" in error_of(*study("variants: [{name: both, model: m, corpus: a.csv}]"))
    cells = run_json(*study("vary: {pretraining.vocab_size: [270, 290]}"))["cells"]
    assert [json.loads(Path(cell["folder"], "config.json").read_text())["vocab_size"] for cell in cells] == [270, 290]


def test_a_claim_has_no_verdict_at_chance_or_when_more_differs_than_it_names(corpus):
    run("pretrain", corpus, *MICRO, "--steps", 4, *sets(full_rate_warmup=0))
    write_task("a.csv", "entailment", 60)
    variants = "[{name: a}, {name: b, pretraining: {backbone: lstm}}]"
    Path("mine.yaml").write_text(f"tasks: [a.csv]\nvariants: {variants}\nclaims: [{{text: x, better: a, worse: b}}]\n")
    command = ["ablate", "mine.yaml", "--epochs", 1, "--lr", 1e-9]
    (alike,), (unlike,) = run_json(*command)["claims"], run_json(*command, *sets(**{"pretraining.steps": 1}))["claims"]
    assert (alike["verdict"], alike["reason"]) == ("no verdict", "both sides are at chance")
    assert unlike["verdict"] == "no verdict" and unlike["reason"].endswith("differs in steps")
    for change in ("epochs: 0.01", "lr: 1.0e-4", "warmup_steps: 1"):  # each moves a second key along with it
        Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("backbone: lstm", change))
        assert run_json(*command)["claims"][0]["reason"] == "both sides are at chance"
        Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace(change, "backbone: lstm"))


def test_compare_agrees_with_a_claim_and_one_about_large_tasks_has_no_verdict_on_a_small_one(pretrained):
    write_task("a.csv", "classification", 200)
    variants = "[{name: a, settings: {lr: 1.0e-9}}, {name: b, settings: {lr: 2.0e-3, epochs: 10}}]"
    claims = ", ".join(f"{{text: x, better: b, worse: a, least_train_examples: {size}}}" for size in (100, 1000))
    Path("mine.yaml").write_text(f"tasks: [a.csv]\nvariants: {variants}\nclaims: [{claims}]\n")
    study = run_json("ablate", "mine.yaml", "--model", pretrained)
    small, large = study["claims"]
    assert (small["verdict"], large["verdict"]) == ("supported", "no verdict") and "1,000 training" in large["reason"]

    a, b = study["cells"]
    result = run_json("compare", a["folder"], b["folder"])
    assert (result["a"], result["b"]) == (a["metrics"]["accuracy"], b["metrics"]["accuracy"])
    assert result["difference"] == result["b"] - result["a"] != 0 and result["examples"] == a["examples"]
    assert (result["low"], result["high"]) == pytest.approx((small["low"], small["high"]))
    assert re.search(r"interval is -?\d", run("compare", a["folder"], b["folder"]).stdout)


def test_compare_refuses_different_examples_and_offers_what_helps(pretrained, published):
    for cap in (4, 6):
        flags = ["--data", published, "--model", pretrained, "--steps", 1, "--max-examples", cap]
        run("finetune", "--task", "rte", *flags, "--out", f"run{cap}")
    message = error_of("compare", "run4", "run6")
    assert "different examples" in message and "--split" in message and "--file" in message
    by_split = run_json("compare", "run4", "run6", "--split", "dev")
    assert by_split["b"] == run_json("eval", "run6")["metrics"]["accuracy"] and by_split["examples"] == 11
    by_file = run_json("compare", "run4", "run6", "--file", published / "files/glue/RTE/dev.tsv")
    assert by_file == by_split | {"split": "dev.tsv"}


def test_compare_scores_runs_on_own_files_on_rows_that_neither_has_seen(pretrained):
    write_task("a.csv", "classification", 200)
    write_task("b.csv", "classification", 100)
    for name, flags in {"all": ["a.csv"], "some": ["a.csv", "--max-examples", 8], "other": ["b.csv"]}.items():
        run("finetune", "--train", *flags, "--model", pretrained, "--steps", 1, "--out", name)
    assert run_json("compare", "all", "some")["examples"] == 8
    assert run_json("compare", "all", "some", "--split", "dev")["examples"] > 8
    assert "neither was trained on" in error_of("compare", "all", "other")  # b.csv is the first half of a.csv


def test_an_rmse_keeps_its_unit_and_is_averaged_with_nothing(pretrained, published):
    run("recipes", "copy", "stsb", "stsb.yaml")
    recipe = Path("stsb.yaml").read_text().replace("[pearson, spearmanr]", "[rmse]")
    Path("stsb.yaml").write_text(recipe.replace("{pearson: 0.820}", "{rmse: 1.0}"))
    Path("mine.yaml").write_text(
        "tasks: [stsb.yaml, rte]\n"
        "average: true\n"
        "variants:\n"
        "  - {name: a, paper: {stsb: 1.0, rte: 0.6}}\n"
        "  - {name: b, paper: {stsb: 1.25, rte: 0.5}, settings: {lr: 0.01}}\n"
        "claims: [{text: alone, better: a, worse: b, tasks: [stsb]}, {text: mixed, better: a, worse: b}]\n"
    )
    result = run_json("ablate", "mine.yaml", "--model", pretrained, "--data", published, "--steps", 3)
    of_a, of_b = (cell["metrics"]["rmse"] for cell in result["cells"] if cell["task"] == "stsb")
    alone, mixed = result["claims"]
    assert alone["difference"] == pytest.approx(of_b - of_a) and alone["paper_difference"] == 0.25
    assert (mixed["verdict"], mixed["difference"], mixed["paper_difference"]) == ("no verdict", None, None)
    report = Path("runs/ablate/report.md").read_text()
    assert "alone (reduction in RMSE)" in report and f"| +0.25 | {of_b - of_a:+.4g} |" in report
    assert "Average" not in report and "Majority class or mean" in report
    run("ablate", "mine.yaml", "--model", pretrained, "--data", published, "--steps", 3, "--tasks", "stsb")
    assert "| *Always the mean* |" in Path("runs/ablate/report.md").read_text()
