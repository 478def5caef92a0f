"""The real planning and commit code, on made-up summaries of a corpus too large to have.

python -m scripts.bench.scale OUT FILES TOKENS [--shuffle]
"""

import dataclasses
import json
import resource
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lmshard.encode.documents import HASH_END
from lmshard.jobs.commit import Written, finished_file
from lmshard.jobs.output import claim
from lmshard.jobs.tokenize.assemble import AssembleShard
from lmshard.jobs.tokenize.encode_unit import FileSummary, PartSummary, UnitSummary
from lmshard.jobs.tokenize.job import build_dataset
from lmshard.jobs.tokenize.parts import Slice, finish_part, total_tokens
from lmshard.jobs.tokenize.plan import make_plan
from lmshard.jobs.tokenize.shuffle import MergeRuns, SortStretch
from lmshard.jobs.tokenize.validation import Candidates, FindCandidates
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.runner.stages import Stages
from lmshard.runner.task import Completions, Receipt, Task
from lmshard.runner.workspace import Workspace
from lmshard.sources.inputs import Input
from lmshard.storage import locate
from scripts.bench.harness import Bench, Results, output

DOCUMENT = 1000


class Pretender:
    """An executor that answers each task as if it had run, and counts the files that it would read and write."""

    shares_memory = False

    def __init__(self, tokens_a_file: int) -> None:
        self.tokens_a_file, self.counts, self.seconds = tokens_a_file, Counter[str](), 0.0
        self._rng, self._documents, self._runs = np.random.default_rng(0), 0, 0

    def run(self, tasks: Sequence[Task]) -> Completions:
        if tasks[0].stage == "shuffle-0":
            self._documents, self._runs = 0, len(tasks)
        for task in tasks:
            began = time.perf_counter()
            result = msgspec.Raw(msgspec.json.encode(getattr(self, task.work.partition(":")[2])(task.payload)))
            self.counts.update(tasks=1, files=1)  # its receipt
            self.seconds += time.perf_counter() - began
            yield task, msgspec.json.encode(Receipt(task.weight, 0, result))

    def close(self) -> None:
        pass

    def EncodeUnit(self, payload: bytes) -> UnitSummary:
        work, documents = msgspec.json.decode(payload), self.tokens_a_file // DOCUMENT
        each = work["part_tokens"] // DOCUMENT
        sizes = [min(each, documents - first) for first in range(0, documents, each)]
        parts = [PartSummary(f"{work['name']}-{n}", size * DOCUMENT, size, {}) for n, size in enumerate(sizes)]
        self.counts.update(reads=1, files=len(parts), parts=len(parts))
        return UnitSummary("fastokens", None, parts, [FileSummary(documents, documents)])

    def FindCandidates(self, payload: bytes) -> Candidates:
        work = msgspec.json.decode(payload, type=FindCandidates)
        counts = self._rng.binomial([piece.documents for piece in work.slices], work.bound / HASH_END)
        entries = np.zeros(counts.sum(), work.store.columns)
        entries["end"], entries["content_hash"] = DOCUMENT, self._rng.integers(work.bound, size=len(entries))
        with work.store.writing(work.name) as file:  # the driver does read this index
            finish_part(file, entries, ())
        self.counts.update(reads=len(work.slices) + 1, files=1)
        return Candidates(Slice(work.name, len(entries) * DOCUMENT, len(entries)), counts.tolist())

    def SortStretch(self, payload: bytes) -> Slice:
        work = msgspec.json.decode(payload, type=SortStretch)
        documents = sum(piece.documents for piece in work.slices)
        self._documents += documents
        self.counts.update(reads=len(work.slices), files=1)
        return Slice(work.name, documents * DOCUMENT, documents)

    def MergeRuns(self, payload: bytes) -> Slice:
        work = msgspec.json.decode(payload, type=MergeRuns)
        number = int(work.name.rpartition("-")[2])
        documents = self._documents * (number + 1) // self._runs - self._documents * number // self._runs
        self.counts.update(reads=len(range(*work.runs)), files=1)
        return Slice(work.name, documents * DOCUMENT, documents)

    def AssembleShard(self, payload: bytes) -> Any:
        work = msgspec.json.decode(payload, type=AssembleShard)
        tokens = min(work.stop, total_tokens(work.slices)) - work.start
        for folder in ("shards", "index"):  # the driver does move these
            Path(str(finished_file(locate(work.store.folder), folder, work.task))).touch()
        self.counts.update(reads=len(work.slices), files=2, shards=1)
        return Written(work.task, tokens, 0, tokens, tokens // DOCUMENT, dict.fromkeys(("shards", "index"), "0" * 32))


def simulate(out: Path, files: int, tokens: int, shuffle: bool) -> dict[str, Any]:
    plan = make_plan(TokenizeOptions(inputs=(__file__,), out=str(out), kind="text", shuffle=shuffle), Observer())
    inputs = [
        Input(f"/corpus/crawl-{n // 1000:03}/part-{n:06}.jsonl.zst", tokens // files * 3 // 2, "mtime 0")
        for n in range(files)
    ]
    plan, executor, began = (
        dataclasses.replace(plan, inputs=inputs),
        Pretender(tokens // files),
        time.perf_counter(),
    )
    with claim(locate(out), plan.request, overwrite=True, successor=False, observer=Observer()) as workspace:
        assert isinstance(workspace, Workspace)
        manifest = build_dataset(plan, Stages(workspace, executor, Observer(), workers=4096, successor=False))
    assert manifest["accounting"]["tokens"] == tokens
    seconds, peak = time.perf_counter() - began - executor.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "input files": files,
        "tokens": tokens,
        "shuffle": shuffle,
        "driver seconds": seconds,
        "driver MB": peak / 1000,
        **executor.counts,
    }


def measure(bench: Bench) -> Results:
    for files, flags in ((10_000, []), (100_000, []), (10_000, ["--shuffle"]), (100_000, ["--shuffle"])):
        bench.clear()
        yield output(sys.executable, "-m", "scripts.bench.scale", bench.out, files, files * 150 * 10**6, *flags)


if __name__ == "__main__":
    print(json.dumps(simulate(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), "--shuffle" in sys.argv)))
