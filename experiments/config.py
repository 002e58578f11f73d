"""Read a TOML file into an experiment's typed ``Config``."""

import dataclasses
import difflib
import importlib
import importlib.util
import math
import re
import tomllib
import typing
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal


@dataclasses.dataclass(frozen=True)
class _Rule:
    holds: Callable[[Any], bool]
    wording: str


Count = Annotated[int, _Rule(lambda value: value >= 1, "at least 1")]
Positive = Annotated[float, _Rule(lambda value: value > 0, "positive")]
NonNegative = Annotated[float, _Rule(lambda value: value >= 0, "zero or more")]
_Seed = Annotated[int, _Rule(lambda value: 0 <= value < 2**31, "from 0 to 2**31 - 1")]
_SCALARS = {bool: "true or false", int: "an integer", float: "a finite number", str: "a string"}
# A subject's folder may be left out of a config's path and of an experiment's name.
SUBJECTS = ("compare", "learn")


class ConfigError(ValueError):
    """A config that cannot be run. The message names the file and the key."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A validated config. ``name`` is its run folder: its path below ``configs/``, no subject."""

    name: str
    experiment: str
    module: ModuleType
    config: Any
    quick: bool


def load_job(path: Path, *, quick: bool = False) -> Job:
    """Read ``path``. Both sizes are validated, whichever of them is asked for."""
    places = [path, *(path.parent / subject / path.name for subject in SUBJECTS)]
    try:
        path = next(filter(Path.exists, places), path)
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        experiment = table.pop("experiment", None)
        module = _import_experiment(experiment)
        overrides = table.pop("quick", {})
        if not isinstance(overrides, dict):
            raise ConfigError("quick must be a [quick] table of overrides")
        full = _build(module.Config, table, "")
        small = _build(module.Config, _merge(table, overrides), "quick.")
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error
    parts = path.resolve().with_suffix("").parts
    below = parts[::-1].index("configs", 1) if "configs" in parts[:-1] else 1
    folders = [part for part in parts[-below:-1] if part not in SUBJECTS]
    name = "/".join([*folders, parts[-1]]) + ("-quick" if quick else "")
    return Job(name, experiment, module, small if quick else full, quick)


def _import_experiment(name: object) -> ModuleType:
    folders = "|".join([*SUBJECTS, "bench"])
    if isinstance(name, str) and re.fullmatch(rf"(({folders})\.)?[a-z]\w*", name):
        for place in [name] if "." in name else [name, *(f"{s}.{name}" for s in SUBJECTS)]:
            if importlib.util.find_spec(f"experiments.{place}") is not None:
                module = importlib.import_module(f"experiments.{place}")
                if hasattr(module, "Config") and hasattr(module, "run"):
                    return module
    raise ConfigError(
        f"experiment must name a module of experiments/ that has Config and run, such as "
        f'"learn.chaos" or "bench.pairwise"; got {name!r}'
    )


def _merge(table: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(table)
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(table.get(key), dict)
        merged[key] = _merge(table[key], value) if nested else value
    return merged


def _build(cls: Any, table: dict[str, Any], prefix: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for key in table:
        if key not in fields:
            close = difflib.get_close_matches(key, fields, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(fields)}"
            raise ConfigError(f"unknown key {prefix}{key}; {hint}")
    for key, field in fields.items():
        if key not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"missing key {prefix}{key}")
    kinds = typing.get_type_hints(cls, include_extras=True) | {"seed": _Seed}
    # A list that is empty by default may be emptied again.
    given = {k: v for k, v in table.items() if not (v == [] and fields[k].default == ())}
    return cls(**{key: _convert(value, kinds[key], prefix + key) for key, value in given.items()})


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)

    def require(holds: bool, wording: str) -> None:
        if not holds:
            raise ConfigError(f"{key} must be {wording}; got {value!r}")

    if origin is Annotated:
        value = _convert(value, args[0], key)
        require(args[1].holds(value), args[1].wording)
        return value
    if origin is Literal:
        require(value in args, "one of " + ", ".join(map(repr, args)))
        return value
    if origin in (UnionType, typing.Union):  # TOML has no null: None is only ever a default.
        (present,) = (arg for arg in args if arg is not NoneType)
        return _convert(value, present, key)
    if origin in (tuple, list):
        require(isinstance(value, list) and len(value) > 0, "a non-empty list")
        if origin is list or args[-1] is Ellipsis:
            args = (args[0],) * len(value)
        require(len(value) == len(args), f"a list of {len(args)}")
        return origin(_convert(item, args[i], f"{key}[{i}]") for i, item in enumerate(value))
    if origin is dict:
        require(isinstance(value, dict), "a table")
        return {name: _convert(item, args[1], f"{key}.{name}") for name, item in value.items()}
    if dataclasses.is_dataclass(kind):
        require(isinstance(value, dict), "a table")
        return _build(kind, value, f"{key}.")
    if kind is Path:
        return Path(_convert(value, str, key))
    if kind is float:
        require(type(value) in (int, float) and math.isfinite(value), _SCALARS[float])
        return float(value)
    require(type(value) is kind, _SCALARS[kind])
    return value
