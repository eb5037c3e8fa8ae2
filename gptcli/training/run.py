"""The life of a training run: lock its folder, train, log, and save, with all processes in step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import torch

from gptcli.data.batching import BatchSource
from gptcli.data.tasks.recipe import Task
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.results import FinetuneResult, PretrainResult
from gptcli.runs.checkpoints import Checkpoints, TrainingState
from gptcli.runs.examples import SEEN_FILE, write_seen
from gptcli.runs.folder import RunFolder, locked
from gptcli.runs.metrics_log import check_trackers, draw_losses, open_log, read_log
from gptcli.runs.models import KEPT_START, StoredModel
from gptcli.runs.record import Identity, RunInputs
from gptcli.runs.saving import model_card, save_all_but_weights, save_model
from gptcli.runs.start import refuse_writing_over
from gptcli.scoring.precision import settle_for_training
from gptcli.settings import MAX_STEPS, Execution, Training
from gptcli.system import progress
from gptcli.system.files import replacing
from gptcli.system.hardware import Hardware, deterministic_kernels
from gptcli.system.interrupts import stopping_on_request
from gptcli.training.agreement import require_kernels_to_match_formulas
from gptcli.training.cost import time_an_update, tokens_per_pass
from gptcli.training.loop import Trainable, Trainer, open_trainer
from gptcli.training.recovery import Recovery
from gptcli.training.schedule import format_learning_rates, length_in_steps, rate_factor, warmup_steps

log = logging.getLogger(__name__)
R = TypeVar("R", PretrainResult, FinetuneResult)

# Samples and plots during a run take at most this fraction of its time, and come at most this often.
_SHARE_FOR_SHOWING, _SECONDS_BETWEEN_SHOWING = 0.015, 60


@dataclass(frozen=True)
class Plan:
    """A run whose inputs are found and checked, before any slow step."""

    settings: Training
    execution: Execution
    hardware: Hardware
    start: StoredModel | None  # its base model
    title = ""  # of its loss plot

    @property
    def identity(self) -> Identity:
        raise NotImplementedError

    def write_inputs(self, folder: Path) -> None:
        """Write what the run's folder records of its data: at least the rows that its base model has seen."""
        if self.start and (seen := self.start.seen_rows()):
            write_seen(seen, folder / SEEN_FILE)


@dataclass(frozen=True)
class Step:
    """What a job receives after each optimizer step."""

    number: int
    is_time_to_show: bool  # by the clock, and in the main process alone
    scores: dict[str, float] = field(default_factory=dict)  # the job may add some, for the log


