"""A run from claiming its folder to finishing it, in step across processes."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from gptcli.data.batching import BatchSource
from gptcli.hardware import Hardware
from gptcli.results import Result
from gptcli.settings import Execution, Training
from gptcli.training.checkpoints import Checkpoints, TrainingState
from gptcli.training.gradients import Gradients, Trainable
from gptcli.training.logbook import check_trackers
from gptcli.training.loop import AfterUpdate, Loop
from gptcli.training.memory import fitting_tokens
from gptcli.training.optimizer import Optimizer, peak_rate, warmup_steps
from gptcli.training.run_folder import RunFolder, locked

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)


class Run:
    def __init__(self, folder: RunFolder, execution: Execution, hardware: Hardware) -> None:
        self.folder, self.execution, self.hardware = folder, execution, hardware

    def write(self, write: Callable[[Path], object], subfolder: str | None = None) -> None:
        self.hardware.on_main(lambda: self.folder.add_files(write, subfolder))

    def train(
        self, model: Trainable, source: BatchSource, settings: Training, after_update: AfterUpdate, **facts: Any
    ) -> TrainingState:
        """Record the run with `facts`, and train it to its end."""
        hardware = self.hardware
        hardware.place(model)
        if self.execution.gradient_checkpointing:
            model.transformer.gradient_checkpointing = True
        if self.execution.compile:
            model.transformer.compile_blocks()
        budget, threads = self._budget(model), self._setting("threads") or torch.get_num_threads()
        torch.set_num_threads(threads)
        gradients = Gradients(model, source, hardware, settings.seed, budget)
        execution = self.execution.model_dump() | {"micro_batch_tokens": budget, "threads": threads}
        with gradients.attached():
            steps = self.folder.record.get("steps") or _plan_steps(gradients, settings)
            hardware.on_main(
                lambda: self.folder.start(**facts, steps=steps, execution=execution, hardware=hardware.describe())
            )
            processes = f", {hardware.processes} processes" if hardware.processes > 1 else ""
            log.info(
                f"Training for {steps:,} updates of {settings.batch_size} "
                f"({steps / source.steps_per_epoch:.2f} epochs) at rate {peak_rate(settings, steps):.3g}, "
                f"on {hardware.device.type} in {hardware.precision}{processes}."
            )
            if warmup_steps(settings, steps) > steps:
                log.warning("The run ends before its warm-up does. Shorten that with --set warmup=0.1.")

            def note_budget_then_after_update(loop: Loop) -> dict[str, float]:
                if hardware.is_main and gradients.share.micro_batch_tokens != execution["micro_batch_tokens"]:
                    execution["micro_batch_tokens"] = gradients.share.micro_batch_tokens
                    self.folder.update(execution=execution)
                return after_update(loop)

            return Loop(gradients, settings, self.execution, self.folder.path, steps).run(note_budget_then_after_update)

    def complete(self, kind: type[R], work: Callable[[], R]) -> R:
        """Return the stored result of a finished run, or do the work and store its result."""
        if self.folder.result is not None:
            log.info(f"The run in {self.folder.path} is already finished.")
            return kind.model_validate(self.folder.result | {"out": str(self.folder.path)})
        result = work()
        if self.hardware.device.type == "cuda":
            self.folder.record["peak_gpu_bytes"] = torch.cuda.max_memory_allocated(self.hardware.device)
        self.hardware.on_main(lambda: self.folder.finish(result.as_json()))
        return result

    def _budget(self, model: Trainable) -> int:
        fitting = min(self.hardware.gather(fitting_tokens(model, self.hardware, self.execution.gradient_checkpointing)))
        return self._setting("micro_batch_tokens") or fitting

    def _setting(self, key: str) -> int | None:
        """Return what was asked for, or else what the run used before on such hardware, which makes a resume exact."""
        record = self.folder.record
        is_alike = record.get("hardware") == self.hardware.describe()
        return getattr(self.execution, key) or (record["execution"][key] if is_alike else None)


@contextmanager
def open_run(
    out: Path, identity: dict[str, Any], execution: Execution, hardware: Hardware, overwrite: bool
) -> Iterator[Run]:
    check_trackers(execution.tracker)
    with ExitStack() as stack:

        def claim() -> RunFolder:
            stack.enter_context(locked(out))
            return RunFolder(out, identity, overwrite)

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        run = Run(hardware.on_main(claim), execution, hardware)
        yield run
        if hardware.is_main and run.folder.result is not None:
            Checkpoints(out / "checkpoints").clear()


def _plan_steps(gradients: Gradients, settings: Training) -> int:
    lengths = [settings.steps] if settings.steps else []
    if settings.epochs:
        lengths.append(math.ceil(settings.epochs * gradients.source.steps_per_epoch))
    if minutes := getattr(settings, "minutes", None):
        seconds = _time_an_update(gradients, settings, patience_seconds=min(0.015 * 60 * minutes, 30))
        lengths.append(max(int(60 * minutes / seconds), 1))
        log.info(f"An update takes {seconds:.3f} s, so {minutes:g} minutes are {lengths[-1]:,} updates.")
    return min(lengths)


def _time_an_update(gradients: Gradients, settings: Training, patience_seconds: float) -> float:
    """Time real updates at a rate of zero, which leaves the weights as they are."""
    optimizer, times = Optimizer(gradients.model, settings, gradients.hardware.precision), list[float]()
    gradients.model.train()
    while gradients.hardware.on_main(lambda: len(times) < 3 or sum(times[1:]) < patience_seconds):
        began = time.perf_counter()
        gradients.compute(len(times))
        gradients.values.nan_to_num_()
        optimizer.step(0.0)
        times.append(time.perf_counter() - began)
    return gradients.hardware.on_main(lambda: statistics.mean(times[len(times) // 2 :]))  # the first ones warm up
