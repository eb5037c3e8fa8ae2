"""The gradient of one update, summed over micro-batches and processes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gptcli.data.batching import BatchSource, Share
from gptcli.errors import RunError
from gptcli.hardware import Hardware, is_out_of_memory
from gptcli.model.batch import TaskBatch, TextBatch
from gptcli.model.kernels.casts import weights_unchanged
from gptcli.model.language_model import GptcliForCausalLM
from gptcli.model.task_models import TaskModel

log = logging.getLogger(__name__)
Trainable = GptcliForCausalLM | TaskModel
Batches = Sequence[TextBatch | TaskBatch]


@dataclass(frozen=True)
class Outcome:
    """The same in every process."""

    losses: dict[str, float]
    norm: float
    tokens: int
    stop: bool  # some process was told to stop, so the gradient may be incomplete
    save: bool  # some process's clock says that a checkpoint is due


class Gradients:
    """All gradients live in one buffer, with the losses and two flags at its end.

    Processes thus meet once in an update, in one sum, however many micro-batches each had. That is also what lets one
    of them run out of memory and redo its share while the others simply wait.
    """

    def __init__(self, model: Trainable, source: BatchSource, hardware: Hardware, seed: int, budget: int) -> None:
        self.model, self.source, self.hardware, self.seed = model, source, hardware, seed
        self.share = Share(budget, hardware.rank, hardware.processes)
        sizes = [parameter.numel() for parameter in model.parameters()]
        self._buffer = torch.zeros(sum(sizes) + len(model.loss_names) + 3, device=hardware.device)
        self.values, self._losses, self._tally = self._buffer.split([sum(sizes), len(model.loss_names), 3])
        self._views = self.values.split(sizes)
        self._loader = ThreadPoolExecutor(1)
        self._upcoming: dict[tuple[int, Share], Future[Batches]] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        for parameter, view in zip(self.model.parameters(), self._views, strict=True):
            parameter.grad = view.view_as(parameter)
        try:
            yield
        finally:
            self._loader.shutdown(cancel_futures=True)
            self.model.zero_grad(set_to_none=True)

    def compute(
        self,
        step: int,
        loss_scale: float = 1.0,
        wants_stop: Callable[[], bool] = lambda: False,
        wants_save: bool = False,
    ) -> Outcome:
        """Leave `loss_scale` times the update's gradient in `values`."""
        while (tokens := self._accumulate(step, loss_scale, wants_stop)) is None:
            if self.hardware.device.type == "cuda":
                torch.cuda.empty_cache()
        for cell, value in zip(self._tally, (tokens, wants_stop(), wants_save), strict=True):
            cell.fill_(value)
        self.hardware.add_up(self._buffer)
        # The one place in an update where the host waits for the device.
        *losses, all_tokens, stop, save, norm = torch.cat([self._losses, self._tally, self._norm()[None]]).tolist()
        named = dict(zip(self.model.loss_names, losses, strict=True))
        return Outcome(named, norm / loss_scale, round(all_tokens), stop > 0, save > 0)

    def _accumulate(self, step: int, loss_scale: float, wants_stop: Callable[[], bool]) -> int | None:
        """Return the tokens run, or None after running out of memory and shrinking the budget."""
        batches = self._batches(step)
        self._buffer.zero_()
        # Dropout follows from the update's number, so checkpoints need no random state.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, self.share.rank]).generate_state(1)[0]))
        with weights_unchanged(self.hardware.device):
            for batch in batches:
                if wants_stop():
                    break
                try:
                    with self.hardware.autocast():
                        losses = self.model.flat_losses(batch.to(self.hardware.device))  # type: ignore[arg-type]
                    (losses[0] * loss_scale).backward()
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(step, len(batch.flat.tokens))
                    return None
                self._losses += losses.detach()
        return sum(len(batch.flat.tokens) for batch in batches)

    def _batches(self, step: int) -> Batches:
        ready = self._upcoming.get((step, self.share))
        batches = ready.result() if ready else self.source.micro_batches(step, self.share)
        self._upcoming = {(step + 1, self.share): self._loader.submit(self.source.micro_batches, step + 1, self.share)}
        return batches

    def _shrink(self, step: int, failed_tokens: int) -> None:
        if failed_tokens > self.share.micro_batch_tokens or failed_tokens < 2:  # it was one example, going alone
            way_out = (
                "a device with more memory" if self.model.is_gradient_checkpointing else "--gradient-checkpointing"
            )
            raise RunError(
                f"Out of memory at step {step + 1}, on a single example of {failed_tokens:,} tokens. "
                f"Resume with {way_out}, or start a new run with a lower context or max_length."
            )
        self.share = replace(self.share, micro_batch_tokens=failed_tokens // 2)
        log.warning(f"Out of memory: redoing step {step + 1} in micro-batches of {failed_tokens // 2:,} tokens.")

    def _norm(self) -> Tensor:
        if self.values.device.type != "cpu":
            return self.values.norm()
        # On a CPU, norm() adds up in one long fp32 chain on one thread, which is slow and drifts.
        return torch.stack([piece.square().sum() for piece in self.values.split(2**20)]).sum().sqrt()
