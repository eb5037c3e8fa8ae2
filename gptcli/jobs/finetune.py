"""Fine-tune a model on a task (paper, sections 3.2 and 3.3)."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import torch

from gptcli.data.own.task import name_of_file, read_task
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import FileFlags, Format, Label
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.data.tasks.splits import Split, TaskData, fold_numbers
from gptcli.errors import UsageError
from gptcli.jobs.advice import advise_on_classes, advise_on_inputs
from gptcli.jobs.arguments import folders_beside
from gptcli.jobs.dry_run import preview
from gptcli.jobs.finetune_plan import FinetunePlan, plan_finetuning, splits_for
from gptcli.jobs.finetune_prompt import fit_head
from gptcli.jobs.finetune_start import starting_model, tokenizer_of
from gptcli.metrics import METRICS
from gptcli.model.weights.lora import merge_in_place
from gptcli.records import validate
from gptcli.results import DryRun, FinetuneResult, Score
from gptcli.runs.models import find_start, tokenizer_for_run
from gptcli.runs.record import RunInputs, RunRecord, read_run
from gptcli.scoring.bag_of_words import BagOfWords
from gptcli.scoring.confidence import draw_precision_recall, is_yes_or_no, with_confidence
from gptcli.scoring.predictions import Answer, Predictions, Predictor, read_answers, write_predictions
from gptcli.scoring.scores import metrics_of, score_predictions
from gptcli.scoring.vectors import TrainingTexts
from gptcli.settings import GPT2_MODEL, PROMPT_MODEL, FinetuneSettings, Method, Reading, default_model, resolve
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows
from gptcli.training.run import Run, open_run

log = logging.getLogger(__name__)
_OF_THE_PAPER = {"pretrained", "transfer_layers"}


@overload
def finetune(task: str | Path | None = None, *, dry_run: Literal[True], **given: Any) -> DryRun: ...
@overload
def finetune(task: str | Path | None = None, *, dry_run: Literal[False] = False, **given: Any) -> FinetuneResult: ...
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
    label_separator: str | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> FinetuneResult | DryRun:
    """Train, resume or report a run on a recipe (`task`) or your own file (`train`), with any `settings`."""
    columns = {"format": format, "text_columns": text_columns, "label_column": label_column}
    columns["label_separator"] = label_separator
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
    task_name = recipe.name if recipe else name_of_file(Path(train)) if isinstance(train, str | Path) else "data"
    folder = Path(out) if out else Path("runs", re.sub(r"[^\w .-]", "_", task_name).strip(". ") or "task")
    earlier = read_run(folder)
    if earlier and overwrite and earlier.result:
        earlier = None
    if recipe is None:
        settings.setdefault("method", _method_for_a_file(settings, earlier))
    checked, execution = resolve(FinetuneSettings, recipe.settings if recipe else {}, settings)
    hardware = Hardware(execution.device, execution.precision)

    # The data comes before the model, whose download is the slower step.
    if recipe:
        task_data = hardware.on_main(lambda: _recipe_data(recipe, data, folders_beside(task), checked))
    else:
        assert train is not None
        layout = earlier.task.layout if earlier and earlier.task else None
        all_rows = bool(checked.folds) and dev is None
        task_data = hardware.on_main(lambda: read_task(train, dev, flags, layout, overwrite, all_rows))

    if checked.method == "prompt":
        model = model or PROMPT_MODEL
    model = model or (default_model() if recipe else GPT2_MODEL)
    trains_all = checked.method == "paper" and not checked.lora and not checked.freeze_layers
    device = hardware.device if trains_all else None
    plan_from = partial(plan_finetuning, task_data, overrides=settings)
    start = find_start(model, folder, overwrite, device, lambda start: plan_from(start).identity)
    log.info(start.describe())
    plan = plan_from(start)
    if plan.settings.keep_layers:
        log.info(f"Only its first {plan.settings.keep_layers} layers are kept (the setting keep_layers).")
    return preview(plan) if dry_run else run_finetuning(plan, folder, overwrite)


def _method_for_a_file(settings: Mapping[str, Any], earlier: RunRecord | None) -> Method:
    """A run from before there was a choice stays the paper's. So does one that leaves out pretrained weights."""
    if earlier and earlier.command == "finetune" and "method" not in earlier.settings:
        return "paper"
    kept = validate(FinetuneSettings, {key: settings[key] for key in settings.keys() & _OF_THE_PAPER}, "Setting")
    return "prompt" if kept.pretrained and kept.transfer_layers is None else "paper"


def _recipe_data(recipe: Task, data: str | Path | None, beside: list[Path], settings: FinetuneSettings) -> TaskData:
    found = TaskData.locate(recipe, data, beside)
    splits_for(found, settings)
    return found


def run_finetuning(plan: FinetunePlan, out: Path, overwrite: bool = False) -> FinetuneResult:
    with open_run(plan, out, overwrite) as run:
        return run.stored_result(FinetuneResult) or _train(plan, run)


