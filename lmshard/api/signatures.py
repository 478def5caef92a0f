"""Give a function that takes `**keywords` the signature and the help that its options declare."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from lmshard.errors import did_you_mean
from lmshard.options.config import CONFIG_HELP
from lmshard.options.declare import Options


def show_keywords(function: Callable[..., Any], options: type[Options], keywords: type) -> None:
    """So that `help` and a notebook's completion list each keyword. `keywords` is their TypedDict."""
    signature = inspect.signature(function)
    parameters = {name: found for name, found in signature.parameters.items() if found.kind != found.VAR_KEYWORD}
    lines = []
    for name, option in options.declared().items():
        if name == "json":  # the result is a Python object already
            continue
        lines.append(f"{name}: {option.description}")
        if name not in parameters:
            default = None if option.required else option.default
            parameters[name] = _keyword(name, default, keywords.__annotations__.get(name, bool))
    if "config" in keywords.__annotations__:
        lines.append(f"config: {CONFIG_HELP}")
        parameters["config"] = _keyword("config", None, keywords.__annotations__["config"])
    function.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
    function.__annotations__ = {name: found.annotation for name, found in parameters.items()}
    function.__annotations__["return"] = signature.return_annotation


def check_keywords(function: Callable[..., Any], given: Iterable[str]) -> None:
    known = inspect.signature(function).parameters
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known, likeness=0.7)
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}. {hint}".strip())


def _keyword(name: str, default: Any, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
