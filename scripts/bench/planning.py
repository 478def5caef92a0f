"""Plans: 15T tokens in 20 stages, over 100 sources of sparse shards; and the rate beside a plain mixture's."""

import json
import shutil
import statistics
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import lmshard
from lmshard.format import layout
from lmshard.format.arrays import header_of, probe_of, probe_ranges
from lmshard.format.manifest import manifest_checksum, manifest_text, shards_fingerprint
from scripts.bench.harness import Bench, Results, clocked, output
from scripts.bench.reading import BATCH, LENGTH, rate
from tests import vocabularies

SOURCES, STAGES, TOKENS, DOCUMENTS = 100, 20, 15 * 10**12, 10_000

FIRST_BATCH = """
import json, sys, time
began = time.perf_counter()
import lmshard
plan = lmshard.Plan(sys.argv[1])
loader = lmshard.Loader(plan, rank=3, world_size=64)
loader.seek(step=int(float(sys.argv[2]) * (plan.steps - 1)))
next(loader)
print(json.dumps({"seconds": time.perf_counter() - began}))
"""


def write_sparse_shard(file: Path, size: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:
        stream.truncate(stream.write(header_of(np.dtype(np.uint16), (size,))) + 2 * size)


def sparse_dataset(folder: Path, sizes: list[int], model: dict[str, Any]) -> None:
    """Shards of zeros, under the manifest of a real dataset. It lists an input for every 150M tokens."""
    shards, probe = [], probe_of([np.zeros(part.stop - part.start, np.uint16) for part in probe_ranges(min(sizes))])
    (folder / layout.INDEX).mkdir(parents=True)
    for number, size in enumerate(sizes, 1):
        write_sparse_shard(folder / layout.shard_file(layout.SHARDS, number, size), size)
        (folder / layout.shard_file(layout.INDEX, number, size)).touch()  # plain windows do not read it
        counts = {"number": number, "tokens": size, "trained": size, "documents": 1}
        shards.append(model["shards"][-1] | counts | {"probes": {layout.SHARDS: probe}})
    inputs = model["inputs"] * (sum(sizes) // 150_000_000 + 1)
    manifest = model | {"shards": shards, "inputs": inputs, "files": {}, "fingerprint": shards_fingerprint(shards)}
    (folder / layout.MANIFEST).write_text(manifest_text(manifest | {"checksum": manifest_checksum(manifest)}))


def sparse_plan(folder: Path, shard_tokens: int, is_bare: bool) -> Path:
    """The sources hold 15T tokens too, and their sizes fall as 1 / n. Each stage has its own weights and shape."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, SOURCES + 1)
    folder.mkdir()
    (folder / "model.txt").write_text("One document.")
    lmshard.tokenize(folder / "model.txt", folder / "model", tokenizer=vocabularies.GPT2, val_tokens=0)
    sources, model = {}, json.loads((folder / "model" / layout.MANIFEST).read_text())
    for number, tokens in enumerate(shares / shares.sum() * TOKENS):
        whole, rest = divmod(int(tokens), shard_tokens)
        source, sizes = folder / f"source-{number}", [shard_tokens] * whole + [rest]
        if is_bare:
            for at, size in enumerate(sizes, 1):
                write_sparse_shard(source / f"s_i_{at}_t_{size}.npy", size)
        else:
            sparse_dataset(source, sizes, model)
        sources[f"source-{number}"] = {"path": f"source-{number}", "max_epochs": 8}
    stages = [
        {
            "tokens": TOKENS // STAGES,
            "seq_len": 2048 << number % 5,
            "global_batch_size": 4096 >> number % 4,
            "weights": dict(zip(sources, (shares * rng.uniform(0.5, 2, SOURCES)).round(5).tolist())),
        }
        for number in range(STAGES)
    ]
    (folder / "run.yaml").write_text(json.dumps({"sources": sources, "stages": stages}))
    return folder / "run.yaml"


def place_documents(plan: lmshard.Plan) -> None:
    """What `seen` does once the index has said where they lie."""
    rng = np.random.default_rng(0)
    for number, dataset in enumerate(plan.sources.values()):
        starts = rng.integers(len(dataset.tokens()), size=DOCUMENTS // SOURCES)
        plan.schedule.steps_serving(number, starts, starts + rng.integers(100, 10_000, len(starts)), plan.steps)


def at_scale(bench: Bench, shard_tokens: int, is_bare: bool) -> dict[str, Any]:
    path = sparse_plan(bench.scratch / "sparse-plan", shard_tokens, is_bare)
    result: dict[str, Any] = {"bare": is_bare}
    result["shards"] = sum(1 for _ in path.parent.glob("source-*/*.npy" if is_bare else "source-*/shards/*"))
    for step, share in ("first", 0), ("middle", 0.5), ("last", 1):
        runs = [output(sys.executable, "-c", FIRST_BATCH, path, share)["seconds"] for _ in range(bench.repeats)]
        result[f"seconds to a batch of the {step} step"] = statistics.median(runs)
    plan = lmshard.Plan(path)
    result["seconds to place"] = statistics.median(clocked(lambda: place_documents(plan)) for _ in range(bench.repeats))
    shutil.rmtree(path.parent)
    return result


def beside_a_mixture(bench: Bench, sources: int, max_seq_len: int) -> dict[str, Any]:
    """Of 40M random tokens in the page cache. The two loaders take turns."""
    rng, weights = np.random.default_rng(0), {}
    for number in range(sources):
        folder, size = bench.scratch / f"mixed/{number}", 40_000_000 // sources
        folder.mkdir(parents=True)
        np.save(folder / f"s_i_1_t_{size}.npy", rng.integers(50_000, size=size, dtype=np.uint16))
        weights[str(folder)] = 1 / (number + 1)
    stage = {"steps": 10**6, "seq_len": LENGTH, "global_batch_size": BATCH, "weights": weights}
    plan = lmshard.Plan({"max_seq_len": max_seq_len, "sources": {path: path for path in weights}, "stages": [stage]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lmshard.LmshardWarning)  # that bare folders name no tokenizer
        loaders = lmshard.Loader(plan), lmshard.Loader(weights, LENGTH, BATCH)
    rounds = [[rate(loader, 1024) for loader in loaders] for _ in range(1 + 2 * bench.repeats)]
    planned, plain = (statistics.median(its) for its in zip(*rounds[1:]))
    shutil.rmtree(bench.scratch / "mixed")
    rates = {"plan M tokens/s": planned, "mixture M tokens/s": plain, "ratio": planned / plain}
    return {"sources": sources, "max_seq_len": max_seq_len, **rates}


def measure(bench: Bench) -> Results:
    for shard_tokens, is_bare in ((10**8, True), (10**9, False), (10**8, False)):
        yield at_scale(bench, shard_tokens, is_bare)
    for sources in (1, 4, 100):
        for max_seq_len in (LENGTH, 4 * LENGTH):
            yield beside_a_mixture(bench, sources, max_seq_len)
