"""gptcli finetune"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from gptcli.cli import options as o
from gptcli.cli.score_tables import class_report, score_report
from gptcli.cli.terminal import job, next_step, show, show_json

EXAMPLES = (
    "gptcli finetune --task rte --data glue/",
    "gptcli finetune --task story_cloze --model openai-community/gpt2",
    "gptcli finetune --train reviews.csv",
)
_OWN = "Your own file"


def command(
    context: Context,
    task: Annotated[
        str | None, Option(metavar="NAME|FILE", help="A task from `gptcli recipes list`, or a recipe.")
    ] = None,
    data: o.Data = None,
    model: Annotated[
        str | None,
        Option(metavar="M", help="A folder or Hub id. Default: runs/pretrain, else the paper's; with --train, GPT-2."),
    ] = None,
    lm_coef: Annotated[float | None, Option(metavar="X", help="Weight of the auxiliary LM loss. Default: 0.5.")] = None,
    transfer_layers: Annotated[int | None, Option(metavar="K", help="Keep only the embeddings and K layers.")] = None,
    max_examples: o.MaxExamples = None,
    keep_best: Annotated[
        bool, Option("--keep-best", metavar="", help="Keep the epoch with the best dev score.")
    ] = False,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    train: Annotated[
        Path | None, Option(metavar="FILE", help="CSV, TSV, JSON, JSON Lines, Parquet or xlsx.", rich_help_panel=_OWN)
    ] = None,
    dev: Annotated[
        Path | None, Option(metavar="FILE", help="Rows to score. Default: a tenth of --train.", rich_help_panel=_OWN)
    ] = None,
    format: Annotated[
        Literal["classification", "entailment", "similarity", "multiple-choice"] | None,
        Option(metavar="F", help="classification, entailment, similarity or multiple-choice.", rich_help_panel=_OWN),
    ] = None,
    text_column: o.TextColumn = None,
    label_column: o.LabelColumn = None,
    choice_column: o.ChoiceColumn = None,
    regression: Annotated[
        bool, Option("--regression", metavar="", help="The label is an amount.", rich_help_panel=_OWN)
    ] = False,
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
    """Fine-tune a model on one of the paper's tasks, or on a file of your own."""
    with job(context, debug):
        what = o.given(lm_coef=lm_coef, transfer_layers=transfer_layers, max_examples=max_examples, keep_best=keep_best)
        what |= o.given(steps=steps, epochs=epochs, batch_size=batch_size, lr=lr, seed=seed)
        how = o.given(device=device, precision=precision, save_every=save_every, compile=compile, tracker=tracker)
        settings = o.settings_from(set_, **what, **how, gradient_checkpointing=gradient_checkpointing)
        from gptcli.jobs.finetune import finetune

        inputs = o.given(data=data, train=train, dev=dev, model=model, out=out, overwrite=overwrite, format=format)
        inputs |= o.given(text_columns=text_column, label_column=label_column, choice_columns=choice_column)
        result = finetune(task, **inputs, regression=regression, **settings)
        if json:
            return show_json(result.as_json())
        size = f"{result.train_examples:,}"
        if result.train_examples < result.train_split_examples:
            size = f"a sample of {size} of the {result.train_split_examples:,}"
        speed = f", at {result.examples_per_second:,.1f} examples/s" if result.examples_per_second else ""
        show(f"\nFine-tuned {result.model} on {size} examples in {result.steps:,} updates{speed}.")
        for score in (result, *result.other_splits):
            show(*score_report(score))
        if result.best_epoch:
            show(f"The weights are those of epoch {result.best_epoch}.")
        if train:
            show(*class_report(result))
        show(f"\nSaved in {result.out}.")
        onward = ("predict", result.out, "FILE", "--out", "predictions.csv") if train else ("eval", result.out)
        return show(next_step("gptcli", *onward))