class Run:
    # Set by `train`.
    model: Trainable
    tokenizer: Tokenizer
    steps: int
    state: TrainingState
    recovery: Recovery

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self.plan, self.folder, self.hardware = plan, folder, plan.hardware
        self.shown_scores: list[dict[str, Any]] = []  # drawn, but not logged, as the clock chose their steps

    def stored_result(self, kind: type[R]) -> R | None:
        if (stored := self.folder.record.result) is None:
            return None
        log.info(f"The run in {self.folder.path} is already finished.")
        if self.folder.record.is_from_other_code:
            log.warning("Other code made it: an edit, or another version. To run it again with this, add --overwrite.")
        return kind.model_validate(stored | {"out": str(self.folder.path)})

    def place(self, model: Trainable) -> None:
        """Move the model to the device, and choose its precision. A resume keeps what `auto` chose."""
        require_kernels_to_match_formulas(model.config, self.hardware)
        record = self.folder.record
        chosen_on = record.hardware if record.execution.precision == "auto" else {}
        settle_for_training(self.hardware.place(model).transformer, self.hardware, chosen_on)

    def begin(self, inputs: RunInputs, task: Task | None = None) -> None:
        """Record the run and its inputs, in place of any run that it overwrites. From here on, it can be resumed."""
        start, folder = self.plan.start, self.folder
        execution = folder.record.execution if folder.record.steps else self.plan.execution
        self.hardware.on_main(lambda: folder.start(inputs=inputs, task=task, execution=execution))
        if start and start.unfinished:
            self.write(start.keep_copy, KEPT_START)
        self.write(self.plan.write_inputs)

    def train(
        self, model: Trainable, tokenizer: Tokenizer, source: BatchSource, inputs: RunInputs | None = None
    ) -> Iterator[Step]:
        """Train from the newest checkpoint to the end. With `inputs`, call `begin` once the run's length is checked."""
        self.model, self.tokenizer = model, tokenizer
        execution = self._choose_execution()
        trackers = {"log_with": execution.tracker or None, "project_dir": str(self.folder.path / "trackers")}
        with open_trainer(model, source, self.plan.settings, self.hardware, execution, **trackers) as trainer:
            self.steps = self.folder.record.steps or _plan_steps(trainer)
            if inputs:
                self.begin(inputs)
            self._record_start(trainer, execution=execution)
            self.recovery = Recovery(trainer, execution, self.folder.path, self.steps)
            self.state = self.recovery.state
            yield from self._steps(trainer)
        self.hardware.on_main(lambda: self.folder.update(training_seconds=self.state.timed_seconds))

    def _steps(self, trainer: Trainer) -> Iterator[Step]:
        settings, state, recovery = self.plan.settings, self.state, self.recovery
        show_at = monotonic() + _SECONDS_BETWEEN_SHOWING
        with (
            stopping_on_request() as stop,
            open_log(self.folder.path, state.step, trainer.accelerator) as write_log,
            progress.track("Training", self.steps, state.step) as advance,
        ):
            while state.step < self.steps:
                factor = rate_factor(settings, state.step, self.steps)
                update = recovery.update(factor, stop)  # `Trainer.update` in loop.py, with its safeguards
                self._record_micro_batch_tokens(trainer.micro_batch_tokens)

                now, is_last = monotonic(), state.step == self.steps
                step = Step(state.step, is_time_to_show=self.hardware.is_main and now >= show_at and not is_last)
                yield step  # the job's turn
                if step.is_time_to_show:
                    with suppress(OSError), replacing(self.folder.path / "loss.png") as scratch:
                        self._draw_losses(scratch)
                    show_at = monotonic() + max((monotonic() - now) / _SHARE_FOR_SHOWING, _SECONDS_BETWEEN_SHOWING)

                if is_last or state.step % self.plan.execution.log_every == 0 or step.scores or not update.is_finite:
                    figures = {"lr": factor * settings.lr, "grad_norm": update.norm, "tokens": state.tokens}
                    figures["skipped_updates"] = state.skipped_updates
                    write_log(state.step, update.losses | figures | step.scores)
                recovery.check_and_save(update)
                advance(state.step, state.format_progress(self.steps))
            recovery.finish(stop)

    def finish(self, result: R, write_scores: Callable[[Path], None]) -> R:
        """Store the model, its curve, card and scores, and last the result, which marks the run as finished."""
        settings, device = self.plan.settings, self.hardware.device
        if self.plan.execution.save_weights:
            self.write(self.save_model)
        self.write(write_scores)
        self.write(lambda folder: self._draw_losses(folder / "loss.png"))
        record = self.folder.record.model_copy(update={"result": result.as_json()})
        card = model_card(
            self.model.config, record, settings=settings, rates=format_learning_rates(settings, self.steps)
        )
        self.write(lambda folder: (folder / "README.md").write_text(card, encoding="utf-8"))
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        facts = {"status": "finished", "result": result.as_json(), "peak_gpu_bytes": peak}
        self.hardware.on_main(lambda: self.folder.update(**facts))
        return result

    def write(self, write: Callable[[Path], object], subfolder: str | None = None) -> None:
        self.hardware.on_main(lambda: self.folder.add_files(write, subfolder))

    def save_model(self, folder: Path) -> None:
        save_model(self.model, self.tokenizer, folder, self._max_length)

    @property
    def _max_length(self) -> int:
        return getattr(self.plan.settings, "max_length", self.model.config.n_positions)

    def _draw_losses(self, path: Path) -> None:
        draw_losses(read_log(self.folder.path) + self.shown_scores, self.plan.title, path)

    def _choose_execution(self) -> Execution:
        """Fill in the execution settings. A resume on the same hardware reuses the earlier ones, to be exact."""
        asked, record, hardware = self.plan.execution, self.folder.record, self.hardware
        before = record.execution if record.hardware == hardware.describe() else Execution()
        if asked.gradient_checkpointing:
            self.model.activation_checkpointing_enable()
        most = min(hardware.gather(tokens_per_pass(self.model, hardware)))
        tokens = asked.micro_batch_tokens or before.micro_batch_tokens or most
        threads = asked.threads or before.threads or torch.get_num_threads()
        torch.set_num_threads(threads)
        return Execution(**dict(asked) | {"micro_batch_tokens": tokens, "threads": threads})

    def _record_start(self, trainer: Trainer, **facts: Any) -> None:
        settings, hardware = self.plan.settings, self.hardware
        facts |= {"steps": self.steps, "hardware": hardware.describe()}
        hardware.on_main(lambda: self.folder.update(**facts, tokenizer_fingerprint=self.tokenizer.fingerprint))
        # With these files, a checkpoint is a usable model.
        self.write(lambda folder: save_all_but_weights(self.model, self.tokenizer, folder, self._max_length))
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings}
        trainer.accelerator.init_trackers("gptcli", plain)

        processes = f", {hardware.processes} processes" if hardware.processes > 1 else ""
        epochs = self.steps / trainer.source.steps_per_epoch
        log.info(
            f"Training for {self.steps:,} steps with batch size {settings.batch_size} ({epochs:.2f} epochs) "
            f"at {format_learning_rates(settings, self.steps)}, "
            f"on {hardware.device.type} in {hardware.precision}{processes}."
        )
        if warmup_steps(settings, self.steps) > self.steps:
            log.warning("The run ends before its warm-up does. Shorten that with --set warmup=0.1.")

    def _record_micro_batch_tokens(self, tokens: int) -> None:
        """Record the micro-batch size, which running out of memory may have lowered."""
        execution = self.folder.record.execution
        if self.hardware.is_main and tokens != execution.micro_batch_tokens:
            self.folder.update(execution=execution.model_copy(update={"micro_batch_tokens": tokens}))


