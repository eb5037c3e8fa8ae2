"""gptcli check"""

from pathlib import Path
from typing import Any

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, table

EXAMPLES = ("gptcli check", "gptcli check --device cuda:1 --out check.json")
OPTIONS = {
    "out": o.option(Path, "FILE", "Also write the result as JSON, for a bug report."),
    "overwrite": o.switch("--overwrite", "Replace a file that is not an earlier check."),
    "device": o.DEVICE["device"],
}


def run(flags: o.Flags) -> Output:
    """Test this machine's device in about a minute: the fast paths, a resume and the speed."""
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
    failure = "A check failed. Do not trust that path on this device; --out FILE saves the details for a bug report."
    return Output(result, report, None if result.passed else failure)
