"""List and find recipes, and format a task's example."""

from contextlib import nullcontext, suppress
from pathlib import Path

from pydantic import ConfigDict

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError, suggest
from gptcli.records import RECIPE_FOLDERS, Recipe, RecipeKind, builtin_recipes, match_name, read_recipe
from gptcli.settings import FinetuneSettings, default_model, resolve


class _AnyRecipe(Recipe):
    model_config = ConfigDict(extra="allow")


def list_recipes() -> dict[str, dict[str, str]]:
    return {
        folder: {name: read_recipe(_AnyRecipe, path).description for name, path in builtin_recipes(kind).items()}
        for kind, folder in RECIPE_FOLDERS.items()
    }


def locate_recipe(name: str) -> tuple[RecipeKind, Path]:
    """Return the kind and the file of a built-in recipe, or of a recipe file."""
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


def example_inputs(path: Path, model: str | None) -> tuple[str | None, Tokenizer, list[list[int]]]:
    """Return the model's name, its tokenizer, and the token ids of the example in a task's recipe.

    If no model is named and the default one's tokenizer cannot be downloaded, the name is None and tokens are bytes.
    """
    from gptcli.runs.models import find_tokenizer  # imported late, as it brings in torch

    task, name, tokenizer = read_recipe(Task, path), None, Tokenizer.learn([], 257)
    if task.example is None:
        return name, tokenizer, []
    with nullcontext() if model else suppress(UsageError):
        name, tokenizer = model or default_model(), find_tokenizer(model or default_model())
    tokenizer, (settings, _) = tokenizer.with_task_tokens(), resolve(FinetuneSettings, task.settings)
    example = Example(tuple(task.example.texts), tuple(task.example.choices))
    inputs = Inputs([example], task.format, tokenizer, settings.max_length)
    return name, tokenizer, [ids.tolist() for ids in inputs.sequences(0)]
