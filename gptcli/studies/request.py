"""The options of `ablate` become a plan, and a plan becomes the command that repeats it."""

import logging
import shlex
from pathlib import Path
from typing import Any

from pydantic import Field

from gptcli.errors import Unavailable, UsageError
from gptcli.records import Many, Record
from gptcli.settings import Execution, FinetuneSettings, Names, PretrainSettings, default_model, require_known, resolve
from gptcli.studies.folder import Fit, read_study
from gptcli.studies.plan import Plan, choose_tasks, spell
from gptcli.studies.recipe import MOST_SEEDS, Study, Variant, find_scale, find_studies
from gptcli.studies.report.files import FINDINGS_FILE, figure_file
from gptcli.studies.weights import WeightSources, find_finished_model
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)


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


def command_of(plan: Plan, flags: StudyFlags, settings: dict[str, Any]) -> str:
    """Spell out what was left to this machine or this folder, so that it is the same study anywhere."""
    chosen: dict[str, Any] = {"scale": flags.scale or plan.scale_name}
    if plan.sources.model:
        chosen["model"] = flags.model or plan.sources.model.name
    if plan.fit:
        tasks = dict.fromkeys(cell.task.name_for_flag for cell in plan.cells())
        chosen |= {"tasks": list(tasks), "seeds": plan.fit.seeds, "minutes": None}
        settings = settings | plan.fit.settings
    flags = flags.model_copy(update=chosen)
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
