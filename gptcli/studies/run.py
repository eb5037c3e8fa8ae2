"""Run a study and keep its report up to date. Any number of workers can share a folder, as each run has a lock."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel

from gptcli.errors import RunError, UsageError
from gptcli.records import validate
from gptcli.results import AblateResult
from gptcli.runs import legacy
from gptcli.runs.folder import FolderInUse, locked
from gptcli.studies.cell import Cell
from gptcli.studies.contamination import refuse_contamination
from gptcli.studies.estimate import announce, choose_cap, format_count
from gptcli.studies.expand import Experiment
from gptcli.studies.recipe import STUDY_FORMAT_VERSION, StudyRequest
from gptcli.studies.report import check_folder, write_report
from gptcli.studies.report.document import Report, build_report, other_code_warning
from gptcli.system import progress
from gptcli.system.files import fingerprint, read_versioned, write_json
from gptcli.system.interrupts import stopping_at_once
from gptcli.system.windows import command_line
from gptcli.training.finetune_plan import FinetunePlan

log = logging.getLogger(__name__)

_REPORT_EVERY_SECONDS, _POLL_SECONDS = 20, 1
_WORKER = "from gptcli.studies.run import run_as_worker; run_as_worker()"


class StudyRecord(BaseModel):
    """study.json, which marks a study's folder."""

    format_version: int = STUDY_FORMAT_VERSION
    caps: dict[str, int | None] = {}  # the training examples that --minutes chose, by a hash of the study
    request: dict[str, Any] | None = None  # of the latest command, for `resume`
    started_in: Path | None = None  # the folder that its relative paths start from

    @classmethod
    def read(cls, out: Path) -> Self:
        path = out / "study.json"
        try:
            stored = read_versioned(path, STUDY_FORMAT_VERSION) if path.exists() else {}
            return cls.model_validate(legacy.study_record(stored))
        except ValueError as error:
            raise UsageError(f'{path} is damaged. Restore it, or write {{"format_version": 2}} in it.') from error


def ablate(studies: str | Path | Sequence[str | Path] = "table5", **options: Any) -> AblateResult:
    """Run the cells that are not yet done, and write the report in `out`. A failed cell is reported, not raised.

    `options` are the fields of `StudyRequest`, and settings. Those apply to fine-tuning. `steps` and the execution
    settings also apply to pretraining, and so does any key that only pretraining has or that begins `pretraining.`.
    """
    return run_studies(StudyRequest.of_flags({"studies": studies} | options))[0]


def resume_study(folder: Path, **execution: Any) -> tuple[AblateResult, Report | None]:
    """Repeat the folder's latest command. `execution` may change how it is carried out, such as the device."""
    record = StudyRecord.read(folder)
    if record.request is None or record.started_in is None:
        raise UsageError(
            f"The study in {folder} is from a version that did not record its command. "
            f"Give that `gptcli ablate` command again: the last line of {folder / 'report.md'} may have it."
        )
    request = validate(StudyRequest, record.request, f"The command in {folder / 'study.json'}")
    home = record.started_in if record.started_in.is_dir() else Path.cwd()
    out = folder if home.resolve() == Path.cwd() else folder.resolve()
    changes = {"out": out, "settings": request.settings | execution, "version": record.format_version, "rerun": False}
    with chdir(home):
        return _run(Experiment(request.model_copy(update=changes)), record)


def run_studies(request: StudyRequest) -> tuple[AblateResult, Report | None]:
    """Run a request, and return its result and its report. A dry run has no report."""
    record, experiment = StudyRecord.read(request.out), Experiment(request)
    check_folder(experiment)
    if record.format_version == 1:
        experiment = _in_older_folder(experiment, record)
    if request.minutes:
        key = fingerprint([request.minutes, _describe_runs(experiment)])
        if key not in record.caps:  # the same command keeps its cap, however fast the machine is today
            record.caps[key] = choose_cap(experiment, request.minutes)
        cap = record.caps[key]
        examples = f"up to {cap:,} examples" if cap else "all of its examples"
        log.info(f"To fit in {request.minutes:g} minutes, each run trains on {examples}.")
        settings = request.settings | ({"max_train_examples": cap} if cap else {})
        with progress.quietly():
            experiment = Experiment(experiment.request.model_copy(update={"minutes": None, "settings": settings}))
    return _run(experiment, record)


def _describe_runs(experiment: Experiment) -> list[object]:
    """Describe what the runs are, regardless of which are done and of the machine."""
    described: list[object] = [cell.folder.name for cell in experiment.models if cell.job and cell.folder]
    for cell in experiment.task_cells():
        if cell.plan and cell.base and cell.base.folder:
            settings = cell.plan.settings.model_dump() if isinstance(cell.plan, FinetunePlan) else None
            described.append([cell.base.folder.name, settings, [split.fingerprint for split in cell.scored.values()]])
    return described


