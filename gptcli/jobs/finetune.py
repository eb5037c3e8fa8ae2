"""Fine-tune a model on a task (paper, sections 3.2 and 3.3)."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch

from gptcli.classifier.baseline import BagOfWords
from gptcli.classifier.blend import choose_blend
from gptcli.classifier.cross_validation import out_of_fold
from gptcli.classifier.features import FeatureExtractor
from gptcli.classifier.out_of_scope import class_centroids, out_of_scope_threshold
from gptcli.classifier.prompt import METHODS, label_embeddings
from gptcli.classifier.thresholds import draw_precision_recall, is_binary, with_confidence
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.duplicates import unscorable_rows
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.holdout import NOTHING_UNSEEN, split_rows
from gptcli.data.tasks.recipe import Task, find_task, folders_beside
from gptcli.data.tasks.splits import TaskData
from gptcli.data.user.task import Sources, read_task
from gptcli.errors import UsageError
from gptcli.metrics import METRICS
from gptcli.model.ngrams import NGRAMS_FILE, NgramModel
from gptcli.model.weights.lora import merge_in_place
from gptcli.records import validate
from gptcli.results import DryRun, FinetuneResult, Score
from gptcli.runs.models import StoredModel, find_model
from gptcli.runs.record import RunInputs, read_run
from gptcli.runs.start import find_start, tokenizer_for_run
from gptcli.scoring.predictions import CENTROIDS_FILE, Predictions, Predictor, write_predictions
from gptcli.scoring.scores import metrics_of, score_predictions
from gptcli.settings import FinetuneSettings, resolve
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows
from gptcli.training.dry_run import preview
from gptcli.training.finetune_plan import FinetunePlan, make_plan, splits_for
from gptcli.training.method import initial_model
from gptcli.training.run import Run, open_run

log = logging.getLogger(__name__)


@overload
def finetune(task: str | Path | None = None, *, dry_run: Literal[True], **given: Any) -> DryRun: ...
@overload
def finetune(task: str | Path | None = None, *, dry_run: Literal[False] = False, **given: Any) -> FinetuneResult: ...
def finetune(
    task: str | Path | None = None,
    *,
    data: str | Path | None = None,
    train: Sources | None = None,
    dev: Rows | None = None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    new_rows_only: bool = False,
    **settings: Any,
) -> FinetuneResult | DryRun:
    """Fine-tune on a recipe (`task`) or on your own files (`train`), or resume a stopped run.

    `settings` are those of `FinetuneSettings`, `Execution` and `FileFlags`.
    If `model` is a run on your own files, the rows that it stored are trained on again, unless `new_rows_only`.
    """
    flags = validate(FileFlags, {key: settings.pop(key) for key in FileFlags.model_fields if key in settings}, "Option")
    if (task is None) == (train is None):
        raise UsageError("Give either --task (see `gptcli recipes list`) or --train with a file of your own.")
    if task is not None and (dev is not None or new_rows_only or flags != FileFlags()):
        raise UsageError(
            "--dev and the other flags for your own file go with --train. A recipe says how to read its files."
        )
    if train is not None and data is not None:
        raise UsageError("--data goes with --task. With --train, name the file itself.")
    recipe = None if task is None else find_task(task)
    if recipe is None:
        settings.setdefault("method", default_method(settings))
    checked, execution = resolve(FinetuneSettings, recipe.settings if recipe else {}, settings)
    hardware, method = Hardware(execution.device, execution.precision), METHODS[checked.method]

    # The data comes before the model, whose download is the slower step.
    if recipe:
        task_data = hardware.on_main(lambda: _recipe_data(recipe, data, folders_beside(task), checked))
    else:
        assert train is not None
        reuses_rows = model and checked.pretrained and not new_rows_only
        task_data = hardware.on_main(
            lambda: read_task(train, dev, flags, _earlier_rows(model) if reuses_rows else None)
        )
    is_named = recipe or task_data.origin["train"]
    name = re.sub(r"[^\w .-]", "_", task_data.task.name if is_named else "data").strip(". ")
    folder = Path(out) if out else Path("runs", name or "task")

    model = model or method.default_model(task_data.task)
    trains_all = method.trains_all_weights and not (checked.lora or checked.freeze_layers)
    device = hardware.device if trains_all else None
    plan_from = partial(plan_finetuning, task_data, overrides=settings)
    start = find_start(model, folder, overwrite, device, lambda start: plan_from(start).identity)
    log.info(start.describe())
    plan = plan_from(start)
    if plan.settings.keep_layers:
        log.info(f"Only its first {plan.settings.keep_layers} layers are kept (the setting keep_layers).")
    return preview(plan) if dry_run else run_finetuning(plan, folder, overwrite)


def default_method(settings: Mapping[str, Any]) -> str:
    """Return the method for a user's file. The prompt method needs all of the pretrained weights."""
    given = {key: settings[key] for key in settings.keys() & {"pretrained", "transfer_layers"}}
    kept = validate(FinetuneSettings, given, "Setting")
    return "prompt" if kept.pretrained and kept.transfer_layers is None else "paper"


