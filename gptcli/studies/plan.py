"""Studies, a scale and flags become cells: one for each variant, task and seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gptcli.data.own.task import name_of_file, read_task
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.errors import UsageError
from gptcli.jobs.arguments import folders_beside
from gptcli.jobs.evaluate_language_model import zero_shot_splits
from gptcli.jobs.finetune_plan import plan_finetuning, split_to_score, splits_for
from gptcli.runs.models import StoredModel
from gptcli.settings import FinetuneSettings, merge_layers, resolve
from gptcli.studies.recipe import OwnFiles, Scale, Study, Variant
from gptcli.studies.starts import ModelSources, StartingModel
from gptcli.studies.work import Finetuning, Words, Work, Workplace, ZeroShotScoring, as_assignments, as_flags


@dataclass(frozen=True)
class StudyTask:
    data: TaskData
    flags: Words  # that name it on a command line

    @property
    def name(self) -> str:
        return self.data.task.name

    @property
    def name_for_flag(self) -> str:
        """What --tasks calls it: a recipe as it was given, which may be by its file."""
        return str(self.flags[1]) if self.flags[0] == "--task" else self.name


@dataclass(frozen=True)
class VariantModel:
    """The model that a variant starts from. A study without tasks has one for each seed, and nothing else."""

    study: Study
    variant: Variant
    start: StartingModel
    seed: int | None = None

    @property
    def is_scored(self) -> bool:
        """Tell whether its held-out text gives the study's scores."""
        return self.seed is not None

    def __str__(self) -> str:
        return self.variant.display_name if self.seed is None else f"{self.variant.display_name}, seed {self.seed}"


@dataclass
class Cell:
    study: Study
    variant: Variant
    task: StudyTask
    start: StartingModel
    overrides: dict[str, Any]
    settings: FinetuneSettings
    seed: int | None = None
    step: int | None = None  # of the snapshot, in a zero-shot study
    work: Work | None = None  # None until the starting weights exist, as their content is part of its name

    @property
    def splits(self) -> list[str]:
        return splits_to_score(self.study, self.task.data)

    @property
    def run_key(self) -> str:
        """Equal for cells that are one run, even before their weights exist."""
        source = self.start.pretraining or self.start.given
        return repr((source and source.folder, self.task.flags, self.overrides, self.seed, self.step))

    def scored_split(self, name: str) -> Split:
        return split_to_score(self.task.data, name, self.settings)

    def __str__(self) -> str:
        which = f"step {self.step:,}" if self.step is not None else "" if self.seed is None else f"seed {self.seed}"
        return ", ".join(filter(None, [self.variant.display_name, self.task.data.task.display_name, which]))


class Choice(BaseModel):
    """What `--minutes` chose for a study to end in its time."""

    tasks: list[str]
    max_train_examples: int | None
    seeds: int | None
    pretraining_steps: int | None = None
    seconds: float
    unanswered: list[str] = []

    @property
    def settings(self) -> dict[str, int]:
        chosen = {"max_train_examples": self.max_train_examples, "pretraining.steps": self.pretraining_steps}
        return {key: value for key, value in chosen.items() if value}


