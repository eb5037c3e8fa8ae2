"""How a command declares its options, and the ones that several commands share.

An option's key is the name of the job's argument or setting, so what the user gave is passed on as it is.
"""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import typer

from gptcli.errors import UsageError

Flags = dict[str, Any]


class Option(NamedTuple):
    kind: Any
    info: Any


def option(kind: Any, metavar: str, help: str, *names: str, default: Any = None, **more: Any) -> Option:
    return Option(kind, typer.Option(default, *names, metavar=metavar, help=help, **more))


def switch(name: str, help: str) -> Option:
    return option(bool, "", help, name, default=False)


def argument(kind: Any, help: str, default: Any = ...) -> Option:
    return Option(kind, typer.Argument(default, help=help))


def panel(title: str, **options: Option) -> dict[str, Option]:
    for one in options.values():
        one.info.rich_help_panel = title
    return options


OUT = option(Path, "DIR", "The run folder. If the run is stopped, the same command resumes it.")
OVERWRITE = switch("--overwrite", "Replace a different or finished result.")
DATA = option(Path, "DIR", "The task's folder, or one above it. Default: GPTCLI_DATA, ./data, then the Hub.")
MAX_EXAMPLES = option(int, "N", "Use a fixed sample of at most N examples from each split.", min=1)
MAX_TRAIN_EXAMPLES = option(int, "N", "Use a fixed sample of at most N training examples.", min=1)
THRESHOLD = option(
    float,
    "X",
    "Leave a row unanswered if its confidence is under X or it is out of scope. With two classes, predict the second "
    "from probability X. With sets of labels, apply each from X.",
)
TRAINING = panel(
    "Training",
    steps=option(int, "N", "The length of training, in optimizer steps."),
    epochs=option(float, "E", "The length of training, in passes over the data."),
    batch_size=option(int, "N", "The examples in one step, summed over all processes."),
    lr=option(float, "X", "Peak learning rate."),
    assignments=option(list[str], "KEY=VALUE", "Change a setting of docs/settings.md. Repeatable.", "--set"),
)
SEED = panel("Training", seed=option(int, "N", "Random seed."))
DEVICE = panel(
    "Running",
    device=option(str, "NAME", "auto, cpu, cuda, cuda:N or mps."),
    precision=option(Literal["auto", "fp32", "bf16", "fp16"], "NAME", "fp32, bf16 or fp16. Default: the fastest."),
)
SAVE_EVERY = panel("Running", save_every=option(int, "N", "Also save a checkpoint every N steps."))
ONE_RUN = panel(
    "Running",
    gradient_checkpointing=switch("--gradient-checkpointing", "Use less memory, at the cost of slower steps."),
    compile=switch("--compile", "Use torch.compile."),
    tracker=option(list[str], "NAME", "Also log to tensorboard, wandb, …"),
)
RUN = TRAINING | SEED | DEVICE | SAVE_EVERY | ONE_RUN
OUTPUT = panel(
    "Running",
    json=switch("--json", "Print the result as one JSON object."),
    debug=switch("--debug", "Show tracebacks and library messages."),
)
OWN_FILE = "Your own file"
COLUMNS = panel(
    OWN_FILE,
    text_columns=option(list[str], "NAME", "The text's column. Give it twice for a pair.", "--text-column"),
    choice_columns=option(list[str], "NAME", "An answer's column. Give it once for each.", "--choice-column"),
)
LABEL = panel(OWN_FILE, label_column=option(list[str], "NAME", "The column to predict, or each 0/1 column."))
READING = panel(
    "Reading files",
    no_header=switch("--no-header", "The first row is data. Columns are named 1, 2, …"),
    separator=option(str, "X", "The separator, such as @ or tab. With space, a line is a label and its text."),
    encoding=option(str, "NAME", "The text encoding, such as cp1250. By default it is detected."),
    skip_bad_rows=switch("--skip-bad-rows", "Leave out, and count, rows that cannot be read."),
)


def given(values: dict[str, Any]) -> Flags:
    """Return the flags that the user gave, and under them any `--set key=value` pairs."""
    from gptcli.settings import merge_layers, require_known

    flags = {key: value for key, value in values.items() if value is not None and value is not False and value != []}
    pairs: dict[str, Any] = {}
    for assignment in flags.pop("assignments", []):
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UsageError(f'--set takes key=value, such as --set head_dropout=0, and not "{assignment}".')
        if (key := key.replace("-", "_")) in pairs:
            raise UsageError(f"--set {key} takes one value, but was given more than once.")
        pairs[key] = None if value.lower() in ("null", "none") else value
    require_known(key.removeprefix("pretraining.") for key in pairs)
    return merge_layers(pairs, flags)
