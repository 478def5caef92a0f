"""Gather a command's options: those given, else those of a YAML config file, else the defaults.

A value in the file is kept as text and parsed as a flag's would be, so that it means the same in both.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from lmshard.errors import LmshardError, did_you_mean
from lmshard.options.commands import SAMPLE_OPTIONS, PackOptions, ShardingOptions, TokenizeOptions
from lmshard.options.declare import Option, OptionError, Options
from lmshard.options.values import Parts, Texts

_T = TypeVar("_T", bound=Options)
_Settings = dict[str, str | list[str]]  # as they would be typed after the flags
_Warn = Callable[[str], None]

_SHARED_WITH_PACK = ("executor", "workers", "detach", "ray_address", "quiet", "append")  # and every slurm_ option
# Two ways to settle one thing. Giving one overrides the config's other.
_ALTERNATIVES = [("val_input", "val_tokens"), ("val_input", "val_from"), ("eos", "eos_token"), ("bos", "bos_token")]
_ALTERNATIVES += itertools.combinations(SAMPLE_OPTIONS, 2)


def gather(command: type[_T], given: Mapping[str, Any], warn: _Warn, are_flags: bool = False) -> _T:
    """`given` holds Python values or, with `are_flags`, what was typed. None counts as not given."""
    declared = command.declared()
    values = {
        name: _parse(declared[name], value, are_flags, warn) for name, value in given.items() if value is not None
    }
    if "config" in values:
        settings = _read_settings(command, values.pop("config"), warn)
        overridden = values.keys() | _alternatives_to(values)
        values |= {
            name: _parse(declared[name], text, True, warn) for name, text in settings.items() if name not in overridden
        }
    for option in declared.values():
        if option.required and option.name not in values:
            raise OptionError(f"Missing {'argument' if option.positional else 'option'} {option.flag}.")
    if issubclass(command, ShardingOptions):
        values["given"] = tuple(sorted(values))
    return command(**values)


def _parse(option: Option, given: Any, is_text: bool, warn: _Warn) -> Any:
    if ambiguity := option.value.ambiguity(given):
        warn(f"{option.flag} {given} {ambiguity}")
    return option.from_text(given) if is_text else option.checked(given)


def _alternatives_to(given: Mapping[str, Any]) -> set[str]:
    pairs = [*_ALTERNATIVES, *(pair[::-1] for pair in _ALTERNATIVES)]
    # A switch that is on contradicts nothing: --eos goes with the config's EOS token.
    return {other for name, other in pairs if name in given and given[name] is not True}


def _read_settings(command: type[Options], path: str, warn: _Warn) -> _Settings:
    """A file holds one command's options, except that one for `tokenize` may have a `pack:` section."""
    config = _flatten(_read_config(path, warn) or {}, path)
    packs_what_it_tokenizes = command is PackOptions and config.keys() & {"inputs", "tokenizer", "pack"}
    if command is not TokenizeOptions and not packs_what_it_tokenizes:
        return _settings(config, command, path)
    section = _flatten(config.pop("pack", None) or {}, f"{path}: pack")
    tokenize = _settings(config, TokenizeOptions, path, sections=["pack"])
    pack = _settings(section, PackOptions, f"{path}: pack")
    if command is TokenizeOptions:
        return tokenize
    shared = {name: text for name, text in tokenize.items() if name in _SHARED_WITH_PACK or name.startswith("slurm_")}
    if "out" in tokenize:
        shared["dataset"] = tokenize["out"]
    return shared | pack


def _flatten(config: Any, where: str) -> dict[str, Any]:
    """Turn `slurm: {cpus: 2}` into `slurm_cpus: 2`."""
    if not isinstance(config, dict):
        raise LmshardError(f"{where} is not a mapping. Write it as lines like `tokenizer: openai-community/gpt2`.")
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key == "slurm" and isinstance(value, dict):
            flat |= {f"slurm_{name}": item for name, item in value.items()}
        else:
            flat[str(key)] = value
    return flat


def _settings(config: dict[str, Any], command: type[Options], where: str, sections: Iterable[str] = ()) -> _Settings:
    declared = {name: option for name, option in command.declared().items() if name != "config"}
    settings: _Settings = {}
    for key, value in config.items():
        name = "datasets" if key == "parts" and "datasets" in declared else key.replace("-", "_")
        if name not in declared:
            known = [known.replace("_", "-") if "-" in key else known for known in (*declared, *sections)]
            hint = did_you_mean(key, known)
            raise LmshardError(f"{where}: `lmshard {command.command_name()}` has no option {key!r}. {hint}")
        if value is not None:
            settings[name] = _as_text(declared[name], key, value, where)
    return settings


def _as_text(option: Option, key: str, value: Any, where: str) -> str | list[str]:
    if isinstance(option.value, Parts):
        return list(value) if isinstance(value, list) else [value]
    takes_several = isinstance(option.value, Texts)
    items = value if takes_several and isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        wanted = "a list of plain values" if takes_several else "one plain value"
        raise LmshardError(f"{where}: {key} takes {wanted}. Fix it.")
    return [str(item) for item in items] if takes_several else str(value)


def _read_config(path: str, warn: _Warn) -> Any:
    from lmshard.options.yaml_file import read_yaml

    try:
        content, keys = read_yaml(path)
    except OSError as error:
        raise LmshardError(f"Cannot read the config {path} ({error.strerror}). Check the path.") from None
    lines: dict[str, int] = {}
    for key, line in keys:
        spelled = ".".join(key).replace("slurm.", "slurm_")
        name = spelled.replace("-", "_")
        if name in lines:
            warn(
                f"{path} sets {spelled} on line {lines[name]} and again on line {line}. Only one is used: remove the "
                "other."
            )
        lines[name] = line
    return content
