"""The commands that only read: inspect, show, verify and status."""

import os
import sys
from typing import Any

import click
from click import Choice, IntRange, option

from lmshard.cli import reports, terminal, texts
from lmshard.cli.building import json_option
from lmshard.cli.values import Count
from lmshard.read.dataset import Dataset

_ORDERS: dict[str, bool | str] = {"true": True, "false": False, "blocks": "blocks"}


@click.command(short_help="Describe a dataset.")
@click.argument("dataset")
@json_option
def inspect(dataset: str, as_json: bool) -> None:
    """Describe a dataset: splits, sources, tokenizer, accounting and document lengths.

    \b
    Example:
      lmshard inspect out
    """
    from lmshard.examine import overview

    found = overview.inspect(Dataset(dataset))
    terminal.show_json(found) if as_json else terminal.show(reports.inspection(found))


@click.command(short_help="Print a document, or what one GPU saw at one step.")
@click.argument("datasets", nargs=-1, metavar="DATASET")
@option("--doc", type=int, metavar="N", help="The document to print, from 0.")
@option("--split", type=Choice(["train", "val"]), help="[default: train, if there is one]")
@option("--step", type=Count(0), help="The step to print, from 0; with --state, from that state.")
@option("--steps", type=Count(), default=1, show_default=True, help="How many steps to print.")
@option("--rank", type=IntRange(0), metavar="N", default=0, help="[default: 0]")
@option("--world-size", type=Count(), default=1, show_default=True)
@option("--batch-size", type=Count(), default=1, show_default=True, help="For each rank.")
@option("--seq-len", type=Count(), help="[default: that of the packed rows or the state]")
@option("--seed", type=int, default=42, show_default=True)
@option("--shuffle", type=Choice(list(_ORDERS), case_sensitive=False), default="true", show_default=True)
@option("--epochs", type=Count(), help="As the loader had it.")
@option("--max-samples", type=Count(0), help="As the loader had it.")
@option("--isolate-documents/--no-isolate-documents", default=None, help="As the loader had it.")
@option("--state", metavar="FILE", help="A loader's state_dict() as JSON, which gives the seed, order and weights.")
@option("--color/--no-color", default=None, help="Show the loss mask in colour.  [default: on a terminal]")
@json_option
def show(datasets: tuple[str, ...], doc: int | None, color: bool | None, as_json: bool, **flags: Any) -> None:
    """Print a document, or exactly what one GPU saw at one step, traced to source files and rows.

    \b
    Examples:
      lmshard show out --doc 7
      lmshard show out --step 1200 --rank 3 --world-size 8 --batch-size 4 --seq-len 1024 --seed 42
      lmshard show --state loader.json --steps 2 --rank 3 --world-size 8 --batch-size 4
    """
    from lmshard.examine.show import StepQuery, show_document, show_steps

    if (doc is None) == (flags["step"] is None and flags["state"] is None):
        raise click.UsageError("Give either --doc, or --step or --state.")
    if len(datasets) != 1 and not flags["state"]:
        raise click.UsageError("Name one dataset. For a mixture, pass a saved loader state with --state.")
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR") if color is None else color
    split = flags["split"] or (Dataset(datasets[0]).splits[0] if datasets else "train")
    if doc is not None:
        found, describe = show_document(Dataset(datasets[0]), split, doc), texts.document
    else:
        flags |= {"step": flags["step"] or 0, "split": split, "shuffle": _ORDERS[flags["shuffle"]]}
        found, describe = show_steps(datasets, StepQuery(**flags)), texts.steps
    terminal.show_json(found) if as_json else terminal.show(describe(found, color), color)


@click.command(short_help="Check a dataset for damage.")
@click.argument("dataset")
@option(
    "--against-source",
    type=Count(0),
    default=0,
    metavar="N",
    help="Also tokenize N sampled source rows again, with the reference.",
)
@option("--seed", type=int, default=0, show_default=True, help="Of that sample.")
@option("--workers", type=IntRange(1), metavar="N", help="[default: the usable cores]")
@json_option
def verify(dataset: str, against_source: int, seed: int, workers: int | None, as_json: bool) -> None:
    """Check checksums, counts, id range and boundaries. Exits with 1, naming each file, if any is wrong.

    \b
    Example:
      lmshard verify out --against-source 100
    """
    from lmshard.examine import verify as check

    found = check.verify(dataset, against_source, seed, workers)
    terminal.show_json(found) if as_json else terminal.show(reports.verification(found))
    sys.exit(not found["ok"])


@click.command(short_help="Say how a run stands.")
@click.argument("out")
@json_option
def status(out: str, as_json: bool) -> None:
    """Say what is done, running and failed, from any machine that sees OUT.

    \b
    Example:
      lmshard status out
    """
    from lmshard.examine import status as run

    found = run.status(out)
    terminal.show_json(found) if as_json else terminal.show(reports.status(found))


COMMANDS = (inspect, show, verify, status)
