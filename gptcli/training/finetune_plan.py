"""What a fine-tuning run is: its settings, its splits and its starting model, all checked before any slow step."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptcli.data.tasks.duplicates import SeenRows, near_duplicate_groups, row_hash, source_of_seen_rows, unscorable_rows
from gptcli.data.tasks.holdout import fold_numbers
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.runs.examples import SEEN_FILE, write_examples, write_seen
from gptcli.runs.models import StoredModel
from gptcli.runs.record import Identity, RunRecord
from gptcli.scoring.predictions import Prediction, read_scored_predictions
from gptcli.settings import LORA_FINETUNE_LR, Execution, FinetuneSettings, merge_layers, resolve
from gptcli.system.files import fingerprint
from gptcli.system.hardware import Hardware
from gptcli.training.method import Method, class_weights
from gptcli.training.run import Plan
from gptcli.training.schedule import length_in_steps

log = logging.getLogger(__name__)

_TRAIN_SAMPLE = 1000
MIN_STEPS_FOR_TEMPERATURE_SCALING = 50  # fewer steps do not make a model overconfident


@dataclass(frozen=True)
class FinetunePlan(Plan):
    settings: FinetuneSettings
    start: StoredModel
    method: Method
    data: TaskData
    train: Split
    scored: list[Split]  # dev first, without the rows that the model will have seen
    fold_of: list[int]  # under cross-validation, the fold of each dev example
    seen: SeenRows  # once the run has ended
    title = "Fine-tuning"

    @property
    def task(self) -> Task:
        return self.data.task

    @property
    def identity(self) -> Identity:
        fingerprints = {
            "task": fingerprint(self.task.model_dump(include={"format", "labels", "regression", "metrics", "whole"})),
            "training data": self.train.fingerprint,
            "data to score": scored_fingerprint(self.scored),
            "starting model": self.start.fingerprint if self.settings.pretrained else self.start.shape_fingerprint,
        }
        return Identity(command="finetune", settings=self.settings.model_dump(), fingerprints=fingerprints)

    def write_inputs(self, folder: Path) -> None:
        write_seen(self.seen, folder / SEEN_FILE)
        # A run from before 0.4 is resumed without this file, as its folds were drawn by another rule.
        if self.task.layout and self.data.examples and self.data.find_groups is near_duplicate_groups:
            write_examples(self.data, dict(zip(map(id, self.scored[0].examples), self.fold_of, strict=False)), folder)

    def tokenize(self, base: Tokenizer) -> tuple[Tokenizer, Inputs]:
        """Return the method's tokenizer and the training examples in tokens, and log how many were truncated."""
        task, settings, train = self.task, self.settings, self.train
        tokenizer = self.method.tokenizer(base, settings, task.format)
        inputs = Inputs(train.examples, task.format, tokenizer, settings.max_length, settings.long_text, cache=True)
        size = (
            f"{len(inputs):,}" if len(inputs) == train.total else f"a sample of {len(inputs):,} of the {train.total:,}"
        )
        cut = f", of which {inputs.truncated:,} are cut to {settings.max_length} tokens" if inputs.truncated else ""
        log.info(f"{task.display_name}: {size} training examples{cut}.")
        if inputs.truncated > len(inputs) / 10 and settings.long_text == "head":
            context = self.start.config.n_positions
            longer = f", or raise max_length, up to {context:,}" if settings.max_length < context else ""
            log.info(f"Those texts lose their end. If that matters, use --set long_text=tail or both{longer}.")
        return tokenizer, inputs


