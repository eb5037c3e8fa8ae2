"""What the training loop asks of its data, and how an update is shared out and cut up."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Protocol, Self, TypeVar

import numpy as np

from gptcli.model.fast.batch import TaskBatch, TextBatch

T = TypeVar("T")
Batch = TextBatch | TaskBatch


@dataclass(frozen=True)
class Cutter:
    """Takes one process's part of the work, and cuts it into micro-batches of at most so many tokens."""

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
    """An update's examples follow from its number and the seed alone, so a run resumes anywhere, on any hardware."""

    loss_names: ClassVar[tuple[str, ...]]  # what a model returns for these batches; the first is trained on

    @property
    def steps_per_epoch(self) -> int: ...

    def examples_in(self, step: int) -> int: ...

    def micro_batches(self, step: int, cutter: Cutter) -> Sequence[Batch]: ...


class Loader:
    """Hands out an update's micro-batches, while a thread prepares those of the next."""

    def __init__(self, source: BatchSource, cutter: Cutter) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self.source, self.cutter = source, cutter
        self.tokens_in_use: int | None = None  # of the micro-batch that is being worked on
        self._upcoming: dict[tuple[int, Cutter], Future[Sequence[Batch]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown()

    def micro_batches(self, step: int, until: Callable[[], bool]) -> Iterator[Batch]:
        ready = self._upcoming.get((step, self.cutter))
        batches = ready.result() if ready else self.source.micro_batches(step, self.cutter)
        self._upcoming = {
            (step + 1, self.cutter): self._thread.submit(self.source.micro_batches, step + 1, self.cutter)
        }
        for batch in batches:
            if until():
                break
            self.tokens_in_use = len(batch.flat.tokens)
            yield batch
        self.tokens_in_use = None


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