def _in_older_folder(experiment: Experiment, record: StudyRecord) -> Experiment:
    """Refuse a command whose runs have other defaults today than the stored study's had."""
    request = experiment.request
    with progress.quietly():
        older = Experiment(request.model_copy(update={"version": 1}))
    if not request.minutes and _describe_runs(older) == _describe_runs(experiment):
        return older
    # Before version 0.3, a study did not record its command, so giving it again is the only way to resume it.
    if record.request is None and not request.minutes and any(cell.is_done for cell in older.runs()):
        return older
    raise UsageError(
        f"{request.out} holds a study from an earlier version of gptcli, in which this command had other defaults. "
        f"Continue that study with `{command_line(['gptcli', 'resume', request.out])}`, or use another --out."
    )


def _run(experiment: Experiment, record: StudyRecord) -> tuple[AblateResult, Report | None]:
    if experiment.request.version > 1:  # a stored study goes on as it began
        refuse_contamination(experiment.task_cells())
    request, seconds = experiment.request, announce(experiment)
    if warning := other_code_warning(experiment):
        log.warning(warning)
    if request.dry_run:
        return build_report(experiment).result.model_copy(update={"estimated_seconds": seconds}), None
    record.request, record.started_in = request.model_dump(exclude_defaults=True), Path.cwd()
    request.out.mkdir(parents=True, exist_ok=True)
    write_json(request.out / "study.json", record.model_dump(mode="json"))
    reported = 0.0

    def refresh_report() -> None:
        nonlocal reported
        if time.time() - reported > _REPORT_EVERY_SECONDS:
            try:
                write_report(experiment)
            except OSError as error:  # such as report.csv being open in a spreadsheet
                log.warning(f"The report cannot be updated just now: {error}")
            reported = time.time()

    refresh_report()
    log.info(f"The report fills in as the study runs: {request.report_folder / 'report.html'}")
    try:
        if request.workers > 1:
            if experiment.hardware.device.type == "cpu" and experiment.task_cells():
                for cell in experiment.models:  # the other cells wait for these, so these get all the cores
                    _try_to_run(cell, f"Running {cell}")
            _run_workers(experiment, refresh_report)
        _run_cells(experiment, refresh_report)
    finally:
        report = write_report(experiment)
    return report.result, report


def _is_ready(cell: Cell) -> bool:
    return bool(cell.job and cell.folder) and not cell.is_done and not cell.failure()


def _run_cells(experiment: Experiment, after_each: Callable[[], None]) -> None:
    """Run until every cell is done or has failed. A cell that another worker holds is taken over if that one dies."""
    is_waiting = False
    while ready := list(filter(_is_ready, runs := experiment.runs())):
        position = f"{sum(bool(cell.is_done or cell.failure()) for cell in runs) + 1} of {len(runs)}"
        if any(_try_to_run(cell, f"Running {position}: {cell}") for cell in ready):
            is_waiting = False
            after_each()
        else:
            if not is_waiting:
                log.info(f"Waiting for {format_count(len(ready), 'run')} that other workers hold.")
            is_waiting = True
            time.sleep(_POLL_SECONDS)


def _try_to_run(cell: Cell, message: str) -> bool:
    """Run a cell unless another worker holds it or has finished it, and tell whether it ran."""
    if cell.folder is None or not _is_ready(cell):
        return False
    with suppress(FolderInUse), locked(cell.folder):
        if _is_ready(cell):
            log.info(message)
            try:
                cell.run()
            except Exception as error:
                reason = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
                log.warning(f"{cell} failed: {reason}")
                cell.record_failure(reason)
            return True
    return False


def _run_workers(experiment: Experiment, refresh_report: Callable[[], None]) -> None:
    """Start a process for each GPU or share of the cores, and show their progress together."""
    request, has_gpus = experiment.request, experiment.hardware.device.type == "cuda"
    if has_gpus and request.workers > torch.cuda.device_count():
        raise UsageError(f"Each worker takes a GPU, and this machine has {torch.cuda.device_count()}.")
    threads, workers = max(torch.get_num_threads() // request.workers, 1), []
    try:
        for number in range(request.workers):
            own = request.model_dump(mode="json") | dict[str, Any](version=request.version, began=request.began)
            own["settings"] |= {"threads": threads} | ({"device": f"cuda:{number}"} if has_gpus else {})
            command = [sys.executable, "-c", _WORKER, json.dumps(own)]
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True))
        with progress.track(f"{request.workers} workers", len(experiment.runs())) as advance:
            while any(worker.poll() is None for worker in workers):
                ended = sum(bool(cell.is_done or cell.failure()) for cell in experiment.runs())
                advance(ended, f"{format_count(ended, 'run')} ended")
                refresh_report()
                time.sleep(_POLL_SECONDS)
    finally:
        for worker in workers:
            assert worker.stdin is not None
            worker.stdin.close()  # this makes it save and stop: see `run_as_worker`
        for worker in workers:
            worker.wait()


def run_as_worker() -> None:
    """Be one of `--workers`. The first argument is the request, as JSON."""

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # the input ends when the parent does, however that happens
        signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would not run the handler

    threading.Thread(target=stop_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt), stopping_at_once(), progress.quietly(), warnings.catch_warnings(action="ignore"):
        _run_cells(Experiment(StudyRequest.model_validate_json(sys.argv[1])), lambda: None)
