"""The reader."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lmshard
from scripts.bench.harness import LMSHARD, Bench, Results, clocked, output, private_mb

BATCH, LENGTH = 32, 2048


def bare_loop(tokens: np.ndarray) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    while True:
        inputs, targets = np.empty((BATCH, LENGTH), np.int64), np.empty((BATCH, LENGTH), np.int64)
        for row, start in enumerate(rng.integers(len(tokens) - LENGTH, size=BATCH).tolist()):
            inputs[row], targets[row] = tokens[start : start + LENGTH], tokens[start + 1 : start + LENGTH + 1]
        yield inputs, targets


def stacked(rows: Iterator[Any]) -> Iterator[Any]:
    """A peer's windows as one batch. It is spared the copy that makes inputs and targets contiguous."""
    import torch

    while True:
        yield torch.stack(list(itertools.islice(rows, BATCH))).long()


def datatrove_windows(bench: Bench) -> Iterator[Any]:
    from datatrove.utils.dataset import DatatroveFolderDataset

    output(*LMSHARD, "export", bench.dataset, "-o", bench.scratch / "ds", "--format", "datatrove")
    data = DatatroveFolderDataset(str(bench.scratch / "ds"), LENGTH, "*.ds")
    return (
        data[index]["input_ids"] for index in itertools.cycle(np.random.default_rng(0).permutation(len(data)).tolist())
    )


def write_litdata(folder: Path, tokens: np.ndarray) -> None:
    import torch
    from litdata import TokensLoader
    from litdata.streaming.cache import Cache

    cache = Cache(str(folder), chunk_size=(LENGTH + 1) * 8192, item_loader=TokensLoader())
    for number, piece in enumerate(np.array_split(tokens, 1000)):
        cache[number] = torch.from_numpy(piece.astype(np.int32))
    cache.done()
    cache.merge()


def litdata_windows(where: str, **options: Any) -> Iterator[Any]:
    from litdata import StreamingDataset, TokensLoader

    data = StreamingDataset(where, item_loader=TokensLoader(block_size=LENGTH + 1), shuffle=True, **options)
    return itertools.chain.from_iterable(itertools.repeat(data))


def rate(batches: Iterator[Any], count: int) -> float:
    """Millions of tokens a second."""
    return count * BATCH * LENGTH / 1e6 / clocked(lambda: all(next(batches) is not None for _ in range(count)))


def warm(bench: Bench) -> Results:
    import torch

    torch.set_num_threads(1)
    tokens = np.asarray(np.load(min((bench.dataset / "shards").iterdir()), mmap_mode="r"))
    write_litdata(bench.scratch / "litdata", tokens)
    readers = {
        "lmshard": lmshard.Loader(bench.dataset, LENGTH, BATCH),
        "bare loop": bare_loop(tokens),
        "datatrove": stacked(datatrove_windows(bench)),
        "litdata": stacked(litdata_windows(str(bench.scratch / "litdata"))),
    }
    os.sync()
    rounds = [[rate(batches, 1500) for batches in readers.values()] for _ in range(1 + 2 * bench.repeats)]
    rates = [statistics.median(its) for its in zip(*rounds[1:])]
    for name, its_rate in zip(readers, rates):
        yield {"reader": name, "M tokens/s": its_rate, "lmshard / this": rates[0] / its_rate}


EARLIER = "d636b58"  # whose reader checks neither its ids nor its files
WARM_RATE = """
import sys, time
import lmshard
loader = lmshard.Loader(sys.argv[1], 2048, 32)
for _ in sys.stdin:
    began = time.thread_time()
    for _ in range(512):
        next(loader)
    print(512 * 32 * 2048 / 1e6 / (time.thread_time() - began), flush=True)
"""


def against_earlier(bench: Bench) -> Results:
    """By CPU time. Each version has a process, which imports it from its working folder, and they take short turns."""
    root = Path(lmshard.__file__).parents[1]
    output("git", "-C", root, "archive", "-o", bench.scratch / "earlier.tar", EARLIER, "lmshard")
    shutil.unpack_archive(bench.scratch / "earlier.tar", bench.scratch / "earlier")
    command = [sys.executable, "-c", WARM_RATE, str(bench.dataset)]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def turn(reader: Any) -> float:
        reader.stdin.write(b"\n")
        return float(reader.stdout.readline())

    with start(cwd=root) as now, start(cwd=bench.scratch / "earlier") as earlier:
        rounds = [(turn(now), turn(earlier)) for _ in range(10 + 30 * bench.repeats)][10:]
        for name, reader, rates in zip(("lmshard", EARLIER), (now, earlier), zip(*rounds)):
            ratio = statistics.median(ours / its for (ours, _), its in zip(rounds, rates))
            figures = {"M tokens/s": statistics.median(rates), "lmshard / this": ratio, "MB": private_mb(reader.pid)}
            yield {"reader": name, **figures}


def cold(bench: Bench) -> Results:
    def read_bytes() -> int:
        return int(Path("/proc/self/io").read_text().split("read_bytes: ")[1].split()[0])

    def once(order: bool | str) -> tuple[float, float]:
        for path in (bench.dataset / "shards").iterdir():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = read_bytes()
        return rate(lmshard.Loader(bench.dataset, LENGTH, BATCH, shuffle=order), 50), (read_bytes() - before) / 1e6

    for order in (True, "blocks"):
        speed, megabytes = map(statistics.median, zip(*(once(order) for _ in range(bench.repeats))))
        yield {"shuffle": order, "M tokens/s": speed, "MB read": megabytes, "MB served": 50 * BATCH * LENGTH * 2 / 1e6}


FIRST_BATCH = """
import json, pickle, sys, time
began = time.perf_counter()
import lmshard
loader = lmshard.Loader(sys.argv[1], 2048, 32)
next(loader)
seconds = time.perf_counter() - began
from scripts.bench.harness import private_mb
print(json.dumps({"first batch seconds": seconds, "MB": private_mb(), "pickled bytes": len(pickle.dumps(loader))}))
"""


def sparse_shards(folder: Path, count: int) -> Path:
    """Of 100M tokens each."""
    folder.mkdir()
    for number in range(1, count + 1):
        np.lib.format.open_memmap(folder / f"s_i_{number}_t_{10**8}.npy", "w+", np.uint16, (10**8,))
    os.sync()
    return folder


def huge(bench: Bench) -> Results:
    few, many = (sparse_shards(bench.scratch / f"sparse-{count}", count) for count in (1000, 10_000))
    runs = [output(sys.executable, "-c", FIRST_BATCH, many) for _ in range(bench.repeats)]
    yield {key: statistics.median(run[key] for run in runs) for key in runs[0]}

    def warm_rate(folder: Path) -> float:
        """The same 2,000 batches over and over, so that all but the first pass come from the page cache."""
        loader, rates = lmshard.Loader(folder, LENGTH, BATCH), []
        for _ in range(1 + bench.repeats):
            loader.seek(0)
            rates.append(rate(loader, 2000))
        return statistics.median(rates[1:])

    on_few, on_many = warm_rate(few), warm_rate(many)
    yield {"1,000 shards": on_few, "10,000 shards": on_many, "ratio": on_many / on_few}
