"""A task as a record. docs/tasks.md describes each key."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from gptcli.data.tasks.examples import Format, Schema, text_counts
from gptcli.errors import UsageError, suggest
from gptcli.records import Recipe, Record, find_recipe, match_name, read_recipe

CLASS_METRICS = ("accuracy", "f1", "f1_macro", "matthews_correlation")
LABEL_SET_METRICS = ("f1_micro", "f1_macro")
NUMBER_METRICS = ("pearson", "spearmanr", "rmse")


class Columns(Record):
    texts: list[str | list[str]]  # an inner list is joined with spaces
    choices: list[str] = []  # one for each answer, or one that holds a list
    label: str = "label"
    index: str | None = None

    @property
    def text_names(self) -> list[str]:
        return [name for text in self.texts for name in ([text] if isinstance(text, str) else text)]


class SplitSource(Record):
    name: str  # a file pattern, or the Hub's name for the split
    header: list[str] | None = None  # for a file without one
    config: str | None = None  # in place of the data set's own


class Source(Record):
    columns: Columns
    splits: dict[str, str | SplitSource]
    label_values: list[str] | None = None  # how this source spells each class, or each answer's position
    no_label: list[str] = []  # what it writes where there is no label

    def split(self, name: str) -> SplitSource:
        source = self.splits[name]
        return SplitSource(name=source) if isinstance(source, str) else source


class FileSource(Source):
    download: str = ""
    folder: str | None = None  # needed where the file names alone do not tell the task
    archives: list[str] = []
    reader: Literal["table", "passage-json", "pronoun-records", "python-docstrings"] = "table"
    quotes: Literal["auto", "text"] = "auto"


class HubSource(Source):
    dataset: str
    config: str | None = None


class ZeroShot(Record):
    rule: Literal["threshold", "next-word", "answer", "pronoun"]
    prompt: str = ""
    words: list[str] = []  # one for each class
    ceiling: float | None = None  # the score that is 1 in Figure 2: the best before the paper, or a perfect one
    former_ceiling: float | None = None  # which the names of stored cells were made with

    @property
    def as_named(self) -> dict[str, Any]:
        """Return what goes into the name of a study's cell."""
        return self.model_dump(exclude={"former_ceiling"}) | {"ceiling": self.former_ceiling or self.ceiling}


class Submission(Record):
    files: dict[str, str]  # by split
    clip: tuple[float, float] | None = None


class Sample(Record):
    texts: list[str]
    choices: list[str] = []
    label: str


class Task(Recipe):
    name: str = Field(min_length=1)
    title: str = ""
    format: Format
    labels: list[str] = []
    regression: bool = False
    metrics: list[str] = Field(["accuracy"], min_length=1)  # the first is the headline
    parts: list[str] = []  # the split dev is then dev_<part> for each
    whole: Literal["pooled", "mean"] = "pooled"
    dev_share: float | None = Field(None, gt=0, lt=1)  # of train, where there is no dev file
    report_split: str = "dev"
    published_sizes: dict[str, int] = {}
    paper: dict[str, float] = {}
    test_labels: str = ""  # where to get them, if the sources hide them
    settings: dict[str, Any] = {}
    files: FileSource | None = None
    hub: HubSource | None = None
    layout: Schema | None = None  # in place of sources, for a user's own file
    zero_shot: ZeroShot | None = None
    submission: Submission | None = None
    example: Sample | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_choice = self.format == "multiple-choice"
        if [len(set(self.labels)) >= 2, self.regression, is_choice].count(True) != 1:
            raise ValueError("give exactly one of: two or more labels, regression: true, or format: multiple-choice")
        allowed = NUMBER_METRICS if self.regression else CLASS_METRICS[: 1 if is_choice else None]
        allowed = LABEL_SET_METRICS if self.is_multi_label else allowed
        for metric in self.metrics:
            if metric not in allowed:
                raise ValueError(f'this task has no metric "{metric}"; it can have {", ".join(allowed)}')
        if "f1" in self.metrics and len(self.labels) != 2:
            raise ValueError("f1 is for two labels, of which the second is the positive one; use f1_macro")
        if not self.sources and not self.layout:
            raise ValueError("the task has no data: give files or hub")
        for source in self.sources:
            if len(source.columns.texts) not in text_counts(self.format) or bool(source.columns.choices) != is_choice:
                raise ValueError(f"the columns do not match the format {self.format}")
            if self.labels and len(source.label_values or self.labels) != len(self.labels):
                raise ValueError("label_values must have one entry for each label")
        if self.zero_shot and self.zero_shot.rule == "next-word" and len(self.zero_shot.words) != len(self.labels):
            raise ValueError("zero_shot.words must have one entry for each label")
        return self

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.files, self.hub) if source]

    @property
    def is_multi_label(self) -> bool:
        return bool(self.layout and self.layout.multi_label)

    @property
    def display_name(self) -> str:
        return self.title or self.name

    @property
    def how_to_get_test_labels(self) -> str:
        if not self.test_labels:
            return ""
        return f"Its test labels are public: save {self.test_labels} in the data folder, as test-labels/{self.name}.*"

    def split_names(self, source: Source) -> list[str]:
        wholes = [name.removesuffix(f"_{part}") for name in source.splits for part in self.parts]
        held_out = ["dev"] if self.dev_share else []
        return list(dict.fromkeys([*wholes, *source.splits, *held_out]))

    def find_split(self, name: str, known: list[str]) -> str:
        found = match_name(name, known) or match_name(name.lower().replace("validation", "dev"), known)
        if found is None:
            raise UsageError(f'{self.display_name} has no split "{name}". {suggest(name, known)}')
        return found


def find_task(name: str | Path) -> Task:
    return read_recipe(Task, find_recipe("task", name))


def folders_beside(task: str | Path | None) -> list[Path]:
    """Return where to look first for a task's data: beside its recipe, if `task` names a file."""
    return [Path(task).parent] if task and Path(task).is_file() else []
