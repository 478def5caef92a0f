"""What the commands share: running a job, printing its result, and the summary of a dataset.

A report is a function from a result, which is what --json prints, to lines that are safe for a terminal.
"""

import json
import sys
from collections.abc import Callable, Iterator

import click

from lmshard.display import ProgressDisplay, by_reason
from lmshard.errors import counted
from lmshard.format.layout import KindName, has_masks
from lmshard.format.manifest import NO_TOKENIZER
from lmshard.jobs.perform import Result, perform
from lmshard.options.commands import ReportOptions, RunOptions
from lmshard.runner.process import download_quietly

_Report = Callable[[Result], list[str]]

RESUMES = "lmshard.resumes"  # a key of click's `meta`: whether the same command would resume the running job


def run_job(options: ReportOptions, report: _Report, even_if_quiet: bool = False) -> Result:
    """`even_if_quiet` is for a result that is the point of the command."""
    if isinstance(options, RunOptions):
        click.get_current_context().meta[RESUMES] = bool(options.out) and not options.dry_run
    if options.quiet:
        download_quietly()
    result = perform(options, ProgressDisplay(options.quiet))
    if options.json or even_if_quiet or not options.quiet:
        print_result(result, report, options.json)
    return result


def print_result(result: Result, report: _Report, as_json: bool = False, color: bool | None = None) -> None:
    text = json.dumps(result) if as_json else "\n".join(report(result))
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), color=color)


def summary_rows(result: Result) -> Iterator[tuple[str, str]]:
    """The rows of the table that describes a dataset."""
    packing = result.get("packing")
    accounting = result.get("accounting")
    if accounting:
        kind = result["kind"]
        if result.get("from_token_ids"):
            kind = "tokens, with loss masks" if has_masks(kind) else "tokens"
        yield "kind", kind
    for name, split in result["splits"].items():
        counts = [counted(split["tokens"], "token")]
        if "documents" in split:
            counts.append(counted(split["documents"], "piece" if packing else "document"))
        counts.append(counted(split["shards"], "shard"))
        yield name, ", ".join(counts)
    if not accounting:
        lacks = "tokenizer or accounting" if "sources" in result else "index, tokenizer or accounting"
        yield "type", f"{result['dtype']} ({result['format']}: no {lacks})"
        yield from (("warning", warning) for warning in result["doubts"])
        return
    if result["where"]:
        yield "where", f"{result['where']:.200}"
    yield "records", describe_records(accounting)
    for part in result["parts"]:
        share = part["tokens"] / sum(each["tokens"] for each in result["parts"])
        tokens, documents = counted(part["tokens"], "token"), counted(part["documents"], "document")
        yield "part", f"{part['name']}: {tokens} ({share:.1%}), {documents}"
    if result["fields"]:
        yield "fields", f"{', '.join(result['fields']):.500}"
    if accounting["notes"]:
        yield "noted", by_reason(accounting["notes"])
    if count := result["duplicate_inputs"]:
        yield "left out", f"{counted(count, 'duplicate file')}, with the same records as another"
    if result.get("copy_share") is not None:
        yield "copies", _copies(result)
    if growth := result["per_turn_growth"]:
        yield "growth", f"--per-turn wrote {growth:.2f} times the tokens that the conversations have"
    if share := result["unknown_share"]:
        yield "unknown", f"{f'{share:.2%}' if share >= 0.0001 else 'under 0.01%'} of the tokens are the unknown token"
    if has_masks(result["kind"]):
        yield "trained", f"{result['trained_share']:.1%} of the tokens"
    if packing:
        yield from packing_rows(packing, result["kind"])
    if name := result["unchecked_input"]:
        advice = "Test the file, as with `gzip -t`."
        yield "unchecked", f"{name}: a limit came before its checksum, so damage may have been kept. {advice}"
    yield "tokenizer", _tokenizer(result["tokenizer"], result["dtype"])
    if not result.get("from_token_ids"):
        yield "engine", describe_engine(result["engine"]["name"], result["engine"]["fallback"])


def describe_records(accounting: Result) -> str:
    skipped = accounting["skipped"]
    extra = accounting.get("extra_documents", 0)
    written = f"{accounting['documents'] - extra:,} written"
    if extra:
        written += f" (as {accounting['documents']:,} documents)"
    text = f"{accounting['records']:,} read = {written} + {sum(skipped.values()):,} skipped"
    if skipped:
        text += f" ({by_reason(skipped)})"
    return text


def _copies(result: Result) -> str:
    share = result["copy_share"]
    text = f"about {share:.1%} of the documents" if share >= 0.001 else "under 0.1% of the documents"
    if share == 0:
        text = "none found"
    if result["appends"]:
        text += " within each run; appended files were not compared with earlier ones"
    return text


def packing_rows(packing: Result, kind: KindName) -> list[tuple[str, str]]:
    rows = "{strategy}: {rows:,} rows of {seq_len:,}, fill {fill:.2%}"
    tokens = (
        "{input_tokens:,} in = {packed_tokens:,} packed + {cut_tokens:,} cut + {dropped_tokens:,} dropped; "
        "{padded_tokens:,} padded"
    )
    documents = (
        "{split_documents:,} split, {truncated_documents:,} truncated, {dropped_documents:,} dropped "
        "({untrainable_documents:,} as having nothing left to train on)"
    )
    if "max_docs_per_row" in packing:
        rows += ", at most {max_docs_per_row:,} documents each"
    if "align" in packing:
        tokens += ", {alignment_tokens:,} of them to align to {align:,}"
    lines = [
        ("packing", rows.format(**packing)),
        ("tokens", tokens.format(**packing)),
    ]
    if has_masks(kind) and {"input_trained_tokens", "packed_trained_tokens"} <= packing.keys():
        trained = "{input_trained_tokens:,} trained tokens in = {packed_trained_tokens:,} packed".format(**packing)
        lost = packing["input_trained_tokens"] - packing["packed_trained_tokens"]
        lines.append(("loss mask", f"{trained} + {lost:,} cut or dropped ({lost_share(packing):.1%})"))
    lines.append(("documents", documents.format(**packing)))
    if packing.get("excluded_documents"):
        excluded = counted(packing["excluded_documents"], "document")
        lines.append(("excluded", f"{excluded} of those dropped, with {counted(packing['excluded_tokens'], 'token')}"))
    return lines


def lost_share(packing: Result) -> float:
    """The share of the trained tokens that packing cut or dropped."""
    tokens = packing["input_trained_tokens"]
    return float((tokens - packing["packed_trained_tokens"]) / max(1, tokens))


def _tokenizer(tokenizer: Result, dtype: str) -> str:
    if tokenizer["fingerprint"] == NO_TOKENIZER:
        return f"unknown ({dtype})"
    details = f"{tokenizer['vocab_size']:,} ids, {dtype}"
    if tokenizer["bos_id"] is not None:
        details += f", BOS {tokenizer['bos_id']}"
    if tokenizer["eos_id"] is not None:
        details += f", EOS {tokenizer['eos_id']}"
    return f"{tokenizer['name']} ({details})"


def describe_engine(name: str, fallback: str | None) -> str:
    return f"{name}, because {fallback}" if fallback else name


def describe_append(added: Result) -> str:
    if added["packing"]:
        amount = counted(added["packing"]["rows"], "row")
    else:
        amount = counted(added["accounting"]["documents"], "document")
    counts = [counted(added["tokens"], "token"), amount, counted(added["shards"], "shard")]
    return f"{', '.join(counts)}, from {counted(added['inputs'], 'file')}"
