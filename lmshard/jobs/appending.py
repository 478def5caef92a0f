"""Claim a finished dataset for an append.

Nothing of an unfinished append is in the dataset. So any other append may take its place, and the result is that of
an unbroken run of the last command.
"""

from typing import NamedTuple, TypeVar

from lmshard.display.phrases import counted
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import Manifest, read_manifest, state_with_checksum
from lmshard.format.recipe import Recipe
from lmshard.jobs.ownership import OwnedFiles
from lmshard.jobs.request import Request, is_resumed_by, names_beyond
from lmshard.observer import Observer
from lmshard.options.commands import ShardingOptions
from lmshard.read.dataset import Dataset
from lmshard.runner.stages import conclusion_file
from lmshard.runner.workspace import WORK_FORMAT, JobRecord
from lmshard.storage import Location
from lmshard.version import __version__

R = TypeVar("R", bound=Recipe)


class Conflict(NamedTuple):
    """An option that was given, and that OUT does not share. Its values are in words."""

    flag: str
    stored: str
    given: str

    @classmethod
    def of(cls, flag: str, stored: object, given: object) -> "Conflict":
        return cls(flag, "not set" if stored is None else repr(stored), repr(given))

    @classmethod
    def of_switch(cls, name: str, given: bool) -> "Conflict":
        """For a switch that has a --no- flag too."""
        return cls(f"--{name}" if given else f"--no-{name}", "not in effect", "given")


def open_base(options: ShardingOptions, command: str) -> Dataset | None:
    """The dataset to add to. None means a plain run."""
    if not options.append or not options.out or not (options.target / layout.MANIFEST).exists():
        return None
    made_by = read_manifest(options.target)["options"].get("command")
    if made_by != command:
        raise LmshardError(f"{options.target} was made by `lmshard {made_by}`. Append with that, or choose another -o.")
    return Dataset(options.out)


def stored_recipe(shape: type[R], dataset: Dataset) -> R:
    stored = dataset.require_manifest("appending")["options"]
    recipe = shape.from_stored(stored)
    if unknown := recipe.differences(stored):
        raise LmshardError(
            f"{dataset.location} was made with the option {unknown[0].name!r}, which this lmshard does not know. "
            "Upgrade lmshard."
        )
    return recipe


def refuse_conflicts(out: Location, conflicts: list[Conflict]) -> None:
    if conflicts:
        listed = "; ".join(f"{flag} was {stored}, and is now {given}" for flag, stored, given in conflicts)
        flags = " and ".join(conflict.flag for conflict in conflicts)
        raise LmshardError(
            f"{out} was made with other options: {listed}. An append takes the options of the dataset: leave out "
            f"{flags}, or choose another -o."
        )


def is_unfinished_append(record: JobRecord | None, manifest: Manifest) -> bool:
    """Otherwise, a work folder beside a manifest is left over from a run that has finished."""
    return record is not None and record.base == manifest["checksum"]


def claim_append(
    out: Location, record: JobRecord | None, request: Request, successor: bool, observer: Observer
) -> JobRecord | Manifest:
    """The record to work under, or the manifest if there is nothing to add. Call with OUT locked."""
    assert request.base
    manifest = read_manifest(out)
    if manifest["checksum"] != request.base:
        if successor and state_with_checksum(manifest, request.base):  # Slurm ran the last job again
            return manifest
        raise LmshardError(f"Another run changed {out} while this one was being planned. Run the command again.")
    owned = OwnedFiles(out, manifest)
    if request.inputs:
        owned.refuse_strangers()
    if record and is_unfinished_append(record, manifest) and _goes_on(out, record, request, observer):
        owned.reserve()
        return record
    owned.discard_pending()
    if not request.inputs:
        return manifest
    owned.reserve()
    return JobRecord.fresh()


def can_reuse_tasks(out: Location, record: JobRecord, request: Request) -> bool:
    """Whether an unfinished run's folder serves a run on other inputs."""
    if request.reusable_until is None:
        return False
    return not conclusion_file(out / layout.WORK / record.run, request.reusable_until).exists()


def _goes_on(out: Location, record: JobRecord, request: Request, observer: Observer) -> bool:
    """Whether to keep the work of an unfinished append. The user hears of whatever is given up."""
    if dropped := names_beyond(record.inputs, request.inputs):
        observer.warn(
            f"Giving up an unfinished append: this command does not name {counted(len(dropped), 'file')} of it, such "
            f"as {dropped[0]}. {out} holds nothing of them, and they can be appended later."
        )
    if not request.inputs:
        return False
    if (record.version, record.work_format) != (__version__, WORK_FORMAT):
        cause = "another release of lmshard began it"
    elif record.may_have_lost_parts:
        cause = "it was killed on another machine, or before a reboot, so its files may not have reached the disk"
    elif is_resumed_by(record.options, record.inputs, request) or can_reuse_tasks(out, record, request):
        return True
    else:
        cause = "its input has changed since"
    if not dropped:
        observer.warn(f"Starting the unfinished append to {out} again: {cause}.")
    return False
