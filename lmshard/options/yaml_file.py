"""Read the YAML of a config or a plan. Only a caller who names such a file imports this, and with it PyYAML."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from lmshard.errors import LmshardError, brief

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class Key(NamedTuple):
    path: tuple[str, ...]  # the keys and list positions that lead to it, and then its own name
    line: int


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Leaves plain values as text. YAML itself reads 010 as 8, 1:30 as 90 and `no` as False."""

    yaml_implicit_resolvers = {
        letter: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for letter, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: str) -> tuple[Any, list[Key]]:
    """The content, and every key as it is written: of one that is set twice, the content has only the last value."""
    with open(path, "rb") as file:
        data = file.read()
    try:
        return yaml.load(data, _TextLoader), list(_keys(yaml.compose(data, _TextLoader), (), set()))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", brief(error))
        raise LmshardError(f"{where}: this is not valid YAML ({cause}). Fix it.") from None


def _keys(node: yaml.Node | None, path: tuple[str, ...], seen: set[yaml.Node]) -> Iterator[Key]:
    """An alias is a node that has been `seen`."""
    if not isinstance(node, yaml.CollectionNode) or node in seen:
        return
    seen.add(node)
    for position, item in enumerate(node.value):
        name, value = str(position), item
        if isinstance(node, yaml.MappingNode):
            key, value = item
            if key.tag in _KEPT_TAGS:
                continue
            name = key.value
            yield Key((*path, name), key.start_mark.line + 1)
        yield from _keys(value, (*path, name), seen)
