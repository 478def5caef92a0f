"""Datasets on a real S3 server, which shares this machine's cores. `minio` must be on PATH."""

import itertools
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import lmshard
from lmshard.storage import locate
from scripts.bench.harness import LMSHARD, Bench, Results, output, private_mb
from scripts.bench.reading import BATCH, LENGTH, litdata_windows, stacked, write_litdata
from tests.cluster.servers import Minio, Proxy, variables

BUCKET = "s3://bench"
DELAY_SECONDS = 0.03
STEPS = 200
READER = [sys.executable, "-m", "scripts.bench.stores"]


@contextmanager
def serving(bench: Bench) -> Iterator[Minio]:
    server = Minio(bench.scratch / "minio")
    server.start()
    try:
        server.client().create_bucket(Bucket="bench")
        os.environ.update(variables(server.port))
        yield server
    finally:
        server.kill()
        shutil.rmtree(server.folder)


def uploaded(folder: Path) -> str:
    target = locate(f"{BUCKET}/{folder.name}")
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    target.map_concurrently(
        lambda file: (target / str(file.relative_to(folder))).write(file.read_bytes()), files, most=4
    )
    return str(target)


def reading(bench: Bench) -> Results:
    packed, many, litdata = (bench.scratch / name for name in ("packed", "many", "litdata-chunks"))
    tokens = lmshard.open(bench.dataset).tokens()
    output(*LMSHARD, "pack", bench.dataset, "-o", packed, "--seq-len", LENGTH)
    output(*LMSHARD, "pack", bench.dataset, "-o", many, "--seq-len", LENGTH, "--shard-tokens", len(tokens) // 10_000)
    write_litdata(litdata, tokens[:])
    with serving(bench) as server:
        windows = uploaded(bench.dataset)
        readers = {
            "one window at a time": ("loop", windows),
            "windows, shuffled": ("shuffled", windows),
            "windows, blocks": ("blocks", windows),
            "packed rows, shuffled": ("shuffled", uploaded(packed)),
            f"packed rows in {len(lmshard.open(many).manifest['shards']):,} shards": ("shuffled", uploaded(many)),
            "litdata": ("litdata", uploaded(litdata)),
        }
        os.sync()
        proxy = Proxy(server.port, DELAY_SECONDS)
        os.environ.update(variables(proxy.port))
        rounds = [[_measured(proxy, *reader) for reader in readers.values()] for _ in range(bench.repeats)]
        proxy.close()
    medians = [{key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds)]
    for name, median in zip(readers, medians):
        yield {"reader": name, **median, "over the loop": median["M tokens/s"] / medians[0]["M tokens/s"]}


def _measured(proxy: Proxy, how: str, url: str) -> dict[str, float]:
    proxy.requests, proxy.bytes_served = [], 0
    result: dict[str, float] = output(*READER, how, url)
    tokens = result.pop("tokens")
    result["bytes over those served"] = proxy.bytes_served / (2 * tokens)
    result["requests a billion tokens"] = len(proxy.requests) / tokens * 1e9
    if how in ("shuffled", "blocks"):
        result["resumed first batch seconds"] = output(*READER, how, url, "resume")["first batch seconds"]
    return result


def _one_at_a_time(url: str) -> Iterator[Any]:
    import obstore

    store = obstore.store.from_url(f"{url}/shards", client_options={"allow_http": True})
    shard = obstore.list(store).collect()[0]
    while True:
        starts = [128 + 2 * random.randrange(shard["size"] // 2 - 2 * LENGTH) for _ in range(BATCH)]
        rows = [obstore.get_range(store, shard["path"], start=start, length=2 * (LENGTH + 1)) for start in starts]
        yield np.array([np.frombuffer(row, np.uint16) for row in rows], np.int64)


def read_steps(how: str, url: str, resume: str = "") -> dict[str, float]:
    """In a new process. The rate is of all steps, the first included, and leaves out opening and imports."""
    steps = {"loop": 5}.get(how, 1 if resume else STEPS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        if how == "litdata":
            from litdata.streaming import downloader

            downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for an http:// endpoint
        began = time.perf_counter()
        if how == "loop":
            batches = _one_at_a_time(url)
        elif how == "litdata":
            batches = stacked(litdata_windows(url, cache_dir=cache))
        else:
            batches = loader = lmshard.Loader(url, LENGTH, BATCH, shuffle="blocks" if how == "blocks" else True)
            if resume:
                loader.seek(50_000)
                loader.load_state_dict(loader.state_dict())
        opened = time.perf_counter()
        next(batches)
        first = time.perf_counter() - began
        for _ in itertools.islice(batches, steps - 1):
            pass
        tokens = steps * BATCH * LENGTH
        rate = tokens / 1e6 / (time.perf_counter() - opened)
        return {"tokens": tokens, "M tokens/s": rate, "first batch seconds": first, "MB": private_mb()}


def writing(bench: Bench) -> Results:
    """The server is not delayed."""
    tokenize = [*LMSHARD, "tokenize", bench.corpus / "jsonl", "--tokenizer", bench.gpt2]
    with serving(bench):
        there = uploaded(bench.dataset)
        commands = {
            "tokenize": (tokenize, tokenize),
            "tokenize --shuffle": ([*tokenize, "--shuffle"],) * 2,
            "pack": [[*LMSHARD, "pack", source, "--seq-len", LENGTH] for source in (bench.dataset, there)],
            "export": [[*LMSHARD, "export", source, "--format", "megatron"] for source in (bench.dataset, there)],
        }
        for name, (local, remote) in commands.items():
            rounds = []
            for _ in range(bench.repeats):
                locate(f"{BUCKET}/out").remove_tree()
                rounds.append((bench.seconds(*local, "-o", bench.out), bench.seconds(*remote, "-o", f"{BUCKET}/out")))
            on_disk, in_store = map(statistics.median, zip(*rounds))
            yield {"command": name, "on the disk": on_disk, "in the store": in_store, "ratio": in_store / on_disk}


if __name__ == "__main__":
    print(json.dumps(read_steps(*sys.argv[1:])), flush=True)
    os._exit(0)  # litdata's threads would go on downloading
