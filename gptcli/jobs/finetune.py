"""Fine-tune a model on a task (paper, sections 3.2 and 3.3)."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gptcli.data.own.task import name_of_file, read_task
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import FileFlags, Format
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.jobs.advice import advise_on_classes, advise_on_cuts
from gptcli.model import GptcliConfig
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.weights.lora import add_lora
from gptcli.model.weights.transfer import start_task_model
from gptcli.records import validate
from gptcli.results import FinetuneResult
from gptcli.runs.logbook import draw_losses, read_log
from gptcli.runs.models import KEPT_START, StoredModel, find_start, refuse_writing_over
from gptcli.runs.record import Identity, RunInputs, read_run
from gptcli.runs.saving import run_card, save_all_but_weights, save_model, special_token_ids
from gptcli.scoring.bag_of_words import BagOfWords
from gptcli.scoring.predictions import Predictor, write_predictions
from gptcli.scoring.scores import score_predictions
from gptcli.settings import GPT2_MODEL, LORA_FINETUNE_LR, Execution, FinetuneSettings, Reading, default_model, resolve
from gptcli.system.files import fingerprint
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows
from gptcli.training.loop import Loop
from gptcli.training.run import Hooks, Run, open_run
from gptcli.training.schedule import rates_in_words

log = logging.getLogger(__name__)
_TRAIN_SAMPLE = 1000


@dataclass(frozen=True)
class FinetunePlan:
    """A run whose inputs are found and checked, before any slow step."""

    task: Task
    origin: dict[str, str]
    train: Split
    scored: list[Split]  # dev first
    settings: FinetuneSettings
    execution: Execution
    hardware: Hardware
    start: StoredModel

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

    def find_data() -> TaskData:
        if train is not None:
            earlier = read_run(folder)
            earlier = None if overwrite and earlier and earlier.result else earlier
            return read_task(train, dev, flags, earlier.task.layout if earlier and earlier.task else None)
        assert recipe is not None
        found = TaskData.locate(recipe, data, [Path(str(task)).parent] if Path(str(task)).is_file() else [])
        splits_for(found, checked)
        return found

    task_data = hardware.on_main(find_data)  # before the model, whose download is the slower step
    plan_from = partial(plan_finetuning, task_data, overrides=settings)
    device = None if checked.lora else hardware.device
    start = find_start(name, folder, overwrite, device, lambda start: plan_from(start).identity)
    log.info(start.describe())
    return run_finetuning(plan_from(start), folder, overwrite)


def plan_finetuning(data: TaskData, start: StoredModel, overrides: Mapping[str, Any]) -> FinetunePlan:
    settings, execution = finetuning_settings(data.task, start.config, overrides)
    if (layers := settings.transfer_layers or 0) > start.config.n_layer:
        raise UsageError(f"{start.name} has {start.config.n_layer} layers, so --transfer-layers cannot be {layers}.")
    hardware = Hardware(execution.device, execution.precision)
    train, *scored = hardware.on_main(lambda: splits_for(data, settings))
    return FinetunePlan(data.task, data.origin, train, scored, settings, execution, hardware, start)


def finetuning_settings(
    task: Task, config: GptcliConfig, overrides: Mapping[str, Any]
) -> tuple[FinetuneSettings, Execution]:
    own_rate = {"lr": config.finetune_lr} if config.finetune_lr else {}
    if resolve(FinetuneSettings, task.settings, overrides)[0].lora:  # few weights, which have to move further
        own_rate = {"lr": max(config.finetune_lr or 0, LORA_FINETUNE_LR)}
    settings, execution = resolve(FinetuneSettings, own_rate, task.settings, overrides)
    if settings.class_weight and not task.labels:
        raise UsageError(f"{task.display_name} has no classes, so class_weight has nothing to weigh.")
    # Settings that mean the same are made the same, so that equal runs are seen to be equal.
    plain: dict[str, Any] = {"max_length": min(settings.max_length, config.n_positions)}
    if settings.transfer_layers == config.n_layer:
        plain["transfer_layers"] = None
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


def run_finetuning(plan: FinetunePlan, out: Path, overwrite: bool = False) -> FinetuneResult:
    refuse_writing_over(plan.start, out)
    with open_run(out, plan.identity, plan.execution, plan.hardware, overwrite) as run:
        return run.complete(FinetuneResult, lambda: _train(plan, run))


def starting_model(plan: FinetunePlan, tokenizer: Tokenizer) -> TaskModel:
    task, settings, start = plan.task, plan.settings, plan.start
    changes = special_token_ids(tokenizer, for_task=True) | {
        "vocab_size": max(tokenizer.size, start.config.vocab_size),
        "task_format": task.format,
        "dropout": settings.dropout,
        "head_dropout": settings.head_dropout,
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
    if not settings.pretrained:
        return task_model_class(config)(config)
    new_tokens = range(start.tokenizer.size, tokenizer.size)
    model = start_task_model(config, start.weights(), new_tokens, settings.transfer_layers, start.name)
    if settings.lora:
        add_lora(model, settings.lora, tokenizer.task_ids)
        base = str(start.folder.resolve()) if Path(start.name).is_dir() else start.name
        base = KEPT_START if start.unfinished else base
        model.config.update({"lora_rank": settings.lora, "base_model": base, "base_fingerprint": start.fingerprint})
    return model


def _balancing_weights(task: Task, train: Split) -> list[float]:
    """Each class then counts alike. With sets of labels, so do the rows with each label and those without it."""
    labels = torch.tensor([example.label for example in train.examples])
    if task.is_multi_label:
        counts = labels.sum(dim=0)
        return ((len(labels) - counts).clamp_min(1) / counts.clamp_min(1)).tolist()
    counts = labels.bincount(minlength=len(task.labels))
    return (len(labels) / len(counts) / counts.clamp_min(1)).tolist()


def _train(plan: FinetunePlan, run: Run) -> FinetuneResult:
    task, settings, train = plan.task, plan.settings, plan.train
    tokenizer = plan.start.tokenizer.with_task_tokens()
    inputs = Inputs(train.examples, task.format, tokenizer, settings.max_length, settings.long_text, cache=True)
    size = f"{len(inputs):,}" if len(inputs) == train.total else f"a sample of {len(inputs):,} of the {train.total:,}"
    log.info(
        f"{task.display_name}: {size} training examples; {inputs.truncated:,} cut to {settings.max_length} tokens."
    )
    advise_on_cuts(inputs.truncated / len(inputs), settings, plan.start.config.n_positions)
    model = starting_model(plan, tokenizer)
    labels = torch.tensor([example.label for example in train.examples])
    shares = model.transformer.can_share_prefixes
    batches = TaskBatches(inputs, labels, settings.batch_size, settings.seed, settings.lm_coef, shares)
    predictor = Predictor(model, tokenizer, settings.max_length, plan.hardware, settings.long_text)

    def after_update(loop: Loop) -> dict[str, float]:
        if not settings.keep_best or (loop.state.step % batches.steps_per_epoch and loop.state.step < loop.steps):
            return {}
        dev, metric = plan.scored[0], task.metrics[0]
        value = score_predictions(task, dev, predictor(dev.examples).values).metrics[metric]
        if value is None:
            return {}
        loop.keep_if_best(-value if metric == "rmse" else value)
        return {f"dev_{metric}": value}

    def draw(path: Path) -> None:
        draw_losses(read_log(run.folder.path), f"Fine-tuning on {task.display_name}", path)

    hooks = Hooks(after_update, lambda path: save_all_but_weights(model, tokenizer, path, settings.max_length), draw)
    step = plan.start.unfinished.step if plan.start.unfinished else None
    facts = {"inputs": RunInputs(**plan.origin, model=plan.start.name, model_step=step), "task": task}
    state = run.train(model, batches, settings, hooks, plan.start, **facts, tokenizer_fingerprint=tokenizer.fingerprint)

    predictions = [predictor(split.examples, f"Scoring {split.name}") for split in plan.scored]
    scores = [score_predictions(task, s, p.values, p.truncated) for s, p in zip(plan.scored, predictions, strict=True)]
    if task.layout:
        scores = list(map(BagOfWords(task, train.examples).beside, scores, plan.scored))
    dev, *others = scores
    advise_on_classes(dev, train, settings)
    result = FinetuneResult(
        **dict(dev) | {"chosen_on_dev": state.best_step is not None},
        out=str(run.folder.path),
        model=plan.start.name,
        steps=state.step,
        parameters=model.num_parameters(),
        trainable_parameters=model.num_parameters(only_trainable=True),
        train_examples=len(inputs),
        train_split_examples=train.total,
        train_truncated=inputs.truncated,
        examples_per_second=state.per_second(state.timed_examples),
        train_loss=state.train_loss,
        skipped_updates=state.skipped_updates,
        best_epoch=state.best_step and -(-state.best_step // batches.steps_per_epoch),
        other_splits=others,
    )

    def write_results(folder: Path) -> None:
        if plan.execution.save_weights:
            save_model(model, tokenizer, folder, settings.max_length)
        for split, predicted in zip(plan.scored, predictions, strict=True):
            write_predictions(split, predicted, folder / f"scores-{split.name}.jsonl")
        draw(folder / "loss.png")
        card = run_card(model.config, result, settings, rates_in_words(settings, state.step))
        (folder / "README.md").write_text(card, encoding="utf-8")

    run.write(write_results)
    return result
