"""Writing to a terminal. Corpus text and file names are shown as text, and can send it no control code."""

import json
import re
import sys
from typing import Any

import click

# Control characters but for tab and newline, surrogates, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """The text with each unsafe character written as its Python escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0]).strip("'"), text)


def tell(message: str) -> None:
    """On stderr, where progress and warnings go."""
    click.echo(safe(message), err=True)


def show(lines: list[str], color: bool | None = None) -> None:
    """On stdout. The lines must be safe already."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), color=color)


def show_json(result: Any) -> None:
    click.echo(json.dumps(result))


def short(number: float, unit: str = "") -> str:
    """1234567 as 1.23M, or with the unit "B" as 1.23 MB."""
    prefixes = ("", "k", "M", "G" if unit else "B", "T")
    for power in range(len(prefixes)):
        if number < 999.5 * 1000**power:  # anything larger would round to four digits
            break
    space = " " if unit else ""
    return f"{number / 1000**power:.3g}{space}{prefixes[power]}{unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    if minutes:
        return f"{minutes}m {rest:02}s"
    return f"{seconds:.1f}s"
