"""Scores as a user reads them. A command imports this only once it runs, as `--help` needs no result types."""

from collections.abc import Iterator

from rich.console import RenderableType

from gptcli.cli.terminal import literal, table
from gptcli.metrics import best_constant_f1, find_metric
from gptcli.results import Score, TextScore, ZeroShotResult, format_interval, format_metric, interval_of

_MAX_CLASSES_SHOWN, _MAX_PAIRS_SHOWN, _MIN_EXAMPLES_FOR_ADVICE = 12, 5, 20


def _describe_split(score: Score) -> str:
    name = "cross-validation" if score.split == "folds" else score.split
    if score.unanswered:
        return f"{name}, the {score.examples:,} answered of {score.examples + score.unanswered:,}"
    if score.examples < score.split_examples:
        return f"{name}, a sample of {score.examples:,} of {score.split_examples:,}"
    return f"{name}, {score.examples:,} examples"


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
    notes += [
        f"{score.task}: the same prediction for every example." for score in result.tasks if score.predicts_one_class
    ]
    return ["", table(["Task", "Split", "Metric", "Zero-shot", "95% interval", "Chance"], rows, left=3), *notes]


def score_report(score: Score, model: str = "") -> list[RenderableType]:
    """Return the table of a score beside its baselines, and what a reader must know to judge it."""
    items: list[RenderableType] = [""]
    baseline = "Always the mean" if "pearson" in score.metrics or "rmse" in score.metrics else "Majority class"
    if score.metrics:
        columns = {"This model": score.metrics, baseline: score.baseline}
        columns |= {"TF-IDF baseline": score.bag_of_words, "Paper (test)": score.paper}
        columns = {title: values for title, values in columns.items() if values}
        titles = {name: f"{name}, {count:,} examples" for name, count in score.metric_examples.items()}
        rows = [
            [titles.get(name, name), *(format_metric(name, values.get(name)) for values in columns.values())]
            for name in score.metrics
        ]
        for name, row in zip(score.metrics, rows, strict=True):
            if interval := interval_of(score, name):
                row[1] += f" (95%: {format_interval(name, interval)})"
        title = f"{score.task} ({_describe_split(score)}){f', from {model}' if model else ''}"
        items += [literal(title, "bold"), table(["Metric", *columns], rows)]
    else:
        items += [f"{score.task} ({_describe_split(score)}) has no labels, so there is no score."]
    items += [literal(verdict, "yellow") for verdict in _verdicts(score, baseline.lower())]
    return items + _notes(score)


def _verdicts(score: Score, baseline: str) -> Iterator[str]:
    """Judge the headline metric only where its interval allows it. Under a threshold, the baselines do not compare."""
    if score.predicts_one_class:
        yield "The model predicts the same for every example."
    if not score.interval or score.threshold is not None:
        return
    name = next(iter(score.metrics))
    sign = find_metric(name).sign
    worst, best = sorted(sign * end for end in score.interval)
    ours, trivial, ngrams = (values.get(name) for values in (score.metrics, score.baseline, score.bag_of_words))
    rival = "the majority class" if baseline == "majority class" else "always predicting the mean"
    if name == "f1" and score.classes and 0 < 2 * (positive := score.classes[1]).examples <= score.examples:
        trivial = best_constant_f1(positive.examples, score.examples)  # the majority class has an F1 of 0
        rival = f'always predicting "{positive.label}", whose F1 is {format_metric(name, trivial)}'
    if trivial is not None and ours is not None and sign * ours <= sign * trivial:
        yield f"This score is no better than {rival}."
    elif trivial is not None and worst <= sign * trivial:
        yield f"These examples do not show that the model is better than {rival}."
    if ngrams is not None and best < sign * ngrams and score.examples >= _MIN_EXAMPLES_FOR_ADVICE:
        yield "The model does not beat the TF-IDF baseline. Try more rows, more --epochs or another --model."


def _notes(score: Score) -> list[RenderableType]:
    notes: list[RenderableType] = []
    if score.overlap:
        notes += [f"{score.overlap:,} rows are left out, because the model was trained on them or on near-duplicates."]
    if score.overlap is None:
        notes += ["This model's training rows are not known here. If these rows are among them, the score is too high."]
    if score.out_of_scope_recall is not None:
        rows = f"{score.out_of_scope_examples:,} rows whose label the model does not have"
        notes += [f"It flagged as out of scope {score.out_of_scope_recall:.1%} of the {rows}."]
        if score.out_of_scope_false_alarms is not None:
            notes += [f"It also flagged {score.out_of_scope_false_alarms:.1%} of the other rows."]
    if score.unanswered:
        notes += [f"{score.unanswered:,} rows are under the threshold or out of scope, and are not scored."]
    if score.truncated:
        notes += [f"{score.truncated:,} of these examples were truncated."]
    if score.chosen_on_dev:
        notes += ["The epoch was chosen on dev, which flatters this score."]
    if score.mistakes:
        notes += [f"The wrong rows, the most confident first: {score.mistakes}"]
    return notes + [f"Predictions: {path}" for path in score.submission]


def class_report(score: Score) -> list[RenderableType]:
    """Return the scores of the classes, or of the weakest if they are many, and the pairs that are most confused."""
    if not score.classes:
        return []
    shown, title, names = score.classes, "Class", ("precision", "recall", "f1")
    if len(shown) > _MAX_CLASSES_SHOWN:
        weakest = sorted((one for one in shown if one.examples), key=lambda one: (one.f1 or 0, -one.examples))
        shown, title = weakest[:_MAX_CLASSES_SHOWN], f"Weakest of {len(shown):,} classes (--json has all)"
    rows = [
        [one.label, *(format_metric(name, getattr(one, name)) for name in names), f"{one.examples:,}"] for one in shown
    ]
    items: list[RenderableType] = ["", table([title, "Precision", "Recall", "F1", "Examples"], rows)]
    pairs = [
        (count, true.label, predicted.label)
        for true, counts in zip(score.classes, score.confusion, strict=False)
        for predicted, count in zip(score.classes, counts, strict=True)
        if count and true is not predicted
    ]
    pairs.sort(key=lambda pair: -pair[0])
    rows = [[true, predicted, f"{count:,}"] for count, true, predicted in pairs[:_MAX_PAIRS_SHOWN]]
    return [*items, "", table(["Most confused: label", "Predicted as", "Rows"], rows, left=2)] if rows else items


def probability_report(score: Score) -> list[RenderableType]:
    return [*_threshold_report(score), *_confidence_report(score)]


def _threshold_report(score: Score) -> list[RenderableType]:
    """Return a row for each threshold. Two classes stand side by side, first the one that the threshold is for."""
    if not score.thresholds:
        return []
    labels = list(dict.fromkeys(one.label for one in score.thresholds))
    header = ["--threshold"]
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
    header = ["Confidence", "Examples", "Mean confidence", "Right"]
    gap = f"On average, confidence is {100 * score.calibration_error:.1f} points from how often the model is right."
    return ["", table(header, rows), gap]
