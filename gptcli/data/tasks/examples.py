"""What every task is in memory, whether it came from a recipe or from a user's file."""

from dataclasses import dataclass, field
from typing import Literal

from gptcli.records import Many, Record
from gptcli.settings import Reading

Format = Literal["classification", "entailment", "similarity", "multiple-choice"]
LabelForm = Literal["list", "words", "multi-hot", "columns"]
AnswerStyle = Literal["letter", "lowercase-letter", "position-from-0", "position-from-1", "text", "key"]
Label = int | float | tuple[int, ...]


def text_counts(format: Format | None) -> tuple[int, ...]:
    """Return how many texts an example of the format may have."""
    if format in ("entailment", "similarity"):
        return (2,)
    return (1,) if format == "classification" else (1, 2)


class KeyedChoices(tuple[str, ...]):
    """Answers that bring their own names, such as A to D in one row and 1 to 4 in the next."""

    keys: list[str]


@dataclass(frozen=True, slots=True)
class RowSource:
    """Where an example came from. `row` is the line or row number that the user sees in the file."""

    file: str
    row: int
    cells: dict[str, object]


@dataclass(frozen=True, slots=True)
class Example:
    """One row of a task.

    Attributes:
        texts: One text, or a pair. In multiple choice: the passage, then the question if there is one.
        choices: The answers, in multiple choice.
        label: The position of the class or of the right answer, a regression target, a 0 or 1 for each of
            several labels, or None if hidden.
        part: The part of the split that is also reported on its own, such as RACE's "middle".
        index: The row's name in the publisher's file, for a submission.
        source: The row of the user's file that it was read from.
    """

    texts: tuple[str, ...]
    choices: tuple[str, ...] = ()
    label: Label | None = None
    part: str | None = None
    index: str | None = None
    source: RowSource | None = field(default=None, compare=False)


class FileFlags(Reading):
    """What a user has said about a file. Whatever is left open is worked out from the file itself."""

    format: Format | None = None
    text_columns: Many = []
    label_column: Many = []  # several are the 0/1 columns of the labels
    choice_columns: Many = []
    regression: bool = False
    multi_label: bool = False
    label_separator: str | None = None

    @property
    def file_flags(self) -> "FileFlags":
        """Return these flags alone, out of a command's options."""
        return FileFlags(**{key: getattr(self, key) for key in FileFlags.model_fields})


class Schema(Record):
    """Which columns of a user's file hold what. It is saved with the model, for `eval --file` and `predict`.

    Attributes:
        choice_columns: One column for each answer, or a single column that holds a list.
        choices_were_named: Flags gave those columns, so others of the same run are not answers.
        labels: The class names as the user spelt them. Empty in regression and multiple choice.
        answer_style: How a multiple-choice label names its answer.
        multi_label: How a row gives its set of labels. With "columns", each label has a 0/1 column of its name.
        label_columns: The 0/1 column of each label, in order, where `multi_label` does not say so already.
        label_separator: What joins the labels in a cell. Unset: a comma, a semicolon, | or a line break.
        split_column: The column that assigns each row to the train, dev or test split.
    """

    format: Format
    text_columns: list[str]
    label_column: str
    choice_columns: list[str] = []
    choices_were_named: bool = False
    labels: list[str] = []
    regression: bool = False
    answer_style: AnswerStyle | None = None
    multi_label: LabelForm | None = None
    label_columns: list[str] = []
    label_separator: str | None = None
    split_column: str | None = None
    reading: Reading = Reading()

    @property
    def columns_with_labels(self) -> list[str]:
        """The 0/1 column of each label, or else the one column that holds a row's labels."""
        return self.label_columns or (self.labels if self.multi_label == "columns" else [self.label_column])
