"""gptcli export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from gptcli.cli import options as o
from gptcli.cli.terminal import job, show, show_json

EXAMPLES = ("gptcli export runs/pretrain --out my-gpt", "gptcli export runs/rte --out rte --push-to-hub USER/gpt-rte")


def command(
    context: Context,
    model: Annotated[str, Argument(help="A run folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    language_model: Annotated[bool, Option("--language-model", metavar="", help="Leave out the task head.")] = False,
    push_to_hub: Annotated[str | None, Option(metavar="OWNER/NAME", help="Also upload it, with its card.")] = None,
    public: Annotated[
        bool, Option("--public", metavar="", help="Make a new Hub repository public, not private.")
    ] = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write a stock Transformers folder that loads without gptcli."""
    with job(context, debug):
        from gptcli.jobs.export import export

        result = export(
            model, out, language_model=language_model, push_to_hub=push_to_hub, public=public, overwrite=overwrite
        )
        summary = f"Exported to {result.out}, as {result.architecture}. Its README.md shows how to use it."
        return show_json(result.as_json()) if json else show(summary, *[f"Uploaded to {result.url}"] * bool(result.url))
