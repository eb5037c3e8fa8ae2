"""gptcli predict"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from gptcli.cli import options as o
from gptcli.cli.terminal import job, show, show_json

EXAMPLES = ("gptcli predict runs/reviews new.csv --out predictions.csv",)


def command(
    context: Context,
    model: Annotated[str, Argument(help="A fine-tuned run folder.")],
    file: Annotated[Path, Argument(help="CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv or .jsonl file to write.")],
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows in memory at once. Default: 512.")] = None,
    text_column: o.TextColumn = None,
    choice_column: o.ChoiceColumn = None,
    device: o.Device = None,
    precision: o.Precision = None,
    json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Add a fine-tuned model's predictions to the rows of a file."""
    with job(context, debug):
        from gptcli.jobs.predict import predict

        flags = o.given(batch_size=batch_size, text_columns=text_column, choice_columns=choice_column)
        result = predict(model, file, out, **flags, **o.given(device=device, precision=precision))
        summary = f"Wrote {result.rows:,} predictions to {result.out}. {result.truncated:,} of the rows were truncated."
        return show_json(result.as_json()) if json else show(summary)
