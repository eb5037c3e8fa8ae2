"""A study that fits its time, a user's own comparisons, and verdicts that would mislead."""

import json
import re
import shlex
from pathlib import Path

import pytest

from gptcli.studies.estimate import Speed
from tests.support import MICRO, error_of, prose, run, run_json, sets, write_task

pytestmark = pytest.mark.usefixtures("drawn")


def pretend_to_measure(monkeypatch, seconds_per_update):
    monkeypatch.setattr("gptcli.studies.estimate._measure", lambda *given: Speed(1e15, 1e15, seconds_per_update, 0))


def test_minutes_go_where_the_papers_difference_is_largest_and_a_resume_is_the_same_study(
    pretrained, published, monkeypatch
):
    pretend_to_measure(monkeypatch, 100)  # 3 variants of 3 updates take 15 minutes for each task
    run("export", pretrained, "--out", "stock")
    command = ["ablate", "table5", "--model", "stock", "--data", published, "--minutes", 40]
    said = run(*command).stderr
    assert "For 40 minutes: stsb;" in said and "none of its tasks fits" in said and "needs a pretrained LSTM" in said
    report = Path("runs/ablate/report.md").read_text()
    assert "+51.1" in report and "none of its tasks fits" in report
    assert "ours from the subsets" in report and report.count("needs a pretrained LSTM") == 1
    assert "``The auxiliary loss helps larger tasks''" in Path("runs/ablate/report.tex").read_text()
    narrowed = run(*command, "--tasks", "cola", "--dry-run").stderr
    assert "none of its tasks was asked for" in narrowed and "none of its tasks fits" not in narrowed
    monkeypatch.setattr("gptcli.studies.estimate._measure", None)
    again = run(*command, "--set", "threads=1").stderr
    assert "For 40 minutes: stsb;" in again and "Running" not in again
    assert "Left out for time: " in report and "scores are in" not in report
    repeat = shlex.split(report.splitlines()[-1])[1:]
    assert "--minutes" not in repeat and "--scale" in repeat and "Running" not in run(*repeat).stderr


def plan_for(model, minutes, *flags):
    said = run("ablate", "mine.yaml", "--model", model, "--minutes", minutes, "--dry-run", *flags).stderr
    return re.search(r"For [\d.]+ minutes: (.*)", said)[1]


def test_more_time_never_buys_a_seed_that_ruins_the_study(pretrained, monkeypatch):
    pretend_to_measure(monkeypatch, 10)
    write_task("a.csv", "classification", 700)  # which is 20 updates in each of 3 epochs, or ten minutes
    Path("mine.yaml").write_text("tasks: [a.csv]\n")
    assert plan_for(pretrained, 11.5) == "a; up to 8,000 training examples; 1 seed(s)."
    assert plan_for(pretrained, 32) == "a; up to 8,000 training examples; 3 seed(s)."
    assert plan_for(pretrained, 19) == "a; up to 576 training examples; 2 seed(s)."
    assert plan_for(pretrained, 0.1, "--max-train-examples", 16) == "a; up to 16 training examples; 1 seed(s)."
    # The one run has half of the cores, and the other worker nothing to do.
    assert plan_for(pretrained, 11.5, "--workers", 2, "--seeds", 1) == "a; up to 352 training examples; 1 seed(s)."


def test_an_edited_study_is_planned_anew(pretrained, monkeypatch):
    pretend_to_measure(monkeypatch, 1)
    for name in "ab":
        write_task(f"{name}.csv", "classification", 30)
        Path("mine.yaml").write_text(f"tasks: [{name}.csv]\n")
        cells = run_json("ablate", "mine.yaml", "--model", pretrained, "--minutes", 1, "--seeds", 1)["cells"]
        assert [(cell["task"], cell["status"]) for cell in cells] == [(name, "done")]


def test_what_a_study_varies_is_never_levelled_without_a_word(pretrained, monkeypatch):
    pretend_to_measure(monkeypatch, 100)
    write_task("a.csv", "classification", 400)
    Path("mine.yaml").write_text("tasks: [a.csv]\nvary: {max_train_examples: [40, 300]}\n")
    command = ["ablate", "mine.yaml", "--model", pretrained]
    assert "the same max_train_examples, which this study varies" in error_of(*command, "--minutes", 1)
    assert "replaced the variants' own max_train_examples" in run(*command, "--max-train-examples", 8).stdout


def test_a_measured_plan_caps_training_alone(pretrained):
    write_task("a.csv", "classification", 4000)
    Path("mine.yaml").write_text("tasks: [a.csv]\nsettings: {epochs: 100}\n")
    said = run("ablate", "mine.yaml", "--model", pretrained, "--minutes", 0.5, "--dry-run").stderr
    assert re.search(r"For 0.5 minutes: a; up to [\d,]+ training examples", said) and not Path("runs").exists()
    capped = run_json("finetune", "--train", "a.csv", "--model", pretrained, "--steps", 1, "--max-train-examples", 20)
    assert capped["train_examples"] == 20 and capped["examples"] == capped["split_examples"] > 300


def test_a_plan_counts_the_tokens_of_the_tokenizer_that_the_study_will_learn(corpus, monkeypatch):
    monkeypatch.setattr("gptcli.studies.estimate._measure", lambda *given: Speed(1e7, 1e15, 0, 0))
    monkeypatch.setattr("gptcli.training.cost.pretraining_tokens_per_second", lambda *given: 1e9)
    write_task("a.csv", "classification", 4000)
    Path("mine.yaml").write_text("tasks: [a.csv]\nsettings: {lm_coef: 0}\n")

    def examples_that_fit(vocab_size):
        model = ["--corpus", corpus, "--preset", "tiny", *sets(width=16, vocab_size=vocab_size)]
        said = run("ablate", "mine.yaml", *model, "--minutes", 2, "--seeds", 1, "--dry-run").stderr
        return int(re.search(r"up to ([\d,]+) training", said)[1].replace(",", ""))

    assert examples_that_fit(400) > 2 * examples_that_fit(257)  # where every byte is a token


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
    assert [json.loads(Path(cell["folder"], "config.json").read_text())["vocab_size"] for cell in cells] == [273, 293]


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


def test_compare_offers_a_split_of_own_files_only_where_it_helps(pretrained):
    write_task("a.csv", "classification", 200)
    write_task("b.csv", "classification", 100)
    for name, flags in {"all": ["a.csv"], "some": ["a.csv", "--max-examples", 8], "other": ["b.csv"]}.items():
        run("finetune", "--train", *flags, "--model", pretrained, "--steps", 1, "--out", name)
    assert "with --split dev" in error_of("compare", "all", "some")
    assert run_json("compare", "all", "some", "--split", "dev")["examples"] > 8
    assert "--split does not help" in error_of("compare", "all", "other")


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
    assert "alone (fall in RMSE)" in report and f"| +0.25 | {of_b - of_a:+.4g} |" in report
    assert "Average" not in report and "Majority class or mean" in report
    run("ablate", "mine.yaml", "--model", pretrained, "--data", published, "--steps", 3, "--tasks", "stsb")
    assert "| *Always the mean* |" in Path("runs/ablate/report.md").read_text()
