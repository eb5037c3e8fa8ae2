"""How long a study's runs take: their FLOPs, at this machine's speed."""

import logging
import math
import random
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch

from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.splits import Split
from gptcli.data.tokenizer import Tokenizer
from gptcli.jobs.evaluate_language_model import zero_shot_splits
from gptcli.jobs.finetune_plan import splits_for
from gptcli.model import GptcliConfig, GptcliForSequenceClassification
from gptcli.model.weights.lora import add_lora
from gptcli.scoring.predictions import Predictor
from gptcli.settings import FinetuneSettings
from gptcli.studies.plan import Cell, Plan
from gptcli.studies.work import Pretraining
from gptcli.system.hardware import Hardware
from gptcli.training import cost

log = logging.getLogger(__name__)

_CHARS_PER_TOKEN = 3.7
_SECONDS_PER_RUN = 1.2  # for its metrics, picture and files
_BYTES_SAVED_PER_SECOND = 1.5e8
_PROBE_LENGTHS, _PROBE_EXAMPLES = range(16, 49), 3200
_PROBE_SECONDS = 3  # a shared machine's speed wavers by a quarter from one second to the next


@dataclass(frozen=True)
class Cost:
    flops: float
    seconds: float


@dataclass(frozen=True)
class Speed:
    """Of one model: FLOPs a second, and the seconds that do not depend on the tokens."""

    training: float
    scoring: float
    each_update: float = 0.0
    each_run: float = _SECONDS_PER_RUN


class Estimator:
    """With `times_updates`, it measures each model by a few real updates. Without, it goes by the matrix product."""

    def __init__(self, hardware: Hardware, times_updates: bool = False) -> None:
        self._hardware, self._times_updates = hardware, times_updates
        self._speeds: dict[object, Speed] = {}
        self._tokens_per_second: dict[str, float] = {}
        self._lengths: dict[object, tuple[float, float]] = {}

    @cached_property
    def _peak(self) -> float:
        return cost.matmul_flops_per_second(self._hardware)

    def pretraining(self, work: Pretraining, config: GptcliConfig) -> Cost:
        settings = work.plan.settings
        by_epochs = (settings.epochs or 0) * work.plan.corpus.size_bytes / _CHARS_PER_TOKEN
        tokens = (settings.steps or 0) * settings.batch_size * settings.context or by_epochs
        flops = 3 * tokens * cost.forward_flops(config, settings.context, True)
        if not self._times_updates:
            return Cost(flops, _SECONDS_PER_RUN + flops / self._speed(config, None).training)
        key = settings.model_dump_json(exclude={"seed"})
        if key not in self._tokens_per_second:
            measured = cost.pretraining_tokens_per_second(config, settings, self._hardware, _PROBE_SECONDS)
            self._tokens_per_second[key] = measured
        return Cost(flops, tokens / self._tokens_per_second[key])

    def cell(self, cell: Cell, train_examples: int | None = None) -> Cost:
        """`train_examples` asks what the cell would cost with at most that many."""
        settings, speed = cell.settings, self._speed(cell.start.config, cell.settings.lora)
        if cell.study.zero_shot:
            splits = filter(None, zero_shot_splits(cell.task.data, cell.splits[0], settings.max_examples))
            flops = sum(len(split.examples) * self._flops(split, cell, False) for split in splits)
            return Cost(flops, speed.each_run + flops / speed.scoring)

        train, *scored = splits_for(cell.task.data, settings)
        examples = min(len(train.examples), train_examples or len(train.examples))
        steps_per_epoch = math.ceil(examples / settings.batch_size)
        epochs = min(filter(None, [settings.epochs, (settings.steps or 0) / steps_per_epoch]))
        training = 3 * epochs * examples * self._flops(train, cell, settings.lm_coef > 0)
        scoring, looks_at_dev = 0.0, math.ceil(epochs) if settings.keep_best else 0
        for split in [*scored, *scored[:1] * looks_at_dev]:
            count = min(len(split.examples), examples) if split.name == "train" else len(split.examples)
            scoring += count * self._flops(split, cell, False)
        fixed = speed.each_run + epochs * steps_per_epoch * speed.each_update
        return Cost(training + scoring, fixed + training / speed.training + scoring / speed.scoring)

    def _flops(self, split: Split, cell: Cell, predicts_tokens: bool) -> float:
        """Return the FLOPs of one example's forward pass."""
        key = (split.fingerprint, id(cell.start), cell.settings.max_length)
        if key not in self._lengths:
            self._lengths[key] = _length_and_copies(split, cell, self._tokenizer(cell))
        length, copies = self._lengths[key]
        return copies * length * cost.forward_flops(cell.start.config, length, predicts_tokens)

    def _tokenizer(self, cell: Cell) -> Tokenizer | None:
        """A small vocabulary makes a text a third longer than the guess, so a measurement learns the real one."""
        if cell.start.given:
            return cell.start.given.tokenizer
        return cell.start.pretraining.tokenizer() if cell.start.pretraining and self._times_updates else None

    def _speed(self, config: GptcliConfig, lora: int | None) -> Speed:
        if not self._times_updates:
            rate = self._peak * cost.rough_share_of_peak(config, self._hardware)
            return Speed(rate, rate)
        key = (config.shape_in_words, config.vocab_size, lora)
        if key not in self._speeds:
            self._speeds[key] = _measure(config, lora, self._hardware)
        return self._speeds[key]


