"""Score a fine-tuned run on a split or a file, or a language model on text or zero-shot."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gptcli.data.corpus.sources import find_corpus
from gptcli.data.corpus.token_cache import tokenise
from gptcli.data.own.task import read_labelled, read_task_again
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.data.tasks.splits import Split, TaskData, take_sample
from gptcli.errors import RunError, Unavailable, UsageError
from gptcli.jobs.outputs import check_may_write_predictions, write_mistakes, write_submission
from gptcli.records import as_list, builtin_recipes, validate
from gptcli.results import Score, TextScore, ZeroShotResult
from gptcli.runs.models import StoredModel, find_model
from gptcli.runs.record import RunRecord
from gptcli.scoring.bag_of_words import BagOfWords
from gptcli.scoring.likelihood import perplexity, text_loss
from gptcli.scoring.predictions import Predictions
from gptcli.scoring.scores import score_predictions
from gptcli.scoring.zero_shot import ZeroShotScorer
from gptcli.settings import FinetuneSettings, Reading
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.tables import Rows

log = logging.getLogger(__name__)

_LONGEST_DEFAULT_CONTEXT = 8192


def evaluate(
    model: str | Path,
    *,
    task: str | Path | None = None,
    data: str | Path | None = None,
    split: str = "dev",
    file: Rows | None = None,
    text_columns: Sequence[str] = (),
    choice_columns: Sequence[str] = (),
    label_column: str | Sequence[str] | None = None,
    max_examples: int | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    mistakes: str | Path | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> Score:
    """Score a fine-tuned run on a split of its own task or of a like one, or on a labelled `file`.

    A split without labels gets no score. Its predictions are written to the folder `out`, ready to submit.
    """
    _check_cap(max_examples)
    hardware, stored = Hardware(device, precision), find_model(model)
    log.info(stored.describe())
    own = stored.task
    scored_task = own if task is None else find_task(task)
    positions = _match_labels(scored_task, own, stored.name)
    if mistakes:
        inputs = [file, *([stored.run.inputs.train, stored.run.inputs.dev] if stored.run else [])]
        files = [Path(name) for name in inputs if isinstance(name, str | Path)]
        check_may_write_predictions(Path(mistakes), "--mistakes", files, overwrite)

    def read() -> tuple[Split, Split | None]:
        """Return the split to score, and the one to submit."""
        if file is not None:
            columns = {"text_columns": text_columns, "choice_columns": choice_columns, "label_column": label_column}
            name, examples = read_labelled(scored_task, file, validate(FileFlags, columns | reading, "Option"))
            return Split(name, take_sample(examples, max_examples)[0], len(examples)), None
        task_data = find_data(stored.run, stored.name, scored_task, data)
        found = task_data.split(split, max_examples)
        return found, _split_to_submit(task_data, found, max_examples)

    def answer(part: Split) -> Predictions:
        found = predictor(part.examples, f"Scoring {part.name}")
        if not positions:
            return found
        return replace(found, answers=[one._replace(value=positions[cast(int, one.value)]) for one in found.answers])

    found, to_submit = hardware.on_main(read)
    if mistakes and not found.is_labelled:
        raise UsageError(f"The {found.name} split has no labels, so there are no --mistakes to list.")
    predictor = stored.predictor(hardware)
    predictions = answer(found)
    score = score_predictions(scored_task, found, predictions.values, predictions.truncated)
    if scored_task.layout:
        score = _with_bag_of_words(score, stored, found)
    if mistakes:
        hardware.on_main(lambda: write_mistakes(Path(mistakes), scored_task, found, predictions.answers))
        score = score.model_copy(update={"mistakes": str(mistakes)})
    if file is not None and not _has_size_of_test_set(scored_task, found):
        score = score.model_copy(update={"paper": {}})
    if file is None and stored.run and (stored.run.result or {}).get("chosen_on_dev") and found.name.startswith("dev"):
        score = score.model_copy(update={"chosen_on_dev": scored_task.name == own.name})
    if to_submit is None:
        return score
    if not found.is_labelled and scored_task.test_labels:
        log.info(scored_task.how_to_get_test_labels)
    values = (predictions if to_submit == found else answer(to_submit)).values
    folder = Path(out) if out else stored.folder / "submission"
    written = hardware.on_main(lambda: write_submission(scored_task, to_submit, values, folder, overwrite))
    return score.model_copy(update={"submission": written})


def evaluate_text(
    model: str | Path,
    text: str | Path | Sequence[str | Path],
    *,
    context: int | None = None,
    stride: int | None = None,
    unwrap: bool = False,
    text_column: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    **reading: Any,
) -> TextScore:
    """Score every token of a text after the first, once. `stride` defaults to the context: windows do not overlap."""
    hardware = Hardware(device, precision)
    how = validate(Reading, reading, "Option")
    corpus = hardware.on_main(lambda: find_corpus(as_list(text), text_column=text_column, unwrap=unwrap, reading=how))
    stored = find_model(model)
    log.info(stored.describe())
    longest = stored.config.n_positions
    context = min(longest, _LONGEST_DEFAULT_CONTEXT) if context is None else context
    stride = context if stride is None else stride
    if not 1 <= context <= longest:
        raise UsageError(f"--context must be from 1 to {longest}, the model's own.")
    if not 1 <= stride <= context:
        raise UsageError(f"--stride must be from 1 to the context, {context}, or some tokens would go unscored.")
    if not unwrap and corpus.looks_wrapped():
        log.warning(
            "The text is hard-wrapped, and is scored as it is. To join its lines as pretrain does, add --unwrap."
        )
    tokens = tokenise(corpus, stored.tokenizer)
    if len(tokens.ids) < 2:
        raise UsageError("The text has a single token, which leaves nothing to predict.")
    loss, count = text_loss(hardware.place(stored.language_model()), [tokens.ids], context, stride, hardware, "Scoring")
    if not math.isfinite(loss):
        raise RunError("The model's loss is not finite. Try --precision fp32.")
    scored_bytes = max(tokens.text_bytes - len(stored.tokenizer.decode(tokens.ids[:1].tolist()).encode()), 1)
    metrics = {"loss": loss, "perplexity": perplexity(loss), "bits_per_byte": loss * count / math.log(2) / scored_bytes}
    return TextScore(tokens=count, context=context, stride=stride, metrics=metrics)


def evaluate_zero_shot(
    model: str | Path,
    *,
    tasks: Sequence[str | Path] = (),
    data: str | Path | None = None,
    split: str | None = None,
    max_examples: int | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> ZeroShotResult:
    """Apply the zero-shot rule of each task, by default the paper's four, on the split that studies report."""
    _check_cap(max_examples)
    hardware = Hardware(device, precision)
    recipes = [find_task(name) for name in as_list(tasks) or builtin_recipes("task")]
    if not tasks:
        recipes = [task for task in recipes if task.zero_shot and task.zero_shot.ceiling]
    work = hardware.on_main(
        lambda: [zero_shot_splits(TaskData.locate(task, data), split, max_examples) for task in recipes]
    )
    stored = find_model(model)
    log.info(stored.describe())
    scorer = ZeroShotScorer(hardware.place(stored.language_model()), stored.tokenizer, hardware)
    scores = [scorer.score(task, *splits) for task, splits in zip(recipes, work, strict=True)]
    if len(scores) == 1:
        return ZeroShotResult(**scores[0].model_dump(include={"task", "split", "examples", "metrics"}), tasks=scores)
    metrics = {f"{name}_{score.task}": value for score in scores for name, value in score.metrics.items()}
    return ZeroShotResult(
        task=None, split=None, examples=sum(s.examples for s in scores), metrics=metrics, tasks=scores
    )


