"""gptcli check"""

from pathlib import Path
from typing import Any

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, table

EXAMPLES = ("gptcli check", "gptcli check --device cuda:1 --out check.json")
OPTIONS = {
    "out": o.option(Path, "FILE", "Also save the result in this .json file, for a bug report."),
    "overwrite": o.switch("--overwrite", "Replace that file if it exists."),
    "device": o.DEVICE["device"],
}


def run(flags: o.Flags) -> Output:
    """Check that training gives correct results on this machine, and measure its speed. It takes about a minute."""
    from gptcli.jobs.check import check

    result = check(**flags)
    rows = [
        [row.name, row.precision, "passed" if row.passed else "FAILED"]
        + ["-" if value is None else f"{value:.1e}" for value in (row.error, row.limit)]
        for row in result.checks
    ]
    report: list[Any] = [f"{result.hardware['name']}, torch {result.versions['torch']}\n"]
    report += [table(["Check", "Precision", "Result", "Error", "Limit"], rows, left=3), ""]
    report += [f"{row.name}, {row.precision}: {row.failure}" for row in result.checks if row.failure]
    if result.peak_flops:
        report += [
            f"Pretraining {result.preset} in {result.hardware['precision']}: {result.tokens_per_second:,.0f} tokens/s, "
            f"{result.share_of_peak:.0%} of the measured peak of {result.peak_flops / 1e9:,.0f} GFLOP/s."
        ]
    failure = "A check failed, so do not trust its results on this device. --out FILE.json saves the details."
    return Output(result, report, None if result.passed else failure)
