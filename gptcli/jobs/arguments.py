"""Checks on the arguments that several jobs take."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError, suggest
from gptcli.records import R, validate


def validate_keywords(kind: type[R], keywords: dict[str, Any], job: Callable[..., Any]) -> R:
    """Make a record of a job's `**keywords`. An unknown one may be a misspelling of any of the job's arguments."""
    parameters = inspect.signature(job).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    for keyword in keywords:
        if keyword not in kind.model_fields:
            known = dict.fromkeys([*named, *kind.model_fields])
            raise UsageError(f'{job.__name__} has no argument "{keyword}". {suggest(keyword, known)}')
    return validate(kind, keywords, "Option")


def check_max_examples(max_examples: int | None) -> None:
    if max_examples is not None and max_examples < 1:
        raise UsageError("--max-examples must be at least 1.")


def folders_beside(task: str | Path | None) -> list[Path]:
    """Return where to look first for a task's data: beside its recipe, if `task` names a file."""
    return [Path(task).parent] if task and Path(task).is_file() else []
