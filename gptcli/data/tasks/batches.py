"""Fine-tuning batches: flat, with the answers of a question sharing one copy of their prefix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from gptcli.data.batching import MicroBatcher, epoch_order
from gptcli.data.tasks.inputs import Inputs
from gptcli.model.fast.batch import FlatBatch, Targets, TaskBatch
from gptcli.model.fast.packing import TokenTree, merge, pack


def rows_of(inputs: Inputs, number: int, share_prefixes: bool) -> list[TokenTree]:
    sequences = inputs.sequences(number)
    if share_prefixes and inputs.format == "multiple-choice":
        return [merge(sequences)]
    return [merge([sequence]) for sequence in sequences]


def task_batch(inputs: Inputs, numbers: Sequence[int], share_prefixes: bool) -> tuple[TaskBatch, list[np.ndarray]]:
    """Return these examples as a batch to score, and the indices of each sequence's tokens in it."""
    examples = [rows_of(inputs, number, share_prefixes) for number in numbers]
    flat, paths = pack([row for rows in examples for row in rows], inputs.prompt_start if share_prefixes else 0)
    counts = np.array([sum(len(row.paths) for row in rows) for rows in examples])
    indices = np.full((len(examples), counts.max(), max(map(len, paths))), -1)
    for (example, sequence), path in zip(np.argwhere(np.arange(counts.max()) < counts[:, None]), paths, strict=True):
        indices[example, sequence, : len(path)] = path
    last_tokens = np.unique([path[-1] for path in paths])
    return TaskBatch(flat, torch.from_numpy(indices), torch.from_numpy(last_tokens)), paths


def sizes_of(inputs: Inputs, numbers: Iterable[int], share_prefixes: bool) -> list[int]:
    """Return the tokens that each example adds to a batch."""
    shared = inputs.prompt_start if share_prefixes else 0
    return [sum(len(row) - shared for row in rows_of(inputs, number, share_prefixes)) for number in numbers]


@dataclass(frozen=True)
class FrozenStates:
    """The cached output of the first `layers` layers, (tokens, width), for each sequence of each example."""

    layers: int
    by_example: list[list[torch.Tensor]]

    def added_to(self, batch: TaskBatch, numbers: Sequence[int], paths: list[np.ndarray]) -> TaskBatch:
        known = [states for number in numbers for states in self.by_example[number]]
        flat = known[0].new_empty(len(batch.flat.tokens), known[0].shape[1])
        for path, states in zip(paths, known, strict=True):
            flat[path] = states
        return replace(batch, frozen_layers=self.layers, frozen_states=flat)


@dataclass(frozen=True)
class TaskBatches:
    loss_names: ClassVar[tuple[str, ...]] = ("loss", "task_loss", "lm_loss")
    inputs: Inputs
    labels: torch.Tensor
    batch_size: int
    seed: int
    lm_coef: float
    share_prefixes: bool
    frozen: FrozenStates | None = None

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.inputs) // self.batch_size)

    def numbers(self, step: int) -> list[int]:
        """Return the examples of a step. The last of an epoch may be short."""
        epoch, index = divmod(step, self.steps_per_epoch)
        order = epoch_order(len(self.inputs), self.seed, epoch)
        return order[index * self.batch_size : (index + 1) * self.batch_size].tolist()

    def examples_in(self, step: int) -> int:
        return len(self.numbers(step))

    def micro_batches(self, step: int, micro_batcher: MicroBatcher) -> list[TaskBatch]:
        everything = self.numbers(step)
        sizes = dict(zip(everything, sizes_of(self.inputs, everything, self.share_prefixes), strict=True))
        sequences = sum(len(self.inputs.sequences(number)) for number in everything)
        longest_first = sorted(everything, key=lambda number: -sizes[number])
        room = max(micro_batcher.micro_batch_tokens - self.inputs.prompt_start, 1)
        batches = []
        for numbers in replace(micro_batcher, micro_batch_tokens=room).cut(
            longest_first, [sizes[number] for number in longest_first]
        ):
            batch, paths = task_batch(self.inputs, numbers, self.share_prefixes)
            if self.frozen:
                batch = self.frozen.added_to(batch, numbers, paths)
            targets = self._targets(batch.flat, paths, sequences) if self.lm_coef else None
            batch = replace(batch, labels=self.labels[numbers], targets=targets, lm_coef=self.lm_coef)
            fractions = (len(numbers) / len(everything), len(paths) / sequences)
            batches.append(replace(batch, example_fraction=fractions[0], sequence_fraction=fractions[1]))
        return batches

    def _targets(self, flat: FlatBatch, paths: list[np.ndarray], sequences: int) -> Targets | None:
        """Weigh tokens so that L1 is the mean within each sequence, then over the sequences of the whole step.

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
