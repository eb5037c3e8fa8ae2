"""The training loop's interface to its data, and the division of a step into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Protocol, TypeVar

import numpy as np

from gptcli.model.fast.batch import TaskBatch, TextBatch

T = TypeVar("T")
Batch = TextBatch | TaskBatch


@dataclass(frozen=True)
class MicroBatcher:
    """Takes one process's part of the work, and cuts it into micro-batches of at most `micro_batch_tokens`."""

    micro_batch_tokens: int
    rank: int = 0
    processes: int = 1

    def cut(self, items: Sequence[T], sizes: Sequence[int]) -> Iterator[list[T]]:
        """Yield this process's items in micro-batches. An item over the budget goes alone."""
        batch: list[T] = []
        used = 0
        mine = slice(self.rank, None, self.processes)
        for item, size in zip(items[mine], sizes[mine], strict=True):
            if batch and used + size > self.micro_batch_tokens:
                yield batch
                batch, used = [], 0
            batch.append(item)
            used += size
        if batch:
            yield batch


class BatchSource(Protocol):
    """A source of batches. A step's examples depend only on its number and the seed, so a run can resume."""

    loss_names: ClassVar[tuple[str, ...]]  # what a model returns for these batches; the first is trained on

    @property
    def steps_per_epoch(self) -> int: ...

    def examples_in(self, step: int) -> int: ...

    def micro_batches(self, step: int, micro_batcher: MicroBatcher) -> Sequence[Batch]: ...


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
