"""Kill a run at random moments, and check that it ends with the weights of an unbroken one.

    python benchmarks/kill_and_resume.py [--kills 50]

A checkpoint is taken after every update, so that many kills land in the middle of a save. One in ten lands in start-up.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import GPTCLI, measure

STEPS_PER_KILL = 12


def kill_once(command: list[str], rng: random.Random, start_up_seconds: float, update_seconds: float) -> None:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        if rng.random() < 0.1:
            time.sleep(rng.uniform(0, start_up_seconds))
        else:
            next((line for line in process.stderr if line.startswith("Training for")), None)
            time.sleep(rng.uniform(0, STEPS_PER_KILL * update_seconds))
        if process.poll() is not None:
            sys.exit(f"The run ended by itself, with status {process.returncode}: {process.stderr.read()}")
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, steps = random.Random(options.seed), options.kills * STEPS_PER_KILL
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken, corpus = (Path(folder, name) for name in ("unbroken", "broken", "corpus.txt"))
        corpus.write_text(measure(sys.executable, "-c", "import pydoc_data.topics as t; print(ascii(t.topics))").output)
        command = [*GPTCLI, "pretrain", str(corpus), "--preset", "tiny", "--steps", str(steps), "--device", "cpu"]
        start_up = measure(*command, "--steps", 1, "--out", unbroken).seconds
        update = (measure(*command, "--out", unbroken, "--overwrite").seconds - start_up) / steps
        in_a_save = 0
        for number in range(1, options.kills + 1):
            kill_once([*command, "--save-every", "1", "--out", str(broken)], rng, start_up / 2, update)
            in_a_save += (broken / "checkpoints/partial").exists()
            newest = max((path.name for path in broken.glob("checkpoints/step-*")), default="none")
            print(f"kill {number}: newest checkpoint {newest}", flush=True)
        measure(*command, "--out", broken)
        files = ("model.safetensors", "metrics.jsonl")
        is_equal = all((unbroken / name).read_bytes() == (broken / name).read_bytes() for name in files)
    print(f"{options.kills} kills over {steps} updates, of which {in_a_save} found a save under way or cut short.")
    print(f"The weights and the log {'equal' if is_equal else 'DIFFER FROM'} the unbroken run's, bit for bit.")
    sys.exit(not is_equal)


if __name__ == "__main__":
    main()
