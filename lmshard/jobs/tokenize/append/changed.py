"""The refusal of inputs that have changed since the dataset took them."""

import os
import shlex
import sys
from typing import NamedTuple

from lmshard.display.phrases import counted
from lmshard.errors import LmshardError
from lmshard.format.manifest import InputEntry
from lmshard.sources.identity import time_of_version
from lmshard.sources.inputs import Input

# Never --overwrite: the command may name only the new files, and the old ones may be gone.
REBUILD = "tokenize all the dataset's inputs, old and new, into another -o"
_RESTORE_TIMES = "lmshard.jobs.tokenize.append.restore_times"


class Change(NamedTuple):
    item: Input
    entry: InputEntry
    by_records: bool = False  # seen in its records, and not only in its size or version

    @property
    def may_be_of_time_alone(self) -> bool:
        has_time = time_of_version(self.entry["version"]) is not None
        return has_time and self.entry["size"] == self.item.size and not self.by_records


def refusal_of(changes: list[Change], dataset: str) -> LmshardError:
    """One message for them all. Its example is one that a new time does not explain, if there is any."""
    first = min(changes, key=lambda change: change.may_be_of_time_alone)
    held_as = "" if first.entry["name"] == first.item.name else f" as {first.entry['name']}"
    sentences = [f"{first.item.name} has changed since {dataset} took it{held_as}: {_what_changed(first)}."]
    if len(changes) == 1:
        sentences.append("Leave it out of the inputs, and put any new records in a file of another name.")
    else:
        sentences.append(
            f"In all, {len(changes):,} files have changed. Name only the new files, and put any new records of the "
            "others in a file of another name."
        )
    sentences.append(f"To take a change in, {REBUILD}.")
    if touched := [change.entry for change in changes if change.may_be_of_time_alone]:
        sentences.append(_how_to_restore_times(touched, dataset))
    return LmshardError(" ".join(sentences))


def _what_changed(change: Change) -> str:
    before, now = change.entry["size"], change.item.size
    if change.by_records:
        return "it has first records in common with that file, and not the same content"
    if before != now and before and now is not None:
        return f"it had {before:,} bytes, and has {now:,}"
    if change.may_be_of_time_alone:
        return "it has the same size, and another time"
    return "it is of another version"


def _how_to_restore_times(entries: list[InputEntry], dataset: str) -> str:
    if len(entries) == 1:
        seconds, nanoseconds = divmod(time_of_version(entries[0]["version"]) or 0, 10**9)
        touch = f"touch -m -d @{seconds}.{nanoseconds:09} {shlex.quote(entries[0]['name'])}"
        return f"If only the time of {entries[0]['name']} has changed, set that back with `{touch}`."
    folder = os.path.commonpath([entry["name"] for entry in entries])
    command = shlex.join([sys.executable, "-m", _RESTORE_TIMES, dataset, folder])
    return (
        f"{counted(len(entries), 'file')} have the same size and another time, as after cp or rsync without -t. If "
        f"none was edited, set all their times back with `{command}`."
    )
