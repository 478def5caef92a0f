"""How an option is declared, and checked as its command's options are made.

An option is a dataclass field made by `option`, which carries its type of value, default, help and heading. The flag
(cli/flags.py), the config key (config.py) and the Python keyword with its static type (api.py) all follow from that
field. A field that is not made by `option` is internal.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from lmshard.errors import LmshardError
from lmshard.options.values import (
    Switch,
    Texts,
    Value,
)

_Given = TypeVar("_Given")
_Kept = TypeVar("_Kept")

# The headings of --help, in their order.
HEADINGS = {
    "output": "Output",
    "search": "What to find",
    "rows": "Rows",
    "tokenizer": "Tokenizer",
    "input": "Reading the input",
    "hub": "Hub datasets",
    "documents": "Choosing documents",
    "shards": "Shards",
    "val": "Validation",
    "chat": "Chat",
    "choice": "Multiple choice",
    "run": "Where it runs",
}


class OptionError(LmshardError):
    """An option is missing, or its value is wrong. On the command line, this is a usage error."""


class Option(NamedTuple):
    name: str
    value: Value
    default: Any  # MISSING if the option is required
    help: str
    otherwise: str  # what happens without it, if the default does not say
    heading: str | None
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
            return f"{self.help}  [required]"
        if self.otherwise:
            return f"{self.help}  [default: {self.otherwise}]"
        if self.default is None or isinstance(self.value, Switch | Texts):
            return self.help
        return f"{self.help}  [default: {self.default}]"

    def checked(self, given: Any) -> Any:
        return self._convert(self.value.check, given)

    def from_text(self, text: Any) -> Any:
        return self._convert(self.value.from_text, text)

    def _convert(self, convert: Callable[[Any], Any], given: Any) -> Any:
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
    under: str | None = None,
    positional: bool = False,
    letter: str = "",
) -> Any:
    """Declare a field of `Options`. `under` is a key of HEADINGS."""
    unnamed = Option("", value, default, help, otherwise, under and HEADINGS[under], positional, letter)
    return dataclasses.field(default=default, metadata={"option": unnamed})


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")  # as_ stands for a keyword of Python's


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    class Parsed(Generic[_Given, _Kept]):
        """The type of a field that accepts more than it keeps: `Parsed[Amount, int]` takes "100M" and holds an int.

        A type checker sees a descriptor, and gives the constructor the type that `__set__` takes.
        """

        def __get__(self, options: object, owner: object) -> _Kept: ...
        def __set__(self, options: object, value: _Given | _Kept) -> None: ...

    # Not declared frozen, since mypy would then give an inherited `Parsed` field the type that it accepts.
    @dataclass_transform(kw_only_default=True)
    def options_class(cls: type[_Kept]) -> type[_Kept]: ...

else:
    options_class = dataclass(frozen=True, kw_only=True)

    class Parsed:
        def __class_getitem__(cls, types):
            return types[1]  # by which msgspec decodes the field


@options_class
class Options:
    """Every value is checked, and put in its canonical form, as the object is made."""

    json: bool = option(Switch(), False, "Print the result as JSON.")

    def __post_init__(self) -> None:
        for declared in self.declared().values():
            given = getattr(self, declared.name)
            if given is not None or declared.default is not None:
                object.__setattr__(self, declared.name, declared.checked(given))

    @classmethod
    def command_name(cls) -> str:
        return cls.__name__.removesuffix("Options").lower()

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """By name: a class's arguments and OUT, its own options, and then those that it inherits."""
        options = {f.name: f.metadata["option"] for f in dataclasses.fields(cls) if "option" in f.metadata}
        names = [name for base in cls.__mro__[:-1] for name in base.__annotations__ if name in options]
        names.sort(key=lambda name: not (options[name].positional or name == "out"))
        return {name: options[name]._replace(name=name) for name in names}

    def is_set(self, name: str) -> bool:
        """Whether an option that takes text, or is a switch, differs from its default. Empty text counts as unset."""
        return bool((getattr(self, name) or None) != (self.declared()[name].default or None))
