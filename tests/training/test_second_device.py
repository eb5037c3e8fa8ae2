"""The main commands on a device that is not the CPU, so that a tensor left behind fails here and not on a GPU."""

from pathlib import Path

import pytest

from tests import second_device
from tests.model.test_decoders import save_decoder
from tests.support import MICRO, prose, run, run_json, sets, start, write_task


def _main_commands():
    from gptcli.training import loop
    from gptcli.training import run as runs

    second_device.install()
    runs.draw_losses = lambda entries, title, path: path.touch()
    update, waits = loop.Trainer.update, set()

    def counted_update(*given, **named):
        before = second_device.reads.total()
        made = update(*given, **named)
        waits.add(second_device.reads.total() - before)
        return made

    loop.Trainer.update = counted_update
    Path("text.txt").write_text(prose(30))
    save_decoder("llama")
    brief = ["--steps", 2, "--batch-size", 4, *sets(micro_batch_tokens=64)]
    said = run("pretrain", "text.txt", *MICRO, *brief, *sets(optimizer="muon"), "--out", "own").stderr
    assert f"on {second_device.NAME} in" in said
    for kind, model, flags in [
        ("multiple-choice", "own", ["--keep-best"]),
        ("similarity", "own", ["--method", "paper", *sets(class_weight="balanced")]),
        ("classification", "stock", ["--method", "prompt", "--lora", 2, *sets(freeze_layers=1, dropout=0)]),
    ]:
        run("finetune", "--train", write_task(f"{kind}.csv", kind, 12), "--model", model, *brief, *flags)
        run("predict", f"runs/{kind}", f"{kind}.csv", "--out", f"{kind}.jsonl")
    run("generate", "stock", "the cat", "--max-new-tokens", 3)
    there, here = (run_json("eval", "own", "--text", "text.txt", "--device", name) for name in ("auto", "cpu"))
    assert there["metrics"] == pytest.approx(here["metrics"], rel=0.01)
    assert waits == {1}


def test_the_main_commands_leave_no_tensor_on_the_cpu_and_an_update_waits_once():
    process = start("--version", before=_main_commands)
    process.join()
    assert process.exitcode == 0, Path("log.txt").read_text()
