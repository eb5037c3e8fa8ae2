"""The findings, a score against a setting, scores during pretraining, and the pretraining's loss curves."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from itertools import cycle, product
from textwrap import fill
from typing import Any

import numpy as np

from gptcli.data.tasks.recipe import Task
from gptcli.metrics import find_metric
from gptcli.results import ClaimResult
from gptcli.runs.logbook import read_log
from gptcli.studies.plan import VariantModel
from gptcli.studies.recipe import Variant, as_number
from gptcli.studies.report.document import Section
from gptcli.studies.report.scores import Summary
from gptcli.studies.report.tables import Column, StudyScores, ceiling_of, claim_in_words, verdict_in_words
from gptcli.studies.starts import CHECKPOINT

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # told apart with any colour vision
_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
_MOST_LINES, _PANELS_ACROSS = 24, 3
_LOG_RATIO = 8  # values that are this far apart get a logarithmic axis
_legend_text = partial(fill, width=26, break_long_words=False)


def draw_scores(section: Section) -> bytes | None:
    """Return the study's own figure as a PNG, or None if it has none or nothing to show yet."""
    scores, key = section.scores, section.scores.study.swept_key
    if scores.study.figure == "curves":
        return draw_curves(section)
    if not any(score.status == "done" for score in scores.scores):
        return None
    if scores.draws_updates:
        return _png(partial(_draw_updates, scores=scores), 3.8)
    rows = math.ceil(max(len(scores.tasks), 1) / _PANELS_ACROSS)
    return _png(partial(_draw_sweep, section=section, key=key, rows=rows), 3.8 * rows) if key else None


def draw_curves(section: Section) -> bytes | None:
    finished = {title: [m for m in seeds if m.start.pretraining_result] for title, seeds in section.pretrained.items()}
    finished = {title: seeds for title, seeds in finished.items() if seeds}
    return _png(partial(_draw_curves, models=finished), 4.2) if 0 < len(finished) <= _MOST_LINES else None


def draw_findings(claims: list[ClaimResult]) -> bytes | None:
    if len(claims) > _MOST_LINES or all(claim.difference is None for claim in claims):
        return None
    return _png(partial(_draw_claims, claims=claims), 1.1 + 0.6 * len(claims))


def _png(draw_on: Callable[[Any], None], height: float) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "font.size": 10, "legend.frameon": False, "legend.fontsize": 9}):
        figure = Figure(figsize=(7.5, height), dpi=200, layout="constrained")
        draw_on(figure)
        for axes in figure.axes:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        image = BytesIO()
        figure.savefig(image, format="png")
    return image.getvalue()


def _draw_claims(figure: Any, claims: list[ClaimResult]) -> None:
    axes = figure.subplots()
    for row, claim in enumerate(claims):
        scale = find_metric(claim.metric).scale
        if claim.difference is not None:
            colour = "grey" if claim.verdict == "no verdict" else _COLOURS[0]
            axes.plot(scale * claim.difference, row, "o", color=colour)
            if claim.low is not None and claim.high is not None:
                axes.plot([scale * claim.low, scale * claim.high], [row, row], "|-", color=colour, markersize=8)
        if claim.paper_difference is not None:
            axes.plot(scale * claim.paper_difference, row + 0.22, "D", color=_COLOURS[1])
    axes.plot([], [], "o-", color=_COLOURS[0], label="ours, with its 95% interval")
    if any(claim.paper_difference is not None for claim in claims):
        axes.plot([], [], "D", color=_COLOURS[1], label="the paper, on the same tasks")
    axes.axvline(0, color="black", linewidth=0.8)
    labels = [f"{fill(claim_in_words(claim), 40)}\n({verdict_in_words(claim)})" for claim in claims]
    axes.set_yticks(range(len(claims)), labels)
    is_in_points = all(find_metric(claim.metric).is_fraction for claim in claims)
    axes.set_xlabel("Difference in score, points" if is_in_points else "Difference, in the claim's favour if above 0")
    axes.set_ylim(len(claims) - 0.5, -0.5)
    figure.legend(loc="outside upper right", ncols=2)


