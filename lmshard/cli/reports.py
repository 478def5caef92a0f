"""Results as lines for people to read."""

from collections.abc import Iterator, Sequence
from typing import Any

from lmshard.cli.terminal import duration, safe, short
from lmshard.format.events import NOTES, is_bad
from lmshard.format.layout import BAD_RECORDS

Result = dict[str, Any]
_SOURCES_SHOWN = 10
_BAR_WIDTH = 40


def _table(heading: str, rows: Sequence[tuple[str, str]]) -> list[str]:
    return [safe(line) for line in (heading, *(f"  {name:<10} {text}" for name, text in rows))]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _reasons(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items())


def _summary(result: Result) -> Iterator[tuple[str, str]]:
    packing, accounting = result.get("packing"), result.get("accounting")
    if accounting:
        yield "kind", result["kind"]
    for name, split in result["splits"].items():
        documents = f", {_count(split['documents'], 'piece' if packing else 'document')}" if accounting else ""
        yield name, f"{_count(split['tokens'], 'token')}{documents}, {_count(split['shards'], 'shard')}"
    if not accounting:
        yield "type", f"{result['dtype']} (a bare folder: no index, tokenizer or accounting)"
        return
    skipped, tokenizer, engine = accounting["skipped"], result["tokenizer"], result["engine"]
    why = f" ({_reasons(skipped)})" * bool(skipped)
    read, written = accounting["records"], accounting["documents"]
    yield "records", f"{read:,} read = {written:,} written + {sum(skipped.values()):,} skipped{why}"
    if accounting["notes"]:
        yield "noted", _reasons(accounting["notes"])
    if result["kind"] != "text":
        yield "trained", f"{result['trained_share']:.1%} of the tokens"
    if packing:
        yield "packing", "{strategy}: {rows:,} rows of {seq_len:,}, fill {fill:.2%}".format(**packing)
        tokens = (packing[f"{key}_tokens"] for key in ("input", "packed", "cut", "dropped", "padded"))
        yield "tokens", "{:,} in = {:,} packed + {:,} cut + {:,} dropped; {:,} padded".format(*tokens)
        affected = (packing[f"{key}_documents"] for key in ("split", "truncated", "dropped", "untrainable"))
        yield (
            "documents",
            "{:,} split, {:,} truncated, {:,} dropped ({:,} as having nothing left to train on)".format(*affected),
        )
    framing = "".join(
        f", {role.upper()} {tokenizer[f'{role}_id']}" for role in ("bos", "eos") if tokenizer[f"{role}_id"] is not None
    )
    yield "tokenizer", f"{tokenizer['name']} ({tokenizer['vocab_size']:,} ids, {result['dtype']}{framing})"
    yield "engine", engine["name"] + (f", because {engine['fallback']}" if engine["fallback"] else "")


def outcome(result: Result) -> list[str]:
    if result["state"] == "submitted":
        jobs = " and ".join(result["slurm_jobs"])
        return [
            safe(f"Submitted Slurm jobs {jobs}, which submit the rest. Follow with: lmshard status {result['path']}")
        ]
    heading = (
        f"Wrote {result['path']} in {duration(result['seconds'])}."
        if result["state"] == "finished"
        else f"{result['path']} is already complete; nothing was done."
    )
    return _table(heading, list(_summary(result)))


def warnings(result: Result) -> Iterator[str]:
    if result["packing"]:
        return
    skipped, notes = result["accounting"]["skipped"], result["accounting"]["notes"]
    if lacking := skipped.get("missing_field"):
        yield f"Skipped {_count(lacking, 'record')} that lacked the field. Check --text-field if that is not expected."
    if bad := sum(count for reason, count in skipped.items() if is_bad(reason)):
        yield f"Skipped {_count(bad, 'bad record')}, listed in {result['path']}/{BAD_RECORDS}."
    for reason, count in notes.items():
        yield f"{_count(count, 'document')} {NOTES[reason]}."


