"""Each promise of docs/scale.md, tested by causing the fault."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gptcli import api
from gptcli.model import GptcliForCausalLM
from gptcli.runs import checkpoints
from tests.support import (
    MICRO,
    ROOT,
    error_of,
    logged_steps,
    prose,
    read_lines,
    run,
    run_json,
    run_python,
    sets,
    start,
    stop_at,
    wait_for,
    weights_of,
    write_task,
)

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


TEXT = prose(120)  # about 8 updates to an epoch


@pytest.fixture
def pretrain():
    """Long enough for a signal from another process to find it still running."""
    Path("text.txt").write_text(TEXT)
    return ["pretrain", "text.txt", *MICRO, "--steps", 60]


@pytest.fixture
def brief(pretrain):
    return [*pretrain, "--steps", 12]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """What `pretrain` leaves if nothing goes wrong."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "text.txt").write_text(TEXT)
    run("pretrain", folder / "text.txt", *MICRO, "--steps", 60, "--out", folder / "run")
    return folder / "run"


@pytest.fixture(params=["pretrain", "pretrain with muon", "finetune", "finetune with lora"])
def command(request, pretrain, pretrained):
    if "finetune" in request.param:
        file = write_task("task.csv", "multiple-choice", 40)  # 8 updates to an epoch
        lora = ["--lora", 2] * ("lora" in request.param)
        return ["finetune", "--train", file, "--model", pretrained, *lora, "--batch-size", 5, "--keep-best"]
    return pretrain + sets(optimizer="muon") * ("muon" in request.param)


def heed_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def assert_equal_runs(first, second):
    assert weights_of(first) == weights_of(second)
    assert read_lines(f"{first}/metrics.jsonl") == read_lines(f"{second}/metrics.jsonl")
    assert not Path(second, "checkpoints").exists()


@posix_only
def test_a_run_killed_at_random_moments_ends_with_the_weights_of_an_unbroken_one(command):
    command = [*command, "--steps", 32]
    run(*command, "--out", "unbroken")
    rng = random.Random(0)
    for step in (1, 8, 17):
        process = start(*command, "--out", "broken", "--save-every", 1)  # so that many kills land in a save
        wait_for(lambda step=step: logged_steps("broken") >= step)
        time.sleep(0.02 * rng.random())
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert "Resuming from step" in run(*command, "--out", "broken").stderr
    assert_equal_runs("unbroken", "broken")


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_first(pretrain, unbroken, name):
    number = getattr(signal, name)
    process = start(*pretrain, "--out", "stopped", before=heed_hangups)
    wait_for(lambda: logged_steps("stopped") >= 12)
    os.kill(process.pid, number)
    process.join()
    reached = logged_steps("stopped")
    assert process.exitcode == 128 + number and f"step {reached} of 60 saved" in Path("log.txt").read_text()
    assert Path("log.txt").read_text().endswith("gptcli resume stopped\n")
    assert f"Resuming from step {reached} " in run(*pretrain, "--out", "stopped").stderr
    assert_equal_runs(unbroken, "stopped")


def test_a_resume_reuses_the_recorded_budget_and_needs_neither_the_cache_nor_the_old_path(brief, monkeypatch):
    run(*brief, *sets(micro_batch_tokens=100), "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 5)
        run(*brief, *sets(micro_batch_tokens=100), "--out", "stopped", status=130)
    shutil.move("stopped", "moved")
    monkeypatch.setenv("GPTCLI_CACHE", "empty-cache")
    monkeypatch.setattr("gptcli.jobs.pretrain.learn_tokenizer", None)
    run(*brief, "--out", "moved")
    assert_equal_runs("unbroken", "moved")


def test_resume_names_a_changed_corpus_and_goes_on_once_it_is_restored(brief, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*brief, "--out", "stopped", status=130)
    corpus = Path(brief[1])
    corpus.write_text(TEXT + "One more line.")
    refusal = error_of("resume", "stopped")
    assert "the corpus has changed" in refusal and "Restore it" in refusal and "--" not in refusal
    corpus.write_text(TEXT)
    assert "Resuming from step 1 " in run("resume", "stopped").stderr


def test_minutes_fix_the_steps_once(pretrain, monkeypatch):
    command = [*pretrain[:-2], "--minutes", 0.004]
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*command, status=130)
    steps = json.loads(Path("runs/pretrain/run.json").read_text())["steps"]
    monkeypatch.setattr("gptcli.training.run.time_an_update", None)
    assert run_json(*command)["steps"] == steps
    run(*pretrain[:-2], "--steps", steps, "--out", "by-steps")  # timing the speed left no trace
    assert_equal_runs("by-steps", "runs/pretrain")


