"""Write a dataset's files, or add to them, by the protocol of `output.py`.

A job's tasks stage their shards with `write_shard`, and the job ends with `commit`, `commit_append` or `commit_fields`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.columns import Types, fields_file, fields_files, is_fields_file
from lmshard.format.layout import Array
from lmshard.format.manifest import (
    Contents,
    Earlier,
    Manifest,
    ShardEntry,
    format_version_of,
    history,
    manifest_checksum,
    manifest_text,
    shards_fingerprint,
)
from lmshard.format.writing import Digests, checksum, write_array
from lmshard.inputs.input import is_url
from lmshard.jobs.output import Checksums, Output
from lmshard.runner.workspace import FINISHED, RECORD, JobRecord, Workspace
from lmshard.storage import Location, locate
from lmshard.version import __version__

_SHARD_FOLDERS = (layout.SHARDS, layout.INDEX, layout.MASKS)
_SINGLE_FILES = (layout.MANIFEST, layout.TOKENIZER, layout.CHAT_TEMPLATES)


class DatasetOutput(Output):
    """A dataset's files. The user may keep others beside them."""

    whole_folders = _SHARD_FOLDERS

    def __init__(self, out: Location, manifest: Manifest | None = None) -> None:
        """Once a run has begun, the journal names every file, and the `manifest` is not needed."""
        super().__init__(out, root=out, home=out, listing=layout.MANIFEST)
        self._manifest = manifest

    def listed(self) -> Checksums:
        """Only the small files, which a user may well edit, are worth reading for their checksums."""
        if not (manifest := self._manifest):
            return {}
        folders = layout.shard_folders(manifest["kind"])
        shards = (layout.shard_file(folder, s["number"], s["tokens"]) for s in manifest["shards"] for folder in folders)
        fields = fields_files(manifest["files"]).values()
        return {layout.MANIFEST: None, **manifest["files"], **dict.fromkeys([*fields, *shards])}

    def present(self) -> list[str]:
        out = self.root
        top = set(out.names())
        singles = [*_SINGLE_FILES, *sorted(filter(layout.is_bad_records_file, top))]
        folders = [folder for folder in (*_SHARD_FOLDERS, "tokenizer") if folder in top]
        names = [name for name in singles if name.partition("/")[0] in top and (out / name).exists()]
        names += [name for name in folders if (out / name).is_file()]
        for folder in (folder for folder in folders if folder in _SHARD_FOLDERS):
            names += [f"{folder}/{name}" for name in sorted((out / folder).names())]
        if layout.FIELDS in top:
            names += sorted(
                filter(is_fields_file, (f"{layout.FIELDS}/{name}" for name in (out / layout.FIELDS).names()))
            )
        return names

    @property
    def pending(self) -> set[str]:
        """The files of an unfinished append. Not all need exist yet."""
        return self.journal().keys() - self.listed().keys()

    def discard_pending(self) -> None:
        """Remove the work folder, and what an unfinished append has put beside the manifest's files."""
        (self.work / RECORD).remove()
        pending = self.pending.intersection(self.present())
        self.remove_files(sorted(pending, reverse=True))  # the last shard first, so that no gap opens
        self.clean_up()

    def refuse_as_inputs(self, inputs: Iterable[str]) -> None:
        """`inputs` are the names of the files that the run will read."""
        if not (owned := self.owned()):
            return
        folder = f"{self.root.resolved()}/"
        for name in inputs:
            address = name if is_url(name) else str(locate(name).resolved())
            if address.removeprefix(folder) in owned:
                raise LmshardError(
                    f"The input {name} would be replaced by this run. Copy it out, or choose another -o."
                )

    def publish(self, workspace: Workspace, name: str, chunks: Iterable[bytes]) -> None:
        """Write a file ahead of the commit, for the user to read even if the run stops."""
        self.reserve({name: None})
        self._write_whole(workspace, name, chunks)

    def withdraw(self, name: str) -> None:
        """Remove a file that an earlier attempt published."""
        journal = dict(self.journal())
        if name in journal:
            (self.root / name).remove()
            del journal[name]
            self._write_journal(journal)


def is_unfinished_append(record: JobRecord | None, manifest: Manifest) -> bool:
    """Otherwise, a work folder beside a manifest is left over from a run that has finished."""
    return record is not None and record.base == manifest["checksum"]


# Stage each shard's files, and commit them as a dataset or as an addition to one.


class Written(Struct, array_like=True, gc=False):
    """A shard that has no number yet: some tasks may turn out to write none."""

    task: int  # 0 is validation
    tokens: int
    padding: int
    trained: int
    documents: int
    checksums: dict[str, str]
    probes: dict[str, str]
    unknown_tokens: int = 0
    fields: str | None = None  # the checksum of their file


def finished_file(work: Location, folder: str, task: int) -> Location:
    return work / FINISHED / f"{folder}-{task}"