def prediction(result: Result) -> list[str]:
    rows = [
        (
            "input",
            f"{_count(result['files'], 'file')} of {result['kind']} records, {short(result['input_bytes'], 'B')}",
        ),
        (
            "tokens",
            f"about {result['tokens']:,} ({short(result['tokens'])}), in {short(result['documents'])} documents",
        ),
        ("shards", f"{result['shards']:,}"),
        (
            "disk",
            f"{short(result['output_bytes'], 'B')} at the end, {short(result['peak_disk_bytes'], 'B')} at the peak",
        ),
        ("time", f"about {duration(result['seconds'])} on {_count(result['workers'], 'worker')} like this machine's"),
        ("engine", result["engine"] + (f", because {result['fallback']}" if result["fallback"] else "")),
    ]
    if bad := result["bad_records_in_sample"]:
        rows.append(
            ("warning", f"the sample has {_count(bad, 'bad record')}, at which a run stops without --on-error skip")
        )
    return _table("Predicted from a sample. Nothing was written.", rows)


def strategies(results: Sequence[Any]) -> list[str]:
    layout = "{:<9} {:>13} {:>8} {:>15} {:>15} {:>15} {:>16}"
    lines = [
        layout.format("strategy", "rows", "fill", "tokens padded", "tokens cut", "tokens dropped", "documents split")
    ]
    for result in results:
        counts = (f"{result[key]:,}" for key in ("padded_tokens", "cut_tokens", "dropped_tokens", "split_documents"))
        lines.append(layout.format(result["strategy"], f"{result['rows']:,}", f"{result['fill']:.2%}", *counts))
    return lines


def inspection(result: Result) -> list[str]:
    lines = _table(result["path"], list(_summary(result)))
    if "sources" not in result:
        return lines
    sources, lengths = sorted(result["sources"], key=lambda source: -source["tokens"]), result["lengths"]
    lines += ["", f"{_count(len(sources), 'source')}, largest first"]
    lines += [
        safe(f"  {source['tokens'] / result['tokens']:6.1%} {source['tokens']:>15,} tokens  {source['name']}")
        for source in sources[:_SOURCES_SHOWN]
    ]
    if len(sources) > _SOURCES_SHOWN:
        lines.append(f"  and {len(sources) - _SOURCES_SHOWN:,} more, which --json lists")
    lines += [
        "",
        "{} lengths in tokens: mean {mean:,.0f}, longest {longest:,}".format(
            "Piece" if result["packing"] else "Document", **lengths
        ),
    ]
    most = max(bucket["documents"] for bucket in lengths["histogram"])
    for bucket in lengths["histogram"]:
        bar = "#" * -(-_BAR_WIDTH * bucket["documents"] // most)
        lines.append(f"  {bucket['from']:>9,} to {bucket['to']:<9,} {bar:<{_BAR_WIDTH}} {bucket['documents']:,}")
    return lines


def verification(result: Result) -> list[str]:
    if result["ok"]:
        compared = f", and {_count(result['compared_with_source'], 'document')} equal to the source" * bool(
            result["compared_with_source"]
        )
        return [safe(f"{result['path']} is OK: {_count(result['shards'], 'shard')} checked{compared}.")]
    closing = f"FAILED, with {_count(len(result['problems']), 'problem')}. Restore the files named, or build it again."
    return [*map(safe, result["problems"]), closing]


def status(result: Result) -> list[str]:
    if result["state"] == "done":
        return _table(f"{result['path']} is done: the dataset is complete.", list(_summary(result)))
    counts = "{done:,} done, {running:,} running, {waiting:,} waiting, {0:,} failed".format(
        len(result["failed"]), **result
    )
    rows = [("stage", f"{result['stage']} (of {result['command']})"), ("tasks", f"{result['tasks']:,}: {counts}")]
    if result["seconds_left"] is not None:
        rows.append(
            (
                "rate",
                f"{short(result['tokens_per_second'])} tokens/s, {duration(result['seconds_left'])} left in this stage",
            )
        )
    if result["slurm_jobs"]:
        rows.append(("slurm", " ".join(result["slurm_jobs"][:_SOURCES_SHOWN])))
    rows += [
        ("failed", f"{task['task']}, {_count(task['attempts'], 'time')}; see {task['log']}")
        for task in result["failed"]
    ]
    if result["error"]:
        rows.append(("error", result["error"]))
    states = {
        "running": "is running.",
        "failed": "has failed.",
        "stopped": "is unfinished, and nothing is running. The same command resumes it.",
    }
    return _table(f"{result['path']} {states[result['state']]}", rows)
