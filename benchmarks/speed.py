"""gptcli's real commands against tuned stock Transformers, in turn, several times over. Run nothing beside it.

    python benchmarks/speed.py --data FOLDER [--rounds 3] [--work small sst2] [--out FILE]

A ratio is taken within each round, so that a machine whose speed drifts still gives a fair one. After each round,
all that has been measured goes to benchmarks/results/speed.json, from which `make docs` writes its table.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from processes import GPTCLI, measure

from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import TaskData
from gptcli.model import GptcliConfig
from gptcli.system.hardware import Hardware
from gptcli.training.cost import forward_flops, matmul_flops_per_second

HERE = Path(__file__).parent
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
# One of the sizes that `auto` chooses from, fixed so that every round times the same model.
AUTO = "fit_to_minutes=false layers=3 width=160 heads=2 context=128 vocab_size=4096 dropout=0"


@dataclass(frozen=True)
class Work:
    title: str
    batch_size: int
    cpu_steps: int
    preset: str | None = None
    settings: str = ""
    task: str | None = None
    model: str | None = None
    lora: int | None = None


WORK = {
    "small": Work("Pretrain `small`", 16, 6, preset="small"),
    "auto": Work("Pretrain `auto`, 3 layers of width 160", 16, 20, preset="auto", settings=AUTO),
    "sst2": Work("Fine-tune distilgpt2 on SST-2", 32, 5, task="sst2", model=GPT2),
    "mrpc": Work("Fine-tune distilgpt2 on MRPC, batch 16", 16, 3, task="mrpc", model=GPT2),
    "smollm2": Work("Fine-tune SmolLM2 on SST-2", 32, 4, task="sst2", model=SMOL),
    "lora": Work("Fine-tune SmolLM2 on SST-2, LoRA of rank 8", 32, 4, task="sst2", model=SMOL, lora=8),
    "classifier": Work("Train the default classifier on SST-2's sentences", 16, 4),
    "predict": Work("`predict` with the default classifier", 32, 4),
    "paper": Work("Pretrain `paper`, batch 4", 4, 3, preset="paper"),
    "paper64": Work("Pretrain `paper`", 64, 2, preset="paper"),
    "rte": Work("Fine-tune distilgpt2 on RTE", 32, 3, task="rte", model=GPT2),
    "story_cloze": Work("Fine-tune distilgpt2 on Story Cloze", 32, 3, task="story_cloze", model=GPT2),
    "race": Work("Fine-tune distilgpt2 on RACE, batch 4", 4, 3, task="race", model=GPT2),
}
USUAL_WORK = ["small", "auto", "sst2", "mrpc", "smollm2", "lora", "classifier", "predict"]


@dataclass(frozen=True)
class Round:
    """Speeds are in examples a second. In pretraining, an example is one context of text."""

    model: str | None  # that was fine-tuned
    speed: float
    peer_speed: float
    peak_bytes: int
    peer_peak_bytes: int
    peer_variant: str
    tokens_per_example: float
    flops_per_example: float


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.env = dict(os.environ)  # before Hardware adds gptcli's own settings to it
        self.peer_env = self.env | {"GOMP_SPINCOUNT": "300000"}  # OpenMP's default, the faster on a quiet machine
        self.hardware = Hardware(options.device, options.precision)
        self.device, self.precision = self.hardware.device.type, self.hardware.precision

    def steps(self, work: Work) -> int:
        return self.options.steps or (work.cpu_steps if self.device == "cpu" else 40)

    def gptcli(self, *words: object) -> None:
        measure(*GPTCLI, *words, env=self.env)

    def labelled_files(self, count: int) -> list[object]:
        """Write `count` of SST-2's sentences to train on and one to score, and return the flags that name them."""
        sample = TaskData.locate(find_task("sst2"), self.options.data).split("dev", count + 1).examples
        rows = [{"text": example.texts[0], "label": ["bad", "good"][example.label]} for example in sample]
        for name, some in {"train": rows[1:], "dev": rows[:1]}.items():
            (self.scratch / f"{name}.json").write_text(json.dumps(some))
        return ["--train", self.scratch / "train.json", "--dev", self.scratch / "dev.json", "--set", "ngrams=false"]

    def training(self, name: str, variant: str | None) -> Round:
        work, folder, exported = WORK[name], self.scratch / name, self.scratch / f"{name}-exported"
        shared = ["--steps", self.steps(work), "--batch-size", work.batch_size]
        shared += ["--device", self.device, "--precision", self.precision]
        if work.preset:
            command = ["pretrain", self.options.corpus, "--preset", work.preset]
            settings = ["val_share=0.005", *work.settings.split()]
            peer_flags = ["--model", exported]
        elif not work.task:
            command, settings = ["finetune", *self.labelled_files(self.steps(work) * work.batch_size)], []
            peer_flags = ["--run", folder]
        else:
            shared += ["--task", work.task, "--data", self.options.data, "--model", self.options.model or work.model]
            shared += ["--lora", work.lora] if work.lora else []
            command = ["finetune"]
            settings = [f"max_examples={self.steps(work) * work.batch_size}", "also_score=null", "save_weights=false"]
            peer_flags = []
        command += [word for setting in settings for word in ("--set", setting)]
        ours = measure(*GPTCLI, *command, *shared, "--out", folder, "--overwrite", env=self.env)
        if work.preset and not exported.exists():
            self.gptcli("export", folder, "--out", exported)

        peer_flags += ["--variant", variant] if variant else []
        peer_flags += ["--compile"] if self.options.compile_peer else []
        theirs = measure(sys.executable, HERE / "peer.py", *shared, *peer_flags, env=self.peer_env)
        peer = json.loads(theirs.output)

        record = json.loads((folder / "run.json").read_bytes())
        tokens = [json.loads(line)["tokens"] for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
        timed_examples = (self.steps(work) - 1) * work.batch_size  # the first update is not timed
        length = (max(tokens) - min(tokens)) / timed_examples
        passes, tuned = 2 if record["settings"].get("lora") else 3, 1.0  # frozen weights get no gradient
        if frozen := record["settings"].get("freeze_layers"):  # their output is computed once, before the first step
            tuned -= frozen / record["settings"]["keep_layers"]
        flops = forward_flops(GptcliConfig.from_pretrained(folder), length, bool(record["settings"].get("lm_coef", 1)))
        return Round(
            model=record["inputs"].get("model"),
            speed=timed_examples / record["training_seconds"],
            peer_speed=peer["examples_per_second"],
            peak_bytes=record.get("peak_gpu_bytes") or ours.peak_bytes,
            peer_peak_bytes=peer["peak_gpu_bytes"] or theirs.peak_bytes,
            peer_variant=peer["variant"],
            tokens_per_example=length,
            flops_per_example=passes * tuned * length * flops,
        )

    def scoring(self, name: str, variant: str | None) -> Round:
        work, folder, exported = WORK[name], self.scratch / name, self.scratch / f"{name}-exported"
        texts = self.scratch / "texts.json"
        if not exported.exists():
            sample = TaskData.locate(find_task("sst2"), self.options.data).split("dev", self.steps(work) * 32).examples
            texts.write_text(json.dumps([example.texts[0] for example in sample]))
            model = ["--model", self.options.model] if self.options.model else []
            self.gptcli("finetune", *self.labelled_files(24), *model, "--steps", 1, "--out", folder)
            self.gptcli("export", folder, "--out", exported)

        script, shared = [sys.executable, HERE / "scoring.py"], [texts, self.device, self.precision]
        ours = measure(*script, folder, *shared, env=self.env)
        theirs = measure(*script, exported, *shared, variant or "", env=self.peer_env)
        peer = json.loads(theirs.output)
        length = peer["length"]
        own_tokens = length - peer["shared"]  # the prompt's start need not run for each text
        return Round(
            model=json.loads((folder / "run.json").read_bytes())["inputs"]["model"],
            speed=json.loads(ours.output)["examples_per_second"],
            peer_speed=peer["examples_per_second"],
            peak_bytes=ours.peak_bytes,
            peer_peak_bytes=theirs.peak_bytes,
            peer_variant=peer["variant"],
            tokens_per_example=length,
            flops_per_example=own_tokens * forward_flops(GptcliConfig.from_pretrained(folder), length, False),
        )


def table_row(work: Work, rounds: list[Round], peak_flops: float) -> dict[str, object]:
    def median(field: str) -> float:
        return statistics.median(getattr(one, field) for one in rounds)

    speed, ratios = median("speed"), [one.speed / one.peer_speed for one in rounds]
    peer_bytes = min(one.peer_peak_bytes for one in rounds)  # the first round also tries its slower variants
    per_second = f"{speed * median('tokens_per_example'):,.0f} tokens" if work.preset else f"{speed:.3g} examples"
    return {
        "Work": work.title,
        "gptcli, per second": per_second,
        "Speed-up over Transformers (range)": [statistics.median(ratios), min(ratios), max(ratios)],
        "Fraction of peak": speed * median("flops_per_example") / peak_flops,
        "Memory, GB: gptcli / Transformers": [median("peak_bytes") / 1e9, peer_bytes / 1e9],
    }


def report(bench: Bench, found: dict[str, list[Round]], peak_flops: float, rounds: int) -> dict[str, object]:
    hardware = bench.hardware.describe()
    where = f"{os.cpu_count()} cores of {hardware['name']}" if bench.device == "cpu" else hardware["name"]
    return {
        "caption": f"The median of {rounds} round(s) on {where} in {bench.precision}. "
        f"Its peak, the best matrix product in those rounds, was {peak_flops / 1e9:,.0f} GFLOP/s.",
        "hardware": hardware,
        "versions": {name: version(name) for name in ("gptcli", "torch", "transformers", "peft")},
        "options": {key: getattr(bench.options, key) for key in ("model", "steps", "compile_peer")},
        "formats": {
            "Speed-up over Transformers (range)": "**{:.2f}** ({:.2f} to {:.2f})",
            "Fraction of peak": "{:.0%}",
            "Memory, GB: gptcli / Transformers": "{:.2f} / {:.2f}",
        },
        "rows": [table_row(WORK[name], found[name], peak_flops) for name in found],
        "rounds": {name: list(map(asdict, found[name])) for name in found},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds the tasks' files")
    parser.add_argument("--corpus", type=Path, help="enough text to fill the vocabulary; default DATA/novels")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=WORK, default=USUAL_WORK)
    parser.add_argument("--model", help="to fine-tune in place of each row's own; the titles do not follow")
    parser.add_argument("--steps", type=int, help="in place of each row's own; at least 2")
    parser.add_argument("--compile-peer", action="store_true", help="train the peer under torch.compile")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--out", type=Path, default=HERE / "results/speed.json")
    options = parser.parse_args()
    options.corpus = options.corpus or options.data / "novels"
    if not options.corpus.exists():
        parser.error(
            f"{options.corpus} does not exist: give --data and --corpus (make bench DATA=… BENCH='--corpus …')"
        )

    found: dict[str, list[Round]] = {name: [] for name in options.work}
    peak_flops = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for number in range(1, options.rounds + 1):
            for name, rounds in found.items():
                peak_flops = max(peak_flops, matmul_flops_per_second(bench.hardware))
                run = bench.scoring if name == "predict" else bench.training
                rounds.append(run(name, rounds[0].peer_variant if rounds else None))
                print(f"Round {number}, {name}: {rounds[-1]}", file=sys.stderr, flush=True)
            result = report(bench, found, peak_flops, number)
            options.out.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    print(result["caption"])
    for row in result["rows"]:
        ratio = row["Speed-up over Transformers (range)"][0]
        print(f"{row['Work']}: {ratio:.2f} times as fast as Transformers, at {row['Fraction of peak']:.0%} of peak")


if __name__ == "__main__":
    main()
