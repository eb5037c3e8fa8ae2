"""One study's scores, laid out as tables of plain text."""

import math
import statistics
from dataclasses import dataclass, field, replace

from gptcli.data.tasks.recipe import Task
from gptcli.metrics import find_metric
from gptcli.results import CellScore, ClaimResult, can_be_averaged, format_metric, mean_of_all
from gptcli.studies.cell import CHECKPOINT, Cell
from gptcli.studies.recipe import Study, Variant
from gptcli.studies.report.scores import Summary, scores_of


@dataclass(frozen=True)
class TextTable:
    header: list[str]  # a line break separates a column's name from its details
    rows: list[list[str]]
    left: int = 1  # columns of words; the rest are numbers
    muted: list[int] = field(default_factory=list)  # rows that are for reference, not results

    def without_empty(self, *titles: str) -> "TextTable":
        """Remove the named columns if they hold no value."""
        columns = list(zip(self.header, *self.rows, strict=True))
        kept = [column for column in columns if column[0] not in titles or set(column[1:]) != {"-"}]
        header, *rows = map(list, zip(*kept, strict=True))
        return replace(self, header=header, rows=rows)


@dataclass(frozen=True)
class Column:
    task: Task | None  # None: the pretraining's held-out text
    split: str
    part: str | None
    scores: list[CellScore]

    @property
    def metric(self) -> str:
        return "_".join(filter(None, [self.task.metrics[0], self.part])) if self.task else "bits_per_byte"

    @property
    def title(self) -> str:
        return " ".join(filter(None, [self.task.display_name, self.part])) if self.task else "Pretraining"

    @property
    def scored_on(self) -> str:
        counts = (score.metric_examples.get(self.metric) if self.part else score.examples for score in self.scores)
        sizes = "/".join(f"{size:,}" for size in sorted(set(filter(None, counts))))
        if not sizes:
            return self.split
        return f"{self.split}, {sizes}" if self.task else f"{self.split}, {sizes} windows"

    @property
    def details(self) -> str:
        return f"{find_metric(self.metric).title}\n{self.scored_on}"

    @property
    def baseline(self) -> float | None:
        return next((score.baseline.get(self.metric) for score in self.scores if score.status == "done"), None)

    def bag_of_words(self, variant: Variant) -> float | None:
        scores = [score for score in self.scores_of(variant, None) if score.status == "done"]
        return scores[0].bag_of_words.get(self.metric) if scores else None

    def scores_of(self, variant: Variant, step: int | None) -> list[CellScore]:
        return [score for score in self.scores if (score.variant, score.step) == (variant.name, step)]

    def summary(self, variant: Variant, step: int | None = None) -> Summary:
        return Summary.of(self.scores_of(variant, step), self.metric)

    def paper(self, variant: Variant) -> float | None:
        if self.task is None:
            return None
        part = self.part or next((part for part in self.task.parts if self.split.endswith(f"_{part}")), None)
        if variant.paper == "tasks":
            return self.task.paper.get("_".join(filter(None, [self.task.metrics[0], part])))
        return None if part else variant.paper.get(self.task.name)


