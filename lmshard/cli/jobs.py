"""The commands that write or check a dataset, and their reports."""

import itertools
import os
import shlex
import sys
from contextlib import suppress

import click

from lmshard.cli.find import is_search_result, search_report
from lmshard.cli.flags import command
from lmshard.cli.reports import (
    describe_append,
    describe_engine,
    describe_records,
    lost_share,
    packing_rows,
    print_result,
    run_job,
    summary_rows,
)
from lmshard.display import ProgressDisplay, duration, short, table
from lmshard.errors import LmshardError, counted, safe
from lmshard.format.layout import TOKENIZER
from lmshard.jobs import perform
from lmshard.jobs.perform import Result
from lmshard.options.commands import (
    CONTINUATION_COMMAND,
    AnnotateOptions,
    ExportOptions,
    PackOptions,
    SelectOptions,
    TokenizeOptions,
    VerifyOptions,
)

_FIRST_TOKENS = 20


@command(TokenizeOptions, "Turn a corpus into token shards.")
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
    run_job(options, _prediction if options.dry_run else _outcome, even_if_quiet=options.dry_run)


@command(AnnotateOptions, "Give a dataset's documents more fields.")
def annotate(options: AnnotateOptions) -> None:
    """Give a dataset's documents the other columns of a table, which is joined on a key. No token changes.

    \b
    Examples:
      lmshard annotate web quality.parquet --on id
      lmshard annotate web copies.txt --on id --as copy
    """
    run_job(options, _annotated)


@command(SelectOptions, "Make a dataset of chosen documents.")
def select(options: SelectOptions) -> None:
    """Copy chosen documents of some datasets to a new one, with all of their validation. The same command resumes.

    The steps are --exclude, --where, --dedup, the sample, --repeat and --shuffle. Flags apply to each dataset. In a
    config file, each of the `parts` may have its own.

    \b
    Examples:
      lmshard select web -o web-hq --where "score >= 3" --sample 10% --shuffle
      lmshard select web-2024 web-2025 -o web --dedup
      lmshard select --config mix.yaml
    """
    run_job(options, _outcome)


@command(PackOptions, "Make fixed-length rows of a dataset.")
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
    run_job(options, _strategies if options.dry_run else _outcome, even_if_quiet=options.dry_run)


@command(ExportOptions, "Write a dataset in another trainer's format.")
def export(options: ExportOptions) -> None:
    """Write a dataset in another trainer's format, with train and val in the file names.

    \b
    Example:
      lmshard export out -o for-megatron --format megatron
    """
    run_job(options, _exported)


@command(VerifyOptions, "Check a dataset for damage.")
def verify(options: VerifyOptions) -> None:
    """Check checksums, counts, id range and boundaries. Exits with 1, naming each file, if any is wrong.

    \b
    Example:
      lmshard verify out --against-source 100
    """
    if not run_job(options, _verification, even_if_quiet=True)["ok"]:
        sys.exit(1)


@click.command(CONTINUATION_COMMAND, hidden=True)
@click.argument("handover")
def carry_on(handover: str) -> None:
    """Take a detached run through its next stage. Slurm runs this."""
    result = perform.carry_on(handover, ProgressDisplay(quiet=False))
    print_result(result, search_report if is_search_result(result) else _outcome)


def _outcome(result: Result) -> list[str]:
    if result["state"] == "submitted":
        jobs = " and ".join(result["slurm_jobs"])
        return [
            safe(f"Submitted Slurm jobs {jobs}, which submit the rest. Follow with: lmshard status {result['path']}")
        ]
    rows = summary_rows(result)
    if added := result.get("added"):
        heading = f"Appended to {result['path']} in {duration(result['seconds'])}."
        added_rows = [("added", describe_append(added))]
        if added["packing"]:
            added_rows += packing_rows(added["packing"], result["kind"])
        else:
            added_rows.append(("records", describe_records(added["accounting"])))
        return [*table(heading, added_rows), *table("In all:", rows)]
    if result["state"] == "finished":
        heading = f"Wrote {result['path']} in {duration(result['seconds'])}."
    elif "added" in result:
        heading = f"{result['path']} is already complete: there is nothing new to append."
    else:
        heading = f"{result['path']} is already complete; nothing was done."
    return table(heading, [*rows, *_first_document(result["path"]), ("next", _next_command(result))])


