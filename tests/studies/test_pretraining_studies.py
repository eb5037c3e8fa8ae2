"""Studies without tasks, and results that other code has made."""

import json
import shlex
import statistics
from pathlib import Path

import numpy as np
import pytest

from gptcli.scoring.intervals import difference_interval, held_out_jackknife
from tests.support import MICRO, error_of, prose, read_rows, run, run_json, sets, stop_at, write_task

pytestmark = pytest.mark.usefixtures("drawn", "trusting_short_runs")


def report():
    return Path("runs/ablate/report.md").read_text()


def edit_record(folder, **changes):
    path = Path(folder, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_architecture_needs_nothing_but_the_command(drawn, monkeypatch):
    monkeypatch.setattr("gptcli.data.builtin_text._all", lambda: [("os", prose(200).splitlines())])
    monkeypatch.setattr("gptcli.data.builtin_text.task_rows", lambda split: [])
    result = run_json("ablate", "architecture", "--steps", 2, "--seeds", 1)
    assert len({cell["bits_per_byte"] for cell in result["cells"]}) == len(result["cells"]) == 6
    assert all(claim["low"] < claim["difference"] < claim["high"] for claim in result["claims"])
    assert len(drawn["Pretraining tokens"].get_legend_handles_labels()[1]) == 6 + 2
    assert "(architecture.png)" in report() and "the built-in text" in report()
    assert "Lower is better for bits per byte" in report() and "fine-tuning" not in report()
    cell = next(cell for cell in result["cells"] if cell["variant"] == "no_positions")
    assert run_json(*shlex.split(cell["command"])[1:])["bits_per_byte"] == cell["bits_per_byte"]


def test_a_rate_that_a_short_run_lowers_on_one_side_alone_withholds_the_verdict(corpus):
    Path("mine.yaml").write_text("vary: {pretraining.norm: [post, pre]}\npretraining: {val_share: 0.2}")
    command = ["ablate", "mine.yaml", "--corpus", corpus, "--scale", "micro", "--steps", 5]
    (claim,) = run_json(*command)["claims"]
    assert claim["verdict"] == "no verdict" and "had 0.004 and 2.86e-05" in claim["reason"]
    (claim,) = run_json(*command, *claim["reason"].split()[-2:])["claims"]
    assert claim["verdict"] != "no verdict"


def test_seeds_repeat_the_pretraining_and_claims_compare_bits_per_byte(corpus, drawn):
    Path("mine.yaml").write_text("vary: {pretraining.lr: [1e-9, 4e-3]}\npretraining: {steps: 12, val_share: 0.2}")
    result = run_json("ablate", "mine.yaml", "--corpus", corpus, *MICRO[:-2], "--seeds", 3)
    runs = [json.loads(Path(cell["folder"], "run.json").read_text()) for cell in result["cells"]]
    assert [(one["settings"]["seed"], one["steps"]) for one in runs] == [(0, 12), (1, 12), (2, 12)] * 2
    for row, one in zip(read_rows("runs/ablate/report.csv"), runs, strict=True):
        shown = [float(row[key]) for key in ("held_out_loss", "bits_per_byte", "parameters")]
        assert shown == [one["result"][key] for key in ("val_loss", "bits_per_byte", "parameters")]
    bits = [cell["bits_per_byte"] for cell in result["cells"]]
    slow, quick = statistics.fmean(bits[:3]), statistics.fmean(bits[3:])
    (claim,) = result["claims"]
    assert (claim["verdict"], claim["seeds"]) == ("supported", 3)
    assert claim["difference"] == pytest.approx(slow - quick, abs=1e-4)
    assert list(drawn["pretraining.lr"].containers[0][0].get_ydata()) == pytest.approx([slow, quick])
    assert "(mine-curves.png)" in report()


def test_another_tokenizer_is_compared_by_bytes_and_another_text_not_at_all(corpus):
    Path("other.txt").write_text(prose(200, seed=9))
    variants = "[{name: a}, {name: b, pretraining: {vocab_size: 270}}, {name: c, corpus: other.txt}]"
    Path("mine.yaml").write_text(f"scale: micro\npretraining: {{steps: 1, val_share: 0.2}}\nvariants: {variants}")
    by_bytes, other_text = run_json("ablate", "mine.yaml", "--corpus", corpus)["claims"]
    assert by_bytes["verdict"] == "contradicted"  # an untrained model pays for each token, and b has more of them
    assert other_text["verdict"] == "no verdict" and "different texts" in other_text["reason"]


def test_minutes_are_refused_where_nothing_is_fine_tuned(corpus):
    assert "Use --steps" in error_of("ablate", "architecture", "--corpus", corpus, "--minutes", 12)


@pytest.mark.parametrize("is_paired", [True, False])
def test_the_interval_of_a_difference_in_bits_per_byte_covers_the_truth(is_paired):
    rng, misses = np.random.default_rng(0), 0
    for _ in range(200):
        sizes, hardness = np.full(80, 200), np.repeat(rng.normal(2, 0.3, (2, 20)), 4, axis=1)
        luck = np.repeat(rng.normal(0, 0.05, (2, 20)), 4, axis=1)  # each model does well or badly on a whole passage
        a, b = (held_out_jackknife(sizes, sizes * (hardness[0 if is_paired else n] + luck[n])) for n in (0, 1))
        _, (low, high) = difference_interval([[(a, b)]], is_paired)
        misses += not low <= 0 <= high
    assert 3 <= misses <= 19  # 10 are expected


def test_results_of_other_code_are_named_kept_and_run_again_on_request(corpus):
    write_task("a.csv", "classification", 30)
    Path("mine.yaml").write_text("tasks: [a.csv]")
    command = ["ablate", "mine.yaml", "--corpus", corpus, *MICRO[:-2], "--steps", 2, "--seeds", 2]
    cells = run_json(*command)["cells"]
    assert "other code" not in report() and "Running" not in run(*command, "--rerun").stderr
    (pretraining,) = Path("runs/ablate/pretraining").glob("*/")
    for folder in (pretraining, cells[0]["folder"]):
        edit_record(folder, code="before the edit")

    kept = run(*command, "--json")
    assert "2 finished runs came from other code" in kept.stderr and "Running" not in kept.stderr
    assert "add --rerun" in report() and "<br>from other code" in report()
    assert json.loads(kept.stdout)["cells"] == [cell | {"from_other_code": True} for cell in cells]

    again = run(*command, "--rerun", "--json")
    assert again.stderr.count("Running ") == again.stderr.count("Training for 2 steps") == 2
    assert json.loads(again.stdout)["cells"] == cells and "other code" not in report()

    edit_record(cells[0]["folder"], code="before the next edit")
    assert "Running" not in run("resume", "runs/ablate").stderr  # although the latest command had --rerun


def test_a_stopped_run_of_other_code_starts_anew_on_request(corpus, monkeypatch):
    Path("mine.yaml").write_text("scale: micro\npretraining: {steps: 4}")
    command = ["ablate", "mine.yaml", "--corpus", corpus, *sets(vocab_size=300)]
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        run(*command, status=130)
    (folder,) = Path("runs/ablate/pretraining").glob("*/")
    edit_record(folder, code="before the edit")
    said = run(*command, "--rerun").stderr
    assert "Resuming" not in said and "Training for 4 steps" in said and "other code" not in said + report()