def _draw_sweep(figure: Any, section: Section, key: str, rows: int) -> None:
    """A panel for each task, as their scores lie far apart, and a line for each split and each other change."""
    scores = section.scores
    places = {variant.name: scores.study.place_in_sweep(variant, key) for variant in scores.study.variants}
    values = {name: value for name, (_, value) in places.items()}
    if key == "transfer_layers":  # leaving it out transfers every layer
        for model in section.models:
            if as_number(values[model.variant.name]) is None and not model.start.why_unavailable:
                values[model.variant.name] = str(model.start.config.n_layer)
    lines = list(dict.fromkeys(others for others, _ in places.values()))
    tasks: Sequence[Task | None] = scores.tasks or (None,)
    for number, task in enumerate(tasks):
        axes = figure.add_subplot(rows, min(len(tasks), _PANELS_ACROSS), number + 1)
        positions, is_numeric = _set_horizontal_axis(axes, list(dict.fromkeys(values.values())))
        columns = [column for column in scores.columns() if column.task is task and column.part is None]
        styled = product(lines, zip(columns, cycle(_STYLES)))
        for (others, (column, (line, marker))), colour in zip(styled, cycle(_COLOURS)):
            on_line = [(variant, step) for _, variant, step in scores.lines() if places[variant.name][0] == others]
            summaries = {variant.name: column.summary(variant, step) for variant, step in on_line}  # the last snapshots
            shift = 0 if is_numeric else 0.4 * ((lines.index(others) + 0.5) / len(lines) - 0.5)  # side by side
            points = [(positions[values[name]] + shift, one) for name, one in summaries.items() if one.values]
            label = ", ".join(filter(None, [others, column.scored_on]))
            _draw_points(axes, points, color=colour, linestyle=line if is_numeric else "", marker=marker, label=label)
        _draw_references(axes, scores, columns[0])
        metric = find_metric(columns[0].metric)
        axes.set(title=columns[0].title, xlabel="Layers transferred" if key == "transfer_layers" else key)
        axes.set_ylabel(f"{metric.title}{' (%)' if metric.is_fraction else ''}\nwith its 95% interval")
        if len(lines) * len(columns) <= _MOST_LINES / 3:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _set_horizontal_axis(axes: Any, values: list[str]) -> tuple[dict[str, float], bool]:
    """Return where each value lies, and whether that is at its number. Other values are spaced evenly."""
    numbers = {value: number for value in values if (number := as_number(value)) is not None}
    if len(numbers) < len(values):
        axes.set_xticks(range(len(values)), [fill(value, 18) for value in values])
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: place for place, value in enumerate(values)}, False
    if 0 < _LOG_RATIO * min(numbers.values()) <= max(numbers.values()):
        axes.set_xscale("log")
        axes.minorticks_off()
    shown = sorted(numbers.values())[:: math.ceil(len(numbers) / 13)]
    axes.set_xticks(shown, [f"{number:g}" for number in shown])
    return numbers, True


def _draw_points(axes: Any, points: list[tuple[float, Summary]], **style: Any) -> None:
    points = sorted(points, key=lambda point: point[0])
    places, means = [place for place, _ in points], np.array([summary.mean for _, summary in points])
    ends = np.reshape([summary.interval or (summary.mean, summary.mean) for _, summary in points], (-1, 2))
    scale = find_metric(points[0][1].metric).scale if points else 1
    axes.errorbar(places, scale * means, scale * np.abs(ends.T - means), markersize=5, capsize=3, **style)


def _draw_references(axes: Any, scores: StudyScores, column: Column) -> None:
    scale = find_metric(column.metric).scale
    if column.task and column.baseline is not None:
        label = f"{scores.baseline_name([column.task]).lower()} ({column.split})"
        axes.axhline(scale * column.baseline, color="grey", linestyle=":", label=label)
    words = {value for variant in scores.study.variants if (value := column.bag_of_words(variant)) is not None}
    if len(words) == 1:  # otherwise it depends on the setting, and the table has each
        axes.axhline(scale * words.pop(), color="grey", linestyle="--", label=f"bag of words ({column.split})")


