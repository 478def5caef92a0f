"""The commands that write: tokenize, pack and export."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click import Choice, IntRange, option

from lmshard.cli import reports
from lmshard.cli.config import load_config, overridden
from lmshard.cli.terminal import safe, show, show_json, tell
from lmshard.cli.values import Count, Separator, Share, TextEncoding

if TYPE_CHECKING:
    from lmshard.options.jobs import RunOptions
    from lmshard.runner.driver import Outcome

F = TypeVar("F", bound=Callable[..., Any])

json_option = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_out = option("-o", "--out", metavar="FOLDER", help="Where to write.  [required, except for a dry run]")
_shard_tokens = option(
    "--shard-tokens", type=Count(), default="100M", show_default=True, help="Tokens in a shard, about."
)


def _run_options(command: F) -> F:
    for add in reversed(
        [
            option("--workers", type=IntRange(1), metavar="N", help="Tasks at once.  [default: the usable cores]"),
            option("--executor", type=Choice(["local", "slurm", "ray"]), default="local", show_default=True),
            option("--slurm-partition", metavar="NAME"),
            option("--slurm-account", metavar="NAME"),
            option("--slurm-time", metavar="TIME", help="Time limit of each job, as sbatch takes it."),
            option("--slurm-mem", metavar="SIZE", help="Memory of each job, as sbatch takes it."),
            option("--slurm-cpus", type=IntRange(1), metavar="N", help="CPUs, and so workers, of each job."),
            option("--slurm-concurrency", type=IntRange(1), metavar="N", help="Jobs running at once."),
            option("--slurm-option", multiple=True, metavar="OPTION", help="More for sbatch: --slurm-option=--qos=low"),
            option("--detach", is_flag=True, help="Hand the whole run to Slurm, and return."),
            option("--ray-address", metavar="ADDRESS", help="[default: RAY_ADDRESS, else a cluster on this machine]"),
            option(
                "--config",
                metavar="FILE",
                is_eager=True,
                expose_value=False,
                callback=load_config,
                help="A YAML file of these options. Flags override it.",
            ),
            option("--overwrite", is_flag=True, help="Remove what lmshard wrote in the folder, and start again."),
            option("--dry-run", is_flag=True, help="Predict the result, and write nothing."),
            json_option,
            option("-q", "--quiet", is_flag=True, help="Print only warnings and errors."),
        ]
    ):
        command = add(command)
    return command


def _take_run_options(flags: dict[str, Any], dry_run: bool) -> "RunOptions":
    from lmshard.options.jobs import RunOptions
    from lmshard.runner.executors.slurm_client import SlurmOptions

    if not flags["out"] and not dry_run:
        raise click.UsageError("Missing option '-o' / '--out': the folder to write to.")
    flags["out"] = flags["out"] or os.devnull
    slurm = (
        flags.pop(f"slurm_{name}") for name in ("partition", "account", "time", "mem", "cpus", "concurrency", "option")
    )
    run = {name: flags.pop(name) for name in ("executor", "workers", "overwrite", "detach", "ray_address")}
    return RunOptions(**run, slurm=SlurmOptions(*slurm))


def _conclude(outcome: "Outcome", out: str, seconds: float, as_json: bool, quiet: bool) -> None:
    from lmshard.examine.overview import summarize

    result: dict[str, Any] = {"path": out, "state": outcome.state, "seconds": round(seconds, 2)}
    result |= summarize(outcome.manifest) if outcome.manifest else {"slurm_jobs": outcome.jobs}
    for warning in reports.warnings(result) if outcome.state == "finished" else ():
        tell(f"warning: {warning}")
    if as_json:
        show_json(result)
    elif not quiet:
        show(reports.outcome(result))


@click.command(short_help="Turn a corpus into token shards.")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@_out
@option(
    "--tokenizer",
    default="openai-community/gpt2",
    show_default=True,
    metavar="NAME",
    help="A hub name, a folder or a tokenizer.json.",
)
@option("--trust-remote-code", is_flag=True, help="Let the tokenizer's repository run its own code.")
@option(
    "--engine", type=Choice(["auto", "reference"]), default="auto", show_default=True, help="Both give the same bytes."
)
@option("--kind", type=Choice(["text", "chat", "choice"]), help="What a record is.  [default: from its fields]")
@option("--text-field", metavar="NAME", help="Dots reach nested fields.  [default: text, else content]")
@option(
    "--format",
    type=Choice(["jsonl", "json", "csv", "tsv", "tsv-unquoted", "text"]),
    metavar="NAME",
    help="jsonl, json, csv, tsv, tsv-unquoted or text.  [default: from the content]",
)
@option("--encoding", type=TextEncoding(), help="Of files with no byte-order mark.  [default: utf-8]")
@option("--separator", type=Separator(), help="Between the documents of a plain text file; \\n is a newline.")
@option("--eos/--no-eos", default=None, help="End each document with EOS.  [default: yes]")
@option("--bos/--no-bos", default=None, help="Begin each with BOS.  [default: if the tokenizer adds one]")
@option("--eos-token", metavar="TOKEN", help="[default: the tokenizer's]")
@option("--bos-token", metavar="TOKEN", help="[default: the tokenizer's]")
@option(
    "--special-tokens",
    type=Choice(["text", "parse"]),
    default="text",
    show_default=True,
    help="What a special token becomes when a document spells it.",
)
@option("--chat-template", metavar="FILE", help="A Jinja template.  [default: the tokenizer's]")
@option(
    "--train-on", type=Choice(["assistant", "last", "all"]), help="What the loss mask covers.  [default: assistant]"
)
@option("--question-field", default="question", show_default=True, metavar="NAME")
@option("--choices-field", default="choices", show_default=True, metavar="NAME")
@option("--answer-field", default="answer", show_default=True, metavar="NAME", help="An index from 0, or a letter.")
@option("--subject-field", default="subject", show_default=True, metavar="NAME")
@_shard_tokens
@option("--val-tokens", type=Count(0), help="Of shard 0; 0 for none.  [default: 1%, one shard at most]")
@option(
    "--val-from",
    type=Choice(["sample", "head"]),
    default="sample",
    show_default=True,
    help="By content hash over the whole corpus, or its first documents.",
)
@option("--val-input", multiple=True, metavar="INPUT", help="Make shard 0 of these inputs, or this hub split.")
@option("--skip-docs", type=Count(0), default=0, help="Pass over the first documents.")
@option("--max-docs", type=Count(), help="Stop after so many documents.")
@option("--max-tokens", type=Count(), help="Stop before the document that would pass so many tokens.")
@option("--shuffle/--no-shuffle", help="Shuffle the documents of the whole corpus.")
@option(
    "--seed",
    type=IntRange(-(2**63), 2**63 - 1),
    metavar="N",
    default=42,
    help="Of the validation sample and the shuffle.  [default: 42]",
)
@option("--subset", metavar="NAME", help="Of a hub dataset.")
@option("--split", metavar="NAME", help="Of a hub dataset.  [default: train]")
@option("--revision", metavar="NAME", help="Of a hub dataset: a branch, tag or commit.")
@option("--download", is_flag=True, help="Fetch hub files into the standard cache, rather than streaming them.")
@option(
    "--on-error",
    type=Choice(["fail", "skip"]),
    default="fail",
    show_default=True,
    help="skip lists each bad record in bad_records.jsonl.",
)
@option("--max-errors", type=Share(), default="1%", show_default=True, help="Fail if more records than this are bad.")
@_run_options
@click.pass_context
def tokenize(ctx: click.Context, /, dry_run: bool, as_json: bool, quiet: bool, **flags: Any) -> None:
    """Turn a corpus into token shards. Shard 0 is for validation. The same command resumes.

    INPUT is a file, folder, glob, URL, @list.txt of those, hub dataset name, or - for standard input.

    \b
    Examples:
      lmshard tokenize 'corpus/*.jsonl.zst' -o out
      lmshard tokenize HuggingFaceFW/fineweb --subset sample-10BT -o out --shuffle
      lmshard tokenize chats.jsonl -o sft --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    """
    began = time.monotonic()
    from lmshard.cli.progress import Progress
    from lmshard.jobs.tokenize import estimate, job, plan
    from lmshard.options import jobs as options

    run, dropped = _take_run_options(flags, dry_run), overridden(ctx)
    wanted = options.TokenizeOptions(**{name: value for name, value in flags.items() if name not in dropped})
    if dry_run:
        predicted = estimate.estimate(plan.make_plan(wanted, Progress(quiet)), run)
        show_json(predicted) if as_json else show(reports.prediction(predicted))
    else:
        _conclude(job.tokenize(wanted, run, Progress(quiet)), wanted.out, time.monotonic() - began, as_json, quiet)


@click.command(short_help="Make fixed-length rows of a dataset.")
@click.argument("dataset")
@_out
@option("--seq-len", type=Count(), required=True, help="Tokens in a row.")
@option("--strategy", type=Choice(["best-fit", "greedy", "pad", "concat"]), default="best-fit", show_default=True)
@option(
    "--overlong",
    type=Choice(["split", "truncate", "drop"]),
    help="For a document longer than a row.  [default: split for text, else truncate]",
)
@option("--pad-token", metavar="TOKEN", help="[default: the tokenizer's pad, EOS or BOS]")
@_shard_tokens
@option(
    "--seed",
    type=IntRange(-(2**63), 2**63 - 1),
    metavar="N",
    default=42,
    help="Of the order of best-fit's rows.  [default: 42]",
)
@_run_options
def pack(dry_run: bool, as_json: bool, quiet: bool, **flags: Any) -> None:
    """Make fixed-length rows of a dataset's documents. The same command resumes.

    \b
    best-fit  whole documents, in the fewest rows
    greedy    whole documents, in order
    pad       one document a row
    concat    the token stream, cut wherever a row ends

    \b
    Examples:
      lmshard pack out -o packed --seq-len 2048 --dry-run
      lmshard pack out -o packed --seq-len 2048
    """
    began = time.monotonic()
    from lmshard.cli.progress import Progress
    from lmshard.jobs.pack import job
    from lmshard.options import jobs as options

    run, wanted = _take_run_options(flags, dry_run), options.PackOptions(**flags)
    if dry_run:
        compared = job.compare_strategies(wanted)
        show_json({"strategies": compared}) if as_json else show(reports.strategies(compared))
    else:
        _conclude(job.pack(wanted, run, Progress(quiet)), wanted.out, time.monotonic() - began, as_json, quiet)


@click.command(short_help="Write a dataset in another trainer's format.")
@click.argument("dataset")
@option("-o", "--out", required=True, metavar="FOLDER", help="Where to write.")
@option("--format", "form", type=Choice(["megatron", "llmc", "datatrove", "olmo", "parquet"]), required=True)
@option("--overwrite", is_flag=True, help="Replace an earlier export.")
@json_option
@option("-q", "--quiet", is_flag=True, help="Print only errors.")
def export(dataset: str, out: str, form: str, overwrite: bool, as_json: bool, quiet: bool) -> None:
    """Write a dataset in another trainer's format, with train and val in the file names.

    \b
    Example:
      lmshard export out -o for-megatron --format megatron
    """
    from lmshard.jobs.export import job

    files = job.export(dataset, out, form, overwrite)
    if as_json:
        show_json({"path": out, "format": form, "files": [file.name for file in files]})
    elif not quiet:
        show([safe(f"Wrote {len(files):,} {form} files to {out}.")])


@click.command("carry-on", hidden=True)
@click.argument("handover", type=Path)
def carry_on(handover: Path) -> None:
    """Take a detached run through its next stage. Slurm runs this."""
    began = time.monotonic()
    from lmshard.cli.progress import Progress
    from lmshard.jobs import successor

    outcome = successor.carry_on(handover, Progress(quiet=False))
    _conclude(outcome, str(handover.parents[2]), time.monotonic() - began, as_json=False, quiet=False)


COMMANDS = (tokenize, pack, export, carry_on)
