import json
import re
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from tests.support import MICRO, error_of, read_rows, run, run_json, sets, start, wait_for, write_task

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
REPORTS = ["report.md", "report.html", "report.tex", "report.csv", "report.json"]


@pytest.fixture
def ablate(corpus, published):
    shape = sets(width=48, context=48, vocab_size=340)
    return [
        "ablate",
        "--corpus",
        corpus,
        "--data",
        published,
        "--preset",
        "tiny",
        *shape,
        "--steps",
        3,
        "--max-examples",
        8,
    ]


def without_pictures():
    """For a process of its own, which no fixture reaches. Drawing takes longer than these runs."""

    def save_nothing(figure, file, **_):
        if isinstance(file, Path):
            file.touch()

    Figure.savefig = save_nothing


def started(log):
    return Counter(re.findall(r"^Running \d+ of \d+: (.*)", log, re.MULTILINE))


def finished(out):
    return {path.parent.name for path in Path(out).glob("*/*/run.json") if '"finished"' in path.read_text()}


def reports_in(out):
    return {name: re.sub(r"took \d+ \w+", "took", Path(out, name).read_text()) for name in REPORTS}


def records(cell):
    record = json.loads(Path(cell["folder"], "run.json").read_text())
    return record, json.loads(Path(record["inputs"]["model"], "run.json").read_text())


def test_all_fills_every_cell_and_draws_both_figures(ablate, published):
    output = run(*ablate, "all", "--out", "out")
    cells = json.loads(Path("out/report.json").read_text())["cells"]
    assert all(cell["status"] == "done" and cell["metrics"] for cell in cells)
    counts = {"table2": 5, "table3": 2, "table4": 5, "table5": 32, "figure2-left": 12, "figure2-right": 24}
    assert Counter(cell["study"] for cell in cells) == counts
    # The tables share their first row with each other, and with the last point of the left figure.
    assert started(output.stderr).total() == 2 + 12 + 24 + 4 + 24 == len(finished("out"))
    assert {c["task"] for c in cells if c["split"] == "test" and c["study"].startswith("table")} == {
        "snli",
        "scitail",
        "race",
        "story_cloze",
    }
    assert not list(Path("out/cells").glob("*/model.safetensors"))

    page = Path("out/report.html").read_text()
    assert page.count("data:image/png") == 5 and "http" not in re.sub(r"base64,[^\"]*", "", page)
    for text in (page, output.stdout, Path("out/report.md").read_text(), Path("out/report.tex").read_text()):
        for words in (
            "Majority",
            "Subsets",
            "Pretraining helps",
            "no verdict",
            "same prediction",
            "45.4",
            "18.9",
            "74.7",
        ):
            assert words in text
    assert len(read_rows("out/report.csv")) == sum(len(cell["metrics"]) for cell in cells)

    rte = {cell["variant"]: records(cell) for cell in cells if (cell["study"], cell["task"]) == ("table5", "rte")}
    assert [run["settings"]["pretrained"] for run, _ in rte.values()] == [True, False, True, True]
    assert [run["settings"]["lm_coef"] for run, _ in rte.values()] == [0.5, 0.5, 0, 0.5]
    (_, transformer), (_, lstm) = rte["full"], rte["lstm"]
    assert lstm["settings"] == transformer["settings"] | {"backbone": "lstm"}
    for key in ("fingerprints", "tokenizer_fingerprint"):
        assert lstm[key] == transformer[key]

    Path(published.name).symlink_to(published)  # a report gives only the last part of a path outside the working folder
    for cell in (next(c for c in cells if c["variant"] == "lstm" and c["task"] == "stsb"), cells[-1]):
        assert run_json(*shlex.split(cell["command"])[1:])["metrics"] == cell["metrics"]


