"""A fine-tuned model's answers, and scores-SPLIT.jsonl, which keeps them. Classes and answers go by their position."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import torch
from pydantic import BaseModel

from gptcli.data.tasks.batches import sizes_of, task_batch
from gptcli.data.tasks.examples import Example, Format, Label
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.splits import Split
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import RunError, UsageError
from gptcli.model.heads import TaskModel
from gptcli.scoring.batched import score_in_batches
from gptcli.settings import LongText
from gptcli.system.hardware import Hardware


class Answer(NamedTuple):
    value: Label
    confidence: float | None = None
    probabilities: list[float] = []


@dataclass(frozen=True)
class Predictions:
    answers: list[Answer]
    truncated: int

    @property
    def values(self) -> list[Label]:
        return [answer.value for answer in self.answers]

    @property
    def confidences(self) -> list[float | None]:
        return [answer.confidence for answer in self.answers]


@dataclass(frozen=True)
class Predictor:
    model: TaskModel
    tokenizer: Tokenizer
    max_length: int
    hardware: Hardware
    long_text: LongText = "head"

    def __call__(self, examples: Sequence[Example], title: str | None = None) -> Predictions:
        config, shares = self.model.config, self.model.transformer.can_share_prefixes
        # Batches follow from content, so the order of rows cannot change a result even by rounding.
        keys = [(sorted(e.texts) if config.task_format == "similarity" else e.texts, e.choices) for e in examples]
        order = sorted(range(len(examples)), key=keys.__getitem__)
        format = cast(Format, config.task_format)
        inputs = Inputs([examples[n] for n in order], format, self.tokenizer, self.max_length, self.long_text)

        def score(numbers: list[int]) -> list[Answer]:
            batch, _ = task_batch(inputs, numbers, shares)
            logits = self.model(flat=batch.to(self.hardware.device))["logits"].float().cpu()
            if not logits.amax(-1).isfinite().all():
                raise RunError("The model's scores are not finite. Try --precision fp32, or train with a lower --lr.")
            return _answers(logits, config.problem_type)

        sizes = sizes_of(inputs, range(len(inputs)), shares)
        found = dict(zip(order, score_in_batches(self.model, sizes, score, self.hardware, title), strict=True))
        return Predictions([found[number] for number in range(len(examples))], inputs.truncated)


def _answers(logits: torch.Tensor, problem_type: str | None) -> list[Answer]:
    if problem_type == "regression":
        return [Answer(value) for value in logits[:, 0].tolist()]
    if problem_type == "multi_label_classification":  # the confidence of a set is that of its least sure label
        rows = logits.sigmoid().tolist()
        return [Answer(tuple(int(p > 0.5) for p in row), min(max(p, 1 - p) for p in row), row) for row in rows]
    return [Answer(row.index(max(row)), max(row), row) for row in logits.softmax(-1).tolist()]


class _Row(BaseModel):
    prediction: Label
    confidence: float | None = None
    probabilities: list[float] = []


def write_predictions(split: Split, predictions: Predictions, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for example, answer in zip(split.examples, predictions.answers, strict=True):
            row: dict[str, object] = {"index": example.index, "part": example.part, "label": example.label}
            row |= {"prediction": answer.value, "confidence": answer.confidence, "probabilities": answer.probabilities}
            file.write(json.dumps(row) + "\n")


def read_predictions(path: Path, split: Split) -> list[Label]:
    return [answer.value for answer in read_answers(path, split)]


def read_answers(path: Path, split: Split) -> list[Answer]:
    try:
        lines = path.read_bytes().splitlines()
        rows = [_Row.model_validate_json(line) for line, _ in zip(lines, split.examples, strict=True)]
        return [Answer(row.prediction, row.confidence, row.probabilities) for row in rows]
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged or missing. Restore it, or remove its folder to run that again."
        ) from error
