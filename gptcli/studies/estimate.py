"""Estimate a study's time, print its plan, and choose the cap on training examples for `--minutes`."""

import logging
import math
import statistics
from bisect import bisect_right
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.jobs.pretrain import PretrainPlan
from gptcli.studies.cell import Cell
from gptcli.studies.expand import Experiment
from gptcli.training.estimate import Estimator
from gptcli.training.finetune_plan import FinetunePlan

log = logging.getLogger(__name__)

_SECONDS_PER_RUN = 1.2  # for its metrics, plot and files
_SAMPLE_SIZE = 200  # examples whose length is measured


class StudyEstimator(Estimator):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment.hardware)
        self._tokens: dict[Cell, float] = {}

    def seconds(self, cell: Cell, cap: float = math.inf) -> float:
        """Return the time of a cell, with at most `cap` training examples."""
        plan, config = cell.plan, cell.model.config
        assert plan is not None
        if isinstance(plan, PretrainPlan):
            settings = plan.settings
            by_epochs = (settings.epochs or 0) * plan.corpus.size_bytes / _bytes_per_token(cell) / settings.context
            sequences = (settings.steps or 0) * settings.batch_size or by_epochs
            return _SECONDS_PER_RUN + 3 * sequences * self.forward_seconds(config, settings.context, True)
        if cell not in self._tokens:
            examples = plan.scored[0].examples
            texts = [" ".join([*e.texts, *e.choices]) for e in examples[:: len(examples) // _SAMPLE_SIZE + 1]]
            lengths = [min(len(text.encode()) / _bytes_per_token(cell) + 3, config.n_positions) for text in texts]
            self._tokens[cell] = statistics.fmean(lengths) * (2 if cell.task.format == "similarity" else 1)
        train = int(min(len(plan.train.examples), cap)) if plan.train else 0
        scored = sum(min(len(s.examples), train) if s.name == "train" else len(s.examples) for s in plan.scored)
        if isinstance(plan, FinetunePlan):
            return _SECONDS_PER_RUN + self.finetuning_seconds(config, plan.settings, self._tokens[cell], train, scored)
        return _SECONDS_PER_RUN + (train + scored) * self.forward_seconds(config, self._tokens[cell], False)


def _bytes_per_token(cell: Cell) -> float:
    """Approximate BPE on English: one byte for a vocabulary of 256, three for 4,096 and 4.4 for 40,000."""
    return max(0.45 * (math.log2(cell.model.config.vocab_size) - 5.5), 1)


def announce(experiment: Experiment) -> float:
    """Log what is left to run, and return its estimated time in seconds."""
    estimator, request = StudyEstimator(experiment), experiment.request
    log.info(f"Scale {Path(str(request.scale)).stem}. {experiment.scale.description}")
    for model in {cell.model.name: cell.model for cell in experiment.models if cell.job is None}.values():
        log.info(model.describe())
    left = {cell: estimator.seconds(cell) for cell in experiment.runs() if not cell.is_done}
    lines: dict[str, list[float]] = {}
    for cell, seconds in left.items():
        if cell.job == "pretrain":
            corpus = ", ".join(cell.arguments["corpus"]) or "the built-in text"
            action = f"Pretrain a new model on {corpus} for {cell.variant.display_name}"
            if cell.variant.model:
                action += f" (in place of {cell.variant.model}, whose weights are not used)"
        else:
            action = f"Fine-tune on {cell.task.display_name}"
            action = action if cell.job == "finetune" else f"Score {cell.task.display_name} zero-shot"
        lines.setdefault(action, []).append(seconds)
    for action, times in lines.items():
        log.info(f"  {action}: {format_count(len(times), 'run')}, {format_duration(sum(times))}")
    for line in dict.fromkeys(f"{m.variant.display_name} {m.unavailable}." for m in experiment.models if m.unavailable):
        log.info(f"  Left out: {line}")
    for caveat in lstm_caveats(experiment.models):
        log.info(caveat)
    unused = [c.task for c in experiment.task_cells() if c.data and c.data.test_labels and "test" not in c.splits]
    if names := ", ".join(dict.fromkeys(task.display_name for task in unused)):
        log.info(f"You have test labels for {names}. To score them beside the paper's, add --splits dev,test.")
    total = sum(left.values())
    time = f" Estimated time: {format_duration(total)}." if left else ""
    log.info(f"{format_count(len(left), 'run')} to do.{time}")
    return total


def lstm_caveats(models: list[Cell]) -> list[str]:
    """Say, if an LSTM is compared with a Transformer, that the paper's finding rests on far more text and compute."""
    sizes = {m.model.config.backbone: m.model.parameters for m in models[::-1] if not m.unavailable}
    if not {"lstm", "transformer"} <= sizes.keys():
        return []
    return [
        f"The Transformer has {sizes['transformer']:,} parameters and the LSTM {sizes['lstm']:,}. The paper's finding "
        "that the Transformer beats the LSTM needs much text and compute, so do not expect it from a small run. The "
        "paper trained 117 million parameters for 100 epochs on over 7,000 books, or about a billion words."
    ]


def choose_cap(experiment: Experiment, minutes: float) -> int | None:
    """Return the most training examples for each run that fit in the time, or None if all of them fit."""
    estimator, runs = StudyEstimator(experiment), experiment.runs()
    sizes = [len(cell.plan.train.examples) for cell in runs if isinstance(cell.plan, FinetunePlan)]
    if not sizes:
        raise UsageError("--minutes caps the training examples, and this study fine-tunes nothing. Use --steps.")
    runs = [cell for cell in runs if cell.job == "finetune" or not cell.is_done]
    devices = experiment.request.workers if experiment.hardware.device.type == "cuda" else 1

    def minutes_with(cap: int) -> float:
        return sum(estimator.seconds(cell, cap if cell.job == "finetune" else math.inf) for cell in runs) / 60 / devices

    cap = bisect_right(range(1, max(sizes) + 1), minutes, key=minutes_with)
    fewest = min(max(study.least_train_examples for study in experiment.studies), max(sizes))
    if cap < fewest:
        raise UsageError(
            f"--minutes {minutes:g} is too short to settle anything. With {fewest:,} training examples for each run, "
            f"this study needs --minutes {math.ceil(1.1 * minutes_with(fewest))} here. "
            "Give it that long, or run less of it with --tasks or --seeds."
        )
    varied = {key for study in experiment.studies for key in study.varied_keys}
    if cap < max(sizes) and varied & {"max_train_examples", "max_examples"}:
        raise UsageError("--minutes would cap the number of examples, which this study varies. Leave that flag out.")
    return cap if cap < max(sizes) else None


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else format_count(round(seconds), "second")