def test_a_score_on_part_of_a_split_has_that_parts_size(pretrained, published, drawn):
    flags = ["--model", pretrained, "--data", published, "--steps", 1, "--max-examples", 4]
    command = ["ablate", "table2", "--tasks", "mnli", "--keep-weights", *flags]
    (cell,) = run_json(*command)["cells"]
    sizes = {row["metric"]: row["examples"] for row in read_rows("runs/ablate/report.csv")}
    assert sizes == {"accuracy": "8", "accuracy_matched": "4", "accuracy_mismatched": "4"}
    assert re.findall(r"dev, (\d+)", Path("runs/ablate/report.md").read_text()) == ["4", "4", "8"]
    assert len(re.findall(r"\d to \d", Path("runs/ablate/report.md").read_text())) == 3 + 1  # and bits per byte
    assert "| dev | 4 | accuracy_matched |" in Path(cell["folder"], "README.md").read_text()
    scored = run("eval", cell["folder"], "--data", published, "--max-examples", 4)
    assert "accuracy_mismatched, 4 examples" in scored.stdout

    record_path = Path(cell["folder"], "run.json")  # as stored before these sizes were recorded
    record = json.loads(record_path.read_text())
    del record["result"]["metric_examples"]
    record_path.write_text(json.dumps(record))
    assert run_json(*command)["cells"] == [cell | {"metric_examples": {}}]


def test_more_seeds_or_tasks_run_only_what_is_new(ablate, drawn):
    dry = run(*ablate, "table4", "--tasks", "cola", "--dry-run")
    assert "2 runs to do" in dry.stderr and "Estimated time" in dry.stderr and not Path("runs").exists()
    assert len(started(run(*ablate, "table4", "--tasks", "cola").stderr)) == 2
    again = run(*ablate, "table4", "--tasks", "CoLA,rte", "--seeds", 2)
    assert len(started(again.stderr)) == 3 and re.search(r"to -?\d+\.\d; ± \d+\.\d over 2 seeds", again.stdout)
    assert len(started(run(*ablate, "table4", "--tasks", "cola", "--keep-weights").stderr)) == 1
    assert len(list(Path("runs/ablate/cells").glob("*/model.safetensors"))) == 1


@posix_only
def test_a_killed_study_gives_the_report_of_an_unbroken_one(ablate, drawn):
    command = [*ablate, "--tasks", "rte,stsb", "--steps", 4, "--save-every", 2, "--out", "out"]
    run(*command)
    expected = reports_in("out")
    shutil.rmtree("out")

    process = start(*command, before=without_pictures)
    wait_for(
        lambda: (
            len(list(Path("out/cells").glob("*/loss.png"))) >= 3 and list(Path("out/cells").glob("*/metrics.jsonl"))[3:]
        )
    )
    process.kill()
    process.join()
    done = finished("out")
    assert 5 <= len(done) < 10 and "pending" in Path("out/report.md").read_text()
    assert started(run(*command).stderr).total() == len(finished("out") - done)
    assert reports_in("out") == expected


@posix_only
def test_two_workers_share_out_the_cells(ablate):
    command = [*ablate, "--tasks", "rte,cola", "--out", "out"]
    workers = [start(*command, log=name, before=without_pictures) for name in "ab"]
    for worker in workers:
        worker.join()
    first, second = (started(Path(name).read_text()) for name in "ab")
    assert [worker.exitcode for worker in workers] == [0, 0] and first and second
    assert len(first + second) == (first + second).total() == len(finished("out")) == 10


@posix_only
def test_a_worker_takes_over_from_one_that_died(ablate):
    command = [*ablate, "table4", "--tasks", "cola", *sets(**{"pretraining.steps": 80}), "--out", "out"]
    doomed = start(*command, log="doomed")
    wait_for(lambda: list(Path("out").glob("pretraining/*/metrics.jsonl")))
    import psutil

    psutil.Process(doomed.pid).suspend()
    heir = start(*command, log="heir", before=without_pictures)
    wait_for(lambda: Path("heir").exists() and "Waiting for" in Path("heir").read_text())
    doomed.kill()
    heir.join()
    assert heir.exitcode == 0 and len(finished("out")) == 2


def test_a_users_study_varies_any_setting_and_a_failed_cell_stops_no_other(pretrained, drawn):
    Path("mine").mkdir()
    write_task("mine/<b>&_.csv", "classification", 40)
    Path("mine/study.yaml").write_text(
        "tasks: [{train: <b>&_.csv}]\nsettings: {steps: 3}\nvary: {lr: [1.0e+30, 1.0e-3]}\n"
    )
    output = run("ablate", "mine/study.yaml", "--model", pretrained, "--json", status=1)
    failed, done = json.loads(output.stdout)["cells"]
    assert (failed["status"], done["status"], done["variant"]) == ("failed", "done", "lr=0.001") and "step" in failed[
        "reason"
    ]
    assert run_json(*shlex.split(done["command"])[1:])["metrics"] == done["metrics"]
    page = Path("runs/ablate/report.html").read_text()
    assert "Failed" in page and "&lt;b&gt;&amp;_" in page and "<b>" not in page
    assert r"\textless{}b\textgreater{}\&\_" in Path("runs/ablate/report.tex").read_text()
    assert len(started(run("ablate", "mine/study.yaml", "--model", pretrained, status=1).stderr)) == 1