@dataclass(frozen=True)
class StudyScores:
    study: Study
    tasks: list[Task]
    scores: list[CellScore]

    def columns(self) -> list[Column]:
        if not self.tasks:
            return [Column(None, "held-out", None, self.scores)]
        columns = []
        for task in self.tasks:
            own = [score for score in self.scores if score.task == task.name]
            for split in dict.fromkeys(score.split for score in own):
                shows_parts = not (self.study.average or self.study.figure) and split in ("dev", "test")
                parts = task.parts if shows_parts else []
                scores = [score for score in own if score.split == split]
                columns += [Column(task, split, part, scores) for part in [*parts, None]]
        return columns

    def lines(self) -> list[tuple[str, Variant, int | None]]:
        """Return a title, a variant and a snapshot for each row of results."""
        return [
            (variant.display_name + ("" if step is None else f", step {step:,}"), variant, step)
            for variant in self.study.variants
            for step in dict.fromkeys(score.step for score in self.scores if score.variant == variant.name)
        ]

    def snapshots(self) -> dict[str, list[tuple[int, Variant]]]:
        """Return the steps that were scored for each pretraining. A publisher's checkpoints count as one."""
        lines, snapshots = self.lines(), dict[str, list[tuple[int, Variant]]]()
        for _, variant, step in lines:
            title = variant.display_name
            if "model" in self.study.vary and sum(other is variant for _, other, _ in lines) == 1:
                others, model = self.study.place_in_sweep(variant, "model")
                title = ", ".join(filter(None, [others, CHECKPOINT.sub("", model).rstrip("@/-_")]))
            if step is not None:
                snapshots.setdefault(title, []).append((step, variant))
        return {title: sorted(found, key=lambda one: one[0]) for title, found in snapshots.items()}

    def baseline_name(self, tasks: list[Task]) -> str:
        if self.study.zero_shot:
            return "Chance"
        if all(task.regression for task in tasks):
            return "Always the mean"
        return "Majority class or mean" if any(task.regression for task in tasks) else "Majority class"

    def wide(self) -> TextTable:
        """Return a table with a row for each variant and a column for each task, as in the paper."""
        columns, rows, muted = self.columns(), list[list[str]](), list[int]()
        has_average = self.has_average

        def reference(title: str, values: list[float | None], average: float | None) -> None:
            if any(value is not None for value in values):
                cells = [format_metric(column.metric, value) for column, value in zip(columns, values, strict=True)]
                muted.append(len(rows))
                rows.append([title, format_metric("", average), *cells] if has_average else [title, *cells])

        # The TF-IDF baseline learns from a variant's own training examples, so variants may each have their own.
        words = {v.name: [column.bag_of_words(v) for column in columns] for v in self.study.variants}
        known = [[value for value in values if value is not None] for values in zip(*words.values(), strict=True)]
        words_differ = any(len(set(values)) > 1 for values in known)
        for title, variant, step in self.lines():
            cells = [column.summary(variant, step).text() for column in columns]
            rows.append([title, *([self.average(variant, step).text()] if has_average else []), *cells])
            reference("in the paper (test)", [column.paper(variant) for column in columns], self.paper_average(variant))
            if words_differ:
                reference("TF-IDF baseline", words[variant.name], None)
        if not words_differ:
            reference("TF-IDF baseline", [values[0] if values else None for values in known], None)
        average = mean_of_all([column.baseline for column in self.averaged_columns()])
        reference(self.baseline_name(self.tasks), [column.baseline for column in columns], average)
        header = ["", "Average"] if has_average else [""]
        header += [f"{column.title}\n{column.details}" for column in columns]
        return TextTable(header, rows, muted=muted)

    def narrow(self) -> TextTable:
        """Return a table with one score on each line, to fit a terminal."""
        columns, rows = self.columns(), []
        for column in columns:
            names = [column.title, *column.details.split("\n")]
            if len(self.lines()) < len(names):
                names = [", ".join(names)]
            for number, (title, variant, step) in enumerate(self.lines()):
                score = _on_one_line(column.summary(variant, step))
                references = (column.paper(variant), column.bag_of_words(variant), column.baseline)
                cells = [format_metric(column.metric, value) for value in references]
                rows.append([names[number] if number < len(names) else "", title, score, *cells])
        if self.has_average:
            for number, (title, variant, step) in enumerate(self.lines()):
                score, paper = _on_one_line(self.average(variant, step)), format_metric("", self.paper_average(variant))
                rows.append(["" if number else "Average", title, score, paper, "-", "-"])
        baseline = self.baseline_name(self.tasks).replace(" ", "\n", 1)
        header = ["Task", "Variant", "Score", "Paper\n(test)", "TF-IDF\nbaseline", baseline]
        return TextTable(header, rows, left=2).without_empty(*header[3:])

    def averaged_columns(self) -> list[Column]:
        """Return each task's first split, which is the one that claims use too."""
        columns = self.columns()
        return [next(column for column in columns if column.task is task) for task in self.tasks]

    @property
    def has_average(self) -> bool:
        metrics = [task.metrics[0] for task in self.tasks]
        return self.study.average and len(metrics) > 1 and can_be_averaged(metrics)

    def paper_average(self, variant: Variant) -> float | None:
        return variant.paper_average or mean_of_all([column.paper(variant) for column in self.averaged_columns()])

    def average(self, variant: Variant, step: int | None) -> Summary:
        """Return the unweighted mean over tasks, for each seed that has them all."""
        by_seed: dict[int | None, list[float | None]] = {}
        own = [(column, score) for column in self.averaged_columns() for score in column.scores_of(variant, step)]
        for column, score in own:
            by_seed.setdefault(score.seed, []).append(score.metrics.get(column.metric))
        values = [mean for found in by_seed.values() if (mean := mean_of_all(found)) is not None]
        each = [found for column in self.averaged_columns() if (found := column.summary(variant, step).margins)]
        below, above = (math.hypot(*side) / len(self.tasks) for side in zip(*each or [(0, 0)], strict=True))
        margins = (below, above) if len(each) == len(self.tasks) else None
        return Summary("", values, frozenset(score.status for _, score in own), margins=margins)


