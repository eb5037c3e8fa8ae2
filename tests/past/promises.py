"""What is compared between a stored release and this one."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

from gptcli import api, results
from gptcli.cli.app import app
from gptcli.data.tasks.examples import FileFlags
from gptcli.jobs.predict import PredictOptions
from gptcli.studies.recipe import StudyRequest

OPTIONS = {"ablate": StudyRequest, "predict": PredictOptions, "evaluate": FileFlags, "finetune": FileFlags}
HERE = Path(__file__).parent
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("*/expected.json"))}


def each(kind):
    cases = [(release, name) for release, expected in EXPECTED.items() for name in expected.get(kind, {})]
    return pytest.mark.parametrize(("release", "name"), cases)


def copy_of(release):
    """Copy a release's files into the test's own folder, and return what that release made of them."""
    shutil.copytree(HERE / release, Path.cwd(), dirs_exist_ok=True)
    return EXPECTED[release]


def assert_has(new, old):
    """A later version may add fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_has(new[key], value)
    elif isinstance(old, list):
        for one, other in zip(new, old, strict=True):
            assert_has(one, other)
    else:
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old)


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def arguments_of(name, function):
    """Return the names that a function takes, with the fields of the record that its `**options` fill."""
    return [*inspect.signature(function).parameters, *(OPTIONS[name].model_fields if name in OPTIONS else [])]


def interface():
    commands = get_command(app).commands
    functions = {name: getattr(api, name) for name in api.__all__ if inspect.isfunction(getattr(api, name))}
    types = {name: kind for name, kind in vars(results).items() if getattr(kind, "__module__", "") == results.__name__}
    return {
        "flags": {name: [flag for p in command.params for flag in p.opts] for name, command in commands.items()},
        "arguments": {name: arguments_of(name, function) for name, function in functions.items()},
        "fields": {name: list(kind.model_fields) for name, kind in types.items() if hasattr(kind, "model_fields")},
    }
