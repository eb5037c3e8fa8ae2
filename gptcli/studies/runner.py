"""Run a study's work. Any number of workers may share one folder: a lock on each run is all that they need."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gptcli.errors import RunError, UsageError
from gptcli.runs.folder import FolderInUse, locked
from gptcli.studies.plan import Plan
from gptcli.studies.request import StudyRequest
from gptcli.studies.work import Pretraining, Work
from gptcli.system import progress

log = logging.getLogger(__name__)
_WORKER = "from gptcli.studies.ablate import work_quietly; work_quietly()"
_POLL_SECONDS = 1


def _pending_work(plan: Plan) -> list[tuple[str, Work]]:
    """Return what can be started: pretraining first, then seed by seed and task by task, so that pairs come early."""
    tasks = [task.name for _, tasks in plan.studies for task in tasks]
    cells = sorted(plan.cells(), key=lambda cell: (cell.seed or 0, tasks.index(cell.task.name)))
    models = sorted(plan.models(), key=lambda model: model.seed or 0)
    titled: list[tuple[str, Work | None]] = [(f"Pretraining for {model}", model.start.pretraining) for model in models]
    titled += [(str(cell), cell.work) for cell in cells]
    unique: dict[Path, tuple[str, Work]] = {}
    for title, work in titled:
        if work:
            unique.setdefault(work.folder, (title, work))
    return [(title, work) for title, work in unique.values() if not work.has_ended()]


def run_all(plan: Plan, after_each: Callable[[], None]) -> None:
    """Go on until all work is done or has failed. Waiting for other workers is what takes over from one that dies."""
    is_waiting = False
    while pending := _pending_work(plan):
        started = False
        for number, (title, work) in enumerate(pending, 1):
            if _try(f"{title} ({number} of {len(pending)} that can start)", work):
                started, is_waiting = True, False
                after_each()
        if not started:
            if not is_waiting:
                log.info(f"Waiting for {len(pending)} run(s) that other workers hold.")
            is_waiting = True
            time.sleep(_POLL_SECONDS)


def run_pretrainings(plan: Plan) -> None:
    for title, work in _pending_work(plan):
        if isinstance(work, Pretraining):
            _try(title, work)


def _try(title: str, work: Work) -> bool:
    try:
        with locked(work.folder):
            if work.has_ended():  # another worker has been here in the meantime
                return False
            log.info(f"Running {work.folder.name}: {title}")
            work.set_failure(None)
            try:
                work.run()
            except Exception as error:
                reason = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
                log.warning(f"{title} failed: {reason}")
                work.set_failure(reason)
            return True
    except FolderInUse:
        return False


def run_workers(request: StudyRequest, plan: Plan, report: Callable[[], None]) -> None:
    """Start copies of the study, and show their progress as one. What one that died has left is for the caller."""
    workers = []
    try:
        for where in _places_of_workers(plan.place.hardware.device.type, request.workers):
            own = request.model_copy(update={"workers": 1, "settings": request.settings | where})
            arguments = [sys.executable, "-c", _WORKER, own.model_dump_json()]
            environment = os.environ | {"OMP_NUM_THREADS": str(where["threads"])}
            workers.append(subprocess.Popen(arguments, stdin=subprocess.PIPE, env=environment, start_new_session=True))
        waiting = {cell.run_key for cell in plan.cells() if cell.start.pretraining and not cell.work}  # for weights
        with progress.track(f"{request.workers} workers", len(plan.works()) + len(waiting)) as advance:
            while any(worker.poll() is None for worker in workers):
                ended = sum(work.has_ended() for work in plan.works())
                advance(ended, f"{ended} runs ended")
                report()
                time.sleep(_POLL_SECONDS)
    finally:
        for worker in workers:
            assert worker.stdin is not None
            worker.stdin.close()  # which has it save and stop: see `stop_with_parent`
        for worker in workers:
            worker.wait()


def stop_with_parent() -> None:
    """A worker's input ends when its parent does, however that dies."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would not run the handler


def _places_of_workers(device_type: str, count: int) -> list[dict[str, Any]]:
    threads = max(torch.get_num_threads() // count, 1)
    if device_type != "cuda":
        return [{"threads": threads}] * count
    if count > torch.cuda.device_count():
        raise UsageError(f"Each worker takes a GPU, and this machine has {torch.cuda.device_count()}.")
    return [{"threads": threads, "device": f"cuda:{number}"} for number in range(count)]
