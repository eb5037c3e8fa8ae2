"""The `gptcli` command."""

import os
import sys
from typing import Annotated

import typer

from gptcli import __version__
from gptcli.cli import ablate, evaluate, export, finetune, generate, predict, pretrain, recipes

app = typer.Typer(
    name="gptcli",
    help="The GPT paper (Radford et al. 2018), end to end: pretrain, fine-tune, evaluate and ablate.",
    epilog="Examples:\n\ngptcli pretrain books/ --minutes 10\n\ngptcli finetune --task rte\n\ngptcli ablate",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, module in {
    "pretrain": pretrain,
    "finetune": finetune,
    "eval": evaluate,
    "ablate": ablate,
    "predict": predict,
    "generate": generate,
    "export": export,
}.items():
    app.command(name, epilog="\n\n".join(["Examples:", *module.EXAMPLES]))(module.command)
app.add_typer(recipes.app, name="recipes")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gptcli {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", metavar="", help="Show the version.", callback=_show_version)
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", metavar="", hidden=True)] = False,
) -> None:
    context.obj = debug


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a legacy console must not crash a finished run
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages: fewer page faults
    app(prog_name="gptcli")
