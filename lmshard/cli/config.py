"""--config: a YAML file of defaults, which flags override."""

from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource

from lmshard.errors import LmshardError, brief, did_you_mean

_ALIASES = {"input": "inputs", "output": "out", "json": "as_json"}
_SHARED = ("executor", "workers", "detach", "ray_address", "quiet")
# A flag also overrides the config's other ways of saying the same thing.
_RIVALS = [("val_input", "val_tokens"), ("val_input", "val_from"), ("eos", "eos_token"), ("bos", "bos_token")]


def load_config(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    """The top level is for `tokenize`. `pack` takes the `pack:` section, or a file that has only its keys."""
    if path is None:
        return
    assert ctx.parent and isinstance(ctx.parent.command, click.Group)
    commands, config = ctx.parent.command.commands, _read(path)
    section = config.pop("pack", None)
    if ctx.command.name == "pack" and section is None and not config.keys() & {"inputs", "input", "tokenizer"}:
        ctx.default_map = _checked(config, commands["pack"], path)
        return
    tokenize = _checked(config, commands["tokenize"], path, also=["pack"])
    pack = _checked(_mapping(section or {}, f"{path}: pack"), commands["pack"], f"{path}: pack")
    shared = {key: value for key, value in tokenize.items() if key in _SHARED or key.startswith("slurm_")}
    source = {"dataset": tokenize["out"]} if "out" in tokenize else {}
    ctx.default_map = shared | source | pack if ctx.command.name == "pack" else tokenize


def overridden(ctx: click.Context) -> set[str]:
    """The config's options that a flag contradicts."""
    source = ctx.get_parameter_source
    return {
        other
        for pair in _RIVALS
        for given, other in (pair, pair[::-1])
        if (source(given), source(other)) == (ParameterSource.COMMANDLINE, ParameterSource.DEFAULT_MAP)
        and ctx.params[given] is not True  # --eos goes with the config's EOS token
    }


def _read(path: str) -> dict[str, Any]:
    import yaml

    try:
        with open(path, "rb") as file:
            return _mapping(yaml.safe_load(file) or {}, path)
    except OSError as error:
        raise LmshardError(f"Cannot read the config {path} ({error.strerror}). Check the path.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise LmshardError(
            f"{where}: this is not valid YAML ({getattr(error, 'problem', brief(error))}). Fix it."
        ) from None


def _mapping(config: Any, where: str) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise LmshardError(f"{where} is not a mapping. Write it as lines like `tokenizer: openai-community/gpt2`.")
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = value if key == "slurm" and isinstance(value, dict) else None
        flat |= {str(key): value} if nested is None else {f"slurm_{name}": item for name, item in nested.items()}
    return flat


def _checked(config: dict[str, Any], command: click.Command, where: str, also: Iterable[str] = ()) -> dict[str, Any]:
    parameters = {
        parameter.name: parameter for parameter in command.params if parameter.name and parameter.expose_value
    }
    defaults = {}
    for key, value in config.items():
        name = _ALIASES.get(key, key.replace("-", "_"))
        if name not in parameters:
            known = [known.replace("_", "-") if "-" in key else known for known in (*parameters, *also)]
            raise LmshardError(f"{where}: `lmshard {command.name}` has no option {key!r}. {did_you_mean(key, known)}")
        many = parameters[name].multiple or parameters[name].nargs == -1
        values = value if isinstance(value, list) and many else [value]
        if any(isinstance(item, list | dict) for item in values):
            raise LmshardError(
                f"{where}: {key} takes {'a list of plain values' if many else 'one plain value'}. Fix it."
            )
        if name == "slurm_time" and isinstance(value, int):
            raise LmshardError(f"{where}: YAML reads a time like 12:00:00 as a number. Put {key} in quotes.")
        if value is not None:
            defaults[name] = [str(item) for item in values] if many else str(value)
    return defaults
