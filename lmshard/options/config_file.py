"""Read a YAML file so that each value means what it would after a flag."""

from collections.abc import Callable, Iterator
from typing import Any

import yaml

from lmshard.errors import LmshardError, brief

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Leaves plain values as text. YAML itself reads 010 as 8, 1:30 as 90 and `no` as False."""

    yaml_implicit_resolvers = {
        letter: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for letter, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: str, option_name: Callable[[str], str], warn: Callable[[str], None]) -> Any:
    """`option_name` gives the one name of a key that has several spellings."""
    try:
        with open(path, "rb") as file:
            data = file.read()
        content = yaml.load(data, _TextLoader)
        root = yaml.compose(data, _TextLoader)
    except OSError as error:
        raise LmshardError(f"Cannot read the config {path} ({error.strerror}). Check the path.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", brief(error))
        raise LmshardError(f"{where}: this is not valid YAML ({cause}). Fix it.") from None
    lines: dict[str, int] = {}
    for key, line in _keys(root):
        name = option_name(key)
        if name in lines:
            warn(
                f"{path} sets {key} on line {lines[name]} and again on line {line}. Only one is used: remove the other."
            )
        lines[name] = line
    return content


def _keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Each key with its line, and those within the `slurm` and `pack` sections."""
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        if key.tag in _KEPT_TAGS:
            continue
        name = f"{prefix}{key.value}"
        yield name, key.start_mark.line + 1
        if name == "pack":
            yield from _keys(value, "pack.")
        elif name in ("slurm", "pack.slurm"):
            yield from _keys(value, f"{name}_")
