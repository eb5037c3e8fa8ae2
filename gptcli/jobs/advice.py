"""What fine-tuning can say once it has seen the data: a dry run, and settings that are worth suggesting."""

import logging
import math
from itertools import compress
from typing import Any

import numpy as np

from gptcli.data.tasks.batches import sizes_of
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.jobs.finetune_plan import FinetunePlan
from gptcli.jobs.finetune_start import tokenizer_of
from gptcli.results import DryRun, Score
from gptcli.settings import FinetuneSettings
from gptcli.training.cost import forward_flops, matmul_flops_per_second
from gptcli.training.schedule import length_in_steps

log = logging.getLogger(__name__)

_MANY, _SHOWN = 0.1, 3


def preview(plan: FinetunePlan) -> DryRun:
    """Show what a run would read, and estimate its time from its FLOPs. No weight is loaded."""
    task, settings, train, config = plan.task, plan.settings, plan.train, plan.start.config
    tokenizer = tokenizer_of(plan, plan.start.tokenizer)
    inputs = Inputs(train.examples, task.format, tokenizer, settings.max_length, settings.long_text, cache=True)
    advise_on_inputs(task, inputs, train, settings, config.n_positions)
    shown = []
    for number, example in enumerate(train.examples[:_SHOWN]):
        text = "\n".join(tokenizer.decode(ids.tolist()) for ids in inputs.sequences(number))
        shown.append({"input": text, "label": _label_in_words(task, example)})

    steps_per_epoch = math.ceil(len(inputs) / settings.batch_size)
    steps = length_in_steps(settings, steps_per_epoch)
    length = float(np.mean(sizes_of(inputs, range(0, len(inputs), len(inputs) // 500 + 1), True)))
    forward = (
        len(inputs)
        * (length + inputs.prompt_start / settings.batch_size)
        * forward_flops(config, length, settings.lm_coef > 0)
    )
    layers = settings.keep_layers or config.n_layer
    trained_share = 1 - (settings.freeze_layers or 0) / layers
    passes = (2 if settings.lora else 3) * trained_share * steps / steps_per_epoch  # a backward pass costs one or two
    passes += len(plan.scored[0].examples) / len(inputs) + (1 if settings.method == "prompt" else 0)
    passes *= layers / config.n_layer
    seconds = max(settings.folds or 0, 1) * passes * forward / (0.7 * matmul_flops_per_second(plan.hardware))
    return DryRun(
        task=task.name,
        method=settings.method,
        model=plan.start.name,
        train_examples=len(inputs),
        steps=steps,
        class_counts=dict(zip(task.labels, _class_counts(train, len(task.labels)), strict=True)) if task.labels else {},
        shown=shown,
        estimated_seconds=seconds,
    )


def _label_in_words(task: Task, example: Example) -> str:
    label: Any = example.label
    if task.is_multi_label:
        return ", ".join(compress(task.labels, label))
    return f"{label:g}" if task.regression else (task.labels or example.choices)[label]


def _class_counts(train: Split, classes: int) -> list[int]:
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
    counts = _class_counts(train, len(score.classes))
    most = len(train.examples) if isinstance(train.examples[0].label, tuple) else max(counts)
    is_rare = [count < most / 2 for count in counts]
    missed = [one.label for one, rare in zip(score.classes, is_rare, strict=True) if rare and one.precision is None]
    if missed and not settings.class_weight:
        log.warning(f"Rare, and never predicted: {', '.join(missed[:5])}. Try --set class_weight=balanced.")
