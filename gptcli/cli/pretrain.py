"""gptcli pretrain"""

from pathlib import Path
from typing import TYPE_CHECKING

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, literal, next_step

if TYPE_CHECKING:
    from gptcli.results import PretrainResult

EXAMPLES = (
    "gptcli pretrain books/ --minutes 10",
    "gptcli pretrain books/ more.jsonl.gz --preset auto --minutes 10",
    "torchrun --nproc-per-node 8 -m gptcli pretrain books/ --preset paper",
)
OPTIONS = {
    "corpus": o.argument(
        list[str],
        "Text files, tables, folders or Hub data sets. By default, the documentation that ships with Python.",
        None,
    ),
    "preset": o.option(
        str,
        "NAME|FILE",
        "The model's size and training settings: tiny, small (the default) or paper. auto sizes a model to --minutes.",
    ),
    "tokenizer": o.option(str, "NAME|DIR", "Use this model's tokenizer. By default, one is trained on the corpus."),
    "model": o.option(str, "MODEL", "Continue to pretrain this model, instead of a new one."),
    "minutes": o.option(float, "M", "Train for about this many minutes."),
    "max_tokens": o.option(int, "N", "Use only the first N tokens. A Hub data set is then streamed."),
    "out": o.option(Path, "DIR", o.OUT.info.help, default=Path("runs/pretrain")),
    "overwrite": o.OVERWRITE,
    **o.READING,
    **o.RUN,
}


def run(flags: o.Flags) -> Output:
    """Train a language model on your own text."""
    from gptcli.jobs.pretrain import pretrain

    return output_of(pretrain(**flags), flags)


def output_of(result: "PretrainResult", flags: o.Flags) -> Output:
    speed = f", at {result.tokens_per_second:,.0f} tokens/s" if result.tokens_per_second else ""
    perplexity = f", perplexity {result.val_perplexity:,.1f}" if result.val_perplexity else ""
    length = f"{result.tokens:,} tokens in {result.steps:,} steps"
    before = "" if result.start_val_loss is None else f" ({result.start_val_loss:.3f} before this run)"
    bits = "" if result.bits_per_byte is None else f", {result.bits_per_byte:.3f} bits per byte"
    loss = f"Held-out loss {result.val_loss:.3f}{before}{perplexity}{bits}"
    report = [
        f"\nPretrained {result.parameters:,} parameters on {length}{speed}.",
        literal(f"{loss} ({result.val_tokens:,} tokens)", "bold"),
        "\nSample:",
        literal(result.sample, "italic"),
        f"\nSaved in {result.out}, with a plot of the loss in loss.png.",
    ]
    if "model" not in flags and flags.get("preset", "small").lower() in ("tiny", "small", "paper"):
        report += ["This run used the paper's method. --preset auto uses a newer one, which learns faster."]
    task = "rte" if "corpus" in flags else "docstrings"
    own_model = [] if Path(result.out) == Path("runs/pretrain") else ["--model", result.out]
    return Output(result, [*report, next_step("gptcli", "finetune", "--task", task, *own_model)])
