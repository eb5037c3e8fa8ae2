"""Join the rows of several files, and those that an earlier run stored, into one set of splits and classes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gptcli.data.tasks.duplicates import row_hash
from gptcli.data.tasks.examples import Example, Schema
from gptcli.data.tasks.holdout import EARLIER_DEV
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.splits import TaskData

log = logging.getLogger(__name__)


class Part(NamedTuple):
    """Examples by split, and the schema by which their labels are numbered."""

    schema: Schema
    splits: dict[str, list[Example]]


def is_same_kind(one: Schema, other: Schema) -> bool:
    return len({(schema.format, schema.regression, bool(schema.multi_label)) for schema in (one, other)}) == 1


def renumber(label: Any, own: Sequence[str], names: Sequence[str]) -> Any:
    """Turn a label that is numbered by the classes `own` into one numbered by `names`, which has all of them."""
    if own == names or label is None:
        return label
    if isinstance(label, tuple):
        applies = dict(zip(map(label_key, own), label, strict=True))
        return tuple(applies.get(label_key(name), 0) for name in names)
    return list(map(label_key, names)).index(label_key(own[label]))


def join_parts(parts: Sequence[Part], schema: Schema) -> Part:
    """Concatenate the parts. The result has the columns of `schema`, and each class where it first appears."""
    labels = list(parts[0].schema.labels)
    for part in parts[1:]:
        labels += [name for name in part.schema.labels if label_key(name) not in set(map(label_key, labels))]
    splits: dict[str, list[Example]] = {"train": [], "dev": []}
    for part in parts:
        distinct = {example.label for examples in part.splits.values() for example in examples}
        numbers = {label: renumber(label, part.schema.labels, labels) for label in distinct}
        for name, examples in part.splits.items():
            splits.setdefault(name, []).extend(replace(example, label=numbers[example.label]) for example in examples)
    columns = labels if schema.label_columns and labels != schema.labels else schema.label_columns
    return Part(schema.model_copy(update={"labels": labels, "label_columns": columns}), splits)


def with_earlier_rows(new: Part, earlier: TaskData) -> Part:
    """Add the rows that the base model's run stored. A new row replaces a stored one with its text, in its split."""
    assert earlier.task.layout
    if not is_same_kind(new.schema, earlier.task.layout):
        log.info("The base model was fine-tuned for another kind of task, so its rows are not trained on again.")
        return new
    format = new.schema.format
    stored: dict[str, list[Example]] = {"dev": [], "test": []} | earlier.examples
    cross_validated = set(map(id, stored["train"]))
    stored[EARLIER_DEV] = [example for example in stored.pop("dev") if id(example) not in cross_validated]
    split_of = {row_hash(example, format): name for name in ("test", EARLIER_DEV) for example in stored[name]}
    replaced = {row_hash(example, format) for examples in new.splits.values() for example in examples}
    kept = {name: [row for row in rows if row_hash(row, format) not in replaced] for name, rows in stored.items()}
    placed: dict[str, list[Example]] = {}
    for name, examples in new.splits.items():
        for example in examples:
            placed.setdefault(split_of.get(row_hash(example, format), name) if name == "train" else name, []).append(
                example
            )
    if count := sum(map(len, kept.values())):
        log.info(f"Adding the {count:,} other rows that the base model's run stored. --new-rows-only leaves them out.")
    return join_parts([Part(earlier.task.layout, kept), Part(new.schema, placed)], new.schema)
