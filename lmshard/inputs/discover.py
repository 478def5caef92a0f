"""From what the user typed to a list of inputs.

An argument is a file, folder, glob, URL, hub dataset or @list of those. A file that is named is always an input. Of
what a folder or glob holds, `Finder` passes over metadata, unfinished downloads, lmshard's own output and files of no
known format, and says so in one warning. It opens only those files whose extension it does not know.
"""

import glob
import json
import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from lmshard.errors import LmshardError, did_you_mean_path
from lmshard.format import layout
from lmshard.inputs import hub, memory, records, stream, urls
from lmshard.inputs.batches import BrokenFile
from lmshard.inputs.input import (
    Input,
    is_compressed,
    is_passed_over,
    is_url,
    is_web_url,
    of_local,
    query_digest,
    redact,
    require_well_formed,
    resembles_url,
    suffix,
    suggested_format,
)
from lmshard.inputs.stream import Raw, local_version
from lmshard.inputs.tables import logged_table

# A dataset has shard 0 or shard 1. A run has its record, or while it begins and ends its list of files.
_MARKS_OF_A_DATASET = (
    layout.shard_file(layout.INDEX, 0, 0),
    layout.shard_file(layout.INDEX, 1, 0),
    f"{layout.WORK}/job.json",
    f"{layout.WORK}/owned.json",
)
_DATASET_FOLDERS = (layout.SHARDS, layout.INDEX, layout.MASKS, layout.FIELDS, layout.WORK, "tokenizer")

_UNFINISHED = re.compile(
    r".*\.(part|partial|filepart|crdownload|opdownload|download|incomplete|aria2|!qb|!ut|_copying_|gstmp|inprogress)"
    r"|.*\.(jsonl?|parquet|gz|zst|csv|arrow)\.(?=\d*[a-f])[0-9a-f]{8}",  # the AWS command line's
    re.IGNORECASE,
)
_TEMPORARY = re.compile(
    r".*\.(tmp|temp|swp|swo|lock|pyc)|~\$.*|#.*#|tmp[a-z0-9_]{8}"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # what `map` and `filter` of `datasets` leave
    re.IGNORECASE,
)
_WORK_FOLDERS = {"_temporary", "__pycache__", "_delta_log", "_spark_metadata", "lost+found", "$RECYCLE.BIN"}
_BOOKKEEPING = re.compile(
    r".*\.(crc|md5|sha1|sha256|sha512)|(md5|sha\d+|check)sums?(\.txt)?|thumbs\.db|desktop\.ini"
    r"|_(started|committed)_\d+",
    re.IGNORECASE,
)
_BACKUP = re.compile(r"(?P<original>.+?)(~|\.~\d+~|\.(bak|bkp|backup|old|orig|save)\d*)", re.IGNORECASE)
_SURELY_NO_DATA = re.compile(r"readme.*|dataset_(infos?|dict)\.json|\._.*", re.IGNORECASE)
_TOOL_FOLDERS = {".git", ".hg", ".svn", ".cache", ".huggingface", ".ipynb_checkpoints", ".dvc", ".idea", ".vscode"}
_NAMES_SHOWN = 5

_METADATA = "hidden or metadata"
_OWN_OUTPUT = "written by lmshard"
_UNKNOWN_FORMAT = "of no known format"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WILDCARD = re.compile(r"[*?\[]")
# An optional byte-order mark, any opening brackets, and an object up to the end of its first key.
_JSON_RECORDS = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"[^"]*"\s*:')
_LOOKUPS = 16  # how many URLs are asked for their size at once

_HELD_OUT = {"test", "testset", "val", "valid", "validation", "holdout", "heldout"}
_HELD_OUT_BESIDE_TRAIN = {"dev", "eval", "evaluation", "testing"}  # alone, these often mean something else
_TITLE = re.compile(r"(?<![^/])[A-Z][a-z]+([ _-][A-Z][a-z]+)+\.(txt|md)$")  # of one document, as in Val_Kilmer.txt
_TRAIN = {"train", "training"}


