"""Evaluate a fine-tuned run on a split or a labelled file, or a language model on a text or zero-shot."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from gptcli.classifier import thresholds
from gptcli.classifier.baseline import BagOfWords
from gptcli.data.corpus.sources import find_corpus
from gptcli.data.corpus.token_cache import tokenise
from gptcli.data.tasks.duplicates import unscorable_rows
from gptcli.data.tasks.examples import Example, FileFlags
from gptcli.data.tasks.holdout import NOTHING_UNSEEN
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.recipe import Task, find_task, folders_beside
from gptcli.data.tasks.splits import Split, TaskData, take_sample
from gptcli.data.user.task import read_labelled
from gptcli.errors import Unavailable, UsageError
from gptcli.records import as_list, builtin_recipes, validate_keywords
from gptcli.results import Score, TextScore, ZeroShotResult
from gptcli.runs.examples import find_data
from gptcli.runs.models import StoredModel, find_model
from gptcli.scoring import outputs
from gptcli.scoring.likelihood import score_text
from gptcli.scoring.predictions import Predictions
from gptcli.scoring.scores import score_predictions
from gptcli.scoring.zero_shot import ZeroShotScorer, zero_shot_splits
from gptcli.settings import Reading
from gptcli.system.hardware import Hardware
from gptcli.system.outputs import check_output
from gptcli.system.windows import command_line
from gptcli.tables import Rows
from gptcli.tables.writer import TABLE_SUFFIXES
from gptcli.training.finetune_plan import stored_predictions

log = logging.getLogger(__name__)

_MAX_DEFAULT_CONTEXT = 8192


def evaluate(
    model: str | Path,
    *,
    task: str | Path | None = None,
    data: str | Path | None = None,
    split: str = "dev",
    file: Rows | None = None,
    max_examples: int | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    mistakes: str | Path | None = None,
    overwrite: bool = False,
    threshold: float | None = None,
    picture: str | Path | None = None,
    **file_flags: Any,
) -> Score:
    """Score a fine-tuned run on a split of its own task or of a similar one, or on a labelled `file`.

    Rows that the model was trained on are left out, unless `split` is "train". A cross-validated run is scored by its
    stored out-of-fold predictions. A split without labels gets no score, but predictions in the folder `out`.
    """
    flags = validate_keywords(FileFlags, file_flags, evaluate)
    hardware, stored = Hardware(device, precision), find_model(model)
    log.info(stored.describe())
    scored_task = stored.task if task is None else find_task(task)
    positions = _match_labels(scored_task, stored.task, stored.name)
    thresholds.check_threshold(scored_task, threshold)
    scope = stored.config.out_of_scope_threshold
    inputs = stored.input_files() + ([Path(file)] if isinstance(file, str | Path) else [])
    if picture and not thresholds.is_binary(scored_task):
        raise UsageError("--picture plots precision against recall, which takes two classes or a multi-label task.")

    if file is None:
        rows = hardware.on_main(lambda: _rows_of_split(stored, scored_task, task, data, split, max_examples))
    else:
        rows = hardware.on_main(lambda: _rows_of_file(stored, scored_task, file, flags, max_examples))
    found, to_submit, inputs = rows.split, rows.to_submit if threshold is None else None, inputs + rows.paths
    if not found.examples and not rows.unknown:
        hint = "Give other rows with --file. To score its training rows on purpose, use --split train."
        raise UsageError(f"{NOTHING_UNSEEN.format(found.overlap, found.name)} {hint}")
    if not found.is_labelled and (mistakes or picture or threshold is not None):
        raise UsageError(f"The {found.name} split has no labels, which --mistakes, --picture and --threshold need.")
    if mistakes:
        check_output(Path(mistakes), "--mistakes", TABLE_SUFFIXES, inputs, overwrite)
    if picture:
        check_output(Path(picture), "--picture", [".png"], inputs, overwrite)
    submission_folder = Path(out) if out else stored.folder / "submission"
    for path in outputs.submission_files(scored_task, to_submit, submission_folder).values() if to_submit else ():
        check_output(path, "--out", [path.suffix], inputs, overwrite or out is None)  # or the run's own folder

    load = cache(lambda: stored.predictor(hardware))
    predictions = rows.out_of_fold or _renumbered(load()(found.examples, f"Scoring {found.name}"), positions)
    answered, answers = _apply_threshold(scored_task, found, predictions, threshold, scope)
    score = score_predictions(scored_task, answered, answers.values, answers.truncated)
    score = _with_baseline(score, stored, rows, answered)
    score = thresholds.with_confidence(score, scored_task, found, predictions, scope)

    facts: dict[str, object] = {"threshold": threshold, "unanswered": len(found.examples) - len(answered.examples)}
    facts["overlap"] = found.overlap if rows.is_checked else None
    if file is not None and scope is not None:
        facts |= _out_of_scope_scores(predictions, load()(rows.unknown, "Scoring out-of-scope rows"), scope)
    if threshold is not None or (file is not None and not _has_size_of_test_set(scored_task, found)):
        facts["paper"] = {}
    if file is None and found.name.startswith("dev") and scored_task.name == stored.task.name:
        facts["chosen_on_dev"] = bool(stored.run and (stored.run.result or {}).get("chosen_on_dev"))
    if mistakes:
        hardware.on_main(lambda: outputs.write_mistakes(Path(mistakes), scored_task, answered, answers.answers))
        facts["mistakes"] = str(mistakes)
    if picture and found.examples:
        hardware.on_main(lambda: thresholds.draw_precision_recall(scored_task, found, predictions, Path(picture)))
    if to_submit:
        if to_submit != found:
            predictions = _renumbered(load()(to_submit.examples, f"Scoring {to_submit.name}"), positions)
        facts["submission"] = hardware.on_main(
            lambda: outputs.write_submission(scored_task, to_submit, predictions.values, submission_folder)
        )
    return score.model_copy(update=facts)


@dataclass(frozen=True)
class _Rows:
    """The rows to score, without those that the model has seen."""

    split: Split
    is_checked: bool = True  # False if the model's training rows are not known
    unknown: list[Example] = field(default_factory=list)  # rows whose label the model does not have
    out_of_fold: Predictions | None = None
    to_submit: Split | None = None
    paths: list[Path] = field(default_factory=list)


def _rows_of_file(stored: StoredModel, task: Task, file: Rows, flags: FileFlags, max_examples: int | None) -> _Rows:
    detects_others = stored.config.out_of_scope_threshold is not None and not task.sources
    name, examples = read_labelled(task, file, flags, detects_others)
    known, unknown = list[Example](), list[Example]()
    for example in take_sample(examples, max_examples)[0]:
        (unknown if detects_others and cast(int, example.label) >= len(task.labels) else known).append(example)
    seen = stored.seen_rows()
    hashes = set().union(*(seen or {}).values())
    split = Split(name, known, len(examples) - len(unknown)).unseen(hashes, task.format)
    return _Rows(split, seen is not None, unknown)


def _rows_of_split(
    stored: StoredModel, task: Task, recipe: str | Path | None, data: str | Path | None, name: str, cap: int | None
) -> _Rows:
    assert stored.run is not None
    if task.layout and not stored.run.fingerprints:
        raise UsageError(f"{stored.name} is an export, which holds no rows. Name a labelled file with --file.")
    try:
        found = find_data(stored.folder, stored.run, task, data, recipe)
    except UsageError as error:
        raise UsageError(f"{error} You can name a labelled file with --file.") if task.layout else error from None
    scored, to_submit = _read_splits(found, "dev" if name == "folds" else name, cap)
    if task.layout and stored.run.settings.get("folds") and scored.name == "dev":
        scored, answers = stored_predictions(stored.folder, stored.run, found, set())
        if not answers:
            raise UsageError(f"{stored.name} has not finished its folds. Resume it, or name a file with --file.")
        by_example = dict(zip(map(id, scored.examples), answers, strict=True))
        sample = take_sample(scored.examples, cap)[0]
        split = replace(scored, name="folds") if cap is None else Split("folds", sample, scored.total)
        return _Rows(split, out_of_fold=Predictions([by_example[id(example)] for example in sample], 0))
    seen = stored.seen_rows(task.name) if scored.name != "train" and scored.is_labelled else {}
    unseen = scored.unseen(unscorable_rows(seen or {}, task), task.format)
    return _Rows(unseen, seen is not None, to_submit=to_submit, paths=found.paths)


def _read_splits(data: TaskData, name: str, max_examples: int | None) -> tuple[Split, Split | None]:
    """Return the split to score, and the one to submit."""
    scored, submission = data.split(name, max_examples), data.task.submission
    if scored.is_labelled and not (submission and scored.name in submission.files):
        return scored, None
    if not scored.is_labelled and data.task.test_labels:
        log.info(data.task.how_to_get_test_labels)
    if not data.test_labels:
        return scored, scored
    try:
        return scored, data.as_published().split(scored.name, max_examples)
    except Unavailable:
        return scored, None


def _renumbered(predictions: Predictions, positions: list[int]) -> Predictions:
    """Move each of the model's classes to its position among the scored task's."""
    if not positions:
        return predictions
    answers = []
    for answer in predictions.answers:
        probabilities = [probability for _, probability in sorted(zip(positions, answer.probabilities, strict=True))]
        answers.append(answer._replace(value=positions[cast(int, answer.value)], probabilities=probabilities))
    return replace(predictions, answers=answers)


def _apply_threshold(
    task: Task, split: Split, predictions: Predictions, threshold: float | None, scope: float | None
) -> tuple[Split, Predictions]:
    """Return the examples that get a prediction at this threshold, and those predictions."""
    if threshold is None:
        return split, predictions
    answers = thresholds.apply_threshold(task, predictions, threshold, scope).answers
    kept = [number for number, answer in enumerate(answers) if answer.value != thresholds.ABSTAIN]
    answered = replace(split, examples=[split.examples[number] for number in kept])
    return answered, replace(predictions, answers=[answers[number] for number in kept])


def _out_of_scope_scores(in_scope: Predictions, others: Predictions, threshold: float) -> dict[str, object]:
    def flagged(predictions: Predictions) -> float | None:
        return fmean(one.is_out_of_scope(threshold) for one in predictions.answers) if predictions.answers else None

    scores = {"out_of_scope_recall": flagged(others), "out_of_scope_false_alarms": flagged(in_scope)}
    return scores | {"out_of_scope_examples": len(others.answers)}


def _with_baseline(score: Score, stored: StoredModel, rows: _Rows, split: Split) -> Score:
    """Add the n-gram baseline, trained again on the run's rows. Its out-of-fold score is stored, for all the rows."""
    assert stored.run is not None
    if rows.out_of_fold:
        result = stored.run.result if len(split.examples) == (stored.run.result or {})["examples"] else None
        return score.model_copy(update={key: value for key, value in (result or {}).items() if "bag_of_words" in key})
    if score.task != stored.task.name or (data := stored.examples()) is None:
        return score
    train = data.split("train", stored.run.finetune_settings().train_cap)
    return BagOfWords(stored.task, train.examples).beside(score, split)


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
            f"Fine-tune it first: {command_line(['gptcli', 'finetune', '--task', task.name, '--model', model])}"
        )
    return [positions[label_key(label)] for label in own.labels]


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
    """Measure a language model's perplexity on a text. `stride` defaults to the context, so windows do not overlap."""
    hardware = Hardware(device, precision)
    how = validate_keywords(Reading, reading, evaluate_text)
    corpus = hardware.on_main(lambda: find_corpus(as_list(text), text_column=text_column, unwrap=unwrap, reading=how))
    stored = find_model(model)
    log.info(stored.describe())
    longest = stored.config.n_positions
    context = min(longest, _MAX_DEFAULT_CONTEXT) if context is None else context
    stride = context if stride is None else stride
    if not 1 <= context <= longest:
        raise UsageError(f"--context must be from 1 to {longest}, which is the model's context length.")
    if not 1 <= stride <= context:
        raise UsageError(f"--stride must be from 1 to the context, {context}, or some tokens would go unscored.")
    corpus.refuse_unused_settings()
    if not unwrap and corpus.looks_wrapped():
        log.warning(
            "The text is hard-wrapped, and is scored as it is. To join its lines as pretrain does, add --unwrap."
        )
    tokens = tokenise(corpus, stored.tokenizer)
    return score_text(hardware.place(stored.language_model()), stored.tokenizer, tokens, context, stride, hardware)


