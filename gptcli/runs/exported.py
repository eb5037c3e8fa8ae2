"""gptcli.json: what an exported classifier needs, besides Transformers' files, for `predict` and `eval` to open it."""

from pathlib import Path

from gptcli.data.tasks.examples import Schema, text_counts
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.errors import UsageError
from gptcli.model import GptcliConfig
from gptcli.records import builtin_recipes
from gptcli.runs.record import RunRecord
from gptcli.system.files import read_versioned, write_json

EXPORT_FILE = "gptcli.json"
_FORMAT_VERSION = 1
_SETTINGS = ("method", "max_length", "long_text", "keep_layers")
_HEAD_FIELDS = ("task_format", "problem_type", "prompt", "out_of_scope_threshold")


def is_builtin(task: Task) -> bool:
    """Tell whether the task is one of gptcli's, whose name and recipe are public."""
    recipe = find_task(task.name) if task.layout is None and task.name in builtin_recipes("task") else None
    return recipe is not None and (recipe.format, recipe.labels) == (task.format, task.labels)


def write_export_record(folder: Path, config: GptcliConfig, run: RunRecord) -> None:
    """Write the record. Of a user's task it keeps the names of the labels and columns, but no file name or text."""
    task = run.task
    assert task is not None
    if is_builtin(task):
        task = find_task(task.name)
    else:
        columns = ["text", "text_pair"][: text_counts(task.format)[0]]
        schema = task.layout or Schema(
            format=task.format, text_columns=columns, label_column="label", labels=task.labels
        )
        task = Task(name="export", format=task.format, labels=task.labels, metrics=task.metrics, layout=schema)
    record = {"format_version": _FORMAT_VERSION, "task": task.model_dump(mode="json", exclude_none=True)}
    record["settings"] = {key: run.settings[key] for key in _SETTINGS if key in run.settings}
    write_json(folder / EXPORT_FILE, record | {"head": {key: getattr(config, key, None) for key in _HEAD_FIELDS}})


def read_export(folder: Path, config: GptcliConfig) -> tuple[GptcliConfig, RunRecord]:
    """Return the config with its task head, and a stand-in for the run's record, which has no inputs or result."""
    try:
        values = read_versioned(folder / EXPORT_FILE, _FORMAT_VERSION)
        task, head = Task(**values["task"]), {key: values["head"].get(key) for key in _HEAD_FIELDS}
        identity = {"command": "finetune", "settings": values["settings"], "fingerprints": {}, "task": task}
        run = RunRecord.model_validate(identity | {"format_version": 1, "status": "running"})
        head |= {"id2label": dict(enumerate(task.labels)), "label2id": {name: n for n, name in enumerate(task.labels)}}
        return GptcliConfig(**config.to_dict() | head), run.model_copy(update={"status": "finished"})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder / EXPORT_FILE} is damaged. Restore it, or export the run again.") from error
