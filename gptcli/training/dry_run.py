"""`finetune --dry-run`: what a run would read, and how long it would take. No weight is loaded."""

import math
from itertools import compress
from typing import Any

import numpy as np

from gptcli.data.tasks.batches import sizes_of
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.results import DryRun
from gptcli.training.estimate import Estimator
from gptcli.training.finetune_plan import FinetunePlan
from gptcli.training.schedule import length_in_steps

_SHOWN, _MEASURED = 3, 500  # examples


def preview(plan: FinetunePlan) -> DryRun:
    task, settings, train = plan.task, plan.settings, plan.train
    tokenizer, inputs = plan.tokenize(plan.start.tokenizer)
    shown = []
    for number, example in enumerate(train.examples[:_SHOWN]):
        text = "\n".join(tokenizer.decode(ids.tolist()) for ids in inputs.sequences(number))
        shown.append({"input": text, "label": _format_label(task, example)})
    counts = train.class_counts(len(task.labels)) if task.labels else []
    steps = length_in_steps(settings, math.ceil(len(inputs) / settings.batch_size))
    return DryRun(
        task=task.name,
        method=settings.method,
        model=plan.start.name,
        train_examples=len(inputs),
        steps=steps,
        class_counts=dict(zip(task.labels, counts, strict=True)),
        shown=shown,
        estimated_seconds=_seconds(plan, inputs),
    )


def _seconds(plan: FinetunePlan, inputs: Inputs) -> float:
    some = range(0, len(inputs), len(inputs) // _MEASURED + 1)
    shared_prompt = inputs.prompt_start / plan.settings.batch_size
    tokens = float(np.mean(sizes_of(inputs, some, share_prefixes=True))) + shared_prompt
    scored = sum(len(split.examples) for split in plan.scored)
    return Estimator(plan.hardware).finetuning_seconds(plan.start.config, plan.settings, tokens, len(inputs), scored)


def _format_label(task: Task, example: Example) -> str:
    label: Any = example.label
    if task.is_multi_label:
        return ", ".join(compress(task.labels, label))
    return f"{label:g}" if task.regression else (task.labels or example.choices)[label]
