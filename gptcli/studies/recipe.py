"""Studies and scales as records. docs/reproducing.md describes each key."""

import math
import re
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from gptcli.data.tasks.examples import FileFlags
from gptcli.data.tasks.recipe import Task
from gptcli.errors import UsageError, suggest
from gptcli.metrics import METRICS
from gptcli.records import Many, Recipe, Record, as_list, find_recipe, match_name, read_recipe, recipes_root
from gptcli.results import can_be_averaged, mean_of_all
from gptcli.settings import Execution, FinetuneSettings, PretrainSettings

MOST_SEEDS = _MOST_VARIANTS = 1000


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
    paper_average: float | None = None  # as published, which rounding sets apart from the mean of those scores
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
        """Sort one combination of `vary` into this variant's fields. The paper's scores are then another's."""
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
    least_train_examples: int = Field(0, ge=0)  # runs on fewer are not what the claim is about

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
    seeds: int | None = Field(None, ge=1, le=MOST_SEEDS)
    least_train_examples: int = Field(500, ge=1)  # with fewer, --minutes takes fewer tasks
    splits: list[str] = []  # by default each task's report_split
    zero_shot: bool = False
    average: bool = False
    figure: str | None = None  # a varied setting, updates or curves
    claims: list[Claim] = []
    notes: list[str] = []
    _paths: dict[str, str] = {}  # of the models and corpora that lie beside the study's file, by their names in it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.is_run_itself and not self.include:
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
        for key in self.keys if self.is_run_itself else []:
            _check_key(key, has_tasks=bool(self.tasks))
        return self

    @property
    def is_run_itself(self) -> bool:
        """A study that only includes others is not."""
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
        """Return what else tells a variant from the others, and its value of `key`, as the study spells it."""
        if key not in self.vary:
            changes = [f"{other}={value}" for other, value in variant.changes.items() if other != key]
            return ", ".join(changes), str(variant.changes.get(key, "default"))
        value = str(variant._chosen[key])
        others = f", {variant.name}, ".replace(f", {key}={value}, ", ", ")
        return others.strip(", "), value

    @property
    def comparisons(self) -> list[Claim]:
        """Without claims, each fine-tuned or pretrained variant is set against the first."""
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

    def spread(self, layers: int) -> Self:
        """Return the study with `vary` multiplied out into variants, for a model of so many layers."""
        values = [range(layers + 1) if listed == "all" else listed for listed in self.vary.values()]
        if len(self.variants) * math.prod(map(len, values)) > _MOST_VARIANTS:
            raise UsageError(f"{self.name} varies into more than the limit of {_MOST_VARIANTS:,} variants.")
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
    seeds: int = Field(1, ge=1, le=MOST_SEEDS)


def find_scale(name: str) -> Scale:
    known = {path.stem: path for path in sorted((recipes_root() / "studies" / "scales").glob("*.yaml"))}
    if name not in known and not Path(name).is_file():
        raise UsageError(f'There is no scale "{name}". {suggest(name, known)}')
    return read_recipe(Scale, known.get(name, Path(name)))


def find_studies(names: list[str], within: tuple[Path, ...] = ()) -> list[Study]:
    """Read studies and those that they include. Paths in a study file are relative to that file."""
    studies: dict[str, Study] = {}
    for name in names:
        path = find_recipe("study", name)
        if path.resolve() in within:
            raise UsageError(f"The study {path} includes itself.")
        study = read_recipe(Study, path)
        found = find_studies([_beside(path, other) for other in study.include], (*within, path.resolve()))
        if study.is_run_itself:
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
