"""A search's stages: make the test set's targets, sort the index if need be, scan, and join the hits."""

from collections import Counter
from itertools import pairwise
from typing import Any

import xxhash
from msgspec import Struct

from lmshard.jobs.find.documents import TokenRange
from lmshard.jobs.find.files import Findings
from lmshard.jobs.find.overlap_search import OverlapQuery
from lmshard.jobs.find.regroup import OriginRange, has_turns, is_scattered, origin_ranges
from lmshard.jobs.find.scan import HITS_SHOWN, Scan, Scanned, hits_part, tally_part
from lmshard.jobs.find.searched import Searched
from lmshard.jobs.find.targets import FEWEST_WHOLE_TOKENS, MakeTargets, TargetCounts, TargetFiles, characters_in
from lmshard.jobs.find.text_search import TextQuery, warn_of_changed_texts, warn_of_slow_decoder
from lmshard.options.finding import FindOptions
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.task import Report
from lmshard.runner.workspace import FINISHED, BadInput
from lmshard.storage import Location, locate

_FEWEST_TASK_TOKENS, _MOST_TASK_TOKENS = 1 << 18, 1 << 27
_TASKS_A_WORKER = 8


class JoinHits(Struct, frozen=True):
    folder: str
    parts: int

    def run(self, report: Report) -> str:
        """The checksum of the file."""
        folder = locate(self.folder)
        digest = xxhash.xxh3_128()
        with joined_hits(folder).writing() as file:
            for number in range(self.parts):
                for chunk in hits_part(folder, number).chunks():
                    file.write(chunk)
                    digest.update(chunk)
                    report(file.tell(), 0)
        return digest.hexdigest()


def joined_hits(folder: Location) -> Location:
    return folder / FINISHED / "hits.jsonl"


def search(options: FindOptions, searched: Searched, stages: Stages) -> tuple[Findings, str | None]:
    """What was found and, with -o, the checksum of `joined_hits`."""
    folder = stages.workspace.folder
    query: TextQuery | OverlapQuery
    if options.text:
        query = TextQuery(options.text)
        warn_of_changed_texts(options.text, searched.dataset.tokenizer, stages.observer)
        warn_of_slow_decoder(searched, stages.observer)
    else:
        query = OverlapQuery(str(folder), options.ngram)
        counts = _make_targets(searched, options.ngram, stages)
        searched.dataset.decode([])  # loads the tokenizer once, for the summary and for forked workers' excerpts

    shares = _shares(options, searched, stages)
    assignments = []
    for number, (documents, tokens) in enumerate(shares):
        scan = Scan(searched, documents, query, str(folder), number, keeps_hits=bool(options.out))
        assignments.append(Assignment(scan, tokens * searched.dataset.dtype.itemsize))
    total = Scanned()
    by_split = Counter(dict.fromkeys(searched.dataset.splits, 0))
    for number, scanned in enumerate(
        stages.run("search", assignments, Scanned, prepare=lambda: query.matcher(searched))
    ):
        total.documents += scanned.documents
        total.hit_bytes += scanned.hit_bytes
        total.first_hits = (total.first_hits + scanned.first_hits)[:HITS_SHOWN]
        by_split[shares[number][0].split] += scanned.hits

    findings: dict[str, Any] = {
        "dataset": searched.path,
        "documents": total.documents,
        "tokens": sum(shard["tokens"] - shard["padding"] for shard in searched.manifest["shards"]),
        "per_turn": has_turns(searched.manifest),
        "hits": sum(by_split.values()),
        "hits_by_split": dict(by_split),
        "first_hits": total.first_hits,
    }
    tallies = (tally_part(folder, number) for number in range(len(shares)))
    if isinstance(query, TextQuery):
        findings |= query.summary(tallies)
    else:
        findings |= query.summary(tallies, searched, counts)
    if not options.out:
        return findings, None
    joining = Assignment(JoinHits(str(folder), len(shares)), total.hit_bytes, here=True)
    (checksum,) = stages.run("write", [joining], str, retry=lambda _: not joined_hits(folder).is_file())
    return findings, checksum


def _make_targets(searched: Searched, ngram: int, stages: Stages) -> TargetCounts:
    folder = stages.workspace.folder
    weight = characters_in(TargetFiles(folder).test_set().records)
    # A cluster would queue this one task. But a driver that forks must not encode, or its workers may hang.
    here = not stages.executor.shares_memory
    (counts,) = stages.run(
        "encode", [Assignment(MakeTargets(searched, str(folder), ngram), weight, here=here)], TargetCounts
    )
    if not counts.searchable_records:
        raise BadInput(
            f"Every test record is too short to look for: none has {ngram} tokens in a row, or can be matched whole, "
            f"which takes {FEWEST_WHOLE_TOKENS}. Lower --ngram, or use --text."
        )
    return counts


def _shares(options: FindOptions, searched: Searched, stages: Stages) -> list[tuple[TokenRange | OriginRange, int]]:
    """Each task's documents and about how many tokens they hold, in the order of the hits."""
    dataset = searched.dataset
    tokens = sum(len(dataset.tokens(split)) for split in dataset.splits)
    preferred = min(_MOST_TASK_TOKENS, max(_FEWEST_TASK_TOKENS, tokens // (_TASKS_A_WORKER * stages.workers)))
    task_tokens = stages.workspace.settle("task_tokens", options.task_tokens or preferred)
    if is_scattered(searched.manifest):
        return list(origin_ranges(searched, task_tokens, stages))
    shares: list[tuple[TokenRange | OriginRange, int]] = []
    for split in dataset.splits:
        size = len(dataset.tokens(split))
        edges = [*range(0, size, task_tokens), size]
        shares += [(TokenRange(split, start, stop), stop - start) for start, stop in pairwise(edges)]
    return shares
