"""Split a user's rows into train and dev, or into folds, with near-duplicates kept on one side."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from gptcli.data.tasks.duplicates import row_hash
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import TaskData
from gptcli.errors import UsageError

log = logging.getLogger(__name__)

EARLIER_DEV = "earlier dev"  # the rows that the base model's run held out, until `split_rows` has placed them
MIN_ROWS_TO_HOLD_OUT = 200  # a tenth of fewer rows is too few to judge a model by
NOTHING_UNSEEN = "The model was trained on all {:,} rows of {}, so a score on them would mean nothing."
_DEFAULT_FOLDS = 5
_MIN_ROWS = 10
_DEV_FRACTION = 0.1
_SEED = 0


def split_rows(
    data: TaskData, seen: Collection[int] = (), folds: int | None = None, may_cross_validate: bool = False
) -> tuple[TaskData, int | None]:
    """Choose the rows to score, and return the split data with the number of folds, if it is cross-validated.

    A dev or test split that the user gave is kept. Otherwise a tenth of the rows is held out, or where that would be
    too few and `may_cross_validate`, all are scored in folds. A row whose hash is in `seen` is only trained on, and so
    are its near-duplicates.
    """
    splits = {name: examples for name, examples in data.examples.items() if name != EARLIER_DEV}
    if splits["dev"] or splits.get("test"):
        if folds:
            raise UsageError("--folds makes its own splits, so it does not go with --dev or with a split column.")
        return replace(data, examples=splits, is_split=True), None

    rows, format = splits["train"] + data.examples.get(EARLIER_DEV, []), data.task.format
    groups = data.find_groups(rows, format)
    seen_groups = {group for row, group in zip(rows, groups, strict=True) if seen and row_hash(row, format) in seen}
    unseen = [index for index, group in enumerate(groups) if group not in seen_groups]
    if not unseen:
        hint = "Add new rows, give other rows with --dev, or start from the base model by leaving out --model."
        raise UsageError(f"{NOTHING_UNSEEN.format(len(rows), data.task.display_name)} {hint}")
    if copies := len(rows) - len(set(groups)):
        log.info(f"{copies:,} rows are duplicates or near-duplicates of others, and stay on their side of the split.")

    dev_groups = set(groups[len(splits["train"]) :]) - seen_groups
    new = [index for index in unseen if groups[index] not in dev_groups]
    is_small = len(new) + (len(unseen) - len(new)) / _DEV_FRACTION < MIN_ROWS_TO_HOLD_OUT
    distinct = len({groups[index] for index in unseen})
    counted = f"{len(unseen):,} rows" if len(unseen) == len(rows) else f"The {len(unseen):,} rows new to the model"
    if not folds and may_cross_validate and is_small and distinct > 1 and len(rows) >= _MIN_ROWS:
        folds = min(_DEFAULT_FOLDS, distinct)
        log.info(f"{counted} are too few to hold some out, so all are scored in {folds}-fold cross-validation.")
    if folds:
        return replace(data, examples={"train": rows, "dev": [rows[index] for index in unseen]}, is_split=True), folds

    held_out = hold_out([rows[index] for index in new], [groups[index] for index in new], data.task)
    dev_groups |= {groups[new[index]] for index in held_out}
    if not dev_groups or len(rows) < _MIN_ROWS:
        raise UsageError(
            f"{counted} are too few, or too alike, to hold some out for evaluation. That takes "
            f"{_MIN_ROWS} rows, with different texts in a class. Add rows, or give a second file with --dev."
        )
    splits["train"] = [row for row, group in zip(rows, groups, strict=True) if group not in dev_groups]
    splits["dev"] = [row for row, group in zip(rows, groups, strict=True) if group in dev_groups]
    log.info(f"Holding out {len(splits['dev']):,} of the {len(rows):,} rows as dev.")
    return replace(data, examples=splits, is_split=True), None


def hold_out(examples: Sequence[Example], groups: Sequence[int], task: Task) -> set[int]:
    """Return the indices of a stratified tenth of the rows, the same every time. Every class keeps a row in train."""
    generator = random.Random(_SEED)
    in_train = Counter(example.label for example in examples)
    has_classes = bool(task.labels) and not task.is_multi_label
    dev: set[int] = set()
    due = 0.0  # carried over, so that small strata add up to their fraction
    for stratum in _stratify(examples, groups, task):
        size = sum(map(len, stratum))
        due += _DEV_FRACTION * size
        wanted = max(round(due), int(size * _DEV_FRACTION >= 0.5))
        generator.shuffle(stratum)
        taken = 0
        for group in sorted(stratum, key=lambda group: len(group) > 2 * wanted)[:-1]:
            if taken >= wanted:
                break
            labels = Counter(examples[index].label for index in group)
            if not has_classes or all(in_train[label] > count for label, count in labels.items()):
                in_train.subtract(labels)
                dev.update(group)
                taken += len(group)
        due -= taken
    return dev


def fold_numbers(examples: Sequence[Example], groups: Sequence[int], task: Task, folds: int) -> list[int]:
    """Return each row's fold, the same every time. Each class is dealt out evenly."""
    generator = random.Random(_SEED)
    dealt = [
        group for stratum in _stratify(examples, groups, task) for group in generator.sample(stratum, len(stratum))
    ]
    if len(dealt) < folds:
        raise UsageError(f"{len(dealt):,} different texts are too few for {folds:,} folds. Lower --folds.")
    fold_of = {index: turn % folds for turn, group in enumerate(dealt) for index in group}
    return [fold_of[index] for index in range(len(examples))]


def _stratify(examples: Sequence[Example], groups: Sequence[int], task: Task) -> list[list[list[int]]]:
    """Return the indices of each group, in strata: one for each class, or for each quantile of a regression target."""
    members: dict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    if task.is_multi_label:  # most sets of labels are too rare to be strata
        return [list(members.values())]
    by_label = sorted(members.values(), key=lambda group: examples[group[0]].label or 0)
    quantiles = max(1, min(10, round(len(by_label) * _DEV_FRACTION)))
    strata: dict[object, list[list[int]]] = defaultdict(list)
    for rank, rows in enumerate(by_label):
        strata[rank * quantiles // len(by_label) if task.regression else examples[rows[0]].label].append(rows)
    return list(strata.values())
