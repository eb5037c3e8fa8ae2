"""The rows that a run stores: examples.jsonl with a user's examples, and seen.npz with hashes of the training rows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from gptcli.data.tasks.duplicates import SeenRows
from gptcli.data.tasks.examples import Example, KeyedChoices, RowSource
from gptcli.data.tasks.recipe import Task, folders_beside
from gptcli.data.tasks.splits import TaskData
from gptcli.errors import UsageError
from gptcli.runs import legacy
from gptcli.runs.exported import EXPORT_FILE
from gptcli.runs.record import RunRecord
from gptcli.system.files import cache_folder, file_fingerprint
from gptcli.tables import cell_text

EXAMPLES_FILE, SEEN_FILE = "examples.jsonl", "seen.npz"


def write_examples(data: TaskData, fold_of: Mapping[int, int], folder: Path) -> None:
    """Write one line for each example. `fold_of` maps the `id` of each cross-validated example to its fold."""
    with (folder / EXAMPLES_FILE).open("w", encoding="utf-8", errors="backslashreplace") as file:
        for split in ["train"] if fold_of else data.examples:
            for example in data.examples[split]:
                row: dict[str, Any] = {"texts": example.texts, "label": example.label, "split": split}
                if example.choices:
                    row |= {"choices": example.choices, "keys": getattr(example.choices, "keys", None)}
                if id(example) in fold_of:
                    row["fold"] = fold_of[id(example)] + 1
                if source := example.source:
                    row |= {"file": source.file, "row": source.row, "cells": source.cells}
                file.write(json.dumps(row, ensure_ascii=False, default=cell_text) + "\n")


def find_data(
    folder: Path,
    run: RunRecord,
    task: Task | None = None,
    data: str | Path | None = None,
    recipe: str | Path | None = None,
) -> TaskData:
    """Return the data of the run's own task, or of another `task`, which may lie in `data` or beside its `recipe`."""
    task = task or run.task
    assert task is not None
    if task.layout is None:
        trained_from = [Path(run.inputs.data)] if run.inputs.data else []
        return TaskData.locate(task, data, [*folders_beside(recipe), *trained_from])
    if not (folder / EXAMPLES_FILE).exists():
        return legacy.reread_user_files(folder, run)
    splits: dict[str, list[Example]] = {"train": [], "dev": []}
    try:
        for row in map(json.loads, (folder / EXAMPLES_FILE).read_bytes().splitlines()):
            splits.setdefault(row["split"], []).append(example := _example_of(row))
            if "fold" in row:
                splits["dev"].append(example)
        found = TaskData(task, run.inputs.model_dump(include={"train", "dev", "unlabelled"}), examples=splits)
        if not run.was_trained_on(found):
            raise ValueError("the training rows differ")
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / EXAMPLES_FILE} is damaged or was edited. Restore it.") from error
    return found


def _example_of(row: dict[str, Any]) -> Example:
    choices = tuple(row.get("choices", ()))
    if row.get("keys"):
        choices = KeyedChoices(choices)
        choices.keys = row["keys"]
    label = tuple(row["label"]) if isinstance(row["label"], list) else row["label"]
    source = RowSource(row["file"], row["row"], row["cells"]) if "row" in row else None
    return Example(tuple(row["texts"]), choices, label, source=source)


def write_seen(seen: SeenRows, path: Path) -> None:
    arrays: dict[str, Any] = {f"task:{source}": np.array(sorted(rows), np.uint64) for source, rows in seen.items()}
    np.savez(path, **arrays)


def seen_file_of_export(folder: Path) -> Path:
    """Return where an export's hashes are kept. They stay in the local cache, as they could confirm a guessed text."""
    return cache_folder("seen") / f"{file_fingerprint(folder / 'model.safetensors')}.npz"


def seen_rows(folder: Path, skipped_task: str = "") -> SeenRows | None:
    """Return the hashes of the rows that a model or an ancestor was fine-tuned on, or None if they are not known.

    Those of one of the paper's tasks, `skipped_task`, may be missing, where the caller has no use for them.
    """
    is_export = (folder / EXPORT_FILE).exists()
    if not (path := seen_file_of_export(folder) if is_export else folder / SEEN_FILE).exists():
        return None if is_export else legacy.rebuild_seen_rows(folder, skipped_task)
    try:
        with np.load(path) as arrays:
            return {key.removeprefix("task:"): set(arrays[key].tolist()) for key in arrays}
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise UsageError(f"{path} is damaged. It says which rows the model was trained on, so restore it.") from error