def plan_finetuning(data: TaskData, start: StoredModel, overrides: Mapping[str, Any]) -> FinetunePlan:
    """Plan a new run on data and a base model that have been found already. This splits a user's rows."""
    if not data.is_split:
        overrides = {"method": default_method(overrides)} | dict(overrides)
    settings, _ = resolve(FinetuneSettings, data.task.settings, overrides)
    if not data.is_split:
        seen = unscorable_rows((settings.pretrained and start.seen_rows()) or {}, data.task)
        data, folds = split_rows(data, seen, settings.folds, "folds" not in overrides and not settings.keep_best)
        overrides = dict(overrides) | {"folds": folds}
    plan = make_plan(data, start, METHODS[settings.method], overrides)
    for split in plan.scored:
        if not split.examples:
            raise UsageError(
                f"{NOTHING_UNSEEN.format(split.overlap, f'the {split.name} split')} Give other rows to score."
            )
    return plan


def _earlier_rows(model: Any) -> TaskData | None:
    """Return the rows that `model` was fine-tuned on, if it is a run on a user's files."""
    run = read_run(Path(model)) if Path(model).is_dir() else None
    if not (run and run.task and run.task.layout):
        return None
    if (found := find_model(model).examples()) is None:
        raise UsageError(
            f"{model} does not store its rows, and its training file has moved or changed, so it would forget them. "
            "Give that file as another --train, and add --new-rows-only."
        )
    return found


def _recipe_data(recipe: Task, data: str | Path | None, beside: list[Path], settings: FinetuneSettings) -> TaskData:
    found = TaskData.locate(recipe, data, beside)
    splits_for(found, settings)
    return found


def run_finetuning(plan: FinetunePlan, out: Path, overwrite: bool = False, cache: Path | None = None) -> FinetuneResult:
    """Carry out a plan in the folder `out`. `cache` is the folder of saved features, which a run's folds share."""
    with open_run(plan, out, overwrite) as run:
        return run.stored_result(FinetuneResult) or _train(plan, run, cache or out / "checkpoints" / "features")


