"""The find job: search documents for text, for overlap with a test set, or by their fields.

The datasets are searched in turn. Tasks scan ranges of documents, and all their hits are joined into one list. With -o,
that list is committed with a report beside it, and the search can resume. The report holds the checksum of the list and
its own, which is the proof that find wrote the two files and may replace them.
"""

import dataclasses
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import msgspec
import xxhash
from msgspec import Struct

from lmshard.display import Observer
from lmshard.errors import LmshardError
from lmshard.format.layout import Array, differs_from_previous, file_and_row
from lmshard.format.manifest import fingerprint, manifest_checksum, manifest_text
from lmshard.format.writing import checksum
from lmshard.inputs.input import is_url
from lmshard.jobs.copying import require_not_annotated
from lmshard.jobs.find.documents import (
    CONTEXT_CHARACTERS,
    Excerpt,
    Hit,
    OriginRange,
    Searched,
    TokenRange,
    all_as_hits,
    batches_of,
    has_turns,
    has_unknown_joins,
    is_scattered,
    origin_ranges,
    require_testable,
)
from lmshard.jobs.find.overlap import OverlapQuery
from lmshard.jobs.find.targets import FEWEST_WHOLE_TOKENS, MakeTargets, TargetCounts, TargetFiles, characters_in
from lmshard.jobs.find.testset import TestSet, find_test_files, read_test_set
from lmshard.jobs.find.text import TextQuery, warn_of_changed_texts, warn_of_slow_decoder
from lmshard.jobs.output import Checksums, Output
from lmshard.options.commands import FIND_COMMAND, FindOptions
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import content_ids
from lmshard.runner.slurm import Detached
from lmshard.runner.stages import Assignment, Stages, driving, require_executor
from lmshard.runner.workspace import FINISHED, PARTS, WORK_FORMAT, BadInput, JobRecord, Report, Workspace
from lmshard.storage import Location, locate
from lmshard.version import __version__

_FORMAT = "lmshard-find"
_BOOKKEEPING = ("format", "search", "hits_checksum", "checksum")
_HITS_SHOWN = 5
_OPENING_TOKENS = 64
_FEWEST_TASK_TOKENS, _MOST_TASK_TOKENS = 1 << 18, 1 << 27
_TASKS_A_WORKER = 8

Findings = dict[str, Any]  # what a search found, as --json prints it


class SearchFiles(Output):
    """The list of hits, the report beside it, and a folder while the search is unfinished."""

    remedy = "Choose another -o, or pass --overwrite to replace it"

    def __init__(self, hits: Location, overwrite: bool = False) -> None:
        self.hits = hits
        self.report = hits.parent / f"{hits.name}.report.json"
        super().__init__(hits, root=hits.parent, home=hits.parent / f"{hits.name}.unfinished", listing=self.report.name)
        self._overwrite = overwrite

    def listed(self) -> Checksums:
        if self._overwrite:  # the user has named these very files
            return {self.listing: None, self.hits.name: None}
        stored = self._stored()
        return {self.listing: None, self.hits.name: stored["hits_checksum"]} if stored else {}

    def present(self) -> list[str]:
        return [file.name for file in (self.report, self.hits) if file.exists()]

    def refuse_inputs(self, dataset: Location, inputs: Iterable[str]) -> None:
        """Whatever --overwrite says. `inputs` name the test files, and those that the dataset was made from."""
        for file in (self.hits, self.report):
            if file.is_folder() or (os.path.exists(str(file)) and not os.path.isfile(str(file))):
                raise LmshardError(f"{file} is a folder or a device. Give -o the name of a file, such as hits.jsonl.")
            for address in (file.resolved(), file.parent.resolved()):
                if f"{address}/".startswith(f"{dataset.resolved()}/"):
                    raise LmshardError(f"{file} lies in the dataset, where find does not write. Choose another -o.")
        if self.home.is_file():
            raise LmshardError(f"{self.home} is in the way of the search's work folder. Choose another -o.")
        existing = {str(file.resolved()) for file in (self.hits, self.report) if file.exists()}
        if existing:
            for name in inputs:
                if not is_url(name) and str(locate(name).resolved()) in existing:
                    raise LmshardError(f"{name} is a test file or a source of the dataset. Choose another -o.")

    def refuse_test_folders(self, named: Iterable[str]) -> None:
        """The next search would read the list as a test file."""
        for name in named:
            if not is_url(name) and f"{self.hits.parent.resolved()}/".startswith(f"{locate(name).resolved()}/"):
                raise LmshardError(f"{self.hits} lies in the test set's folder, {name}. Choose another -o.")

    def finished(self, search: str | None = None) -> Findings | None:
        """What the search with this digest found, or any search, if its files are here and unchanged."""
        stored = self._stored()
        if stored is None or search not in (None, stored["search"]):
            return None
        if not self.hits.is_file() or checksum(self.hits) != stored["hits_checksum"]:
            return None
        return {key: value for key, value in stored.items() if key not in _BOOKKEEPING}

    def replace_with(self, workspace: Workspace, search: str, findings: Findings, hits_checksum: str) -> None:
        """Commit the joined hits of the search with this digest."""
        stored = {"format": _FORMAT, "search": search, "hits_checksum": hits_checksum, **findings}
        stored["checksum"] = manifest_checksum(stored)
        self.refuse_changed_files()  # again, since hours may have passed
        self.discard()
        staged = {self.hits.name: _joined_hits(workspace.folder)}
        self.commit(workspace, staged, {self.hits.name: hits_checksum}, manifest_text(stored).encode())

    def _stored(self) -> dict[str, Any] | None:
        try:
            stored = json.loads(self.report.read())
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeError, RecursionError):
            return None
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            return None
        return stored if stored.get("checksum") == manifest_checksum(stored) else None


