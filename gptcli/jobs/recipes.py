"""Look at recipes."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError, suggest
from gptcli.records import RECIPE_FOLDERS, Preset, Recipe, RecipeKind, builtin_recipes, match_name, read_recipe
from gptcli.settings import PAPER_MODEL, FinetuneSettings, PretrainSettings, default_model, resolve


class _AnyRecipe(Recipe):
    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class SequenceView:
    ids: list[int]
    pieces: list[tuple[str, bool]]  # text, and whether it is a task token


@dataclass(frozen=True)
class RecipeView:
    text: str
    settings: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    sequences: list[SequenceView] = field(default_factory=list)


def list_recipes() -> dict[str, dict[str, str]]:
    return {
        folder: {name: read_recipe(_AnyRecipe, path).description for name, path in builtin_recipes(kind).items()}
        for kind, folder in RECIPE_FOLDERS.items()
    }


def locate_recipe(name: str) -> tuple[RecipeKind, Path]:
    if Path(name).is_file():
        keys = read_recipe(_AnyRecipe, Path(name)).model_fields_set
        if "format" in keys:
            return "task", Path(name)
        return "study" if keys & {"tasks", "include", "variants", "vary", "pretraining"} else "preset", Path(name)
    for kind in RECIPE_FOLDERS:
        if match := match_name(name, builtin_recipes(kind)):
            return kind, builtin_recipes(kind)[match]
    names = [known for kind in RECIPE_FOLDERS for known in builtin_recipes(kind)]
    raise UsageError(f'There is no recipe "{name}". {suggest(name, names)}')


def view_recipe(name: str, model: str | None) -> RecipeView:
    kind, path = locate_recipe(name)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if kind == "study":
        return RecipeView(text)
    if kind == "preset":
        return RecipeView(text, resolve(PretrainSettings, read_recipe(Preset, path).settings)[0].model_dump())
    task = read_recipe(Task, path)
    if model is None and default_model() == PAPER_MODEL:  # too large to download for a look
        tokenizer, (settings, _) = Tokenizer.learn([], 257), resolve(FinetuneSettings, task.settings)
    else:
        from gptcli.jobs.finetune_plan import finetuning_settings  # only now, as these import torch
        from gptcli.runs.models import find_model

        stored = find_model(model or default_model())
        model, tokenizer, (settings, _) = stored.name, stored.tokenizer, finetuning_settings(task, stored.config, {})
    sequences = _sequences(task, tokenizer.with_task_tokens(), settings.max_length)
    return RecipeView(text, settings.model_dump(), model, sequences)


def _sequences(task: Task, tokenizer: Tokenizer, max_length: int) -> list[SequenceView]:
    if task.example is None:
        return []
    example = Example(tuple(task.example.texts), tuple(task.example.choices))
    views = []
    for ids in Inputs([example], task.format, tokenizer, max_length).sequences(0):
        runs = groupby(ids.tolist(), key=lambda token: token in tokenizer.task_ids)
        views.append(SequenceView(ids.tolist(), [(tokenizer.decode(list(run)), special) for special, run in runs]))
    return views
