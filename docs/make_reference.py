"""Write commands.md and settings.md from the code: `make docs`. A test fails if they are out of date."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from gptcli.classifier.recipe import RECIPE
from gptcli.cli.app import app
from gptcli.records import Record
from gptcli.settings import PROMPT_MODEL, Execution, FinetuneSettings, PretrainSettings, Training

_GENERATED = "<!-- Written by `make docs`. Edit the code, not this page. -->"
_COMMANDS = """Progress and errors go to standard error, results to standard output. A mistake exits with 2,
a failed run with 1, and a signal with 128 plus its number.
`gptcli --install-completion` sets up shell completion. [python.md](python.md#results) lists the fields of `--json`."""
_SETTINGS = """Change a setting with `--set key=value`. A named flag such as `--lr` wins over `--set`, and both win
over a recipe's `settings`. Write `none` to unset a value, and write a list with commas. The defaults are the paper's,
unless a preset, a task's recipe or the method gives its own.

The training settings, the data and the base model together identify a run: a folder is resumed only if they all match.
The execution settings say only how the run is carried out, and may change when you resume it."""
_METHODS = """`finetune --task` uses the `paper` method, and `finetune --train` the `prompt` method. This table has the
settings in which they differ when they classify one text. The prompt method's values come from
[its recipe](../recipes/methods/prompt.yaml)."""


def _commands(command: Any, path: str) -> Iterator[str]:
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{path} {name}")
    if hasattr(command, "commands"):
        return
    rows = []
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        value = "" if not is_option or parameter.is_flag else parameter.metavar or parameter.name.upper()
        name = f"{parameter.opts[0]} {value}".strip() if is_option else parameter.name.upper()
        name = name.replace("|", r"\|")
        default = "" if parameter.default in (None, False, "") else f" Default: `{parameter.default}`."
        rows.append(f"| `{name}` | {parameter.help}{default} |")
    examples = "\n".join(command.epilog.split("\n\n")[1:])
    yield f"## {path}\n\n{command.help}\n\n```sh\n{examples}\n```\n\n| | |\n|---|---|\n" + "\n".join(rows)


def _meaning(field: Any) -> str:
    limits = [f" At most {rule.le:,}." for rule in field.metadata if getattr(rule, "le", 0) > 1]
    return field.description + "".join(limits)


def _settings(title: str, kind: type[Record], known: type[Record] = Record) -> str:
    rows = [
        f"| `{name}` | {'' if field.default in (None, []) else str(field.default).lower()} | {_meaning(field)} |"
        for name, field in kind.model_fields.items()
        if name not in known.model_fields or known.model_fields[name].default != field.default
    ]
    return f"## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n" + "\n".join(rows)


def _methods() -> str:
    common = RECIPE.settings | {"class_weight": "rare"}
    small = common | RECIPE.small_model_settings
    kept = RECIPE.models[PROMPT_MODEL].keep_layers["classification"]
    large = common | RECIPE.large_model_settings | RECIPE.lora_settings | {"merge_lora": True, "ngrams": True}
    large |= {"keep_layers": kept, "freeze_layers": kept - RECIPE.tuned_layers, "temperature": RECIPE.temperature}
    paper = FinetuneSettings().model_dump()
    rows = []
    for key in large:
        cells = [(paper | method)[key] for method in ({}, large, small)]
        rows.append(f"| `{key}` | " + " | ".join("" if cell is None else str(cell).lower() for cell in cells) + " |")
    size = f"{RECIPE.min_parameters // 10**6}M"
    header = f"| Key | `paper` | `prompt`, on SmolLM2-135M | `prompt`, under {size} parameters |\n|---|---|---|---|\n"
    return f"## The two fine-tuning methods\n\n{_METHODS}\n\n{header}" + "\n".join(rows)


def pages() -> dict[str, str]:
    settings = [
        _methods(),
        _settings("Training", Training),
        _settings("Pretraining", PretrainSettings, Training),
        _settings("Fine-tuning", FinetuneSettings, Training),
        _settings("Execution", Execution),
    ]
    return {
        "commands.md": "\n\n".join(["# Commands", _GENERATED, _COMMANDS, *_commands(get_command(app), "gptcli")])
        + "\n",
        "settings.md": "\n\n".join(["# Settings", _GENERATED, _SETTINGS, *settings]) + "\n",
    }


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