def _on_one_line(summary: Summary) -> str:
    score, *details = summary.text().split("\n")
    return f"{score} ({'; '.join(details)})" if details else score


def pretraining_table(models: dict[str, list[Cell]]) -> TextTable:
    """Tabulate the pretraining runs. `models` maps each row's title to its model for each seed."""
    rows = {title: [scores_of(model)[0] for model in seeds] for title, seeds in models.items()}
    table = []
    for title, scores in rows.items():
        parameters = next((f"{score.parameters:,}" for score in scores if score.parameters), "-")
        losses = [score.held_out_loss for score in scores if score.held_out_loss is not None]
        loss = f"{statistics.fmean(losses):.3f}" if losses else "-"
        bits = Summary.of(scores, "bits_per_byte")
        unigram = next((f"{one.unigram_loss:.3f}" for m in models[title] if (one := m.pretraining_result)), "-")
        table.append([title, parameters, loss, unigram, "-" if losses and not bits.values else bits.text()])
    every = Column(None, "held-out", None, [score for scores in rows.values() for score in scores])
    losses_header = ["Held-out loss\nnats per token", "Unigram loss\nnats per token"]
    header = ["Pretraining", "Parameters", *losses_header, f"Bits per byte\n{every.scored_on}"]
    return TextTable(header, table)


def format_verdict(claim: ClaimResult) -> str:
    return f"{claim.verdict}, on one seed" if claim.is_decided and claim.seeds == 1 else claim.verdict


def format_claim(claim: ClaimResult) -> str:
    """Name the unit of a difference that is not in points."""
    metric = find_metric(claim.metric)
    return claim.claim if metric.is_fraction else f"{claim.claim} (reduction in {metric.title})"


def signed(claim: ClaimResult, value: float | None) -> str:
    text = format_metric(claim.metric, value)
    return text if text.startswith("-") else f"+{text}"


def claims_table(claims: list[ClaimResult]) -> TextTable:
    rows = [
        [
            format_claim(claim),
            format_verdict(claim),
            signed(claim, claim.paper_difference),
            signed(claim, claim.difference),
            "-" if claim.low is None else f"{signed(claim, claim.low)} to {signed(claim, claim.high)}",
            f"{len(claim.tasks)} × {claim.seeds}" if claim.tasks else str(claim.seeds),
        ]
        for claim in claims
    ]
    runs = "Tasks × seeds" if any(claim.tasks for claim in claims) else "Seeds"
    return TextTable(["Claim", "Verdict", "Paper", "Difference", "95% interval", runs], rows, left=2).without_empty(
        "Paper"
    )