def _draw_updates(figure: Any, scores: StudyScores) -> None:
    axes, study = figure.subplots(), scores.study
    runs: dict[str, list[tuple[int, Variant]]] = {}  # the snapshots of each pretraining
    for _, variant, step in scores.lines():
        title = variant.display_name
        if "model" in study.vary and sum(other is variant for _, other, _ in scores.lines()) == 1:
            others, model = study.place_in_sweep(variant, "model")
            title = ", ".join(filter(None, [others, CHECKPOINT.sub("", model).rstrip("@/-_")]))
        if step is not None:
            runs.setdefault(title, []).append((step, variant))
    for column, colour in zip(scores.columns(), cycle(_COLOURS)):
        chance, ceiling = column.baseline or 0, ceiling_of(column.task)
        for number, snapshots in enumerate(runs.values()):
            found = {step: one.mean for step, variant in snapshots if (one := column.summary(variant, step)).values}
            values = [(found[step] - chance) / (ceiling - chance) for step in sorted(found)]
            axes.plot(sorted(found), values, **_style_of_run(number, colour))
        axes.plot([], [], color=colour, linewidth=4, label=f"{column.title} ({column.scored_on})")
    for number, title in enumerate(runs):
        axes.plot([], [], label=_legend_text(title), **_style_of_run(number, "black"))
    axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    axes.set(xlabel="Pretraining updates", ylabel="Relative score (0 is chance)")
    steps = sorted({step for snapshots in runs.values() for step, _ in snapshots})
    axes.set_xscale("symlog", linthresh=min(filter(None, steps), default=1), linscale=0.3)  # so that 0 has a place
    axes.set_xticks(steps, [f"{step:,}" for step in steps], rotation=45 if len(steps) > 6 else 0)
    axes.minorticks_off()
    axes.autoscale(axis="x")  # its margins were those of a linear axis
    figure.legend(loc="outside right center", handlelength=3)


def _style_of_run(number: int, colour: str) -> dict[str, Any]:
    line, marker = _STYLES[number % len(_STYLES)]
    face = colour if line == "-" else "white"
    return {"linestyle": line, "color": colour, "marker": marker, "markersize": 4, "markerfacecolor": face}


def _draw_curves(figure: Any, models: dict[str, list[VariantModel]]) -> None:
    """The steep start is cut off, or it would hide the rest."""
    from matplotlib.ticker import EngFormatter

    axes, tops = figure.subplots(), []
    for (title, seeds), ((line, _), colour) in zip(models.items(), product(_STYLES, _COLOURS), strict=False):
        results = [model.start.pretraining_result for model in seeds if model.start.pretraining_result]
        logs = [read_log(model.start.folder) for model in seeds if model.start.folder]
        entries = sorted((entry["step"], entry["loss"]) for log in logs for entry in log if entry.get("loss"))
        if not entries:
            continue
        stretches = np.array_split(np.array(entries), min(len(entries) // len(seeds) or 1, 60))
        steps, losses = np.transpose([stretch.mean(axis=0) for stretch in stretches])
        tokens = results[0].tokens
        axes.plot(steps / results[0].steps * tokens, losses, line, color=colour, label=_legend_text(title))
        axes.plot(tokens, np.mean([result.val_loss for result in results]), "o", color=colour, markersize=5)
        tops += [losses[len(losses) // 5], *(result.val_loss for result in results)]
    axes.plot([], [], "o", color="black", markersize=5, label="held-out loss at the end")
    axes.set_title("Smoothed, the mean of any seeds, and without the steep start", fontsize=9)
    axes.set(xlabel="Pretraining tokens", ylabel="Training loss, nats per token")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if tops:
        lowest = axes.dataLim.ymin
        room = 0.05 * (max(tops) - lowest) or 0.1
        axes.set_ylim(lowest - room, max(tops) + room)
    figure.legend(loc="outside right center")
