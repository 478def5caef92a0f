"""An option is a dataclass field that carries its sort of value, its default and its help.

The flags, the keys of a config file and the keywords in Python all follow from those fields.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.options.values import Switch, Texts, Value


class OptionError(LmshardError):
    """An option is missing, or its value is wrong. On the command line, this is a usage error."""


class Option(NamedTuple):
    name: str
    value: Value
    default: Any  # MISSING if the option is required
    help: str
    otherwise: str  # what happens without it, if the default does not say
    positional: bool
    letter: str

    @property
    def flag(self) -> str:
        return self.value.placeholder.removesuffix("...") if self.positional else flag_of(self.name)

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def description(self) -> str:
        if self.required:
            note = "[required]"
        elif self.otherwise:
            note = f"[default: {self.otherwise}]"
        elif self.default is None or isinstance(self.value, Switch | Texts):
            note = ""
        else:
            note = f"[default: {self.default}]"
        return f"{self.help}  {note}".strip()

    def checked(self, given: Any) -> Any:
        return self._explained(self.value.check, given)

    def from_text(self, text: Any) -> Any:
        return self._explained(self.value.from_text, text)

    def _explained(self, convert: Callable[[Any], Any], given: Any) -> Any:
        try:
            return convert(given)
        except ValueError as error:
            raise OptionError(f"Invalid value for {self.flag}: {error}") from None


def option(
    value: Value,
    default: Any = MISSING,
    help: str = "",
    *,
    otherwise: str = "",
    positional: bool = False,
    letter: str = "",
) -> Any:
    """Declare a field of `Options`."""
    unnamed = Option("", value, default, help, otherwise, positional, letter)
    return dataclasses.field(default=default, metadata={"option": unnamed})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Every value is checked, and put in its one form, as the object is made."""

    def __post_init__(self) -> None:
        for declared in self.declared().values():
            given = getattr(self, declared.name)
            if given is not None or declared.default is not None:
                object.__setattr__(self, declared.name, declared.checked(given))

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """By name: a class's arguments and OUT, its own options, and then those that it inherits."""
        options = {f.name: f.metadata["option"] for f in dataclasses.fields(cls) if "option" in f.metadata}
        names = [name for base in cls.__mro__[:-1] for name in base.__annotations__ if name in options]
        names.sort(key=lambda name: not (options[name].positional or name == "out"))
        return {name: options[name]._replace(name=name) for name in names}

    def is_set(self, name: str) -> bool:
        """Whether an option that takes text, or is a switch, has other than its default. Empty text is none."""
        return bool((getattr(self, name) or None) != (self.declared()[name].default or None))
