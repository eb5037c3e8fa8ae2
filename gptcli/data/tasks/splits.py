"""A task's examples, split by split, from the publisher's files, the Hub or a user's rows."""

import glob
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gptcli.data.tasks.duplicates import GroupFinder, near_duplicate_groups, row_hash
from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.files import files_of, find_home, open_files
from gptcli.data.tasks.labels import clean_text
from gptcli.data.tasks.recipe import Columns, Source, Task
from gptcli.data.tasks.rows import read_examples, schema_of
from gptcli.errors import Unavailable, UsageError
from gptcli.system import hub
from gptcli.tables import Row, Table, open_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    name: str
    examples: list[Example]
    total: int  # before any sampling
    whole: "Split | None" = None  # this split as it was before the rows that the model has seen were left out

    def without(self, is_seen: Callable[[Example], bool]) -> "Split":
        kept = [example for example in self.examples if not is_seen(example)]
        overlap = len(self.examples) - len(kept)
        return Split(self.name, kept, self.total - overlap, self.whole or self) if overlap else self

    def unseen(self, seen: Collection[int], format: Format) -> "Split":
        """Leave out the rows whose hash is in `seen`."""
        return self.without(lambda example: row_hash(example, format) in seen) if seen else self

    @property
    def overlap(self) -> int:
        return len(self.whole.examples) - len(self.examples) if self.whole else 0

    @property
    def is_labelled(self) -> bool:
        return not self.examples or self.examples[0].label is not None

    def class_counts(self, classes: int) -> list[int]:
        labels = np.array([example.label for example in self.examples])
        return (labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels, minlength=classes)).tolist()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(_digest(example, example.label) for example in self.examples)).hexdigest()[:16]


@dataclass
class TaskData:
    """A task's examples. Each split is read once.

    Attributes:
        origin: Where they came from, in the terms of the flags that would find them again.
        examples: By split. Under cross-validation, dev is the part of train that is scored.
        is_split: False for a user's rows until `split_rows` has held some out.
    """

    task: Task
    origin: dict[str, Any]
    home: Path | None = None  # of the publisher's files; None for the Hub
    test_labels: Path | None = None
    examples: dict[str, list[Example]] = field(default_factory=dict, repr=False)
    is_split: bool = True
    find_groups: GroupFinder = near_duplicate_groups
    _splits: dict[tuple[str, int | None], Split] = field(default_factory=dict, repr=False, init=False)

    @classmethod
    def locate(cls, task: Task, data: str | Path | None, also_try: Sequence[Path] = ()) -> "TaskData":
        """Take the files under `data`. Without it, try `also_try`, and then GPTCLI_DATA or else ./data and the Hub."""
        if task.files and task.files.reader == "python-docstrings":
            return cls(task, {}, Path())
        given = data or os.environ.get("GPTCLI_DATA")
        roots = [*(() if data else also_try), Path(given or "data")]
        labelled = [path for root in roots for path in sorted(root.glob(f"test-labels/{glob.escape(task.name)}.*"))]
        test_labels = labelled[0] if labelled else None
        for root in filter(Path.exists, roots):
            # Nobody pointed at ./data, so a train.tsv that lies loose in it is no particular task's.
            if task.files and (home := find_home(task.files, root, may_be_root=bool(given) or root in also_try)):
                return cls(task, {"data": str(root.resolve())}, home, test_labels)
        if given and not Path(given).exists():
            raise Unavailable(f"The data folder {given} does not exist. {_how_to_get(task)}")
        if task.hub is None or (given and task.files):
            raise Unavailable(f"{given or 'This folder'} has no data for {task.display_name}. {_how_to_get(task)}")
        return cls(task, {}, None, test_labels)

    @cached_property
    def has_test_labels(self) -> bool:
        try:
            return "test" in self._split_names() and self.split("test").is_labelled
        except Unavailable:
            return False

    @property
    def paths(self) -> list[Path]:
        """Return the publisher's files on this machine, and any test labels."""
        paths, files = [self.test_labels] if self.test_labels else [], self.task.files
        if self.home and files:
            paths += [path for name in files.splits for path in files_of(self.home, files.split(name))]
        return paths

    def as_published(self) -> "TaskData":
        """Return the data without a user's test labels, whose rows are not numbered as a submission needs."""
        return TaskData(self.task, self.origin, self.home)

    def split(self, name: str, max_examples: int | None = None) -> Split:
        source = self.task.files if self.home else self.task.hub
        names = self._split_names()
        name = self.task.find_split(
            "test" if name == "dev" and names == ["train", "test"] and not source else name, names
        )
        if (name, max_examples) not in self._splits:
            if source and name not in self.examples:
                self._load(source, name)
            examples = self.examples[name]
            # Parts that are averaged are splits in their own right, so each gets a whole sample.
            parts = self.task.parts if self.task.whole == "mean" and examples[0].part else []
            groups = [[example for example in examples if example.part == part] for part in parts] or [examples]
            sampled = [example for group in groups for example in take_sample(group, max_examples)[0]]
            self._splits[name, max_examples] = Split(name, sampled, len(examples))
        return self._splits[name, max_examples]

    def _split_names(self) -> list[str]:
        source = self.task.files if self.home else self.task.hub
        names = self.task.split_names(source) if source else [name for name in self.examples if self.examples[name]]
        return [*names, "test"] if self.test_labels and "test" not in names else names

    def _load(self, source: Source, name: str) -> None:
        if name == "test" and self.test_labels:
            log.info(f"Reading the labelled test split from {self.test_labels}.")
            self.examples[name] = _read_test_labels(self.task, self.test_labels)
        elif self.task.dev_share and name in ("train", "dev"):
            examples = self._read(source, "train")
            dev_size = round(self.task.dev_share * len(examples))
            self.examples["dev"], self.examples["train"] = take_sample(examples, dev_size)
        else:
            self.examples[name] = self._read(source, name)
        if not self.examples[name]:
            raise UsageError(f"The {name} split of {self.task.display_name} has no examples.")

    def _read(self, source: Source, name: str) -> list[Example]:
        pieces = {name: None} if name in source.splits else {f"{name}_{part}": part for part in self.task.parts}
        examples = [
            replace(example, part=part) if part else example
            for piece, part in pieces.items()
            for table in self._tables(piece)
            for example in _examples_of(table, self.task, source)
        ]
        labelled = [example for example in examples if example.label is not None]
        if 0 < len(labelled) < len(examples):
            log.info(f"Left out {len(examples) - len(labelled):,} rows of {name} that have no gold label.")
        return labelled or examples

    def _tables(self, name: str) -> Iterator[Table]:
        files, source = self.task.files, self.task.hub
        if self.home and files:
            split = files.split(name)
            if files.reader != "python-docstrings" and not files_of(self.home, split):
                raise Unavailable(f"{self.home} has no {split.name}, for the {name} split. {_how_to_get(self.task)}")
            yield from open_files(files, self.home, split)
        elif source:
            split = source.split(name)
            try:
                dataset = hub.load_dataset(source.dataset, split.config or source.config, split.name)
            except hub.HubError as error:
                raise Unavailable(
                    f"{self.task.display_name} cannot be had from the Hub ({source.dataset}): {error}. "
                    + _how_to_get(self.task)
                ) from error
            rows = [Row(number, cells) for number, cells in enumerate(dataset.to_list(), 1)]
            yield Table(Path(source.dataset), dataset.column_names, rows.__iter__, unit="row")