class DeletedInputs:
    """Inputs that an append still names, though they were deleted after its dataset took them."""

    def __init__(self, ingested: Iterable[str] = ()) -> None:
        """`ingested` are the names of the dataset's local files."""
        self._ingested = set(ingested)
        self.files: list[str] = []
        self.folders: list[str] = []

    def was_ingested(self, path: str) -> bool:
        """Whether the dataset took this file, or files of this folder."""
        name = _absolute(path)
        return name in self._ingested or name in self._ingested_folders

    def pass_over(self, path: str) -> bool:
        """For a path at which there is no data. False if the dataset knows nothing of it either."""
        name = _absolute(path)
        if name in self._ingested:
            self.files.append(name)
        elif name in self._ingested_folders:
            self.folders.append(name)
        return self.was_ingested(path)

    @cached_property
    def _ingested_folders(self) -> set[str]:
        folders = set()
        for name in self._ingested:
            folder = os.path.dirname(name)
            while folder not in folders:
                folders.add(folder)
                folder = os.path.dirname(folder)
        return folders


class _PassedOver:
    """What a search has left out."""

    def __init__(self) -> None:
        self._paths: dict[str, list[str]] = defaultdict(list)  # by reason

    def add(self, path: str, reason: str) -> None:
        self._paths[reason].append(path)

    def take_warning(self, read: list[str]) -> str | None:
        """Forget all so far, and say what it was. A README and the like are no cause for a warning by themselves."""
        by_reason, self._paths = self._paths, defaultdict(list)
        formats = {suffix(path) for path in read} - {""}
        maybe_data = {path for path in by_reason.get(_METADATA, []) if _may_be_data(path, formats)}
        if not maybe_data and by_reason.keys() <= {_METADATA}:
            return None
        groups = []
        for reason in sorted(by_reason, key=lambda reason: reason == _METADATA):
            paths = sorted(set(by_reason[reason]), key=lambda path: (path not in maybe_data, path))
            groups.append(f"{reason} ({_some_names(paths)})")
        everything = {path for paths in by_reason.values() for path in paths}
        folder = os.path.dirname(os.path.commonprefix([path.rstrip("/") for path in everything]))
        where = f"in {folder}" if folder else "found"
        return (
            f"Passed over {len(everything):,} of the paths {where}: {'; '.join(groups)}. Name a file to have it read."
        )


class _OwnOutput:
    """The files of lmshard's own datasets, unfinished runs and exports, which are never training data.

    They are told by names alone, so that the listing of a bucket serves as well as a disk.
    """

    def __init__(self, exists: Callable[[str], bool]) -> None:
        self._exists = exists
        self._folders: dict[str, str | None] = {}

    def output_of(self, path: str) -> str | None:
        """The dataset, run or export that a file or folder is part of. What a user keeps beside those is not."""
        folder, name = os.path.split(path)
        if not name:
            return None
        if any(self._exists(f"{folder}/{mark}") for mark in _marks_beside(name)):
            return folder
        if folder not in self._folders:
            self._folders[folder] = self.output_of(folder)
        return self._folders[folder]


def _marks_beside(name: str) -> tuple[str, ...]:
    """The files of which one would show that lmshard wrote something of this name."""
    if name in (layout.MANIFEST, *_DATASET_FOLDERS) or layout.is_bad_records_file(name):
        return _MARKS_OF_A_DATASET
    if name == layout.EXPORT_LISTING or layout.is_export_file(name):
        return (layout.EXPORT_LISTING, f".{layout.WORK}/{layout.WORK}/owned.json")  # the second, while it commits
    return ()


