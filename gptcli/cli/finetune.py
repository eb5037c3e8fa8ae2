"""gptcli finetune"""

import math
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, literal, next_step, table

if TYPE_CHECKING:
    from gptcli.results import DryRun, FinetuneResult

EXAMPLES = (
    "gptcli finetune --task rte --data glue/",
    "gptcli finetune --task story_cloze --model openai-community/gpt2",
    "gptcli finetune --train reviews.csv",
    "gptcli finetune --train reviews.csv --folds 5",
)
_FEW_ROWS = 200
_FORMAT = Literal["classification", "entailment", "similarity", "multiple-choice"]
OPTIONS = {
    "task": o.option(str, "NAME|FILE", "A task from `gptcli recipes list`, or a recipe."),
    "data": o.DATA,
    "model": o.option(str, "M", "A folder or Hub id. Default: runs/pretrain, else the paper's; with --train, SmolLM2."),
    "method": o.option(Literal["paper", "prompt"], "NAME", "paper, or prompt: for few rows, the default with --train."),
    "lm_coef": o.option(float, "X", "Weight of the auxiliary LM loss. Default: 0.5."),
    "transfer_layers": o.option(int, "K", "Keep only the embeddings and K layers."),
    "max_examples": o.MAX_EXAMPLES,
    "max_train_examples": o.MAX_TRAIN_EXAMPLES,
    "lora": o.option(int, "RANK", "Train only low-rank matrices, the head and the task tokens."),
    "keep_best": o.switch("--keep-best", "Keep the epoch with the best dev score."),
    "dry_run": o.switch("--dry-run", "Show the first examples, the classes and the time, and stop."),
    "out": o.OUT,
    "overwrite": o.OVERWRITE,
    **o.panel(
        o.OWN_FILE,
        train=o.option(Path, "FILE", "A table, fastText lines, or a folder of classes."),
        dev=o.option(Path, "FILE", "Rows to score. Default: a tenth of --train."),
        folds=o.option(int, "K", "Score every row once, in K folds, and train on all."),
        format=o.option(_FORMAT, "F", "classification, entailment, similarity or multiple-choice."),
        regression=o.switch("--regression", "The label is an amount."),
        multi_label=o.switch("--multi-label", "A row has any number of labels."),
        label_separator=o.option(str, "X", "What joins a row's labels, such as # or space."),
    ),
    **o.COLUMNS | o.LABEL | o.READING | o.RUN,
}


def run(flags: o.Flags) -> Output:
    """Fine-tune a model on one of the paper's tasks, or on a file of your own."""
    from gptcli.jobs.finetune import finetune

    if flags.pop("dry_run", False):
        return _dry_run(finetune(**flags, dry_run=True))
    return output_of(finetune(**flags, dry_run=False), is_own_file="train" in flags)


def _dry_run(plan: "DryRun") -> Output:
    report: list[Any] = ["\nThe first examples, as the model will read them:"]
    for example in plan.shown:
        report += ["", example["input"], literal(f"  label: {example['label']}", "bold")]
    if plan.class_counts:
        report += ["", table(["Class", "Examples"], [[name, f"{n:,}"] for name, n in plan.class_counts.items()])]
    time = timedelta(seconds=math.ceil(plan.estimated_seconds or 0))
    report += [
        f"\n{plan.steps:,} updates on {plan.train_examples:,} examples by --method {plan.method}: roughly {time}."
    ]
    return Output(plan, report)


def output_of(result: "FinetuneResult", is_own_file: bool) -> Output:
    from gptcli.cli.score_tables import class_report, score_report

    size = f"{result.train_examples:,}"
    if result.train_examples < result.train_split_examples:
        size = f"a sample of {size} of the {result.train_split_examples:,}"
    speed = f", at {result.examples_per_second:,.1f} examples/s" if result.examples_per_second else ""
    report: list[Any] = [f"\nFine-tuned {result.model} on {size} examples in {result.steps:,} updates{speed}."]
    if result.parameters and result.trainable_parameters and result.trainable_parameters < result.parameters:
        share = result.trainable_parameters / result.parameters
        report += [f"It trained {result.trainable_parameters:,} parameters, {share:.1%} of all."]
    for score in (result, *result.other_splits):
        report += score_report(score)
    if result.best_epoch:
        report += [f"The weights are those of epoch {result.best_epoch}."]
    onward = ["eval", result.out]
    if is_own_file:
        report += class_report(result)
        onward = ["predict", result.out, "FILE", "--out", "predictions.csv"]
        if result.classes:
            onward.append("--probabilities")
        if result.examples < min(_FEW_ROWS, result.train_examples / 5):
            report += [
                f"\n{result.examples} rows are few to judge by. --folds 5 scores every row, in 5 times the time."
            ]
    picture = ", with precision-recall.png" if result.auc is not None else ""
    return Output(result, [*report, f"\nSaved in {result.out}{picture}.", next_step("gptcli", *onward)])
