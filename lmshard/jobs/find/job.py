"""The find job: plan a search, claim its files, run it and commit."""

import dataclasses
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import xxhash

from lmshard.format import layout
from lmshard.format.manifest import fingerprint
from lmshard.jobs.find.files import Findings, SearchFiles
from lmshard.jobs.find.regroup import has_unknown_joins
from lmshard.jobs.find.search import joined_hits, search
from lmshard.jobs.find.searched import Searched
from lmshard.jobs.find.targets import TargetFiles
from lmshard.jobs.find.testset import SoughtSet, find_test_files, read_test_set
from lmshard.jobs.output import SUCCESSOR_PATIENCE_SECONDS, refuse_live_jobs
from lmshard.jobs.ownership import remove_work
from lmshard.jobs.run import Handover
from lmshard.observer import Observer
from lmshard.options.finding import FIND_COMMAND, FindOptions
from lmshard.read.dataset import Dataset
from lmshard.runner.driver import driving, require_executor
from lmshard.runner.executors.slurm.arrays import Detached
from lmshard.runner.workspace import WORK_FORMAT, BadInput, JobRecord, Workspace, read_record
from lmshard.storage import locate
from lmshard.version import __version__


@dataclass(frozen=True)
class FindPlan:
    options: FindOptions
    checksum: str  # of the dataset's manifest
    digest: str  # of all that decides the findings


class SearchOutcome(NamedTuple):
    state: Literal["finished", "already finished", "submitted"]
    files: SearchFiles | None  # None without -o
    findings: Findings | None = None
    slurm_jobs: tuple[str, ...] = ()


def find(options: FindOptions, observer: Observer) -> SearchOutcome:
    require_executor(options)
    dataset = Dataset(options.dataset)
    manifest = dataset.require_tokenizer("searching")
    inputs = find_test_files(options, observer) if options.overlap else []
    if options.out:
        files = SearchFiles(options.target)
        files.refuse_test_folders(options.overlap)
        files.refuse_inputs(dataset.location, [*(item.name for item in inputs), *dataset.sources])
    test_set = read_test_set(inputs, options, observer) if options.overlap else None
    if has_unknown_joins(manifest):
        observer.warn(
            "This --per-turn dataset was packed with best-fit and --overlong split, and its index does not say which "
            "turn a piece continues. Every join within a conversation is searched. For exact hits, search the "
            "dataset that was packed: its list serves for both."
        )

    # A detached run goes on in another working folder, and finds the test set in its own. A URL may hold a secret.
    options = dataclasses.replace(
        options,
        dataset=str(dataset.location),
        out=str(options.target) if options.out else None,
        overlap=tuple(item.name for item in inputs),
    )
    test_digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(test_set))
    decisive = [__version__, WORK_FORMAT, options.dataset, manifest["checksum"], options.text, options.ngram]
    plan = FindPlan(options, manifest["checksum"], fingerprint([*decisive, test_digest]))
    if options.out:
        return run_search(plan, test_set, observer)
    with tempfile.TemporaryDirectory(prefix="lmshard-find-") as folder:
        workspace = Workspace(locate(folder), JobRecord.fresh())
        return _drive(plan, test_set, workspace, None, observer, successor=False)


def run_search(
    plan: FindPlan, test_set: SoughtSet | None, observer: Observer, successor: bool = False
) -> SearchOutcome:
    """With -o. A `successor` carries on a detached run, whose folder holds the test set."""
    files = SearchFiles(plan.options.target)
    files.unfinished.make_folder()
    try:
        with files.unfinished.locked(patience=SUCCESSOR_PATIENCE_SECONDS if successor else 0):
            return _resume_or_begin(plan, test_set, files, observer, successor)
    finally:
        with suppress(OSError):
            files.unfinished.remove_if_empty()


def _resume_or_begin(
    plan: FindPlan, test_set: SoughtSet | None, files: SearchFiles, observer: Observer, successor: bool
) -> SearchOutcome:
    work = files.unfinished / layout.WORK
    record = read_record(work)
    if record and not successor:
        refuse_live_jobs(files.hits, work / record.run)
    if plan.options.overwrite:
        if not successor:
            record = None
    elif findings := files.finished(plan.digest):
        remove_work(files.unfinished)
        return SearchOutcome("already finished", files, findings)
    else:
        files.refuse_strangers()
    if record and record.digest != plan.digest:
        observer.warn(f"Starting again: the unfinished search for {files.hits} was another, or its data has changed.")
        record = None
    if record is None:
        remove_work(files.unfinished)
        work.make_folder()
        record = JobRecord.fresh()
        record.options = {"command": FIND_COMMAND}
        record.digest = plan.digest
    try:
        outcome = _drive(plan, test_set, Workspace(work, record), files, observer, successor)
    except BadInput:  # there is nothing to resume
        remove_work(files.unfinished)
        raise
    if outcome.state == "finished":
        remove_work(files.unfinished)
    return outcome


def _drive(
    plan: FindPlan,
    test_set: SoughtSet | None,
    workspace: Workspace,
    files: SearchFiles | None,
    observer: Observer,
    successor: bool,
) -> SearchOutcome:
    def handover() -> bytes:
        return msgspec.json.encode(Handover(FIND_COMMAND, msgspec.Raw(msgspec.json.encode(plan))))

    options = plan.options
    searched = Searched(options.dataset, plan.checksum, workspace.folder.name)
    with (
        workspace.in_use(keep_failures=successor),
        driving(workspace, options, observer, handover, successor) as stages,
    ):
        if test_set:
            TargetFiles(workspace.folder).write_test_set(test_set)
        try:
            findings, checksum = search(options, searched, stages)
        except Detached as detached:
            return SearchOutcome("submitted", files, slurm_jobs=tuple(detached.jobs))
        if files and checksum:
            if not options.overwrite:  # again, since hours may have passed
                files.refuse_strangers()
            files.commit(plan.digest, findings, joined_hits(workspace.folder), checksum)
    return SearchOutcome("finished", files, findings)
