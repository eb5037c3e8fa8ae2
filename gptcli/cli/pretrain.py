"""gptcli pretrain"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from gptcli.cli import options as o
from gptcli.cli.terminal import job, literal, next_step, show, show_json

EXAMPLES = (
    "gptcli pretrain books/ --minutes 10",
    "gptcli pretrain books/ more.jsonl.gz --preset small-fast",
    "torchrun --nproc-per-node 8 -m gptcli pretrain books/ --preset paper",
)


def command(
    context: Context,
    corpus: Annotated[
        list[str] | None,
        Argument(help="Text, JSON Lines or Parquet files, folders, or Hub data sets. Default: Python's own prose."),
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME|FILE", help="tiny, small (the default), paper, or one of them with -fast.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME|DIR", help="Take this tokenizer. Default: learn one.")
    ] = None,
    model: Annotated[str | None, Option(metavar="START", help="Continue from these weights.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Fit a whole schedule into about this long.")] = None,
    out: o.Out = Path("runs/pretrain"),
    overwrite: o.Overwrite = False,
    steps: o.Steps = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    lr: o.Lr = None,
    seed: o.Seed = None,
    set_: o.Set = None,
    device: o.Device = None,
    precision: o.Precision = None,
    save_every: o.SaveEvery = None,
    gradient_checkpointing: o.GradientCheckpointing = False,
    compile: o.Compile = False,
    tracker: o.Tracker = None,
    json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Train a language model on a corpus."""
    with job(context, debug):
        what = o.given(minutes=minutes, steps=steps, epochs=epochs, batch_size=batch_size, lr=lr, seed=seed)
        how = o.given(device=device, precision=precision, save_every=save_every, compile=compile, tracker=tracker)
        settings = o.settings_from(set_, **what, **how, gradient_checkpointing=gradient_checkpointing)
        from gptcli.jobs.pretrain import pretrain

        inputs = o.given(preset=preset, tokenizer=tokenizer, model=model, out=out, overwrite=overwrite)
        result = pretrain(corpus or (), **inputs, **settings)
        if json:
            return show_json(result.as_json())
        speed = f", at {result.tokens_per_second:,.0f} tokens/s" if result.tokens_per_second else ""
        perplexity = f", perplexity {result.val_perplexity:,.1f}" if result.val_perplexity else ""
        show(
            f"\nPretrained {result.parameters:,} parameters on {result.tokens:,} tokens "
            f"in {result.steps:,} updates{speed}.",
            literal(
                f"Validation loss {result.val_loss:.3f}{perplexity} ({result.val_tokens:,} held-out tokens)", "bold"
            ),
            "\nSample:",
            literal(result.sample, "italic"),
            f"\nSaved in {result.out}, with the curves in loss.png.",
        )
        if model is None and (name := (preset or "small").lower()) in ("tiny", "small", "paper"):
            show(f"That was the paper's method. --preset {name}-fast departs from it to learn more in the same time.")
        own_model = [] if Path(result.out) == Path("runs/pretrain") else ["--model", result.out]
        return show(next_step("gptcli", "finetune", "--task", "rte" if corpus else "docstrings", *own_model))