def test_a_models_recorded_corpus_supplies_the_lstm_and_nothing_stands_in_without_one(corpus, published, drawn):
    run("pretrain", corpus, *MICRO, "--steps", 4)
    command = ["ablate", "table5", "figure2-right", "--data", published, "--tasks", "cola"]
    cells = run_json(*command)["cells"]
    assert {cell["status"] for cell in cells} == {"done"} and records(cells[0])[0]["inputs"]["model"] == "runs/pretrain"
    assert records(cells[3])[1]["result"]["tokens"] == records(cells[0])[1]["result"]["tokens"]

    run("export", "runs/pretrain", "--out", "stock")
    cells = run_json(*command, "--model", "stock")["cells"]
    assert [cell["status"] for cell in cells] == ["done"] * 3 + ["unavailable"] * 3
    assert all("--corpus" in cell["reason"] and not cell["metrics"] for cell in cells[3:])


def test_missing_data_is_found_before_anything_runs(ablate, published):
    shutil.copytree(published / "files", "some")
    Path("some/glue/RTE/dev.tsv").unlink()
    message = error_of(*ablate, "--data", "some")
    assert "has no dev.tsv" in message and "--scale demo" in message and not Path("runs").exists()


def test_the_demo_scale_needs_no_data(drawn):
    cells = run_json("ablate", "--scale", "demo", "--steps", 2, "--seeds", 1, "--max-examples", 12)["cells"]
    assert "It shows the machinery" in Path("runs/ablate/report.md").read_text()
    assert [(cell["task"], cell["status"]) for cell in cells] == [("docstrings", "done")] * 4


def test_of_steps_and_epochs_the_shorter_holds(pretrained, published, drawn):
    flags = ["--model", pretrained, "--data", published, "--tasks", "rte", "--batch-size", 4]
    (cell,) = run_json("ablate", "table2", *flags, "--steps", 50, "--epochs", 1)["cells"]
    assert records(cell)[0]["result"]["steps"] == 3  # 11 examples


def test_a_study_pretrains_only_what_its_variants_use(ablate, drawn):
    Path("deep.yaml").write_text(
        "tasks: [rte]\nvariants: [{name: deep, pretraining: {layers: 3}}]\nvary: {transfer_layers: all}\n"
        "claims: [{text: More helps, better: 'deep, transfer_layers=2', worse: first}]\n"
    )
    assert (
        len(run_json(*ablate, "deep.yaml")["cells"]) == 4 and len(list(Path("runs/ablate/pretraining").glob("*/"))) == 1
    )


@pytest.mark.parametrize("kind", ["splits: [dev, train]", "zero_shot: true"])
def test_an_average_is_of_its_own_rows_reported_scores(ablate, kind, drawn):
    Path("mine.yaml").write_text(f"tasks: [sst2, race]\naverage: true\n{kind}\n")
    cells = [cell for cell in run_json(*ablate, "mine.yaml")["cells"] if cell["split"] != "train"]
    averages = re.findall(r"^\| default[^|]*\| ([\d.]+)", Path("runs/ablate/report.md").read_text(), re.MULTILINE)
    steps = dict.fromkeys(cell["step"] for cell in cells)
    expected = [50 * sum(cell["metrics"]["accuracy"] for cell in cells if cell["step"] == step) for step in steps]
    assert list(map(float, averages)) == pytest.approx(expected, abs=0.051)


def test_what_a_study_cannot_do_is_said(pretrained, published):
    flags = ["--model", pretrained, "--data", published, "--dry-run"]
    assert "--preset has no effect" in run("ablate", "--tasks", "rte", "--preset", "small", *flags).stderr
    Path("mine.yaml").write_text("tasks: [sst2]\nzero_shot: true\nclaims: [{text: a, better: last, worse: first}]\n")
    assert "cannot have them" in error_of("ablate", "mine.yaml", *flags)
