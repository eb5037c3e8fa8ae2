"""Metrics as `evaluate` modules that need no network and share no cache. Importing this takes seconds."""

import math
import tempfile
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from gptcli.metrics import METRICS


class TaskMetrics(evaluate.Metric):
    """`compute(predictions=..., references=..., names=[...])` gives each named metric, or None if undefined."""

    def _info(self) -> evaluate.MetricInfo:
        number = datasets.Value("float64")  # an integer type would truncate regression targets
        features = datasets.Features({"predictions": number, "references": number})
        return evaluate.MetricInfo(description="The metrics of GPT's tasks.", citation="", features=features)

    def _compute(
        self,
        predictions: Sequence[float],
        references: Sequence[float],
        names: Sequence[str],
        shape: tuple[int, ...] = (-1,),
    ) -> dict[str, Any]:
        truth, guess = np.reshape(references[:], shape), np.reshape(predictions[:], shape)
        values = {name: float(METRICS[name].formula(truth, guess)) for name in names}
        return {name: value if math.isfinite(value) else None for name, value in values.items()}


def compute(names: Sequence[str], predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float | None]:
    """Each item is a number or, in a multi-label task, a row of them."""
    guess, truth = np.array(predictions, float), np.array(references, float)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        module = TaskMetrics(keep_in_memory=True, cache_dir=folder, seed=0)
        return module.compute(predictions=guess.ravel(), references=truth.ravel(), names=names, shape=truth.shape)
