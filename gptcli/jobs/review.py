"""Mark the rows of a half-labelled sheet that are worth labelling or checking next."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gptcli.classifier.features import FeatureExtractor
from gptcli.classifier.prompt import label_embeddings
from gptcli.classifier.review import Probe, rows_to_check, rows_to_label
from gptcli.classifier.zero_shot import Labels, frozen_predictor, parse_labels
from gptcli.data.tasks.duplicates import near_duplicate_groups
from gptcli.data.tasks.examples import Example, FileFlags, Schema
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.rows import read_examples
from gptcli.data.user.columns import REVIEW_COLUMNS, added_review_columns, without_totals_and_rejects
from gptcli.data.user.schema import describe_schema, infer_schema
from gptcli.data.user.task import SPLIT_NAMES, open_training_file, task_of
from gptcli.errors import UsageError
from gptcli.records import validate_keywords
from gptcli.results import ReviewResult
from gptcli.runs.models import StoredModel, find_model
from gptcli.scoring.intervals import jackknife, score_interval
from gptcli.scoring.outputs import free_name
from gptcli.scoring.predictions import Predictor
from gptcli.settings import PROMPT_MODEL
from gptcli.system.files import cache_folder, fingerprint
from gptcli.system.hardware import Hardware
from gptcli.system.outputs import check_output
from gptcli.tables import Row, Rows, Table, cell_text, fold, write_table
from gptcli.tables.writer import TABLE_SUFFIXES

log = logging.getLogger(__name__)


def review(
    file: Rows,
    out: str | Path,
    *,
    count: int = 50,
    labels: Labels | None = None,
    model: str | Path = PROMPT_MODEL,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    **file_flags: Any,
) -> ReviewResult:
    """Write every row of `file` to `out`, with the columns `review`, `suggestion` and `confidence` added.

    `review` is "label" on the `count` unlabelled rows that would teach the most, and "check" on labelled rows that are
    probably wrong. `labels` names classes that have no rows yet.
    """
    flags = validate_keywords(FileFlags, file_flags, review)
    if count < 0:
        raise UsageError("--count cannot be negative.")
    hardware = Hardware(device, precision)
    if hardware.processes > 1:
        raise UsageError("review runs in one process. Start it without a launcher.")
    table = open_training_file(file, flags.reading, [*flags.text_columns, *flags.label_column])
    check_output(Path(out), "--out", TABLE_SUFFIXES, [table.path], overwrite)
    schema = _schema(table, flags, parse_labels(labels) if labels else [])
    rows = _rows_to_review(table, schema)

    base = find_model(model)
    log.info(base.describe())
    if base.config.task_format:
        raise UsageError(f"{model} is fine-tuned, and may have seen these labels. Give --model a plain language model.")
    predictor = frozen_predictor(base, schema.format, hardware)
    examples = list(rows.values())
    added, scores = _review(schema, examples, _features(base, predictor, examples, schema), predictor, count)
    total = _write(Path(out), table, schema, dict(zip(rows, added, strict=True)))
    labelled, marks = sum(example.label is not None for example in examples), [cells[0] for cells in added]
    counts = {"labelled": labelled, "unlabelled": len(examples) - labelled}
    counts |= {"to_label": marks.count("label"), "to_check": marks.count("check")}
    return ReviewResult(out=str(out), rows=total, label_column=schema.label_column, **counts, **scores)


def _schema(table: Table, flags: FileFlags, names: list[str]) -> Schema:
    schema = infer_schema(without_totals_and_rejects(table, flags.label_column), flags, allow_unlabelled=True)
    if schema.regression or schema.multi_label or schema.choice_columns or schema.label_columns:
        raise UsageError(f"review needs one column with one class for each row. {describe_schema(schema)}")
    log.info(describe_schema(schema))
    classes: dict[str, str] = {}
    for name in filter(None, schema.labels + names):
        classes.setdefault(label_key(name), name)
    return schema.model_copy(update={"labels": list(classes.values())})


def _rows_to_review(table: Table, schema: Schema) -> dict[int, Example]:
    """Return the examples by their index in the sheet. Rows without a text, and dev or test rows, take no part."""
    indices = {(row.file, row.line): index for index, row in enumerate(table.rows())}
    table = without_totals_and_rejects(table, [schema.label_column])
    rows = {
        indices[row.file, row.line]: example
        for row, example in read_examples(table, schema, labelled=table.has_column(schema.label_column))
        if all(example.texts) and _is_for_training(row, schema)
    }
    table.log_notes()
    if not rows:
        raise UsageError(f"{table.path} has no rows to review.")
    return rows


def _is_for_training(row: Row, schema: Schema) -> bool:
    return not schema.split_column or SPLIT_NAMES.get(fold(cell_text(row.cells[schema.split_column]))) == "train"


def _features(base: StoredModel, predictor: Predictor, examples: list[Example], schema: Schema) -> torch.Tensor:
    inputs = Inputs(examples, schema.format, predictor.tokenizer, predictor.max_length)
    cache = cache_folder("features") / fingerprint([base.commit or base.fingerprint, predictor.model.config.n_layer])
    return torch.stack([some.sum(dim=0) for some in FeatureExtractor(predictor, inputs, cache=cache).vectors()])


def _review(
    schema: Schema, examples: list[Example], vectors: torch.Tensor, predictor: Predictor, count: int
) -> tuple[list[list[object]], dict[str, Any]]:
    """Return the three added cells of each example, and the cross-validated scores."""
    added: list[list[object]] = [[None, None, None] for _ in examples]
    unlabelled = [index for index, example in enumerate(examples) if example.label is None]
    logits, scores = None, dict[str, Any]()

    def suggest(indices: Sequence[int], logits: torch.Tensor) -> None:
        for index, confidence, label in zip(indices, *logits.softmax(dim=1).max(dim=1), strict=True):
            added[index][1:] = schema.labels[label], round(float(confidence), 3)

    if len(schema.labels) > 1:
        probe = Probe(task_of("review", schema), examples, vectors, label_embeddings(schema.labels, predictor))
        if probe.can_fit or schema.format == "classification":
            suggest(unlabelled, found := probe.logits(probe.labelled, torch.tensor(unlabelled).long()))
            logits = found if probe.can_fit else None
        if probe.can_judge:
            labelled, out_of_fold = probe.labelled.tolist(), probe.out_of_fold()
            suggest(labelled, out_of_fold)
            for index in rows_to_check(out_of_fold, probe.labels[labelled]):
                added[labelled[index]][0] = "check"
            accuracy = jackknife(probe.task, [examples[index] for index in labelled], out_of_fold.argmax(1).tolist())
            halves = torch.stack([probe.out_of_fold(2, half).argmax(1) == probe.labels[labelled] for half in (0, 1)])
            scores = {"accuracy": accuracy.value, "interval": score_interval(accuracy)}
            scores["accuracy_with_half"] = float(halves.float().mean())

    # A copy of a labelled row teaches nothing new, and of several unlabelled copies one is enough.
    groups = near_duplicate_groups(examples, schema.format)
    known = {group for group, example in zip(groups, examples, strict=True) if example.label is not None}
    pool = sorted({groups[row]: at for at, row in enumerate(unlabelled) if groups[row] not in known}.values())
    for chosen in rows_to_label(vectors[unlabelled][pool], None if logits is None else logits[pool], count):
        added[unlabelled[pool[chosen]]][0] = "label"
    return added, scores


def _write(out: Path, table: Table, schema: Schema, added: dict[int, list[object]]) -> int:
    """Write the sheet with fresh review columns, and a label column if it had none. Return the number of rows."""
    own = [name for name in table.columns if name not in added_review_columns(table.columns).values()]
    own += [] if table.has_column(schema.label_column) else [schema.label_column]
    total = 0
    # A spreadsheet that saves CSV with semicolons cannot open it with commas.
    with write_table(out, [*own, *(free_name(name, own) for name in REVIEW_COLUMNS)], table.separator) as write:
        for total, row in enumerate(table.rows(), 1):
            write([*map(row.cells.get, own), *added.get(total - 1, [None] * 3)])
    return total