def _first_document(path: str) -> list[tuple[str, str]]:
    """By which a wrong field or encoding shows at once."""
    from lmshard.read.dataset import Dataset
    from lmshard.read.spelling import decode_few

    with suppress(LmshardError, OSError):  # the work is done, even if a store fails now, or there is no tokenizer
        dataset = Dataset(path)
        dataset.require_tokenizer("decoding")
        tokens = dataset.documents(dataset.splits[0])[0].tokens
        text = decode_few(dataset.read_file(TOKENIZER), tokens[:_FIRST_TOKENS].tolist())
        return [("begins", repr(text[:80]) + ("..." if len(tokens) > _FIRST_TOKENS or len(text) > 80 else ""))]
    return []


def _next_command(result: Result) -> str:
    path = shlex.quote(result["path"])
    if result["kind"] == "chat" and not result["packing"]:
        names = (f"packed{number if number > 1 else ''}" for number in itertools.count(1))
        out = next(itertools.filterfalse(os.path.lexists, names))
        return f"lmshard show {path}, then lmshard pack {path} -o {out} --seq-len 2048"
    name, split = ("train", "") if "train" in result["splits"] else ("val", ", split='val'")
    length = "" if result["packing"] else f", seq_len={max(1, min(1024, result['splits'][name]['tokens'] - 1))}"
    return f"lmshard show {path}, then in Python lmshard.Loader({result['path']!r}{length}{split})"


def _prediction(result: Result) -> list[str]:
    if not result["files"]:
        return ["There is nothing new to append."]
    input_size = short(result["input_bytes"], "B")
    output_size = short(result["output_bytes"], "B")
    peak_size = short(result["peak_disk_bytes"], "B")
    tokens = result["tokens"]
    documents = f"{short(result['documents'])} document{'' if result['documents'] == 1 else 's'}"
    rows = [
        ("input", f"{counted(result['files'], 'file')} of {result['kind']} records, {input_size}"),
        ("tokens", f"about {tokens:,} ({short(tokens)}), in {documents}"),
        ("shards", f"{result['shards']:,}"),
        ("disk", f"{output_size} at the end, {peak_size} at the peak"),
        ("time", f"about {duration(result['seconds'])} on {counted(result['workers'], 'worker')} like this machine's"),
        ("engine", describe_engine(result["engine"], result["fallback"])),
    ]
    if result["bad_records_in_sample"]:
        bad = counted(result["bad_records_in_sample"], "bad record")
        rows.append(("warning", f"the sample has {bad}, at which a run stops without --on-error skip"))
    if result["dedup"]:
        rows.append(("dedup", "a sample cannot foresee the copies, so these figures include them"))
    subject = " of the new files" if result["append"] else ""
    return table(f"Predicted from a sample{subject}. Nothing was written.", rows)


def _strategies(comparison: Result) -> list[str]:
    columns = {
        "tokens padded": "padded_tokens",
        "tokens cut": "cut_tokens",
        "tokens dropped": "dropped_tokens",
        "documents split": "split_documents",
        "trained in": "input_trained_tokens",
        "trained out": "packed_trained_tokens",
    }
    rows = [["strategy", "rows", "fill", *columns, "lost"]]
    for result in comparison["strategies"]:
        counts = (f"{result[key]:,}" for key in columns.values())
        fill, lost = f"{result['fill']:.2%}", f"{lost_share(result):.1%}"
        rows.append([result["strategy"], f"{result['rows']:,}", fill, *counts, lost])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def _annotated(result: Result) -> list[str]:
    fields = ", ".join(result["fields"])
    heading = (
        f"Gave {result['path']} the fields {fields}." if result["changed"] else f"{result['path']} has that already."
    )
    counts = f"{result['documents']:,} = {result['matched']:,} matched + {result['unmatched']:,} not in the table"
    return table(heading, [("table", counted(result["rows"], "row")), ("documents", counts)])


def _exported(result: Result) -> list[str]:
    line = f"Wrote {len(result['files']):,} {result['format']} files to {result['path']}"
    if result["excluded_tokens"]:
        documents = counted(result["excluded_documents"], "document")
        tokens = counted(result["excluded_tokens"], "token")
        line += f", without the {documents} ({tokens}) that --exclude names"
    return [safe(line + ".")]


def _verification(result: Result) -> list[str]:
    if result["ok"]:
        checked = f"{counted(result['shards'], 'shard')} checked"
        if result["compared_with_source"]:
            checked += f", and {counted(result['compared_with_source'], 'document')} equal to the source"
        lines = [safe(f"{result['path']} is OK: {checked}.")]
        if result["unfinished_append"]:
            lines.append("An append to it is unfinished. Its files are not part of the dataset, and were not checked.")
        return lines
    problems = counted(len(result["problems"]), "problem")
    closing = (
        f"FAILED, with {problems}. Restore the files named, or build it again from all its inputs, with --overwrite."
    )
    return [*map(safe, result["problems"]), closing]