@dataclass
class Plan:
    place: Workplace
    scale_name: str
    sources: ModelSources
    overrides: dict[str, Any]
    seeds: int | None
    studies: list[tuple[Study, list[StudyTask]]]
    command: str = ""  # that repeats the whole study
    choice: Choice | None = None
    _works: dict[str, Work] = field(default_factory=dict)

    def models(self) -> list[VariantModel]:
        return [
            VariantModel(study, variant, self.sources.start_of(study, variant, seed), seed)
            for study, tasks in self.studies
            for variant in study.variants
            for seed in ([None] if tasks else self._seeds_of(study))
        ]

    def cells(self) -> list[Cell]:
        """Return the cells as they stand now. Finishing a pretraining gives more of them their work."""
        return [cell for study, tasks in self.studies if tasks for cell in self._cells_of(study, tasks)]

    def works(self) -> list[Work]:
        """Return each run once, as far as it can be planned yet."""
        works = [*(model.start.pretraining for model in self.models()), *(cell.work for cell in self.cells())]
        return list({work.folder: work for work in works if work}.values())

    def overruled(self) -> list[str]:
        """Return the settings that a variant asks for and does not get, as the command line has another value."""
        keys = []
        for cell in self.cells():
            keys += [key for key, value in cell.variant.settings.items() if cell.overrides.get(key) != value]
        for model in self.models():
            asked = model.variant.pretraining
            given = merge_layers(asked, self.sources.overrides)
            keys += [f"pretraining.{key}" for key, value in asked.items() if given.get(key) != value]
        return list(dict.fromkeys(keys))

    def _seeds_of(self, study: Study) -> range:
        return range(self.seeds or study.seeds or self.sources.scale.seeds)

    def _cells_of(self, study: Study, tasks: list[StudyTask]) -> list[Cell]:
        cells = []
        for variant, task in product(study.variants, tasks):
            start, overrides = self.sources.start_of(study, variant), self._overrides(study, variant, task)
            settings, _ = resolve(FinetuneSettings, task.data.task.settings, overrides)
            cell = Cell(study, variant, task, start, overrides, settings)
            if study.zero_shot:
                zero_shot_splits(task.data, cell.splits[0], settings.max_examples)
                cells += [self._with_work(replace(cell, step=step), path) for step, path in start.snapshots().items()]
            else:
                splits_for(task.data, settings)
                cells += [self._with_work(replace(cell, seed=seed), start.folder) for seed in self._seeds_of(study)]
        return cells

    def _overrides(self, study: Study, variant: Variant, task: StudyTask) -> dict[str, Any]:
        recipe, scale = task.data.task, self.sources.scale
        # A layer that gives one length drops the others, so --epochs has to come along with --steps.
        keys = ["max_examples", "max_train_examples", *(["steps", "epochs"] if "steps" in self.overrides else [])]
        for_every_run = {key: value for key, value in self.overrides.items() if key in keys}
        overrides = merge_layers(scale.settings, study.settings, self.overrides, variant.settings, for_every_run)
        if study.zero_shot:
            return overrides
        # Every cell scores what any of the paper's studies asks for, so that they can share it.
        splits = {"train", recipe.report_split, *splits_to_score(study, task.data)} - {"dev"}
        return overrides | {"also_score": ",".join(sorted(splits))}

    def _with_work(self, cell: Cell, folder: Path | None) -> Cell:
        if folder is None:
            return cell
        key = repr((str(folder), cell.task.flags, cell.overrides, cell.seed, cell.splits))
        if key not in self._works:
            given = cell.start.given
            model = given if given and given.folder == folder else self.sources.find_model(folder)
            self._works[key] = self._zero_shot(cell, model) if cell.study.zero_shot else self._finetuning(cell, model)
        cell.work = self._works[key]
        return cell

    def _finetuning(self, cell: Cell, model: StoredModel) -> Work:
        settings = cell.overrides | {"seed": cell.seed}
        command = ["gptcli", "finetune", *cell.task.flags, "--model", model.name]
        if cell.task.data.task.layout and "method" not in settings:  # with --train, the default is another
            command += ["--method", "paper"]
        command += as_assignments(settings, ["save_weights"])
        return Finetuning(self.place, plan_finetuning(cell.task.data, model, settings), command)

    def _zero_shot(self, cell: Cell, model: StoredModel) -> Work:
        cap = cell.settings.max_examples
        split, train = zero_shot_splits(cell.task.data, cell.splits[0], cap)
        command = ["gptcli", "eval", model.name, "--zero-shot", *cell.task.flags, "--split", split.name]
        if self.place.hardware.is_precision_named:  # under auto, a model may be scored in another
            command += ["--precision", self.place.hardware.precision]
        if cap:
            command += ["--max-examples", cap]
        return ZeroShotScoring(self.place, model, cell.task.data.task, (split, train), command)


def splits_to_score(study: Study, data: TaskData) -> list[str]:
    """A study may ask for test beside other splits, and then gets it for the tasks that have its labels."""
    asked = study.splits or [data.task.report_split]
    return [name for name in asked if name != "test" or len(asked) == 1 or data.has_test_labels]


def choose_tasks(
    studies: list[Study], scale: Scale, asked: Sequence[str], data: str | Path | None
) -> list[tuple[Study, list[StudyTask]]]:
    """Find every study's data. `asked` narrows the studies, and a task that none of them lists is added to each."""

    def name_of(task: str | OwnFiles) -> str:
        return find_task(task).name if isinstance(task, str) else task.name or name_of_file(Path(task.train))

    own_names = {name_of(task) for study in studies for task in study.tasks}
    wanted = {name if name in own_names else find_task(name).name: name for name in asked}
    found: dict[str, StudyTask] = {}
    chosen = []
    for study in studies:
        tasks = study.tasks
        if wanted:
            extra = [task for name, task in wanted.items() if name not in own_names]
            tasks = [task for task in tasks if name_of(task) in wanted]
            tasks += [task for task in extra if not study.zero_shot or find_task(task).zero_shot]
        elif tasks and scale.tasks and all(isinstance(task, str) and not Path(task).suffix for task in tasks):
            tasks = list(scale.tasks)
        if len(set(map(name_of, tasks))) < len(tasks):
            raise UsageError(f"Two tasks of {study.name} have the same name. Give one another.")
        for task in tasks:
            if repr(task) not in found:
                found[repr(task)] = _locate(task, data)
        if tasks or not study.tasks:
            chosen.append((study, [found[repr(task)] for task in tasks]))
    if not chosen:
        raise UsageError(f"None of the tasks {', '.join(asked)} has a zero-shot rule.")
    return chosen


def _locate(task: str | OwnFiles, data: str | Path | None) -> StudyTask:
    if isinstance(task, str):
        found = TaskData.locate(find_task(task), data, folders_beside(task))
        return StudyTask(found, ["--task", task, *(["--data", data or found.origin["data"]] if found.origin else [])])
    found = read_task(task.train, task.dev, task)
    found.task = found.task.model_copy(update={"name": task.name or found.task.name})
    return StudyTask(found, as_flags(task.model_dump(exclude={"name"}, exclude_defaults=True)))