def test_checkpoints_are_taken_by_the_clock(pretrain, monkeypatch):
    saved = []
    monkeypatch.setattr(checkpoints.Checkpoints, "save", lambda self, state, parts: saved.append(state.step))
    run(*pretrain, "--steps", 3, *sets(save_minutes=1e-9))
    assert saved == [1, 2, 3]


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(brief, monkeypatch, file):
    run(*brief, "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 10)
        run(*brief, "--save-every", 4, "--out", "damaged", status=130)
    path = Path("damaged/checkpoints/step-00000010", file)
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"step": 10', b'"step": 11') if "json" in file else content[:-9] + b"\x01" * 9)
    messages = run(*brief, "--out", "damaged").stderr
    assert "step-00000010 is damaged" in messages and "Resuming from step 8 " in messages
    assert_equal_runs("unbroken", "damaged")


def allow_only_small_files():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@posix_only
def test_a_full_disk_leaves_an_intact_checkpoint(brief, monkeypatch):
    run(*brief, "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 4)
        run(*brief, "--out", "full", status=130)
    for flags, words in ((["--save-every", 6], "step-00000004 is intact"), ([], "Free some disk space")):
        process = start(*brief, "--out", "full", *flags, before=allow_only_small_files)
        process.join()
        assert process.exitcode == 1 and words in Path("log.txt").read_text().splitlines()[-1]
    assert "Resuming from step 4 " in run(*brief, "--out", "full").stderr
    assert_equal_runs("unbroken", "full")


def replace_losses(monkeypatch, change):
    plain = GptcliForCausalLM.forward

    def forward(self, flat):
        is_the_runs = self.training and self.config.n_embd == 48  # and not the small model that checks the kernels
        return {"loss": change(plain(self, flat=flat)["loss"], flat)} if is_the_runs else plain(self, flat=flat)

    monkeypatch.setattr(GptcliForCausalLM, "forward", forward)


def test_running_out_of_memory_shrinks_the_micro_batch_and_keeps_the_batch(pretrain, monkeypatch):
    command = [*pretrain, "--steps", 5, "--precision", "fp32", *sets(dropout=0)]
    run(*command, "--out", "roomy")

    def fail_late(losses, batch):
        if len(batch.flat.tokens) > 100:
            losses.backward()  # so that there is a half-made gradient to throw away
            torch.empty(2**60, dtype=torch.uint8)
        return losses

    replace_losses(monkeypatch, fail_late)
    assert "Out of memory: redoing step 1" in run(*command, "--out", "tight").stderr
    torch.testing.assert_close(
        load_file("tight/model.safetensors"), load_file("roomy/model.safetensors"), atol=1e-4, rtol=0
    )
    assert json.loads(Path("tight/run.json").read_text())["execution"]["micro_batch_tokens"] == 96


def test_an_example_that_cannot_fit_is_told_about_gradient_checkpointing(brief, monkeypatch):
    with monkeypatch.context() as patch:
        replace_losses(patch, lambda losses, batch: torch.empty(2**60, dtype=torch.uint8))
        assert "--gradient-checkpointing" in error_of(*brief, status=1)
    assert run_json(*brief, "--gradient-checkpointing")["steps"] == 12


@pytest.mark.parametrize(("first_bad", "stops_at"), [(8, 27), (28, 30)])
def test_a_lasting_non_finite_loss_stops_the_run_and_is_never_saved(pretrain, monkeypatch, first_bad, stops_at):
    calls = iter(range(1, 99))
    replace_losses(monkeypatch, lambda losses, batch: losses * (torch.nan if next(calls) >= first_bad else 1))
    message = error_of(*pretrain, "--steps", 30, "--save-every", 1, "--out", "run", status=1)
    assert f"since step {first_bad}," in message and f"at step {stops_at}." in message
    assert not Path("run/model.safetensors").exists()
    assert max(path.name for path in Path("run/checkpoints").iterdir()) == f"step-{first_bad - 1:08d}"


def test_a_rate_that_ruins_the_weights_saves_none(pretrain):
    assert "step" in error_of(*pretrain, "--lr", 1e30, "--steps", 2, "--out", "run", status=1)
    assert not Path("run/model.safetensors").exists()


def test_fp16_overflows_are_skipped_and_counted(pretrain, monkeypatch):
    monkeypatch.setattr("gptcli.training.recovery._FIRST_LOSS_SCALE", 2.0**24)
    result = run_json(*pretrain, "--steps", 15, "--precision", "fp16")
    assert 0 < result["skipped_updates"] == read_lines("runs/pretrain/metrics.jsonl")[-1]["skipped_updates"] < 15


@posix_only
def test_a_second_command_cannot_harm_a_running_one(pretrain):
    process = start(*pretrain, "--out", "run")
    wait_for(lambda: logged_steps("run"))
    os.kill(process.pid, signal.SIGSTOP)
    try:
        assert "in use by another command" in error_of(*pretrain, "--out", "run", "--overwrite")
    finally:
        os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert process.exitcode == 0 and logged_steps("run") == 60


def test_a_resume_with_other_data_or_settings_is_refused_by_name(pretrain, monkeypatch):
    stop_at(monkeypatch, 3)
    run(*pretrain, status=130)
    assert "steps was 60 and is now 70" in error_of(*pretrain, "--steps", 70)
    assert "layers was 2 and is now 1" in error_of(*pretrain, *sets(layers=1))
    assert "is unfinished" in error_of("ablate", "--tasks", "docstrings")
    Path("text.txt").write_text(prose(120, seed=1))
    assert "the corpus has changed" in error_of(*pretrain)
    assert Path("runs/pretrain/checkpoints/step-00000003").exists()


def test_a_resume_from_other_starting_weights_is_refused(pretrained, classifier):
    command = ["finetune", "--train", write_task("task.csv", "classification", 30), "--steps", 1]
    run(*command, "--model", pretrained)
    assert "the starting model has changed" in error_of(*command, "--model", classifier)


def test_the_same_command_resumes_even_with_overwrite(brief, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 6)
        run(*brief, "--overwrite", status=130)
    assert "Resuming from step 6 " in run(*brief, "--overwrite").stderr


def test_python_resumes_a_run_from_its_folder(pretrain, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        run(*pretrain, "--steps", 4, "--out", "run", status=130)
    with pytest.raises(api.UsageError, match="cannot take lr"):
        api.resume("run", lr=0.1)
    assert api.resume("run", device="cpu").steps == logged_steps("run") == 4


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(pretrain, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        patch.setattr(checkpoints, "CHECKPOINT_FORMAT_VERSION", 2)
        run(*pretrain, status=130)
    assert "needs a newer gptcli" in error_of(*pretrain)
    assert Path("runs/pretrain/checkpoints/step-00000003").exists()


@posix_only
def test_a_run_under_nohup_carries_on(pretrain):
    process = start(*pretrain, "--out", "run", before=ignore_hangups)
    wait_for(lambda: logged_steps("run"))
    os.kill(process.pid, signal.SIGHUP)
    process.join()
    assert process.exitcode == 0 and logged_steps("run") == 60


@pytest.mark.parametrize("during", ["training.held_out.window_losses", "training.run.save_model"])
def test_a_signal_during_the_last_scoring_or_saving_loses_no_update(pretrain, during, monkeypatch):
    command = [*pretrain, "--steps", 5]
    run(*command, "--out", "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(f"gptcli.{during}", lambda *given: signal.raise_signal(signal.SIGTERM))
        run(*command, "--out", "stopped", status=128 + signal.SIGTERM)
    assert "Resuming from step 5 of 5" in run(*command, "--out", "stopped").stderr
    assert_equal_runs("unbroken", "stopped")


@posix_only
def test_a_closed_pipe_ends_nothing(pretrain):
    command = [sys.executable, "-m", "gptcli", *map(str, pretrain[:-2]), "--steps", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and Path("runs/pretrain/model.safetensors").exists()


def cap_memory_and_time():
    import resource

    import psutil

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


ALIASES = "settings:\n  a0: &a0 [1, 1]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.skipif(sys.platform != "linux", reason="needs limits that the system enforces")
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (sets(layers=2_000_000), "layers"),
        (sets(vocab_size=10**13), "vocab_size"),
        (sets(threads=100_000), "threads"),
        (sets(batch_size=10**12), "batch_size"),
        (sets(layers=1000, width=65536), "GB here"),
        (sets(backbone="stock", layers=100, width=65536), "GB here"),
        (["--preset", "doubling.yaml"], "aliases"),
        (["--preset", "endless.yaml"], "aliases"),
    ],
)
def test_an_absurd_size_is_refused_at_once(pretrain, flags, words):
    Path("doubling.yaml").write_text(ALIASES)
    Path("endless.yaml").write_text("settings: &all {lr: *all}")
    process = start(*pretrain, *flags, before=cap_memory_and_time)
    process.join()
    assert process.exitcode == 2 and words in Path("log.txt").read_text()


@posix_only
def test_a_signal_during_an_import_ends_the_process_cleanly():
    Path("slow.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    done = run_python("-c", "from gptcli.system.interrupts import *\nwith stopping_at_once(): import slow")
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
