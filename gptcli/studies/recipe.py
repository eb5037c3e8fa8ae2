"""What a user asks of `ablate`: study files, scales and arguments. docs/experiments.md describes each key."""

import math
import re
import time
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.recipe import Task, find_task
from gptcli.data.user.task import name_of_file
from gptcli.errors import UsageError, suggest
from gptcli.metrics import METRICS
from gptcli.records import Many, Recipe, Record, as_list, find_recipe, match_name, read_recipe, recipes_root, validate
from gptcli.results import can_be_averaged, mean_of_all
from gptcli.runs import legacy
from gptcli.settings import Execution, FinetuneSettings, Names, PretrainSettings, require_known

MAX_SEEDS = _MAX_VARIANTS = 1000
STUDY_FORMAT_VERSION = 2


class StudyRequest(Record):
    """The arguments of `ablate`."""

    studies: Many = []
    scale: str | None = None
    model: str | Path | None = None
    corpus: Many = []
    data: str | Path | None = None
    tasks: Names = []
    splits: Names = []
    seeds: int | None = Field(None, ge=1, le=MAX_SEEDS)
    minutes: float | None = Field(None, gt=0, le=10**6)
    workers: int = Field(1, ge=1, le=256)
    preset: str | Path | None = None
    keep_weights: bool = False
    dry_run: bool = False
    rerun: bool = False
    out: Path = Path("runs/ablate")
    settings: dict[str, Any] = {}
    version: int = Field(STUDY_FORMAT_VERSION, exclude=True)  # of the format whose defaults apply
    began: float = Field(default_factory=time.time, exclude=True)

    @classmethod
    def of_flags(cls, flags: dict[str, Any]) -> Self:
        own = {key: flags[key] for key, field in cls.model_fields.items() if key in flags and not field.exclude}
        return validate(cls, own | {"settings": {key: flags[key] for key in flags if key not in own}}, "Option")

    @property
    def report_folder(self) -> Path:
        """The folder of this request's own report, which is named after its studies and any model."""
        names = [Path(study).stem for study in self.studies or ["table5"]] + [Path(self.model or "").name]
        return self.out / "reports" / re.sub(r"[^\w.]+", "-", "-".join(names)).strip("-.")[:80]

    def settings_by_stage(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort the settings into those of pretraining and those of fine-tuning."""
        for_pretraining, for_finetuning = {}, {}
        for key, value in ({"save_weights": self.keep_weights} | self.settings).items():
            name = key.removeprefix("pretraining.")
            require_known([name], *([PretrainSettings] if name != key else []))
            is_for_both = key == "steps" or key in Execution.model_fields
            if key == "seed":
                raise UsageError("A study takes --seeds N, and runs the seeds 0 to N-1.")
            if is_for_both or key in FinetuneSettings.model_fields:
                for_finetuning[key] = value
            if is_for_both or key not in FinetuneSettings.model_fields:
                for_pretraining[name] = self.settings.get(f"pretraining.{name}", value)
        return for_pretraining, for_finetuning


class OwnFiles(FileFlags):
    """A task on a user's files, with the keys of `finetune --train`."""

    train: str
    dev: str | None = None
    name: str | None = None


class Variant(Record):
    name: str
    title: str = ""
    model: str | None = None
    corpus: Many = []
    settings: dict[str, Any] = {}
    pretraining: dict[str, Any] = {}
    paper: Literal["tasks"] | dict[str, float] = {}  # "tasks": the scores in the tasks' own recipes
    paper_average: float | None = None  # as published: rounding makes it differ from the mean of those scores
    _chosen: dict[str, Any] = {}  # its values of `vary`

    @property
    def display_name(self) -> str:
        return self.title or self.name

    def paper_score(self, task: Task) -> float | None:
        return task.paper.get(task.metrics[0]) if self.paper == "tasks" else self.paper.get(task.name)

    @property
    def changes(self) -> dict[str, Any]:
        """Return what this variant sets, under the keys that `vary` would take."""
        sources = {key: value for key, value in (("model", self.model), ("corpus", self.corpus)) if value}
        return sources | self.settings | {f"pretraining.{key}": value for key, value in self.pretraining.items()}

    def changed_by(self, chosen: dict[str, Any]) -> Self:
        """Apply one combination of the values of `vary`. The paper's scores then no longer describe the variant."""
        changes: dict[str, Any] = {"settings": dict(self.settings), "pretraining": dict(self.pretraining)}
        for key, value in chosen.items():
            if key in ("model", "corpus"):
                changes[key] = str(value) if key == "model" else as_list(value)
            else:
                changes["pretraining" if "." in key else "settings"][key.removeprefix("pretraining.")] = value
        variant = self.model_copy(update=changes | {"paper": {}, "paper_average": None})
        variant._chosen = chosen
        return variant


class Claim(Record):
    text: str
    better: str  # a variant's name, or first or last
    worse: str
    tasks: list[str] = []
    least_train_examples: int = Field(0, ge=0)  # with fewer, the claim gets no verdict

    def covers(self, task: str) -> bool:
        return not self.tasks or match_name(task, self.tasks) is not None


class Study(Recipe):
    name: str = ""  # by default the file's
    include: list[str] = []
    tasks: list[str | OwnFiles] = []
    scale: str | None = None  # unless --scale gives another
    settings: dict[str, Any] = {}
    pretraining: dict[str, Any] = {}
    variants: list[Variant] = Field([Variant(name="default")], min_length=1)
    vary: dict[str, list[Any] | Literal["all"]] = {}
    seeds: int | None = Field(None, ge=1, le=MAX_SEEDS)
    least_train_examples: int = Field(500, ge=1)  # --minutes refuses a time that allows fewer
    splits: list[str] = []  # by default each task's report_split
    zero_shot: bool = False
    average: bool = False
    figure: str | None = None  # a varied setting, updates or curves
    claims: list[Claim] = []
    notes: list[str] = []
    _paths: dict[str, str] = {}  # of the models and corpora that lie beside the study's file, by their names in it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.has_own_runs and not self.include:
            raise ValueError("a study needs tasks, variants or vary, or other studies to include")
        if any(values == [] or (values == "all" and key != "transfer_layers") for key, values in self.vary.items()):
            raise ValueError("each key of vary takes a list of values, and only transfer_layers takes all")
        if len({variant.name for variant in self.variants}) < len(self.variants):
            raise ValueError("two variants have the same name")
        if "seed" in self.keys or ("pretraining.seed" in self.keys and not self.tasks):
            raise ValueError("seeds are set with seeds: N or --seeds N, not as a setting")
        if self.zero_shot and self.claims:
            raise ValueError("claims compare fine-tuned variants, so a zero_shot study cannot have them")
        if self.zero_shot and not self.tasks:
            raise ValueError("a zero_shot study needs tasks")
        if self.figure == "updates" and not self.zero_shot:
            raise ValueError("the figure updates needs zero_shot: true")
        if self.figure not in (None, "updates", "curves") and self.swept_key is None:
            advice = suggest(self.figure, [*self.varied_keys, "curves"])
            raise ValueError(f'the figure "{self.figure}" is not a setting that is varied. {advice}')
        for key in self.keys if self.has_own_runs else []:
            _check_key(key, has_tasks=bool(self.tasks))
        return self

    @property
    def has_own_runs(self) -> bool:
        """Tell whether the study has runs of its own, rather than only including other studies."""
        has_rows = self.vary or self.pretraining or "variants" in self.model_fields_set
        return bool(self.tasks or (has_rows and not self.include))

    @property
    def varied_keys(self) -> list[str]:
        return list(dict.fromkeys([*self.vary, *(key for variant in self.variants for key in variant.changes)]))

    @property
    def keys(self) -> list[str]:
        return [*self.varied_keys, *self.settings, *(f"pretraining.{key}" for key in self.pretraining)]

    @property
    def swept_key(self) -> str | None:
        """Return the setting to draw the score against: the one that `figure` names, or the only varied number."""
        if self.figure:
            spellings = ["transfer_layers"] if self.figure == "layers" else [self.figure]
            spellings.append(f"pretraining.{self.figure}")
            return next((key for key in spellings if key in self.varied_keys), None)
        numeric = [key for key, values in self.vary.items() if values == "all" or _count_numbers(values) > 1]
        return numeric[0] if len(numeric) == 1 else None

    def place_in_sweep(self, variant: Variant, key: str) -> tuple[str, str]:
        """Return the label of a variant's line in a plot against `key`, and its value of `key`."""
        if key not in self.vary:
            changes = [f"{other}={value}" for other, value in variant.changes.items() if other != key]
            return ", ".join(changes), str(variant.changes.get(key, "default"))
        value = str(variant._chosen[key])
        others = f", {variant.name}, ".replace(f", {key}={value}, ", ", ")
        return others.strip(", "), value

    @property
    def comparisons(self) -> list[Claim]:
        """Return the claims to test. By default, each variant is compared with the first."""
        if self.claims or self.zero_shot:
            return self.claims
        first, *others = self.variants
        return [
            Claim(text=f"{other.display_name} beats {first.display_name}", better=other.name, worse=first.name)
            for other in others
        ]

    def paper_difference(self, claim: Claim, tasks: list[Task]) -> float | None:
        """Return what the paper found for a claim, as a mean over those of the tasks that it covers."""
        by_name = {variant.name: variant for variant in self.variants}
        tasks = [task for task in tasks if claim.covers(task.name)]
        if not tasks or not can_be_averaged([task.metrics[0] for task in tasks]):
            return None
        gains: list[float | None] = []
        for task in tasks:
            better, worse = (by_name[name].paper_score(task) for name in (claim.better, claim.worse))
            sign = METRICS[task.metrics[0]].sign
            gains.append(None if better is None or worse is None else sign * (better - worse))
        return mean_of_all(gains)

    def look_for_weights_in(self, folder: Path) -> None:
        """Have the variants' models and corpora looked for in the study's own folder first."""
        names = [str(model) for model in self.vary.get("model", [])]
        names += [source for corpus in self.vary.get("corpus", []) for source in as_list(corpus)]
        names += [name for variant in self.variants for name in (variant.model, *variant.corpus) if name]
        self._paths = {name: str(folder / name) for name in names if (folder / name).exists()}

    def expanded(self, layers: int) -> Self:
        """Return the study with `vary` multiplied out into variants, for a model of so many layers."""
        values = [range(layers + 1) if listed == "all" else listed for listed in self.vary.values()]
        if len(self.variants) * math.prod(map(len, values)) > _MAX_VARIANTS:
            raise UsageError(f"{self.name} varies into more than the limit of {_MAX_VARIANTS:,} variants.")
        combinations = [dict(zip(self.vary, combination, strict=True)) for combination in product(*values)]
        variants = [self._varied(variant, chosen) for variant in self.variants for chosen in combinations]
        names = {"first": variants[0].name, "last": variants[-1].name} | {one.name: one.name for one in variants}
        for name in (name for claim in self.claims for name in (claim.better, claim.worse) if name not in names):
            raise UsageError(f'A claim of {self.name} names the variant "{name}". {suggest(name, names)}')
        claims = [
            claim.model_copy(update={"better": names[claim.better], "worse": names[claim.worse]})
            for claim in self.claims
        ]
        return self.model_copy(update={"variants": variants, "claims": claims})

    def _varied(self, variant: Variant, chosen: dict[str, Any]) -> Variant:
        """Return a variant with one combination of `vary`, and with the paths at which its weights are found."""
        if chosen:
            own_name = [variant.name] if "variants" in self.model_fields_set else []
            name = ", ".join([*own_name, *(f"{key}={value}" for key, value in chosen.items())])
            title = "" if self.tasks else name.replace("pretraining.", "")  # which is then the only stage
            variant = variant.changed_by(chosen).model_copy(update={"name": name, "title": title})
        model = self._paths.get(variant.model or "", variant.model)
        corpus = [self._paths.get(source, source) for source in variant.corpus]
        return variant.model_copy(update={"model": model, "corpus": corpus})


def as_number(value: object) -> float | None:
    """YAML reads 1e-3 as text."""
    return float(str(value)) if re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", str(value), re.IGNORECASE) else None


def _count_numbers(values: list[Any]) -> int:
    return sum(as_number(value) is not None for value in values)


def _check_key(key: str, has_tasks: bool) -> None:
    for_finetuning = [*FinetuneSettings.model_fields, *Execution.model_fields]
    for_pretraining = [f"pretraining.{name}" for name in (*PretrainSettings.model_fields, *Execution.model_fields)]
    known = ["model", "corpus", *for_pretraining, *(for_finetuning if has_tasks else [])]
    if key in known:
        return
    if f"pretraining.{key}" in known:
        why = "is not a setting of fine-tuning" if has_tasks else "would apply to fine-tuning, and there are no tasks"
        raise ValueError(f'"{key}" {why}. Did you mean "pretraining.{key}"?')
    if key in for_finetuning:
        raise ValueError(f'"{key}" is a setting of fine-tuning, so the study needs tasks')
    raise ValueError(f'there is no setting "{key}". {suggest(key, known)}')


class Scale(Recipe):
    preset: str
    pretraining: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    tasks: list[str] = []  # if given, these stand for every study's tasks, and the default corpus is the built-in text
    seeds: int = Field(1, ge=1, le=MAX_SEEDS)


def find_scale(name: str, request: StudyRequest) -> Scale:
    known = {path.stem: path for path in sorted((recipes_root() / "studies" / "scales").glob("*.yaml"))}
    if name not in known and not Path(name).is_file():
        raise UsageError(f'There is no scale "{name}". {suggest(name, known)}')
    scale = read_recipe(Scale, known.get(name, Path(name)))
    scale = scale.model_copy(update=legacy.VERSION_1_SCALES.get(name) if request.version == 1 else None)
    return scale.model_copy(update={"preset": request.preset or scale.preset})


def choose_tasks(studies: list[Study], scale: Scale, request: StudyRequest) -> list[Study]:
    """Apply --tasks and --splits. --tasks narrows the studies, and a task that none of them lists is added to each."""

    def name_of(task: str | OwnFiles) -> str:
        return find_task(task).name if isinstance(task, str) else task.name or name_of_file(Path(task.train))

    own_names = {name_of(task) for study in studies for task in study.tasks}
    wanted = {name if name in own_names else find_task(name).name: name for name in request.tasks}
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
            raise UsageError(f"Two tasks of {study.name} have the same name. Rename one of them.")
        changes: dict[str, Any] = {"tasks": tasks, "splits": request.splits or study.splits}
        if tasks != study.tasks and "variants" in study.model_fields_set:  # the paper's averages are over all its tasks
            changes["variants"] = [variant.model_copy(update={"paper_average": None}) for variant in study.variants]
        if tasks or not study.tasks:
            chosen.append(study.model_copy(update=changes))
    if not chosen:
        raise UsageError(f"None of the tasks {', '.join(request.tasks)} has a zero-shot rule.")
    if not all(study.tasks for study in chosen) and "pretraining.seed" in request.settings:
        raise UsageError("A study without tasks takes --seeds N, and pretrains with the seeds 0 to N-1.")
    for key, value in request.settings.items():
        if key in FinetuneSettings.model_fields and key != "steps" and not any(study.tasks for study in chosen):
            hint = f"--set pretraining.{key}={value}" if key in PretrainSettings.model_fields else "--tasks"
            raise UsageError(f"{key} would apply to fine-tuning, and this study has no tasks. Use {hint}.")
    return chosen


def find_studies(names: list[str], within: tuple[Path, ...] = ()) -> list[Study]:
    """Read studies and those that they include. Paths in a study file are relative to that file."""
    studies: dict[str, Study] = {}
    for name in names:
        path = find_recipe("study", name)
        if path.resolve() in within:
            raise UsageError(f"The study {path} includes itself.")
        study = read_recipe(Study, path)
        found = find_studies([_beside(path, other) for other in study.include], (*within, path.resolve()))
        if study.has_own_runs:
            tasks = [_task_beside(path, task) for task in study.tasks]
            scale = study.scale and _beside(path, study.scale)
            placed = study.model_copy(update={"name": study.name or path.stem, "tasks": tasks, "scale": scale})
            placed.look_for_weights_in(path.parent)
            found.append(placed)
        for one in found:
            if studies.setdefault(one.name, one) != one:
                raise UsageError(f'Two different studies are named "{one.name}". Give one another name.')
    return list(studies.values())


def _beside(study: Path, name: str) -> str:
    return str(study.parent / name) if (study.parent / name).is_file() else name


def _task_beside(study: Path, task: str | OwnFiles) -> str | OwnFiles:
    if isinstance(task, str):
        is_recipe = Path(task).suffix in ("", ".yaml", ".yml")
        return _beside(study, task) if is_recipe else OwnFiles(train=_beside(study, task))
    return task.model_copy(update={"train": _beside(study, task.train), "dev": task.dev and _beside(study, task.dev)})
