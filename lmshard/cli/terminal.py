"""Results, on stdout."""

import json
import sys
from typing import Any

import click


def show(lines: list[str], color: bool | None = None) -> None:
    """The lines must be safe already."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), color=color)


def show_json(result: Any) -> None:
    click.echo(json.dumps(result))
