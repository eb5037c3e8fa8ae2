"""Two CPU processes, with dropout off, against one."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import (
    MICRO,
    error_of,
    later_flags_win,
    read_lines,
    run,
    run_json,
    run_python,
    sets,
    stop_at,
    write_task,
)

EXACT = ["--precision", "fp32", *sets(dropout=0)]
DRIVER = Path(__file__).with_name("two_processes.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*words, port, nodes=1, node=0):
    place = ["--nnodes", nodes, "--node-rank", node, "--nproc-per-node", 2 // nodes]
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    return run_python("-m", "torch.distributed.run", *place, *address, *words, env={"ACCELERATE_USE_CPU": None})


def two_nodes(*words):
    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda node: torchrun(*words, port=port, nodes=2, node=node), range(2)))


def write_commands(**commands):
    Path("commands.json").write_text(
        json.dumps({k: (later_flags_win(words), fault) for k, (words, fault) in commands.items()})
    )
    return "commands.json"


def assert_close_runs(first, second):
    for one, other in zip(*(read_lines(f"{out}/metrics.jsonl") for out in (first, second)), strict=True):
        assert (one["lr"], one["tokens"]) == (other["lr"], other["tokens"])
        assert one["loss"] == pytest.approx(other["loss"], abs=1e-4)
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in (first, second)), atol=2e-4, rtol=0)


def test_two_processes_equal_one(corpus, pretrained, monkeypatch):
    pretrain = ["pretrain", corpus, *MICRO, *EXACT, "--steps", 10, "--batch-size", 7, "--json"]
    # 9 examples in batches of 4: the last batch has none for the second process.
    files = [
        "--train",
        write_task("train.csv", "multiple-choice", 9),
        "--dev",
        write_task("dev.csv", "multiple-choice", 11, 1),
    ]
    finetune = ["finetune", *files, "--model", pretrained, *EXACT, *sets(head_dropout=0), "--batch-size", 4, "--json"]
    finetune += ["--steps", 9, *sets(epsilon=1e-5)]  # or Adam blows up the rounding in gradients that should be 0
    text = ["eval", pretrained, "--text", corpus, "--precision", "fp32", "--json"]
    alone = {
        name: json.loads(run(*words, "--out", name).stdout) for name, words in (("lm", pretrain), ("task", finetune))
    }
    with monkeypatch.context() as patch:
        stop_at(patch, 4)
        run(*pretrain, "--out", "one-then-two", status=130)

    # The default method as a large model gets it, with frozen layers and LoRA, in folds.
    folds = ["finetune", "--train", write_task("few.csv", "classification", 20), "--model", pretrained, *EXACT]
    folds += ["--folds", 2, "--steps", 2, "--lora", 2, *sets(freeze_layers=1, merge_lora=True, epsilon=1e-5)]
    run(*folds, "--out", "folds")

    commands = write_commands(
        folds=([*folds, "--out", "folds2"], None),
        lm=([*pretrain, "--out", "lm2"], None),
        task=([*finetune, "--out", "task2"], None),
        score=(["eval", "task", "--precision", "fp32", "--json"], None),
        text=(text, None),
        memory=([*pretrain, "--out", "tight"], "memory"),
        resumed=([*pretrain, "--out", "one-then-two"], None),
        stopped=([*pretrain, "--out", "two-then-one"], "SIGTERM"),
    )
    finished = torchrun(DRIVER, commands, port=free_port())
    assert finished.returncode == 0, finished.stderr
    assert Path("ddp.0").exists() and Path("ddp.1").exists()
    assert "2 processes" in finished.stderr and "Resuming from step 4 " in finished.stderr
    assert "Resuming from step 4 " in run(*pretrain, "--out", "two-then-one").stderr

    for folder in ("lm2", "tight", "one-then-two", "two-then-one"):
        assert_close_runs("lm", folder)
    assert_close_runs("task", "task2")
    together = {name: json.loads(Path(f"{name}.0.out").read_text()) for name in ("lm", "score", "text")}
    assert together["lm"]["val_loss"] == pytest.approx(alone["lm"]["val_loss"], abs=1e-4)
    assert (together["score"]["examples"], together["score"]["metrics"]) == (11, alone["task"]["metrics"])
    assert together["text"]["metrics"] == pytest.approx(json.loads(run(*text).stdout)["metrics"], rel=1e-5)
    one, two = ([row["confidence"] for row in read_lines(f"{name}/scores-dev.jsonl")] for name in ("task", "task2"))
    assert len(two) == 11 and two == pytest.approx(one, abs=1e-4)
    one, two = ([row["confidence"] for row in read_lines(f"{name}/scores-dev.jsonl")] for name in ("folds", "folds2"))
    assert len(two) == 20 and two == pytest.approx(one, abs=1e-3)
    assert read_lines("folds2/examples.jsonl") == read_lines("folds/examples.jsonl")
    assert not any(path.read_text() for path in Path().glob("*.1.out"))


def test_two_nodes_finish_a_run_and_nothing_hangs_when_one_of_them_dies(corpus):
    whole = ["pretrain", corpus, *MICRO, "--steps", 5, "--out", "whole", "--json"]
    killed = ["pretrain", corpus, *MICRO, "--steps", 10, "--save-every", 2]
    survivor, _ = two_nodes(DRIVER, write_commands(whole=(whole, None), killed=(killed, "SIGKILL")))
    assert "Another process of this run has died" in survivor.stderr
    assert json.loads(Path("whole.0.out").read_text())["tokens"] == 5 * 8 * 48 and not Path("whole.1.out").read_text()
    assert json.loads(Path("whole/run.json").read_text())["hardware"]["processes"] == 2
    assert run_json(*killed)["steps"] == 10


@pytest.mark.parametrize("plugin", ["FSDP", "DEEPSPEED"])
def test_an_unsupported_accelerate_config_is_refused(plugin, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{plugin}", "true")
    assert f"asks for {plugin}" in error_of("pretrain", "--preset", "tiny")


def test_a_process_that_mpi_started_works_alone(corpus, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setattr("torch.distributed.init_process_group", None)
    assert run_json("pretrain", corpus, *MICRO, "--steps", 1)["tokens"] == 8 * 48