@dataclass(frozen=True)
class FindPlan:
    options: FindOptions
    checksums: tuple[str, ...]  # of each dataset's manifest
    digest: str  # of all that decides the findings


class SearchOutcome(NamedTuple):
    state: Literal["finished", "already finished", "submitted"]
    files: SearchFiles | None  # None without -o
    findings: Findings | None = None
    slurm_jobs: tuple[str, ...] = ()


def find(options: FindOptions, observer: Observer) -> SearchOutcome:
    require_executor(options)
    datasets = list({str(dataset.location.resolved()): dataset for dataset in map(Dataset, options.dataset)}.values())
    manifests = [dataset.require_tokenizer("searching") for dataset in datasets]
    inputs = find_test_files(options, observer) if options.overlap else []
    for dataset, manifest in zip(datasets, manifests):
        if options.where:
            require_testable(dataset, options.where)
        if options.out:
            files = SearchFiles(options.target)
            files.refuse_test_folders(options.overlap)
            files.refuse_inputs(dataset.location, [*(item.name for item in inputs), *dataset.sources])
        if has_unknown_joins(manifest) and has_turns(manifest) and (options.text or options.overlap):
            observer.warn(
                f"The --per-turn dataset {dataset.location} was packed with best-fit and --overlong split, and its "
                "index does not say which turn a piece continues. Every join within a conversation is searched. For "
                "exact hits, search the dataset that was packed: its list serves for both."
            )
    test_set = read_test_set(inputs, options, observer) if options.overlap else None

    # A detached run goes on in another working folder, and finds the test set in its own. A URL may hold a secret.
    options = dataclasses.replace(
        options,
        dataset=tuple(dataset.location.pinned for dataset in datasets),
        out=str(options.target) if options.out else None,
        overlap=tuple(item.name for item in inputs),
    )
    checksums = tuple(manifest["checksum"] for manifest in manifests)
    test_digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(test_set))
    locations = [str(dataset.location) for dataset in datasets]
    decisive = [__version__, WORK_FORMAT, locations, checksums, options.text, options.where, options.ngram, test_digest]
    plan = FindPlan(options, checksums, fingerprint(decisive))
    if options.out:
        return run_search(plan, test_set, observer)
    with tempfile.TemporaryDirectory(prefix="lmshard-find-") as folder:
        workspace = Workspace(locate(folder), JobRecord.fresh())
        return _drive(plan, test_set, workspace, None, observer, continuing=False)


