"""gptcli compare"""

from pathlib import Path

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, table

EXAMPLES = ("gptcli compare runs/rte runs/rte-lora", "gptcli compare runs/a runs/b --file labelled.csv")
OPTIONS = {
    "run_a": o.argument(str, "A fine-tuned run, or a cell of a study."),
    "run_b": o.argument(str, "The run to compare it with."),
    "split": o.option(str, "S", "Compare on this whole split. Default: the rows that the runs were scored on."),
    "data": o.DATA,
    **o.panel(o.OWN_FILE, file=o.option(Path, "FILE", "A labelled file to compare them on.")),
    **o.COLUMNS | o.LABEL | o.READING | o.DEVICE,
}


def run(flags: o.Flags) -> Output:
    """Compare two runs on the same examples, and give the interval of their difference."""
    from gptcli.jobs.compare import compare
    from gptcli.results import format_interval, format_metric

    result = compare(**flags)
    values = [
        (flags["run_a"], result.a),
        (flags["run_b"], result.b),
        ("Difference (second − first)", result.difference),
    ]
    rows = [[name, format_metric(result.metric, value)] for name, value in values]
    verdict = "These examples are too few for an interval."
    if result.low is not None and result.high is not None:
        spans_zero = result.low <= 0 <= result.high
        finding = "so chance can explain it" if spans_zero else "so the choice of examples does not explain it"
        verdict = f"Its 95% interval is {format_interval(result.metric, (result.low, result.high))}, {finding}."
    header = [f"{result.split}, {result.examples:,} examples", result.metric]
    caveat = "The interval does not cover the choice of seed. To compare over several seeds, use `gptcli ablate`."
    notes = (
        [f"{result.overlap:,} rows are left out, as one of the models was trained on them."] if result.overlap else []
    )
    if result.overlap is None:
        notes = ["One model's training rows are not known. If these rows are among them, its score is too high."]
    return Output(result, [table(header, rows), "", verdict, *notes, caveat])
