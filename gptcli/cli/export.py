"""gptcli export"""

from pathlib import Path

from gptcli.cli import options as o
from gptcli.cli.terminal import Output

EXAMPLES = ("gptcli export runs/pretrain --out my-gpt", "gptcli export runs/rte --out rte --push-to-hub USER/gpt-rte")
OPTIONS = {
    "model": o.argument(str, "A run folder."),
    "out": o.option(Path, "DIR", "The folder to write.", default=...),
    "language_model": o.switch("--language-model", "Leave out the task head."),
    "push_to_hub": o.option(str, "OWNER/NAME", "Also upload it, with its card."),
    "public": o.switch("--public", "Make a new repository public, or allow one that is."),
    "overwrite": o.OVERWRITE,
}


def run(flags: o.Flags) -> Output:
    """Write a stock Transformers folder that loads without gptcli, and check it against the run."""
    from gptcli.jobs.export import export

    result = export(**flags)
    summary = f"Exported to {result.out}, as {result.architecture}. Its README.md shows how to use it."
    return Output(result, [summary, f"Uploaded to {result.url}"] if result.url else [summary])
