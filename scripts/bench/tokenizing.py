"""The whole tokenize command."""

import gzip
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from tokenizers import Tokenizer

from scripts.bench.harness import PEERS, Bench, Results, output, private_mb
from tests.vocabularies import SMOL

FORMS = {"jsonl": "jsonl", "zst": "jsonl.zst", "gz": "jsonl.gz", "parquet": "parquet"}
SLICE = 48  # slow peers get this fraction of the corpus


def write_corpus(folder: Path, texts: Iterable[str], form: str = "jsonl") -> Path:
    """In two files, so that both cores have one."""
    folder.mkdir(exist_ok=True)
    records = [{"text": text} for text in texts]
    for half in range(2):
        path = folder / f"{half}.{FORMS[form]}"
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(records[half::2]), path, row_group_size=1000)
        else:
            lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records[half::2]).encode()
            path.write_bytes({"zst": zstandard.compress, "gz": gzip.compress, "jsonl": bytes}[form](lines))
    return folder


def sliced(
    bench: Bench, command: Callable[[Path], list[Any]], texts: list[str], form: str = "jsonl"
) -> tuple[list[Any], Callable[[float], float]]:
    """The command on a slice, and what its time means for all the texts: start-up once, and the rest in proportion."""
    some, folder = texts[::SLICE], bench.scratch / f"slice-{form}"
    start_up = bench.seconds(*command(write_corpus(folder, some[:4], form)))
    factor = sum(map(len, texts)) / sum(map(len, some))
    return command(write_corpus(folder, some, form)), lambda seconds: start_up + (seconds - start_up) * factor


def against_peers(bench: Bench) -> Results:
    texts = list(bench.texts())
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    for (name, tokenizer), form in itertools.product((("GPT-2", bench.gpt2), ("Qwen", bench.qwen)), FORMS):
        datatrove, scaled = sliced(
            bench, lambda source, t=tokenizer: [*PEERS, "datatrove", source, t, bench.out], texts, form
        )
        commands = {"lmshard": bench.tokenize(bench.folder(form), tokenizer), "datatrove": datatrove}
        if bench.baseline:
            eos = Tokenizer.from_file(str(tokenizer)).token_to_id("<|endoftext|>")
            commands["baseline"] = [sys.executable, bench.baseline, tokenizer, eos, bench.out, *bench.files(form)]
        times = dict(zip(commands, bench.medians(*commands.values())))
        times["datatrove"] = scaled(times["datatrove"])
        ratios = {"datatrove / lmshard": times["datatrove"] / times["lmshard"]}
        ratios |= {"lmshard / baseline": times["lmshard"] / times["baseline"]} if bench.baseline else {}
        yield {"tokenizer": name, "form": form, "MB": megabytes, **times, **ratios}


def one_compressed_file(bench: Bench) -> Results:
    """The eight files end to end are one file of eight frames."""
    for form in ("zst", "gz"):
        whole = bench.scratch / f"whole.{FORMS[form]}"
        whole.write_bytes(b"".join(path.read_bytes() for path in bench.files(form)))
        one, eight = bench.medians(bench.tokenize(whole, bench.gpt2), bench.tokenize(bench.folder(form), bench.gpt2))
        yield {"form": form, "one file": one, "eight files": eight, "one / eight": one / eight}


def against_the_reference(bench: Bench) -> Results:
    texts = list(bench.texts())
    short = [text[at : at + 100] for text in texts[::2] for at in range(0, len(text), 100)]
    cases = [("GPT-2", bench.gpt2, texts), ("SmolLM2", bench.warmed(SMOL), texts), ("Qwen", bench.qwen, texts)]
    cases += [("Llama 2", bench.warmed(bench.llama2), texts)] if bench.llama2 else []
    for name, tokenizer, its_texts in [*cases, ("GPT-2, 100-byte documents", bench.gpt2, short)]:
        source = bench.corpus / "jsonl" if its_texts is texts else write_corpus(bench.scratch / "short", short)
        reference, scaled = sliced(
            bench, lambda source, t=tokenizer: bench.tokenize(source, t, "--engine", "reference"), its_texts
        )
        fast, slow = bench.seconds(*bench.tokenize(source, tokenizer)), scaled(bench.seconds(*reference))
        yield {"tokenizer": name, "auto": fast, "reference": slow, "reference / auto": slow / fast}


