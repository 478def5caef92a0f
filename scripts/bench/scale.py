"""The real planning and commit code, on made-up summaries of a corpus too large to have.

python -m scripts.bench.scale OUT FILES TOKENS [--shuffle] [--dedup]
python -m scripts.bench.scale OUT PARENT       selects a tenth of what the first form wrote, and shuffles it
"""

import dataclasses
import itertools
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
from msgspec.structs import replace

from lmshard.display import Observer
from lmshard.encode.documents import HASH_END
from lmshard.format.manifest import Accounting
from lmshard.inputs.input import Input
from lmshard.jobs.dataset import Written, finished_file
from lmshard.jobs.resume import open_run
from lmshard.jobs.select.job import build_selection
from lmshard.jobs.select.plan import make_plan as plan_selection
from lmshard.jobs.select.sample import CountHashes, Histogram, TakeBelow
from lmshard.jobs.select.scan import DigestSlices, ScanDocuments, Scanned
from lmshard.jobs.tokenize.assemble import AssembleShard
from lmshard.jobs.tokenize.dedup import CompareShare, Filtered, FilterSlices, KeySlices
from lmshard.jobs.tokenize.encode import FileSummary, PartSummary, UnitSummary
from lmshard.jobs.tokenize.identify import Digest
from lmshard.jobs.tokenize.job import build_dataset
from lmshard.jobs.tokenize.parts import KeptFlags, Slice, finish_part, total_documents, total_tokens
from lmshard.jobs.tokenize.plan import make_plan
from lmshard.jobs.tokenize.shuffle import MergeRuns, SortStretch
from lmshard.jobs.tokenize.split import Candidates, FindCandidates, Sampled, SampleHashes
from lmshard.options.commands import SelectOptions, TokenizeOptions
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import Completions, Receipt, Task, Workspace
from lmshard.storage import locate
from scripts.bench.harness import Bench, Results, output

DOCUMENT = 1000


