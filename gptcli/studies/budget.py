"""`--minutes`: choose the tasks, training examples and seeds that the time allows. No score is looked at."""

import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable

from gptcli.errors import UsageError
from gptcli.metrics import METRICS
from gptcli.studies.estimate import Estimator, as_time
from gptcli.studies.plan import Cell, Choice, Plan
from gptcli.studies.recipe import Claim, Study

_FEWEST_EXAMPLES, _MOST_SEEDS = 32, 100
_PRETRAINING_SHARE = 0.5
_LEAST_SHARE_USED = 0.85


class Budget:
    def __init__(self, plan: Plan, workers: int) -> None:
        self.plan, self._workers = plan, workers
        self._estimator = Estimator(plan.place.hardware, times_updates=True)
        runs = [cell for cell in plan.cells() if not cell.start.why_unavailable and not cell.seed]
        self._cells = list({cell.run_key: cell for cell in runs}.values())  # of one seed
        self._models = [model.start for model in plan.models() if not model.start.why_unavailable]
        if not self._models:
            raise UsageError("Every row of this study needs a pretraining of its own. Add --corpus.")

    def seconds(self, tasks: Iterable[str], examples: int | None, seeds: int) -> float:
        runs = [cell for cell in self._cells if cell.task.name in tasks]
        costs = [self._estimator.cell(cell, examples).seconds for cell in runs]
        counts = [1 if cell.study.zero_shot else seeds for cell in runs]
        rounds = math.ceil(sum(counts) / self._workers)  # in the last, some workers may have nothing to do
        sharing_a_device = 1 if self.plan.place.hardware.device.type == "cuda" else self._workers
        return rounds * sharing_a_device * statistics.fmean(costs, counts)

    def choose(self, seconds: float) -> Choice:
        if not self._cells:  # there are no tasks, so the length of the pretraining is all that there is to choose
            steps, needed = self._shorten_pretraining(seconds)
            return Choice(
                tasks=[], max_train_examples=None, seeds=self.plan.seeds, pretraining_steps=steps, seconds=needed
            )
        pretraining_steps, pretraining_seconds = self._shorten_pretraining(_PRETRAINING_SHARE * seconds)
        left = seconds - pretraining_seconds
        enough = max(study.least_train_examples for study, _ in self.plan.studies)
        ranked = sorted(dict.fromkeys(cell.task.name for cell in self._cells), key=self._worth, reverse=True)

        # Tasks come first, then up to three seeds, then examples. Time that is still left buys more seeds.
        count = bisect_right(range(1, len(ranked) + 1), left / 2, key=lambda n: self.seconds(ranked[:n], enough, 1))
        tasks = ranked[: max(count, 1)]
        seeds = self.plan.seeds or self._seeds(tasks, enough, left)
        chosen = [cell for cell in self._cells if cell.task.name in tasks]
        most = max(len(cell.task.data.split("train", cell.settings.train_cap).examples) for cell in chosen)
        examples = bisect_right(range(1, most + 1), left, key=lambda n: self.seconds(tasks, n, seeds))
        examples = max(examples, _FEWEST_EXAMPLES)
        cap = examples if examples < most else None
        return Choice(
            tasks=tasks,
            max_train_examples=cap,
            seeds=seeds,
            pretraining_steps=pretraining_steps,
            seconds=pretraining_seconds + self.seconds(tasks, cap, seeds),
            unanswered=self._left_out(ranked[len(tasks) :]) + self._unanswered(tasks, ranked),
        )

    def _seeds(self, tasks: list[str], enough: int, seconds: float) -> int:
        if all(cell.study.zero_shot for cell in self._cells if cell.task.name in tasks):
            return 1
        with_few_examples = int(seconds / self.seconds(tasks, 2 * enough, 1))
        with_all_examples = seconds / self.seconds(tasks, None, 1)
        seeds = max(1, min(with_few_examples, 3), int(with_all_examples))
        would_end_early = self.seconds(tasks, None, seeds) < _LEAST_SHARE_USED * seconds
        if would_end_early and self.seconds(tasks, enough, seeds + 1) <= seconds:
            seeds += 1  # at the price of some examples
        return min(seeds, _MOST_SEEDS)

    def _shorten_pretraining(self, allowed: float) -> tuple[int | None, float]:
        """Shorten the study's own pretraining to the seconds allowed, unless it has to match a given model's."""
        sources = {start.pretraining: start.config for start in self._models if start.pretraining}
        sources = {work: config for work, config in sources.items() if work.result() is None}
        needed = sum(self._estimator.pretraining(work, config).seconds for work, config in sources.items())
        steps = [work.plan.settings.steps or 0 for work in sources]
        if needed <= allowed:
            return None, needed
        if self.plan.sources.follows_model or not all(steps):
            raise UsageError(
                f"The study's own pretraining alone takes about {as_time(needed)}. "
                "Give more --minutes, or shorten it with --set pretraining.steps=N."
            )
        return max(int(min(steps) * allowed / needed), 1), allowed

    def _worth(self, task: str) -> float:
        """The paper's largest difference on a task, in margins of error, for the time that the task takes."""
        cell = self._cell_of(task)
        studies = {cell.study.name: cell.study for cell in self._cells if cell.task.name == task}.values()
        gains = [study.paper_difference(claim, [cell.task.data.task]) for study in studies for claim in study.claims]
        gain = max((abs(gain) for gain in gains if gain is not None), default=0.01)
        return (gain / _margin([cell])) ** 2 / self.seconds([task], cell.study.least_train_examples, 1)

    def _left_out(self, tasks: list[str]) -> list[str]:
        if not tasks:
            return []
        names = ", ".join(self._cell_of(task).task.data.task.display_name for task in tasks)
        needed = as_time(self.seconds(tasks, None, 1))
        return [f"Left out for time: {names}. In full, one seed of that takes about {needed}."]

    def _unanswered(self, chosen: list[str], every: list[str]) -> list[str]:
        sentences = []
        claims = [(one, claim) for one, _ in self.plan.studies for claim in one.claims]
        for study, claim in claims:
            sides = [c for c in self.plan.cells() if c.study is study and c.variant.name in (claim.better, claim.worse)]
            own_tasks = {cell.task.name for cell in sides}
            needed = [task for task in every if task in own_tasks and claim.covers(task)]
            affordable = [task for task in needed if task in chosen]
            if any(cell.start.why_unavailable for cell in sides):
                continue  # more time would not help, and that row says what it lacks
            if not needed:
                sentences.append(f'"{claim.text}" cannot be answered: none of its tasks was asked for.')
            elif not self._can_show(study, claim, affordable):
                why = "the paper's difference is within the margin of error" if affordable else "none of its tasks fits"
                time = as_time(self.seconds(needed, None, 3))
                doubt = "" if self._can_show(study, claim, needed) else ", and may not settle it either"
                cost = f"Its tasks in full, with three seeds, take about {time}{doubt}."
                sentences.append(f"{unlikely(claim.text)}: {why}. {cost}")
        return sentences

    def _can_show(self, study: Study, claim: Claim, tasks: list[str]) -> bool:
        cells = [self._cell_of(task) for task in tasks]
        gain = study.paper_difference(claim, [cell.task.data.task for cell in cells])
        return bool(cells) and (gain is None or abs(gain) >= _margin(cells))

    def _cell_of(self, task: str) -> Cell:
        return next(cell for cell in self._cells if cell.task.name == task)


def unlikely(claim: str) -> str:
    return f'"{claim}" is unlikely to be answered'


def _margin(cells: list[Cell]) -> float:
    """Roughly, half the interval of a mean difference over these tasks. A correlation has twice the range."""
    variances = []
    for cell in cells:
        metric = METRICS[cell.task.data.task.metrics[0]]
        half_range = min(metric.span / 2, 1.0)
        variances.append(half_range**2 / len(cell.scored_split(cell.splits[0]).examples))
    return 2 * math.sqrt(sum(variances)) / len(cells)
