"""An output folder between its first task and its manifest: what may be resumed, and what may be removed."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.atomic import sync_path, write_file
from lmshard.format.manifest import InputEntry, Manifest, read_manifest
from lmshard.runner import task
from lmshard.runner.executors.slurm import live_jobs
from lmshard.runner.lock import locked
from lmshard.version import __version__

PARTS, FINISHED = "parts", "finished"
_JOB = "job.json"
_SHARD_FOLDERS = (layout.SHARDS, layout.INDEX, layout.MASKS)
_SINGLE_FILES = (layout.TOKENIZER, layout.CHAT_TEMPLATES, layout.BAD_RECORDS)


class BadInput(LmshardError):
    """The run stopped on its input. The remedy is to change that or a flag, so the next run may."""


class Request(NamedTuple):
    """All that decides a dataset's bytes."""

    options: dict[str, Any]
    inputs: list[InputEntry]
    repeatable: bool = True  # false if an input is a pipe


class Job(Struct):
    """job.json."""

    version: str
    run: str  # the folder of this job's tasks: those of a job that was overwritten find theirs gone
    options: dict[str, Any]
    inputs: list[InputEntry]
    settled: dict[str, Any] = {}
    stopped_on_input: bool = False
    boot: str | None = None  # of the machine in whose memory alone some parts may be


def read_job(out: Path) -> Job | None:
    try:
        return msgspec.json.decode((out / layout.WORK / _JOB).read_bytes(), type=Job)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError:
        return Job("unknown", "unknown", {}, [])


class Workspace:
    def __init__(self, out: Path, job: Job) -> None:
        self.out, self._job = out, job
        self.folder = out / layout.WORK / job.run
        self.scratch = self.folder / task.SCRATCH

    def settle(self, name: str, value: Any) -> Any:
        """`value` the first time, and the same on every resume."""
        if name not in self._job.settled:
            self._job.settled[name] = value
            self.save()
        return self._job.settled[name]

    def revise(self, name: str, value: Any) -> None:
        self._job.settled[name] = value
        self.save()

    def rely_on_memory(self) -> bool:
        """Allow parts that are not flushed. After a reboot, or on another machine, the job then starts again."""
        self._job.boot = _boot()
        self.save()
        return self._job.boot is not None

    def save(self) -> None:
        write_file(self.out / layout.WORK / _JOB, msgspec.json.encode(self._job))

    def free(self, parts: set[str]) -> None:
        for name in parts:
            (self.folder / PARTS / name).unlink(missing_ok=True)


@contextmanager
def open_workspace(out: Path, request: Request, overwrite: bool, successor: bool) -> Iterator[Workspace | Manifest]:
    """The place to work in, or the manifest if the work is done. A `successor` carries on a detached run."""
    if out.exists() and not out.is_dir():
        raise LmshardError(f"{out} is a file. Give -o a folder.")
    out.mkdir(parents=True, exist_ok=True)
    with locked(out, patience=120 if successor else 0):
        job = read_job(out)
        if job and not successor:
            _refuse_live_jobs(out, job)
        if (out / layout.MANIFEST).exists():
            manifest = read_manifest(out)
            if not overwrite:
                _require_same(out, manifest["options"], manifest["inputs"], request)
                remove_work(out)
                yield manifest
                return
        elif not (out / layout.WORK).exists():
            _refuse_strangers(out, [*_SHARD_FOLDERS, *_SINGLE_FILES])
        if job and not overwrite:
            if job.version != __version__:
                raise LmshardError(f"lmshard {job.version} began {out}. Finish with that version, or pass --overwrite.")
            if not job.stopped_on_input:
                _require_same(out, job.options, job.inputs, request)
        if job is None or overwrite or job.boot not in (None, _boot()):
            _discard(out)
            job = Job(__version__, uuid.uuid4().hex[:12], {}, [])
        job.options, job.inputs, job.stopped_on_input = request.options, request.inputs, False
        workspace = Workspace(out, job)
        workspace.save()
        for name in (task.SCRATCH, task.RUNNING) if successor else (task.SCRATCH, task.RUNNING, task.FAILED):
            shutil.rmtree(workspace.folder / name, ignore_errors=True)
        for name in (task.SCRATCH, task.RUNNING, task.FAILED, task.DONE, PARTS, FINISHED):
            (workspace.folder / name).mkdir(parents=True, exist_ok=True)
        try:
            yield workspace
        except BadInput:
            job.stopped_on_input = True
            workspace.save()
            raise
        except KeyboardInterrupt:
            if job.boot is not None:  # a pre-empted job may come back on another machine
                with suppress(OSError):
                    for part in (workspace.folder / PARTS).iterdir():
                        sync_path(part)
                    job.boot = None
                    workspace.save()
            raise