class Chunked(NamedTuple):
    """An array that is never in memory whole."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: Iterable[Array]  # flat


def write_shard(work: Location, task: int, tokens: Chunked, index: Chunked, masks: Iterable[Array] | None) -> Written:
    totals = {layout.INDEX: 0, layout.MASKS: 0}

    def write(folder: str, array: Chunked, count: Callable[[Array], Any]) -> Digests:
        def counted() -> Iterator[Array]:
            for chunk in array.chunks:
                totals[folder] += int(count(chunk))
                yield chunk

        return write_array(finished_file(work, folder, task), array.dtype, array.shape, counted())

    digests = {
        layout.SHARDS: write_array(finished_file(work, layout.SHARDS, task), *tokens),
        layout.INDEX: write(layout.INDEX, index, lambda entries: (entries["end"] - entries["start"]).sum()),
    }
    if masks is not None:
        digests[layout.MASKS] = write(layout.MASKS, Chunked(np.dtype(bool), tokens.shape, masks), np.count_nonzero)
    checksums = {folder: its.checksum for folder, its in digests.items()}
    # An index needs no probe: the reader checks each entry that it uses.
    probes = {folder: its.probe for folder, its in digests.items() if folder != layout.INDEX}
    size, real = math.prod(tokens.shape), totals[layout.INDEX]
    trained = real if masks is None else totals[layout.MASKS]
    return Written(task, size, size - real, trained, index.shape[0], checksums, probes)


def commit(
    out: Location, workspace: Workspace, contents: Contents, shards: list[Written], files: dict[str, bytes]
) -> Manifest:
    """Make a dataset of the shards and these small `files`."""
    return _commit_dataset(out, workspace, None, contents, shards, files)


def commit_append(
    out: Location, workspace: Workspace, old: Manifest, contents: Contents, shards: list[Written]
) -> Manifest:
    """`contents` are of the whole dataset. Until the manifest is replaced, readers pass over the new files."""
    return _commit_dataset(out, workspace, old, contents, shards, files={})


def commit_fields(
    out: Location, workspace: Workspace, old: Manifest, types: Types, written: dict[int, str]
) -> Manifest:
    """Give a dataset new files of fields, whose checksums `written` has by shard, and remove its old ones."""
    earlier = history(old)
    names = {shard: fields_file(shard, version=len(earlier)) for shard in written}
    staged = {name: finished_file(workspace.folder, layout.FIELDS, shard) for shard, name in names.items()}
    superseded = list(fields_files(old["files"]).values())
    checksums = {name: found for name, found in old["files"].items() if not is_fields_file(name)}
    checksums |= {name: written[shard] for shard, name in names.items()}
    contents = cast(Contents, {key: value for key, value in old.items() if key in Contents.__annotations__})
    manifest = _manifest_of({**contents, "fields": types}, checksums, old["shards"], earlier)
    DatasetOutput(out, old).commit(workspace, staged, checksums, manifest_text(manifest).encode(), superseded)
    return manifest


def _commit_dataset(
    out: Location,
    workspace: Workspace,
    old: Manifest | None,
    contents: Contents,
    shards: list[Written],
    files: dict[str, bytes],
) -> Manifest:
    first_number = old["shards"][-1]["number"] + 1 if old else min(shards[0].task, 1)
    entries = list(old["shards"]) if old else []
    entries += [_entry(number, shard) for number, shard in enumerate(shards, first_number)]
    _require_balance(contents, entries)
    earlier = history(old) if old else []

    staged = {}
    checksums = dict(old["files"]) if old else {}
    for number, (name, data) in enumerate(files.items()):
        staged[name] = workspace.finished / f"file-{number}"
        staged[name].write(data)
        checksums[name] = xxhash.xxh3_128_hexdigest(data)
    bad_records = layout.bad_records_file(len(earlier))
    if (out / bad_records).exists():
        checksums[bad_records] = checksum(out / bad_records)
    for number, shard in enumerate(shards, first_number):
        if shard.fields:
            staged[fields_file(number)] = finished_file(workspace.folder, layout.FIELDS, shard.task)
            checksums[fields_file(number)] = shard.fields
    for folder in sorted(layout.shard_folders(contents["kind"])):  # shards/ is last
        for number, shard in enumerate(shards, first_number):
            name = layout.shard_file(folder, number, shard.tokens)
            staged[name] = finished_file(workspace.folder, folder, shard.task)

    manifest = _manifest_of(contents, checksums, entries, earlier)
    DatasetOutput(out, old).commit(workspace, staged, checksums, manifest_text(manifest).encode())
    return manifest


def _manifest_of(
    contents: Contents, checksums: dict[str, str], entries: list[ShardEntry], earlier: list[Earlier]
) -> Manifest:
    manifest: dict[str, Any] = {
        "format": "lmshard",
        "format_version": format_version_of(contents["packing"], entries),
        "written_by": f"lmshard {__version__}",
        "fingerprint": shards_fingerprint(entries),
        **contents,
        "files": checksums,
        "shards": entries,
    }
    if earlier:
        manifest["earlier"] = earlier
    manifest["checksum"] = manifest_checksum(manifest)
    return cast(Manifest, manifest)


def _require_balance(contents: Contents, shards: list[ShardEntry]) -> None:
    packing = contents["packing"]
    expected = packing["packed_tokens"] if packing else contents["accounting"]["tokens"]
    found = sum(shard["tokens"] - shard["padding"] for shard in shards)
    if found != expected:
        raise RuntimeError(f"the shards hold {found} tokens, and the accounting says {expected}")
    trained = sum(shard["trained"] for shard in shards)
    if packing and trained != packing["packed_trained_tokens"]:
        raise RuntimeError(f"the shards train {trained} tokens, and the plan says {packing['packed_trained_tokens']}")


def _entry(number: int, shard: Written) -> ShardEntry:
    return {
        "number": number,
        "tokens": shard.tokens,
        "padding": shard.padding,
        "trained": shard.trained,
        "documents": shard.documents,
        "checksums": shard.checksums,
        "probes": shard.probes,
    }
