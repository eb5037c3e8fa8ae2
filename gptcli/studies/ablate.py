"""Run studies, and report them."""

import json
import logging
import shlex
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from gptcli.errors import Unavailable, UsageError
from gptcli.records import Many, Record, validate
from gptcli.results import AblateResult
from gptcli.runs.defaults import default_model
from gptcli.settings import Execution, FinetuneSettings, Names, PretrainSettings, require_known, resolve
from gptcli.studies.announce import announce
from gptcli.studies.budget import Budget
from gptcli.studies.folder import Fit, StudyRecord, read_study
from gptcli.studies.plan import Plan, choose_tasks, spell
from gptcli.studies.recipe import MOST_SEEDS, Study, Variant, find_scale, find_studies
from gptcli.studies.report.document import Report, build_report
from gptcli.studies.report.files import FINDINGS_FILE, figure_file, write_report
from gptcli.studies.runner import run_all, run_pretrainings
from gptcli.studies.weights import WeightSources, find_finished_model
from gptcli.studies.workers import run_workers, stop_with_parent
from gptcli.system import progress
from gptcli.system.files import fingerprint
from gptcli.system.hardware import Hardware
from gptcli.system.interrupts import stopping_at_once

log = logging.getLogger(__name__)

_REPORT_EVERY_SECONDS = 20
_SECONDS_TO_START = 10  # the imports before the study, and the last report


class StudyFlags(Record):
    """The options of `ablate` that are not settings."""

    studies: Many = []
    scale: str | None = None
    model: str | Path | None = None
    corpus: Many = []
    data: str | Path | None = None
    tasks: Names = []
    splits: Names = []
    seeds: int | None = Field(None, ge=1, le=MOST_SEEDS)
    minutes: float | None = Field(None, gt=0, le=10**6)
    workers: int = Field(1, ge=1, le=256)
    preset: str | Path | None = None
    keep_weights: bool = False
    dry_run: bool = False
    out: Path = Path("runs/ablate")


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


def plan_studies(flags: StudyFlags, settings: dict[str, Any], fit: Fit | None = None) -> Plan:
    """Check that all data and models can be had, before anything runs."""
    for_pretraining, for_finetuning = _sort_settings({"save_weights": flags.keep_weights} | settings)
    _, execution = resolve(FinetuneSettings, for_finetuning)
    hardware = Hardware(execution.device, execution.precision)
    if hardware.processes > 1:
        raise UsageError("ablate needs no launcher. Start the same command once for each GPU, with --device cuda:N.")
    scale_name, out = flags.scale or ("gpu" if hardware.device.type == "cuda" else "cpu"), flags.out
    scale = find_scale(scale_name)
    scale = scale.model_copy(update={"preset": flags.preset or scale.preset})
    found = find_studies(flags.studies or ["table5"])
    found = [study.model_copy(update={"splits": flags.splits or study.splits}) for study in found]
    read_study(out, [FINDINGS_FILE, *(figure_file(study.name) for study in found)])
    model, corpus = flags.model, flags.corpus or None
    have_their_own = all(
        {"model", "corpus"} & study.vary.keys() or all(v.model or v.corpus for v in study.variants) for study in found
    )
    if model is None and corpus is None and not have_their_own:
        model, corpus = (None, []) if scale.tasks else (default_model(), None)
    try:
        chosen = choose_tasks(found, scale, flags.tasks, flags.data)
        sources = WeightSources(out, scale, find_finished_model(model) if model else None, corpus, for_pretraining)
        if not have_their_own:
            log.info(sources.model.describe() if sources.model else f"Model: new, from the {scale.preset} preset")
        if flags.preset and sources.follows_model:
            log.warning(f"--preset has no effect: the study's own pretraining takes the settings of {model}.")
        spread = [(study.spread(_layers_to_vary(study, sources)), tasks) for study, tasks in chosen]
        if fit:
            spread = [(study, [t for name in fit.tasks for t in tasks if t.name == name]) for study, tasks in spread]
            spread = [(study, tasks) for study, tasks in spread if tasks]
        seeds = fit.seeds if fit else flags.seeds
        plan = Plan(out, Path(scale_name).stem, scale, sources, hardware, for_finetuning, seeds, spread, fit=fit)
        cells = plan.cells()  # reads every split
    except Unavailable as error:
        raise UsageError(f"{error}\nTo try a study with no data and no download: gptcli ablate --scale demo") from error
    unused = [cell.task.data for cell in cells if cell.task.data.test_labels and "test" not in cell.splits]
    if names := ", ".join(dict.fromkeys(data.task.display_name for data in unused)):
        log.info(f"You have test labels for {names}. To score them beside the paper's, add --splits dev,test.")
    for cell in cells:
        if not cell.weights.lack and (cell.settings.transfer_layers or 0) > cell.weights.config.n_layer:
            raise UsageError(f"{cell.variant.name} of {cell.study.name} transfers more layers than the model has.")
    return plan