def _boot() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def remove_work(out: Path) -> None:
    # A straggler on another node may still be writing here. The next run removes what that leaves.
    shutil.rmtree(out / layout.WORK, ignore_errors=True)


def _refuse_live_jobs(out: Path, job: Job) -> None:
    if jobs := live_jobs(out / layout.WORK / job.run):
        ids = " ".join(sorted({found.id.partition("_")[0] for found in jobs}))
        raise LmshardError(
            f"Slurm jobs of an earlier run are still running or queued for {out}. Follow them with `lmshard status`, "
            f"or end them with `scancel {ids}`."
        )


def _refuse_strangers(out: Path, names: list[str]) -> None:
    for path in (out / name for name in names):
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise _in_the_way(path)


def _in_the_way(path: Path) -> LmshardError:
    return LmshardError(f"{path} is in the way, and lmshard did not write it. Move it, or choose another -o.")


def _discard(out: Path) -> None:
    """Remove what lmshard wrote, and nothing else. The work folder marks the rest as ours until it is gone."""
    for folder in _SHARD_FOLDERS:
        for name in os.listdir(out / folder) if (out / folder).is_dir() else ():
            if not layout.is_shard_file(folder, name):
                raise _in_the_way(out / folder / name)
    work = out / layout.WORK
    work.mkdir(exist_ok=True)
    (work / _JOB).unlink(missing_ok=True)
    for name in (layout.MANIFEST, *_SINGLE_FILES):
        (out / name).unlink(missing_ok=True)
    for folder in _SHARD_FOLDERS:
        if (out / folder).is_symlink():
            (out / folder).unlink()
        elif (out / folder).is_dir():  # at once, so that no trainer finds half of it
            (out / folder).rename(work / uuid.uuid4().hex)
    with suppress(OSError):
        (out / layout.TOKENIZER).parent.rmdir()
    for path in work.iterdir():
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _require_same(out: Path, options: dict[str, Any], inputs: list[InputEntry], request: Request) -> None:
    remedy = "Choose another -o, or pass --overwrite to replace it"
    wanted = json.loads(json.dumps(request.options))
    if options.get("command") != wanted["command"]:
        raise LmshardError(f"{out} was made by `lmshard {options.get('command')}`. {remedy}.")
    changed = [name for name in wanted if options.get(name) != wanted[name]]
    if "tokenizer" in changed:  # the ids and the type follow from it
        changed = [name for name in changed if name not in ("dtype", "eos_id", "bos_id", "template_variables")]
    if changed:
        changes = "; ".join(_change(name, options.get(name), wanted[name]) for name in changed)
        raise LmshardError(f"{out} was made with other options: {changes}. {remedy}.")
    if not request.repeatable:
        raise LmshardError(f"{out} is in use, and a run on standard input or a pipe cannot resume. {remedy}.")
    if inputs != request.inputs:
        raise LmshardError(f"{out} was made from other inputs: {_input_change(inputs, request.inputs)}. {remedy}.")


def _change(name: str, before: Any, now: Any) -> str:
    flag = {
        "eos_id": "the EOS (--eos, --eos-token)",
        "bos_id": "the BOS (--bos, --bos-token)",
        "val_inputs": "the number of --val-input files",
        "dataset": "the dataset",
    }.get(name, f"--{name.replace('_', '-')}")
    return f"{flag} was {before!r:.80}, and is now {now!r:.80}"


def _input_change(before: list[InputEntry], now: list[InputEntry]) -> str:
    old, new = ({entry["name"]: entry for entry in entries} for entries in (before, now))
    changes = [
        *(f"{name} is new" for name in new if name not in old),
        *(f"{name} is no longer among them" for name in old if name not in new),
        *(
            f"{name} has changed (its size, or its time or version)"
            for name in new
            if new[name] != old.get(name, new[name])
        ),
    ]
    more = f", and {len(changes) - 3:,} more" if len(changes) > 3 else ""
    return ", ".join(changes[:3]) + more or "they are repeated or ordered differently"
