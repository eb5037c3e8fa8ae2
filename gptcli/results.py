"""What the jobs return. `--json` prints these fields, and run.json stores them."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from gptcli.metrics import find_metric

Metrics = dict[str, float | None]


class Result(BaseModel):
    """Later versions may add fields, so unknown ones are passed over."""

    model_config = ConfigDict(frozen=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class PretrainResult(Result):
    out: str
    steps: int
    parameters: int
    tokens: int
    tokens_per_second: float | None
    train_loss: float | None
    val_loss: float
    val_perplexity: float | None
    val_tokens: int
    unigram_loss: float
    skipped_updates: int
    sample: str
    bits_per_byte: float | None = None  # on the held-out text; unlike the loss, it compares across tokenizers
    start_val_loss: float | None = None  # of a continued pretraining, before its first update


class ClassScore(Result):
    label: str
    precision: float | None
    recall: float | None
    f1: float | None
    examples: int


class ThresholdScore(Result):
    """What `--threshold` would give: for one of two classes, or with no `label`, for all classes together."""

    threshold: float
    label: str | None
    precision: float | None
    recall: float | None
    predicted: int  # how often the class, or any class, is then predicted


class ConfidenceBin(Result):
    """The examples whose confidence is from `low` to `high`: their mean confidence, and how many were right."""

    low: float
    high: float
    examples: int
    confidence: float
    accuracy: float


class Score(Result):
    """A model's score on one split. `examples` were scored, out of `split_examples` in the whole split."""

    task: str
    split: str
    examples: int
    split_examples: int
    metrics: Metrics
    interval: tuple[float, float] | None = None  # 95%, of the first metric, over the choice of scored examples
    part_intervals: dict[str, tuple[float, float] | None] = {}  # likewise, of that metric on each part
    metric_examples: dict[str, int] = {}  # for each metric that covers only a part of `examples`
    baseline: Metrics = {}  # always answering with this split's most common label, or chance in zero-shot
    bag_of_words: Metrics = {}  # TF-IDF with a linear model, for a task on a user's file
    bag_of_words_examples: int | None = None  # that it was trained on
    paper: Metrics = {}  # on the paper's test set
    truncated: int = 0
    overlap: int | None = 0  # rows left out because the model was trained on them; None if that cannot be known
    out_of_scope_examples: int = 0  # rows whose label the model does not have, which are not among `examples`
    out_of_scope_recall: float | None = None  # the fraction of those that were flagged as out of scope
    out_of_scope_false_alarms: float | None = None  # the fraction of the other rows that were flagged
    predicts_one_class: bool = False
    chosen_on_dev: bool = False  # this is a dev score of weights that were picked by their dev score
    classes: list[ClassScore] = []
    confusion: list[list[int]] = []  # rows are true classes and columns predicted ones, in the order of `classes`
    submission: list[str] = []  # the files written
    mistakes: str | None = None  # likewise
    # The next four are for a task on a user's file, and no `threshold` changes them.
    auc: float | None = None  # under the ROC curve of two classes, or its mean over the labels of a multi-label task
    thresholds: list[ThresholdScore] = []
    confidence_bins: list[ConfidenceBin] = []
    calibration_error: float | None = None  # the gap between confidence and accuracy, averaged over the examples' bins
    threshold: float | None = None  # that was applied
    unanswered: int = 0  # were less confident than that, and are not among `examples`


class FinetuneResult(Score):
    """The inherited fields are the dev score."""

    out: str
    model: str
    steps: int
    parameters: int | None = None
    trainable_parameters: int | None = None
    train_examples: int
    train_split_examples: int
    train_truncated: int
    examples_per_second: float | None
    train_loss: float | None
    skipped_updates: int
    best_epoch: int | None  # set if the weights were chosen by the dev score
    other_splits: list[Score]
    method: str = "paper"
    folds: int | None = None
    unlabelled: int = 0  # rows of the training files that have no label
    blends_ngrams: bool = False


class DryRun(Result):
    """What `finetune --dry-run` found. `shown` are a few examples as the model would read them."""

    task: str
    method: str
    model: str
    train_examples: int
    steps: int
    class_counts: dict[str, int] = {}
    shown: list[dict[str, str]] = []
    estimated_seconds: float | None = None


class TextScore(Result):
    task: None = None
    split: None = None
    examples: None = None
    tokens: int
    context: int
    stride: int
    metrics: Metrics


class ZeroShotResult(Result):
    """With one task, the first four fields are its own. With several, `metrics` is keyed `<metric>_<task>`."""

    task: str | None
    split: str | None
    examples: int
    metrics: Metrics
    tasks: list[Score]


class PredictResult(Result):
    out: str | None
    rows: int
    truncated: int
    skipped_rows: int = 0
    unanswered: int = 0  # rows whose prediction is empty, being less confident than the threshold
    out_of_scope: int = 0  # rows that are like none of the classes
    predictions: list[dict[str, Any]] = []  # the added columns of each row, if there is no `out`


class ReviewResult(Result):
    """`accuracy` is cross-validated on the labelled rows, with a head on the frozen model. `interval` is its 95%."""

    out: str
    rows: int
    label_column: str
    labelled: int
    unlabelled: int
    to_label: int
    to_check: int
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    accuracy_with_half: float | None = None  # of the labels, which shows whether more of them still help


