"""What a study shows unasked: sweeps, differences from the first row, baselines, and a publisher's checkpoints."""

import json
import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gptcli.data.tasks.recipe import find_task
from gptcli.errors import UsageError
from gptcli.jobs.finetune import run_finetuning
from gptcli.studies.run import resume_study
from gptcli.system.templates import _markdown
from tests.cli.test_hub import FIRST, SECOND, hub  # noqa: F401
from tests.support import MICRO, THINGS, error_of, read_rows, run, run_json, write_rows, write_task


def study(text, *flags):
    Path("mine.yaml").write_text(text)
    return ["ablate", "mine.yaml", *flags]


def report():
    return Path("runs/ablate/report.md").read_text()


def test_one_varied_number_is_drawn_and_each_row_is_set_against_the_first(pretrained, drawn):
    write_task("a.csv", "classification", 200)
    command = study("tasks: [a.csv]\nsettings: {max_examples: 150}\nvary: {lr: [1e-9, 2.0e-3]}", "--model", pretrained)
    result = run_json(*command, "--epochs", 6)
    first, second = result["cells"]
    (claim,) = result["claims"]
    paired = run_json("compare", first["folder"], second["folder"])
    assert claim["claim"] == "lr=0.002 beats lr=1e-9"
    assert [claim[key] for key in ("difference", "low", "high")] == pytest.approx(
        [paired[key] for key in ("difference", "low", "high")]
    )

    line, _, (bars,) = drawn["lr"].containers[0]
    assert drawn["lr"].get_xscale() == "log" and list(line.get_xdata()) == [1e-9, 2e-3]
    assert list(line.get_ydata()) == [100 * cell["metrics"]["accuracy"] for cell in (first, second)]
    assert bars.get_segments()[0][:, 1] / 100 == pytest.approx(first["interval"], abs=1e-3)

    assert "(mine.png)" in report() and "max_examples=150, epochs=6" in report() and "8000" not in report()
    assert f"| *TF-IDF baseline* | *{100 * first['bag_of_words']['accuracy']:.1f}* |" in report()
    own = json.loads((pretrained / "run.json").read_text())["result"]
    assert (first["parameters"], first["held_out_loss"]) == (own["parameters"], own["val_loss"])
    assert f"| Every variant | {own['parameters']:,} | {own['val_loss']:.3f} |" in report()
    assert float(read_rows("runs/ablate/report.csv")[0]["held_out_loss"]) == own["val_loss"]


def test_a_sweep_places_null_layers_at_the_top_and_words_side_by_side(pretrained, drawn):
    write_task("a.csv", "regression", 40)
    varied = (
        "tasks: [{train: a.csv, regression: true}]\nvary: {transfer_layers: [0, null], schedule: [linear, cosine]}\n"
    )
    run(*study(varied + "figure: layers", "--model", pretrained, "--steps", 1))
    assert [list(line.get_xdata()) for line, *_ in drawn["Layers transferred"].containers] == [[0, 2], [0, 2]]
    output = run(*study(varied + "figure: schedule", "--model", pretrained, "--steps", 1))
    assert [label.get_text() for label in drawn["schedule"].get_xticklabels()] == ["linear", "cosine"]
    assert "Majority" not in report() + output.stdout


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("tasks: [rte]\nvary: {layers: [1, 2]}", [], 'Did you mean "pretraining.layers"?'),
        ("tasks: [rte]\nvary: {lr: [1, 2]}\nfigure: lrr", [], 'Did you mean "lr"?'),
        ("vary: {lr: [1, 2]}", [], 'no tasks. Did you mean "pretraining.lr"?'),
        ("vary: {lm_coef: [0, 1]}", [], "needs tasks"),
        ("vary: {pretraining.seed: [0, 1]}", [], "--seeds"),
        ("vary: {pretraining.layers: [1, 2]}", ["--lr", 0.1], "--set pretraining.lr=0.1"),
        ("vary: {pretraining.layers: [1, 2]}\nscale: paper", ["table5"], "Choose one with --scale"),
    ],
)
def test_a_setting_that_would_miss_its_stage_is_refused(text, flags, message):
    assert message in error_of(*study(text, *flags)) and not Path("runs").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("transfer_layers: 3", "has 2 layers to work with, so transfer_layers cannot be 3"),
        ("freeze_layers: 3", "has 2 layers to work with, so freeze_layers cannot be 3"),
        ("temperature: 2", "has no classes"),
    ],
)
def test_a_setting_that_fine_tuning_refuses_is_refused_before_the_pretraining(setting, message, corpus, published):
    command = study(f"tasks: [stsb]\nsettings: {{{setting}}}", "--corpus", corpus, "--data", published)
    assert message in error_of(*command, "--preset", "tiny", "--steps", 1) and not Path("runs").exists()


