"""gptcli finetune"""

import math
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, literal, next_step, table
from gptcli.system.windows import command_line

if TYPE_CHECKING:
    from gptcli.results import DryRun, FinetuneResult

EXAMPLES = (
    "gptcli finetune --task rte --data glue/",
    "gptcli finetune --task story_cloze --model openai-community/gpt2",
    "gptcli finetune --train reviews.csv",
    "gptcli finetune --train this-week.csv --model runs/reviews",
)
_FORMAT = Literal["classification", "entailment", "similarity", "multiple-choice"]
OPTIONS = {
    "task": o.option(str, "NAME|FILE", "A task from `gptcli recipes list`, or a recipe file of your own."),
    "data": o.DATA,
    "model": o.option(
        str,
        "M",
        "The model to start from: a folder or a Hub id. With --task, the default is runs/pretrain if it exists, "
        "and otherwise the paper's weights. With --train, it is SmolLM2-135M.",
    ),
    "method": o.option(
        Literal["paper", "prompt"],
        "NAME",
        "paper is the paper's recipe, and the default with --task. prompt needs far fewer rows, and is the default "
        "with --train.",
    ),
    "lm_coef": o.option(float, "X", "The weight of the language-model loss. Default: 0.5 for paper, 0 for prompt."),
    "transfer_layers": o.option(int, "K", "Keep the embeddings and the first K layers, and reset the others."),
    "max_examples": o.MAX_EXAMPLES,
    "max_train_examples": o.MAX_TRAIN_EXAMPLES,
    "lora": o.option(int, "RANK", "Train only LoRA adapters of this rank, the head and the task tokens."),
    "keep_best": o.switch("--keep-best", "Keep the epoch with the best dev score."),
    "dry_run": o.switch("--dry-run", "Show the first examples, the classes and a time estimate, without training."),
    "out": o.OUT,
    "overwrite": o.OVERWRITE,
    **o.panel(
        o.OWN_FILE,
        train=o.option(list[Path], "FILE", "A table of labelled rows, or a folder for each class. Repeatable."),
        dev=o.option(Path, "FILE", "The rows to score. Default: a tenth of --train, or 5 folds under 200 rows."),
        folds=o.option(int, "K", "Score every row by K-fold cross-validation, and train on all of them."),
        new_rows_only=o.switch("--new-rows-only", "If --model is an earlier run, do not train on its rows again."),
        format=o.option(_FORMAT, "F", "classification, entailment, similarity or multiple-choice."),
        regression=o.switch("--regression", "The label is a number to predict, and not a class."),
        multi_label=o.switch("--multi-label", "A row can have any number of labels."),
        label_separator=o.option(str, "X", "What separates a row's labels, such as # or space."),
    ),
    **o.COLUMNS | o.LABEL | o.READING | o.RUN,
}


def run(flags: o.Flags) -> Output:
    """Fine-tune a model on one of the paper's tasks, or on a file of your own."""
    from gptcli.jobs.finetune import finetune

    if flags.pop("dry_run", False):
        return _dry_run(finetune(**flags, dry_run=True))
    return output_of(finetune(**flags, dry_run=False), flags.get("data"))


def _dry_run(plan: "DryRun") -> Output:
    report: list[Any] = ["\nThe first examples, as the model will read them:"]
    for example in plan.shown:
        report += ["", example["input"], literal(f"  label: {example['label']}", "bold")]
    if plan.class_counts:
        report += ["", table(["Class", "Examples"], [[name, f"{n:,}"] for name, n in plan.class_counts.items()])]
    time = timedelta(seconds=math.ceil(plan.estimated_seconds or 0))
    report += [
        f"\n{plan.steps:,} steps on {plan.train_examples:,} examples with --method {plan.method} take roughly {time}."
    ]
    return Output(plan, report)


def output_of(result: "FinetuneResult", data: Path | None = None) -> Output:
    """Report the score first, then what to do next, and last the details."""
    from gptcli.cli.score_tables import class_report, score_report
    from gptcli.settings import PAPER_MODEL

    size = f"{result.train_examples:,}"
    if result.train_examples < result.train_split_examples:
        size = f"a sample of {size} of the {result.train_split_examples:,}"
    report: list[Any] = []
    for score in (result, *result.other_splits):
        report += score_report(score, result.model)
    if result.paper and result.model.partition("@")[0] != PAPER_MODEL:
        words = [
            "gptcli",
            "finetune",
            "--task",
            result.task,
            "--model",
            PAPER_MODEL,
            *(["--data", data] if data else []),
        ]
        command = command_line([*words, "--out", f"{result.out}-paper"])
        report += [
            f"This run started from {result.model}. The paper's score comes from its own weights:",
            f"  {command}",
        ]

    is_own_file = bool(result.bag_of_words)
    onward = ["predict", result.out, "FILE", "--out", "predictions.csv"] if is_own_file else ["eval", result.out]
    report += [f"\nSaved in {result.out}.", next_step("gptcli", *onward)]
    if is_own_file:
        mistakes = command_line(["gptcli", "eval", result.out, "--mistakes", "mistakes.csv"])
        report += [f"For the wrong rows and a table of thresholds: {mistakes}", *class_report(result)]
    speed = f", at {result.examples_per_second:,.1f} examples/s" if result.examples_per_second else ""
    report += [f"\nFine-tuned {result.model} on {size} examples in {result.steps:,} steps{speed}."]
    if result.parameters and result.trainable_parameters and result.trainable_parameters < result.parameters:
        fraction = result.trainable_parameters / result.parameters
        report += [f"It trained {result.trainable_parameters:,} parameters, {fraction:.1%} of all."]
    if result.blends_ngrams:
        report += ["Its predictions are blended with an n-gram model, which did better than the frozen model here."]
    if result.best_epoch:
        report += [f"The weights are those of epoch {result.best_epoch}."]
    return Output(result, report)