def _train(plan: FinetunePlan, run: Run, cache: Path) -> FinetuneResult:
    """Tokenize the examples, build the model, train it, score it and save it."""
    task, settings, train, start, hardware = plan.task, plan.settings, plan.train, plan.start, plan.hardware
    tokenizer, inputs = plan.tokenize(tokenizer_for_run(start.tokenizer, run.folder))
    labels = torch.tensor([example.label for example in train.examples])

    model = initial_model(plan.method, task, settings, start, tokenizer, train)
    run.place(model)
    predictor = Predictor(model, tokenizer, settings.max_length, hardware, settings.long_text)
    run.begin(RunInputs(**plan.data.origin, **start.as_input()), task)
    features = FeatureExtractor(predictor, inputs, settings, cache)
    plan.method.initialise_head(predictor, features.vectors, labels, settings.class_weight == "balanced")
    ngrams = _ngram_model(plan, predictor, features) if settings.ngrams else None
    predictor = replace(predictor, ngrams=ngrams)
    shares = model.transformer.can_share_prefixes
    batches = TaskBatches(
        inputs, labels, settings.batch_size, settings.seed, settings.lm_coef, shares, features.frozen_states()
    )

    # One optimizer step per iteration (see `Trainer.update` in training/loop.py). The loop body only evaluates.
    for step in run.train(model, tokenizer, batches):
        ends_an_epoch = step.number % batches.steps_per_epoch == 0 or step.number == run.steps
        if settings.keep_best and ends_an_epoch and plan.scored[0].examples:
            dev, metric = plan.scored[0], task.metrics[0]
            value = metrics_of(task, dev, predictor(dev.examples).values)[metric]
            if value is not None:
                step.scores[f"dev_{metric}"] = value
                run.recovery.keep_if_best(METRICS[metric].sign * value)
    trainable_parameters = model.num_parameters(only_trainable=True)
    model.score.weight.data /= settings.temperature  # temperature scaling
    if settings.merge_lora:
        merge_in_place(model)

    centroids = class_centroids(task, predictor, batches)
    predictor = replace(predictor, centroids=centroids)
    predictions, scores = _score(plan, predictor, run.folder.path, cache)
    model.config.out_of_scope_threshold = out_of_scope_threshold(predictions[0])
    model.config.blends_ngrams = ngrams is not None
    if ngrams and plan.execution.save_weights:
        run.write(lambda folder: ngrams.save(folder / NGRAMS_FILE))
    if centroids is not None and plan.execution.save_weights:
        run.write(lambda folder: np.save(folder / CENTROIDS_FILE, centroids.numpy()))
    result = FinetuneResult(
        **dict(scores[0]) | {"chosen_on_dev": run.state.best_step is not None},
        out=str(run.folder.path),
        model=start.name,
        method=settings.method,
        folds=settings.folds,
        steps=run.steps,
        parameters=model.num_parameters(),
        trainable_parameters=trainable_parameters,
        train_examples=len(inputs),
        train_split_examples=train.total,
        train_truncated=inputs.truncated,
        examples_per_second=run.state.per_second(run.state.timed_examples),
        train_loss=run.state.train_loss,
        skipped_updates=run.state.skipped_updates,
        best_epoch=run.state.best_step and math.ceil(run.state.best_step / batches.steps_per_epoch),
        other_splits=scores[1:],
        unlabelled=plan.data.origin.get("unlabelled", 0),
        blends_ngrams=ngrams is not None,
    )

    return run.finish(result, partial(_write_scores, plan, predictions))


def _ngram_model(plan: FinetunePlan, predictor: Predictor, features: FeatureExtractor) -> NgramModel | None:
    """Fit the n-gram model if it helps. A base model's blend is kept, as it would look too good on its own rows."""
    task, examples = plan.task, plan.train.examples
    if plan.start.config.blends_ngrams and (plan.start.folder / NGRAMS_FILE).exists():
        weights: Any = NgramModel.load(plan.start.folder / NGRAMS_FILE).blend_weights
    else:
        weights = choose_blend(task, examples, torch.cat(features.vectors()), label_embeddings(task.labels, predictor))
    return None if weights is None else BagOfWords(task, examples).as_model(weights)


def _score(
    plan: FinetunePlan, predictor: Predictor, folder: Path, cache: Path
) -> tuple[list[Predictions], list[Score]]:
    task, predictions, scores = plan.task, [], []
    bag_of_words = BagOfWords(task, plan.train.examples) if task.layout else None
    for split in plan.scored:
        baseline = None
        if plan.settings.folds and split.name == "dev":
            predicted, baseline = out_of_fold(plan, folder, partial(run_finetuning, cache=cache))
            split = replace(split, name="folds")
        else:
            predicted = predictor(split.examples, f"Scoring {split.name}")
        score = score_predictions(task, split, predicted.values, predicted.truncated)
        score = bag_of_words.beside(score, split, baseline) if bag_of_words else score
        predictions.append(predicted)
        scores.append(with_confidence(score, task, split, predicted, out_of_scope_threshold(predictions[0])))
    return predictions, scores


def _write_scores(plan: FinetunePlan, predictions: list[Predictions], folder: Path) -> None:
    for split, predicted in zip(plan.scored, predictions, strict=True):
        write_predictions(split, predicted, folder / f"scores-{split.name}.jsonl")
    if plan.task.layout and is_binary(plan.task) and plan.execution.save_weights and plan.scored[0].examples:
        draw_precision_recall(plan.task, plan.scored[0], predictions[0], folder / "precision-recall.png")
