"""Studies and scales as records. docs/reproducing.md describes each key."""

import math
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

    @property
    def display_name(self) -> str:
        return self.title or self.name

    def paper_score(self, task: Task) -> float | None:
        return task.paper.get(task.metrics[0]) if self.paper == "tasks" else self.paper.get(task.name)

    def changed_by(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Sort one combination of `vary` into this variant's fields."""
        changes: dict[str, Any] = {"settings": dict(self.settings), "pretraining": dict(self.pretraining)}
        for key, value in chosen.items():
            if key in ("model", "corpus"):
                changes[key] = str(value) if key == "model" else as_list(value)
            else:
                changes["pretraining" if "." in key else "settings"][key.removeprefix("pretraining.")] = value
        return changes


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
    settings: dict[str, Any] = {}
    variants: list[Variant] = Field([Variant(name="default")], min_length=1)
    vary: dict[str, list[Any] | Literal["all"]] = {}
    seeds: int | None = Field(None, ge=1, le=MOST_SEEDS)
    least_train_examples: int = Field(500, ge=1)  # with fewer, --minutes takes fewer tasks
    splits: list[str] = []  # by default each task's report_split
    zero_shot: bool = False
    average: bool = False
    figure: Literal["layers", "updates"] | None = None
    claims: list[Claim] = []
    notes: list[str] = []
    _paths: dict[str, str] = {}  # where the models and corpora of `vary` are, by their variants' names

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.tasks and not self.include:
            raise ValueError("a study needs tasks, or other studies to include")
        if any(values == [] or (values == "all" and key != "transfer_layers") for key, values in self.vary.items()):
            raise ValueError("each key of vary takes a list of values, and only transfer_layers takes all")
        if len({variant.name for variant in self.variants}) < len(self.variants):
            raise ValueError("two variants have the same name")
        if "seed" in {*self.vary, *self.settings, *(key for variant in self.variants for key in variant.settings)}:
            raise ValueError("seeds are set with seeds: N or --seeds N, not as a setting")
        if self.zero_shot and self.claims:
            raise ValueError("claims compare fine-tuned variants, so a zero_shot study cannot have them")
        if (self.figure == "layers" and "transfer_layers" not in self.vary) or (
            self.figure == "updates" and not self.zero_shot
        ):
            raise ValueError("the figure layers needs vary: {transfer_layers: …}, and updates needs zero_shot: true")
        return self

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

    def with_weights_in(self, folder: Path) -> Self:
        """Look for the variants' models and corpora in the study's own folder first."""

        def near(name: Any) -> Any:
            return str(folder / name) if isinstance(name, str) and (folder / name).exists() else name

        study = self.model_copy()
        if any(variant.model or variant.corpus for variant in self.variants):
            variants = [
                v.model_copy(update={"model": near(v.model), "corpus": list(map(near, v.corpus))})
                for v in self.variants
            ]
            study = self.model_copy(update={"variants": variants})
        study._paths = {f"{key}={name}": near(name) for key in ("model", "corpus") for name in self.vary.get(key, [])}
        return study

    def spread(self, layers: int) -> Self:
        """Return the study with `vary` multiplied out into variants, for a model of so many layers."""
        values = [range(layers + 1) if listed == "all" else listed for listed in self.vary.values()]
        if len(self.variants) * math.prod(map(len, values)) > _MOST_VARIANTS:
            raise UsageError(f"{self.name} varies into more than the limit of {_MOST_VARIANTS:,} variants.")
        variants = []
        for variant, combination in product(self.variants, product(*values)):
            chosen = dict(zip(self.vary, combination, strict=True))
            label = [f"{key}={value}" for key, value in chosen.items()]
            name = ", ".join(label if label and "variants" not in self.model_fields_set else [variant.name, *label])
            unpublished: dict[str, Any] = {"title": "", "paper": {}, "paper_average": None}
            found = {key: self._paths.get(f"{key}={value}", value) for key, value in chosen.items()}
            changes = {"name": name} | variant.changed_by(found) | unpublished
            variants.append(variant.model_copy(update=changes) if chosen else variant)
        names = {"first": variants[0].name, "last": variants[-1].name} | {
            variant.name: variant.name for variant in variants
        }
        for name in (name for claim in self.claims for name in (claim.better, claim.worse) if name not in names):
            raise UsageError(f'A claim of {self.name} names the variant "{name}". {suggest(name, names)}')
        claims = [
            claim.model_copy(update={"better": names[claim.better], "worse": names[claim.worse]})
            for claim in self.claims
        ]
        return self.model_copy(update={"variants": variants, "claims": claims})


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
        if study.tasks:
            tasks = [_task_beside(path, task) for task in study.tasks]
            found.append(
                study.model_copy(update={"name": study.name or path.stem, "tasks": tasks}).with_weights_in(path.parent)
            )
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
