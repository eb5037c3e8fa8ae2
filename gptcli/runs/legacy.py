"""Read what earlier releases stored. No other module needs to know that a format or a default has changed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptcli.data.tasks.duplicates import SeenRows, row_hash, source_of_seen_rows, texts_to_group_by
from gptcli.data.tasks.examples import Example, FileFlags, Format, Schema
from gptcli.data.tasks.holdout import split_rows
from gptcli.data.tasks.splits import TaskData
from gptcli.data.user.schema import infer_schema
from gptcli.data.user.task import name_of_file, open_training_file, read_rows, task_of
from gptcli.errors import UsageError
from gptcli.records import as_list
from gptcli.settings import FinetuneSettings, PretrainSettings, Training
from gptcli.system import progress
from gptcli.tables import Rows

if TYPE_CHECKING:
    from gptcli.runs.record import RunRecord

# How format version 1 behaved, for each setting whose default today is something else. A stored run that lacks a
# setting ran with this value. tests/past holds the whole table of version 1, and fails if an entry is missing here.
_VERSION_1_DEFAULTS: dict[type[Training], dict[str, Any]] = {PretrainSettings: {}, FinetuneSettings: {}}
# How a study in format version 1 trained on a user's file.
VERSION_1_OWN_FILE_SETTINGS = {"method": "paper", "folds": None, "class_weight": None, "ngrams": False}
# The built-in scales of a study in format version 1, where they differ from today's.
VERSION_1_SCALES: dict[str, dict[str, Any]] = {
    "cpu": {
        "description": "Splits are capped at 8,000 examples.",
        "preset": "small",
        "settings": {"max_examples": 8000},
    }
}


def stored_settings(kind: type[Training], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return all the settings of a stored run, including those that were added after it was made."""
    return _version_1_defaults(kind, stored) | dict(stored)


def _version_1_defaults(kind: type[Training], settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = kind().model_dump() | _VERSION_1_DEFAULTS[kind]
    if settings.get("backbone") == "lstm" and not settings.get("lstm_units"):  # no other run depends on this setting
        defaults["match_parameters"] = False
    return defaults


def with_version_1_lstm(settings: dict[str, Any]) -> dict[str, Any]:
    """Return pretraining settings that give an LSTM the size that it had in a study of format version 1."""
    is_sized = settings.get("backbone") == "lstm" and not settings.get("lstm_units")
    return {"match_parameters": False} | settings if is_sized else settings


def study_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Update a stored study.json. In version 1, --minutes also chose tasks, seeds and steps, which become arguments."""
    request = stored.get("request") or {}
    if request.pop("minutes", None) and stored.get("fits"):
        *_, choice = stored["fits"].values()
        recipes = {Path(task).stem: task for task in request.get("tasks", [])}
        request |= {"tasks": [recipes.get(task, task) for task in choice["tasks"]], "seeds": choice["seeds"]}
        chosen = {"max_train_examples": "max_train_examples", "pretraining.steps": "pretraining_steps"}
        settings = {key: choice[name] for key, name in chosen.items() if choice.get(name)}
        request["settings"] = request.get("settings", {}) | settings
    return stored


def changed_from_version_1(settings: Training) -> dict[str, Any]:
    """Return the settings that name a study's run. A later setting or default therefore renames no stored run."""
    defaults = _version_1_defaults(type(settings), dict(settings))
    return {key: value for key, value in settings.model_dump().items() if value != defaults[key]}


def read_version_1_task(train: Rows, dev: Rows | None, how: FileFlags | Schema, folds: bool = False) -> TaskData:
    """Read and split a user's files as 0.3 did: only equal texts stay together, and a split column is ignored."""
    table = open_training_file(train, how.reading, [*how.text_columns, *as_list(how.label_column)])
    schema = how if isinstance(how, Schema) else infer_schema(table, how)
    rows = read_rows(table, schema)
    held_out = [] if dev is None else read_rows(open_training_file(dev, schema.reading, schema.text_columns), schema)
    origin = {key: str(Path(str(file)).resolve()) for key, file in {"train": train, "dev": dev}.items() if file}
    task = task_of(name_of_file(table.path), schema)
    data = TaskData(task, origin, examples={"train": rows, "dev": held_out}, find_groups=_groups_of_equal_texts)
    return split_rows(data, folds=2 if folds else None)[0]


def _groups_of_equal_texts(examples: Sequence[Example], format: Format) -> list[int]:
    numbers: dict[tuple[str, ...], int] = {}
    return [numbers.setdefault(texts, len(numbers)) for texts in texts_to_group_by(examples, format)]


def reread_user_files(folder: Path, run: "RunRecord") -> TaskData:
    """Return the rows of a run from before 0.4, which stored only the paths of its files."""
    assert run.task and run.task.layout
    train, dev = run.inputs.train, run.inputs.dev
    if not isinstance(train, str) or not all(Path(file).exists() for file in (train, dev) if file):
        raise UsageError(f"{folder} does not store its rows, and the files that it was trained with have moved.")
    with progress.quietly():
        found = read_version_1_task(
            Path(train), Path(dev) if dev else None, run.task.layout, bool(run.settings.get("folds"))
        )
    if not dev and not run.was_trained_on(found):
        raise UsageError(f"{train} has changed, so the rows that {folder} held out are no longer known.")
    return found


def ancestry(folder: Path) -> Iterator[tuple[Path, "RunRecord"]]:
    """Yield a run from before 0.4, then the run that it started from, and so on, as far as they are still there."""
    from gptcli.runs.record import read_run

    visited = set()
    with suppress(UsageError):  # a damaged ancestor is as good as gone
        while (run := read_run(folder)) and folder.resolve() not in visited:
            yield folder, run
            visited.add(folder.resolve())
            if not run.inputs.model or not run.settings.get("pretrained", True):
                return
            folder = Path(run.started_in or ".", run.inputs.model)


def rebuild_seen_rows(folder: Path, skipped_task: str) -> SeenRows | None:
    """Hash the training rows of a run from before 0.4 and of its ancestors. Return None if some cannot be found."""
    from gptcli.runs.examples import find_data

    seen: SeenRows = {}
    for ancestor, run in ancestry(folder):
        if not run.task or (run.task.paper and run.task.name == skipped_task):
            continue
        try:
            data = find_data(ancestor, run)
            if not run.was_trained_on(data):
                return None
        except UsageError:
            return None
        train = data.split("train", run.finetune_settings().train_cap).examples
        seen.setdefault(source_of_seen_rows(run.task), set()).update(row_hash(row, run.task.format) for row in train)
    return seen


def removed_top_layers(folder: Path) -> bool:
    """Tell whether a run from before 0.4, whose config does not say so, or one of its ancestors removed layers."""
    older = takewhile(lambda found: "ngrams" not in found[1].settings, ancestry(folder))
    return any(run.settings.get("keep_layers") for _, run in older)
