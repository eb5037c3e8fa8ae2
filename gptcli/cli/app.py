"""The `gptcli` command. Each command's module has its OPTIONS, its EXAMPLES and a function `run`."""

import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Annotated, Any, TextIO, cast

import typer

from gptcli import __version__
from gptcli.cli import options, recipes
from gptcli.cli.startup import import_libraries
from gptcli.cli.terminal import Command, Group, UnbreakableStream, job, show, show_json
from gptcli.errors import RunError

COMMANDS = ["pretrain", "finetune", "eval", "compare", "ablate", "resume"]
COMMANDS += ["review", "predict", "generate", "inspect", "export", "check"]


def _command(module: ModuleType) -> Callable[..., None]:
    def command(cli_context: typer.Context, json: bool, debug: bool, **values: Any) -> None:
        with job(cli_context, debug):
            if "json" in module.OPTIONS:  # the command works differently with it
                values["json"] = json
            import_libraries()
            output = module.run(options.given(values))
            show_json(output.result.as_json()) if json else show(*output.report)
            if output.failure:
                raise RunError(output.failure)

    declared = {"cli_context": (typer.Context, inspect.Parameter.empty)} | module.OPTIONS | options.OUTPUT
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind)
        for name, (kind, info) in declared.items()
    ]
    # Typer reads a command's options from its signature.
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {name: kind for name, (kind, _) in declared.items()}
    command.__doc__ = module.run.__doc__
    return command


app = typer.Typer(
    name="gptcli",
    cls=Group,
    help="The GPT paper (Radford et al. 2018), end to end: pretrain, fine-tune, evaluate and ablate.",
    epilog="Examples:\n\ngptcli pretrain books/ --minutes 10\n\ngptcli finetune --task rte\n\ngptcli ablate",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in COMMANDS:
    module = import_module(f"gptcli.cli.{'evaluate' if name == 'eval' else name}")
    app.command(name, cls=Command, epilog="\n\n".join(["Examples:", *module.EXAMPLES]))(_command(module))
app.add_typer(recipes.app, name="recipes")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gptcli {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,
) -> None:
    context.obj = debug


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a legacy console must not crash a finished run
    sys.stdout, sys.stderr = (cast(TextIO, UnbreakableStream(stream)) for stream in (sys.stdout, sys.stderr))
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages: fewer page faults
    app(prog_name="gptcli")
