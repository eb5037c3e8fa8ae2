"""The model that fine-tuning starts from: pretrained weights, a new head, and what may be trained."""

import torch

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split
from gptcli.data.tokenizer import Tokenizer
from gptcli.jobs.finetune_plan import FinetunePlan
from gptcli.jobs.finetune_prompt import prompt_pieces
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.weights.lora import add_lora
from gptcli.model.weights.transfer import freeze_layers, start_task_model, with_first_layers
from gptcli.runs.saving import special_token_ids


def tokenizer_of(plan: FinetunePlan, pretrained: Tokenizer) -> Tokenizer:
    if plan.settings.method == "paper":
        return pretrained.with_task_tokens()
    return pretrained.with_prompt(*prompt_pieces(plan.settings.prompt or "", plan.task.format))


def starting_model(plan: FinetunePlan, tokenizer: Tokenizer) -> TaskModel:
    task, settings, start = plan.task, plan.settings, plan.start
    changes = special_token_ids(tokenizer, for_task=True) | {
        "vocab_size": max(tokenizer.size, start.config.vocab_size),
        "task_format": task.format,
        "dropout": settings.dropout,
        "head_dropout": settings.head_dropout,
        "kernels": settings.kernels,
        "pooling": settings.pooling,
        "prompt": prompt_pieces(settings.prompt, task.format) if settings.prompt else None,
        "id2label": dict(enumerate(task.labels or ["score"])),
        "label2id": {label: number for number, label in enumerate(task.labels or ["score"])},
    }
    if task.regression:
        targets = torch.tensor([example.label for example in plan.train.examples], dtype=torch.float64)
        spread = float(targets.std(correction=0)) or 1.0
        changes |= {"problem_type": "regression", "target_mean": float(targets.mean()), "target_std": spread}
    elif task.labels:
        changes["problem_type"] = f"{'multi' if task.is_multi_label else 'single'}_label_classification"
    if settings.class_weight:
        changes["class_weights"] = _balancing_weights(task, plan.train)
    changes |= with_first_layers(start.config, settings.keep_layers)
    config = start.config_with(**changes | ({} if settings.pretrained else {"pretraining_tokens": 0}))
    torch.manual_seed(settings.seed)
    if settings.pretrained:
        new_tokens = range(start.tokenizer.size, tokenizer.size)
        model = start_task_model(config, start.weights(), new_tokens, settings.transfer_layers, start.name)
    else:
        model = task_model_class(config)(config)
    if settings.lora:
        add_lora(model, settings.lora, () if settings.prompt else tokenizer.task_ids, settings.freeze_layers or 0)
        model.config.update({"lora_rank": settings.lora, **start.as_base()})
    elif settings.freeze_layers:
        freeze_layers(model, settings.freeze_layers)
    return model


def _balancing_weights(task: Task, train: Split) -> list[float]:
    """Each class then counts alike. With sets of labels, so do the rows with each label and those without it."""
    labels = torch.tensor([example.label for example in train.examples])
    if task.is_multi_label:
        counts = labels.sum(dim=0)
        return ((len(labels) - counts).clamp_min(1) / counts.clamp_min(1)).tolist()
    counts = labels.bincount(minlength=len(task.labels))
    return (len(labels) / len(counts) / counts.clamp_min(1)).tolist()
