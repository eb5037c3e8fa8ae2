"""`finetune --dry-run`: what a run would read, and how long it would take. No weight is loaded."""

import math
from itertools import compress
from typing import Any

import numpy as np

from gptcli.data.tasks.batches import sizes_of
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.jobs.advice import advise_on_inputs, class_counts
from gptcli.jobs.finetune_plan import FinetunePlan
from gptcli.jobs.finetune_start import tokenizer_of
from gptcli.results import DryRun
from gptcli.training.cost import forward_flops, matmul_flops_per_second, rough_share_of_peak
from gptcli.training.schedule import length_in_steps

_SHOWN, _MEASURED = 3, 500  # examples


def preview(plan: FinetunePlan) -> DryRun:
    task, settings, train = plan.task, plan.settings, plan.train
    tokenizer = tokenizer_of(plan, plan.start.tokenizer)
    inputs = Inputs(train.examples, task.format, tokenizer, settings.max_length, settings.long_text, cache=True)
    advise_on_inputs(task, inputs, train, settings, plan.start.config.n_positions)
    shown = []
    for number, example in enumerate(train.examples[:_SHOWN]):
        text = "\n".join(tokenizer.decode(ids.tolist()) for ids in inputs.sequences(number))
        shown.append({"input": text, "label": _label_in_words(task, example)})
    counts = class_counts(train, len(task.labels)) if task.labels else []
    steps = length_in_steps(settings, math.ceil(len(inputs) / settings.batch_size))
    return DryRun(
        task=task.name,
        method=settings.method,
        model=plan.start.name,
        train_examples=len(inputs),
        steps=steps,
        class_counts=dict(zip(task.labels, counts, strict=True)),
        shown=shown,
        estimated_seconds=_seconds(plan, inputs, steps),
    )


def _seconds(plan: FinetunePlan, inputs: Inputs, steps: int) -> float:
    """Count the run's work in forward passes of one example through the whole model."""
    settings, config = plan.settings, plan.start.config
    kept = (settings.keep_layers or config.n_layer) / config.n_layer
    trained = kept - (settings.freeze_layers or 0) / config.n_layer
    backward = 1 if settings.lora else 2  # frozen matrices get no gradient
    passes = steps * min(settings.batch_size, len(inputs)) * trained * (1 + backward)
    if settings.method == "prompt":
        passes += len(inputs) * kept  # to fit the head
    passes *= settings.folds or 1  # with the last run on all rows, the folds add up to that many whole ones
    passes += sum(len(split.examples) for split in plan.scored) * kept

    some = range(0, len(inputs), len(inputs) // _MEASURED + 1)
    tokens = float(np.mean(sizes_of(inputs, some, share_prefixes=True))) + inputs.prompt_start / settings.batch_size
    flops = passes * tokens * forward_flops(config, tokens, predicts_tokens=settings.lm_coef > 0)
    return flops / (rough_share_of_peak(config, plan.hardware) * matmul_flops_per_second(plan.hardware))


def _label_in_words(task: Task, example: Example) -> str:
    label: Any = example.label
    if task.is_multi_label:
        return ", ".join(compress(task.labels, label))
    return f"{label:g}" if task.regression else (task.labels or example.choices)[label]
