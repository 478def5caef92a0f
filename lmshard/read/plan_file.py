"""What a plan's file or dict says, checked as far as that can be done without its data."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from lmshard.errors import LmshardError, did_you_mean, did_you_mean_path
from lmshard.options.values import Count, Length, OneOf, Text, Whole
from lmshard.read.mixture import are_weights
from lmshard.read.schedule import Stage
from lmshard.storage import PathLike

_MOST_TOKENS = 1 << 62  # they are counted in int64
_Checks = Mapping[str, Callable[[Any], Any]]


class DeclaredSource(NamedTuple):
    path: str
    max_epochs: float | None = None


class Declaration(NamedTuple):
    seed: int
    max_seq_len: int | None
    sources: dict[str, DeclaredSource]
    stages: list[dict[str, Any]]  # each with its name, and the other keys that it gives


def read_declaration(given: PathLike | Mapping[str, Any]) -> Declaration:
    content, folder = given, ""
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given)
        content, folder = _read_file(path), os.path.dirname(path)
    checks = {"seed": Whole().check, "max_seq_len": Length().check, "sources": _by_name, "stages": _listed}
    plan = _checked(content, checks, "The plan", required=("sources", "stages"))
    sources = {name: _source(name, source, folder) for name, source in plan["sources"].items()}
    stages = [_stage(number, stage, list(sources)) for number, stage in enumerate(plan["stages"], 1)]
    names = [stage["name"] for stage in stages]
    if len(set(names)) < len(names):
        raise LmshardError(f"Two stages are named {max(names, key=names.count)}. Rename one.")
    return Declaration(plan.get("seed", 42), plan.get("max_seq_len"), sources, stages)


def stages_of(declared: Declaration, packed_lengths: Mapping[str, int | None]) -> list[Stage]:
    """With the keys that were left out filled in. `packed_lengths` are those of the sources."""
    stages: list[Stage] = []
    kept: dict[str, Any] = {"weights_by": "tokens"}
    if len(declared.sources) == 1:
        kept["weights"] = dict.fromkeys(declared.sources, 1.0)
    for given in declared.stages:
        kept |= given
        if "seq_len" not in kept and "weights" in kept:
            own = (packed_lengths[name] for name, weight in kept["weights"].items() if weight)
            kept["seq_len"] = next(filter(None, own), declared.max_seq_len)
        if missing := next((key for key in ("weights", "seq_len", "global_batch_size") if not kept.get(key)), None):
            raise LmshardError(
                f"Stage {given['name']} has no {missing}. Give it in the first stage; later ones keep it."
            )
        length, rows = kept["seq_len"], kept["global_batch_size"]
        steps = given.get("steps") or -(-given["tokens"] // (length * rows))
        start = stages[-1].stop if stages else 0
        stages.append(Stage(given["name"], start, steps, length, rows, kept["weights"], kept["weights_by"]))
    if sum(stage.tokens for stage in stages) >= _MOST_TOKENS:
        longest = max(stages, key=lambda stage: stage.tokens)
        raise LmshardError(f"Stage {longest.name} has {longest.tokens:.3g} tokens, too many to count. Shorten it.")
    return stages


def _source(name: str, given: Any, folder: str) -> DeclaredSource:
    checks = {"path": Text().check, "max_epochs": _number}
    source = _checked(given if isinstance(given, Mapping) else {"path": given}, checks, f"Source {name}", ("path",))
    path = source["path"] if "://" in source["path"] else os.path.join(folder, os.path.expanduser(source["path"]))
    return DeclaredSource(path, source.get("max_epochs"))


def _stage(number: int, given: Any, sources: Sequence[str]) -> dict[str, Any]:
    name = str(given.get("name", number) if isinstance(given, Mapping) else number)
    checks: _Checks = {
        "name": str,
        "steps": Count().check,
        "tokens": Count().check,
        "seq_len": Length().check,
        "global_batch_size": _rows,
        "weights": lambda weights: _weights(weights, sources),
        "weights_by": OneOf(Literal["tokens", "trained_tokens"]).check,
    }
    stage = _checked(given, checks, f"Stage {name}")
    if ("steps" in stage) == ("tokens" in stage):
        has = "both steps and" if "steps" in stage else "neither steps nor"
        raise LmshardError(f"Stage {name} has {has} tokens. Give one of them.")
    return stage | {"name": name}


def _checked(given: Any, checks: _Checks, where: str, required: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise LmshardError(f"{where} is not a mapping. Write it with the keys {', '.join(checks)}.")
    values = {}
    for key, value in given.items():
        if key not in checks:
            hint = did_you_mean(str(key), checks, likeness=0.6) or f"Its keys are {', '.join(checks)}."
            raise LmshardError(f"{where} has the unknown key {key!r}. {hint}")
        try:
            if value is not None:
                values[key] = checks[key](value)
        except ValueError as error:
            raise LmshardError(f"{where}, {key}: {error}") from None
    if missing := next((key for key in required if key not in values), None):
        raise LmshardError(f"{where} has no {missing}. Add that key.")
    return values


def _by_name(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given:
        raise ValueError(
            "it takes a mapping from each source's name to its value. Write it like {web: ..., code: ...}."
        )
    return {str(name): value for name, value in given.items()}


def _listed(given: Any) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or not given:
        raise ValueError("it takes a list. Write it like [{steps: 1000, seq_len: 2048, global_batch_size: 256}].")
    return given


def _rows(given: Any) -> int:
    try:
        return Whole(1).check(given)
    except ValueError as error:
        raise ValueError(
            f"{error} It counts rows, not tokens, and is written in full: 4M tokens a step are 1024 rows of 4096."
        ) from None


def _number(given: Any) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(given, bool) or not 0 <= number < math.inf:
        raise ValueError(f"{given!r} is no number of 0 or more. Write it like 4 or 0.25.")
    return number


def _weights(given: Any, sources: Sequence[str]) -> dict[str, float]:
    if bare := [name for name, weight in _by_name(given).items() if weight is None]:
        raise ValueError(f"{bare[0]!r} has no weight. Write them like {{web: 0.8, code: 0.2}}, with those spaces.")
    weights = {name: _number(weight) for name, weight in _by_name(given).items()}
    if unknown := [name for name in weights if name not in sources]:
        hint = did_you_mean(unknown[0], sources, likeness=0.6)
        raise ValueError(
            f"there is no source {unknown[0]!r}. Correct the name, or list it under sources. {hint}".strip()
        )
    if not are_weights(list(weights.values())):
        raise ValueError("their sum must be above 0, and finite. Write them like {web: 0.8, code: 0.2}.")
    return weights


def _read_file(path: str) -> Any:
    try:
        from lmshard.options.yaml_file import read_yaml
    except ImportError:
        raise LmshardError(f"Reading {path} needs PyYAML. Install it, or give lmshard.Plan a dict.") from None
    try:
        content, keys = read_yaml(path)
    except OSError as error:
        remedy = did_you_mean_path(path) or " Name a YAML file on a disk."
        raise LmshardError(f"Cannot read the plan {path} ({error.strerror}).{remedy}") from None
    seen = set()
    for key, line in keys:
        if key in seen:
            raise LmshardError(f"{path}, line {line}: {key[-1]} is set twice. Keep one.")
        seen.add(key)
    return content
