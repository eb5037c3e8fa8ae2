"""gptcli inspect"""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from gptcli.cli import options as o
from gptcli.cli.terminal import Output, table

EXAMPLES = (
    'gptcli inspect distilbert/distilgpt2 "The cat sat on the mat." --out page.html',
    'gptcli inspect runs/rte "It rained all day." "The street is wet."',
    "gptcli inspect runs/tickets --file new.csv --row 4",
)
OPTIONS = {
    "model": o.argument(str, "A run folder, a Transformers model folder, or a Hub id."),
    "texts": o.argument(list[str], "The text, in quotes. Give two for a pair.", None),
    "text": o.option(list[str], "TEXT", "Another way to give a text, as in predict. Repeat it for a pair."),
    "file": o.option(Path, "FILE", "A table to take one row from, in place of a text. Multiple choice needs it."),
    "row": o.option(int, "N", "The row of --file, counting from 1 below the header. Default: 1."),
    "out": o.option(Path, "PAGE.html", "Also write an interactive page, which shows attention too."),
    "overwrite": o.switch("--overwrite", "Replace the page if it exists."),
    **o.COLUMNS | o.READING | o.DEVICE,
}
_MAX_ROWS = 8


def run(flags: o.Flags) -> Output:
    """Show what a model does with a text: token losses, attention, and the words behind a prediction."""
    from gptcli.jobs.inspect import inspect

    result = inspect(text=[*flags.pop("texts", []), *flags.pop("text", [])], **flags)
    if result.inputs:
        report: list[Any] = ["The model reads:", *result.inputs, "", f"Prediction: {_quote(result.prediction)}"]
    else:
        report = [f"Likeliest next tokens: {', '.join(map(_format, result.tokens[-1].next))}"]
    for header, rows in _tables(result).items():
        report += ["", table(list(header), rows[:_MAX_ROWS], left=len(header) - 1)] if rows else []
    last = f"Wrote {result.out}. Open it in a browser." if result.out else "Add --out page.html to see every view."
    return Output(result, [*report, "", *result.notes, last])


def _tables(result: Any) -> dict[tuple[str, ...], list[list[str]]]:
    """Return the rows under each header, the most important first."""
    if not result.inputs:
        pairs = sorted(pairwise(result.tokens), key=lambda pair: -(pair[1].loss or 0))
        rows = [[_quote(token.text), _format(before.next[0]), f"{token.loss or 0:.2f}"] for before, token in pairs]
        return {("Least expected tokens", "Likeliest there", "Loss"): rows}
    classes = sorted(result.classes, key=lambda one: -one.probability)
    words = sorted(result.words, key=lambda word: -abs(word.effect))
    neighbours = [[row.text, _quote(row.label), f"{row.similarity:.2f}"] for row in result.neighbours]
    return {
        ("Class", "Probability"): [[one.text, f"{one.probability:.3f}"] for one in classes],
        ("Word", "Effect"): [[word.text, f"{word.effect:+z.3f}"] for word in words],
        ("Nearest training rows", "Label", "Similarity"): neighbours,
    }


def _quote(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _format(candidate: Any) -> str:
    return f"{_quote(candidate.text)} {candidate.probability:.1%}"
