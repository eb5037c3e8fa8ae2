"""Plot a study: its claims, its scores against a setting or the pretraining step, and its loss curves."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from itertools import product
from textwrap import fill
from typing import Any

import numpy as np

from gptcli.data.tasks.recipe import Task
from gptcli.metrics import find_metric
from gptcli.results import ClaimResult
from gptcli.runs.metrics_log import read_log
from gptcli.studies.cell import Cell
from gptcli.studies.recipe import Variant, as_number
from gptcli.studies.report.document import Section
from gptcli.studies.report.tables import StudyScores, format_claim, format_verdict

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # told apart with any colour vision
_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
_MAX_LINES, _PANELS_ACROSS = 24, 2
_LOG_RATIO = 8  # values that are this far apart get a logarithmic axis
Lines = dict[str, list[tuple[str, Variant, int | None]]]  # each line's points: the x value, a variant and its snapshot
Shorten = Callable[[str], str]  # removes local paths from a text
_legend_text = partial(fill, width=26, break_long_words=False)


def draw_scores(section: Section, shorten: Shorten) -> bytes | None:
    """Plot the scores against the pretraining step or a varied setting. Return a PNG, or None if there is no plot."""
    scores, study, key = section.scores, section.scores.study, section.scores.study.swept_key
    if study.figure == "curves":
        return draw_curves(section, shorten)
    lines: Lines = {}
    if key:
        layers = {model.variant.name: model.model.config.n_layer for model in section.models}
        for variant, step in {variant.name: (variant, step) for _, variant, step in scores.lines()}.values():
            label, value = map(shorten, study.place_in_sweep(variant, key))
            is_every_layer = key == "transfer_layers" and as_number(value) is None
            lines.setdefault(label, []).append((str(layers[variant.name]) if is_every_layer else value, variant, step))
    else:
        lines = {shorten(name): [(str(n), v, n) for n, v in found] for name, found in scores.snapshots().items()}
    if not lines or not any(score.status == "done" for score in scores.scores):
        return None
    label = "Layers transferred" if key == "transfer_layers" else key or "Pretraining step"
    rows = math.ceil(max(len(scores.tasks), 1) / _PANELS_ACROSS)
    return _png(partial(_draw_panels, scores=scores, lines=lines, x_label=label, rows=rows), 0.8 + 2.9 * rows)


def draw_curves(section: Section, shorten: Shorten) -> bytes | None:
    finished = {title: [m for m in seeds if m.pretraining_result] for title, seeds in section.pretrained.items()}
    finished = {shorten(title): seeds for title, seeds in finished.items() if seeds}
    return _png(partial(_draw_curves, models=finished), 4.2) if 0 < len(finished) <= _MAX_LINES else None


def draw_findings(claims: list[ClaimResult]) -> bytes | None:
    if len(claims) > _MAX_LINES or all(claim.difference is None for claim in claims):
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
    axes.plot([], [], "o-", color=_COLOURS[0], label="this study, with its 95% interval")
    if any(claim.paper_difference is not None for claim in claims):
        axes.plot([], [], "D", color=_COLOURS[1], label="the paper, on the same tasks")
    axes.axvline(0, color="black", linewidth=0.8)
    labels = [f"{fill(format_claim(claim), 40)}\n({format_verdict(claim)})" for claim in claims]
    axes.set_yticks(range(len(claims)), labels)
    is_in_points = all(find_metric(claim.metric).is_fraction for claim in claims)
    axes.set_xlabel("Difference in score, points" if is_in_points else "Difference (a positive one supports the claim)")
    axes.set_ylim(len(claims) - 0.5, -0.5)
    figure.legend(loc="outside upper right", ncols=2)


def _draw_panels(figure: Any, scores: StudyScores, lines: Lines, x_label: str, rows: int) -> None:
    """Draw a panel for each task, as their scores lie far apart, and in it each line once for each split."""
    tasks: Sequence[Task | None] = scores.tasks or (None,)
    values = list(dict.fromkeys(value for points in lines.values() for value, *_ in points))
    splits = list(dict.fromkeys(score.split for score in scores.scores))
    for number, task in enumerate(tasks):
        axes = figure.add_subplot(rows, min(len(tasks), _PANELS_ACROSS), number + 1)
        positions, is_numeric = _set_horizontal_axis(axes, values)
        columns = [column for column in scores.columns() if column.task is task and column.part is None]
        metric = find_metric(columns[0].metric)
        for (place, name), column in product(enumerate(lines), columns):
            split = splits.index(column.split)
            colour = _COLOURS[(place if len(lines) > 1 else split) % len(_COLOURS)]
            line, marker = _STYLES[(split + place // len(_COLOURS)) % len(_STYLES)]
            shift = 0 if is_numeric else 0.4 * ((place + 0.5) / len(lines) - 0.5)  # side by side
            found = [(positions[value] + shift, column.summary(variant, step)) for value, variant, step in lines[name]]
            points = sorted((x, one.mean, *(one.interval or [one.mean] * 2)) for x, one in found if one.values)
            x, mean, low, high = np.reshape(points, (-1, 4)).T
            label = ", ".join(filter(None, [name, column.split if len(splits) > 1 else ""])) or "score"
            style = {"color": colour, "linestyle": line if is_numeric else "", "marker": marker, "label": label}
            errors = metric.scale * np.abs([mean - low, high - mean])
            axes.errorbar(x, metric.scale * mean, errors, markersize=4, capsize=3, **style)
        if (baseline := columns[0].baseline) is not None:
            axes.axhline(
                metric.scale * baseline, color="black", linestyle=":", label=scores.baseline_name(scores.tasks)
            )
        if task and task.zero_shot and scores.study.zero_shot and task.zero_shot.ceiling and baseline is not None:
            _add_relative_axis(axes, metric.scale * baseline, metric.scale * task.zero_shot.ceiling)
        words = {value for variant in scores.study.variants if (value := columns[0].bag_of_words(variant)) is not None}
        if len(words) == 1:  # otherwise it depends on the setting, and the table has each value
            axes.axhline(metric.scale * words.pop(), color="grey", linestyle="--", label="TF-IDF baseline")
        axes.set(title=f"{columns[0].title} ({columns[0].scored_on})", xlabel=x_label)
        axes.set_ylabel(f"{metric.title}{' (%)' if metric.is_fraction else ''}")
    legend = {one.get_label(): one for axes in figure.axes for one in axes.get_legend_handles_labels()[0]}
    if len(legend) <= _MAX_LINES / 2:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, title="Bars are 95% intervals.")


def _add_relative_axis(axes: Any, chance: float, best: float) -> None:
    """Add the scale of the paper's Figure 2, on which 0 is chance and 1 is the best earlier score."""
    functions = (lambda score: (score - chance) / (best - chance), lambda value: chance + value * (best - chance))
    axes.secondary_yaxis("right", functions=functions).set_ylabel(f"Relative (1 is {best:.1f})")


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
    axes.set_xticks(shown, [f"{number:,g}" for number in shown], rotation=45 if len(shown) > 6 else 0)
    return numbers, True


