import json
import math
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gptcli.jobs.pretrain import new_config
from gptcli.runs.configs import count_parameters
from gptcli.runs.metrics_log import draw_losses
from gptcli.runs.models import find_model
from gptcli.settings import PretrainSettings
from tests.support import MICRO, error_of, read_lines, run, run_json, sets, weights_of


def test_a_run_learns_and_leaves_a_whole_folder(pretrained):
    record = json.loads((pretrained / "run.json").read_text())
    result = record["result"]
    assert (record["format_version"], result["steps"], result["tokens"]) == (1, 300, 300 * 8 * 48)
    assert result["val_loss"] < result["unigram_loss"] - 1 and result["val_perplexity"] == math.exp(result["val_loss"])
    assert {"config.json", "model.safetensors", "tokenizer.json", "loss.png", "README.md"} < {
        p.name for p in pretrained.iterdir()
    }
    assert (pretrained / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert [entry["step"] for entry in read_lines(pretrained / "metrics.jsonl")] == list(range(1, 301))


@pytest.mark.parametrize(
    ("flags", "peak"),
    [([], 4e-3 * 7 / 140), (["--lr", 4e-3], 4e-3), (sets(backbone="lstm"), 4e-3), (sets(norm="pre"), 4e-3)],
)
def test_a_short_post_norm_run_lowers_the_presets_rate_but_not_one_that_was_asked_for(corpus, flags, peak):
    said = run("pretrain", corpus, *MICRO, "--steps", 34, *flags, "--out", "run").stderr
    assert max(entry["lr"] for entry in read_lines(Path("run/metrics.jsonl"))) == pytest.approx(peak)
    assert f"rate {peak:.3g}," in said and f"rate {peak:.3g}," in Path("run/README.md").read_text()


def test_the_three_main_commands_follow_one_another_with_no_flags(corpus, published, monkeypatch):
    monkeypatch.setenv("GPTCLI_DATA", str(published))
    first = run("pretrain", corpus, *MICRO, "--steps", 3)
    for words in ("perplexity", "Sample:", "loss.png", "--preset auto", "Next: gptcli finetune --task rte"):
        assert words in first.stdout
    assert "the unigram loss" in first.stderr and f"--lr below {4e-3 / 140:.3g}," in first.stderr
    second = run("finetune", "--task", "rte")
    assert second.stderr.startswith("Model: runs/pretrain (2 layers, width 48, pretrained on 1,152 tokens)")
    for words in (
        "rte (dev, 11 examples), from runs/pretrain",
        "Majority class",
        "--model openai-community/openai-gpt",
        "Paper (test)",
        "56.0",
        "gptcli eval runs/rte",
    ):
        assert words in second.stdout
    assert json.loads(Path("runs/rte/run.json").read_text())["settings"]["lr"] == 1e-3  # the preset's own rate
    monkeypatch.delenv("GPTCLI_DATA")
    assert run_json("eval", "runs/rte").items() <= run_json("finetune", "--task", "rte", "--data", published).items()


def test_a_finished_run_is_reported_and_overwrite_removes_only_its_own_files(corpus):
    command = ["pretrain", corpus, *MICRO, "--steps", 2, "--out", "run"]
    first = run_json(*command)
    assert run_json(*command, "--precision", "fp32") == first
    Path("run/notes.txt").write_text("mine")
    before = weights_of("run")
    assert "seed was 0 and is now 1" in error_of(*command, "--seed", 1)
    assert "too few" in error_of(*command, "--overwrite", *sets(context=10**6))
    assert weights_of("run") == before  # a command that cannot run removes nothing
    run(*command, "--seed", 1, "--overwrite")
    assert weights_of("run") != before and Path("run/notes.txt").read_text() == "mine"


def test_a_folder_of_the_users_own_is_not_written_over(corpus):
    Path("README.md").write_text("mine")
    assert "not a run folder" in error_of("pretrain", corpus, *MICRO, "--out", ".", "--overwrite")
    assert Path("README.md").read_text() == "mine"


def test_pretraining_continues_from_a_model(corpus, pretrained):
    command = ["pretrain", corpus, "--model", pretrained, "--steps", 2]
    result = run_json(*command)
    assert result["val_loss"] < result["unigram_loss"] - 1
    assert find_model("runs/pretrain").config.pretraining_tokens == 300 * 8 * 48 + result["tokens"]
    assert "where the model itself lies" in error_of(*command, "--out", pretrained, "--overwrite")
    assert "cannot change" in error_of(*command, *sets(layers=3))


def test_a_tokenizer_can_be_taken_but_not_swapped(corpus, pretrained):
    run("pretrain", corpus, *MICRO, "--steps", 1, "--tokenizer", pretrained, *sets(vocab_size=280), "--out", "taken")
    assert find_model("taken").tokenizer.fingerprint == find_model(pretrained).tokenizer.fingerprint
    run("pretrain", corpus, *MICRO, "--steps", 1, *sets(vocab_size=280), "--out", "other")
    assert "is not the one" in error_of("pretrain", corpus, "--model", pretrained, "--tokenizer", "other")


@pytest.mark.parametrize("changes", [["--preset", "tiny-fast"], sets(backbone="lstm")], ids=["fast", "lstm"])
def test_the_other_recipes_learn_and_generate(corpus, changes):
    result = run_json("pretrain", corpus, *MICRO, *changes, "--steps", 100)
    assert result["val_loss"] < result["unigram_loss"] - 1
    assert run_json("generate", "runs/pretrain", "the cat", "--temperature", 0)["continuation"].split()[0] in (
        "is",
        "was",
    )


def test_generation_follows_its_seed_and_goes_past_the_context(pretrained):
    def text(*flags):
        return run_json("generate", pretrained, "the", "--max-new-tokens", 120, *flags)["text"]

    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--top-k", 1) == text("--top-p", 1e-6) == text("--temperature", 0) and len(text().split()) > 60


def test_tensorboard_gets_the_logged_losses(corpus):
    run("pretrain", corpus, *MICRO, "--steps", 4, "--tracker", "tensorboard")
    events = EventAccumulator("runs/pretrain/trackers/gptcli").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(
        [e["loss"] for e in read_lines("runs/pretrain/metrics.jsonl")]
    )


def test_with_muon_both_rates_are_printed_with_their_flags(corpus):
    said = run("pretrain", corpus, *MICRO, "--preset", "tiny-fast", "--steps", 1, "--lr", 1e-6).stderr
    assert "rate 1e-06 for AdamW (--lr)" in said and "for Muon" in said and "--set muon_lr" in said


@pytest.mark.parametrize(
    ("layers", "width", "context", "vocabulary"),
    [
        (2, 8, 32, 270),
        (2, 64, 64, 1024),
        (2, 128, 128, 2048),
        (4, 256, 256, 8192),
        (1, 96, 512, 257),
        (6, 768, 512, 257),
    ],
)
def test_a_small_lstm_has_as_many_parameters_as_its_transformer(layers, width, context, vocabulary):
    shape = {"layers": layers, "width": width, "heads": 2, "context": context}
    transformer, lstm = (
        count_parameters(new_config(PretrainSettings(**shape, backbone=backbone), vocabulary))
        for backbone in ("transformer", "lstm")
    )
    assert lstm == pytest.approx(transformer, rel=0.05)


def test_the_lstm_at_the_papers_size_has_the_papers_units():
    assert new_config(PretrainSettings(backbone="lstm"), 40478).lstm_units == 2048


def test_the_loss_plot_shows_the_unigram_loss(corpus, monkeypatch):
    figures = []
    monkeypatch.setattr("gptcli.training.run.draw_losses", draw_losses)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: figures.append(figure) or path.touch())
    result = run_json("pretrain", corpus, *MICRO, "--steps", 2)
    (line,) = (line for line in figures[-1].axes[0].lines if "unigram" in line.get_label())
    assert list(line.get_ydata()) == [result["unigram_loss"]] * 2


def test_a_trailing_space_does_not_change_what_is_generated(pretrained):
    greedy = ["--temperature", 0, "--max-new-tokens", 8]
    plain, spaced = (run_json("generate", pretrained, prompt, *greedy) for prompt in ("the cat", "the cat "))
    assert spaced["text"] == plain["text"] == spaced["prompt"] + spaced["continuation"]
    # Here the most likely token is a full stop, but the prompt says that a space comes next.
    assert run_json("generate", pretrained, "the cat is good", *greedy)["continuation"].startswith(".")
    assert not run_json("generate", pretrained, "the cat is good ", *greedy)["continuation"].startswith(".")


def test_overwrite_never_removes_a_file_of_the_corpus(pretrained):
    shutil.copytree(pretrained, "run")
    card = Path("run/README.md").read_text()
    assert "is an input file" in error_of("pretrain", "run/README.md", *MICRO, "--out", "run", "--overwrite")
    assert Path("run/README.md").read_text() == card
