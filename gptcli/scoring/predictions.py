"""A fine-tuned model's predictions, and scores-SPLIT.jsonl, which stores them. A class or a choice is its index."""

import json
import math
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
from gptcli.model.ngrams import NgramModel
from gptcli.scoring.batched import score_in_batches
from gptcli.settings import LongText
from gptcli.system.hardware import Hardware

CENTROIDS_FILE = "centroids.npy"


class Prediction(NamedTuple):
    value: Label
    confidence: float | None = None
    probabilities: list[float] = []
    similarity: float | None = None  # the cosine to the nearest class's centroid

    def is_out_of_scope(self, threshold: float | None) -> bool:
        return threshold is not None and self.similarity is not None and self.similarity < threshold


@dataclass(frozen=True)
class Predictions:
    answers: list[Prediction]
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
    ngrams: NgramModel | None = None
    centroids: torch.Tensor | None = None  # of the classes, for out-of-scope detection

    def __call__(self, examples: Sequence[Example], title: str | None = None) -> Predictions:
        if not examples:
            return Predictions([], 0)
        config, shares = self.model.config, self.model.transformer.can_share_prefixes
        # Batches follow from content, so the order of rows cannot change a result even by rounding.
        keys = [(sorted(e.texts) if config.task_format == "similarity" else e.texts, e.choices) for e in examples]
        order = sorted(range(len(examples)), key=keys.__getitem__)
        format = cast(Format, config.task_format)
        inputs = Inputs([examples[n] for n in order], format, self.tokenizer, self.max_length, self.long_text)

        def score(numbers: list[int]) -> list[Prediction]:
            batch, _ = task_batch(inputs, numbers, shares)
            output = self.model(flat=batch.to(self.hardware.device))
            logits = output["logits"].float().cpu()
            if not logits.amax(-1).isfinite().all():
                raise RunError("The model's scores are not finite. Try --precision fp32, or train with a lower --lr.")
            if self.ngrams:
                texts = [examples[order[number]].texts[0] for number in numbers]
                logits = torch.from_numpy(self.ngrams.blend(texts, logits.numpy()))
            answers = _answers(logits, config.problem_type)
            if self.centroids is None:
                return answers
            similarities = nearest_similarity(output["vectors"].float().cpu(), self.centroids).tolist()
            return [answer._replace(similarity=one) for answer, one in zip(answers, similarities, strict=True)]

        sizes = sizes_of(inputs, range(len(inputs)), shares)
        found = dict(zip(order, score_in_batches(self.model, sizes, score, self.hardware, title), strict=True))
        return Predictions([found[number] for number in range(len(examples))], inputs.truncated)


def _answers(logits: torch.Tensor, problem_type: str | None) -> list[Prediction]:
    if problem_type == "regression":
        return [Prediction(value) for value in logits[:, 0].tolist()]
    if problem_type == "multi_label_classification":
        return [label_set(row) for row in logits.sigmoid().tolist()]
    return [Prediction(row.index(max(row)), max(row), row) for row in logits.softmax(-1).tolist()]


def nearest_similarity(vectors: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """Return each vector's cosine similarity to the nearest centroid."""
    return torch.cosine_similarity(vectors[:, None], centroids[None], dim=-1).amax(dim=1)


def label_set(probabilities: list[float], threshold: float = 0.5) -> Prediction:
    """Decide on each label. The confidence is the probability that all of those decisions are right."""
    confidence = math.prod(p if p >= threshold else 1 - p for p in probabilities)
    return Prediction(tuple(int(p >= threshold) for p in probabilities), confidence, probabilities)


class _Row(BaseModel):
    prediction: Label
    confidence: float | None = None
    probabilities: list[float] = []
    similarity: float | None = None


def write_predictions(split: Split, predictions: Predictions, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for example, answer in zip(split.examples, predictions.answers, strict=True):
            row: dict[str, object] = {"index": example.index, "part": example.part, "label": example.label}
            row |= {"prediction": answer.value, "confidence": answer.confidence, "probabilities": answer.probabilities}
            file.write(json.dumps(row | {"similarity": answer.similarity}) + "\n")


def read_predictions(path: Path, split: Split) -> list[Label]:
    return [answer.value for answer in read_scored_predictions(path, split)]


def read_scored_predictions(path: Path, split: Split) -> list[Prediction]:
    try:
        lines = path.read_bytes().splitlines()
        if split.whole and len(lines) == len(split.whole.examples):  # a run from before 0.4 also scored seen rows
            kept = set(map(id, split.examples))
            lines = [line for line, example in zip(lines, split.whole.examples, strict=True) if id(example) in kept]
        rows = [_Row.model_validate_json(line) for line, _ in zip(lines, split.examples, strict=True)]
        return [Prediction(row.prediction, row.confidence, row.probabilities, row.similarity) for row in rows]
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged or missing. Restore it, or remove its folder to run that again."
        ) from error
