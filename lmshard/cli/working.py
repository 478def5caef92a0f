"""The commands that Python has too: tokenize, pack, export, verify and find."""

import sys
from collections.abc import Callable

import click

from lmshard.api import work
from lmshard.cli import findings, headings, reports
from lmshard.cli.flags import command
from lmshard.cli.terminal import show, show_json
from lmshard.display.progress import ProgressDisplay
from lmshard.options.commands import SUCCESSOR_COMMAND, ExportOptions, PackOptions, TokenizeOptions, VerifyOptions
from lmshard.options.finding import FindOptions

RESUMES = "lmshard.resumes"  # a key of click's `meta`, for a command that resumes only with some options


def _perform(options: work.AnyOptions, report: Callable[[work.Result], list[str]], always: bool = False) -> work.Result:
    """`always` is for a result that is the point of the command, and so is printed even with --quiet."""
    result = work.perform(options, ProgressDisplay(options.quiet))
    if options.json:
        show_json(result)
    elif always or not options.quiet:
        show(report(result))
    return result


@command(TokenizeOptions, "Turn a corpus into token shards.", config=True, headings=headings.TOKENIZE)
def tokenize(options: TokenizeOptions) -> None:
    """Turn a corpus into token shards. Shard 0 is for validation. The same command resumes.

    INPUT is a file, folder, glob, URL, @list.txt of those, hub dataset name, or - for standard input.

    \b
    Examples:
      lmshard tokenize 'corpus/*.jsonl.zst' -o out
      lmshard tokenize HuggingFaceFW/fineweb --subset sample-10BT -o out --shuffle
      lmshard tokenize more.jsonl -o out --append
      lmshard tokenize chats.jsonl -o sft --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    """
    _perform(options, reports.prediction if options.dry_run else reports.outcome, always=options.dry_run)


@command(PackOptions, "Make fixed-length rows of a dataset.", config=True, headings=headings.PACK)
def pack(options: PackOptions) -> None:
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
      lmshard pack out -o packed --append
    """
    _perform(options, reports.strategies if options.dry_run else reports.outcome, always=options.dry_run)


@command(ExportOptions, "Write a dataset in another trainer's format.")
def export(options: ExportOptions) -> None:
    """Write a dataset in another trainer's format, with train and val in the file names.

    \b
    Example:
      lmshard export out -o for-megatron --format megatron
    """
    _perform(options, reports.exported)


@command(VerifyOptions, "Check a dataset for damage.")
def verify(options: VerifyOptions) -> None:
    """Check checksums, counts, id range and boundaries. Exits with 1, naming each file, if any is wrong.

    \b
    Example:
      lmshard verify out --against-source 100
    """
    if not _perform(options, reports.verification, always=True)["ok"]:
        sys.exit(1)


@command(FindOptions, "Find the documents that hold a text, or overlap a test set.")
def find(options: FindOptions) -> None:
    """Find the documents that hold a text, or that share --ngram tokens in a row with a record of a test set. Both
    splits are searched. Only verbatim text is found: not a paraphrase, a translation, or other case or spacing.

    -o lists all hits for Loader(exclude=), pack --exclude and export --exclude, and FILE.report.json says which test
    records were found. With -o, the same command resumes.

    \b
    Examples:
      lmshard find out --text "some words"
      lmshard find out --text spam.example --text junk.example -o hits.jsonl
      lmshard find out --overlap test.jsonl --ngram 13 -o hits.jsonl
      lmshard find out --overlap cais/mmlu --subset all -o hits.jsonl
    """
    click.get_current_context().meta[RESUMES] = bool(options.out)
    _perform(options, findings.found, always=not options.out)


@click.command(SUCCESSOR_COMMAND, hidden=True)
@click.argument("handover")
def carry_on(handover: str) -> None:
    """Take a detached run through its next stage. Slurm runs this."""
    result = work.carry_on(handover, ProgressDisplay(quiet=False))
    show(findings.found(result) if findings.is_of_a_search(result) else reports.outcome(result))


COMMANDS = (tokenize, pack, export, verify, find, carry_on)
