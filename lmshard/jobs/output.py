"""Claim OUT for a job: what may be resumed there, what is finished, and what may be removed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.added_tokens import matching_rules
from lmshard.format.arrays import missing
from lmshard.format.manifest import Manifest, read_manifest, read_stored_manifest, upgrade_manifest
from lmshard.jobs.appending import can_reuse_tasks, claim_append, is_unfinished_append
from lmshard.jobs.ownership import OwnedFiles
from lmshard.jobs.request import Request, names_beyond, require_complete, require_same, require_same_rules
from lmshard.observer import Observer
from lmshard.read.listing import open_shards
from lmshard.runner.executors.slurm.client import cancel_commands
from lmshard.runner.executors.slurm.rounds import live_jobs
from lmshard.runner.workspace import WORK_FORMAT, JobRecord, Workspace, read_record
from lmshard.storage import Location
from lmshard.storage.remote.patience import StoreError
from lmshard.version import __version__

SUCCESSOR_PATIENCE_SECONDS = 120  # the driver that submitted it may still be leaving
_FOLLOW_THE_INPUTS = {"dataset", "answer_as"}  # of a recipe's fields
_TOKENIZER_NAME = "tokenizer_name"  # among what an unfinished run has settled


@contextmanager
def claim(
    out: Location, request: Request, overwrite: bool, successor: bool, observer: Observer
) -> Iterator[Workspace | Manifest]:
    """The place to work in, or the manifest if the work is done. A `successor` carries on a detached run."""
    out.require_writable()
    if out.is_file():
        raise LmshardError(f"{out} is a file. Give -o a folder.")
    out.make_folder()
    with out.locked(patience=SUCCESSOR_PATIENCE_SECONDS if successor else 0):
        record = read_record(out / layout.WORK)
        if record and not successor:
            refuse_live_jobs(out, out / layout.WORK / record.run)
        if request.base:
            claimed = claim_append(out, record, request, successor, observer)
            if not isinstance(claimed, JobRecord):
                yield claimed
                return
            record = claimed
        elif (out / layout.MANIFEST).exists() and not overwrite:
            yield _finished(out, record, request, observer)
            return
        else:
            record = _begin_or_resume(out, None if overwrite else record, request, observer)
        record.base = request.base
        record.options = request.recipe.stored()
        record.inputs = request.inputs
        record.digest = request.matching_rules
        record.settled[_TOKENIZER_NAME] = request.tokenizer_name
        workspace = Workspace(out / layout.WORK, record)
        with workspace.in_use(keep_failures=successor):
            yield workspace


def _finished(out: Location, record: JobRecord | None, request: Request, observer: Observer) -> Manifest:
    manifest = read_manifest(out)
    require_complete(out, manifest, request)
    _require_whole(out, manifest)
    if request.matching_rules:
        text = (out / layout.TOKENIZER).read()
        try:
            stored_rules = matching_rules(json.loads(text))
        except (ValueError, KeyError, TypeError):
            raise LmshardError(
                f"{out / layout.TOKENIZER} is damaged. Restore it, or remove it and pass --overwrite."
            ) from None
        require_same_rules(out, stored_rules, manifest["tokenizer"]["name"], request)
    if is_unfinished_append(record, manifest):
        observer.warn(f"An append to {out} is unfinished, and is left as it is. Its own command resumes it.")
    else:
        OwnedFiles(out, manifest).discard_pending()
    return manifest


def _require_whole(out: Location, manifest: Manifest) -> None:
    """As far as names and sizes show."""
    try:
        open_shards(out)
        for name in manifest["files"]:
            if name != layout.BAD_RECORDS and not (out / name).is_file():
                raise missing(out / name)
    except StoreError:
        raise
    except LmshardError as error:
        raise LmshardError(f"{error} Pass --overwrite for that.") from None


def _begin_or_resume(out: Location, record: JobRecord | None, request: Request, observer: Observer) -> JobRecord:
    manifest = None
    if (out / layout.MANIFEST).exists():  # whose list of files serves even if it fails its checksum
        manifest = upgrade_manifest(out, read_stored_manifest(out))
    owned = OwnedFiles(out, manifest)
    owned.refuse_as_inputs(entry["name"] for entry in request.inputs)
    owned.refuse_edited()
    if record:
        has_grown = _has_grown(record, request)
        _require_resumable(out, record, request, has_grown)
        if record.may_have_lost_parts:
            observer.warn(
                f"Starting again: the short run that began {out} was killed on another machine, or before a reboot, "
                "so what it had written may not have reached the disk."
            )
        elif has_grown and not can_reuse_tasks(out, record, request):
            observer.warn(f"Starting again: more input has come since the unfinished run in {out} began.")
        else:
            owned.reserve()
            return record
    owned.discard()
    return JobRecord.fresh()


def _has_grown(record: JobRecord, request: Request) -> bool:
    """Whether --append names all the inputs of an unfinished first run, and more."""
    if not request.append or record.options.get("command") != request.recipe.command:
        return False
    differences = {found.name for found in request.recipe.differences(record.options)}
    has_more = names_beyond(request.inputs, record.inputs) and not names_beyond(record.inputs, request.inputs)
    return bool(has_more) and differences <= _FOLLOW_THE_INPUTS and record.digest == request.matching_rules


def _require_resumable(out: Location, record: JobRecord, request: Request, has_grown: bool) -> None:
    if record.base:
        raise LmshardError(
            f"{out} holds an unfinished append, and its {layout.MANIFEST} is missing. Restore that. {request.remedy}."
        )
    if (record.version, record.work_format) != (__version__, WORK_FORMAT):
        raise LmshardError(
            f"Another release of lmshard ({record.version}, work format {record.work_format}) began {out}, and may "
            "have read records differently. Finish with that release, or pass --overwrite."
        )
    if not record.stopped_on_input and not has_grown:
        tokenizer_name = record.settled.get(_TOKENIZER_NAME)
        require_same(out, record.options, record.inputs, tokenizer_name, request)
        require_same_rules(out, record.digest, tokenizer_name, request)


def refuse_live_jobs(out: Location, run_folder: Location) -> None:
    if jobs := live_jobs(run_folder):
        scancel = "; ".join(" ".join(command) for command in cancel_commands(jobs))
        raise LmshardError(
            f"Slurm jobs of an earlier run are still running or queued for {out}. Follow them with `lmshard status`, "
            f"or end them with `{scancel}`."
        )
