"""Score a fine-tuned run on a split of a task, or on a labelled file."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gptcli.data.own.task import read_labelled, read_task_again
from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.data.tasks.splits import Split, TaskData, take_sample
from gptcli.errors import Unavailable, UsageError
from gptcli.jobs import outputs
from gptcli.jobs.arguments import check_max_examples, folders_beside, validate_keywords
from gptcli.records import builtin_recipes
from gptcli.results import Score
from gptcli.runs.models import StoredModel, find_model
from gptcli.runs.record import RunRecord
from gptcli.scoring import confidence
from gptcli.scoring.bag_of_words import BagOfWords
from gptcli.scoring.predictions import Answer, Predictions
from gptcli.scoring.scores import score_predictions
from gptcli.system import progress
from gptcli.system.hardware import Hardware
from gptcli.system.windows import command_line
from gptcli.tables import Rows

log = logging.getLogger(__name__)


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
    threshold: float | None = None,
    picture: str | Path | None = None,
    **reading: Any,
) -> Score:
    """Score a fine-tuned run on a split of its own task or of a like one, or on a labelled `file`.

    A split without labels gets no score. Its predictions are written to the folder `out`, ready to submit.
    """
    columns = {"text_columns": text_columns, "choice_columns": choice_columns, "label_column": label_column}
    flags = validate_keywords(FileFlags, columns | reading, evaluate)
    check_max_examples(max_examples)
    hardware, stored = Hardware(device, precision), find_model(model)
    log.info(stored.describe())
    scored_task = stored.task if task is None else find_task(task)
    positions = _match_labels(scored_task, stored.task, stored.name)
    if stored.run and scored_task.layout:
        stored.run.finetune_settings()  # the baseline needs them, so a later version's are refused before the work
    confidence.check_threshold(scored_task, threshold)
    if mistakes:
        outputs.check_may_write(Path(mistakes), "--mistakes", _inputs(stored, file), overwrite, outputs.holds_mistakes)
    if picture:
        outputs.check_may_draw(Path(picture), scored_task, overwrite)

    if file is None:
        if stored.run and stored.run.settings.get("folds"):
            raise UsageError(
                f"{model} was trained on every row, and --folds has scored those. Name new ones with --file."
            )
        task_data = hardware.on_main(lambda: find_data(stored.run, stored.name, scored_task, data, task))
        if mistakes:
            outputs.check_may_write(Path(mistakes), "--mistakes", task_data.paths, overwrite, outputs.holds_mistakes)
        found, to_submit = hardware.on_main(lambda: _read_splits(task_data, split, max_examples))
    else:
        name, examples = hardware.on_main(lambda: read_labelled(scored_task, file, flags))
        found, to_submit = Split(name, take_sample(examples, max_examples)[0], len(examples)), None
    if not found.is_labelled and (mistakes or picture or threshold is not None):
        raise UsageError(f"The {found.name} split has no labels, which --mistakes, --picture and --threshold need.")
    to_submit = to_submit if threshold is None else None
    submission_folder = Path(out) if out else stored.folder / "submission"
    if to_submit:
        for path in outputs.submission_files(scored_task, to_submit, submission_folder).values():
            outputs.check_may_write(path, "--out", [], overwrite, outputs.holds_predictions)

    predictor = stored.predictor(hardware)
    predictions = _renumbered(predictor(found.examples, f"Scoring {found.name}"), positions)
    answered, answers = _apply_threshold(scored_task, found, predictions, threshold)
    score = _score(stored, scored_task, answered, answers)
    score = confidence.with_confidence(score, scored_task, found, predictions)

    facts: dict[str, object] = {"threshold": threshold, "unanswered": len(found.examples) - len(answered.examples)}
    if threshold is not None or (file is not None and not _has_size_of_test_set(scored_task, found)):
        facts["paper"] = {}
    if file is None and found.name.startswith("dev") and scored_task.name == stored.task.name:
        facts["chosen_on_dev"] = bool(stored.run and (stored.run.result or {}).get("chosen_on_dev"))
    if mistakes:
        hardware.on_main(lambda: outputs.write_mistakes(Path(mistakes), scored_task, answered, answers.answers))
        facts["mistakes"] = str(mistakes)
    if picture:
        hardware.on_main(lambda: outputs.write_picture(Path(picture), scored_task, found, predictions))
    if to_submit:
        if to_submit != found:
            predictions = _renumbered(predictor(to_submit.examples, f"Scoring {to_submit.name}"), positions)
        facts["submission"] = hardware.on_main(
            lambda: outputs.write_submission(scored_task, to_submit, predictions.values, submission_folder)
        )
    return score.model_copy(update=facts)


def _inputs(stored: StoredModel, file: Rows | None) -> list[Path]:
    """Return the files that no output may replace."""
    sources = [file, stored.run.inputs.train, stored.run.inputs.dev] if stored.run else [file]
    return [*(Path(name) for name in sources if isinstance(name, str | Path)), *stored.folder.glob("scores-*.jsonl")]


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
        answers.append(Answer(positions[cast(int, answer.value)], answer.confidence, probabilities))
    return replace(predictions, answers=answers)


def _apply_threshold(
    task: Task, split: Split, predictions: Predictions, threshold: float | None
) -> tuple[Split, Predictions]:
    """Return the examples that get an answer at this threshold, and those answers."""
    if threshold is None:
        return split, predictions
    log.info(confidence.threshold_in_words(task, threshold))
    answers = confidence.apply_threshold(task, predictions, threshold).answers
    kept = [number for number, answer in enumerate(answers) if answer.value != confidence.NO_ANSWER]
    answered = replace(split, examples=[split.examples[number] for number in kept])
    return answered, replace(predictions, answers=[answers[number] for number in kept])


def _score(stored: StoredModel, task: Task, split: Split, predictions: Predictions) -> Score:
    if not split.examples:
        undefined = dict.fromkeys(task.metrics)
        return Score(task=task.name, split=split.name, examples=0, split_examples=split.total, metrics=undefined)
    score = score_predictions(task, split, predictions.values, predictions.truncated)
    return _with_bag_of_words(score, stored, split) if task.layout else score


def _with_bag_of_words(score: Score, stored: StoredModel, split: Split) -> Score:
    """The baseline is not stored, so it needs the training file as it was."""
    assert stored.run is not None
    with suppress(UsageError), progress.quietly():
        train = find_data(stored.run, stored.name, stored.task, None).split(
            "train", stored.run.finetune_settings().train_cap
        )
        if train.fingerprint == stored.run.fingerprints["training data"]:
            return BagOfWords(stored.task, train.examples).beside(score, split)
    log.info("There is no bag-of-words baseline, as the training rows are no longer where and as they were.")
    return score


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


def find_data(
    run: RunRecord | None, name: str, task: Task, data: str | Path | None, recipe: str | Path | None = None
) -> TaskData:
    """Find again the data that a run was fine-tuned on, unless other data lies beside the file `recipe`."""
    assert run is not None
    inputs = run.inputs
    if task.layout is None:
        trained_from = [Path(inputs.data)] if inputs.data else []
        return TaskData.locate(task, data, [*folders_beside(recipe), *trained_from])
    if not inputs.train or not all(Path(file).exists() for file in (inputs.train, inputs.dev) if file):
        raise UsageError(f"The files that {name} was trained with have moved. Name a labelled file with --file.")
    found = read_task_again(
        Path(inputs.train),
        Path(inputs.dev) if inputs.dev else None,
        task.layout,
        all_rows=bool(run.settings.get("folds")),
    )
    trained_on = found.split("train", run.finetune_settings().train_cap).fingerprint
    if not inputs.dev and trained_on != run.fingerprints["training data"]:
        raise UsageError(f"{inputs.train} has changed, so its held-out rows are no longer known. Use --file.")
    return found