class Pretender:
    """An executor that answers each task as if it had run, and counts the files that it would read and write."""

    shares_memory = False

    def __init__(self, tokens_a_file: int) -> None:
        self.tokens_a_file, self.counts, self.seconds = tokens_a_file, Counter[str](), 0.0
        self._rng, self._documents, self._runs = np.random.default_rng(0), 0, 0
        self._buckets: dict[str, Any] = {}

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
        digest = Digest(documents, self._rng.bytes(8).hex(), self._rng.bytes(16).hex())
        return UnitSummary("fastokens", None, parts, [FileSummary(documents, documents, digest=digest)])

    def FindCandidates(self, payload: bytes) -> Candidates:
        work = msgspec.json.decode(payload, type=FindCandidates)
        counts = self._rng.binomial([piece.documents for piece in work.slices], work.bound / HASH_END)
        entries = np.zeros(counts.sum(), work.store.columns)
        entries["end"], entries["content_hash"] = DOCUMENT, self._rng.integers(work.bound, size=len(entries))
        with work.store.writing(work.name) as file:  # the driver does read this index
            file.write(bytes(8))  # a part with no tokens at all would be one of `select`
            finish_part(file, entries, ())
        self.counts.update(reads=len(work.slices) + 1, files=1)
        return Candidates(Slice(work.name, len(entries) * DOCUMENT, len(entries)), counts.tolist())

    def SampleHashes(self, payload: bytes) -> Sampled:
        work = msgspec.json.decode(payload, type=SampleHashes)
        records = sum(piece.documents for piece in work.slices)
        hashes = self._rng.integers(work.bound, size=self._rng.binomial(records, work.bound / HASH_END))
        self.counts.update(reads=len(work.slices))
        return Sampled(records, len(hashes), hashes.tolist(), 0, None)

    def KeySlices(self, payload: bytes) -> None:
        self.counts.update(reads=len(msgspec.json.decode(payload, type=KeySlices).slices), files=2)

    def CompareShare(self, payload: bytes) -> None:
        self.counts.update(reads=msgspec.json.decode(payload, type=CompareShare).round.groups, files=1)

    def FilterSlices(self, payload: bytes) -> Filtered:
        """Every slice loses a tenth of its documents."""
        work = msgspec.json.decode(payload, type=FilterSlices)
        flags = KeptFlags(work.round.flags_file(work.group), 0)
        counts = [piece.documents * 9 // 10 for piece in work.slices]
        kept = [replace(piece, tokens=n * DOCUMENT, documents=n, kept=flags) for piece, n in zip(work.slices, counts)]
        lost = sum(piece.documents for piece in work.slices) - sum(counts)
        self.counts.update(reads=work.round.groups + 1 + len(work.slices), files=1)
        change = Accounting(records=0, documents=-lost, tokens=-lost * DOCUMENT, skipped={"duplicate": lost}, notes={})
        return Filtered(kept, change)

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
        sizes = {"shards": 128 + 2 * tokens, "index": 0} | ({"fields": 0} if work.extras.types else {})
        for folder, size in sizes.items():  # the driver does move these, and opening a dataset looks at sizes
            with open(str(finished_file(locate(work.store.folder), folder, work.task)), "wb") as file:
                file.truncate(size)
        self.counts.update(reads=len(work.slices), files=len(sizes), shards=1)
        checksums, fields = dict.fromkeys(("shards", "index"), "0" * 32), "0" * 32 if work.extras.types else None
        return Written(work.task, tokens, 0, tokens, tokens // DOCUMENT, checksums, {"shards": "0" * 16}, 0, fields)

    def ScanDocuments(self, payload: bytes) -> Scanned:
        work = msgspec.json.decode(payload, type=ScanDocuments)
        documents = work.last - work.first
        self.counts.update(reads=2, files=1, parts=1)
        return Scanned(Slice(work.name, documents * DOCUMENT, documents, has_gaps=True))

    def DigestSlices(self, payload: bytes) -> int:
        return total_documents(msgspec.json.decode(payload, type=DigestSlices).slices)

    def CheckShard(self, payload: bytes) -> None:
        self.counts.update(reads=2)

    def CountHashes(self, payload: bytes) -> Histogram:
        work = msgspec.json.decode(payload, type=CountHashes)
        self.counts.update(reads=len(work.slices))
        # Each round's documents are those of one bucket of the round before, spread at random.
        among = self._buckets[work.slices[0].part][work.low >> work.bits & 1023] if work.low else None
        count = 1 << (work.bits - work.shift)
        documents = self._rng.multinomial(total_documents(work.slices) if among is None else among, [1 / count] * count)
        self._buckets[work.slices[0].part] = documents
        return Histogram(documents.tolist(), (documents * DOCUMENT).tolist())

    def TakeBelow(self, payload: bytes) -> list[Slice]:
        work = msgspec.json.decode(payload, type=TakeBelow)
        counts = [piece.documents * work.threshold // HASH_END for piece in work.slices]
        self.counts.update(reads=len(work.slices))
        return [
            replace(piece, tokens=n * DOCUMENT, documents=n, hash_high=work.threshold)
            for piece, n in zip(work.slices, counts)
        ]


class AllOnExecutor(Stages):
    """A small corpus would have some tasks run by the driver, on files that do not exist."""

    def run(self, stage: str, assignments: Sequence[Assignment], *arguments: Any, **keywords: Any) -> Any:
        return super().run(stage, [each._replace(here=False) for each in assignments], *arguments, **keywords)


def simulate(out: Path, files: int, tokens: int, shuffle: bool, dedup: bool, **more: Any) -> dict[str, Any]:
    options = TokenizeOptions(inputs=(__file__,), out=str(out), kind="text", shuffle=shuffle, dedup=dedup, **more)
    plan = make_plan(options, Observer())
    inputs = [
        Input(f"/corpus/crawl-{n // 1000:03}/part-{n:06}.jsonl.zst", tokens // files * 3 // 2, "mtime 0")
        for n in range(files)
    ]
    plan = dataclasses.replace(plan, inputs=inputs)
    measured = _driven(plan, build_dataset, Pretender(tokens // files), time.perf_counter())
    return {"input files": files, "shuffle": shuffle, "dedup": dedup, **measured}


def simulate_select(out: str, parent: str) -> dict[str, Any]:
    began = time.perf_counter()
    plan = plan_selection(SelectOptions(datasets=parent, out=out, sample="10%", shuffle=True), Observer())
    return {"select": "a tenth, shuffled", **_driven(plan, build_selection, Pretender(0), began)}


def _driven(plan: Any, build: Any, executor: Pretender, began: float) -> dict[str, Any]:
    with open_run(
        plan.options.target, plan.request, overwrite=True, continuing=False, observer=Observer()
    ) as workspace:
        assert isinstance(workspace, Workspace)
        manifest = build(plan, AllOnExecutor(workspace, executor, Observer(), workers=4096, continuing=False))
    seconds, peak = time.perf_counter() - began - executor.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tokens = manifest["accounting"]["records"] * DOCUMENT
    return {"tokens": tokens, "driver seconds": seconds, "driver MB": peak / 1000, **executor.counts}


def measure(bench: Bench) -> Results:
    for flags, files in itertools.product(([], ["--shuffle"], ["--dedup"]), (10_000, 100_000)):
        bench.clear()
        yield output(sys.executable, "-m", "scripts.bench.scale", bench.out, files, files * 150 * 10**6, *flags)
        if not flags:
            yield output(sys.executable, "-m", "scripts.bench.scale", bench.out / "selection", bench.out)


if __name__ == "__main__" and len(sys.argv) == 3:
    print(json.dumps(simulate_select(*sys.argv[1:])))
elif __name__ == "__main__":
    out, files, tokens, *flags = sys.argv[1:]
    print(json.dumps(simulate(Path(out), int(files), int(tokens), "--shuffle" in flags, "--dedup" in flags)))