def watched(bench: Bench, command: list[Any]) -> dict[str, float]:
    """Time, and the peak memory of the driver and of any worker."""
    bench.clear()
    began, peaks = time.perf_counter(), {"driver MB": 0.0, "worker MB": 0.0}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
                peaks["driver MB"] = max(peaks["driver MB"], private_mb(process.pid))
                peaks["worker MB"] = max([peaks["worker MB"], *map(private_mb, workers)])
            time.sleep(0.05)
    assert process.returncode == 0
    return {"seconds": time.perf_counter() - began, **peaks}


def five_copies(bench: Bench) -> Results:
    """Enough that starting up hardly counts. Memory is watched in a run of its own."""
    for form in ("jsonl", "parquet") if bench.baseline else ():
        commands = {
            "lmshard": bench.tokenize(bench.copies(5, form), bench.gpt2),
            "baseline": [sys.executable, bench.baseline, bench.gpt2, 50256, bench.out, *bench.files(form) * 5],
        }
        times = bench.medians(*commands.values())
        for (name, command), seconds in zip(commands.items(), times):
            peaks = watched(bench, command)
            yield {"form": form, "tool": name, **peaks, "seconds": seconds, "over the baseline": seconds / times[1]}


def strings_against_bytes(bench: Bench) -> Results:
    """CPU nanoseconds for a byte of JSON Lines, to parse and encode alone. Each engine meets new text, then old."""
    for source in filter(None, (bench.files()[0], bench.web)):
        for name, tokenizer in ("GPT-2", bench.gpt2), ("Qwen", bench.qwen):
            runs = [output(*PEERS, "engines", source, tokenizer) for _ in range(bench.repeats)]
            medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            yield {"input": source.name, "tokenizer": name, **medians}


def at_ten_times_the_input(bench: Bench) -> Results:
    for name, source in (("the corpus", bench.corpus / "jsonl"), ("ten copies", bench.copies(10))):
        yield {"input": name, **watched(bench, bench.tokenize(source, bench.gpt2))}
    yield {"input": "the corpus, with Qwen", **watched(bench, bench.tokenize(bench.corpus / "jsonl", bench.qwen))}
    one_group = bench.scratch / "one-group.parquet"
    pq.write_table(pa.table({"text": list(bench.texts())}), one_group, row_group_size=10**9)
    yield {"input": "one parquet row group", **watched(bench, bench.tokenize(one_group, bench.gpt2))}


def shuffle_and_dry_run(bench: Bench) -> Results:
    command = bench.tokenize(bench.corpus / "jsonl", bench.gpt2)
    plain, shuffled = bench.medians(command, [*command, "--shuffle"])
    yield {"plain": plain, "shuffled": shuffled, "shuffled / plain": shuffled / plain}
    tokens = json.loads((bench.out / "manifest.json").read_bytes())["accounting"]["tokens"]
    for form in FORMS:
        predicted = output(*bench.tokenize(bench.folder(form), bench.gpt2, "--dry-run", "--json"))
        yield {
            "form": form,
            "predicted / true tokens": predicted["tokens"] / tokens,
            "predicted seconds": predicted["seconds"],
        }


def dedup(bench: Bench) -> Results:
    texts = list(bench.texts())
    short = [text[at : at + 100] for text in texts[::2] for at in range(0, len(text), 100)]
    corpora = {"the corpus": texts, "half of it twice": texts[::2] * 2, "100-character documents": short}
    for name, its_texts in corpora.items():
        command = bench.tokenize(write_corpus(bench.scratch / name, its_texts), bench.gpt2)
        plain, deduplicated = bench.medians(command, [*command, "--dedup"])
        yield {"input": name, "plain": plain, "dedup": deduplicated, "dedup / plain": deduplicated / plain}


def draw(results: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lmshard", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    colours = {"lmshard": "#1b6ca8", "baseline": "#9aa5b1", "datatrove": "#d9822b"}
    for place, tool in enumerate(tool for tool in colours if tool in results[0]):
        rates = [result["MB"] / result[tool] for result in results]
        bars = axes.barh(
            [row + 0.27 * (place - 1) for row in range(len(results))], rates, 0.25, color=colours[tool], label=tool
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), [f"{result['tokenizer']}, {result['form']}" for result in results])
    axes.set_xlabel("MB of text a second, whole command, 2 cores")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
