"""Make a click command from an options class. click splits the command line, and `gather` checks the values."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from lmshard.display import tell_warning
from lmshard.errors import keywords_spelled
from lmshard.options.config import gather
from lmshard.options.declare import HEADINGS, Option, OptionError, Options
from lmshard.options.values import Switch, Texts

_T = TypeVar("_T", bound=Options)


def command(options: type[_T], short_help: str) -> Callable[[Callable[[_T], None]], click.Command]:
    """Make a command of a function that takes checked options. Its docstring is the command's help."""
    declared = options.declared()

    def decorate(function: Callable[[_T], None]) -> click.Command:
        def run(**flags: Any) -> None:
            context = click.get_current_context()
            typed = [name for name in flags if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]
            try:
                given = {name: _text_of(declared[name], flags[name]) for name in typed if flags[name] != ()}
                gathered = gather(options, given, tell_warning, are_flags=True)
            except OptionError as error:
                raise click.UsageError(str(error), context) from None
            with keywords_spelled({name: option.flag for name, option in declared.items()}):
                function(gathered)

        return _Command(options.command_name(), declared, callback=run, help=function.__doc__, short_help=short_help)

    return decorate


class _Command(click.Command):
    """Its help lists the flags under their headings. Those that have none come last."""

    def __init__(self, name: str, declared: dict[str, Option], **settings: Any) -> None:
        super().__init__(name, params=[_parameter(option) for option in declared.values()], **settings)
        self._headings: dict[str | None, str | None] = {name: option.heading for name, option in declared.items()}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        last = "Other options" if any(self._headings.values()) else "Options"
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in (*HEADINGS.values(), last)}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (row := flag.get_help_record(ctx)):
                sections[self._headings.get(flag.name) or last].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _parameter(option: Option) -> click.Parameter:
    """Defaults and required options are left to `gather`, since a config file may give them."""
    value = option.value
    if option.positional:
        count = -1 if isinstance(value, Texts) else 1
        return click.Argument([option.name], required=False, nargs=count, metavar=value.placeholder)
    letter = [f"-{option.letter}"] if option.letter else []
    if isinstance(value, Switch):
        flag = f"{option.flag}/--no-{option.flag[2:]}" if value.negatable else option.flag
        return click.Option([*letter, flag], is_flag=True, help=option.description)
    return click.Option(
        [*letter, option.flag, option.name], multiple=True, metavar=value.placeholder, help=option.description
    )


def _text_of(option: Option, typed: Any) -> Any:
    """click collects every use of a flag. Where it takes one value, all must be valid and the last counts."""
    if option.positional or isinstance(option.value, Switch | Texts):
        return typed
    *earlier, last = typed
    for text in earlier:
        option.from_text(text)
    if len(set(typed)) > 1:
        tell_warning(
            f"{option.flag} is given {len(typed)} times, and takes one value. Only the last, {last!r}, is used."
        )
    return last