def take_sample(examples: list[Example], size: int | None) -> tuple[list[Example], list[Example]]:
    """Return a sample and the rest. Content decides, so row order, source and training seed play no part."""
    if size is not None and size < 1:
        raise UsageError("--max-examples must be at least 1.")
    if size is None or size >= len(examples):
        return examples, []
    seen: Counter[bytes] = Counter()
    ranks = []
    for example in examples:
        digest = _digest(example, None)
        seen[digest] += 1
        ranks.append(hashlib.sha256(digest + str(seen[digest]).encode()).digest())  # repeated rows draw separately
    chosen = set(sorted(range(len(examples)), key=ranks.__getitem__)[:size])
    rest = [example for number, example in enumerate(examples) if number not in chosen]
    return [examples[number] for number in sorted(chosen)], rest


def _digest(example: Example, label: object) -> bytes:
    text = "\0".join([*example.texts, "", *example.choices, str(label)])
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _read_test_labels(task: Task, path: Path) -> list[Example]:
    """The file has the columns of one of the task's sources, or else `text` and `label`."""
    table = open_table(path)
    plain = {"columns": Columns(texts=["text"])}
    sources = task.sources + [one.model_copy(update=plain) for one in task.sources if task.format == "classification"]
    for source in sources:
        if all(map(table.has_column, [*source.columns.text_names, source.columns.label])):
            return list(_examples_of(table, task, source))
    wanted = ", ".join([*sources[-1].columns.text_names, sources[-1].columns.label])
    raise UsageError(f"{path} needs the columns {wanted}. {table.list_columns()}")


def _examples_of(table: Table, task: Task, source: Source) -> Iterator[Example]:
    columns = source.columns
    index = table.column(columns.index) if columns.index and table.has_column(columns.index) else None
    rows = read_examples(table, schema_of(task, source), labelled=table.has_column(columns.label), source=source)
    for number, (row, example) in enumerate(rows):
        yield replace(example, index=clean_text(row.cells[index]) if index else str(number))


def _how_to_get(task: Task) -> str:
    if task.files is None:
        return "Its recipe names no files, so it needs the Hub."
    names = ", ".join(task.files.split(name).name for name in task.files.splits)
    download = f"Download it from {task.files.download} and give" if task.files.download else "Give"
    place = f", or put it at data/{task.files.folder}" if task.files.folder else ""
    return f"{download} its folder with --data{place}. Files expected: {names}."
