"""The findings, and the two halves of Figure 2."""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from textwrap import fill
from typing import Any

from gptcli.results import ClaimResult, metric_scale
from gptcli.studies.report.tables import StudyScores, claim_in_words, verdict_in_words

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # told apart with any colour vision
_STYLES = (("-", "o"), ("--", "s"), (":", "^"))


def draw(scores: StudyScores) -> bytes | None:
    """Return the study's figure as a PNG, or None if it has none or nothing to show yet."""
    if scores.study.figure is None or not any(score.status == "done" for score in scores.scores):
        return None
    return _png(partial(_draw_layers if scores.study.figure == "layers" else _draw_updates, scores=scores), 3.8)


def draw_findings(claims: list[ClaimResult]) -> bytes | None:
    is_measured = any(claim.difference is not None for claim in claims)
    return _png(partial(_draw_claims, claims=claims), 1.1 + 0.6 * len(claims)) if is_measured else None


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
        scale = metric_scale(claim.metric)
        if claim.difference is not None:
            colour = "grey" if claim.verdict == "no verdict" else _COLOURS[0]
            margin = None if claim.high is None else scale * (claim.high - claim.difference)
            axes.errorbar(scale * claim.difference, row, xerr=margin, fmt="o", color=colour, capsize=4)
        if claim.paper_difference is not None:
            axes.plot(scale * claim.paper_difference, row + 0.22, "D", color=_COLOURS[1])
    axes.plot([], [], "o-", color=_COLOURS[0], label="ours, with its 95% interval")
    if any(claim.paper_difference is not None for claim in claims):
        axes.plot([], [], "D", color=_COLOURS[1], label="the paper, on the same tasks")
    axes.axvline(0, color="black", linewidth=0.8)
    labels = [f"{fill(claim_in_words(claim), 40)}\n({verdict_in_words(claim)})" for claim in claims]
    axes.set_yticks(range(len(claims)), labels)
    axes.set(xlabel="Difference in score, points", ylim=(len(claims) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=2)


def _draw_layers(figure: Any, scores: StudyScores) -> None:
    """A panel for each task, as their scores lie far apart. Bars are one standard deviation over seeds."""
    layers = {variant.name: int(variant.settings["transfer_layers"]) for variant in scores.study.variants}
    for number, (axes, task) in enumerate(
        zip(figure.subplots(1, len(scores.tasks), squeeze=False)[0], scores.tasks, strict=True)
    ):
        columns = [column for column in scores.columns() if column.task is task]
        scale = metric_scale(task.metrics[0])
        for column, (line, marker) in zip(columns, _STYLES, strict=False):
            points = [(layers[v.name], summary) for v in scores.study.variants if (summary := column.summary(v)).values]
            axes.errorbar(
                [x for x, _ in points],
                [scale * summary.mean for _, summary in points],
                [scale * (summary.spread or 0) for _, summary in points],
                color=_COLOURS[number % len(_COLOURS)],
                linestyle=line,
                marker=marker,
                markersize=5,
                markerfacecolor="white" if line != "-" else None,
                label=column.details.partition("\n")[2] + " examples",
            )
        if (baseline := columns[0].baseline) is not None:
            axes.axhline(scale * baseline, color="grey", linestyle=":", label=f"majority class ({columns[0].split})")
        axes.set(title=task.display_name, xlabel="Layers transferred", xticks=sorted(set(layers.values())))
        name = task.metrics[0].replace("_", " ").capitalize()
        axes.set_ylabel(f"{name} (%)" if scale == 100 else "RMSE")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _draw_updates(figure: Any, scores: StudyScores) -> None:
    axes = figure.subplots()
    for number, column in enumerate(scores.columns()):
        chance, rule = column.baseline or 0, column.task.zero_shot
        ceiling, colour = (rule and rule.ceiling) or 1, _COLOURS[number % len(_COLOURS)]
        for variant, (line, marker) in zip(scores.study.variants, _STYLES, strict=False):
            steps = [step for _, one, step in scores.lines() if one is variant and column.summary(variant, step).values]
            values = [(column.summary(variant, step).mean - chance) / (ceiling - chance) for step in steps]
            axes.plot(
                steps, values, line, color=colour, marker=marker, markersize=4, mfc=colour if line == "-" else "white"
            )
        axes.plot([], [], color=colour, linewidth=4, label=f"{column.title} ({column.details.partition(chr(10))[2]})")
    for variant, (line, marker) in zip(scores.study.variants, _STYLES, strict=False):
        face = "black" if line == "-" else "white"
        axes.plot([], [], line, color="black", marker=marker, markersize=4, mfc=face, label=variant.display_name)
    axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    axes.set(xscale="log", xlabel="Pretraining updates", ylabel="Relative score (0: chance, 1: best earlier)")
    snapshots = sorted({score.step for score in scores.scores if score.step})
    axes.set_xticks(snapshots, [f"{step:,}" for step in snapshots])
    axes.minorticks_off()
    figure.legend(loc="outside right center", handlelength=3)