def _draw_curves(figure: Any, models: dict[str, list[Cell]]) -> None:
    """Plot the smoothed training loss. What lies above the unigram loss is cut off, or it would flatten the rest."""
    from matplotlib.ticker import EngFormatter

    axes, tops, unigram_losses = figure.subplots(), [], set()
    for (title, seeds), ((line, _), colour) in zip(models.items(), product(_STYLES, _COLOURS), strict=False):
        results = [model.pretraining_result for model in seeds if model.pretraining_result]
        logs = [read_log(model.folder) for model in seeds if model.folder]
        entries = sorted((entry["step"], entry["loss"]) for log in logs for entry in log if entry.get("loss"))
        if not entries:
            continue
        stretches = np.array_split(np.array(entries), min(len(entries) // len(seeds) or 1, 60))
        steps, losses = np.transpose([stretch.mean(axis=0) for stretch in stretches])
        tokens = results[0].tokens
        axes.plot(steps / results[0].steps * tokens, losses, line, color=colour, label=_legend_text(title))
        axes.plot(tokens, np.mean([result.val_loss for result in results]), "o", color=colour, markersize=5)
        unigram_losses.add(results[0].unigram_loss)
        tops += [results[0].unigram_loss, losses[-1], *(result.val_loss for result in results)]
    for number, loss in enumerate(sorted(unigram_losses)):  # each corpus and tokenizer has its own
        axes.axhline(loss, color="black", linestyle=":", label=None if number else "unigram loss")
    axes.plot([], [], "o", color="black", markersize=5, label="held-out loss at the end")
    axes.set_title("Training loss, smoothed and averaged over any seeds", fontsize=9)
    axes.set(xlabel="Pretraining tokens", ylabel="Loss, nats per token")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if tops:
        lowest = axes.dataLim.ymin
        room = 0.05 * (max(tops) - lowest) or 0.1
        axes.set_ylim(lowest - room, max(tops) + room)
    figure.legend(loc="outside right center")
