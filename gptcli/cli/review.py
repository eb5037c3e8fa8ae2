"""gptcli review"""

from pathlib import Path
from typing import Any

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, next_step

EXAMPLES = (
    "gptcli review tickets.csv --labels billing,delivery,login --out round-1.csv",
    "gptcli review round-1.csv --count 100 --out round-2.csv",
)
OPTIONS = {
    "file": o.argument(Path, "A sheet of texts, of which any number have a label."),
    "out": o.option(Path, "FILE", "The sheet to write, with three columns added.", default=...),
    "count": o.option(int, "N", "How many unlabelled rows to mark for labelling. Default: 50."),
    "labels": o.option(str, "A,B,C", "The names of classes that have no rows yet."),
    "model": o.option(str, "M", "The language model that reads the texts. Default: SmolLM2-135M."),
    "overwrite": o.switch("--overwrite", "Replace the output file if it exists."),
    **o.panel(
        o.OWN_FILE,
        text_columns=o.COLUMNS["text_columns"],
        label_column=o.option(str, "NAME", "The column that holds the labels."),
    ),
    **o.READING | o.DEVICE,
}
_GAIN_WORTH_LABELLING_FOR = 0.01


def run(flags: o.Flags) -> Output:
    """Say which rows of a sheet to label next, and which labels are probably wrong."""
    from gptcli.jobs.review import review
    from gptcli.results import format_interval

    result = review(**flags)
    report: list[Any] = [f"\n{result.labelled:,} rows are labelled, and {result.unlabelled:,} are not."]
    if result.accuracy is None or result.accuracy_with_half is None:
        report += ["That is too few labels to estimate the accuracy."]
    else:
        interval = format_interval("accuracy", result.interval)
        report += [
            f"Cross-validated accuracy so far, before any fine-tuning: {100 * result.accuracy:.1f} (95%: {interval})."
        ]
        is_rising = result.accuracy - result.accuracy_with_half >= _GAIN_WORTH_LABELLING_FOR
        trend = "more labels are still helping" if is_rising else "more labels have shown little gain"
        report += [f"With half of these labels it is {100 * result.accuracy_with_half:.1f}, so {trend}."]
    report += [f"\nWrote {result.rows:,} rows to {result.out}."]
    if result.to_label:
        report += [f'Fill in the column "{result.label_column}" on the {result.to_label:,} rows marked "label".']
    if result.to_check:
        report += [f'Look again at the {result.to_check:,} rows marked "check", whose label may be wrong.']
    report += ["Then run review on that file for another round, or train on it."]
    return Output(result, [*report, next_step("gptcli", "finetune", "--train", result.out)])
