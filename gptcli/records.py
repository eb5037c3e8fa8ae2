"""Checked records, and the YAML recipes that they are read from."""

import inspect
import re
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gptcli.errors import UsageError, suggest
from gptcli.system.files import refuse_lfs_pointer

RecipeKind = Literal["task", "preset", "study"]
RECIPE_FOLDERS: dict[RecipeKind, str] = {"task": "tasks", "preset": "presets", "study": "studies"}
_MAX_VALUES, _MAX_BYTES = 100_000, 1_000_000


class Record(BaseModel):
    """Immutable, and strict about unknown keys, so that a misspelt setting cannot pass unnoticed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Recipe(Record):
    format_version: int = Field(1, ge=1, le=1)
    description: str = ""


class Preset(Recipe):
    settings: dict[str, Any]


R = TypeVar("R", bound=Record)


def validate(kind: type[R], values: Any, source: str) -> R:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        raise UsageError(f'{source} has no key "{place}". {suggest(str(fault["loc"][-1]), _keys(kind))}')
    if place == "format_version" and fault["type"] == "less_than_equal":
        raise UsageError(f"{source} has format version {fault['input']}, which needs a newer gptcli.")
    if fault["type"] == "literal_error" and isinstance(fault["input"], str):
        known = re.findall(r"'([^']*)'", fault.get("ctx", {})["expected"])
        raise UsageError(f'{source} {place} cannot be "{fault["input"]}". {suggest(fault["input"].lower(), known)}')
    problem = fault["msg"].removeprefix("Value error, ")
    given = f" (got {repr(fault['input'])[:80]})" if place and fault["type"] != "missing" else ""
    raise UsageError(f"{' '.join(filter(None, [source, place]))}: {problem[0].lower()}{problem[1:]}{given}.")


def validate_keywords(kind: type[R], keywords: dict[str, Any], job: Callable[..., Any]) -> R:
    """Make a record of a job's `**keywords`. An unknown one may be a misspelling of any of the job's arguments."""
    parameters = inspect.signature(job).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    for keyword in keywords:
        if keyword not in kind.model_fields:
            known = dict.fromkeys([*named, *kind.model_fields])
            raise UsageError(f'{job.__name__} has no argument "{keyword}". {suggest(keyword, known)}')
    return validate(kind, keywords, "Option")


def _keys(annotation: Any) -> list[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        return list(dict.fromkeys([*fields, *(key for field in fields.values() for key in _keys(field.annotation))]))
    return [key for argument in get_args(annotation) for key in _keys(argument)]


def as_list(names: str | Path | int | Iterable[str | Path] | None) -> list[str]:
    """One name stands for a list of one, and not for its letters."""
    return [str(names)] if isinstance(names, str | Path | int) else list(map(str, () if names is None else names))


Many = Annotated[list[str], BeforeValidator(as_list)]


def plain_name(name: str) -> str:
    """Case and punctuation do not matter in names: SST-2 is sst2."""
    return re.sub(r"[\W_]", "", name.casefold())


def match_name(name: str, known: Iterable[str]) -> str | None:
    return next((candidate for candidate in known if plain_name(candidate) == plain_name(name)), None)


def recipes_root() -> Path:
    """Return the folder of built-in recipes: inside the package in a wheel, and beside it in a clone."""
    package = Path(__file__).parent
    return package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"


def builtin_recipes(kind: RecipeKind) -> dict[str, Path]:
    return {path.stem: path for path in sorted((recipes_root() / RECIPE_FOLDERS[kind]).glob("*.yaml"))}


def find_recipe(kind: RecipeKind, name: str | Path) -> Path:
    """Return the file of a built-in recipe's name, or of a path."""
    builtin = builtin_recipes(kind)
    looks_like_path = Path(name).suffix.lower() in (".yaml", ".yml") or len(Path(name).parts) > 1
    if not looks_like_path and (match := match_name(str(name), builtin)):
        return builtin[match]
    if Path(name).is_file():
        return Path(name)
    if looks_like_path:
        raise UsageError(f"The {kind} file {name} does not exist.")
    raise UsageError(f'There is no {kind} "{name}". {suggest(str(name).lower(), builtin)}')


class _Loader(yaml.SafeLoader):
    """Safe YAML in which `yes`, `no`, `on` and `off` are text, as labels must be, and a repeated key is an error."""

    def construct_document(self, node: yaml.Node) -> Any:
        """A few aliases of aliases can stand for billions of values, or for no end of them."""
        waiting = [node]
        for _ in range(_MAX_VALUES):
            if not waiting:
                return super().construct_document(node)
            if not isinstance(inner := waiting.pop(), yaml.ScalarNode) and len(waiting) < _MAX_VALUES:
                waiting += chain.from_iterable(inner.value) if isinstance(inner, yaml.MappingNode) else inner.value
        raise yaml.MarkedYAMLError(problem=f"with its aliases written out, it has over {_MAX_VALUES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda _, node: {"true": True, "false": False}.get(node.value, node.value)
)


def read_recipe(kind: type[R], path: Path) -> R:
    refuse_lfs_pointer(path)
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is not a recipe: it has more than {_MAX_BYTES:,} bytes.")
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML text. Save it as UTF-8.") from error
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold keys and values. `gptcli recipes copy` makes a file to start from.")
    return validate(kind, values, str(path))
