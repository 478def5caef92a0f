"""The select job: the tokenize job with datasets in place of inputs.

Scanning takes the place of encoding, and gives slices of parts. Those are deduplicated, sampled and repeated, and then
shuffled and assembled as a corpus's are. Only those last two steps copy tokens.
"""

import json
from collections import Counter, defaultdict
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from lmshard.display import Observer, by_reason
from lmshard.errors import counted
from lmshard.format import layout
from lmshard.format.columns import PART
from lmshard.format.manifest import Contents, Manifest, PartEntry, ShardEntry, read_manifest, validation_of
from lmshard.jobs.copying import ExcludedFile, check_shards, require_not_annotated, warn_of_no_match
from lmshard.jobs.dataset import commit
from lmshard.jobs.resume import Outcome, run_plan
from lmshard.jobs.select.plan import PlannedPart, SelectPlan, make_plan
from lmshard.jobs.select.sample import Unit, sample
from lmshard.jobs.select.scan import DigestSlices, ScanDocuments, Scanned
from lmshard.jobs.tokenize.assemble import Extras, write_shards
from lmshard.jobs.tokenize.dedup import Deduplicated, DigestTable, OldShards, deduplicate
from lmshard.jobs.tokenize.parts import PartStore, Slice, part_store, total_documents, total_tokens
from lmshard.options.commands import SelectOptions
from lmshard.read.exclude import Excluded
from lmshard.runner.stages import Assignment, Stages, require_executor
from lmshard.runner.workspace import BadInput
from lmshard.storage import locate

_FEW_TOKENS = 1 << 24  # are scanned by the driver, sooner than a worker would start


class Selected(Struct):
    train: list[Slice]
    val: list[Slice]
    skipped: dict[str, int]
    repeats: int  # documents, beyond the first of each
    parts: list[PartEntry]
    validation_of: dict[str, int]


class _Range(NamedTuple):
    """Of one shard's documents."""

    part: int
    shard: ShardEntry
    first: int
    last: int


def select(options: SelectOptions, observer: Observer) -> Outcome:
    require_executor(options)
    return run_plan(make_plan(options, observer), build_selection, observer)


def build_selection(plan: SelectPlan, stages: Stages) -> Manifest:
    contents, types = plan.contents, plan.contents["fields"]
    parents = _parents(plan)
    size = sum(shard["tokens"] for each in parents for shard in each["shards"]) * np.dtype(contents["dtype"]).itemsize
    with part_store(contents["kind"], contents["dtype"], tuple(types), size, stages) as store:
        selected = stages.once("selected", Selected, _Selector(plan, parents, store, stages).run)
        extras = Extras.of(None, types, contents["inputs"], stages)
        shards = write_shards(store, selected.train, selected.val, plan.recipe, plan.options.sizes, extras, stages)
    _parents(plan)  # whose tokens were read until now
    return commit(
        plan.options.target, stages.workspace, _with_counts(contents, selected), shards, _files(plan, parents)
    )


def _parents(plan: SelectPlan) -> list[Manifest]:
    """Each part's. Raises if one has been replaced."""
    distinct = {part.parent for part in plan.parts}
    manifests = {parent: parent.as_planned(read_manifest(locate(parent.path))) for parent in distinct}
    return [manifests[part.parent] for part in plan.parts]


def _with_counts(contents: Contents, selected: Selected) -> Contents:
    slices = [*selected.train, *selected.val]
    counted_contents: Contents = {
        **contents,
        "accounting": {
            "records": total_documents(slices) - selected.repeats + sum(selected.skipped.values()),
            "documents": total_documents(slices),
            "tokens": total_tokens(slices),
            "skipped": selected.skipped,
            "notes": {},
        },
        "parts": selected.parts,
        "validation_of": selected.validation_of,
    }
    if selected.repeats:
        counted_contents["accounting"]["extra_documents"] = selected.repeats
    return counted_contents


