"""gptcli compare"""

from pathlib import Path

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, table

EXAMPLES = ("gptcli compare runs/rte runs/rte-lora", "gptcli compare runs/a runs/b --file labelled.csv")
OPTIONS = {
    "run_a": o.argument(str, "A fine-tuned run, or a cell of a study."),
    "run_b": o.argument(str, "Another."),
    "split": o.option(str, "S", "A whole split. Default: the dev examples that both were scored on."),
    "data": o.DATA,
    **o.panel(o.OWN_FILE, file=o.option(Path, "FILE", "A labelled file to compare them on.")),
    **o.COLUMNS | o.LABEL | o.READING | o.DEVICE,
}


def run(flags: o.Flags) -> Output:
    """Give the difference of two runs' scores on the same examples, with its interval."""
    from gptcli.jobs.compare import compare
    from gptcli.results import format_interval, format_metric

    result = compare(**flags)
    values = [(flags["run_a"], result.a), (flags["run_b"], result.b), ("The second less the first", result.difference)]
    rows = [[name, format_metric(result.metric, value)] for name, value in values]
    verdict = "These examples are too few for an interval."
    if result.low is not None and result.high is not None:
        spans_zero = result.low <= 0 <= result.high
        finding = "so chance can explain it" if spans_zero else "so the choice of examples does not explain it"
        verdict = f"Its 95% interval is {format_interval(result.metric, (result.low, result.high))}, {finding}."
    header = [f"{result.split}, {result.examples:,} examples", result.metric]
    caveat = "Another seed would differ again: `gptcli ablate` covers that."
    return Output(result, [table(header, rows), "", verdict, caveat])
