"""Fine-tune a model on a task (paper, sections 3.2 and 3.3)."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gptcli.data.own.task import name_of_file, read_task
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import FileFlags, Format, Layout
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.jobs.advice import advise_on_classes, advise_on_inputs
from gptcli.jobs.arguments import folders_beside
from gptcli.metrics import METRICS
from gptcli.model import GptcliConfig
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.weights.lora import add_lora
from gptcli.model.weights.transfer import freeze_layers, start_task_model
from gptcli.records import validate
from gptcli.results import FinetuneResult
from gptcli.runs.models import StoredModel, find_start, tokenizer_for_run
from gptcli.runs.record import Identity, RunInputs, read_run
from gptcli.runs.saving import special_token_ids
from gptcli.scoring.bag_of_words import BagOfWords
from gptcli.scoring.confidence import draw_precision_recall, is_yes_or_no, with_confidence
from gptcli.scoring.predictions import Predictions, Predictor, write_predictions
from gptcli.scoring.scores import metrics_of, score_predictions
from gptcli.settings import (
    GPT2_MODEL,
    LORA_FINETUNE_LR,
    Execution,
    FinetuneSettings,
    Reading,
    default_model,
    merge_layers,
    resolve,
)
from gptcli.system.files import fingerprint
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows
from gptcli.training.run import Plan, Run, open_run

log = logging.getLogger(__name__)
_TRAIN_SAMPLE = 1000


@dataclass(frozen=True)
class FinetunePlan(Plan):
    settings: FinetuneSettings
    start: StoredModel
    task: Task
    origin: dict[str, str]
    train: Split
    scored: list[Split]  # dev first
    title = "Fine-tuning"

    @property
    def identity(self) -> Identity:
        fingerprints = {
            "task": fingerprint(self.task.model_dump(include={"format", "labels", "regression", "metrics", "whole"})),
            "training data": self.train.fingerprint,
            "data to score": fingerprint([split.fingerprint for split in self.scored]),
            "starting model": self.start.fingerprint if self.settings.pretrained else self.start.shape_fingerprint,
        }
        return Identity(command="finetune", settings=self.settings.model_dump(), fingerprints=fingerprints)


def finetune(
    task: str | Path | None = None,
    *,
    data: str | Path | None = None,
    train: Rows | None = None,
    dev: Rows | None = None,
    format: Format | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | Sequence[str] | None = None,
    choice_columns: Sequence[str] = (),
    regression: bool = False,
    model: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    multi_label: bool = False,
    **settings: Any,
) -> FinetuneResult:
    """Train, resume or report a run on a recipe (`task`) or your own file (`train`), with any `settings`."""
    columns = {"format": format, "text_columns": text_columns, "label_column": label_column}
    reading = {key: settings.pop(key) for key in Reading.model_fields if key in settings}
    kinds = {"choice_columns": choice_columns, "regression": regression, "multi_label": multi_label}
    flags = validate(FileFlags, columns | kinds | reading, "Option")
    if (task is None) == (train is None):
        raise UsageError("Give either --task (see `gptcli recipes list`) or --train with a file of your own.")
    if task is not None and (dev is not None or flags != FileFlags()):
        raise UsageError(
            "--dev, --format, --regression and the flags for columns and reading go with --train. A recipe has its own."
        )
    if train is not None and data is not None:
        raise UsageError("--data goes with --task. With --train, name the file itself.")
    recipe = None if task is None else find_task(task)
    checked, execution = resolve(FinetuneSettings, recipe.settings if recipe else {}, settings)
    hardware = Hardware(execution.device, execution.precision)
    name = model or (GPT2_MODEL if recipe is None else default_model())

    task_name = recipe.name if recipe else name_of_file(Path(train)) if isinstance(train, str | Path) else "data"
    folder = Path(out) if out else Path("runs", re.sub(r"[^\w .-]", "_", task_name).strip(". ") or "task")

    # The data comes before the model, whose download is the slower step.
    if recipe:
        task_data = hardware.on_main(lambda: _recipe_data(recipe, data, folders_beside(task), checked))
    else:
        task_data = hardware.on_main(lambda: read_task(train, dev, flags, _earlier_layout(folder, overwrite)))
    plan_from = partial(plan_finetuning, task_data, overrides=settings)
    device = None if checked.lora else hardware.device
    start = find_start(name, folder, overwrite, device, lambda start: plan_from(start).identity)
    log.info(start.describe())
    return run_finetuning(plan_from(start), folder, overwrite)


def _recipe_data(recipe: Task, data: str | Path | None, beside: list[Path], settings: FinetuneSettings) -> TaskData:
    found = TaskData.locate(recipe, data, beside)
    splits_for(found, settings)
    return found


def _earlier_layout(folder: Path, overwrite: bool) -> Layout | None:
    """A file is read as the folder's run read it, unless that run is to be replaced."""
    earlier = read_run(folder)
    if earlier is None or earlier.task is None or (overwrite and (earlier.result or earlier.task.regression)):
        return None
    return earlier.task.layout


