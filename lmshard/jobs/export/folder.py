"""The folder that an export goes to: what in it may be replaced, and how the new files get there.

An export leaves a list of its files with their checksums. Only a file that still matches that list is ever removed.
"""

import io
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, cast

import xxhash

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.writing import checksum
from lmshard.storage import Location

_WORK = f".{layout.WORK}"
_MOVING = "moving"  # in the work folder while the folder holds only some of the files
_MADE_BY_MKFS = "lost+found"  # which an empty mount point holds


class NewFiles:
    """The files of an export, while they are written."""

    def __init__(self, folder: Location, target: Location) -> None:
        self.folder = folder
        self.target = target  # where they will be
        self.checksums: dict[str, str] = {}

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        (self.folder / name).parent.make_folder()
        with (self.folder / name).writing() as file:
            hashing = _Hashing(file)
            yield cast(BinaryIO, hashing)
        self.checksums[name] = hashing.digest.hexdigest()

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)


class _Hashing(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self.digest.update(data)
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell()


@contextmanager
def exporting_to(target: Location, overwrite: bool) -> Iterator[NewFiles]:
    """The new files take the place of the old when the block ends. If it fails, the old stay."""
    if target.is_file():
        raise LmshardError(f"{target} is a file. Give -o a folder.")
    swaps_whole = _can_swap_whole(target)
    work = target.parent / f".{target.name}{_WORK}" if swaps_whole else target / _WORK
    was_cut_short = (target / _WORK / _MOVING).exists()
    old_files = _proven_files(target, overwrite or was_cut_short)
    work.make_folder()
    with ExitStack() as cleanup:
        cleanup.callback(work.remove_if_empty)
        cleanup.enter_context(work.locked())
        cleanup.callback(_remove_drafts, work)
        _remove_drafts(work)  # of an export that was killed
        new = NewFiles(work / "new", target)
        new.folder.make_folder()
        if swaps_whole and target.exists():
            new.folder.take_permissions_of(target)
        yield new
        (new.folder / layout.EXPORT_LISTING).write(json.dumps({"files": new.checksums}, indent=1).encode())
        if _versions(target) != old_files:
            raise LmshardError(f"Files in {target} changed during the export, so none was replaced. Export again.")
        if swaps_whole:
            _swap_folder(target, work)
        else:
            _swap_files(target, work, list(old_files), list(new.checksums))


def _can_swap_whole(target: Location) -> bool:
    if target.is_remote:
        return False
    return not target.exists() or (target.can_move() and _MADE_BY_MKFS not in target.names())


def _remove_drafts(work: Location) -> None:
    for name in ("new", "old"):
        (work / name).remove_tree()
    work.remove_unfinished()


def _versions(target: Location) -> dict[str, object]:
    names = sorted(set(target.names()) - {layout.EXPORT_LISTING, _WORK, _MADE_BY_MKFS})
    for folder in layout.EXPORT_FOLDERS:
        if folder in names and (target / folder).is_folder():
            names.remove(folder)
            names += sorted(f"{folder}/{name}" for name in (target / folder).names())
    infos = target.at_once(lambda name: (target / name).info(), names)
    return {name: info and info.version for name, info in zip(names, infos)}


def _proven_files(target: Location, overwrite: bool) -> dict[str, object]:
    """The folder's files and their versions, provided that an export wrote every one and they may be replaced."""
    versions = _versions(target)
    listed = _listed(target)
    for name in versions:
        if name in listed:
            continue
        if layout.is_export_file(name):
            raise LmshardError(
                f"{target} holds {name}, and no record that lmshard wrote it. Choose a new or empty folder for -o. If "
                "this is an export by an earlier lmshard, which kept no record, you can remove its files yourself."
            )
        raise LmshardError(f"{target} holds {name}, which no export wrote. Choose a new or empty folder for -o.")
    if versions and not overwrite:
        raise LmshardError(f"{target} holds an export already. Choose another -o, or pass --overwrite to replace it.")
    for name in versions:
        if not (target / name).is_file() or checksum(target / name) != listed[name]:
            raise LmshardError(f"{target / name} has changed since lmshard wrote it. Move it, or choose another -o.")
    return versions


def _listed(target: Location) -> dict[str, str]:
    try:
        return {**json.loads((target / layout.EXPORT_LISTING).read())["files"]}
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        return {}


def _swap_folder(target: Location, work: Location) -> None:
    _flush_folders(work / "new")
    if target.names():
        target.move_to(work / "old")
    (work / "new").move_to(target)
    target.parent.flush()


def _swap_files(target: Location, work: Location, old: list[str], new: list[str]) -> None:
    """For a folder that cannot be renamed. Old and new files are never there together, and each is always listed."""
    (work / _MOVING).write(b"")
    target.remove_files(old)
    for folder in layout.EXPORT_FOLDERS:
        (target / folder).remove_if_empty()
        if any(name.startswith(f"{folder}/") for name in new):
            (target / folder).make_folder()
    for names in ([layout.EXPORT_LISTING], new):
        target.at_once(lambda name: (work / "new" / name).move_to(target / name), names)
    _flush_folders(target)
    (work / _MOVING).remove()


def _flush_folders(root: Location) -> None:
    for name in set(root.names()) & set(layout.EXPORT_FOLDERS):
        (root / name).flush()
    root.flush()
