"""The one training loop. Pretraining, fine-tuning and every ablation differ only in their batches and their loss."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from gptcli.data.batching import Batch, BatchSource, MicroBatcher
from gptcli.model.fast.lm_loss import weights_unchanged
from gptcli.model.fast.shortcuts import compiled_blocks, sparse_embedding_gradient
from gptcli.model.heads import TaskModel
from gptcli.model.language_model import GptcliForCausalLM
from gptcli.settings import Execution, Training
from gptcli.system.hardware import Hardware, meeting_other_processes
from gptcli.training.optimizer import Optimizer

Trainable = GptcliForCausalLM | TaskModel


@dataclass(frozen=True)
class Update:
    """The result of one optimizer step. It is the same in every process."""

    losses: dict[str, float]
    norm: float  # of the gradient, before it was clipped
    tokens: int
    must_stop: bool  # some process was told to stop, so the weights were left as they were
    must_save: bool  # some process's clock says that a checkpoint is due

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm + self.losses["loss"])


class Trainer:
    micro_batch_tokens: int  # set by `open_trainer`, and lowered after running out of memory
    tokens_in_use: int | None = None  # of the micro-batch that is being worked on

    def __init__(
        self, model: Trainable, source: BatchSource, settings: Training, hardware: Hardware, accelerator: Accelerator
    ) -> None:
        self.model, self.source, self.settings = model, source, settings
        self.hardware, self.accelerator = hardware, accelerator
        self._micro_batches = lru_cache(maxsize=1)(source.micro_batches)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = Optimizer(model, settings, hardware.precision)
        # Accelerate adds the low precision to the first, and fp16's loss scaling to the second.
        self._losses_of, self._scaled_optimizer = accelerator.prepare(_Losses(model), self.optimizer)

    def update(
        self, step: int, lr_factor: float, wants_stop: Callable[[], bool] = lambda: False, wants_save: bool = False
    ) -> Update:
        """Take one optimizer step. With a `lr_factor` of zero, this only leaves the gradient in `grad`."""
        self.optimizer.zero_grad(set_to_none=True)
        torch.manual_seed(self._dropout_seed(step))
        totals: dict[str, Any] = dict.fromkeys([*self.source.loss_names, "tokens"], 0.0)
        batcher = MicroBatcher(self.micro_batch_tokens, self.hardware.rank, self.hardware.processes)

        # Each loss is its micro-batch's part of the whole step's, so losses and gradients add up.
        with weights_unchanged(self.hardware.device), self.accelerator.no_sync(self._losses_of):
            for batch in self._micro_batches(step, batcher):
                if wants_stop():
                    break
                self.tokens_in_use = len(batch.flat.tokens)
                losses = self._losses_of(batch.to(self.hardware.device))  # the model's `forward_flat`
                self.accelerator.backward(losses["loss"] * self.hardware.processes)  # undoes their averaging
                totals["tokens"] += self.tokens_in_use
                for name, loss in losses.items():
                    totals[name] += loss.detach()
        self.tokens_in_use = None
        self._micro_batches(step + 1, batcher)  # prepares the next step while a GPU works on this one
        totals |= {"must_stop": wants_stop(), "must_save": wants_save}  # summed too, so that all processes agree
        totals = self._sum_over_processes(totals)

        norm = self.accelerator.clip_grad_norm_(self.trained, self.settings.clip_norm)
        numbers = torch.stack([*totals.values(), norm]).tolist()  # the only place where the host waits for a GPU
        *values, tokens, stops, saves, norm = numbers
        update = Update(
            dict(zip(self.source.loss_names, values, strict=True)), norm, round(tokens), stops > 0, saves > 0
        )

        # fp16's loss scaler skips a gradient that is not finite by itself, and learns from it.
        if not update.must_stop and (update.is_finite or self.accelerator.scaler):
            self.optimizer.set_lr_factor(lr_factor)
            self._scaled_optimizer.step()
        return update

    def _dropout_seed(self, step: int) -> int:
        """Derive the dropout seed from the step's number, so that checkpoints need no random state."""
        return int(np.random.SeedSequence([self.settings.seed, step, self.hardware.rank]).generate_state(1)[0])

    def _sum_over_processes(self, values: dict[str, Any]) -> dict[str, Tensor]:
        """Sum these values and the gradients. Until here, a process may redo its part while the others wait."""
        for parameter in self.trained:  # see `sparse_embedding_gradient`
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        zero = torch.zeros((), device=self.hardware.device)  # adding to it takes a number to the device, with no wait
        stacked = torch.stack([zero + value for value in values.values()])
        if self.hardware.processes > 1:
            with meeting_other_processes():
                self.accelerator.backward(self._losses_of(None)["loss"])  # outside `no_sync`, so DDP now sums
                stacked = self.accelerator.reduce(stacked, "sum")
        return dict(zip(values, stacked, strict=True))


class _Losses(nn.Module):
    """The wrapper around the model that Accelerate prepares.

    Processes exchange gradients only during a backward pass. Without a batch, this gives a loss of zero to start one.
    """

    def __init__(self, model: Trainable) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch | None) -> dict[str, Tensor]:
        if batch is None:
            return {"loss": 0 * torch.stack([p.sum() for p in self.model.parameters() if p.requires_grad]).sum()}
        return self.model(flat=batch)


@contextmanager
def open_trainer(
    model: Trainable, source: BatchSource, settings: Training, hardware: Hardware, execution: Execution, **options: Any
) -> Iterator[Trainer]:
    """Prepare a model for training. `options` are passed to the Accelerator."""
    hardware.place(model).train()
    # Unless it looks for unused weights, DDP reorders its sums after one step, and a resume would round differently.
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    assert execution.micro_batch_tokens is not None
    with ExitStack() as stack:
        accelerator = stack.enter_context(hardware.accelerator(kwargs_handlers=[ddp], **options))
        trainer = Trainer(model, source, settings, hardware, accelerator)
        trainer.micro_batch_tokens = execution.micro_batch_tokens
        stack.callback(model.zero_grad, set_to_none=True)
        stack.enter_context(sparse_embedding_gradient(model.transformer))
        if execution.compile:
            stack.enter_context(compiled_blocks(model.transformer))
        yield trainer