def _files(plan: SelectPlan, parents: list[Manifest]) -> dict[str, bytes]:
    """Each from the first parent that has it."""
    files = {}
    for name in (layout.TOKENIZER, layout.CHAT_TEMPLATES):
        if holder := next((part for part, parent in zip(plan.parts, parents) if name in parent["files"]), None):
            files[name] = holder.parent.open().read_file(name)
    return files


class _Selector:
    def __init__(self, plan: SelectPlan, parents: list[Manifest], store: PartStore, stages: Stages) -> None:
        self._plan, self._parents, self._store, self._stages = plan, parents, store, stages
        self._skipped: Counter[str] = Counter()
        self._validation_of: dict[str, int] = {}
        self._read: Counter[tuple[int, int]] = Counter()  # tokens, by part and shard

    def run(self) -> Selected:
        parts = self._plan.parts
        val = [piece for slices in self._scan("scan-val", self._validation_ranges(), None) for piece in slices]
        everything = [
            _Range(number, shard, 0, shard["documents"])
            for number, parent in enumerate(self._parents)
            for shard in parent["shards"]
            if shard["number"]
        ]
        by_part = self._scan("scan", everything, self._digests_of(val))
        self._require_same_fields()
        self._check_what_is_mostly_read()
        if self._plan.recipe.dedup:
            by_part = self._without_copies(by_part)
        by_part = [self._sampled(number, slices) for number, slices in enumerate(by_part)]
        entries: list[PartEntry] = [
            {
                "name": part.name,
                "dataset": part.parent.path,
                "documents": total_documents(slices) * part.repeat,
                "tokens": total_tokens(slices) * part.repeat,
            }
            for part, slices in zip(parts, by_part)
        ]
        self._require_documents(entries)
        train = [piece for part, slices in zip(parts, by_part) for piece in slices * part.repeat]
        repeats = total_documents(train) - sum(map(total_documents, by_part))
        return Selected(train, val, dict(sorted((+self._skipped).items())), repeats, entries, self._validation_of)

    def _validation_ranges(self) -> list[_Range]:
        """Each first shard 0 once, though several parents may be selections that hold it."""
        ranges = []
        for number, parent in enumerate(self._parents):
            first = 0
            for checksum, documents in validation_of(parent).items():
                if checksum not in self._validation_of:
                    self._validation_of[checksum] = documents
                    ranges.append(_Range(number, parent["shards"][0], first, first + documents))
                first += documents
        return ranges

    def _scan(self, stage: str, ranges: list[_Range], validation: DigestTable | None) -> list[list[Slice]]:
        """What each part has in these ranges."""
        plan, folder, sizes = self._plan, self._stages.workspace.folder, self._plan.options.sizes
        here = sum(each.shard["tokens"] for each in ranges) <= _FEW_TOKENS
        excluded = {}
        for number in {each.part for each in ranges}:
            (folder / f"inputs-{number}.json").write(json.dumps(plan.parts[number].inputs).encode())
            if keys := plan.parts[number].excluded:
                excluded[number] = ExcludedFile.write(folder, Excluded.from_bytes(keys))
        tasks: list[tuple[int, Assignment]] = []
        for number, shard, first, last in ranges:
            part, is_training = plan.parts[number], shard["number"] > 0
            count = max(-(-shard["tokens"] // sizes.part_tokens), -(-shard["documents"] // sizes.part_documents))
            for low, high in pairwise(sorted({first + (last - first) * cut // count for cut in range(count + 1)})):
                work = ScanDocuments(
                    store=self._store,
                    name=f"{stage}-{len(tasks)}",
                    parent=part.parent,
                    shard=shard["number"],
                    first=low,
                    last=high,
                    label=part.name,
                    inputs_file=str(folder / f"inputs-{number}.json"),
                    seed=plan.recipe.seed,
                    where=part.where if is_training else None,
                    excluded=excluded.get(number) if is_training else None,
                    validation=validation,
                )
                tasks.append((number, Assignment(work, 1 + shard["tokens"] // count, here=here)))

        by_part: list[list[Slice]] = [[] for _ in plan.parts]
        results = self._stages.run(stage, [assignment for _, assignment in tasks], Scanned)
        with closing(results):
            for scanned, (number, assignment) in zip(results, tasks):
                if scanned.fault:
                    raise BadInput(scanned.fault)
                self._skipped.update(scanned.skipped)
                if scanned.piece:
                    assert isinstance(assignment.work, ScanDocuments)
                    by_part[number].append(scanned.piece)
                    self._read[number, assignment.work.shard] += scanned.piece.tokens
        if stage == "scan" and excluded and not self._skipped["excluded"]:
            part = plan.parts[min(excluded)]
            warn_of_no_match(Excluded.from_bytes(part.excluded or b""), part.parent.open(), self._stages.observer)
        return by_part

    def _digests_of(self, val: list[Slice]) -> DigestTable | None:
        if not val:
            return None
        work = DigestSlices(self._store, val, str(self._stages.workspace.folder / "validation-digests.npy"))
        tokens = total_tokens(val)
        (count,) = self._stages.run("digest", [Assignment(work, tokens, here=tokens <= _FEW_TOKENS)], int)
        return DigestTable(work.target, count)

    def _require_same_fields(self) -> None:
        if self._store.fields == (PART,):  # no parent had a field to read
            return
        for parent in {part.parent for part in self._plan.parts}:
            require_not_annotated(locate(parent.path), parent.checksum, "selected from")

    def _check_what_is_mostly_read(self) -> None:
        """A copy gets checksums of its own, which would hide damage. Other shards are left to their probes."""
        mostly_read: dict[str, dict[int, ShardEntry]] = defaultdict(dict)
        for number, (part, parent) in enumerate(zip(self._plan.parts, self._parents)):
            for shard in parent["shards"]:
                if 2 * self._read[number, shard["number"]] >= shard["tokens"]:
                    mostly_read[part.parent.path][shard["number"]] = shard
        for path, shards in mostly_read.items():
            here = sum(shard["tokens"] for shard in shards.values()) <= _FEW_TOKENS
            check_shards(locate(path), list(shards.values()), self._stages, here)

    def _without_copies(self, by_part: list[list[Slice]]) -> list[list[Slice]]:
        """Validation stays whole, and training has none of it by now."""
        slices = [piece for some in by_part for piece in some]
        sizes, accounting = self._plan.options.sizes, self._plan.contents["accounting"]
        whole = Deduplicated(slices, [], {**accounting, "documents": total_documents(slices)})
        kept = deduplicate("dedup", whole, OldShards("", []), self._store, sizes, self._stages).train
        self._skipped["duplicate"] = total_documents(slices) - total_documents(kept)
        by_name = {piece.part: piece for piece in kept}
        return [[by_name[piece.part] for piece in some if piece.part in by_name] for some in by_part]

    def _sampled(self, number: int, slices: list[Slice]) -> list[Slice]:
        part = self._plan.parts[number]
        unit: Unit = "tokens" if part.sample_tokens else "documents"
        available = total_tokens(slices) if part.sample_tokens else total_documents(slices)
        target = _target(part, available)
        if target == available or not slices:
            return slices
        if target > available:
            raise BadInput(
                f"The part {part.name} has {counted(available, unit[:-1])} to sample from, and {target:,} are asked "
                "for. Ask for fewer, or take it whole and --repeat it."
            )
        taken = sample(f"draw-{number}", self._store, slices, target, unit, self._stages)
        self._skipped["not_sampled"] += total_documents(slices) - total_documents(taken)
        return taken

    def _require_documents(self, entries: list[PartEntry]) -> None:
        """A mix without one of its parts is not the mix that was asked for. A merge may well find nothing new."""
        empty = [entry["name"] for entry in entries if not entry["documents"]]
        counts = by_reason(+self._skipped) if +self._skipped else "none"
        if len(empty) == len(entries):
            raise BadInput(f"No training document is selected (left out: {counts}). Check --where and --exclude.")
        if empty:
            self._stages.observer.warn(f"The part {', '.join(empty)} gives no training document (left out: {counts}).")


def _target(part: PlannedPart, available: int) -> int:
    if part.sample:
        return max(1, round(part.sample * available))
    return part.sample_docs or part.sample_tokens or available