def test_a_hub_model_that_moves_on_is_never_mixed_with_its_earlier_self(hub, corpus, monkeypatch, drawn):  # noqa: F811
    run("pretrain", corpus, *MICRO, "--steps", 1)
    run("export", "runs/pretrain", "--out", "later")
    hub.commits[SECOND] = Path("later").resolve()
    write_task("a.csv", "classification", 30)

    def move_on_and_run(*given):
        hub.branches["main"] = SECOND
        for file in Path("later").iterdir():
            huggingface_hub.hf_hub_download("someone/model", file.name)  # as another program would
        run_finetuning(*given)

    def commits():
        cells = run_json(*study("tasks: [a.csv]", "--model", "someone/model", "--steps", 1, "--seeds", 2))["cells"]
        return [json.loads(Path(cell["folder"], "run.json").read_text())["inputs"]["model_commit"] for cell in cells]

    with monkeypatch.context() as patch:
        patch.setattr("gptcli.studies.cell.run_finetuning", move_on_and_run)
        assert commits() == [FIRST, FIRST]
    assert commits() == [SECOND, SECOND]


def test_a_publishers_checkpoints_draw_figure_2_with_no_pretraining(hub, corpus, published, drawn):  # noqa: F811
    run("recipes", "copy", "pythia", "pythia.yaml")
    text = Path("pythia.yaml").read_text().replace("EleutherAI/pythia-70m", "someone/model")
    steps = [int(step) for step in re.findall(r"@step(\d+)", text)]
    run("pretrain", corpus, *MICRO, "--steps", 1)
    run("export", "runs/pretrain", "--out", "early")
    hub.commits[SECOND] = Path("early").resolve()
    hub.branches = {f"step{step}": SECOND if step == steps[0] else FIRST for step in steps}
    cells = run_json(*study(text, "--data", published, "--tasks", "sst2,dprd"))["cells"]
    assert [cell["step"] for cell in cells[::2]] == steps and not Path("runs/ablate/pretraining").exists()
    assert cells[0]["folder"] != cells[2]["folder"]
    assert run_json(*shlex.split(cells[0]["command"])[1:])["metrics"] == cells[0]["metrics"]
    ((line, *_),) = drawn["Pretraining step"].containers  # the last panel, which is DPRD's
    assert list(line.get_xdata()) == steps
    assert list(line.get_ydata()) == [100 * cell["metrics"]["accuracy"] for cell in cells[1::2]]


def test_dprds_cells_keep_the_names_that_they_were_stored_under():
    assert find_task("dprd").zero_shot.as_named == {"rule": "pronoun", "prompt": "", "words": [], "ceiling": 0.764}


def test_a_study_resumes_from_its_folder_alone(pretrained, monkeypatch, drawn):
    write_task("a.csv", "classification", 30)
    shutil.copytree(pretrained, "runs/pretrain")
    cells = run_json(*study("tasks: [a.csv]", "--steps", 1, "--seeds", 2))["cells"]
    shutil.rmtree(cells[1]["folder"])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result, _ = resume_study(Path("../runs/ablate"), threads=1)
    assert [(cell.status, cell.metrics) for cell in result.cells] == [("done", cell["metrics"]) for cell in cells]
    assert Path("..", cells[1]["folder"]).is_dir() and not list(Path().iterdir())

    Path("../runs/ablate/study.json").write_text('{"format_version": 1, "fits": {}}')
    with pytest.raises(UsageError, match="did not record its command"):
        resume_study(Path("../runs/ablate"))


def test_compare_takes_label_columns_in_any_order(pretrained):
    rows = [{"text": f"the {THINGS[n % 6]} {n}", "cat": int(n % 6 != 0), "odd": n % 2} for n in range(60)]
    write_rows("a.csv", rows)
    tuned = {}
    for name, order in {"a": ["cat", "odd"], "b": ["odd", "cat"]}.items():
        flags = ["--multi-label", "--label-column", order[0], "--label-column", order[1]]
        tuned[name] = run_json(
            "finetune", "--train", "a.csv", *flags, "--model", pretrained, "--epochs", 15, "--out", name
        )
    assert tuned["b"]["metrics"]["f1_micro"] > 0
    for flags in ([], ["--file", "a.csv"]):
        result = run_json("compare", "a", "b", *flags)
        assert [result[name] for name in "ab"] == [
            run_json("eval", name, *flags)["metrics"]["f1_micro"] for name in "ab"
        ]

    record = json.loads(Path("b/run.json").read_text())
    Path("b/run.json").write_text(json.dumps(record | {"settings": record["settings"] | {"momentum": 1}}))
    assert '"momentum", which needs a newer gptcli' in error_of("compare", "a", "b")


@given(st.text("#-+=*>_.)1 a[]`!<&|~\\", min_size=2, max_size=7))
@example("# a #")
@example("1. a")
def test_a_users_text_stays_text_in_markdown(text):
    words = " ".join(text.split())
    for opening, tag in (("- ", "li"), ("## ", "h2")):
        page = MarkdownIt().render(opening + _markdown(text))
        if len(words) > 1:
            assert re.search(f"<{tag}>(.*)</{tag}>", page)[1] == MarkdownIt().utils.escapeHtml(words)
