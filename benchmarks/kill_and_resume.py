"""Send signals to runs at random moments, and check that each ends with the weights and scores of an unbroken one.

    python benchmarks/kill_and_resume.py [--signals 200]

A moment is drawn from the whole of an unbroken run's time, from start-up to the last file. Most commands are forked
from a process that has done the imports, which would else be nearly all of the time; one in twenty starts afresh.
Every other run takes a checkpoint after each update, so that many signals land in a save.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.synchronize import Event
from pathlib import Path

from processes import GPTCLI

SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
SHAPE = "--preset tiny --set width=32 --set context=32 --set vocab_size=300"
COMMANDS = {
    "pretrain": f"pretrain corpus.txt {SHAPE} --steps 40",
    "finetune": "finetune --train task.csv --model lm --batch-size 8 --steps 30 --keep-best",
    "finetune with LoRA": "finetune --train task.csv --model lm --batch-size 8 --steps 30 --keep-best --lora 2",
    "ablate": f"ablate study.yaml --corpus corpus.txt {SHAPE} --steps 6",
}
STUDY = "tasks: [task.csv]\nvary: {lm_coef: [0, 0.5]}\n"
IMPORTS = ["gptcli.api", "gptcli.cli.app", "sklearn.metrics", "matplotlib.figure", "torch._dynamo", "peft"]


def child(words: list[str], afresh: bool, cache: str, started: Event) -> None:
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["GPTCLI_CACHE"] = cache
    for number in (signal.SIGHUP, signal.SIGINT):  # as in a new process, even if this benchmark runs under nohup
        signal.signal(number, signal.SIG_DFL)
    started.set()
    if afresh:
        os.execv(GPTCLI[0], [*GPTCLI, *words])
    from gptcli.cli.app import main

    sys.argv = ["gptcli", *words]
    main()


def attempt(words: list[str], out: str, number: int = 0, delay: float | None = None, afresh: bool = False) -> bool:
    """Run a command, and send it a signal after `delay`. Tell whether it was still running then."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    started = context.Event()
    process = context.Process(target=child, args=([*words, "--out", out], afresh, f"{out}-cache", started))
    process.start()
    started.wait()
    process.join(delay)
    if was_running := process.is_alive():
        os.kill(process.pid, number)
        process.join(120)
    if process.exitcode not in (0, *[-number, 128 + number] * was_running):
        sys.exit(f"Status {process.exitcode} after signal {number}:\n{Path('log.txt').read_text()}")
    return was_running


def outcome(out: str) -> dict[str, object]:
    """Return the weights, logs, predictions and scores of every run in a folder."""
    found: dict[str, object] = {}
    for path in sorted(Path(out).rglob("*")):
        name = str(path.relative_to(out))
        if path.suffix in (".safetensors", ".jsonl") and ".partial." not in name:
            found[name] = path.read_bytes()
        elif path.name == "run.json":
            found[name] = [json.loads(path.read_text())["result"].get(key) for key in ("metrics", "val_loss")]
    return found


def write_inputs(rng: random.Random) -> None:
    def sentence(is_good: bool) -> str:
        return f"the {rng.choice(['cat', 'mill', 'road'])} is {rng.choice(['kind', 'fine'] if is_good else ['grim'])}."

    Path("corpus.txt").write_text(" ".join(sentence(rng.random() < 0.5) for _ in range(2000)))
    Path("task.csv").write_text("text,label\n" + "".join(f"{n} {sentence(n % 2 == 0)},{n % 2}\n" for n in range(60)))
    Path("study.yaml").write_text(STUDY)
    attempt(COMMANDS["pretrain"].split(), "lm")


def remove(out: str) -> None:
    for folder in (out, f"{out}-cache"):
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--signals", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    rng, wrong = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(rng)
        for name in options.commands:
            words, began = [*COMMANDS[name].split(), "--device", "cpu"], time.perf_counter()
            attempt(words, "unbroken")
            seconds, expected = time.perf_counter() - began, outcome("unbroken")
            sent, runs, equal = Counter[str](), 0, 0
            while sent.total() < options.signals / len(options.commands):
                saving = ["--save-every", "1"] * (runs % 2)
                while sent.total() < options.signals / len(options.commands):
                    number = SIGNALS[sent.total() % len(SIGNALS)]
                    if not attempt(words + saving, "broken", number, rng.uniform(0, seconds), rng.random() < 0.05):
                        break
                    sent[number.name] += 1
                else:
                    attempt(words, "broken")
                runs, equal = runs + 1, equal + (outcome("broken") == expected)
                remove("broken")
            remove("unbroken")
            wrong += runs - equal
            print(f"{name}: {dict(sent)}; {equal} of {runs} runs equal the unbroken one, bit for bit.", flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