def run_studies(options: dict[str, Any]) -> tuple[AblateResult, Report | None]:
    """`options` are flags and settings. A dry run has no report."""
    flags = validate(StudyFlags, {key: options[key] for key in options if key in StudyFlags.model_fields}, "Option")
    settings = {key: options[key] for key in options if key not in StudyFlags.model_fields}
    began = time.time()
    plan, record = plan_studies(flags, settings), read_study(flags.out, [])
    if flags.minutes:
        plan = _fitted(plan, flags, settings, record, 60 * flags.minutes, began)
    plan.command = _command(flags, settings)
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
    asked = flags.model_dump(mode="json", include={"studies", "scale", "model", "corpus", "tasks", "seeds", "minutes"})
    key = fingerprint(
        [asked, {key: spell(value) for key, value in settings.items() if key not in Execution.model_fields}]
    )
    if key not in record.fits:
        if not flags.dry_run:  # this is hard to foretell, so it comes first, and the plan is for the time left
            for work in plan.sources.pretrainings.values():
                work.fill_token_cache()
        budget = Budget(plan, flags.workers if plan.hardware.device.type == "cuda" else 1)
        budget.fit(seconds)  # the first fit measures the machine, which is time spent too
        record.fits[key] = budget.fit(max(seconds - (time.time() - began) - _SECONDS_TO_START, seconds / 2))
    fit = record.fits[key]
    chosen = {"max_train_examples": fit.max_train_examples, "pretraining.steps": fit.pretraining_steps}
    with progress.quietly():
        plan = plan_studies(flags, settings | {key: value for key, value in chosen.items() if value}, fit)
    examples = f"up to {fit.max_train_examples:,}" if fit.max_train_examples else "all"
    log.info(
        f"For {flags.minutes:g} minutes: {', '.join(fit.tasks)}; {examples} training examples; {fit.seeds} seed(s)."
    )
    for sentence in fit.unanswered:
        log.info(sentence)
    if (whole := time.time() - began + fit.seconds) > 1.2 * seconds:
        log.warning(f"That time is too short: with its set-up, this study takes about {whole / 60:.1f} minutes here.")
    return plan


def _command(flags: StudyFlags, settings: dict[str, Any]) -> str:
    words = ["gptcli", "ablate", *flags.studies]
    for key, value in flags.model_dump(exclude={"studies", "dry_run", "workers"}, exclude_defaults=True).items():
        flag, values = f"--{key.replace('_', '-')}", value if key == "corpus" else [value]
        words += [flag] if value is True else [word for one in values for word in (flag, spell(one))]
    return shlex.join(
        [*words, *(word for key, value in settings.items() for word in ("--set", f"{key}={spell(value)}"))]
    )


def _layers_to_vary(study: Study, sources: WeightSources) -> int:
    """Asking for weights plans their pretraining, so only those that the study will use are asked for."""
    if "all" not in study.vary.values():
        return 0
    weights = sources.weights(study.model_copy(update={"claims": []}).spread(0).variants[0])
    return (sources.weights(Variant(name="")) if weights.lack else weights).config.n_layer


def _sort_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    for_pretraining, for_finetuning = {}, {}
    for key, value in settings.items():
        name = key.removeprefix("pretraining.")
        require_known([name], *([PretrainSettings] if name != key else []))
        is_for_both = key == "steps" or key in Execution.model_fields
        if key == "seed":
            raise UsageError("A study takes --seeds N, and runs the seeds 0 to N-1.")
        if is_for_both or key in FinetuneSettings.model_fields:
            for_finetuning[key] = value
        if is_for_both or key not in FinetuneSettings.model_fields:
            for_pretraining[name] = settings.get(f"pretraining.{name}", value)
    return for_pretraining, for_finetuning
