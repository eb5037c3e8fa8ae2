"""What a fine-tuning run is: its settings, its splits and its starting model, all checked before any slow step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.errors import UsageError
from gptcli.jobs.finetune_prompt import prompt_pieces, prompt_settings
from gptcli.model import GptcliConfig
from gptcli.runs.models import StoredModel
from gptcli.runs.record import Identity
from gptcli.settings import LORA_FINETUNE_LR, Execution, FinetuneSettings, merge_layers, resolve
from gptcli.system.files import fingerprint
from gptcli.system.hardware import Hardware
from gptcli.training.run import Plan
from gptcli.training.schedule import length_in_steps

_TRAIN_SAMPLE = 1000
_STEPS_TO_GROW_TOO_SURE = 50  # after fewer, the prompt method's confidence needs no softening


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


def plan_finetuning(data: TaskData, start: StoredModel, overrides: Mapping[str, Any]) -> FinetunePlan:
    settings, execution = finetuning_settings(data.task, start.config, overrides)
    for key in ("keep_layers", "transfer_layers", "freeze_layers"):
        most = start.config.n_layer if key == "keep_layers" else settings.keep_layers or start.config.n_layer
        if (layers := getattr(settings, key) or 0) > most:
            raise UsageError(f"{start.name} has {most} layers to work with, so {key} cannot be {layers}.")
    if settings.folds and data.examples.get("dev") is not data.examples.get("train", []):
        raise UsageError("--folds scores the rows of --train. It does not go with --dev, --task or a study.")
    hardware = Hardware(execution.device, execution.precision)
    train, *scored = hardware.on_main(lambda: splits_for(data, settings))
    if settings.folds:
        scored[0] = replace(train, name="dev")
    steps = length_in_steps(settings, math.ceil(len(train.examples) / settings.batch_size))
    if steps < _STEPS_TO_GROW_TOO_SURE and "temperature" not in merge_layers(data.task.settings, overrides):
        settings = settings.model_copy(update={"temperature": 1.0})
    return FinetunePlan(settings, execution, hardware, start, data.task, data.origin, train, scored)


def finetuning_settings(
    task: Task, config: GptcliConfig, overrides: Mapping[str, Any]
) -> tuple[FinetuneSettings, Execution]:
    """The model's and the method's own settings give way to the task's, and those to the user's."""
    asked = merge_layers(task.settings, overrides)
    own: dict[str, Any] = {"lr": config.finetune_lr} if config.finetune_lr else {}
    if asked.get("lora"):  # few weights, which have to move further
        own["lr"] = max(config.finetune_lr or 0, LORA_FINETUNE_LR)
    if asked.get("method") == "prompt":
        own |= prompt_settings(task, config, asked)
    settings, execution = resolve(FinetuneSettings, own, asked)
    if settings.temperature != 1 and task.regression:
        raise UsageError(f"{task.display_name} has no classes, so temperature has nothing to soften.")
    if settings.class_weight and not task.labels:
        raise UsageError(f"{task.display_name} has no classes, so class_weight has nothing to weigh.")
    if settings.method == "prompt":
        prompt_pieces(settings.prompt or "", task.format)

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