def run_finetuning(plan: FinetunePlan, out: Path, overwrite: bool = False) -> FinetuneResult:
    with open_run(plan, out, overwrite) as run:
        return run.stored_result(FinetuneResult) or _train(plan, run)


def _train(plan: FinetunePlan, run: Run) -> FinetuneResult:
    """Data, model, train, score, save."""
    task, settings, train, start = plan.task, plan.settings, plan.train, plan.start
    tokenizer = tokenizer_for_run(start.tokenizer, run.folder).with_task_tokens()
    inputs = Inputs(train.examples, task.format, tokenizer, settings.max_length, settings.long_text, cache=True)
    labels = torch.tensor([example.label for example in train.examples])
    advise_on_inputs(task, inputs, train, settings, start.config.n_positions)

    model = starting_model(plan, tokenizer)
    shares = model.transformer.can_share_prefixes
    batches = TaskBatches(inputs, labels, settings.batch_size, settings.seed, settings.lm_coef, shares)
    predictor = Predictor(model, tokenizer, settings.max_length, plan.hardware, settings.long_text)

    origin = RunInputs(**plan.origin, **start.as_input())
    for step in run.train(model, tokenizer, batches, inputs=origin, task=task):
        ends_an_epoch = step.number % batches.steps_per_epoch == 0 or step.number == run.steps
        if settings.keep_best and ends_an_epoch:
            dev, metric = plan.scored[0], task.metrics[0]
            value = metrics_of(task, dev, predictor(dev.examples).values)[metric]
            if value is not None:
                step.scores[f"dev_{metric}"] = value
                run.recovery.keep_if_best(METRICS[metric].sign * value)

    predictions = [predictor(split.examples, f"Scoring {split.name}") for split in plan.scored]
    bag_of_words = BagOfWords(task, train.examples) if task.layout else None
    scores = []
    for split, predicted in zip(plan.scored, predictions, strict=True):
        score = with_confidence(
            score_predictions(task, split, predicted.values, predicted.truncated), task, split, predicted
        )
        scores.append(bag_of_words.beside(score, split) if bag_of_words else score)
    advise_on_classes(scores[0], train, settings)
    result = FinetuneResult(
        **dict(scores[0]) | {"chosen_on_dev": run.state.best_step is not None},
        out=str(run.folder.path),
        model=start.name,
        steps=run.steps,
        parameters=model.num_parameters(),
        trainable_parameters=model.num_parameters(only_trainable=True),
        train_examples=len(inputs),
        train_split_examples=train.total,
        train_truncated=inputs.truncated,
        examples_per_second=run.state.per_second(run.state.timed_examples),
        train_loss=run.state.train_loss,
        skipped_updates=run.state.skipped_updates,
        best_epoch=run.state.best_step and math.ceil(run.state.best_step / batches.steps_per_epoch),
        other_splits=scores[1:],
    )
    return run.finish(result, partial(_write_scores, plan, predictions))


