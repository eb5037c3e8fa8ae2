"""What `ablate` was asked for. It becomes a plan, the command that repeats that plan, and the folder's study.json."""

import logging
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from gptcli.errors import Unavailable, UsageError
from gptcli.jobs.finetune_plan import plan_finetuning
from gptcli.records import Many, Record, validate
from gptcli.runs.models import StoredModel
from gptcli.settings import Execution, FinetuneSettings, Names, PretrainSettings, default_model, require_known, resolve
from gptcli.studies.plan import Cell, Choice, Plan, choose_tasks
from gptcli.studies.recipe import MOST_SEEDS, Study, Variant, find_scale, find_studies
from gptcli.studies.report import FINDINGS_FILE, curves_file, figure_file
from gptcli.studies.starts import ModelSources, find_finished_model
from gptcli.studies.work import Workplace, as_assignments, as_flags
from gptcli.system.files import read_versioned, write_json
from gptcli.system.hardware import Hardware
from gptcli.system.windows import command_line

log = logging.getLogger(__name__)
STUDY_FORMAT_VERSION = 1


class StudyRequest(Record):
    """The arguments of `ablate`."""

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
    rerun: bool = False
    out: Path = Path("runs/ablate")
    settings: dict[str, Any] = {}

    @classmethod
    def of_flags(cls, flags: dict[str, Any]) -> Self:
        settings = {key: value for key, value in flags.items() if key not in cls.model_fields}
        own = {key: value for key, value in flags.items() if key in cls.model_fields}
        return validate(cls, own | {"settings": settings}, "Option")


class StudyRecord(BaseModel):
    """study.json, which marks a study's folder."""

    format_version: int = STUDY_FORMAT_VERSION
    choices: dict[str, Choice] = Field({}, alias="fits")  # of --minutes, by a fingerprint of the question
    request: dict[str, Any] | None = None  # of the latest command, for `resume`
    started_in: Path | None = None  # which its relative paths are relative to

    @classmethod
    def read(cls, out: Path) -> Self:
        path = out / "study.json"
        try:
            return cls.model_validate(read_versioned(path, STUDY_FORMAT_VERSION)) if path.exists() else cls()
        except ValueError as error:
            raise UsageError(f'{path} is damaged. Restore it, or write {{"format_version": 1}} in it.') from error

    def write(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / "study.json", self.model_dump(mode="json", by_alias=True))


def plan_studies(request: StudyRequest, began: float, choice: Choice | None = None) -> Plan:
    """Check that all data and models can be had, before anything runs."""
    settings = {"save_weights": request.keep_weights} | request.settings | (choice.settings if choice else {})
    for_pretraining, for_finetuning = _sort_settings(settings)
    _, execution = resolve(FinetuneSettings, for_finetuning)
    hardware = Hardware(execution.device, execution.precision)
    if hardware.processes > 1:
        raise UsageError("ablate needs no launcher. Start the same command once for each GPU, with --device cuda:N.")
    found = find_studies(request.studies or ["table5"])
    found = [study.model_copy(update={"splits": request.splits or study.splits}) for study in found]
    scale_name = request.scale or _default_scale(found, hardware)
    scale = find_scale(scale_name)
    scale = scale.model_copy(update={"preset": request.preset or scale.preset})
    _refuse_to_replace_other_files(request.out, found)
    place = Workplace(request.out, hardware, began, request.rerun)
    model, corpus = request.model, request.corpus or None
    have_their_own = all(
        {"model", "corpus"} & study.vary.keys() or all(v.model or v.corpus for v in study.variants) for study in found
    )
    if model is None and corpus is None and not have_their_own:
        is_built_in = scale.tasks or not any(study.tasks for study in found)
        model, corpus = (None, []) if is_built_in else (default_model(), None)
    try:
        chosen = choose_tasks(found, scale, request.tasks, request.data)
        _refuse_what_needs_tasks([bool(tasks) for _, tasks in chosen], request)
        given = find_finished_model(model) if model else None
        sources = ModelSources(place, scale, given, corpus, for_pretraining)
        if not have_their_own:
            log.info(sources.model.describe() if sources.model else f"Model: new, from the {scale.preset} preset")
        if request.preset and sources.follows_model:
            log.warning(f"--preset has no effect: the study's own pretraining takes the settings of {model}.")
        spread = [(study.spread(_layers_to_vary(study, sources)), tasks) for study, tasks in chosen]
        if choice and choice.tasks:
            spread = [(study, [t for name in choice.tasks for t in tasks if t.name == name]) for study, tasks in spread]
            spread = [(study, tasks) for study, tasks in spread if tasks]
        seeds = choice.seeds if choice else request.seeds
        plan = Plan(place, scale_name, sources, for_finetuning, seeds, spread, choice=choice)
        plan.models()  # plans every pretraining
        cells = plan.cells()  # reads every split
    except Unavailable as error:
        raise UsageError(f"{error}\nTo try a study with no data and no download: gptcli ablate --scale demo") from error
    unused = [cell.task.data for cell in cells if cell.task.data.test_labels and "test" not in cell.splits]
    if names := ", ".join(dict.fromkeys(data.task.display_name for data in unused)):
        log.info(f"You have test labels for {names}. To score them beside the paper's, add --splits dev,test.")
    for cell in cells:
        if cell.start.pretraining and not cell.work and not cell.seed and not cell.study.zero_shot:
            _check_before_pretraining(cell)
    return plan


