"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from gptcli.errors import UsageError

_TRAINING, _RUNNING, _COLUMNS = "Training", "Running", "Your own file"

Out = Annotated[Path | None, Option(metavar="DIR", help="The run folder. The same command resumes it.")]
Overwrite = Annotated[bool, Option("--overwrite", metavar="", help="Replace a different or finished result.")]
Data = Annotated[
    Path | None,
    Option(metavar="DIR", help="The task's folder, or one above it. Default: GPTCLI_DATA, ./data, the Hub."),
]
MaxExamples = Annotated[int | None, Option(min=1, metavar="N", help="Cap every split, with a fixed sample.")]

Steps = Annotated[int | None, Option(metavar="N", help="Length in updates.", rich_help_panel=_TRAINING)]
Epochs = Annotated[float | None, Option(metavar="E", help="Length in passes over the data.", rich_help_panel=_TRAINING)]
BatchSize = Annotated[int | None, Option(metavar="N", help="Examples in an update, in all.", rich_help_panel=_TRAINING)]
Lr = Annotated[float | None, Option(metavar="X", help="Peak learning rate.", rich_help_panel=_TRAINING)]
Seed = Annotated[int | None, Option(metavar="N", help="Random seed.", rich_help_panel=_TRAINING)]
Set = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Any setting in docs/settings.md. Repeatable.", rich_help_panel=_TRAINING
    ),
]

Device = Annotated[str | None, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_RUNNING)]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"] | None,
    Option(metavar="NAME", help="fp32, bf16, fp16, or auto: bf16 where it is native.", rich_help_panel=_RUNNING),
]
SaveEvery = Annotated[
    int | None, Option(metavar="N", help="Checkpoint every N updates, and by the clock.", rich_help_panel=_RUNNING)
]
GradientCheckpointing = Annotated[
    bool, Option("--gradient-checkpointing", metavar="", help="Trade time for memory.", rich_help_panel=_RUNNING)
]
Compile = Annotated[
    bool, Option("--compile", metavar="", help="Use torch.compile, for GPUs.", rich_help_panel=_RUNNING)
]
Tracker = Annotated[
    list[str] | None, Option(metavar="NAME", help="Also log to tensorboard, wandb, …", rich_help_panel=_RUNNING)
]
Json = Annotated[
    bool, Option("--json", metavar="", help="Print the result as one JSON object.", rich_help_panel=_RUNNING)
]
Debug = Annotated[
    bool, Option("--debug", metavar="", help="Show tracebacks and library messages.", rich_help_panel=_RUNNING)
]

TextColumn = Annotated[
    list[str] | None, Option(metavar="NAME", help="A column to read. Twice for a pair.", rich_help_panel=_COLUMNS)
]
ChoiceColumn = Annotated[
    list[str] | None, Option(metavar="NAME", help="An answer's column. Once for each.", rich_help_panel=_COLUMNS)
]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column to predict.", rich_help_panel=_COLUMNS)]


def given(**flags: Any) -> dict[str, Any]:
    """Return the flags that the user gave."""
    return {key: value for key, value in flags.items() if value is not None and value is not False and value != []}


def settings_from(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Return `--set key=value` pairs, and over them the named flags."""
    from gptcli.settings import merge_layers, require_known

    pairs: dict[str, Any] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UsageError(f'--set takes key=value, such as --set head_dropout=0, and not "{assignment}".')
        pairs[key.replace("-", "_")] = None if value.lower() in ("null", "none") else value
    require_known(key.removeprefix("pretraining.") for key in pairs)
    return merge_layers(pairs, given(**flags))
