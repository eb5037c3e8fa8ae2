"""A run from claiming its folder to finishing it, in step across processes."""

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
from gptcli.runs.folder import RunFolder, locked
from gptcli.runs.logbook import check_trackers, draw_losses, open_log, read_log
from gptcli.runs.models import KEPT_START, StoredModel, refuse_writing_over
from gptcli.runs.record import Identity, RunInputs
from gptcli.runs.saving import run_card, save_all_but_weights, save_model
from gptcli.scoring.precision import settle_for_training
from gptcli.settings import MOST_STEPS, Execution, Training
from gptcli.system import progress
from gptcli.system.files import replacing
from gptcli.system.hardware import Hardware, deterministic_kernels
from gptcli.system.interrupts import stopping_on_request
from gptcli.training.agreement import require_kernels_to_match_formulas
from gptcli.training.cost import time_an_update, tokens_per_pass
from gptcli.training.loop import Trainable, Trainer, open_trainer
from gptcli.training.recovery import Recovery
from gptcli.training.schedule import length_in_steps, rate_factor, rates_in_words, warmup_steps

log = logging.getLogger(__name__)
R = TypeVar("R", PretrainResult, FinetuneResult)

# Showing how a run is going takes at most this share of its time, and happens at most this often.
_SHARE_FOR_SHOWING, _SECONDS_BETWEEN_SHOWING = 0.015, 60


@dataclass(frozen=True)
class Plan:
    """A run whose inputs are found and checked, before any slow step."""

    settings: Training
    execution: Execution
    hardware: Hardware
    start: StoredModel | None  # the model that it begins from
    title = ""  # of its picture

    @property
    def identity(self) -> Identity:
        raise NotImplementedError


@dataclass(frozen=True)
class Step:
    """What a job is handed after each update."""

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
        """Move the model to the device, and settle its precision there. A resume keeps what `auto` chose."""
        record = self.folder.record
        chosen_on = record.hardware if record.execution.precision == "auto" else {}
        settle_for_training(self.hardware.place(model).transformer, self.hardware, chosen_on)

    def train(
        self, model: Trainable, tokenizer: Tokenizer, source: BatchSource, inputs: RunInputs, task: Task | None = None
    ) -> Iterator[Step]:
        """Record the run, and train it from its newest checkpoint to its end."""
        self.model, self.tokenizer = model, tokenizer
        require_kernels_to_match_formulas(model.config, self.hardware)
        execution = self._choose_execution()
        trackers = {"log_with": execution.tracker or None, "project_dir": str(self.folder.path / "trackers")}
        with open_trainer(model, source, self.plan.settings, self.hardware, execution, **trackers) as trainer:
            self.steps = self.folder.record.steps or _plan_steps(trainer)
            self._record_start(trainer, execution=execution, inputs=inputs, task=task)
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
                self._record_micro_batch_tokens(trainer.loader.cutter.micro_batch_tokens)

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
                advance(state.step, state.in_words(self.steps))
            recovery.finish(stop)

    def finish(self, result: R, write_scores: Callable[[Path], None]) -> R:
        """Store the model, its curve, card and scores, and last the result, which marks the run as finished."""
        settings, device = self.plan.settings, self.hardware.device
        if self.plan.execution.save_weights:
            self.write(self.save_model)
        self.write(write_scores)
        self.write(lambda folder: self._draw_losses(folder / "loss.png"))
        card = run_card(self.model.config, result, settings, rates_in_words(settings, self.steps))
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
        """Take what was asked for, or else what the run used before on such hardware, which makes a resume exact."""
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
        settings, hardware, start = self.plan.settings, self.hardware, self.plan.start
        facts |= {"steps": self.steps, "hardware": hardware.describe()}
        hardware.on_main(lambda: self.folder.start(**facts, tokenizer_fingerprint=self.tokenizer.fingerprint))
        if start and start.unfinished:
            self.write(start.keep_copy, KEPT_START)
        # With these files, a checkpoint is a usable model.
        self.write(lambda folder: save_all_but_weights(self.model, self.tokenizer, folder, self._max_length))
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings}
        trainer.accelerator.init_trackers("gptcli", plain)

        processes = f", {hardware.processes} processes" if hardware.processes > 1 else ""
        epochs = self.steps / trainer.loader.source.steps_per_epoch
        log.info(
            f"Training for {self.steps:,} updates of {settings.batch_size} ({epochs:.2f} epochs) "
            f"at {rates_in_words(settings, self.steps)}, on {hardware.device.type} in {hardware.precision}{processes}."
        )
        if warmup_steps(settings, self.steps) > self.steps:
            log.warning("The run ends before its warm-up does. Shorten that with --set warmup=0.1.")

    def _record_micro_batch_tokens(self, tokens: int) -> None:
        """Running out of memory lowers them."""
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
    steps = length_in_steps(settings, trainer.loader.source.steps_per_epoch)
    if minutes := getattr(settings, "minutes", None):
        seconds = time_an_update(trainer, patience_seconds=min(0.015 * 60 * minutes, 30))
        in_time = max(int(60 * minutes / seconds), 1)
        log.info(f"An update takes {seconds:.3f} s, so {minutes:g} minutes are {in_time:,} updates.")
        steps = min(steps, in_time)
    if steps > MOST_STEPS:
        raise UsageError(f"That is more than the limit of {MOST_STEPS:,} updates. Shorten the run.")
    return steps
