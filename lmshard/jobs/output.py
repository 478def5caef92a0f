"""Claim OUT for a job: what may be resumed there, what is finished, and what may be removed."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import Manifest, read_manifest
from lmshard.jobs.request import Request, require_same
from lmshard.runner.executors.slurm import live_jobs
from lmshard.runner.workspace import JobRecord, Workspace, forget_job, read_record
from lmshard.storage import Location
from lmshard.version import __version__

_SHARD_FOLDERS = (layout.SHARDS, layout.INDEX, layout.MASKS)
_SINGLE_FILES = (layout.TOKENIZER, layout.CHAT_TEMPLATES, layout.BAD_RECORDS)
_SUCCESSOR_PATIENCE_SECONDS = 120  # the driver that submitted it may still be leaving


@contextmanager
def claim(out: Location, request: Request, overwrite: bool, successor: bool) -> Iterator[Workspace | Manifest]:
    """The place to work in, or the manifest if the work is done. A `successor` carries on a detached run."""
    make_output_folder(out)
    work = out / layout.WORK
    with out.locked(patience=_SUCCESSOR_PATIENCE_SECONDS if successor else 0):
        record = read_record(work)
        if record and not successor:
            _refuse_live_jobs(out, record)
        if (out / layout.MANIFEST).exists():
            manifest = read_manifest(out)  # this also refuses another program's manifest.json
            if not overwrite:
                require_same(out, manifest["options"], manifest["inputs"], request)
                work.remove_tree()
                yield manifest
                return
        elif not work.exists():
            _refuse_strangers(out)
        if record and not overwrite:
            _require_resumable(out, record, request)
        if record is None or overwrite or record.may_have_lost_parts:
            _discard(out)
            record = JobRecord.fresh()
        record.options = request.recipe.stored()
        record.inputs = request.inputs
        workspace = Workspace(work, record)
        with workspace.in_use(keep_failures=successor):
            yield workspace


def make_output_folder(out: Location) -> None:
    if out.is_file():
        raise LmshardError(f"{out} is a file. Give -o a folder.")
    out.make_folder()


def _require_resumable(out: Location, record: JobRecord, request: Request) -> None:
    if record.version != __version__:
        raise LmshardError(f"lmshard {record.version} began {out}. Finish with that version, or pass --overwrite.")
    if not record.stopped_on_input:
        require_same(out, record.options, record.inputs, request)


def _refuse_live_jobs(out: Location, record: JobRecord) -> None:
    if jobs := live_jobs(out / layout.WORK / record.run):
        ids = " ".join(sorted({job.array_id for job in jobs}))
        raise LmshardError(
            f"Slurm jobs of an earlier run are still running or queued for {out}. Follow them with `lmshard status`, "
            f"or end them with `scancel {ids}`."
        )


def _refuse_strangers(out: Location) -> None:
    for name in (*_SHARD_FOLDERS, *_SINGLE_FILES):
        if (out / name).is_file() or (out / name).names():
            raise _in_the_way(out / name)


def _in_the_way(stranger: Location) -> LmshardError:
    return LmshardError(f"{stranger} is in the way, and lmshard did not write it. Move it, or choose another -o.")


def _discard(out: Location) -> None:
    """Remove what lmshard wrote, and nothing else. The work folder marks the rest as ours until it is gone."""
    for folder in _SHARD_FOLDERS:
        for name in (out / folder).names():
            if not layout.is_shard_file(folder, name):
                raise _in_the_way(out / folder / name)
    work = out / layout.WORK
    work.make_folder()
    forget_job(work)
    for name in (layout.MANIFEST, *_SINGLE_FILES):
        (out / name).remove()
    for folder in _SHARD_FOLDERS:
        if (out / folder).is_folder():  # at once, so that no trainer finds half of it
            (out / folder).move_to(work / uuid.uuid4().hex)
    (out / layout.TOKENIZER).parent.remove_if_empty()
    for name in work.names():
        (work / name).remove_tree()