def evaluate_zero_shot(
    model: str | Path,
    *,
    task: str | Path | Sequence[str | Path] = (),
    data: str | Path | None = None,
    split: str | None = None,
    max_examples: int | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> ZeroShotResult:
    """Score a language model zero-shot. `task` is a list or comma-separated names, by default the paper's four."""
    hardware = Hardware(device, precision)
    names = task.split(",") if isinstance(task, str) else as_list(task)
    names = names or [name for name in builtin_recipes("task") if (rule := find_task(name).zero_shot) and rule.ceiling]
    recipes = list(map(find_task, names))
    work = hardware.on_main(
        lambda: [
            zero_shot_splits(TaskData.locate(recipe, data, folders_beside(name)), split, max_examples)
            for name, recipe in zip(names, recipes, strict=True)
        ]
    )
    stored = find_model(model)
    log.info(stored.describe())
    scorer = ZeroShotScorer(hardware.place(stored.language_model()), stored.tokenizer, hardware)
    scores = [scorer.score(recipe, *splits) for recipe, splits in zip(recipes, work, strict=True)]
    if len(scores) == 1:
        return ZeroShotResult(**scores[0].model_dump(include={"task", "split", "examples", "metrics"}), tasks=scores)
    metrics = {f"{name}_{score.task}": value for score in scores for name, value in score.metrics.items()}
    return ZeroShotResult(
        task=None, split=None, examples=sum(s.examples for s in scores), metrics=metrics, tasks=scores
    )
