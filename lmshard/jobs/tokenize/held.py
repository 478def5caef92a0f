"""Which inputs a dataset holds already, under whatever name.

A manifest keeps each input's name, size and version, and no hash of its content. So an input is known for certain by
its name, by a link, or by comparing it with an original that is still in place. The rest are guesses, and warned of.
"""

import filecmp
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from lmshard.display.phrases import counted
from lmshard.errors import LmshardError
from lmshard.format.manifest import InputEntry
from lmshard.sources import identity
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_url
from lmshard.sources.raw import local_version
from lmshard.sources.twins import find_twins, stored_sample

_HUB_REVISION = re.compile(r"@(refs/(convert|pr)/)?[^/#]+")
_FILE_COUNT = re.compile(r"-of-\d+")  # in a hub file's name, which changes when its split grows


class _Match(NamedTuple):
    place: int  # in the manifest's inputs
    evidence: str = ""  # what the two have in common, where the user should hear of it


class HeldInputs:
    def __init__(self, dataset: str, entries: list[InputEntry], warn: Callable[[str], None]) -> None:
        self._dataset = dataset
        self._entries = entries
        self._warn = warn
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_size: dict[int | None, list[int]] = defaultdict(list)
        self._samples: dict[int | None, dict[Hashable, list[int]]] = {}  # by size
        for place, entry in enumerate(entries):
            was_a_pipe = entry["size"] is None and not is_url(entry["name"])
            if was_a_pipe or entry["size"] == 0:  # an empty file gave nothing, so it is new once it has been filled
                continue
            self._by_name[_lasting_name(entry["name"])].append(place)
            if entry["size"]:
                self._by_size[entry["size"]].append(place)

    def places(self, items: list[Input]) -> list[int | None]:
        """Each input's place in the manifest, or None if it is new. Refuses one that is held and has changed."""
        matches = [self._match_by_name(item) for item in items]
        named = {match.place for match in matches if match}
        matches = [match or self._match_elsewhere(item, named) for item, match in zip(items, matches)]
        held = [(item, match) for item, match in zip(items, matches) if match]
        new = [item for item, match in zip(items, matches) if not match]
        self._refuse_changed_in_moved_folders(held, new)
        self._warn_of_evidence(held)
        self._warn_of_look_alikes(new)
        return [match.place if match else None for match in matches]

    def _match_by_name(self, item: Input) -> _Match | None:
        if item.pipe:
            return None
        now = identity.entry_of(item)
        places = self._by_name.get(_lasting_name(item.name), [])
        # The first release stored no query, so its entries stand for any.
        places = [place for place in places if self._entries[place].get("query", item.query) == item.query]
        for place in places:
            if identity.is_same(self._entries[place], now):
                return _Match(place)
        for place in places:
            entry = self._entries[place]
            is_at_another_commit = item.name != entry["name"]
            if is_at_another_commit and item.size == entry["size"] and item.size:
                return _Match(place, "path and size, at another commit")
        if places:
            raise self._changed(item, places[0])
        return None

    def _match_elsewhere(self, item: Input, named: set[int]) -> _Match | None:
        """`named` are the entries that this command has under their own names, and that therefore have not moved."""
        if item.pipe or not item.size:
            return None
        if (linked := self._by_identity.get(item.identity)) is not None:
            if not self._is_in_place(linked):
                raise self._changed(item, linked)
            return _Match(linked)
        is_local = not is_url(item.name)
        if is_local and (original := self._original_of(item)) is not None:
            return _Match(original, "bytes")
        for place in self._by_size.get(item.size, []):
            entry = self._entries[place]
            was_compared = is_local and self._is_in_place(place)
            if was_compared or place in named:
                continue
            same_query = entry.get("query", "") == (item.query or "")
            if same_query and os.path.basename(entry["name"]) == os.path.basename(item.name):
                return _Match(place, "file name and size")
            if is_local and entry["version"] == item.version:
                return _Match(place, "size and time")
        return None

    @cached_property
    def _statuses(self) -> dict[int, os.stat_result]:
        """Of the local files that still exist."""
        found = {}
        for places in self._by_size.values():
            for place in places:
                name = self._entries[place]["name"]
                if not is_url(name):
                    with suppress(OSError):
                        found[place] = os.stat(name)
        return found

    @cached_property
    def _by_identity(self) -> dict[str, int]:
        entries = self._entries
        return {identity.of_local(entries[place]["name"], status): place for place, status in self._statuses.items()}

    def _is_in_place(self, place: int) -> bool:
        """Whether the file is where it was, and as it was."""
        status, entry = self._statuses.get(place), self._entries[place]
        return status is not None and (status.st_size, local_version(status)) == (entry["size"], entry["version"])

    def _original_of(self, item: Input) -> int | None:
        """A held file with the same bytes. Samples come first, since a corpus may be cut into files of one size."""
        if item.size not in self._samples:
            by_sample = self._samples[item.size] = defaultdict(list)
            for place in filter(self._is_in_place, self._by_size.get(item.size, [])):
                by_sample[stored_sample(_as_input(self._entries[place]))].append(place)
        if not self._samples[item.size]:
            return None
        for place in self._samples[item.size].get(stored_sample(item), []):
            if filecmp.cmp(self._entries[place]["name"], item.name, shallow=False):
                return place
        return None

    def _refuse_changed_in_moved_folders(self, held: list[tuple[Input, _Match]], new: list[Input]) -> None:
        """Where a folder's other files have followed it, one that is not recognized has changed."""
        origins = defaultdict(set)
        for item, match in held:
            folder, name = os.path.split(item.name)
            old_folder, old_name = os.path.split(self._entries[match.place]["name"])
            if name == old_name and folder != old_folder:
                origins[folder].add(old_folder)
        for item in new:
            folder, name = os.path.split(item.name)
            for old_folder in sorted(origins.get(folder, ())):
                if places := self._by_name.get(_lasting_name(f"{old_folder}/{name}")):
                    raise self._changed(item, places[0])

    def _changed(self, item: Input, place: int) -> LmshardError:
        entry = self._entries[place]
        held_as = "" if entry["name"] == item.name else f" as {entry['name']}"
        remedy = (
            "Leave it out of the inputs, and put any new records in a file of another name. To take the change in, "
            "build the dataset again, with --overwrite in place of --append."
        )
        if entry["size"] != item.size and entry["size"] and item.size is not None:
            change = f"it had {entry['size']:,} bytes, and has {item.size:,}"
        elif entry["name"] == item.name and (time := re.fullmatch(r"mtime (\d+)(\d{9})", entry["version"])):
            change = "it has the same size, and another time"
            touch = f"touch -m -d @{time[1]}.{time[2]} {shlex.quote(item.name)}"
            remedy = f"{remedy} If only its time has changed, set that back with `{touch}`."
        else:
            change = "it is of another version"
        return LmshardError(f"{item.name} has changed since {self._dataset} took it{held_as}: {change}. {remedy}")

    def _warn_of_evidence(self, held: list[tuple[Input, _Match]]) -> None:
        by_evidence = defaultdict(list)
        for item, match in held:
            if match.evidence:
                by_evidence[match.evidence].append((item.name, self._entries[match.place]["name"]))
        for evidence, pairs in by_evidence.items():
            name, held_name = pairs[0]
            remedy = "" if evidence == "bytes" else " If that is other data, append a copy of it under another name."
            self._warn(
                f"Leaving out {counted(len(pairs), 'file')} that {self._dataset} holds under another name: {name} and "
                f"{held_name} have the same {evidence}.{remedy}"
            )

    def _warn_of_look_alikes(self, new: list[Input]) -> None:
        if pipes := [item.name for item in new if item.pipe]:
            self._warn(f"{pipes[0]} is a pipe, so it is added whether or not {self._dataset} holds its records.")
        files = [item for item in new if item.size]
        if not files:
            return
        held = [_as_input(self._entries[place]) for places in self._by_size.values() for place in places]
        held_names = {item.name for item in held}
        new_names = {item.name for item in files}
        alike = {
            twin: original
            for original, twin in find_twins([*held, *files])
            if original in held_names and twin in new_names
        }
        for item in files:
            for place in self._by_size.get(item.size, []):
                if is_url(item.name) or not self._is_in_place(place):  # or else their bytes were seen to differ
                    alike.setdefault(item.name, self._entries[place]["name"])
                    break
        if alike:
            name, original = next(iter(alike.items()))
            self._warn(
                f"Adding {counted(len(alike), 'file')} that may repeat data that {self._dataset} holds, such as "
                f"{name}, which resembles {original} in its name, size or start."
            )


def _lasting_name(name: str) -> str:
    """A hub file's name is the same at every commit."""
    if not name.startswith("hf://") or name.startswith("hf://buckets/"):
        return name
    return _FILE_COUNT.sub("", _HUB_REVISION.sub("", name, count=1))


def _as_input(entry: InputEntry) -> Input:
    name = entry["name"]
    return Input(name, entry["size"], entry["version"], location=name if is_url(name) else None)