def make_plan(data: TaskData, start: StoredModel, method: Method, overrides: Mapping[str, Any]) -> FinetunePlan:
    settings, execution = finetuning_settings(data.task, start, method, overrides)
    for key in ("keep_layers", "transfer_layers", "freeze_layers"):
        most = start.config.n_layer if key == "keep_layers" else settings.keep_layers or start.config.n_layer
        if (layers := getattr(settings, key) or 0) > most:
            raise UsageError(f"{start.name} has {most} layers to work with, so {key} cannot be {layers}.")
    if settings.folds and data.task.sources:
        raise UsageError("--folds scores the rows of --train. It does not go with --task.")
    hardware, task = Hardware(execution.device, execution.precision), data.task
    train, *scored = hardware.on_main(lambda: splits_for(data, settings))
    if settings.keep_best and scored[0].name == "test":
        raise UsageError("--keep-best would choose the weights by the test rows. Mark some rows as dev.")
    seen = _with_training_rows(rows_seen_by(start, settings), task, train, scored[0])
    if settings.folds:  # this is drawn again from the data, as `on_main` may have copied the examples
        train, scored[0] = splits_for(data, settings)[:2]
    unscorable = unscorable_rows(seen, task)
    scored = [split if is_training_data(split, settings) else split.unseen(unscorable, task.format) for split in scored]
    dev = scored[0].examples
    fold_of = fold_numbers(dev, data.find_groups(dev, task.format), task, settings.folds) if settings.folds else []

    steps = length_in_steps(settings, math.ceil(len(train.examples) / settings.batch_size))
    if steps < MIN_STEPS_FOR_TEMPERATURE_SCALING and "temperature" not in merge_layers(task.settings, overrides):
        settings = settings.model_copy(update={"temperature": 1.0})
    if settings.class_weight == "rare" and max(class_weights(task, train, "rare")) == 1:
        settings = settings.model_copy(update={"class_weight": None})
    return FinetunePlan(settings, execution, hardware, start, method, data, train, scored, fold_of, seen)


def rows_seen_by(start: StoredModel, settings: FinetuneSettings) -> SeenRows:
    if (seen := start.seen_rows() if settings.pretrained else {}) is None:
        log.warning(f"The rows that {start.name} was trained on are not known, so none can be left out of the score.")
    return seen or {}


def _with_training_rows(seen: SeenRows, task: Task, train: Split, dev: Split) -> SeenRows:
    """Add the training rows. Where a recipe draws dev at random, their near-duplicates in dev count as seen too."""
    rows = train.examples
    if task.dev_share and not task.paper:
        groups = near_duplicate_groups(rows + dev.examples, task.format)
        trained = set(groups[: len(rows)])
        rows = [row for row, group in zip(rows + dev.examples, groups, strict=True) if group in trained]
    source = source_of_seen_rows(task)
    return seen | {source: seen.get(source, set()) | {row_hash(row, task.format) for row in rows}}


def finetuning_settings(
    task: Task, start: StoredModel, method: Method, overrides: Mapping[str, Any]
) -> tuple[FinetuneSettings, Execution]:
    """Resolve the settings. The user's win over the task's, and those over the method's and the model's defaults."""
    asked, config = merge_layers(task.settings, overrides), start.config
    own: dict[str, Any] = {"lr": config.finetune_lr} if config.finetune_lr else {}
    if asked.get("lora"):  # few weights, which have to move further
        own["lr"] = max(config.finetune_lr or 0, LORA_FINETUNE_LR)
    settings, execution = resolve(FinetuneSettings, own | method.default_settings(task, start, asked), asked)
    if settings.temperature != 1 and task.regression:
        raise UsageError(f"{task.display_name} has no classes, so temperature has nothing to soften.")
    if settings.class_weight and not task.labels:
        raise UsageError(f"{task.display_name} has no classes, so class_weight has nothing to weigh.")
    if settings.ngrams and not (settings.prompt and task.format == "classification" and task.labels):
        raise UsageError("The setting ngrams goes with --method prompt, for classes or sets of labels on one text.")
    method.prompt(settings, task.format)  # refuses a malformed prompt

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
    if settings.folds:
        chosen = set(map(id, data.examples["dev"]))
        splits[1] = replace(splits[0], name="dev").without(lambda example: id(example) not in chosen)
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


def is_training_data(split: Split, settings: FinetuneSettings) -> bool:
    """Tell whether the split is made of training rows on purpose: train itself, or dev under cross-validation."""
    return split.name == "train" or (split.name == "dev" and bool(settings.folds))


def scored_fingerprint(scored: list[Split]) -> str:
    return fingerprint([(split.whole or split).fingerprint for split in scored])


def stored_predictions(folder: Path, run: RunRecord, data: TaskData, seen: set[int]) -> tuple[Split, list[Prediction]]:
    """Return the dev split that a run scored, and its predictions if they are stored and the data is unchanged."""
    settings = run.finetune_settings()
    _, *scored = splits_for(data, settings)
    dev = scored[0] if settings.folds else scored[0].unseen(seen, data.task.format)
    is_stored = run.result and scored_fingerprint(scored) == run.fingerprints["data to score"]
    return dev, read_scored_predictions(folder / f"scores-{dev.name}.jsonl", dev) if is_stored else []
