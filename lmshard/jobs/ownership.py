"""Which files in OUT are lmshard's. No other is ever removed or replaced, whatever its name.

A finished dataset's files are those that its manifest lists. During a run or an append, a list in the work folder
names each file before it appears in OUT.
"""

import json
import re
import uuid
from collections.abc import Iterable

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import Manifest
from lmshard.format.writing import checksum
from lmshard.runner.executors.slurm.rounds import private_folder
from lmshard.runner.workspace import RECORD, RUN_NAME
from lmshard.sources.names import is_url
from lmshard.storage import Location, locate

_LIST = "owned.json"
_SHARD_FOLDERS = (layout.SHARDS, layout.INDEX, layout.MASKS)
_SINGLE_FILES = (layout.MANIFEST, layout.TOKENIZER, layout.CHAT_TEMPLATES)
_DISCARDED = re.compile(r"[0-9a-f]{32}")


class OwnedFiles:
    """Names are relative to OUT."""

    def __init__(self, out: Location, manifest: Manifest | None = None) -> None:
        self._out = out
        self._work = out / layout.WORK
        self._checksums = manifest["files"] if manifest else {}
        self._listed = _listed_in(manifest) if manifest else set()
        try:
            self._names = self._listed | set(json.loads((self._work / _LIST).read()))
        except (FileNotFoundError, NotADirectoryError):
            self._names = set(self._listed)
            if not manifest and (self._work / RECORD).is_file():
                # The first release kept no list, and refused strangers at its start.
                self._names = set(filter(_is_named_like_ours, self._present()))

    @property
    def pending(self) -> set[str]:
        """The files of an unfinished append. Not all need exist yet."""
        return self._names - self._listed

    def refuse_strangers(self) -> None:
        """Those that lie where a dataset's files go."""
        for name in self._present():
            if name not in self._names:
                raise LmshardError(
                    f"{self._out / name} is in the way, and no manifest or run there lists it as lmshard's. Move it, "
                    "or choose another -o."
                )

    def refuse_edited(self) -> None:
        """Of the small files, which a user may well open and add to."""
        for name, expected in self._checksums.items():
            file = self._out / name
            if file.is_file() and checksum(file) != expected:
                raise LmshardError(f"{file} has changed since lmshard wrote it. Move it, or choose another -o.")

    def refuse_as_inputs(self, inputs: Iterable[str]) -> None:
        """`inputs` are the names of the files that the run will read."""
        if not self._names:
            return
        folder = f"{self._out.resolved()}/"
        for name in inputs:
            address = name if is_url(name) else str(locate(name).resolved())
            if address.removeprefix(folder) in self._names:
                raise LmshardError(
                    f"The input {name} would be replaced by this run. Copy it out, or choose another -o."
                )

    def reserve(self, names: Iterable[str] = ()) -> None:
        """Call before any of these files appears."""
        self.refuse_strangers()
        self._names.update(names)
        self._work.make_folder()
        (self._work / _LIST).write(json.dumps(sorted(self._names)).encode())

    def withdraw(self, name: str) -> None:
        if name in self._names:
            (self._out / name).remove()
            self._names.remove(name)
            self.reserve()

    def discard(self) -> None:
        """Remove the dataset or run. If this is killed, the list says which of the files that are left are ours."""
        self.reserve()
        (self._work / RECORD).remove()
        (self._out / layout.MANIFEST).remove()
        self._out.remove_files(self._single_files())
        for folder in _SHARD_FOLDERS:
            if self._out.is_remote:
                names = (name.partition("/") for name in self._names)
                (self._out / folder).remove_files(file for its_folder, _, file in names if its_folder == folder)
            elif (self._out / folder).is_folder():  # at once, so that no trainer finds half of it
                (self._out / folder).move_to(self._work / uuid.uuid4().hex)
        (self._out / layout.TOKENIZER).parent.remove_if_empty()
        self._names.clear()
        self.reserve()
        _remove_runs(self._work)

    def discard_pending(self) -> None:
        """Remove the work folder, and what an unfinished append has put beside the manifest's files."""
        (self._work / RECORD).remove()
        pending = self.pending.intersection(self._present())
        self._out.remove_files(sorted(pending, reverse=True))  # the last shard first, so that no gap opens
        for folder in {name.rpartition("/")[0] for name in pending}:  # or a power cut could bring them back, unlisted
            (self._out / folder).flush()
        self._names = set(self._listed)
        remove_work(self._out)

    def _single_files(self) -> list[str]:
        return [*_SINGLE_FILES, *sorted(filter(layout.is_bad_records_file, self._out.names()))]

    def _present(self) -> list[str]:
        top = set(self._out.names())
        singles = [name for name in self._single_files() if name.partition("/")[0] in top]
        folders = [folder for folder in (*_SHARD_FOLDERS, "tokenizer") if folder in top]
        names = [name for name in singles if (self._out / name).exists()]
        names += [name for name in folders if (self._out / name).is_file()]
        for folder in (folder for folder in folders if folder in _SHARD_FOLDERS):
            names += [f"{folder}/{name}" for name in sorted((self._out / folder).names())]
        return names


def remove_work(out: Location) -> None:
    """Call when the manifest is in place. What a straggler on another node then leaves, the next run removes."""
    work = out / layout.WORK
    (work / RECORD).remove()
    (work / _LIST).remove()
    _remove_runs(work)
    work.remove_unfinished()
    work.remove_if_empty()


def _remove_runs(work: Location) -> None:
    for name in work.names():
        if RUN_NAME.fullmatch(name) or _DISCARDED.fullmatch(name):
            (work / name).remove_tree()
            if work.is_remote:
                private_folder(work / name).remove_tree()


def _listed_in(manifest: Manifest) -> set[str]:
    folders = layout.shard_folders(manifest["kind"])
    shards = {layout.shard_file(folder, s["number"], s["tokens"]) for s in manifest["shards"] for folder in folders}
    return {layout.MANIFEST, *manifest["files"], *shards}


def _is_named_like_ours(name: str) -> bool:
    folder, _, file = name.partition("/")
    is_shard_file = folder in _SHARD_FOLDERS and layout.is_shard_file(folder, file)
    return is_shard_file or name in (*_SINGLE_FILES, layout.BAD_RECORDS)