@contextmanager
def open_run(plan: Plan, out: Path, overwrite: bool) -> Iterator[Run]:
    if plan.start:
        refuse_writing_over(plan.start, out)
    check_trackers(plan.execution.tracker)
    identity = plan.identity
    with ExitStack() as stack:
        plan.hardware.on_main(lambda: stack.enter_context(locked(out)))
        run = Run(plan, plan.hardware.on_main(lambda: RunFolder(out, identity, overwrite)))
        if plan.execution.deterministic:
            stack.enter_context(deterministic_kernels())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield run
        if plan.hardware.is_main and run.folder.record.result is not None:
            Checkpoints(out / "checkpoints").clear()


def _plan_steps(trainer: Trainer) -> int:
    settings = trainer.settings
    steps = length_in_steps(settings, trainer.source.steps_per_epoch)
    if minutes := getattr(settings, "minutes", None):
        seconds = time_an_update(trainer, patience_seconds=min(0.015 * 60 * minutes, 30))
        in_time = max(int(60 * minutes / seconds), 1)
        log.info(f"A step takes {seconds:.3f} s, so {minutes:g} minutes are {in_time:,} steps.")
        steps = min(steps, in_time)
    if steps > MAX_STEPS:
        raise UsageError(f"That is more than the limit of {MAX_STEPS:,} steps. Shorten the run.")
    return steps
