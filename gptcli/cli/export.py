"""gptcli export"""

from pathlib import Path

from gptcli.cli import options as o
from gptcli.cli.terminal import Output

EXAMPLES = ("gptcli export runs/tickets --onnx --out tickets", "gptcli export runs/pretrain --out my-gpt")
OPTIONS = {
    "model": o.argument(str, "A run folder."),
    "out": o.option(Path, "DIR", "The folder to write.", default=...),
    "onnx": o.switch("--onnx", "Write a small classifier and a server that run without torch."),
    "precision": o.option(str, "int8|fp32", "The precision of the ONNX model. Default: int8. With fp32 it is exact."),
    "language_model": o.switch("--language-model", "Leave out the task head."),
    "push_to_hub": o.option(str, "OWNER/NAME", "Also upload it, with its card."),
    "public": o.switch("--public", "Make a new repository public, or allow one that is."),
    "overwrite": o.OVERWRITE,
}


def run(flags: o.Flags) -> Output:
    """Write a model that runs without gptcli, for Transformers or for ONNX Runtime."""
    from gptcli.jobs.export import export

    result = export(**flags)
    lines = [f"Exported to {result.out}, as {result.architecture}. Its README.md shows how to use it."]
    if result.compared:
        lines.append(f"Compared with the run, {result.changed:,} of {result.compared:,} predictions changed.")
    return Output(result, [*lines, f"Uploaded to {result.url}"] if result.url else lines)
