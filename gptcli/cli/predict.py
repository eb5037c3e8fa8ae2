"""gptcli predict"""

from pathlib import Path

from gptcli.cli import options as o
from gptcli.cli.terminal import Output

EXAMPLES = ("gptcli predict runs/reviews new.csv --out predictions.csv",)
OPTIONS = {
    "model": o.argument(str, "A fine-tuned run folder."),
    "file": o.argument(Path, "CSV, TSV, JSON, JSON Lines, Parquet or xlsx."),
    "out": o.option(Path, "FILE", "A .csv, .tsv or .jsonl file to write.", default=...),
    "probabilities": o.switch("--probabilities", "Add a column for each class."),
    "overwrite": o.switch("--overwrite", "Replace a file that is not earlier predictions."),
    "batch_size": o.option(int, "N", "Rows in memory at once. Default: 512."),
    **o.COLUMNS | o.READING | o.DEVICE,
}


def run(flags: o.Flags) -> Output:
    """Add a fine-tuned model's predictions to the rows of a file."""
    from gptcli.jobs.predict import predict

    result = predict(**flags)
    summary = f"Wrote {result.rows:,} predictions to {result.out}. {result.truncated:,} of the rows were truncated."
    return Output(result, [summary])