def run_search(plan: FindPlan, test_set: TestSet | None, observer: Observer, continuing: bool = False) -> SearchOutcome:
    """With -o. A continuation job passes no `test_set`, since the work folder holds it."""
    overwrite = plan.options.overwrite
    files = SearchFiles(plan.options.target, overwrite)
    with files.lock(continuing) as record:
        if not overwrite and (findings := files.finished(plan.digest)):
            files.clean_up()
            return SearchOutcome("already finished", files, findings)
        files.refuse_unknown_files()
        files.refuse_changed_files()
        record = _begin_or_resume(plan, files, None if overwrite and not continuing else record, observer)
        try:
            return _drive(plan, test_set, Workspace(files.work, record), files, observer, continuing)
        except BadInput:  # there is nothing to resume
            files.remove_run()
            raise


def _begin_or_resume(plan: FindPlan, files: SearchFiles, record: JobRecord | None, observer: Observer) -> JobRecord:
    if record:
        if not record.is_of_this_version:
            raise files.other_version()
        if record.digest == plan.digest:
            return record
        observer.warn(f"Starting again: the unfinished search for {files.hits} was another, or its data has changed.")
    record = files.start()
    record.options = {"command": FIND_COMMAND}
    record.digest = plan.digest
    return record


def _drive(
    plan: FindPlan,
    test_set: TestSet | None,
    workspace: Workspace,
    files: SearchFiles | None,
    observer: Observer,
    continuing: bool,
) -> SearchOutcome:
    options = plan.options
    with (
        workspace.in_use(keep_failures=continuing),
        driving(workspace, options, observer, FIND_COMMAND, plan, continuing) as stages,
    ):
        for number in range(len(options.dataset)):
            folder = _folder_of(workspace.folder, number)
            (folder / PARTS).make_folder()
            if test_set:
                TargetFiles(folder).write_test_set(test_set)
        try:
            findings, checksum = _search_all(plan, stages)
        except Detached as detached:
            return SearchOutcome("submitted", files, slurm_jobs=tuple(detached.jobs))
        if files and checksum:
            files.replace_with(workspace, plan.digest, findings, checksum)
    return SearchOutcome("finished", files, findings)


# Each dataset's stages: make the test set's targets, sort the index if need be, and scan. Then all hits are joined.


class _Searching(NamedTuple):
    """What one dataset's stages share."""

    searched: Searched
    number: int  # of the dataset
    options: FindOptions
    stages: Stages

    @property
    def folder(self) -> Location:
        return _folder_of(self.stages.workspace.folder, self.number)

    def named(self, name: str) -> str:
        """Of a stage or a setting that each dataset has."""
        return f"{name}-{self.number}" if self.number else name


def _folder_of(run: Location, dataset: int) -> Location:
    return run / f"dataset-{dataset}"


def _search_all(plan: FindPlan, stages: Stages) -> tuple[Findings, str | None]:
    """What was found and, with -o, the checksum of `_joined_hits`."""
    options, folder = plan.options, stages.workspace.folder
    found, hit_bytes = [], []
    for number, (path, planned) in enumerate(zip(options.dataset, plan.checksums)):
        searched = Searched(path, planned, folder.name, options.where)
        findings, sizes = _search(_Searching(searched, number, options, stages))
        if options.where:
            require_not_annotated(locate(path), planned, "searched")
        found.append(findings)
        hit_bytes.append(sizes)
    findings = found[0] if len(found) == 1 else _in_all(found)
    if not options.out:
        return findings, None
    joining = Assignment(JoinHits(str(folder), list(map(len, hit_bytes))), sum(map(sum, hit_bytes)), here=True)
    (checksum,) = stages.run("write", [joining], str, retry=lambda _: not _joined_hits(folder).is_file())
    return findings, checksum


def _in_all(found: list[Findings]) -> Findings:
    by_split: Counter[str] = Counter()
    for each in found:
        by_split.update(each["hits_by_split"])
    totals = {key: sum(each[key] for each in found) for key in ("documents", "tokens", "hits")}
    return {**totals, "hits_by_split": dict(by_split), "datasets": found}


