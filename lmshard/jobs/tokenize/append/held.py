"""Which inputs a dataset holds already, under whatever name.

A manifest keeps each input's name, size and version, and no hash of its content. So an input is known by its name, by
a link, by the bytes of an original that is still in place, or by the documents that the dataset has of a file that it
resembles. Only where none of those can be found is anything guessed, and that is warned of.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from lmshard.display.phrases import counted
from lmshard.format.manifest import InputEntry
from lmshard.jobs.tokenize.append.changed import Change, refusal_of
from lmshard.jobs.tokenize.append.held_files import HeldFiles
from lmshard.jobs.tokenize.append.same_records import Likeness
from lmshard.sources import identity
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_url
from lmshard.sources.twins import find_twins

_HUB_REVISION = re.compile(r"@(refs/(convert|pr)/)?[^/#]+")
_FILE_COUNT = re.compile(r"-of-\d+")  # in a hub file's name, which changes when its split grows

Compare = Callable[[Input, list[int]], dict[int, Likeness]]  # an input with the held files at these places


class _Match(NamedTuple):
    place: int  # in the manifest's inputs
    evidence: str = ""  # what the two have in common, where the user should hear of it
    is_guess: bool = False
    change: Change | None = None


class HeldInputs:
    def __init__(self, dataset: str, entries: list[InputEntry], compare: Compare, warn: Callable[[str], None]) -> None:
        self._dataset = dataset
        self._entries = entries
        self._compare = compare
        self._warn = warn
        self._files = HeldFiles(entries)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for place, entry in enumerate(entries):
            was_a_pipe = entry["size"] is None and not is_url(entry["name"])
            if not was_a_pipe and entry["size"] != 0:  # an empty file gave nothing, so it is new once it is filled
                self._by_name[_lasting_name(entry["name"])].append(place)
        self._differs_from: dict[str, set[str]] = {}  # for a new input, the held files that it was seen not to be
        self._may_repeat: dict[str, str] = {}  # for a new input, a held file that it could not be compared with

    def places(self, items: list[Input]) -> list[int | None]:
        """Each input's place in the manifest, or None if it is new. Refuses those that are held and have changed."""
        matches = [self._match_by_name(item) for item in items]
        named = {match.place for match in matches if match}
        matches = [match or self._match_elsewhere(item, named) for item, match in zip(items, matches)]
        if changes := [match.change for match in matches if match and match.change]:
            raise refusal_of(changes, self._dataset)
        self._warn_of_evidence([(item, match) for item, match in zip(items, matches) if match])
        self._warn_of_look_alikes([item for item, match in zip(items, matches) if not match])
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
                return _Match(place, "path and size, at another commit", is_guess=True)
        return self._changed(item, places[0]) if places else None

    def _match_elsewhere(self, item: Input, named: set[int]) -> _Match | None:
        """`named` are the entries that this command has under their own names, and that therefore have not moved."""
        if item.pipe or not item.size:
            return None
        if (linked := self._files.linked_to(item)) is not None:
            return _Match(linked) if self._files.is_in_place(linked) else self._changed(item, linked)
        if (original := self._files.original_of(item)) is not None:
            return _Match(original, "bytes")
        alike = self._files.resembling(item, named)
        if not alike:
            return None
        likenesses = self._compare(item, alike)
        match = self._match_by_records(item, likenesses) or self._guess(item, likenesses, named)
        if not match:
            self._note_new(item, likenesses)
        return match

    def _match_by_records(self, item: Input, likenesses: dict[int, Likeness]) -> _Match | None:
        for place, likeness in likenesses.items():
            if likeness is Likeness.SAME and not self._has_other_bytes(item, place):
                return _Match(place, "records, to judge by a sample")
        for place, likeness in likenesses.items():
            if likeness in (Likeness.SAME, Likeness.CHANGED):
                return self._changed(item, place, by_records=True)
        return None

    def _has_other_bytes(self, item: Input, place: int) -> bool:
        """Whether the two were compared whole, which counts for more than a sample."""
        return not is_url(item.name) and self._files.is_in_place(place) and self._entries[place]["size"] == item.size

    def _guess(self, item: Input, likenesses: dict[int, Likeness], named: set[int]) -> _Match | None:
        for place, likeness in likenesses.items():
            entry = self._entries[place]
            if likeness is not Likeness.UNKNOWN or entry["size"] != item.size:
                continue
            if place in named or self._has_other_bytes(item, place):
                continue
            same_query = entry.get("query", "") == (item.query or "")
            if same_query and os.path.basename(entry["name"]) == os.path.basename(item.name):
                return _Match(place, "file name and size", is_guess=True)
            if not is_url(item.name) and entry["version"] == item.version:
                return _Match(place, "size and time", is_guess=True)
        return None

    def _changed(self, item: Input, place: int, by_records: bool = False) -> _Match:
        return _Match(place, change=Change(item, self._entries[place], by_records))

    def _note_new(self, item: Input, likenesses: dict[int, Likeness]) -> None:
        different = {place for place, likeness in likenesses.items() if likeness is Likeness.DIFFERENT}
        self._differs_from[item.name] = {self._entries[place]["name"] for place in different}
        unsettled = [place for place in likenesses if place not in different]
        if not unsettled and (other := self._files.another_of_size(item.size, different)) is not None:
            unsettled = [other]
        if unsettled:
            self._may_repeat[item.name] = self._entries[unsettled[0]]["name"]

    def _warn_of_evidence(self, held: list[tuple[Input, _Match]]) -> None:
        by_evidence = defaultdict(list)
        for item, match in held:
            if match.evidence:
                by_evidence[match.evidence].append((item, match))
        for evidence, pairs in by_evidence.items():
            item, match = pairs[0]
            remedy = " If that is other data, append a copy of it under another name." if match.is_guess else ""
            self._warn(
                f"Leaving out {counted(len(pairs), 'file')} that {self._dataset} holds under another name: "
                f"{item.name} and {self._entries[match.place]['name']} have the same {evidence}.{remedy}"
            )

    def _warn_of_look_alikes(self, new: list[Input]) -> None:
        if pipes := [item.name for item in new if item.pipe]:
            self._warn(f"{pipes[0]} is a pipe, so it is added whether or not {self._dataset} holds its records.")
        files = [item for item in new if item.size]
        if not files:
            return
        held = [self._files.as_input(place) for place, entry in enumerate(self._entries) if entry["size"]]
        held_names = {item.name for item in held}
        new_names = {item.name for item in files}
        alike = dict(self._may_repeat)
        for original, twin in find_twins([*held, *files]):
            if original in held_names and twin in new_names and original not in self._differs_from.get(twin, ()):
                alike[twin] = original
        if alike:
            name, original = next(iter(alike.items()))
            self._warn(
                f"Adding {counted(len(alike), 'file')} that may repeat data that {self._dataset} holds, such as "
                f"{name}, which resembles {original} in its name, size or start. Their records were not compared."
            )


def _lasting_name(name: str) -> str:
    """A hub file's name is the same at every commit."""
    if not name.startswith("hf://") or name.startswith("hf://buckets/"):
        return name
    return _FILE_COUNT.sub("", _HUB_REVISION.sub("", name, count=1))
