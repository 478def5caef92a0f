"""A loader that excludes a million documents."""

import json
import random
import statistics

import lmshard
from scripts.bench.harness import LMSHARD, Bench, Results, clocked, output
from scripts.bench.reading import BATCH, LENGTH, rate

CHARACTERS = 200  # in a document, so that the corpus has over two million
EXCLUDED = 10**6


def measure(bench: Bench) -> Results:
    source, listing = bench.scratch / "short.jsonl", bench.scratch / "excluded.jsonl"
    with open(source, "w") as file:
        for text in bench.texts():
            pieces = (text[at : at + CHARACTERS] for at in range(0, len(text), CHARACTERS))
            file.writelines(json.dumps({"text": piece}) + "\n" for piece in pieces)
    bench.seconds(*bench.tokenize(source, bench.gpt2, "--val-tokens", 0))
    windows, packed = bench.out.rename(bench.scratch / "short"), bench.scratch / "short-packed"
    output(*LMSHARD, "pack", windows, "-o", packed, "--seq-len", LENGTH)
    documents = len(lmshard.open(windows).documents())
    rows = random.Random(0).sample(range(1, documents + 1), EXCLUDED)
    listing.write_text("".join(json.dumps({"source": str(source), "row": row}) + "\n" for row in rows))

    fields = ("input_ids", "targets", "segment_ids")
    for name, path in (("windows", windows), ("packed rows", packed)):

        def excluding(path: object = path) -> lmshard.Loader:
            return lmshard.Loader(str(path), LENGTH, BATCH, fields=fields, exclude=listing)

        start = statistics.median(clocked(lambda: next(excluding())) for _ in range(bench.repeats))
        loaders = (excluding(), lmshard.Loader(path, LENGTH, BATCH, fields=fields))
        rounds = [[rate(loader, 500) for loader in loaders] for _ in range(1 + 2 * bench.repeats)]
        with_list, without = (statistics.median(its) for its in zip(*rounds[1:]))
        yield {
            "samples": name,
            "documents": documents,
            "first batch seconds": start,
            "M tokens/s": with_list,
            "without the list": without,
            "ratio": with_list / without,
        }