def _search(searching: _Searching) -> tuple[Findings, list[int]]:
    """What was found in one dataset, and the bytes of each task's hits."""
    searched, _, options, stages = searching
    folder, dataset = searching.folder, searched.dataset
    query: TextQuery | OverlapQuery | None = None
    if options.text:
        query = TextQuery(options.text)
        warn_of_changed_texts(options.text, dataset, stages.observer)
        warn_of_slow_decoder(searched, stages.observer)
    elif options.overlap:
        query = OverlapQuery(str(folder), options.ngram)
        counts = _make_targets(searching)
        dataset.decode([])  # loads the tokenizer once, for the summary and for forked workers' excerpts

    shares = _shares(searching)
    labels = {"dataset": str(dataset.location)} if len(options.dataset) > 1 else {}
    assignments = []
    for number, (documents, tokens) in enumerate(shares):
        scan = Scan(searched, documents, query, str(folder), number, labels, keeps_hits=bool(options.out))
        assignments.append(Assignment(scan, tokens * dataset.dtype.itemsize))
    total, hit_bytes = Scanned(), []
    by_split = Counter(dict.fromkeys(dataset.splits, 0))
    results = stages.run(
        searching.named("search"), assignments, Scanned, prepare=lambda: query and query.matcher(searched)
    )
    for number, scanned in enumerate(results):
        total.documents += scanned.documents
        total.first_hits = (total.first_hits + scanned.first_hits)[:_HITS_SHOWN]
        hit_bytes.append(scanned.hit_bytes)
        by_split[shares[number][0].split] += scanned.hits

    findings: dict[str, Any] = {
        "dataset": str(locate(searched.path)),
        "documents": total.documents,
        "tokens": sum(shard["tokens"] - shard["padding"] for shard in searched.manifest["shards"]),
        "per_turn": has_turns(searched.manifest),
        "hits": sum(by_split.values()),
        "hits_by_split": dict(by_split),
        "first_hits": [_with_excerpt(dataset, hit) for hit in total.first_hits],
        **({"where": options.where} if options.where else {}),
    }
    tallies = (_tally_part(folder, number) for number in range(len(shares)))
    if isinstance(query, TextQuery):
        findings |= query.summary(tallies)
    elif query:
        findings |= query.summary(tallies, searched, counts)
    return findings, hit_bytes


def _with_excerpt(dataset: Dataset, hit: dict[str, Any]) -> dict[str, Any]:
    """A hit of --where alone has no match, and shows how its document begins. No other token is read."""
    if "start" in hit:
        start, end = hit.pop("start"), hit.pop("end")
        text = dataset.decode(dataset.tokens(hit["split"])[start : min(end, start + _OPENING_TOKENS)])
        hit |= msgspec.structs.asdict(Excerpt("", "", text[: 2 * CONTEXT_CHARACTERS]))
    return hit


def _make_targets(searching: _Searching) -> TargetCounts:
    searched, ngram, folder, stages = searching.searched, searching.options.ngram, searching.folder, searching.stages
    weight = characters_in(TargetFiles(folder).test_set().records)
    # A cluster would queue this one task. But a driver that forks must not encode, or its workers may hang.
    making = Assignment(MakeTargets(searched, str(folder), ngram), weight, here=not stages.executor.shares_memory)
    (counts,) = stages.run(searching.named("encode"), [making], TargetCounts)
    if not counts.searchable_records:
        raise BadInput(
            f"Every test record is too short to look for: none has {ngram} tokens in a row, or can be matched whole, "
            f"which takes {FEWEST_WHOLE_TOKENS}. What is mostly white space or one repeated token does not count. "
            "Lower --ngram, or use --text."
        )
    return counts


