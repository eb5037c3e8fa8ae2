"""One update, on Accelerate: the gradient over all micro-batches and processes, its clipping, and the step."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from gptcli.data.batching import Batch, BatchSource, Share
from gptcli.errors import RunError
from gptcli.model.fast.lm_loss import weights_unchanged
from gptcli.model.heads import TaskModel
from gptcli.model.language_model import GptcliForCausalLM
from gptcli.runs.checkpoints import Tensors, TrainingState
from gptcli.settings import Training
from gptcli.system.hardware import Hardware, meeting_other_processes
from gptcli.system.memory import is_out_of_memory
from gptcli.training.optimizer import Optimizer

log = logging.getLogger(__name__)
Trainable = GptcliForCausalLM | TaskModel
_FIRST_LOSS_SCALE = 2.0**14


@dataclass(frozen=True)
class Outcome:
    """The same in every process."""

    losses: dict[str, float]
    norm: float  # of the gradient, before it was clipped
    tokens: int
    stop: bool  # some process was told to stop, so the gradient may be incomplete
    save: bool  # some process's clock says that a checkpoint is due

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm + self.losses["loss"])


class _Losses(nn.Module):
    """What Accelerate wraps. Without a batch, it gives a loss of zero in which every weight has a part."""

    def __init__(self, model: Trainable) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch | None) -> dict[str, Tensor]:
        if batch is None:
            return {"loss": 0 * torch.stack([p.sum() for p in self.model.parameters() if p.requires_grad]).sum()}
        return self.model(flat=batch)


class Updates:
    """Every micro-batch runs under `no_sync`, and one empty pass then has DDP sum the gradients.

    So a process may have no micro-batch, or run out of memory and redo its own, while the others simply wait.
    """

    def __init__(
        self, model: Trainable, source: BatchSource, settings: Training, hardware: Hardware, accelerator: Accelerator
    ) -> None:
        self.model, self.source, self.settings = model, source, settings
        self.hardware, self.accelerator = hardware, accelerator
        self.share = Share(2**62, hardware.rank, hardware.processes)
        self.compile = False
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = Optimizer(model, settings, hardware.precision)
        self._losses, self._optimizer = accelerator.prepare(_Losses(model), self.optimizer)
        self._loader = ThreadPoolExecutor(1)
        self._upcoming: dict[tuple[int, Share], Future[Sequence[Batch]]] = {}

    def compute(self, step: int, wants_stop: Callable[[], bool] = lambda: False, wants_save: bool = False) -> Outcome:
        """Leave the update's clipped gradient in the weights' `grad`."""
        while (tally := self._accumulate(step, wants_stop)) is None:
            if self.hardware.device.type == "cuda":
                torch.cuda.empty_cache()
        tally[-2:] = torch.tensor([wants_stop(), wants_save])
        if self.hardware.processes > 1:
            with meeting_other_processes():
                self.accelerator.backward(self._losses(None)["loss"])
                tally = self.accelerator.reduce(tally, "sum")
        norm = self.accelerator.clip_grad_norm_(self.trained, self.settings.clip_norm)
        *losses, tokens, stop, save = tally.tolist()
        named = dict(zip(self.source.loss_names, losses, strict=True))
        return Outcome(named, float(norm), round(tokens), stop > 0, save > 0)

    def apply(self, outcome: Outcome, rate_factor: float) -> None:
        """Move the weights, unless the gradient is not finite. A loss scaler skips that itself, and learns from it."""
        if outcome.is_finite or self.accelerator.scaler:
            self.optimizer.set_rate(rate_factor)
            self._optimizer.step()

    def state(self, state: TrainingState) -> Tensors:
        """Return the optimizer's state, and note the loss scaler's in `state`."""
        scaler = self.accelerator.scaler.state_dict() if self.accelerator.scaler else {}
        state.loss_scale, state.updates_at_scale = scaler.get("scale", 1.0), scaler.get("_growth_tracker", 0)
        return self.optimizer.tensors()

    def restore(self, state: TrainingState, optimizer: Tensors) -> None:
        self.optimizer.load(optimizer)
        if scaler := self.accelerator.scaler:
            scale = _FIRST_LOSS_SCALE if state.loss_scale == 1 else state.loss_scale
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": state.updates_at_scale})

    def _accumulate(self, step: int, wants_stop: Callable[[], bool]) -> Tensor | None:
        """Return the losses, the tokens and room for two flags. After running out of memory, return None."""
        batches, device = self._batches(step), self.hardware.device
        self._optimizer.zero_grad(set_to_none=True)  # the first gradient then needs neither zeros nor a sum
        tally = torch.zeros(len(self.source.loss_names) + 3, device=device)
        # Dropout follows from the update's number, so checkpoints need no random state.
        torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, step, self.share.rank]).generate_state(1)[0]))
        with weights_unchanged(device), self.accelerator.no_sync(self._losses):
            for batch in batches:
                if wants_stop():
                    break
                try:
                    losses = self._losses(replace(batch, flat=replace(batch.flat, compile=self.compile)).to(device))
                    self.accelerator.backward(losses["loss"] * self.hardware.processes)  # DDP takes the mean
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._shrink(step, len(batch.flat.tokens))
                    return None
                tally[:-3] += torch.stack([losses[name].detach() for name in self.source.loss_names])
                tally[-3] += len(batch.flat.tokens)
        for parameter in self.trained:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return tally

    def _batches(self, step: int) -> Sequence[Batch]:
        ready = self._upcoming.get((step, self.share))
        batches = ready.result() if ready else self.source.micro_batches(step, self.share)
        self._upcoming = {(step + 1, self.share): self._loader.submit(self.source.micro_batches, step + 1, self.share)}
        return batches

    def _shrink(self, step: int, failed_tokens: int) -> None:
        if failed_tokens > self.share.micro_batch_tokens or failed_tokens < 2:  # it was one example, going alone
            way_out = "more memory" if self.model.is_gradient_checkpointing else "--gradient-checkpointing"
            raise RunError(
                f"Out of memory at step {step + 1}, on a single example of {failed_tokens:,} tokens. "
                f"Resume with {way_out}, or start a new run with a lower context or max_length."
            )
        self.share = replace(self.share, micro_batch_tokens=failed_tokens // 2)
        log.warning(f"Out of memory: redoing step {step + 1} in micro-batches of {failed_tokens // 2:,} tokens.")


@contextmanager
def open_updates(
    model: Trainable, source: BatchSource, settings: Training, hardware: Hardware, budget: int, **options: Any
) -> Iterator[Updates]:
    """Ready a model for training, in micro-batches of `budget` tokens. `options` are the Accelerator's."""
    hardware.place(model).train()
    # Unless it looks for unused weights, DDP regroups its sums after one update, and a resume would round differently.
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    with hardware.accelerator(kwargs_handlers=[ddp], **options) as accelerator:
        updates = Updates(model, source, settings, hardware, accelerator)
        updates.share = replace(updates.share, micro_batch_tokens=budget)
        embeddings: Any = model.get_input_embeddings()
        is_tied = model.transformer.output_layer().weight is embeddings.weight
        embeddings.sparse = is_tied and hardware.device.type == "cpu"  # a few rows are added, not a whole table
        try:
            with updates._loader:
                yield updates
        finally:
            embeddings.sparse = False
            model.zero_grad(set_to_none=True)
