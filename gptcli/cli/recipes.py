"""gptcli recipes"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Context, Typer

from gptcli.cli import options as o
from gptcli.cli.terminal import Command, Group, job, literal, next_step, show, show_json, table
from gptcli.errors import UsageError

if TYPE_CHECKING:
    from gptcli.jobs.recipes import RecipeView

app = Typer(
    cls=Group,
    help="List, show and copy the built-in tasks, presets and studies.",
    epilog="Examples:\n\ngptcli recipes show rte\n\ngptcli recipes copy rte mine.yaml",
    no_args_is_help=True,
)
Name = Annotated[str, Argument(help="A task, preset or study, or a recipe file.")]
_COMMAND_OF_KIND = {"task": ("finetune", "--task"), "preset": ("pretrain", "--preset"), "study": ("ablate",)}


@app.command("list", cls=Command, epilog="Examples:\n\ngptcli recipes list")
def list_(context: Context, json: bool = o.OUTPUT["json"].info) -> None:
    """List the built-in recipes."""
    with job(context):
        from gptcli.jobs.recipes import list_recipes

        found = list_recipes()
        if json:
            return show_json(found)
        for kind, recipes in found.items():
            show(table([kind.capitalize(), ""], [list(recipe) for recipe in recipes.items()], left=2), "")
        return None


@app.command("show", cls=Command, epilog="Examples:\n\ngptcli recipes show race --model runs/pretrain")
def show_(
    context: Context,
    name: Name,
    model: str = o.option(str, "M", "Whose tokens to show. Default: runs/pretrain, if there.").info,
    debug: bool = o.OUTPUT["debug"].info,
) -> None:
    """Show a recipe's settings and, for a task, one example as the model receives it."""
    with job(context, debug):
        from gptcli.jobs.recipes import view_recipe

        view = view_recipe(name, model)
        show(view.text)
        if view.settings:
            show(table(["Setting", "Value"], [[key, str(value)] for key, value in view.settings.items()], left=2))
        if view.sequences:
            _show_example(view)


@app.command("copy", cls=Command, epilog="Examples:\n\ngptcli recipes copy rte mine.yaml")
def copy(
    context: Context,
    name: Name,
    file: Annotated[Path, Argument(help="The file to write.")],
    overwrite: bool = o.OVERWRITE.info,
) -> None:
    """Copy a recipe to a file of your own, to edit."""
    with job(context):
        from gptcli.jobs.recipes import locate_recipe
        from gptcli.system.files import write_text

        kind, path = locate_recipe(name)
        if file.is_dir() or (file.exists() and not overwrite):
            raise UsageError(f"{file} already exists. Name another file, or add --overwrite.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, path.read_text(encoding="utf-8"))
        show(f"Wrote {file}.", next_step("gptcli", *_COMMAND_OF_KIND[kind], file))


def _show_example(view: "RecipeView") -> None:
    tokens = f"in the tokens of {view.model}" if view.model else "in bytes, as there is no --model to take tokens from"
    show(f"\nThe example as the model receives it, {tokens}:")
    for sequence in view.sequences:
        pieces = [literal(text, "reverse" if is_special else "") for text, is_special in sequence.pieces]
        show(Text.assemble("\n", *pieces))
        if view.model:
            show(literal(" ".join(map(str, sequence.ids)), "dim"))
