"""gptcli's real commands against stock Transformers, in turn, several times over. Run nothing beside it.

    python benchmarks/speed.py --data FOLDER [--rounds 3] [--work small rte] [--peers plain sorted]

A ratio is taken within each round, so that a machine whose speed drifts still gives a fair one.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from processes import GPTCLI, measure

from gptcli.jobs.pretrain import new_config
from gptcli.records import Preset, find_recipe, read_recipe
from gptcli.settings import PretrainSettings, resolve
from gptcli.system.files import read_json
from gptcli.system.hardware import Hardware
from gptcli.training.cost import forward_flops, matmul_flops_per_second

MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Work:
    name: str
    batch_size: int
    cpu_steps: int
    micro_batch: int | None = None  # the peer's; None for pretraining


@dataclass(frozen=True)
class Result:
    speed: float
    peak_bytes: int


WORK = [
    Work("small", 16, 16),
    Work("paper", 4, 4),
    Work("sst2", 32, 8, 8),
    Work("rte", 32, 4, 8),
    Work("mrpc", 32, 4, 8),
    Work("story_cloze", 32, 4, 8),
    Work("race", 4, 4, 1),  # the peer needs minutes of CPU for one batch of 32
]
NAMES = [*(work.name for work in WORK), "predict"]
PEERS = {"plain": [], "allocator": ["--allocator"], "sorted": ["--sort"], "compiled": ["--compile"]}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.env = options, dict(os.environ)  # before Hardware adds gptcli's own settings to it
        self.hardware = Hardware(options.device, options.precision)
        self.device = self.hardware.device.type

    def steps(self, work: Work) -> int:
        if self.device != "cpu":
            return 40
        return work.cpu_steps if self.hardware.precision == "bf16" else max(work.cpu_steps // 2, 3)

    def ours(self, work: Work) -> Result:
        if work.micro_batch is None:
            command = ["pretrain", self.options.corpus, "--preset", work.name, "--set", "val_share=0.0001"]
        else:
            command = ["finetune", "--task", work.name, "--data", self.options.data, "--model", MODEL]
            command += ["--max-examples", self.steps(work) * work.batch_size]
            command += ["--set", "keep_best=false", "--set", "also_score=null"]
        command += ["--steps", self.steps(work), "--batch-size", work.batch_size, "--set", "save_weights=false"]
        command += ["--device", self.device, "--precision", self.options.precision]
        with tempfile.TemporaryDirectory() as out:
            run = measure(*GPTCLI, *command, "--out", out, "--json", env=self.env)
            gpu_bytes = read_json(Path(out, "run.json")).get("peak_gpu_bytes")
        result = json.loads(run.output)
        return Result(result.get("tokens_per_second") or result["examples_per_second"], gpu_bytes or run.peak_bytes)

    def peer(self, work: Work, model_class: str, precision: str, variant: str, steps: int | None = None) -> Result:
        command = [sys.executable, Path(__file__).with_name("peer.py"), *PEERS[variant], "--device", self.device]
        command += ["--steps", steps or self.steps(work), "--batch-size", work.batch_size, "--precision", precision]
        if work.micro_batch is None:
            command += ["--preset", work.name, "--model-class", model_class]
        else:
            command += ["--task", work.name, "--data", self.options.data]
            command += ["--model", MODEL, "--micro-batch", work.micro_batch]
        env = self.env | {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default, which is the faster on a quiet machine
        run = measure(*command, env=env | ({"THP_MEM_ALLOC_ENABLE": "1"} if variant == "allocator" else {}))
        result = json.loads(run.output)
        return Result(result["speed"], result["peak_gpu_bytes"] or run.peak_bytes)

    def scoring(self) -> list[tuple[Result, Result]]:
        """Time `predict` and a stock pipeline on the same model and texts, without their loading."""
        with tempfile.TemporaryDirectory() as folder:
            command = ["finetune", "--task", "sst2", "--data", self.options.data, "--model", MODEL, "--steps", 1]
            measure(*GPTCLI, *command, "--max-examples", 8, "--out", f"{folder}/run")
            measure(*GPTCLI, "export", f"{folder}/run", "--out", f"{folder}/stock")

            def side(name: str) -> Result:
                script = [sys.executable, Path(__file__).with_name("scoring.py"), f"{folder}/{name}", self.options.data]
                run = measure(*script, self.device, self.hardware.precision, env=self.env)
                return Result(float(run.output), run.peak_bytes)

            return [(side("run"), side("stock")) for _ in range(self.options.rounds)]

    def fastest_peer(self) -> tuple[str, str]:
        precisions = ["fp32", "bf16"] if self.hardware.precision == "bf16" else ["fp32"]
        forms = [(name, precision) for name in ("OpenAIGPT", "GPT2") for precision in precisions]
        speeds = {form: self.peer(WORK[0], *form, "plain", steps=3).speed for form in forms}
        print("Peer on small, tokens/s:", ", ".join(f"{' '.join(form)} {speed:,.0f}" for form, speed in speeds.items()))
        return max(speeds, key=speeds.__getitem__)

    def share_of_peak(self, work: Work, speed: float, peak: float) -> str:
        if work.micro_batch is not None:
            return ""
        settings, _ = resolve(PretrainSettings, read_recipe(Preset, find_recipe("preset", work.name)).settings)
        return (
            f"{3 * speed * forward_flops(new_config(settings, settings.vocab_size), settings.context, True) / peak:.0%}"
        )


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds the tasks' files")
    parser.add_argument(
        "--corpus", type=Path, help="enough text to fill a 40,478-token vocabulary; default DATA/novels"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    options.corpus = options.corpus or options.data / "novels"
    if not options.corpus.exists():
        parser.error(
            f"{options.corpus} does not exist: give --data and --corpus (make bench DATA=… BENCH='--corpus …')"
        )
    bench = Bench(options)
    print(bench.hardware.describe())
    form, peak, rows = bench.fastest_peer(), 0.0, []
    for work in (work for work in WORK if work.name in options.work):
        unfit = ["allocator"] * (work.name != "small") + ["sorted"] * (work.micro_batch in (None, 1))
        results: dict[str, list[Result]] = {name: [] for name in ("gptcli", *options.peers) if name not in unfit}
        for _ in range(options.rounds):
            peak = max(peak, matmul_flops_per_second(bench.hardware))
            for name, found in results.items():
                found.append(bench.ours(work) if name == "gptcli" else bench.peer(work, *form, name))
                print(f"{work.name} {name}: {found[-1]}", file=sys.stderr, flush=True)
        rows += [(work, name, found, results["gptcli"]) for name, found in results.items()]
    if "predict" in options.work:
        ours, theirs = map(list, zip(*bench.scoring(), strict=True))
        rows += [(Work("predict", 0, 0, 1), name, found, ours) for name, found in (("gptcli", ours), ("plain", theirs))]

    print(
        f"Peer: {' in '.join(form)}. Matrix-multiply peak: {peak / 1e9:,.0f} GFLOP/s.",
        f"Median (range) of {options.rounds} rounds.\n",
    )
    print("| Work | Side | Tokens or examples/s | gptcli is this many times faster | Peak memory, GB | Share of peak |")
    print("|---|---|--:|--:|--:|--:|")
    for work, name, found, ours in rows:
        speeds = [result.speed for result in found]
        ratios = [mine.speed / speed for mine, speed in zip(ours, speeds, strict=True)]
        cells = [
            work.name,
            name if name == "gptcli" else f"peer, {name}",
            spread(speeds, ".2f" if work.micro_batch else ",.0f"),
            "" if name == "gptcli" else spread(ratios, ".2f"),
            f"{statistics.median(result.peak_bytes for result in found) / 1e9:.2f}",
            bench.share_of_peak(work, statistics.median(speeds), peak),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