def _shares(searching: _Searching) -> list[tuple[TokenRange | OriginRange, int]]:
    """Each task's documents and about how many tokens they hold, in the order of the hits."""
    searched, _, options, stages = searching
    dataset = searched.dataset
    tokens = sum(len(dataset.tokens(split)) for split in dataset.splits)
    preferred = min(_MOST_TASK_TOKENS, max(_FEWEST_TASK_TOKENS, tokens // (_TASKS_A_WORKER * stages.workers)))
    task_tokens = stages.workspace.settle(searching.named("task_tokens"), options.task_tokens or preferred)
    if is_scattered(searched.manifest):
        return list(origin_ranges(searched, str(searching.folder), task_tokens, stages, searching.named("sort")))
    shares: list[tuple[TokenRange | OriginRange, int]] = []
    for split in dataset.splits:
        size = len(dataset.tokens(split))
        edges = [*range(0, size, task_tokens), size]
        shares += [(TokenRange(split, start, stop), stop - start) for start, stop in pairwise(edges)]
    return shares


# The tasks.


class Scanned(Struct):
    documents: int = 0  # those of one record count as one
    hits: int = 0
    first_hits: list[dict[str, Any]] = []  # their lines, each with the keys of its `Excerpt` or `FirstPiece`
    hit_bytes: int = 0


class Scan(Struct, frozen=True):
    """Search some documents, and write a line for each hit."""

    searched: Searched
    documents: TokenRange | OriginRange
    query: TextQuery | OverlapQuery | None  # None for --where alone
    folder: str
    number: int
    labels: dict[str, str]  # more keys for each line
    keeps_hits: bool

    def run(self, report: Report) -> Scanned:
        dataset = self.searched.dataset
        encoder = msgspec.json.Encoder()
        content_id = content_ids(dataset)
        scanned = Scanned()
        tokens = 0
        with _hits_part(locate(self.folder), self.number).writing() as file:
            for hits, more_tokens in self._hits(scanned):
                lines = []
                for hit in hits:
                    source, row = file_and_row(hit.origin)
                    document = {"source": dataset.sources[source], "row": row, "split": self.documents.split}
                    lines.append({**document, **hit.matched, **self.labels, "content_id": str(content_id(source))})
                    if hit.excerpt:
                        scanned.first_hits.append(lines[-1] | msgspec.structs.asdict(hit.excerpt))
                if self.keeps_hits:
                    scanned.hit_bytes += file.write(encoder.encode_lines(lines))
                scanned.hits += len(lines)
                tokens += more_tokens
                report(tokens * dataset.dtype.itemsize, tokens)
        return scanned

    def _hits(self, scanned: Scanned) -> Iterator[tuple[list[Hit], int]]:
        """Some at a time, with the count of tokens that this has dealt with. It counts the documents in `scanned`."""
        split = self.searched.dataset.split(self.documents.split)
        matcher = self.query and self.query.matcher(self.searched)
        for pieces in self.documents.pieces(self.searched):
            scanned.documents += int(differs_from_previous(pieces["origin"]).sum())
            passing = pieces[pieces["passes"] > 0]
            if matcher:
                for batch in batches_of(self.searched, split, passing):
                    yield matcher.find(batch, _HITS_SHOWN - len(scanned.first_hits)), len(batch.tokens)
                yield [], _tokens_in(pieces) - _tokens_in(passing)
            else:
                yield all_as_hits(passing, _HITS_SHOWN - len(scanned.first_hits)), _tokens_in(pieces)
        if matcher:
            matcher.save_tally(_tally_part(locate(self.folder), self.number))


def _tokens_in(pieces: Array) -> int:
    return int((pieces["end"] - pieces["start"]).sum())


def _hits_part(folder: Location, task: int) -> Location:
    return folder / PARTS / f"hits-{task}"


def _tally_part(folder: Location, task: int) -> Location:
    return folder / PARTS / f"tally-{task}"


class JoinHits(Struct, frozen=True):
    folder: str
    parts: list[int]  # how many each dataset has

    def run(self, report: Report) -> str:
        """Join the tasks' hits into one file, and give its checksum."""
        folder = locate(self.folder)
        digest = xxhash.xxh3_128()
        parts = (
            _hits_part(_folder_of(folder, at), task) for at, count in enumerate(self.parts) for task in range(count)
        )
        with _joined_hits(folder).writing() as file:
            for part in parts:
                for chunk in part.chunks():
                    file.write(chunk)
                    digest.update(chunk)
                    report(file.tell(), 0)
        return digest.hexdigest()


def _joined_hits(folder: Location) -> Location:
    return folder / FINISHED / "hits.jsonl"
