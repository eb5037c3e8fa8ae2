"""Fine-tuning batches: flat, with the answers of a question sharing one copy of their prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from gptcli.data.batching import Cutter, epoch_order
from gptcli.data.tasks.inputs import Inputs
from gptcli.model.fast.batch import FlatBatch, Targets, TaskBatch
from gptcli.model.fast.packing import TokenTree, merge, pack


def rows_of(inputs: Inputs, number: int, share_prefixes: bool) -> list[TokenTree]:
    sequences = inputs.sequences(number)
    if share_prefixes and inputs.format == "multiple-choice":
        return [merge(sequences)]
    return [merge([sequence]) for sequence in sequences]


def task_batch(examples: Sequence[list[TokenTree]]) -> tuple[TaskBatch, list[np.ndarray]]:
    """Return a batch to score, and the places of each sequence's tokens in it."""
    flat, paths = pack([row for rows in examples for row in rows])
    counts = np.array([sum(len(row.paths) for row in rows) for rows in examples])
    places = np.full((len(examples), counts.max(), max(map(len, paths))), -1)
    for (example, sequence), path in zip(np.argwhere(np.arange(counts.max()) < counts[:, None]), paths, strict=True):
        places[example, sequence, : len(path)] = path
    return TaskBatch(flat, torch.from_numpy(places)), paths


@dataclass(frozen=True)
class TaskBatches:
    loss_names: ClassVar[tuple[str, ...]] = ("loss", "task_loss", "lm_loss")
    inputs: Inputs
    labels: torch.Tensor
    batch_size: int
    seed: int
    lm_coef: float
    share_prefixes: bool

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.inputs) // self.batch_size)

    def numbers(self, step: int) -> list[int]:
        """Return the examples of an update. The last of an epoch may be short."""
        epoch, place = divmod(step, self.steps_per_epoch)
        order = epoch_order(len(self.inputs), self.seed, epoch)
        return order[place * self.batch_size : (place + 1) * self.batch_size].tolist()

    def examples_in(self, step: int) -> int:
        return len(self.numbers(step))

    def micro_batches(self, step: int, cutter: Cutter) -> list[TaskBatch]:
        rows = {number: rows_of(self.inputs, number, self.share_prefixes) for number in self.numbers(step)}
        sizes = {number: sum(map(len, rows[number])) for number in rows}
        sequences = sum(len(row.paths) for example in rows.values() for row in example)
        longest_first = sorted(rows, key=lambda number: -sizes[number])
        batches = []
        for numbers in cutter.cut(longest_first, [sizes[number] for number in longest_first]):
            batch, paths = task_batch([rows[number] for number in numbers])
            targets = self._targets(batch.flat, paths, sequences) if self.lm_coef else None
            batch = replace(batch, labels=self.labels[numbers], targets=targets, lm_coef=self.lm_coef)
            shares = (len(numbers) / len(rows), len(paths) / sequences)
            batches.append(replace(batch, share_of_examples=shares[0], share_of_sequences=shares[1]))
        return batches

    def _targets(self, flat: FlatBatch, paths: list[np.ndarray], sequences: int) -> Targets | None:
        """Weigh tokens so that L1 is the mean within each sequence, then over the sequences of the whole update.

        A shared token is predicted once, with the weight of every sequence that it is part of. The task tokens are
        not predicted: no pretrained model expects them, and their loss would drown that of the text.
        """
        tokens = flat.tokens.numpy()
        is_text = ~np.isin(tokens, self.inputs.task_tokens) & (flat.positions.numpy() > 0)
        weights, sources = np.zeros(len(tokens), np.float32), np.zeros(len(tokens), np.int64)
        for path in paths:
            predicted = path[is_text[path]]
            weights[predicted] += 1 / (sequences * max(len(predicted), 1))
            sources[path[1:]] = path[:-1]
        if not is_text.any():
            return None
        return Targets(*(torch.from_numpy(values[is_text]) for values in (tokens, weights, sources)))