def _train(plan: FinetunePlan, run: Run) -> FinetuneResult:
    """Data, model, train, score, save."""
    task, settings, train, start, hardware = plan.task, plan.settings, plan.train, plan.start, plan.hardware
    tokenizer = tokenizer_of(plan, tokenizer_for_run(start.tokenizer, run.folder))
    inputs = Inputs(train.examples, task.format, tokenizer, settings.max_length, settings.long_text, cache=True)
    labels = torch.tensor([example.label for example in train.examples])
    advise_on_inputs(task, inputs, train, settings, start.config.n_positions)

    model = starting_model(plan, tokenizer)
    run.place(model)
    predictor = Predictor(model, tokenizer, settings.max_length, hardware, settings.long_text)
    texts = TrainingTexts(predictor, inputs, settings)
    if settings.method == "prompt":
        fit_head(texts, labels, balanced=bool(settings.class_weight))
    shares = model.transformer.can_share_prefixes
    batches = TaskBatches(
        inputs, labels, settings.batch_size, settings.seed, settings.lm_coef, shares, texts.frozen_states()
    )

    # Each turn is one update: see `Trainer.update` in training/loop.py. The body only watches.
    for step in run.train(model, tokenizer, batches, RunInputs(**plan.origin, **start.as_input()), task):
        ends_an_epoch = step.number % batches.steps_per_epoch == 0 or step.number == run.steps
        if settings.keep_best and ends_an_epoch:
            dev, metric = plan.scored[0], task.metrics[0]
            value = metrics_of(task, dev, predictor(dev.examples).values)[metric]
            if value is not None:
                step.scores[f"dev_{metric}"] = value
                run.recovery.keep_if_best(METRICS[metric].sign * value)
    trainable_parameters = model.num_parameters(only_trainable=True)
    model.score.weight.data /= settings.temperature  # tuning leaves a model surer than it is right
    if settings.merge_lora:
        merge_in_place(model)

    predictions, scores = _score(plan, predictor, run.folder.path)
    advise_on_classes(scores[0], train, settings)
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
    )

    return run.finish(result, partial(_write_scores, plan, predictions))


def _score(plan: FinetunePlan, predictor: Predictor, folder: Path) -> tuple[list[Predictions], list[Score]]:
    task, predictions, scores = plan.task, [], []
    bag_of_words = BagOfWords(task, plan.train.examples) if task.layout else None
    for split in plan.scored:
        if plan.settings.folds and split.name == "dev":
            predicted, baseline = _by_folds(plan, folder)
            split = replace(split, name="folds")
        else:
            predicted = predictor(split.examples, f"Scoring {split.name}")
            baseline = bag_of_words.predict(split.examples) if bag_of_words else []
        score = score_predictions(task, split, predicted.values, predicted.truncated)
        if bag_of_words:
            beside = {
                "bag_of_words": metrics_of(task, split, baseline),
                "bag_of_words_examples": len(bag_of_words.train),
            }
            score = with_confidence(score.model_copy(update=beside), task, split, predicted)
        predictions.append(predicted)
        scores.append(score)
    return predictions, scores


def _by_folds(plan: FinetunePlan, folder: Path) -> tuple[Predictions, list[Label]]:
    """Return each row's answer, and the bag of words', from a run on the other folds. Each is a run of its own."""
    examples, count = plan.train.examples, plan.settings.folds
    assert count and plan.task.layout
    fold_of = fold_numbers(examples, plan.task.layout, count)
    settings = plan.settings.model_copy(update={"folds": None, "also_score": []})
    execution = plan.execution.model_copy(update={"save_weights": False, "tracker": []})
    answers: dict[int, Answer] = {}
    baseline: dict[int, Label] = {}
    truncated = 0
    for fold in range(count):
        log.info(f"Fold {fold + 1} of {count}.")
        rows = [row for row in range(len(examples)) if fold_of[row] == fold]
        others = [example for row, example in enumerate(examples) if fold_of[row] != fold]
        train, dev = Split("train", others, len(others)), Split("dev", [examples[row] for row in rows], len(rows))
        out = folder / "folds" / str(fold + 1)
        part = replace(plan, settings=settings, execution=execution, origin={}, train=train, scored=[dev])
        with progress.quietly(shows_progress=True):
            truncated += run_finetuning(part, out).truncated
        answers |= dict(zip(rows, read_answers(out / "scores-dev.jsonl", dev), strict=True))
        baseline |= dict(zip(rows, BagOfWords(plan.task, others).predict(dev.examples), strict=True))
    in_order = range(len(examples))
    return Predictions([answers[row] for row in in_order], truncated), [baseline[row] for row in in_order]


def _write_scores(plan: FinetunePlan, predictions: list[Predictions], folder: Path) -> None:
    for split, predicted in zip(plan.scored, predictions, strict=True):
        write_predictions(split, predicted, folder / f"scores-{split.name}.jsonl")
    if plan.task.layout and is_yes_or_no(plan.task):
        draw_precision_recall(plan.task, plan.scored[0], predictions[0], folder / "precision-recall.png")