def _length_and_copies(split: Split, cell: Cell, tokenizer: Tokenizer | None) -> tuple[float, float]:
    config = cell.start.config
    texts = [" ".join([*e.texts, *e.choices]) for e in split.examples[:: max(len(split.examples) // 200, 1)]]
    sizes = list(map(len, tokenizer.encode(texts))) if tokenizer else [len(t) / _CHARS_PER_TOKEN for t in texts]
    lengths = [min(size + 3, cell.settings.max_length, config.n_positions) for size in sizes]
    copies = 2 if cell.task.data.task.format == "similarity" else 1
    if config.backbone == "lstm":
        copies = len(split.examples[0].choices) or copies
    return sum(lengths) / len(lengths), copies


def _measure(shape: GptcliConfig, lora: int | None, hardware: Hardware) -> Speed:
    """Time a new model of this shape on one invented example and on a batch, which tells the fixed cost apart."""
    began, tokenizer = time.perf_counter(), Tokenizer.learn([], 257).with_task_tokens()
    settings = FinetuneSettings()
    body = {key: getattr(shape, key) for key in GptcliConfig.__annotations__ if key != "class_weights"}
    body |= {"vocab_size": max(shape.vocab_size, tokenizer.size), "task_format": "classification", "num_labels": 2}
    model = GptcliForSequenceClassification(GptcliConfig(**body))
    if lora:
        add_lora(model, lora, tokenizer.task_ids)
    seconds_to_save = 4 * model.num_parameters(only_trainable=True) / _BYTES_SAVED_PER_SECOND
    each_run = _SECONDS_PER_RUN + time.perf_counter() - began + seconds_to_save

    # As in real training, each update has a new shape, which costs a narrow model a sixth of its speed.
    lengths = [min(size, shape.n_positions) for size in random.Random(0).choices(_PROBE_LENGTHS, k=_PROBE_EXAMPLES)]
    length = sum(lengths) / len(lengths)
    examples = [Example(("a" * (size - 2),)) for size in lengths]
    inputs = Inputs(examples, "classification", tokenizer, shape.n_positions)
    shares = model.transformer.can_share_prefixes
    batches = TaskBatches(inputs, torch.zeros(len(examples), dtype=torch.long), settings.batch_size, 0, 0.5, shares)
    for_one = cost.seconds_per_update(model, replace(batches, batch_size=1), settings, hardware, _PROBE_SECONDS / 3)
    for_batch = cost.seconds_per_update(model, batches, settings, hardware, _PROBE_SECONDS)
    per_example = max(for_batch - for_one, for_batch / 10) / (settings.batch_size - 1)

    many = examples[: settings.batch_size * math.ceil(_PROBE_SECONDS / for_batch)]
    began = time.perf_counter()
    Predictor(model, tokenizer, shape.n_positions, hardware)(many)
    scoring = sum(lengths[: len(many)]) * cost.forward_flops(shape, length, False) / (time.perf_counter() - began)
    training = 3 * length * cost.forward_flops(shape, length, True) / per_example
    return Speed(training, scoring, max(for_one - per_example, 0), each_run)


def announce(plan: Plan) -> float:
    """Log the cells with their estimated times, and return the total."""
    estimator, cells = Estimator(plan.place.hardware), plan.cells()
    costs: dict[object, Cost] = {}
    done: dict[object, float] = {}
    lines: dict[str, list[object]] = {}
    for model in plan.models():
        source, title = model.start.pretraining, f"{model.study.name}: {model.variant.display_name}"
        is_new = bool(source and source.folder not in costs and source.result() is None)
        if source and is_new:
            costs[source.folder] = estimator.pretraining(source, model.start.config)
        if model.start.why_unavailable:
            lines[f"{title} {model.start.why_unavailable}"] = []
        elif source and (is_new or model.is_scored):
            title = title if model.is_scored else f"pretraining: {source.folder.name}"
            lines.setdefault(title, []).append(source.folder if is_new else None)
    for cell in cells:
        title = f"{cell.study.name}: {cell.variant.display_name}"
        if cell.start.why_unavailable:
            continue
        key = cell.work.folder if cell.work else cell.run_key
        is_new = key not in costs and not (cell.work and cell.work.result())
        if is_new:
            costs[key] = estimator.cell(cell)
        elif plan.choice and key not in costs:
            done[key] = estimator.cell(cell).seconds
        lines.setdefault(f"{title}, {cell.task.data.task.display_name}", []).append(key if is_new else None)
    if plan.choice and costs:  # its time was measured, and these are only its shares
        whole = sum(one.seconds for one in costs.values()) + sum(done.values())
        costs = {key: Cost(one.flops, one.seconds * plan.choice.seconds / whole) for key, one in costs.items()}
    log.info(f"Scale {Path(plan.scale_name).stem}: {plan.sources.scale.description}")
    for title, keys in lines.items():
        new = [costs[key].seconds for key in keys if key is not None]
        todo = f"{len(new)} to run, {as_time(sum(new))}" if new else "done or shared"
        log.info(f"  {title}" + (f" ({todo})" if keys else ""))
    seconds, flops = sum(one.seconds for one in costs.values()), sum(one.flops for one in costs.values())
    log.info(f"{len(costs)} runs to do, {flops:.1e} FLOPs. Estimated time here, roughly: {as_time(seconds)}.")
    return seconds


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
