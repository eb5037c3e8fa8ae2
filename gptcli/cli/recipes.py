"""gptcli recipes"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

from gptcli.cli import options as o
from gptcli.cli.terminal import Command, Group, job, literal, next_step, show, show_json, table

app = Typer(
    cls=Group,
    help="List, show and copy recipes: the YAML files that define tasks, presets and studies.",
    epilog="Examples:\n\ngptcli recipes show rte\n\ngptcli recipes copy rte mine.yaml",
    no_args_is_help=True,
)
Name = Annotated[str, Argument(help="The name of a built-in task, preset or study, or a recipe file.")]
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
    model: str = o.option(str, "MODEL", "Whose tokenizer to use. Default: runs/pretrain, or else the paper's.").info,
    debug: bool = o.OUTPUT["debug"].info,
) -> None:
    """Show a task's example as the model receives it, and then the recipe."""
    with job(context, debug):
        from gptcli.jobs.recipes import example_inputs, locate_recipe

        kind, path = locate_recipe(name)
        if kind == "task":
            model_name, tokenizer, sequences = example_inputs(path, model)
            for number, ids in enumerate(sequences, 1):
                which = f", sequence {number} of {len(sequences)}" if len(sequences) > 1 else ""
                show(literal(f"An example as the model receives it{which}:", "bold"), tokenizer.decode(ids), "")
                if model_name:
                    tokens = " ".join(repr(tokenizer.decode([token])) for token in ids)
                    show(literal(f"Its {len(ids)} tokens, with the tokenizer of {model_name}:", "bold"), tokens)
                    show(literal(" ".join(map(str, ids)), "dim"), "")
            if sequences and not model_name:
                show("To see its tokens too, name a model with --model.", "")
        show(literal("The recipe:", "bold"), path.read_text(encoding="utf-8-sig", errors="replace"))


@app.command("copy", cls=Command, epilog="Examples:\n\ngptcli recipes copy rte mine.yaml")
def copy(
    context: Context,
    name: Name,
    file: Annotated[Path, Argument(help="The .yaml file to write.")],
    overwrite: bool = o.switch("--overwrite", "Replace the file if it exists.").info,
) -> None:
    """Copy a recipe to a file that you can edit."""
    with job(context):
        from gptcli.jobs.recipes import locate_recipe
        from gptcli.system.files import write_text
        from gptcli.system.outputs import check_output

        kind, path = locate_recipe(name)
        check_output(file, "The copy", [".yaml", ".yml"], [path], overwrite)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, path.read_text(encoding="utf-8"))
        show(f"Wrote {file}.", next_step("gptcli", *_COMMAND_OF_KIND[kind], file))
