"""Run studies, and report them."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

from gptcli.data.corpus.token_cache import tokenise
from gptcli.errors import UsageError
from gptcli.records import validate
from gptcli.results import AblateResult
from gptcli.studies.budget import Budget
from gptcli.studies.estimate import announce
from gptcli.studies.plan import Plan
from gptcli.studies.report import write_report
from gptcli.studies.report.document import Report, build_report, other_code_warning
from gptcli.studies.request import StudyRecord, StudyRequest, command_of, plan_studies, spelt_out
from gptcli.studies.runner import run_all, run_pretrainings, run_workers, stop_with_parent
from gptcli.studies.work import Pretraining
from gptcli.system import progress
from gptcli.system.files import fingerprint
from gptcli.system.interrupts import stopping_at_once

log = logging.getLogger(__name__)

_REPORT_EVERY_SECONDS = 20
_SECONDS_TO_START = 10  # the imports before the study, and the last report


def ablate(
    studies: str | Path | Sequence[str | Path] = "table5",
    *,
    scale: str | None = None,
    model: str | Path | None = None,
    corpus: str | Path | Sequence[str | Path] | None = None,
    data: str | Path | None = None,
    tasks: str | Sequence[str] = (),
    splits: str | Sequence[str] = (),
    seeds: int | None = None,
    preset: str | None = None,
    keep_weights: bool = False,
    dry_run: bool = False,
    out: str | Path = "runs/ablate",
    minutes: float | None = None,
    workers: int = 1,
    rerun: bool = False,
    **settings: Any,
) -> AblateResult:
    """Run what is not yet done, and write the report in `out`. A failed cell is reported, not raised.

    `settings` apply to fine-tuning. `steps` and those of execution also apply to pretraining, and so does any key
    that only pretraining has or that is written `pretraining.<key>`.
    """
    return run_studies(validate(StudyRequest, dict(locals()), "Option"))[0]


def resume_study(folder: Path, **execution: Any) -> tuple[AblateResult, Report | None]:
    """Give the folder's latest command again. `execution` may change how it is carried out, such as the device."""
    record = StudyRecord.read(folder)
    if record.request is None or record.started_in is None:
        raise UsageError(
            f"The study in {folder} is from a version that did not record its command. "
            f"Give that `gptcli ablate` command again: the last line of {folder / 'report.md'} has it."
        )
    request = validate(StudyRequest, record.request, f"The command in {folder / 'study.json'}")
    home = record.started_in if record.started_in.is_dir() else Path.cwd()
    out = folder if home == Path.cwd() else folder.resolve()
    with chdir(home):
        return run_studies(request.model_copy(update={"out": out, "settings": request.settings | execution}))


def run_studies(request: StudyRequest, is_worker: bool = False) -> tuple[AblateResult, Report | None]:
    """A dry run has no report."""
    record = StudyRecord.read(request.out)
    plan = plan_studies(request, began=time.time())
    if request.minutes:
        plan = _within_time(plan, request, record, 60 * request.minutes)
    plan.command = command_of(plan, request)
    seconds = announce(plan)
    if warning := other_code_warning(plan):
        log.warning(warning)
    if request.dry_run:
        return build_report(plan).result.model_copy(update={"estimated_seconds": seconds}), None
    if not is_worker:
        record.request, record.started_in = spelt_out(request, plan).model_dump(exclude_defaults=True), Path.cwd()
        record.write(request.out)
    reported = 0.0

    def refresh_report() -> None:
        nonlocal reported
        if time.time() - reported > _REPORT_EVERY_SECONDS:
            try:
                write_report(plan)
            except OSError as error:  # such as report.csv being open in a spreadsheet
                log.warning(f"The report cannot be brought up to date just now: {error}")
            reported = time.time()

    refresh_report()
    log.info(f"The report fills in as the study runs: {request.out / 'report.html'}")
    try:
        if request.workers > 1:
            if plan.place.hardware.device.type == "cpu" and plan.cells():
                run_pretrainings(plan)  # the cells wait for these, so they get all the cores
            run_workers(request, plan, refresh_report)
        run_all(plan, refresh_report)
    finally:
        report = write_report(plan)
    return report.result, report


def work_quietly() -> None:
    """Be one of `--workers`, with the request as JSON in the first argument."""
    threading.Thread(target=stop_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt), stopping_at_once(), progress.quietly(), warnings.catch_warnings(action="ignore"):
        run_studies(StudyRequest.model_validate_json(sys.argv[1]), is_worker=True)


def _within_time(plan: Plan, request: StudyRequest, record: StudyRecord, seconds: float) -> Plan:
    """Plan again, within the time. The same command takes the choice that the folder has recorded."""
    began, key = plan.place.began, _fingerprint_of_question(plan, seconds)
    if key not in record.choices:
        if not request.dry_run:  # this is hard to foretell, so it comes first, and the plan is for the time left
            for work in plan.works():
                if isinstance(work, Pretraining) and not work.result():
                    tokenise(work.plan.corpus, work.tokenizer())
        budget = Budget(plan, request.workers)
        budget.choose(seconds)  # the first choice measures the machine, which is time spent too
        record.choices[key] = budget.choose(max(seconds - (time.time() - began) - _SECONDS_TO_START, seconds / 2))
    choice = record.choices[key]
    with progress.quietly():
        shorter = plan_studies(request, began, choice)
    if varied := [key for key in shorter.overruled() if key not in plan.overruled()]:
        raise UsageError(
            f"To keep to --minutes, every run would get the same {varied[0]}, which this study varies. "
            "Give more minutes, or leave that flag out."
        )
    length = f"{choice.pretraining_steps:,} updates of each pretraining" if choice.pretraining_steps else "all of it"
    words = [", ".join(choice.tasks) or length]
    if caps := [cell.settings.train_cap for cell in shorter.cells() if not cell.study.zero_shot]:
        examples = f"up to {max(filter(None, caps)):,}" if all(caps) else "all"
        words += [f"{examples} training examples", f"{choice.seeds} seed(s)"]
    log.info(f"For {request.minutes:g} minutes: {'; '.join(words)}.")
    for sentence in choice.unanswered:
        log.info(sentence)
    if (whole := time.time() - began + choice.seconds) > 1.2 * seconds:
        log.warning(f"That time is too short: with its set-up, this study takes about {whole / 60:.1f} minutes here.")
    return shorter


def _fingerprint_of_question(plan: Plan, seconds: float) -> str:
    """It covers what the runs are, and not where or on what they are run."""
    scored = [model.start.pretraining for model in plan.models() if model.is_scored]
    runs = {work.folder.name for work in scored if work}
    for cell in plan.cells():
        given, source = cell.start.given, cell.start.pretraining
        weights = given.fingerprint if given else source and source.folder.name
        data = [cell.scored_split(name).fingerprint for name in cell.splits]
        settings = cell.settings.model_dump(exclude_defaults=True)
        runs.add(fingerprint([cell.study.name, cell.task.name, data, weights, settings]))
    return fingerprint([seconds, plan.seeds, sorted(runs)])