@dataclass(frozen=True)
class Finder:
    """The options of a search. `find` may be called for several lists of arguments."""

    warn: Callable[[str], None]
    out: Path | None = None  # never an input, even if it lies in a folder of inputs
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    download: bool = False
    any_extension: bool = False
    deleted: DeletedInputs = field(default_factory=DeletedInputs)  # what an append may name though it no longer exists
    _commits: dict[str, str] = field(default_factory=dict)  # so that all hf:// URLs of one branch get one commit
    _passed_over: _PassedOver = field(default_factory=_PassedOver)

    def find(self, arguments: Sequence[str]) -> list[Input]:
        """Inputs in the order given, and sorted by path within a folder or glob."""
        arguments = [line for argument in arguments for line in _expand_list(argument, self.deleted)]
        for argument in arguments:
            _require_no_malformed_url(argument)
        web_urls = list(dict.fromkeys(filter(is_web_url, arguments)))
        pool = ThreadPoolExecutor(_LOOKUPS)
        try:
            described = dict(zip(web_urls, pool.map(urls.describe, web_urls)))
        finally:
            pool.shutdown(cancel_futures=True)
        inputs = []
        try:
            for argument in arguments:
                if argument in described:
                    inputs.append(described[argument])
                else:
                    inputs += self._find(argument)
        finally:  # it may explain why nothing was found
            if warning := self._passed_over.take_warning([item.name for item in inputs]):
                self.warn(warning)
        if table := logged_table([item.name for item in inputs if not item.listed and not item.is_remote]):
            self.warn(f"{table.cause}, and reads all rows of the files that are named. {table.remedy}.")
        return inputs

    def has_splits(self, argument: str) -> bool:
        """Whether this names a hub dataset, or a folder that a `DatasetDict` was saved to."""
        return self.is_hub_name(argument) or os.path.isfile(os.path.join(argument, "dataset_dict.json"))

    def is_hub_name(self, text: str) -> bool:
        if not _HUB_NAME.fullmatch(text) or os.path.lexists(text):
            return False
        if self.subset or self.split or self.revision or self.download:
            return True
        # Without a hub option, what looks like a mistyped path is reported as one.
        is_file_name = suggested_format(text) or is_compressed(text)
        owner = text.partition("/")[0]
        return not is_file_name and not os.path.isdir(owner)

    def _find(self, text: str) -> list[Input]:
        if text == "-":
            return [_standard_input()]
        if item := memory.input_of(text):
            return [item]
        if text.lower().startswith("file://"):
            if not urlsplit(text).path:
                raise LmshardError(f"{text} names a host and no file. Write file:///path, with three slashes.")
            text = unquote(urlsplit(text).path)
        if is_url(text):
            return self._remote(text)
        path = text if os.path.lexists(text) else os.path.expanduser(text)
        if not os.path.exists(path) and self.deleted.pass_over(path):
            return []
        if self.is_hub_name(text):
            return _listed(hub.find_on_hub(text, self.subset, self.split or "train", self.revision, self.download))
        if os.path.isdir(path):
            found = self._folder(_absolute(path))
        elif os.path.lexists(path) or not glob.has_magic(path):
            return [_local_input(path)]
        else:
            found = self._glob(path)
        if not found and not self.deleted.pass_over(path):
            raise LmshardError(f"No data files match {text:.300}. Check the path, or say what they hold with --format.")
        self._refuse_logged_table(found)
        return _listed(found)

    def _glob(self, pattern: str) -> list[Input]:
        # The leading folders that exist are escaped, because any brackets in them are part of their names.
        parts = Path(_absolute(pattern)).parts
        depth = next(depth for depth in range(len(parts), 0, -1) if os.path.isdir(os.path.join(*parts[:depth])))
        base = os.path.join(*parts[:depth])
        matches = glob.glob(os.path.join(glob.escape(base), *parts[depth:]), recursive=True)
        folders = [path for path in matches if os.path.isdir(path)]
        files = set(matches).difference(folders)
        within = {path for folder in folders for path in self._walk(folder)}
        if not parts[-1].strip("*"):  # `folder/*` is filtered in the same way as `folder`
            within |= files
            files = set()
        inputs = self._local_inputs(self._named_by_glob(base, files, parts[-1]))
        inputs += self._choose(base, sorted(within - files))
        return sorted(inputs, key=lambda item: item.name)

    def _named_by_glob(self, base: str, files: set[str], pattern: str) -> list[str]:
        paths = [path for path in sorted(files) if not self._is_output(path)]
        return self._without_leftovers(base, self._without_metadata(paths, pattern), keep_if_alone=True)

    def _without_metadata(self, paths: list[str], pattern: str) -> list[str]:
        """`pattern` is a glob's last name. One such as meta*.json asks for all that it matches."""
        metadata = {path for path in paths if pattern.startswith("*") and _is_metadata(os.path.basename(path))}
        for path in metadata:
            self._passed_over.add(path, _METADATA)
        return [path for path in paths if path not in metadata]

    def _without_leftovers(self, base: str, paths: list[str], keep_if_alone: bool = False) -> list[str]:
        """A glob that matches nothing else, such as *.part, asks for them: hence `keep_if_alone`."""
        relative = {path: path[len(base) :].lstrip("/") for path in paths}
        beside = set(relative.values())
        kinds = {path: leftover_kind(name, beside) for path, name in relative.items()}
        if keep_if_alone and all(kinds.values()):
            return paths
        for path, kind in kinds.items():
            if kind:
                self._passed_over.add(path, kind)
        return [path for path, kind in kinds.items() if not kind]

    def _candidates(self, base: str, paths: list[str]) -> list[str]:
        """The files below `base` whose names do not rule them out."""
        visible = []
        for path in paths:
            if not _is_metadata(path[len(base) :].lstrip("/")):
                visible.append(path)
            elif not self._is_in_out(path):
                self._passed_over.add(path, _METADATA)
        return self._without_leftovers(base, visible)

    def _is_in_out(self, path: str) -> bool:
        return self.out is not None and os.path.realpath(os.path.dirname(path)) == os.path.realpath(self.out)

    def _folder(self, folder: str) -> list[Input]:
        listing = os.path.join(folder, "dataset_dict.json")
        if os.path.isfile(listing):
            splits = _saved(listing).get("splits", [])
            split = self.split or "train"
            if split not in splits:
                raise LmshardError(f"{folder} has no split {split!r}. Choose one of {', '.join(splits)} with --split.")
            if len(splits) > 1 and not self.split:
                self.warn(f"{folder} has the splits {', '.join(splits)}. Only train is read; --split names another.")
            return self._folder(os.path.join(folder, split))
        return self._choose(folder, sorted(self._walk(folder)))

    def _walk(self, folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
        """The files below a folder. `above` holds the folders that led here, so that a loop of links ends."""
        real = os.path.realpath(folder)
        if real in above or (above and self._is_output(folder)):
            return
        state = os.path.join(folder, "state.json")
        if os.path.isfile(state) and (files := _saved(state).get("_data_files")):
            # Beside a saved dataset lie the cache files of `map` and `filter`, which are not part of it.
            yield from (os.path.join(folder, file["filename"]) for file in files)
            return
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise LmshardError(f"Cannot list {folder} ({error.strerror}). Check its permissions.") from None
        for entry in entries:
            if not entry.is_dir():
                yield entry.path
            elif entry.name.startswith("."):
                self._passed_over.add(entry.path + "/", _METADATA)
            else:
                yield from self._walk(entry.path, above | {real})

    @cached_property
    def _written(self) -> tuple[str, ...]:
        """Where a run writes, with links resolved and a final slash."""
        if self.out is None:
            return ()
        return tuple(os.path.realpath(self.out / name) + "/" for name in (*_DATASET_FOLDERS, layout.BAD_RECORDS))

    def _is_output(self, path: str) -> bool:
        """Of this run, or of another. Only another's is worth a word."""
        if layout.is_bad_records_file(os.path.basename(path)) and self._is_in_out(path):
            return True
        if (os.path.realpath(path) + "/").startswith(self._written):
            return True
        return self._is_other_output(path, self._local_output)

    @cached_property
    def _local_output(self) -> _OwnOutput:
        return _OwnOutput(os.path.isfile)

    def _is_other_output(self, path: str, output: _OwnOutput) -> bool:
        owner = output.output_of(path)
        if owner and not self._is_in_out(f"{owner}/"):
            self._passed_over.add(f"{owner}/", _OWN_OUTPUT)
        return owner is not None

    def _choose(self, base: str, paths: list[str]) -> list[Input]:
        wanted = self._candidates(base, [path for path in paths if not self._is_output(path)])
        return self._data_files(base, self._local_inputs(wanted))

    def _local_inputs(self, paths: list[str]) -> list[Input]:
        """A link may outlast the ingested file that it led to."""
        return [_local_input(path) for path in paths if os.path.exists(path) or not self.deleted.pass_over(path)]

    def _remote(self, url: str) -> list[Input]:
        if is_in_repository(url):
            url = hub.pin(url, self._commits)
            items = hub.list_files(url)
        else:
            items = urls.list_files(url)
            if not items and query_digest(url):
                raise LmshardError(f"{url} has a query, and no object has that name. Leave out all from the ? on.")
            if not items and not glob.has_magic(url) and not url.endswith("/"):
                return [urls.describe(url)]
        is_file = any(url in (item.name, item.location) for item in items)
        everything = listed = [item.name for item in items]
        folder = redact(url.rstrip("/"))
        is_folder = all(name.startswith(f"{folder}/") for name in listed)  # even if its name holds brackets
        last = url.rstrip("/").rpartition("/")[2]
        selects_by_name = not is_folder and glob.has_magic(last) and last.strip("*") != ""  # as *.jsonl, and not *
        base = folder if is_folder else redact(_WILDCARD.split(url)[0].rstrip("/"))
        if not is_file:
            output = _OwnOutput(set(listed).__contains__)
            listed = [name for name in listed if not self._is_other_output(name, output)]
        if selects_by_name and not is_file:
            parent = _WILDCARD.split(folder)[0].rpartition("/")[0]
            if "/." not in folder.removeprefix(parent):  # as on a disk, a wildcard matches nothing hidden
                listed = [name for name in listed if "/." not in name.removeprefix(parent)]
            wanted = set(self._without_leftovers(parent, self._without_metadata(listed, last), keep_if_alone=True))
            items = [item for item in items if item.name in wanted]
        elif not is_file:
            wanted = set(self._candidates(base, listed))
            items = self._data_files(base, [item for item in items if item.name in wanted])
        if not items:
            raise LmshardError(f"No data files match {url}. Check the address.")
        if is_file:
            return items
        self._refuse_logged_table(items, everything)
        return _listed(items)

    def _refuse_logged_table(self, items: list[Input], listed: Iterable[str] = ()) -> None:
        if table := logged_table([item.name for item in items], listed):
            self._passed_over.take_warning([])  # which would be of its log
            raise LmshardError(f"{table.cause}. {table.remedy}. Or name its present files one by one, in an @list.txt.")

    def _data_files(self, base: str, items: list[Input]) -> list[Input]:
        taken: list[Input] = []
        for item in items:
            if self._is_data(item):
                taken.append(item)
            elif item.size != 0:  # nothing is lost with an empty one, such as Hadoop's marker `name_$folder$`
                self._passed_over.add(item.name, _UNKNOWN_FORMAT)
        texts = [item.name for item in taken if suggested_format(item.name) == "text"]
        if 0 < len(texts) < len(taken) and not self.any_extension:
            self.warn(f"{base} has plain text among its other data, which is read too: {_some_names(texts)}.")
        return taken

    def _is_data(self, item: Input) -> bool:
        if item.pipe:
            return False
        return self.any_extension or suggested_format(item.name) is not None or _holds_records(item)


def find_again(name: str) -> Input:
    """One file, such as a manifest names."""
    if is_in_repository(name):
        return hub.find_again(name)
    return urls.describe(name) if is_url(name) else _local_input(name)


def is_in_repository(url: str) -> bool:
    """The hub's buckets have no commits, and are read as any other store."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def _require_no_malformed_url(text: str) -> None:
    if resembles_url(text) and not os.path.lexists(text):
        require_well_formed(text)


def _absolute(path: str) -> str:
    """Links are kept, unless `..` follows one: that leads to the parent of the link's target."""
    parts = Path(path).parts
    if ".." in parts:
        after = len(parts) - parts[::-1].index("..")
        parent = os.path.join(*parts[:after])
        if os.path.realpath(parent) != os.path.realpath(os.path.abspath(parent)):
            return os.path.join(os.path.realpath(parent), *parts[after:])
    return os.path.abspath(path)


def _standard_input() -> Input:
    try:
        known_as = of_local("-", os.fstat(sys.stdin.fileno()))
    except (AttributeError, OSError, ValueError):  # it is closed, or no real file
        known_as = ""
    return Input("-", None, "", seekable=False, pipe=True, identity=known_as)


def _local_input(path: str) -> Input:
    try:
        status = os.stat(path)
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        remedy = did_you_mean_path(path) or " Check the path; a hub dataset is named like owner/name."
        raise LmshardError(f"{path:.1000} {cause}.{remedy}") from None
    name = _absolute(path)
    known_as = of_local(path, status)
    if not stat.S_ISREG(status.st_mode):
        return Input(name, None, "", seekable=False, pipe=True, identity=known_as)
    shown = os.fsencode(name).decode(errors="replace")
    if shown != name:
        raise LmshardError(f"The name of {shown} is not valid UTF-8. Rename the file.")
    return Input(name, status.st_size, local_version(status), identity=known_as)


def _expand_list(argument: str, deleted: DeletedInputs) -> list[str]:
    """The lines of `@list.txt`. A relative path is looked for beside the list, then in the working folder."""
    if not argument.startswith("@") or os.path.lexists(argument):
        return [argument]
    where = argument[1:]
    _require_no_malformed_url(where)
    item = find_again(os.path.expanduser(where))
    try:
        data = b"".join(Raw(item).chunks())
        lines = [line.strip() for line in re.split(r"[\r\n]", data.decode(stream.text_encoding(data)))]
    except (BrokenFile, UnicodeError) as error:
        raise LmshardError(f"The list {item.name} cannot be read: {error}.") from None
    lines = [line for line in lines if line and not line.startswith("#")]
    if not lines:
        raise LmshardError(f"The list {item.name} is empty. Put one path or URL on each line.")
    for line in lines:
        if item.is_remote and not is_web_url(line):
            shown = redact(line)[:80]
            raise LmshardError(f"The remote list {item.name} names {shown!r}, which is no web URL. Check the address.")
    folder = os.path.dirname(item.name)
    return [_beside(folder, line, deleted) for line in lines]


def _beside(folder: str, line: str, deleted: DeletedInputs) -> str:
    """The line as a path in the list's folder if it matches anything there, and otherwise as it is."""
    if is_url(line):
        return line
    path = os.path.join(folder, line)
    if os.path.lexists(path) or glob.glob(os.path.join(glob.escape(folder), line)):
        return path
    if deleted.was_ingested(path) and not os.path.lexists(line):
        return path
    return line


# Which files of a folder or glob are no data, and the one line that says so.


def leftover_kind(path: str, beside: Collection[str] = ()) -> str | None:
    """What a file is, if some tool left it behind. `path` is relative, and so are those of the files `beside` it."""
    *folders, name = path.split("/")
    if _UNFINISHED.fullmatch(name) or f"{path}.aria2" in beside:
        return "unfinished downloads"
    if _TEMPORARY.fullmatch(name) or _WORK_FOLDERS.intersection(folders):
        return "temporary or cache files"
    if (backup := _BACKUP.fullmatch(path)) and backup["original"] in beside:
        return "backups of files that are read"
    return None


def _is_metadata(path: str) -> bool:
    return is_passed_over(path) or _BOOKKEEPING.fullmatch(os.path.basename(path)) is not None


def _may_be_data(path: str, formats: set[str]) -> bool:
    """Whether a hidden folder is no known tool's, or a file has the extension of those that are read."""
    name = os.path.basename(path.rstrip("/"))
    if path.endswith("/"):
        return name not in _TOOL_FOLDERS
    if _SURELY_NO_DATA.fullmatch(name) or _BOOKKEEPING.fullmatch(name) or _TOOL_FOLDERS.intersection(path.split("/")):
        return False
    return suffix(name) in formats


def _some_names(paths: list[str]) -> str:
    shown = ", ".join(os.path.basename(path.rstrip("/")) for path in paths[:_NAMES_SHOWN])
    return shown if len(paths) <= _NAMES_SHOWN else f"{shown} and {len(paths) - _NAMES_SHOWN:,} more"


def _listed(items: list[Input]) -> list[Input]:
    return [replace(item, listed=True) for item in items]


def _saved(path: str) -> dict[str, Any]:
    try:
        found = json.loads(Path(path).read_bytes())
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _holds_records(item: Input) -> bool:
    """By its first bytes. One that cannot be read counts as data, so that the run reports its fault."""
    try:
        head, chunks = stream.peek(Raw(item).chunks(), stream.MAGIC_BYTES)
        if codec := stream.compression(head):
            chunks = stream.decompress(chunks, codec)
        head, _ = stream.peek(chunks)
    except BrokenFile:
        return True
    is_pointer = head.startswith(b"version https://git-lfs") and not suffix(item.name)
    return bool(is_pointer or records.binary_format(head) or records.is_warc(head) or _JSON_RECORDS.match(head))


def held_out_by_name(paths: list[str]) -> list[str]:
    """Of the folders that all the paths share only the last counts, since the rest is just where the data is kept."""
    shared = os.path.dirname(os.path.commonprefix(paths))
    labels = {path: _labels(path[len(shared) :]) | {_folder_label(os.path.basename(shared))} for path in paths}
    has_train = any(found & _TRAIN for found in labels.values())
    wanted = _HELD_OUT | _HELD_OUT_BESIDE_TRAIN if has_train else _HELD_OUT
    return [path for path, found in labels.items() if found & wanted and not _TRAIN & _labels(os.path.basename(path))]


def _folder_label(name: str) -> str:
    return name.lower().removeprefix("split=")


def _labels(path: str) -> set[str]:
    """The words that could name a split: test in test_sft-0001.parquet, but not in a-test-of-will.txt."""
    labels: set[str] = set()
    for piece in re.split(r"[/.]", _TITLE.sub("", path).lower()):
        words = [word for word in re.findall(r"[^\W\d_]+", piece) if word != "of"]
        labels.update(words[:1], words[-1:])
    return labels
