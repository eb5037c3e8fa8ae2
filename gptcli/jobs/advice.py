"""Settings that are worth suggesting, once fine-tuning has seen the data."""

import logging

import numpy as np

from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.results import Score
from gptcli.settings import FinetuneSettings

log = logging.getLogger(__name__)

_MANY = 0.1


def class_counts(train: Split, classes: int) -> list[int]:
    labels = np.array([example.label for example in train.examples])
    return (labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels, minlength=classes)).tolist()


def advise_on_inputs(task: Task, inputs: Inputs, train: Split, settings: FinetuneSettings, context: int) -> None:
    size = f"{len(inputs):,}" if len(inputs) == train.total else f"a sample of {len(inputs):,} of the {train.total:,}"
    cut = f"{inputs.truncated:,} cut to {settings.max_length} tokens"
    log.info(f"{task.display_name}: {size} training examples; {cut}.")
    share_cut = inputs.truncated / len(inputs)
    if share_cut > _MANY and settings.long_text == "head":
        longer = f", or raise max_length, up to {context:,}" if settings.max_length < context else ""
        log.info(f"{share_cut:.0%} of the texts lose their end. If that matters, --set long_text=tail or both{longer}.")


def advise_on_classes(score: Score, train: Split, settings: FinetuneSettings) -> None:
    if not score.classes:
        return
    counts = class_counts(train, len(score.classes))
    most = len(train.examples) if isinstance(train.examples[0].label, tuple) else max(counts)
    is_rare = [count < most / 2 for count in counts]
    missed = [one.label for one, rare in zip(score.classes, is_rare, strict=True) if rare and one.precision is None]
    if missed and not settings.class_weight:
        log.warning(f"Rare, and never predicted: {', '.join(missed[:5])}. Try --set class_weight=balanced.")