def _check_before_pretraining(cell: Cell) -> None:
    """Planning a fine-tuning needs only the model's shape, so a wrong setting need not wait for its weights."""
    name = f'The model of "{cell.variant.name}" in {cell.study.name}'
    to_come = StoredModel(name, Path(), cell.start.config, is_stock=False, run=None)
    plan_finetuning(cell.task.data, to_come, cell.overrides)


def _default_scale(studies: list[Study], hardware: Hardware) -> str:
    scales = {study.scale or ("gpu" if hardware.device.type == "cuda" else "cpu") for study in studies}
    if len(scales) > 1:
        raise UsageError(f"These studies are sized for {' and '.join(sorted(scales))}. Choose one with --scale.")
    return scales.pop()


def _refuse_what_needs_tasks(have_tasks: list[bool], request: StudyRequest) -> None:
    if not all(have_tasks) and "pretraining.seed" in request.settings:
        raise UsageError("A study without tasks takes --seeds N, and pretrains with the seeds 0 to N-1.")
    if any(have_tasks) and not all(have_tasks) and request.minutes:
        raise UsageError("--minutes cannot share its time between studies with and without tasks. Run them apart.")
    unused = [key for key in request.settings if key in FinetuneSettings.model_fields and key != "steps"]
    if unused and not any(have_tasks):
        key = unused[0]
        for_pretraining = f"--set pretraining.{key}={request.settings[key]}"
        way_out = for_pretraining if key in PretrainSettings.model_fields else "--tasks"
        raise UsageError(f"{key} would apply to fine-tuning, and this study has no tasks. Use {way_out}.")


def spelt_out(request: StudyRequest, plan: Plan) -> StudyRequest:
    """Add what was left to this machine or this folder, so that it is the same study anywhere."""
    model = request.model or (plan.sources.model and plan.sources.model.name)
    return request.model_copy(update={"scale": plan.scale_name, "model": model})


def command_of(plan: Plan, request: StudyRequest) -> str:
    request = spelt_out(request, plan)
    if plan.choice:
        tasks = list(dict.fromkeys(cell.task.name_for_flag for cell in plan.cells()))
        settings = request.settings | plan.choice.settings
        chosen = {"tasks": tasks, "seeds": plan.choice.seeds, "minutes": None, "settings": settings}
        request = request.model_copy(update=chosen)
    flags = request.model_dump(exclude={"studies", "settings", "dry_run", "rerun", "workers"}, exclude_defaults=True)
    flags |= {key: ",".join(flags[key]) for key in ("tasks", "splits") if key in flags}  # these flags do not repeat
    return command_line(["gptcli", "ablate", *request.studies, *as_flags(flags), *as_assignments(request.settings)])


def _layers_to_vary(study: Study, sources: ModelSources) -> int:
    """Asking for weights plans their pretraining, so only those that the study will use are asked for."""
    if "all" not in study.vary.values():
        return 0
    start = sources.start_of(study, study.model_copy(update={"claims": []}).spread(0).variants[0])
    return (sources.start_of(study, Variant(name="")) if start.why_unavailable else start).config.n_layer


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


def _refuse_to_replace_other_files(out: Path, studies: list[Study]) -> None:
    figures = [file(study.name) for study in studies for file in (figure_file, curves_file)]
    files = [*out.glob("report.*"), *(out / name for name in ("run.json", FINDINGS_FILE, *figures))]
    if not (out / "study.json").exists() and (out.is_file() or any(file.exists() for file in files)):
        raise UsageError(f"{out} holds something other than a study. Use another --out.")