class GenerateResult(Result):
    prompt: str
    continuation: str
    text: str
    tokens: int
    seed: int


class Candidate(Result):
    """A class, or a token that could come next, with its probability. Only a token has an `id`."""

    text: str
    probability: float
    id: int | None = None


class InspectedToken(Result):
    text: str  # empty if the token ends inside a character; the token that completes it then has the text of both
    id: int
    loss: float | None  # in nats, given the tokens before it
    next: list[Candidate]  # the likeliest tokens after this one


class WordEffect(Result):
    text: str
    space: str  # the white space before the word
    part: int  # which of the example's texts, and then answers, the word is in
    without: float  # the probability of the prediction, or the predicted number, once the word is removed
    effect: float  # the same with the word, minus `without`


class Neighbour(Result):
    text: str
    label: str | float | list[str]
    similarity: float


class InspectResult(Result):
    """What `inspect` found. The fields from `inputs` on are empty for a language model."""

    model: str
    out: str | None
    notes: list[str]  # which views are left out, and why
    tokens: list[InspectedToken]
    attention: list[list[list[list[float]]]] | None  # by layer, head, query and key
    inputs: list[str] = []  # every sequence that the model reads
    prediction: str | float | list[str] | None = None
    confidence: float | None = None
    classes: list[Candidate] = []
    words: list[WordEffect] = []
    neighbours: list[Neighbour] = []


class ExportResult(Result):
    out: str
    architecture: str
    url: str | None
    compared: int | None = None  # the rows on which an ONNX export was compared with its run
    changed: int | None = None  # of those, how many got another prediction


class CompareResult(Result):
    """`difference` is b less a, on the same examples. `low` and `high` are its 95% interval."""

    metric: str
    a: float
    b: float
    difference: float
    low: float | None
    high: float | None
    split: str
    examples: int
    overlap: int | None = 0  # rows left out because one of the models was trained on them


class CheckRow(Result):
    name: str
    precision: str
    passed: bool
    error: float | None = None
    limit: float | None = None
    failure: str | None = None  # why there is no error to compare


class CheckResult(Result):
    passed: bool
    checks: list[CheckRow]
    hardware: dict[str, Any]
    versions: dict[str, str]
    preset: str | None = None  # whose pretraining was timed
    tokens_per_second: float | None = None
    peak_flops: float | None = None  # of a large matrix product
    share_of_peak: float | None = None


class CellScore(Result):
    """One score of a study. `status` is done, failed, pending, or unavailable (for want of a corpus).

    In a study without tasks, `task` is empty and the score is the pretraining's, on the split held-out.
    """

    study: str
    variant: str
    task: str
    seed: int | None
    step: int | None  # of the pretraining snapshot, in a zero-shot study
    split: str
    status: str
    metrics: Metrics = {}
    interval: tuple[float, float] | None = None
    part_intervals: dict[str, tuple[float, float] | None] = {}
    baseline: Metrics = {}
    examples: int | None = None
    metric_examples: dict[str, int] = {}
    split_examples: int | None = None
    train_examples: int | None = None
    predicts_one_class: bool = False
    chosen_on_dev: bool = False
    reason: str | None = None
    command: str | None = None
    folder: str | None = None
    bag_of_words: Metrics = {}
    # The next three are of the weights that the variant starts from. The first two need a pretraining run.
    held_out_loss: float | None = None
    bits_per_byte: float | None = None
    parameters: int | None = None
    from_other_code: bool = False  # the source that decides the numbers has changed since this run


class ClaimResult(Result):
    """A difference in headline score, averaged over tasks, with its 95% interval."""

    study: str
    claim: str
    verdict: str  # supported, contradicted, not resolved, not measured, or no verdict
    reason: str | None = None  # why there is no verdict
    paper_difference: float | None = None  # on the same tasks
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    tasks: list[str] = []
    metric: str = ""  # the tasks' headline, if they have the same
    seeds: int = 0

    @property
    def is_decided(self) -> bool:
        return self.verdict in ("supported", "contradicted")


class AblateResult(Result):
    out: str
    scale: str
    cells: list[CellScore]
    claims: list[ClaimResult]
    report: str | None = None  # the HTML page, which a later study in the same folder does not replace
    estimated_seconds: float | None = None  # for what is left to run; only in a dry run


def mean_of_all(values: list[float | None]) -> float | None:
    """A mean is undefined if any of its parts is."""
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if len(known) == len(values) else None


def can_be_averaged(metrics: list[str]) -> bool:
    """Fractions can. An error has the unit of its own task's targets."""
    return len(metrics) == 1 or all(find_metric(name).is_fraction for name in metrics)


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return find_metric(name).format(value)


def interval_of(score: Score | CellScore, metric: str) -> tuple[float, float] | None:
    """Only the first metric has an interval: on the whole split, and on each part."""
    return score.interval if metric == next(iter(score.metrics), None) else score.part_intervals.get(metric)


def format_interval(name: str, interval: tuple[float, float] | None) -> str:
    return "-" if interval is None else " to ".join(format_metric(name, end) for end in interval)
