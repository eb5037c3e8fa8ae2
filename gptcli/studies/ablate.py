"""Run studies, and report them."""

import json
import logging
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError
from gptcli.records import validate
from gptcli.results import AblateResult
from gptcli.studies.announce import announce
from gptcli.studies.budget import Budget
from gptcli.studies.folder import StudyRecord, read_study
from gptcli.studies.plan import Plan
from gptcli.studies.report.document import Report, build_report
from gptcli.studies.report.files import write_report
from gptcli.studies.request import StudyFlags, command_of, plan_studies
from gptcli.studies.runner import run_all, run_pretrainings
from gptcli.studies.workers import run_workers, stop_with_parent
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
    **settings: Any,
) -> AblateResult:
    """Run what is not yet done, and write the report in `out`. A failed cell is reported, not raised.

    `settings` apply to fine-tuning. `steps` and those of execution also apply to pretraining, and so does any key
    that only pretraining has or that is written `pretraining.<key>`.
    """
    options = {"studies": studies, "scale": scale, "model": model, "corpus": corpus or (), "data": data, "out": out}
    options |= {"tasks": tasks, "splits": splits, "seeds": seeds, "preset": preset}  # type: ignore[dict-item]
    running = {"keep_weights": keep_weights, "dry_run": dry_run, "minutes": minutes, "workers": workers}
    return run_studies(options | running | settings)[0]


def run_studies(options: dict[str, Any]) -> tuple[AblateResult, Report | None]:
    """`options` are flags and settings. A dry run has no report."""
    flags = validate(StudyFlags, {key: options[key] for key in options if key in StudyFlags.model_fields}, "Option")
    settings = {key: options[key] for key in options if key not in StudyFlags.model_fields}
    began = time.time()
    plan, record = plan_studies(flags, settings), read_study(flags.out, [])
    if flags.minutes:
        plan = _fitted(plan, flags, settings, record, 60 * flags.minutes, began)
    plan.command = command_of(plan, flags, settings)
    seconds = announce(plan)
    if flags.dry_run:
        return build_report(plan, began).result.model_copy(update={"estimated_seconds": seconds}), None
    record.write(plan.out)
    reported = 0.0

    def report_now_and_then() -> None:
        nonlocal reported
        if time.time() - reported > _REPORT_EVERY_SECONDS:
            try:
                write_report(plan, began)
            except OSError as error:  # such as report.csv being open in a spreadsheet
                log.warning(f"The report cannot be brought up to date just now: {error}")
            reported = time.time()

    report_now_and_then()
    log.info(f"The report fills in as the study runs: {plan.out / 'report.html'}")
    try:
        if flags.workers > 1:
            if plan.hardware.device.type == "cpu":  # the cells wait for it, so it gets all the cores
                run_pretrainings(plan, began)
            run_workers(plan, flags.workers, flags.model_dump() | settings, began, report_now_and_then)
        run_all(plan, began, report_now_and_then)
    finally:
        report = write_report(plan, began)
    return report.result, report


def work_quietly() -> None:
    """Be one of `--workers`, with the options as JSON in the first argument."""
    threading.Thread(target=stop_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt), stopping_at_once(), progress.quietly(), warnings.catch_warnings(action="ignore"):
        run_studies(json.loads(sys.argv[1]))


def _fitted(
    plan: Plan, flags: StudyFlags, settings: dict[str, Any], record: StudyRecord, seconds: float, began: float
) -> Plan:
    """Plan again, within the time. The same command takes the choice that the folder has recorded."""
    key = _fingerprint_of_question(plan, seconds)
    if key not in record.fits:
        if not flags.dry_run:  # this is hard to foretell, so it comes first, and the plan is for the time left
            for work in plan.sources.pretrainings.values():
                work.fill_token_cache()
        budget = Budget(plan, flags.workers)
        budget.fit(seconds)  # the first fit measures the machine, which is time spent too
        record.fits[key] = budget.fit(max(seconds - (time.time() - began) - _SECONDS_TO_START, seconds / 2))
    fit = record.fits[key]
    with progress.quietly():
        fitted = plan_studies(flags, settings | fit.settings, fit)
    if varied := [key for key in fitted.overruled() if key not in plan.overruled()]:
        raise UsageError(
            f"To keep to --minutes, every run would get the same {varied[0]}, which this study varies. "
            "Give more minutes, or leave that flag out."
        )
    choices = [", ".join(fit.tasks)]
    if caps := [cell.settings.train_cap for cell in fitted.cells() if not cell.study.zero_shot]:
        examples = f"up to {max(filter(None, caps)):,}" if all(caps) else "all"
        choices += [f"{examples} training examples", f"{fit.seeds} seed(s)"]
    log.info(f"For {flags.minutes:g} minutes: {'; '.join(choices)}.")
    for sentence in fit.unanswered:
        log.info(sentence)
    if (whole := time.time() - began + fit.seconds) > 1.2 * seconds:
        log.warning(f"That time is too short: with its set-up, this study takes about {whole / 60:.1f} minutes here.")
    return fitted


def _fingerprint_of_question(plan: Plan, seconds: float) -> str:
    """It covers what the runs are, and not where or on what they are run."""
    runs = set()
    for cell in plan.cells():
        given, source = cell.weights.given, cell.weights.pretraining
        weights = given.fingerprint if given else source and source.folder.name
        data = [cell.scored_split(name).fingerprint for name in cell.splits]
        runs.add(
            fingerprint(
                [cell.study.name, cell.task.name, data, weights, cell.settings.model_dump(exclude_defaults=True)]
            )
        )
    return fingerprint([seconds, plan.seeds, sorted(runs)])
