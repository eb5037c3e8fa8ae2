"""Out-of-scope detection: a text is flagged if its cosine similarity to every class's centroid is low.

The largest logit does not serve. With few classes, the head reads only a few directions of the pooled vector, and an
unrelated text can lie far along one of them.
"""

import torch
from torch import Tensor

from gptcli.data.tasks.batches import TaskBatches, sizes_of, task_batch
from gptcli.data.tasks.recipe import Task
from gptcli.scoring.batched import score_in_batches
from gptcli.scoring.predictions import Predictions, Predictor

_FALSE_ALARM_RATE = 0.05
_ROWS_PER_CENTROID = 32


def class_centroids(task: Task, predictor: Predictor, batches: TaskBatches) -> Tensor | None:
    """Return the mean pooled vector of a sample of each class's training rows. Only single-label classes have them."""
    if not task.labels or task.is_multi_label:
        return None
    model, inputs, labels = predictor.model, batches.inputs, batches.labels
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = [shuffled[labels[shuffled] == label][:_ROWS_PER_CENTROID] for label in labels.unique()]
    sample = torch.cat(by_class).tolist()

    def vectors_of(positions: list[int]) -> list[Tensor]:
        numbers = [sample[position] for position in positions]
        batch, paths = task_batch(inputs, numbers, batches.share_prefixes)
        batch = batches.frozen.added_to(batch, numbers, paths) if batches.frozen else batch
        return [row.clone() for row in model(flat=batch.to(predictor.hardware.device))["vectors"].float().cpu()]

    sizes = sizes_of(inputs, sample, batches.share_prefixes)
    vectors = torch.stack(score_in_batches(model, sizes, vectors_of, predictor.hardware, None))
    return torch.stack([some.mean(dim=0) for some in vectors.split(list(map(len, by_class)))])


def out_of_scope_threshold(held_out: Predictions) -> float | None:
    """Return the similarity under which about 5% of new in-scope texts fall."""
    found = sorted(answer.similarity for answer in held_out.answers if answer.similarity is not None)
    # A new text falls under the k-th lowest of n with probability k / (n + 1), as in conformal prediction.
    return found[max(int(_FALSE_ALARM_RATE * (len(found) + 1)), 1) - 1] if found else None
