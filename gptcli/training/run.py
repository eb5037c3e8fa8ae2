"""A run from claiming its folder to finishing it, in step across processes."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from gptcli.data.batching import BatchSource
from gptcli.errors import RunError, UsageError
from gptcli.results import Result
from gptcli.runs.checkpoints import Checkpoints, TrainingState
from gptcli.runs.folder import RunFolder, locked
from gptcli.runs.logbook import check_trackers
from gptcli.runs.models import KEPT_START, StoredModel
from gptcli.runs.record import Identity
from gptcli.settings import MOST_STEPS, Execution, Training
from gptcli.system.files import replacing
from gptcli.system.hardware import Hardware, deterministic_kernels
from gptcli.training.cost import fitting_tokens, time_an_update
from gptcli.training.loop import AfterUpdate, Loop
from gptcli.training.schedule import rates_in_words, warmup_steps
from gptcli.training.updates import Trainable, Updates, open_updates
from gptcli.training.watching import NowAndThen

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Hooks:
    """What differs between pretraining and fine-tuning, besides the model and its batches."""

    after_update: AfterUpdate
    write_all_but_weights: Callable[[Path], None]
    draw_losses: Callable[[Path], None]
    show_progress: Callable[[int], None] = lambda step: None  # in the main process alone


class Run:
    def __init__(self, folder: RunFolder, execution: Execution, hardware: Hardware) -> None:
        self.folder, self.execution, self.hardware = folder, execution, hardware

    def write(self, write: Callable[[Path], object], subfolder: str | None = None) -> None:
        self.hardware.on_main(lambda: self.folder.add_files(write, subfolder))

    def train(
        self,
        model: Trainable,
        source: BatchSource,
        settings: Training,
        hooks: Hooks,
        start: StoredModel | None,
        **facts: Any,
    ) -> TrainingState:
        """Record the run with `facts`, and train it to its end. `start` is the model that it begins from."""
        hardware = self.hardware
        if self.execution.gradient_checkpointing:
            model.activation_checkpointing_enable()
        budget, threads = self._budget(hardware.place(model)), self._setting("threads") or torch.get_num_threads()
        torch.set_num_threads(threads)
        execution = Execution(**dict(self.execution) | {"micro_batch_tokens": budget, "threads": threads})
        trackers = {"log_with": execution.tracker or None, "project_dir": str(self.folder.path / "trackers")}
        with open_updates(model, source, settings, hardware, budget, **trackers) as updates:
            updates.compile = execution.compile
            steps = self.folder.record.steps or _plan_steps(updates)
            facts |= {"steps": steps, "execution": execution, "hardware": hardware.describe()}
            hardware.on_main(lambda: self.folder.start(**facts))
            if start and start.unfinished:
                self.write(start.keep_copy, KEPT_START)
            self.write(hooks.write_all_but_weights)  # with these, a checkpoint is a usable model
            plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings}
            updates.accelerator.init_trackers("gptcli", plain)
            _announce(updates, steps)

            def look(step: int) -> None:
                with suppress(RuntimeError, RunError):  # such as weights that diverge, which the loop reports
                    hooks.show_progress(step)
                model.train()
                with suppress(OSError), replacing(self.folder.path / "loss.png") as scratch:
                    hooks.draw_losses(scratch)

            watch = NowAndThen(look)

            def after_update(loop: Loop) -> dict[str, float]:
                budget = updates.share.micro_batch_tokens
                if hardware.is_main and budget != self.folder.record.execution.micro_batch_tokens:
                    self.folder.update(execution=execution.model_copy(update={"micro_batch_tokens": budget}))
                if hardware.is_main and loop.state.step < steps:
                    watch(loop.state.step)
                return hooks.after_update(loop)

            state = Loop(updates, self.execution, self.folder.path, steps).run(after_update)
        hardware.on_main(lambda: self.folder.update(training_seconds=state.timed_seconds))
        return state

    def complete(self, kind: type[R], work: Callable[[], R]) -> R:
        """Return the stored result of a finished run, or do the work and store its result."""
        if (stored := self.folder.record.result) is not None:
            log.info(f"The run in {self.folder.path} is already finished.")
            return kind.model_validate(stored | {"out": str(self.folder.path)})
        result, device = work(), self.hardware.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        self.hardware.on_main(
            lambda: self.folder.update(status="finished", result=result.as_json(), peak_gpu_bytes=peak)
        )
        return result

    def _budget(self, model: Trainable) -> int:
        fitting = min(self.hardware.gather(fitting_tokens(model, self.hardware, self.execution.gradient_checkpointing)))
        return self._setting("micro_batch_tokens") or fitting

    def _setting(self, key: str) -> int | None:
        """Return what was asked for, or else what the run used before on such hardware, which makes a resume exact."""
        record = self.folder.record
        is_alike = record.hardware == self.hardware.describe()
        return getattr(self.execution, key) or (getattr(record.execution, key) if is_alike else None)


@contextmanager
def open_run(out: Path, identity: Identity, execution: Execution, hardware: Hardware, overwrite: bool) -> Iterator[Run]:
    check_trackers(execution.tracker)
    with ExitStack() as stack:

        def claim() -> RunFolder:
            stack.enter_context(locked(out))
            return RunFolder(out, identity, overwrite)

        if execution.deterministic:
            stack.enter_context(deterministic_kernels())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        run = Run(hardware.on_main(claim), execution, hardware)
        yield run
        if hardware.is_main and run.folder.record.result is not None:
            Checkpoints(out / "checkpoints").clear()


def _announce(updates: Updates, steps: int) -> None:
    settings, hardware = updates.settings, updates.hardware
    processes = f", {hardware.processes} processes" if hardware.processes > 1 else ""
    epochs = steps / updates.source.steps_per_epoch
    log.info(
        f"Training for {steps:,} updates of {settings.batch_size} ({epochs:.2f} epochs) "
        f"at {rates_in_words(settings, steps)}, on {hardware.device.type} in {hardware.precision}{processes}."
    )
    if warmup_steps(settings, steps) > steps:
        log.warning("The run ends before its warm-up does. Shorten that with --set warmup=0.1.")


def _plan_steps(updates: Updates) -> int:
    settings = updates.settings
    lengths = [settings.steps] if settings.steps else []
    if settings.epochs:
        lengths.append(math.ceil(settings.epochs * updates.source.steps_per_epoch))
    if minutes := getattr(settings, "minutes", None):
        seconds = time_an_update(updates, patience_seconds=min(0.015 * 60 * minutes, 30))
        lengths.append(max(int(60 * minutes / seconds), 1))
        log.info(f"An update takes {seconds:.3f} s, so {minutes:g} minutes are {lengths[-1]:,} updates.")
    if min(lengths) > MOST_STEPS:
        raise UsageError(f"That is {min(lengths):,} updates, and the limit is {MOST_STEPS:,}. Shorten the run.")
    return min(lengths)