def zero_shot_splits(data: TaskData, split: str | None, max_examples: int | None) -> tuple[Split, Split | None]:
    """Return the split to score, and the one that sets the threshold if the rule has one."""
    task = data.task
    if task.zero_shot is None:
        known = [name for name in builtin_recipes("task") if find_task(name).zero_shot]
        raise UsageError(f"{task.display_name} has no zero-shot rule. These have: {', '.join(known)}.")
    scored = data.split(split or task.report_split, max_examples)
    if not scored.is_labelled:
        raise UsageError(
            f"The {scored.name} split of {task.display_name} has no labels. Use --split {task.report_split}."
        )
    if task.zero_shot.rule != "threshold":
        return scored, None
    if scored.name == "train":
        raise UsageError(f"The threshold of {task.display_name} is set on train, so train cannot be the scored split.")
    return scored, data.split("train", max_examples)


def _check_cap(max_examples: int | None) -> None:
    if max_examples is not None and max_examples < 1:
        raise UsageError("--max-examples must be at least 1.")


def _with_bag_of_words(score: Score, stored: StoredModel, split: Split) -> Score:
    """The baseline is not stored, so it needs the training file as it was."""
    assert stored.run is not None
    with suppress(UsageError), progress.quietly():
        train = find_data(stored.run, stored.name, stored.task, None).split(
            "train", FinetuneSettings(**stored.run.settings).train_cap
        )
        if train.fingerprint == stored.run.fingerprints["training data"]:
            return BagOfWords(stored.task, train.examples).beside(score, split)
    log.info("There is no bag-of-words baseline, as the training rows are no longer where and as they were.")
    return score


