"""Scores as a user reads them. A command imports this only once it runs, as `--help` needs no result types."""

from rich.console import RenderableType

from gptcli.cli.terminal import literal, table
from gptcli.results import Score, TextScore, ZeroShotResult, format_interval, format_metric, interval_of

_MOST_CLASSES_SHOWN, _WIDEST_MATRIX = 50, 12


def _describe_split(score: Score) -> str:
    if score.unanswered:
        return f"{score.split}, the {score.examples:,} answered of {score.examples + score.unanswered:,}"
    if score.examples < score.split_examples:
        return f"{score.split}, a sample of {score.examples:,} of {score.split_examples:,}"
    return f"{score.split}, {score.examples:,} examples"


def text_report(result: TextScore) -> list[RenderableType]:
    rows = [[name, "-" if value is None else f"{value:,.4f}"] for name, value in result.metrics.items()]
    return ["", table(["Metric", f"{result.tokens:,} tokens, context {result.context}, stride {result.stride}"], rows)]


def zero_shot_report(result: ZeroShotResult) -> list[RenderableType]:
    rows = []
    for score in result.tasks:
        for name, value in score.metrics.items():
            interval = format_interval(name, interval_of(score, name))
            chance = format_metric(name, score.baseline.get(name))
            rows.append([score.task, _describe_split(score), name, format_metric(name, value), interval, chance])
    notes = [f"{score.task}: {score.truncated:,} examples were truncated." for score in result.tasks if score.truncated]
    notes += [f"{score.task}: the same answer to every example." for score in result.tasks if score.predicts_one_class]
    return ["", table(["Task", "Split", "Metric", "Zero-shot", "95% interval", "Chance"], rows, left=3), *notes]


def score_report(score: Score) -> list[RenderableType]:
    items: list[RenderableType] = [""]
    if score.metrics:
        baseline = "Always the mean" if "pearson" in score.metrics or "rmse" in score.metrics else "Majority class"
        columns = {
            f"This model ({_describe_split(score)})": score.metrics,
            f"{baseline} ({score.split})": score.baseline,
        }
        if score.bag_of_words:
            columns[f"Bag of words ({score.split})"] = score.bag_of_words
        if score.paper:
            columns["Paper (test)"] = score.paper
        titles = {name: f"{name}, {count:,} examples" for name, count in score.metric_examples.items()}
        rows = [
            [titles.get(name, name), *(format_metric(name, values.get(name)) for values in columns.values())]
            for name in score.metrics
        ]
        for name, row in zip(score.metrics, rows, strict=True):
            if interval := interval_of(score, name):
                row[1] += f" (95%: {format_interval(name, interval)})"
        items += [table([score.task, *columns], rows)]
    else:
        items += [f"{score.task} ({_describe_split(score)}) has no labels, so there is no score."]
    items += _against_bag_of_words(score)
    if score.unanswered:
        items += [
            f"{score.unanswered:,} predictions under the threshold {score.threshold:g} are empty, and not scored."
        ]
    if score.truncated:
        items += [f"{score.truncated:,} of these examples were truncated."]
    if score.chosen_on_dev:
        items += ["The epoch was chosen on dev, which flatters this score."]
    if score.predicts_one_class:
        items += [literal("The model gives the same answer to every example.", "yellow")]
    if score.mistakes:
        items += [f"The wrong rows, the most confident first: {score.mistakes}"]
    return items + [f"Predictions: {path}" for path in score.submission]


def _against_bag_of_words(score: Score) -> list[RenderableType]:
    name = next(iter(score.bag_of_words), "")
    ours, theirs = score.metrics.get(name), score.bag_of_words.get(name)
    if theirs is None:
        return []
    about = f"Bag of words is TF-IDF with a linear model, trained on {score.bag_of_words_examples:,} examples."
    if score.threshold is not None or (ours is not None and ours > theirs):  # the baseline has no threshold
        return [about]
    verdict = "The fine-tuned model does not beat it. Try more rows, more --epochs or another --model."
    return [about, literal(verdict, "yellow")]


def class_report(score: Score) -> list[RenderableType]:
    return [*_classes_report(score), *_threshold_report(score), *_confidence_report(score)]


def _classes_report(score: Score) -> list[RenderableType]:
    if not score.classes:
        return []
    shown, names = score.classes[:_MOST_CLASSES_SHOWN], ("precision", "recall", "f1")
    rows = [
        [one.label, *(format_metric(name, getattr(one, name)) for name in names), f"{one.examples:,}"] for one in shown
    ]
    items: list[RenderableType] = ["", table([f"Class ({score.split})", "Precision", "Recall", "F1", "Examples"], rows)]
    if not score.confusion or len(score.classes) > _WIDEST_MATRIX:
        if score.confusion or len(score.classes) > len(shown):
            items += ["--json has every class, and any confusion matrix."]
        return items
    rows = [
        [one.label, *(f"{count:,}" for count in counts)] for one, counts in zip(shown, score.confusion, strict=True)
    ]
    return [*items, "", table(["Confusion: true \\ predicted", *(one.label for one in shown)], rows)]


def _threshold_report(score: Score) -> list[RenderableType]:
    """A row for each threshold. Two classes stand side by side, the one that the threshold is for first."""
    if not score.thresholds:
        return []
    labels = list(dict.fromkeys(one.label for one in score.thresholds))
    header = [f"--threshold ({score.split})"]
    for label in labels:
        header += [f"Predicted {label}" if label else "Predicted", "Precision", "Recall"]
    rows: dict[float, list[str]] = {}
    for one in score.thresholds:
        row = rows.setdefault(one.threshold, [f"{one.threshold:g}"])
        row += [f"{one.predicted:,}", format_metric("precision", one.precision), format_metric("recall", one.recall)]
    items: list[RenderableType] = ["", table(header, list(rows.values()))]
    if score.auc is not None:
        mean = "" if len(labels) == 2 else ", as a mean over the labels"
        items += [f"AUC (area under the ROC curve{mean}): {format_metric('auc', score.auc)}"]
    return items


def _confidence_report(score: Score) -> list[RenderableType]:
    if score.calibration_error is None:
        return []
    rows = []
    for one in score.confidence_bins:
        percentages = [f"{100 * share:.1f}" for share in (one.confidence, one.accuracy)]
        rows.append([f"{one.low:g} to {one.high:g}", f"{one.examples:,}", *percentages])
    header = [f"Confidence ({score.split})", "Examples", "Mean confidence", "Right"]
    gap = f"On average, confidence is {100 * score.calibration_error:.1f} points from how often the model is right."
    return ["", table(header, rows), gap]
