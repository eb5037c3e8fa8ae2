"""Expand a request into cells: one for each variant's model, and one for each of its tasks and seeds."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gptcli.data.tasks.recipe import find_task, folders_beside
from gptcli.data.tasks.splits import TaskData
from gptcli.data.user.task import read_task
from gptcli.errors import Unavailable, UsageError
from gptcli.jobs.finetune import default_method, plan_finetuning
from gptcli.jobs.pretrain import PretrainPlan, new_config, plan_pretraining, snapshot_steps
from gptcli.runs import legacy
from gptcli.runs.folder import snapshots_in
from gptcli.runs.models import StoredModel, find_model
from gptcli.runs.record import RunRecord
from gptcli.scoring.zero_shot import zero_shot_splits
from gptcli.settings import FinetuneSettings, default_model, merge_layers, resolve
from gptcli.studies.cell import CHECKPOINT, Cell, ZeroShotPlan, format_command
from gptcli.studies.recipe import OwnFiles, Scale, Study, StudyRequest, Variant, choose_tasks, find_scale, find_studies
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)


class Experiment:
    """All the cells of one `ablate` command. Creating it checks every setting, model and file, and runs nothing."""

    def __init__(self, request: StudyRequest) -> None:
        self.pretraining_settings, self.finetuning_settings = request.settings_by_stage()
        _, execution = resolve(FinetuneSettings, self.finetuning_settings)
        self.hardware = Hardware(execution.device, execution.precision)
        if self.hardware.processes > 1:
            raise UsageError("ablate needs no launcher. Use --workers N to run a worker on each GPU.")
        studies = find_studies(request.studies or ["table5"])
        scale_name = request.scale or _default_scale(studies, self.hardware)
        self.scale = find_scale(scale_name, request)
        studies = choose_tasks(studies, self.scale, request)
        # Defaults that depend on this machine or folder are filled in, so that the request can be repeated anywhere.
        model = request.model or (None if request.corpus else _default_model(studies, self.scale))
        self.request = request.model_copy(update={"scale": scale_name, "model": model})

        # Each is looked up once, so that a model on the Hub cannot change in the middle of a study.
        self._find_model, self._tasks = cache(_find_finished_model), dict[str, tuple[TaskData, dict[str, Any]]]()
        self._task_cells: dict[tuple[Cell, bool], list[Cell]] = {}
        try:
            self.studies = [self._expand_variants(study) for study in studies]
            self.models = [
                self._model_cell(study, variant, seed)
                for study in self.studies
                for variant in study.variants
                for seed in ([None] if study.tasks else self._seeds(study))
            ]
            self.task_cells()
        except Unavailable as error:
            raise UsageError(f"{error}\nTo try a study with no data or download: gptcli ablate --scale demo") from error
        if request.preset and model and run_from_scratch(self._find_model(model)):
            log.warning(f"--preset has no effect: the study's own pretraining takes the settings of {model}.")

    @property
    def command(self) -> str:
        """The command that repeats the whole experiment."""
        request, left_out = self.request, {"studies", "settings", "dry_run", "rerun", "workers"}
        flags = request.model_dump(exclude=left_out, exclude_defaults=True)
        flags |= {key: ",".join(flags[key]) for key in ("tasks", "splits") if key in flags}  # these do not repeat
        return format_command(["ablate", *request.studies], flags, request.settings)

    def task_cells(self) -> list[Cell]:
        """Return the cells that fine-tune or score a model. They are planned again once its pretraining is done."""
        cells = []
        for base in self.models:
            if (key := (base, base.is_done)) not in self._task_cells:
                self._task_cells[key] = [cell for task in base.study.tasks for cell in self._cells_of(base, task)]
            cells += self._task_cells[key]
        return cells

    def runs(self) -> list[Cell]:
        """Return each different run once: pretraining first, then by seed and task, so that pairs finish early."""
        cells, unique = self.task_cells(), dict[object, Cell]()
        tasks = [cell.task.name for cell in cells]
        cells.sort(key=lambda cell: (cell.seed or 0, tasks.index(cell.task.name)))
        for cell in [*sorted(self.models, key=lambda cell: cell.seed or 0), *cells]:
            if cell.job:
                unique.setdefault(cell.folder or repr(sorted(cell.arguments.items())), cell)
        return list(unique.values())

    def overridden(self) -> list[str]:
        """Return the settings that a variant asks for, but that the command line replaces."""
        keys = []
        for cell in [*self.models, *self.task_cells()]:
            asked = {"pretrain": cell.variant.pretraining, "finetune": cell.variant.settings}.get(cell.job or "", {})
            prefix = "pretraining." if cell.job == "pretrain" else ""
            keys += [prefix + key for key, value in asked.items() if cell.arguments.get(key) != value]
        return list(dict.fromkeys(keys))

    def _seeds(self, study: Study) -> range:
        return range(self.request.seeds or study.seeds or self.scale.seeds)

    def _expand_variants(self, study: Study) -> Study:
        if "all" not in study.vary.values():
            return study.expanded(layers=0)
        first = study.model_copy(update={"claims": []}).expanded(layers=0).variants[0]
        return study.expanded(self._model_cell(study, first, None).model.config.n_layer)

    def _model_cell(self, study: Study, variant: Variant, seed: int | None) -> Cell:
        """A variant uses its model as it is, unless it changes the pretraining or needs snapshots that are missing."""
        name = variant.model or (None if variant.corpus else self.request.model)
        model = self._find_model(name) if name else None
        record = run_from_scratch(model)
        corpus = variant.corpus or self.request.corpus or (record.inputs.corpus if record else None if model else [])
        changes = merge_layers(study.pretraining, variant.pretraining, {} if seed is None else {"seed": seed})
        is_checkpoint = variant.model and not changes and ("@" in variant.model or corpus is None)
        needs_snapshots = study.zero_shot and not is_checkpoint
        if model:
            given = Cell(self.request, study, variant, model, seed=seed)
            if not changes and (not needs_snapshots or snapshots_in(model.folder)):
                if model.config.backbone == "lstm":
                    raise UsageError(f"{name} is an LSTM. A study starts from a Transformer, and makes its own LSTM.")
                if variant.corpus:
                    raise UsageError(f'The variant "{variant.name}" has a model, so its corpus would go unused.')
                return given
            need = "a pretrained LSTM" if changes == {"backbone": "lstm"} else "its own pretraining"
            missing = f"needs {need if changes else 'pretraining snapshots'}, and the corpus of {name} is"
            uses_recorded = not variant.corpus and not self.request.corpus
            if corpus is None or (uses_recorded and not all(Path(one).exists() for one in corpus if Path(one).anchor)):
                return replace(given, unavailable=f"{missing} not available: add --corpus")

        assert corpus is not None
        defaults = self.scale.pretraining
        if record:  # the new model gets the settings and the token budget of the given one
            snapshots = record.settings["snapshots"] or defaults.get("snapshots", 0)
            length = {"steps": record.steps, "epochs": None, "minutes": None, "fit_to_minutes": False}
            defaults = record.settings | length | {"snapshots": snapshots}
        settings = merge_layers(defaults, changes, self.pretraining_settings, {"save_weights": True})
        if self.request.version == 1:
            settings = legacy.with_version_1_lstm(settings)
        tokenizer = model.name if model and "vocab_size" not in changes else None
        plan = plan_pretraining(corpus, self.scale.preset, tokenizer, None, settings)
        if record and uses_recorded and plan.corpus.fingerprint != record.fingerprints["corpus"]:
            return replace(given, unavailable=f"{missing} not what it was: add --corpus")
        if plan.settings.fit_to_minutes:
            raise UsageError("A study cannot size its own model. Pretrain with --preset auto, and pass that --model.")
        if plan.settings.minutes:
            raise UsageError("A study gives its models equal token budgets, so their length is in steps, not minutes.")
        if needs_snapshots and not plan.settings.snapshots:
            raise UsageError("A zero-shot study needs snapshots, and the scale or --set has turned them off.")
        config = new_config(plan.settings, plan.tokenizer.size if plan.tokenizer else plan.settings.vocab_size)
        new = StoredModel(f'The model of "{variant.name}" in {study.name}', Path(), config, is_stock=False, run=None)
        arguments = {"corpus": corpus, "preset": self.scale.preset, "tokenizer": tokenizer} | settings
        return Cell(self.request, study, variant, new, "pretrain", arguments, plan, seed=seed)

    def _cells_of(self, base: Cell, task: str | OwnFiles) -> list[Cell]:
        study, variant = base.study, base.variant
        if repr(task) not in self._tasks:
            self._tasks[repr(task)] = _read_task(task, self.request.data, self.request.version)
        data, arguments = self._tasks[repr(task)]
        cell = Cell(self.request, study, variant, base.model, base=base, data=data, unavailable=base.unavailable)
        # A layer that gives one length drops the others, so --epochs has to come along with --steps.
        asked = self.finetuning_settings
        keys = ["max_examples", "max_train_examples", *(["steps", "epochs"] if "steps" in asked else [])]
        for_every_run = {key: value for key, value in asked.items() if key in keys}
        # A scale caps the paper's tasks. A user's own file is used whole, and with the defaults of `finetune --train`.
        defaults = dict(self.scale.settings)
        if data.task.layout and self.request.version == 1:
            defaults |= legacy.VERSION_1_OWN_FILE_SETTINGS
        elif data.task.layout:
            defaults = {key: value for key, value in defaults.items() if key not in keys[:2]}
        settings = merge_layers(defaults, study.settings, asked, variant.settings, for_every_run)
        if data.task.layout and "method" not in settings:  # all variants get one method, to be comparable
            settings["method"] = min(default_method(study.settings | asked | v.settings) for v in study.variants)
        if base.unavailable:
            return [replace(cell, seed=seed) for seed in ([None] if study.zero_shot else self._seeds(study))]

        def stored(folder: Path) -> StoredModel:
            is_given = base.job is None and folder == base.folder
            return self._find_model(folder) if base.is_done and not is_given else base.model

        assert base.folder is not None
        cells = []
        if study.zero_shot:
            cap = resolve(FinetuneSettings, data.task.settings, settings)[0].max_examples
            split, train = zero_shot_splits(data, cell.splits[0], cap)
            precision = self.hardware.precision if self.hardware.is_precision_named else None
            arguments = arguments | {"split": split.name, "precision": precision, "max_examples": cap}
            for step, folder in _snapshots(base).items():
                plan = ZeroShotPlan(stored(folder), data.task, [split], train, self.hardware)
                own = arguments | {"model": str(folder) if base.job else plan.start.name}
                cells.append(replace(cell, job="eval", arguments=own, plan=plan, step=step))
            return cells
        # Every cell scores the splits that any of the paper's studies reports, so that those studies can share it.
        settings["also_score"] = ",".join(sorted({"train", data.task.report_split, *cell.splits} - {"dev"}))
        arguments = arguments | {"model": str(base.folder) if base.job else base.model.name} | settings
        for seed in self._seeds(study):
            tuning = plan_finetuning(data, stored(base.folder), settings | {"seed": seed})
            cells.append(replace(cell, job="finetune", arguments=arguments | {"seed": seed}, plan=tuning, seed=seed))
        return cells


def _default_scale(studies: list[Study], hardware: Hardware) -> str:
    scales = {study.scale or ("gpu" if hardware.device.type == "cuda" else "cpu") for study in studies}
    if len(scales) > 1:
        raise UsageError(f"These studies are sized for {' and '.join(sorted(scales))}. Choose one with --scale.")
    return scales.pop()


def _default_model(studies: list[Study], scale: Scale) -> str | None:
    """Return None if every variant names its own model or corpus, or if the built-in text is to be the corpus."""
    all_have_their_own = all(
        {"model", "corpus"} & study.vary.keys() or all(v.model or v.corpus for v in study.variants) for study in studies
    )
    return None if all_have_their_own or scale.tasks or not any(study.tasks for study in studies) else default_model()


def _read_task(task: str | OwnFiles, folder: str | Path | None, version: int) -> tuple[TaskData, dict[str, Any]]:
    """Return a task's data, and the arguments that name it to a job."""
    if isinstance(task, str):
        data = TaskData.locate(find_task(task), folder, folders_beside(task))
        return data, {"task": task, "data": (folder or data.origin["data"]) if data.origin else None}
    data = (legacy.read_version_1_task if version == 1 else read_task)(task.train, task.dev, task)
    data.task = data.task.model_copy(update={"name": task.name or data.task.name})
    return data, task.model_dump(exclude={"name"}, exclude_defaults=True)


def _snapshots(base: Cell) -> dict[int | None, Path]:
    """Return a model's snapshots by step. Before its pretraining is done, return those that are known to come."""
    assert base.folder is not None
    if isinstance(base.plan, PretrainPlan) and not base.is_done:
        settings = base.plan.settings
        steps = snapshot_steps(settings.snapshots, settings.steps) if settings.steps else [None]
        return {step: base.folder / str(step) for step in steps}
    if snapshots := snapshots_in(base.folder):
        return dict(snapshots.items())
    named = CHECKPOINT.findall(base.model.name)  # a published checkpoint is a snapshot itself
    return {int(named[-1]) if named else None: base.folder}


def run_from_scratch(model: StoredModel | None) -> RunRecord | None:
    """Return the run of a model that gptcli pretrained from scratch. Other models can be pretrained to match it."""
    run = model.run if model else None
    return run if run and run.command == "pretrain" and not run.inputs.model else None


def _find_finished_model(name: str | Path) -> StoredModel:
    model = find_model(name)
    if model.unfinished:
        raise UsageError(f"The run in {name} is unfinished, so a study's cells would start from different weights.")
    return model
