"""Recovery during training: checkpoints, stopping and resuming, running out of memory, and divergence."""

import logging
import math
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from gptcli.errors import Interrupted, RunError, UsageError
from gptcli.runs.checkpoints import Checkpoints, Tensors, TrainingState, read_checkpoint
from gptcli.runs.folder import resume_command
from gptcli.settings import Execution
from gptcli.system.interrupts import StopRequest, stopping_at_once
from gptcli.system.memory import is_out_of_memory
from gptcli.training.loop import Trainer, Update

log = logging.getLogger(__name__)

_RECENT_STEPS = 20  # the training loss is their mean
_FIRST_LOSS_SCALE = 2.0**14
_MAX_SKIPS_IN_A_ROW = 20  # enough for fp16's loss scale to fall from its start to 1


def update_within_memory(trainer: Trainer, step: int, lr_factor: float, **requests: Any) -> Update:
    """Take a step. After running out of memory, take it again in smaller micro-batches."""
    while True:
        try:
            return trainer.update(step, lr_factor, **requests)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if (tokens := trainer.tokens_in_use) is None:
            raise RunError(
                f"Out of memory at step {step + 1}: the optimizer's state does not fit beside the model. "
                "Resume with more memory, or take a smaller model, or fine-tune with --lora 8."
            )
        if tokens > trainer.micro_batch_tokens or tokens < 2:  # it was one example, going alone
            hint = "more memory" if trainer.model.is_activation_checkpointing else "--gradient-checkpointing"
            raise RunError(
                f"Out of memory at step {step + 1}, on a single example of {tokens:,} tokens. "
                f"Resume with {hint}, or start a new run with a lower context or max_length."
            )
        trainer.micro_batch_tokens = tokens // 2
        log.warning(f"Out of memory: redoing step {step + 1} in micro-batches of {tokens // 2:,} tokens.")
        torch.cuda.empty_cache()


class Recovery:
    """Tracks a run's state, saves its checkpoints, and resumes from the newest one."""

    def __init__(self, trainer: Trainer, execution: Execution, folder: Path, steps: int) -> None:
        self.trainer, self.model, self.hardware = trainer, trainer.model, trainer.hardware
        self.execution, self.steps = execution, steps
        self.checkpoints = Checkpoints(folder / "checkpoints")
        self.state, self.skips_in_a_row = TrainingState(), 0
        self._best: Tensors = {}
        self._resume()
        self._first_step = self._saved_step = self.state.step
        self._saved_at = time.monotonic()

    def update(self, lr_factor: float, stop: StopRequest) -> Update:
        """Take the next step and count it, or save and stop if a signal has come."""
        began = time.perf_counter()
        is_due = time.monotonic() - self._saved_at > 60 * self.execution.save_minutes
        requests = {"wants_stop": lambda: bool(stop.signal_number), "wants_save": is_due}
        # Compiling can wait for ever on a helper that the same signal has ended, and nothing is there to save yet.
        is_compiling = self.execution.compile and self.state.step == self._first_step
        with stopping_at_once() if is_compiling else nullcontext():
            update = update_within_memory(self.trainer, self.state.step, lr_factor, **requests)
        if update.must_stop:
            self._stop(stop)
        self._count(update, time.perf_counter() - began)
        return update

    def check_and_save(self, update: Update) -> None:
        step = self.state.step
        is_overflow = self.hardware.precision == "fp16" and math.isfinite(update.losses["loss"])
        ends_badly = self.skips_in_a_row and step == self.steps and not is_overflow
        if ends_badly or self.skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            since = step - self.skips_in_a_row + 1
            raise self._diverged(f"The loss or its gradient has been non-finite since step {since}, and still is")
        if update.must_save or (self.execution.save_every and step % self.execution.save_every == 0):
            self._save()

    def finish(self, stop: StopRequest) -> None:
        """Save a last checkpoint, and load the best weights into the model if any were kept."""
        self._save()  # scoring comes next, and may be long
        if any(self.hardware.gather(bool(stop.signal_number))):
            self._stop(stop)
        if self._best:
            self.model.load_state_dict(self._best, strict=False)
        self.require_finite_weights()
        self.model.eval()

    def keep_if_best(self, score: float) -> None:
        if self.state.best_score is None or score > self.state.best_score:
            self.state.best_score, self.state.best_step = score, self.state.step
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.own_weights().items()}

    def require_finite_weights(self) -> None:
        if not torch.stack([parameter.detach().sum() for parameter in self.trainer.trained]).isfinite().all():
            raise self._diverged("The weights are not finite")

    def _count(self, update: Update, seconds: float) -> None:
        state = self.state
        if update.is_finite:
            state.recent_losses = [*state.recent_losses, update.losses["loss"]][-_RECENT_STEPS:]
            self.skips_in_a_row = 0
        else:
            state.skipped_updates += 1
            self.skips_in_a_row += 1
        if state.step > self._first_step:
            state.timed_seconds += seconds
            state.timed_tokens += update.tokens
            state.timed_examples += self.trainer.source.examples_in(state.step)
        state.step += 1
        state.tokens += update.tokens

    def _diverged(self, what: str) -> RunError:
        return RunError(
            f"{what} at step {self.state.step}. These weights were not saved. "
            "Start again with a lower --lr or a longer warm-up (and --overwrite), or try --precision fp32."
        )

    def _resume(self) -> None:
        if path := self.hardware.on_main(self.checkpoints.newest_intact):
            self.state, parts = read_checkpoint(path)
            _require_same_shapes(parts["model"], self.model.own_weights(), path)
            self.model.load_state_dict(parts["model"], strict=False)  # a LoRA's base is not in it
            self.trainer.optimizer.load(parts.get("optimizer", {}))
            self._best = {name: tensor.clone() for name, tensor in parts.get("best", {}).items()}
            log.info(f"Resuming from step {self.state.step:,} of {self.steps:,}.")
        if scaler := self.trainer.accelerator.scaler:
            scale = _FIRST_LOSS_SCALE if self.state.loss_scale == 1 else self.state.loss_scale
            saved = {"scale": scale, "_growth_tracker": self.state.updates_at_scale}
            scaler.load_state_dict(scaler.state_dict() | saved)

    def _save(self) -> None:
        state = self.state
        if state.step == self._saved_step or self.skips_in_a_row:  # do not push out a healthy checkpoint
            return
        self.require_finite_weights()
        parts = {"model": self.model.own_weights()}
        if state.step < self.steps:
            parts["optimizer"] = self.trainer.optimizer.tensors()
        if self._best:
            parts["best"] = self._best
        if scaler := self.trainer.accelerator.scaler:
            state.loss_scale, state.updates_at_scale = scaler.get_scale(), scaler.state_dict()["_growth_tracker"]
        self.hardware.on_main(lambda: self.checkpoints.save(state, parts))
        self._saved_step, self._saved_at = state.step, time.monotonic()

    def _stop(self, stop: StopRequest) -> None:
        self._save()
        hint = f"Go on with the same command, or with: {resume_command(self.checkpoints.folder.parent)}"
        message = f"Stopped, with step {self._saved_step:,} of {self.steps:,} saved. {hint}"
        raise Interrupted(message, stop.signal_number or signal.SIGTERM)


def _require_same_shapes(saved: Tensors, expected: Tensors, path: Path) -> None:
    for name in sorted(saved.keys() | expected.keys()):
        if name not in saved or name not in expected or saved[name].shape != expected[name].shape:
            raise UsageError(
                f"The checkpoint {path} does not match the model that this code builds: {name} differs. "
                "Undo the change to the model's code, or start a new run with another --out."
            )