def _split_to_submit(data: TaskData, scored: Split, max_examples: int | None) -> Split | None:
    submission = data.task.submission
    if scored.is_labelled and not (submission and scored.name in submission.files):
        return None
    if not data.test_labels:
        return scored
    try:
        return data.as_published().split(scored.name, max_examples)
    except Unavailable:
        return None


def _has_size_of_test_set(task: Task, split: Split) -> bool:
    """A run keeps the recipe of its day, which may not have known that size, so the built-in one is asked too."""
    recipes = [task, find_task(task.name)] if task.name in builtin_recipes("task") else [task]
    return any(split.total == recipe.published_sizes.get("test") for recipe in recipes)


def _match_labels(task: Task, own: Task, model: str) -> list[int]:
    """Return, for each of the model's classes, its position among the task's. Names decide, never numbers."""
    if task is own:
        return []
    if (task.format, task.regression, task.is_multi_label) != (own.format, own.regression, own.is_multi_label):
        raise UsageError(
            f"{model} was fine-tuned for {own.display_name}, whose format is not that of {task.display_name}."
        )
    positions = {label_key(label): position for position, label in enumerate(task.labels)}
    if set(positions) != set(map(label_key, own.labels)):
        raise UsageError(
            f"{model} knows the labels {', '.join(own.labels)}, but {task.display_name} has {', '.join(task.labels)}. "
            f"Fine-tune it first: gptcli finetune --task {task.name} --model {model}"
        )
    return [positions[label_key(label)] for label in own.labels]


def find_data(run: RunRecord | None, name: str, task: Task, data: str | Path | None) -> TaskData:
    """Find again the data that a run was fine-tuned on."""
    assert run is not None
    inputs = run.inputs
    if task.layout is None:
        return TaskData.locate(task, data, [Path(inputs.data)] if inputs.data else [])
    if not inputs.train or not all(Path(file).exists() for file in (inputs.train, inputs.dev) if file):
        raise UsageError(f"The files that {name} was trained with have moved. Name a labelled file with --file.")
    found = read_task_again(Path(inputs.train), Path(inputs.dev) if inputs.dev else None, task.layout)
    trained_on = found.split("train", FinetuneSettings(**run.settings).train_cap).fingerprint
    if not inputs.dev and trained_on != run.fingerprints["training data"]:
        raise UsageError(f"{inputs.train} has changed, so its held-out rows are no longer known. Use --file.")
    return found
