"""The files that a dataset was made of: which are still in place, and which of them an input resembles."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse

from lmshard.format.manifest import InputEntry
from lmshard.sources import identity
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_compressed, is_url
from lmshard.sources.raw import local_version
from lmshard.sources.twins import first_line, stored_sample

_MOST_OF_ONE_LIKENESS = 32  # the latest, so that daily parts of one name and size cost the same in every year

Likeness = tuple[Hashable, ...]


class HeldFiles:
    """A file is given by its place in the manifest. Pipes and empty files are left out."""

    def __init__(self, entries: list[InputEntry]) -> None:
        self._entries = entries
        self._by_size: dict[int | None, list[int]] = defaultdict(list)
        for place, entry in enumerate(entries):
            if entry["size"]:
                self._by_size[entry["size"]].append(place)
        self._samples: dict[int | None, dict[Hashable, list[int]]] = {}  # by size
        self._first_lines: dict[int, bytes | None] = {}

    def as_input(self, place: int) -> Input:
        entry = self._entries[place]
        name = entry["name"]
        return Input(name, entry["size"], entry["version"], location=name if is_url(name) else None)

    def is_in_place(self, place: int) -> bool:
        """Whether a local file is where it was, and as it was."""
        status, entry = self._statuses.get(place), self._entries[place]
        return status is not None and (status.st_size, local_version(status)) == (entry["size"], entry["version"])

    def linked_to(self, item: Input) -> int | None:
        return self._by_identity.get(item.identity)

    def original_of(self, item: Input) -> int | None:
        """A file in place with the same bytes. Samples come first, since a corpus may be cut into files of one size."""
        if is_url(item.name):
            return None
        if item.size not in self._samples:
            by_sample = self._samples[item.size] = defaultdict(list)
            for place in filter(self.is_in_place, self._by_size.get(item.size, [])):
                by_sample[stored_sample(self.as_input(place))].append(place)
        if not self._samples[item.size]:
            return None
        for place in self._samples[item.size].get(stored_sample(item), []):
            if filecmp.cmp(self._entries[place]["name"], item.name, shallow=False):
                return place
        return None

    def resembling(self, item: Input, named: Collection[int]) -> list[int]:
        """Those that the input may be, or have been, the likeliest first. The `named` have not moved."""
        alike = [place for likeness in _likenesses(item) for place in self._away.get(likeness, [])]
        alike = [place for place in alike if place not in named or self._entries[place]["size"] == item.size]
        if is_url(item.name):
            alike += self._in_place.get(("size", item.size), [])
        else:
            alike += self._namesakes_in_place(item)
        return list(dict.fromkeys(alike))

    def another_of_size(self, size: int | None, compared: Collection[int]) -> int | None:
        """A file of this size that is not in place, beyond those that were compared."""
        return next((place for place in self._away_by_size.get(size, []) if place not in compared), None)

    def _namesakes_in_place(self, item: Input) -> list[int]:
        """Their own first lines rule most out, with no shard read."""
        namesakes = [place for likeness in _name_likenesses(item) for place in self._in_place.get(likeness, [])]
        if not namesakes:
            return []
        for place in set(namesakes) - self._first_lines.keys():
            self._first_lines[place] = first_line(self.as_input(place))
        line = first_line(item)
        return [place for place in namesakes if self._first_lines[place] == line]

    @cached_property
    def _statuses(self) -> dict[int, os.stat_result]:
        """Of the local files that still exist."""
        found = {}
        for place, entry in enumerate(self._entries):
            if entry["size"] and not is_url(entry["name"]):
                with suppress(OSError):
                    found[place] = os.stat(entry["name"])
        return found

    @cached_property
    def _by_identity(self) -> dict[str, int]:
        entries = self._entries
        return {identity.of_local(entries[place]["name"], status): place for place, status in self._statuses.items()}

    @cached_property
    def _away_by_size(self) -> dict[int | None, list[int]]:
        return {size: list(filterfalse(self.is_in_place, places)) for size, places in self._by_size.items()}

    @cached_property
    def _away(self) -> dict[Likeness, list[int]]:
        """Files that are gone, changed or remote."""
        return self._latest_by_likeness(in_place=False)

    @cached_property
    def _in_place(self) -> dict[Likeness, list[int]]:
        return self._latest_by_likeness(in_place=True)

    def _latest_by_likeness(self, in_place: bool) -> dict[Likeness, list[int]]:
        found: dict[Likeness, list[int]] = defaultdict(list)
        for place in reversed(range(len(self._entries))):
            if self._entries[place]["size"] and self.is_in_place(place) == in_place:
                for likeness in _likenesses(self.as_input(place)):
                    if len(found[likeness]) < _MOST_OF_ONE_LIKENESS:
                        found[likeness].append(place)
        return found


def _likenesses(item: Input) -> list[Likeness]:
    """What a file may keep when it is moved, copied or compressed, the most telling first."""
    path, folder_and_name, name = _name_likenesses(item)
    size = ("size", item.size)
    return [path, folder_and_name, (size, "version", item.version), (size, name), size, name]


def _name_likenesses(item: Input) -> list[Likeness]:
    path = item.name.rpartition(".")[0] if is_compressed(item.name) else item.name
    folder, name = os.path.split(path)
    return [("path", path), ("folder and name", os.path.basename(folder), name), ("name", name)]