def _write_scores(plan: FinetunePlan, predictions: list[Predictions], folder: Path) -> None:
    for split, predicted in zip(plan.scored, predictions, strict=True):
        write_predictions(split, predicted, folder / f"scores-{split.name}.jsonl")
    if plan.task.layout and is_yes_or_no(plan.task):
        draw_precision_recall(plan.task, plan.scored[0], predictions[0], folder / "precision-recall.png")


def plan_finetuning(data: TaskData, start: StoredModel, overrides: Mapping[str, Any]) -> FinetunePlan:
    settings, execution = finetuning_settings(data.task, start.config, overrides)
    if (layers := settings.transfer_layers or 0) > start.config.n_layer:
        raise UsageError(f"{start.name} has {start.config.n_layer} layers, so --transfer-layers cannot be {layers}.")
    if (layers := settings.freeze_layers or 0) > start.config.n_layer:
        raise UsageError(f"{start.name} has {start.config.n_layer} layers, so freeze_layers cannot be {layers}.")
    hardware = Hardware(execution.device, execution.precision)
    train, *scored = hardware.on_main(lambda: splits_for(data, settings))
    return FinetunePlan(settings, execution, hardware, start, data.task, data.origin, train, scored)


def finetuning_settings(
    task: Task, config: GptcliConfig, overrides: Mapping[str, Any]
) -> tuple[FinetuneSettings, Execution]:
    own_rate = {"lr": config.finetune_lr} if config.finetune_lr else {}
    if merge_layers(task.settings, overrides).get("lora"):  # few weights, which have to move further
        own_rate = {"lr": max(config.finetune_lr or 0, LORA_FINETUNE_LR)}
    settings, execution = resolve(FinetuneSettings, own_rate, task.settings, overrides)
    if settings.class_weight and not task.labels:
        raise UsageError(f"{task.display_name} has no classes, so class_weight has nothing to weigh.")
    # Settings that mean the same are made the same, so that equal runs are seen to be equal.
    plain: dict[str, Any] = {"max_length": min(settings.max_length, config.n_positions)}
    if settings.transfer_layers == config.n_layer:
        plain["transfer_layers"] = None
    if settings.freeze_layers == 0:
        plain["freeze_layers"] = None
    return settings.model_copy(update=plain), execution


def splits_for(data: TaskData, settings: FinetuneSettings) -> list[Split]:
    """Return the training split, then dev, then the others to score."""
    scored = [split_to_score(data, name, settings) for name in dict.fromkeys(["dev", *settings.also_score])]
    splits = [data.split("train", settings.train_cap), *scored]
    for split in splits:
        if not split.is_labelled:
            raise UsageError(
                f"The {split.name} split of {data.task.display_name} has no labels to train or score with. "
                + data.task.how_to_get_test_labels
            )
    return splits


def split_to_score(data: TaskData, name: str, settings: FinetuneSettings) -> Split:
    cap = settings.train_cap if name == "train" else settings.max_examples
    return data.split(name, min(cap or _TRAIN_SAMPLE, _TRAIN_SAMPLE) if name == "train" else cap)


def starting_model(plan: FinetunePlan, tokenizer: Tokenizer) -> TaskModel:
    task, settings, start = plan.task, plan.settings, plan.start
    changes = special_token_ids(tokenizer, for_task=True) | {
        "vocab_size": max(tokenizer.size, start.config.vocab_size),
        "task_format": task.format,
        "dropout": settings.dropout,
        "head_dropout": settings.head_dropout,
        "kernels": settings.kernels,
        "pooling": settings.pooling,
        "prompt": None,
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
    config = start.config_with(**changes | ({} if settings.pretrained else {"pretraining_tokens": 0}))
    torch.manual_seed(settings.seed)
    if settings.pretrained:
        new_tokens = range(start.tokenizer.size, tokenizer.size)
        model = start_task_model(config, start.weights(), new_tokens, settings.transfer_layers, start.name)
    else:
        model = task_model_class(config)(config)
    if settings.lora:
        add_lora(model, settings.lora, tokenizer.task_ids, settings.freeze_layers or 0)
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
