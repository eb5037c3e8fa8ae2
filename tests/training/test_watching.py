"""An unfinished run can be looked at and used, and neither changes it."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import MICRO, error_of, read_lines, run, run_json, stop_at, weights_of, write_task


@pytest.fixture
def pretrain(corpus, monkeypatch):
    command = ["pretrain", corpus, *MICRO, "--steps", 12, "--out", "lm"]
    with monkeypatch.context() as patch:
        stop_at(patch, 6)
        run(*command, "--save-every", 4, status=130)
    return command


def test_commands_take_the_newest_intact_checkpoint_and_say_which(pretrain):
    Path("text.txt").write_text("the cat is good.")
    for command in (
        ["generate", "lm", "the"],
        ["eval", "lm", "--text", "text.txt"],
        ["export", "lm", "--out", "stock"],
    ):
        assert "2,304 tokens), unfinished, as it was at step 6" in run(*command).stderr
    newest = Path("lm/checkpoints/step-00000006/model.safetensors")
    newest.write_bytes(newest.read_bytes()[:-4] + b"1234")
    assert "at step 4" in run("generate", "lm", "the").stderr and newest.exists()
    shutil.rmtree("lm/checkpoints")
    assert "no checkpoint to use yet" in error_of("generate", "lm", "the")


@pytest.mark.parametrize("lora", [[], ["--lora", 2]], ids=["full", "lora"])
def test_a_run_from_a_checkpoint_resumes_after_that_is_gone(pretrain, lora, monkeypatch):
    command = ["finetune", "--train", write_task("a.csv", "classification", 40), "--model", "lm", *lora, "--steps", 6]
    run(*command, "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        run(*command, status=130)
    assert "at step 3" in run("predict", "runs/a", "a.csv", "--out", "out.csv").stderr
    assert run_json("eval", "runs/a")["examples"] == 4
    run(*pretrain)
    said = run(*command).stderr
    assert "as it was at step 6" in said and "Resuming from step 3 " in said
    assert weights_of("runs/a") == weights_of("unbroken") and "already finished" in run(*command).stderr
    assert run_json("eval", "runs/a")["metrics"] == run_json(*command)["metrics"]
    run(*command, "--overwrite")
    assert weights_of("runs/a") != weights_of("unbroken")


def test_another_run_in_the_same_folder_starts_from_the_newest_weights(pretrain, monkeypatch):
    command = ["finetune", "--train", write_task("a.csv", "classification", 40), "--model", "lm", "--steps", 2]
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*command, status=130)
    run(*pretrain)
    assert "unfinished" not in run(*command, "--seed", 1, "--overwrite").stderr


def test_losses_samples_and_the_picture_come_as_it_goes_and_change_nothing(corpus, monkeypatch):
    command = ["pretrain", corpus, *MICRO, "--steps", 4]
    run(*command, "--out", "unwatched")
    monkeypatch.setattr("gptcli.training.run._SECONDS_BETWEEN_SHOWING", 0)
    monkeypatch.setattr("gptcli.training.run._SHARE_FOR_SHOWING", 1e9)
    drawn = []
    monkeypatch.setattr("gptcli.training.run.draw_losses", lambda log, _, path: drawn.append(len(log)) or path.touch())
    said = run(*command, "--out", "watched").stderr
    assert (
        len(re.findall(r"loss \d\.\d+ on part of the held-out text\. Sample: \S", said)) == 3
        and drawn == sorted(set(drawn)) != drawn[-1:]
    )
    assert weights_of("watched") == weights_of("unwatched")
    assert read_lines("watched/metrics.jsonl") == read_lines("unwatched/metrics.jsonl")


def test_watching_keeps_to_its_share_of_the_time(corpus, monkeypatch):
    from gptcli.training.recovery import Recovery

    clock, update = {"training": 0.0, "looking": 0.0}, Recovery.update
    monkeypatch.setattr("gptcli.training.run.monotonic", lambda: sum(clock.values()))
    monkeypatch.setattr(
        Recovery, "update", lambda *given: clock.update(training=clock["training"] + 60) or update(*given)
    )
    looks = "gptcli.jobs.pretrain.HeldOutText.show"
    monkeypatch.setattr(looks, lambda *given: clock.update(looking=clock["looking"] + 5) or [])
    run("pretrain", corpus, *MICRO, "--steps", 60)
    assert 0.01 < clock["looking"] / clock["training"] < 0.02
