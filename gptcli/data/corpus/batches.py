"""Pretraining batches: random contiguous sequences of the corpus, none of which touches the held-out text."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from gptcli.data.batching import MicroBatcher, epoch_order
from gptcli.errors import UsageError
from gptcli.model.fast.batch import Targets, TextBatch
from gptcli.model.fast.packing import as_indices, merge, pack

_MAX_HELD_OUT_TOKENS = 2**18
_MAX_STRIPES = 128


class TextBatches:
    """The corpus is cut into equal sections (stripes) and the end of each is held out, so validation covers it all."""

    loss_names: ClassVar[tuple[str, ...]] = ("loss",)

    def __init__(
        self, ids: np.ndarray, context: int, val_share: float, batch_size: int, seed: int, opening: Sequence[int] = ()
    ) -> None:
        self.opening = opening
        self.ids, self.context, self.batch_size, self.seed = ids, context, batch_size, seed
        held_out = max(min(int(val_share * len(ids)), _MAX_HELD_OUT_TOKENS), min(context + 1, len(ids) // 10), 2)
        if len(ids) - held_out <= context:
            raise UsageError(
                f"The corpus has only {len(ids):,} tokens: too few for one sequence of {context} and some to hold out. "
                "Add text, or shorten the sequences with --set context=N."
            )
        self.stripes = min(max(held_out // (4 * context), 1), _MAX_STRIPES)
        self.stripe_length = len(ids) // self.stripes
        self.train_length = self.stripe_length - held_out // self.stripes
        # Room is left to shift all sequences by up to a context, so that each epoch cuts the text in new places.
        self.per_stripe = max((self.train_length - context) // context, 1)
        self.slack = self.train_length - self.per_stripe * context
        self.sequences = self.stripes * self.per_stripe

    @property
    def steps_per_epoch(self) -> int:
        return max(self.sequences // self.batch_size, 1)

    def examples_in(self, step: int) -> int:
        return self.batch_size

    def held_out(self) -> list[np.ndarray]:
        starts = range(0, self.stripes * self.stripe_length, self.stripe_length)
        return [self.ids[start + self.train_length : start + self.stripe_length] for start in starts]

    def starts(self, step: int) -> list[int]:
        """Return where each sequence of a step begins. A batch may span two epochs, so that every batch is full."""
        starts = []
        for number in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, index = divmod(number, self.sequences)
            stripe, sequence = divmod(int(epoch_order(self.sequences, self.seed, epoch)[index]), self.per_stripe)
            shift = int(np.random.default_rng([self.seed, epoch, stripe]).integers(self.slack))
            starts.append(stripe * self.stripe_length + shift + sequence * self.context)
        return starts

    def micro_batches(self, step: int, micro_batcher: MicroBatcher) -> list[TextBatch]:
        return [
            self._batch([self.ids[start : start + self.context + 1] for start in starts])
            for starts in micro_batcher.cut(self.starts(step), sizes=[self.context] * self.batch_size)
        ]

    def _batch(self, windows: Sequence[np.ndarray]) -> TextBatch:
        inputs = [opened_with(self.opening, window[:-1]) for window in windows]
        next_tokens = as_indices([window[1:] for window in windows])
        weight = 1 / (self.batch_size * self.context)  # of each token in the step's mean loss
        flat, _indices = pack([merge([sequence]) for sequence in inputs])  # nothing is shared: one sequence to a row
        return TextBatch(flat, Targets(next_tokens, torch.full(next_tokens.shape, weight)))


def opened_with(opening: Sequence[int], window: np.ndarray) -> np.ndarray:
    """Put a model's start-of-text token in place of a window's first token, which is never a target."""
    return np.concatenate([np.array(opening, window.dtype), window[len(opening) :]])
