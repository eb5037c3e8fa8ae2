"""gptcli predict"""

import json
import shutil
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, show, table

EXAMPLES = (
    "gptcli predict runs/reviews new.csv --out predictions.csv",
    'gptcli predict runs/reviews --text "A fine film."',
    "cat texts.txt | gptcli predict runs/reviews -",
    "gptcli predict HuggingFaceTB/SmolLM2-135M tickets.csv --labels billing,delivery,login",
)
OPTIONS = {
    "model": o.argument(str, "A fine-tuned run folder, or with --labels any language model."),
    "file": o.argument(str, "CSV, TSV, JSON, JSON Lines, Parquet or xlsx, or - for standard input.", None),
    "text": o.option(list[str], "TEXT", "A text, in place of a file. Repeatable; a pair takes two."),
    "labels": o.option(str, "A,B,C", "Classify into these classes by the meaning of their names, with no training."),
    "out": o.option(Path, "FILE", "A .csv, .tsv, .xlsx, .jsonl or .parquet file. Default: print, as CSV in a pipe."),
    "probabilities": o.switch("--probabilities", "Add a column with the probability of each class."),
    "threshold": o.THRESHOLD,
    "overwrite": o.switch("--overwrite", "Replace the output file if it exists."),
    "batch_size": o.option(int, "N", "The most rows to hold in memory at once. Default: 512."),
    **o.COLUMNS | o.READING | o.DEVICE,
    "json": o.OUTPUT["json"],
}
_ROWS_IN_A_TABLE = 200


def run(flags: o.Flags) -> Output:
    """Add a model's predictions to the rows of a file, or to texts."""
    from gptcli.jobs.predict import predict

    if "file" in flags:
        flags["file"] = sys.stdin.buffer if flags["file"] == "-" else Path(flags["file"])
    if flags.pop("json", False) or "out" in flags:
        result = predict(**flags)
        return Output(result, [f"Wrote {result.rows:,} predictions to {result.out}.", *_notes(result)])
    # By way of a file, so that no rows pile up in memory and a failure prints none.
    with TemporaryDirectory(prefix="gptcli-") as folder:
        is_terminal = sys.stdout.isatty()
        path = Path(folder, "predictions.jsonl" if is_terminal else "predictions.csv")
        result = predict(**flags, out=path)
        if is_terminal:
            _show_as_tables(path)
        else:
            _copy_to_stdout(path)
    show(*_notes(result), stderr=True)
    return Output(result, [])


def _notes(result: Any) -> list[str]:
    notes = []
    if result.truncated:
        notes.append(f"{result.truncated:,} of the rows were truncated.")
    if result.out_of_scope:
        notes.append(f"{result.out_of_scope:,} of the rows are out of scope: they are like none of the classes.")
    if result.unanswered:
        notes.append(f"{result.unanswered:,} of the {result.rows:,} predictions are left empty by --threshold.")
    return notes


def _copy_to_stdout(path: Path) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # the file's own bytes, in any locale
    with path.open(encoding="utf-8", newline="") as file:
        shutil.copyfileobj(file, sys.stdout)


def _show_as_tables(path: Path) -> None:
    with path.open("rb") as lines:
        while rows := list(map(json.loads, islice(lines, _ROWS_IN_A_TABLE))):
            columns = list(rows[0])
            show(table(columns, [list(map(_for_reading, row.values())) for row in rows], left=len(columns)))


def _for_reading(cell: object) -> str:
    from gptcli.tables import cell_text

    return cell_text(round(cell, 3) if isinstance(cell, float) else cell)
