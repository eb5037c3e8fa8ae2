"""What is compared between a stored release and this one."""

import inspect
import json
from pathlib import Path

from typer.main import get_command

from gptcli import api, results
from gptcli.cli.app import app


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def interface():
    commands = get_command(app).commands
    functions = {name: getattr(api, name) for name in api.__all__ if inspect.isfunction(getattr(api, name))}
    types = {name: kind for name, kind in vars(results).items() if getattr(kind, "__module__", "") == results.__name__}
    return {
        "flags": {name: [flag for p in command.params for flag in p.opts] for name, command in commands.items()},
        "arguments": {name: list(inspect.signature(function).parameters) for name, function in functions.items()},
        "fields": {name: list(kind.model_fields) for name, kind in types.items() if hasattr(kind, "model_fields")},
    }
