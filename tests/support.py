"""Ways to run the command line, and invented text and tasks that a very small model can learn."""

import csv
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from gptcli.cli.app import app

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
GOOD, BAD = ["good", "fine", "kind"], ["bad", "poor", "grim"]
THINGS = ["cat", "dog", "boat", "mill", "road", "song"]


def sets(**settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


MICRO = ["--preset", "tiny", *sets(width=48, context=48, vocab_size=340, batch_size=8)]


def prose(paragraphs, seed=0):
    """A paragraph keeps to one mood, so a language model has reason to learn what the tasks ask about."""
    rng = random.Random(seed)
    moods = [rng.random() < 0.5 for _ in range(paragraphs)]
    return "".join(" ".join(sentence(rng, mood) for _ in range(4)) + "\n" for mood in moods)


def sentence(rng, is_good):
    verb, adjectives = ("is", GOOD) if is_good else ("was", BAD)
    return f"the {rng.choice(THINGS)} {verb} {'very ' * rng.randrange(2)}{rng.choice(adjectives)}."


def nonsense(seed, words=7):
    """Return a text of made-up words, which has nothing in common with that of another seed."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("bcdfgjqxz", k=2)) + rng.choice("aeiou") for _ in range(words))


def task_rows(kind, count, seed=0):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        a, b = rng.random() < 0.5, rng.random() < 0.5
        first, second = sentence(rng, a), sentence(rng, b)
        if kind == "classification":
            rows.append({"text": f"{first} {sentence(rng, a)}", "label": "Good" if a else "Bad"})
        elif kind == "entailment":  # the order matters
            rows.append({"premise": first, "hypothesis": second, "label": "no" if not a else "yes" if b else "maybe"})
        elif kind == "similarity":
            rows.append({"question1": first, "question2": second, "label": int(a and b)})
        elif kind == "regression":
            rows.append({"sentence1": first, "sentence2": second, "score": 100 + 2.5 * (a + b)})
        else:
            right = rng.randrange(3)
            options = {f"option_{letter}": sentence(rng, number == right) for number, letter in enumerate("abc")}
            rows.append({"passage": first, "question": "which is good?", **options, "answer": "ABC"[right]})
    return rows


def unseen_rows(count, seed=0):
    """Return classification rows of three sentences, which none of `task_rows` is."""
    rng = random.Random(seed)
    rows = task_rows("classification", count, seed)
    return [row | {"text": f"{row['text']} {sentence(rng, row['label'] == 'Good')}"} for row in rows]


def write_rows(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def write_task(path, kind, count, seed=0):
    return write_rows(path, task_rows(kind, count, seed))


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t" if str(path).endswith(".tsv") else ","))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights_of(folder):
    return next(Path(folder).glob("*.safetensors")).read_bytes()


@cache
def _single_valued_flags(command):
    parameters = getattr(get_command(app).commands.get(command), "params", [])
    return {p.opts[0] for p in parameters if p.opts[0].startswith("--") and not p.multiple and not p.is_flag}


def later_flags_win(words):
    """Let a test override a flag of a shared list such as MICRO. gptcli itself refuses a flag that is given twice."""
    words, seen = [*map(str, words)], set()
    for index in reversed(range(len(words) - 1)):
        flag = words[index]
        key = words[index + 1].partition("=")[0] if flag == "--set" else flag
        if key in seen and flag.startswith("--"):
            del words[index : index + 2]
        elif flag == "--set" or flag in _single_valued_flags(words[0]):
            seen.add(key)
    return words


def run(*words, status=0):
    result = CliRunner().invoke(app, [*later_flags_win(words), *["--debug"] * (status == 0 and words[0] != "recipes")])
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert result.exit_code == status, result.output
    return result


def run_json(*words):
    return json.loads(run(*words, "--json").stdout)


def error_of(*words, status=2):
    stderr = run(*words, status=status).stderr
    assert "Traceback" not in stderr and "--debug" not in stderr
    return stderr[stderr.index("Error: ") :]


def run_python(*words, env=None, timeout=120):
    """Run in a process of its own, as a user would. A value of None in `env` removes that variable."""
    variables = {key: value for key, value in (os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})).items() if value}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", timeout=timeout)


def start(*words, log="log.txt", before=None):
    """Start a command that can be killed. It is forked from a process that has done the imports, to save seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gptcli.api", "sklearn.metrics", "matplotlib.figure", "torch._dynamo", "peft"])
    process = context.Process(target=_child, args=(later_flags_win(words), str(Path(log).resolve()), before))
    process.start()
    return process


def _child(words, log, before):
    sys.stdout = sys.stderr = Path(log).open("a", buffering=1)  # noqa: SIM115
    if before:
        before()
    app(words)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def logged_steps(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def stop_at(monkeypatch, step):
    """Send this process a Ctrl-C during the given update."""
    from gptcli.training.recovery import Recovery

    update = Recovery.update

    def update_then_interrupt(self, *given):
        made = update(self, *given)
        if self.state.step == step:
            signal.raise_signal(signal.SIGINT)
        return made

    monkeypatch.setattr(Recovery, "update", update_then_interrupt)
