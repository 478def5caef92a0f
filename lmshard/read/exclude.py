"""Documents to leave out, named by their source file and row.

A row means something only in the data that it was counted in. So what `find` and `show` write has a `ContentId` beside
each source's name, and is matched by that. A line without one is matched by the name.
"""

import hashlib
import itertools
import json
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError, did_you_mean
from lmshard.format.layout import ROW_BITS, Array, is_among, origins_of, sorted_distinct
from lmshard.format.manifest import InputEntry, fingerprint
from lmshard.format.recipe import tokenize_recipe
from lmshard.options.values import Exclude
from lmshard.read.dataset import Dataset
from lmshard.storage import PathLike, locate

_ROW_END = 1 << ROW_BITS
WHOLE = 0  # in place of a row, for every row of a source
_LINES_AT_ONCE = 4096
_NAMES_TO_SUGGEST_FROM = 10_000
_CONTENT_ID = re.compile(r"[0-9a-f]*-[0-9a-f]+-[0-9a-f]*")
_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_DECIDE_DIGESTS = ("kind", "format", "encoding", "where", "masked")  # of a recipe, as does each that names a field
_FORM = 'Write each as {"source": "corpus/a.jsonl", "row": 7}, or without "row" for the whole source.'


class ContentId(NamedTuple):
    """What an input held when it was read. Lists store it, so the way in which it is made must never change."""

    records: str  # the digest in the manifest; empty if there is none
    file: str  # a hash of its name, size and version, and of the separator, which decides what a row is
    reading: str  # a hash of the options that decide the digest; empty if the file has no version

    def __str__(self) -> str:
        return "-".join(self)

    def has_rows_of(self, other: "ContentId") -> bool:
        """Digests decide if they can. Under another --where or field they differ, and then the file decides."""
        if self.records and other.records and (self.records == other.records or self.reading == other.reading):
            return self.records == other.records
        return self.file == other.file


def content_ids(dataset: Dataset) -> Callable[[int], ContentId]:
    """A function of an input's number."""
    inputs = dataset.inputs
    recipe = vars(tokenize_recipe(dataset.manifest["options"])) if dataset.manifest else {}
    deciding = {name: value for name, value in recipe.items() if name in _DECIDE_DIGESTS or name.endswith("_field")}
    reading = fingerprint({name: value for name, value in deciding.items() if value})[:8]

    @cache
    def content_id(number: int) -> ContentId:
        entry = inputs[number]
        digest = inputs[entry.get("same_as", number)].get("digest")
        file = entry.get("blob") or [entry["name"], entry["size"], entry["version"] or entry.get("query")]
        return ContentId(
            records=digest["hash"] if digest else "",
            file=fingerprint([file, recipe.get("separator")])[:16],
            reading=reading if entry["version"] else "",
        )

    return content_id


class _Listed(NamedTuple):
    name: str  # as it was given
    content: ContentId | None


class ExclusionList(NamedTuple):
    rows: dict[_Listed, Array]  # each is sorted

    def plain_items(self) -> list[dict[str, Any]]:
        """The list again, with none of the caller's own types or further keys, so that any process can take it."""
        items: list[dict[str, Any]] = []
        for (name, content), rows in self.rows.items():
            source = {"source": name, "content_id": str(content)} if content else {"source": name}
            items += [source if row == WHOLE else {**source, "row": row} for row in rows.tolist()]
        return items


class Excluded:
    """The documents of one dataset that a list names."""

    def __init__(self, keys: Array) -> None:
        """`keys` are sorted and distinct. Each is a file's number and a row, or `WHOLE`, in one integer."""
        self.keys = keys
        self._whole_files = keys[keys % _ROW_END == WHOLE] >> ROW_BITS

    @classmethod
    def from_bytes(cls, data: bytes) -> "Excluded":
        return cls(np.frombuffer(data, "<i8"))

    def to_bytes(self) -> bytes:
        return self.keys.astype("<i8").tobytes()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()[:16]

    def of_first(self, files: int) -> "Excluded | None":
        """Those that came from the dataset's first so many inputs."""
        keys = self.keys[self.keys < files << ROW_BITS]
        return Excluded(keys) if len(keys) else None

    def names_any_beyond(self, files: int) -> bool:
        """Whether any comes from an input after the dataset's first so many."""
        return bool(self.keys[-1] >= files << ROW_BITS)

    def holds(self, entries: Array) -> Array:
        """For each entry of the index, whether its document is excluded."""
        found = is_among(origins_of(entries), self.keys)
        if len(self._whole_files):
            found |= is_among(entries["file"], self._whole_files)
        return found


def read_exclusions(given: Exclude) -> ExclusionList:
    """From a file of JSON Lines, or from a list of mappings. Keys that it does not know are passed over."""
    if isinstance(given, str | os.PathLike):
        items = items_of_file(given)
    elif isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
        items = (("exclude, item", number, item) for number, item in enumerate(given))
    else:
        raise LmshardError(f"exclude takes a file's path or a list, not a {type(given).__name__}. {_FORM}")
    return checked_list(items)


def checked_list(items: Iterable[tuple[str, int, Any]]) -> ExclusionList:
    rows: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for where, number, item in items:
        try:
            source, row = item["source"], item.get("row")
            if type(source) is not str or type(row) is not int or not 0 < row < _ROW_END:  # most are plain
                source, row = os.fsdecode(source), _checked_row(item)
        except (TypeError, KeyError, IndexError, AttributeError, ValueError):
            raise LmshardError(
                f"{where} {number}: {item!r:.200} does not name a source and a row, counted from 1. {_FORM}"
            ) from None
        content = item.get("content_id")
        is_known = content is None or (type(content) is str and (source, content) in rows)
        if not is_known and not (isinstance(content, str) and _CONTENT_ID.fullmatch(content)):
            raise LmshardError(
                f"{where} {number}: {content!r:.80} is no content_id. Copy it from `lmshard show --json`, or leave it "
                "out to go by the source's name."
            )
        rows[source, content].append(row)
    return ExclusionList(
        {
            _Listed(source, ContentId(*content.split("-")) if content else None): np.sort(np.array(found, np.int64))
            for (source, content), found in rows.items()
        }
    )


def _checked_row(item: Mapping[str, Any]) -> int:
    """A row that is null, or under a mistyped key, must not take a whole source out in silence."""
    if "row" not in item:
        if any(str(key).lower() in ("row", "rows", "line", "lines", "row_id", "doc", "document") for key in item):
            raise ValueError
        return WHOLE
    row = operator.index(item["row"])
    if isinstance(item["row"], bool) or not 0 < row < _ROW_END:
        raise ValueError
    return row


def items_of_file(path: PathLike, what: str = "the exclusion list") -> Iterator[tuple[str, int, Any]]:
    """Each item, after the words and the number that say where it is."""
    try:
        text = locate(path).read().decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8"
        raise LmshardError(f"Cannot read {what} {path} ({cause}). Name a JSON Lines file.") from None
    if text.lstrip()[:1] == "[":
        yield from zip(itertools.repeat(f"{path}, item"), itertools.count(), _parsed(text, str(path)))
        return
    where = f"{path}, line"
    lines = text.rstrip().split("\n")
    for first in range(0, len(lines), _LINES_AT_ONCE):
        some = lines[first : first + _LINES_AT_ONCE]
        if items := _parsed_together(some):
            yield from zip(itertools.repeat(where), itertools.count(first + 1), items)
            continue
        for number, line in enumerate(some, first + 1):
            if line.strip():
                yield where, number, _parsed(line, f"{where} {number}")


def _parsed_together(lines: list[str]) -> list[Any] | None:
    """Three times as fast as a call for each line. None if a line is blank or faulty."""
    try:
        items: list[Any] = json.loads(f"[{','.join(lines)}]")
    except (ValueError, RecursionError):
        return None
    return items if len(items) == len(lines) else None


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LmshardError(f"{where} is not JSON ({getattr(error, 'msg', 'it is nested too deep')}). {_FORM}") from None


def match_exclusions(
    listed: ExclusionList, datasets: Sequence[Dataset], warn: Callable[[str], None]
) -> list[Excluded | None]:
    """What the list names in each dataset."""
    return excluded_by(listed, matching_inputs(listed, datasets, warn), len(datasets))


def matching_inputs(
    listed: ExclusionList, datasets: Sequence[Dataset], warn: Callable[[str], None]
) -> dict[_Listed, list["_Input"]]:
    """For each source of the list. It must name an input of at least one dataset, and none that has changed."""
    if not listed.rows:
        return {}
    inputs = _Inputs(datasets)
    matches = {source: inputs.matching(source) for source in listed.rows}
    _check_for_changes(matches, inputs, warn)
    if not any(matches.values()):
        raise LmshardError(_no_such_source(next(iter(matches)), list(inputs.by_name), datasets))
    # A source with a content id is another loader's. One without may as well be mistyped.
    if unknown := [source for source, found in matches.items() if not found and not source.content]:
        others = f", like those of {len(unknown) - 1:,} more such" if len(unknown) > 1 else ""
        warn(f"{_no_such_source(unknown[0], list(inputs.by_name), datasets)} Its rows are passed over{others}.")

    for source, found in matches.items():
        if not source.content and len(found) > 1 and _may_differ(list(map(inputs.entry, found))):
            warn(
                f"The list names {source.name}, and {len(found)} inputs that may differ have that name. It stands for "
                "its rows in each."
            )
    return {
        source: [each._replace(file=inputs.entry(each).get("same_as", each.file)) for each in found]
        for source, found in matches.items()
    }


def excluded_by(
    listed: ExclusionList, matches: Mapping[_Listed, list["_Input"]], datasets: int
) -> list[Excluded | None]:
    keys: list[list[Array]] = [[] for _ in range(datasets)]
    for source, found in matches.items():
        for dataset, file in found:
            keys[dataset].append((file << ROW_BITS) + listed.rows[source])
    return [Excluded(sorted_distinct(np.concatenate(some))) if some else None for some in keys]


class _Input(NamedTuple):
    dataset: int
    file: int


class _Inputs:
    """Those of some datasets, to look up by name or by content."""

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self.datasets = datasets
        self._content_ids = list(map(content_ids, datasets))
        self.by_name: dict[str, list[_Input]] = {}
        for number, dataset in enumerate(datasets):
            for file, name in enumerate(dataset.sources if dataset.has_documents else ()):
                self.by_name.setdefault(name, []).append(_Input(number, file))

    def entry(self, each: _Input) -> InputEntry:
        return self.datasets[each.dataset].inputs[each.file]

    def _content_id(self, each: _Input) -> ContentId:
        return self._content_ids[each.dataset](each.file)

    @cached_property
    def _by_hash(self) -> dict[str, list[_Input]]:
        found: dict[str, list[_Input]] = {}
        for each in itertools.chain.from_iterable(self.by_name.values()):
            records, file, _ = self._content_id(each)
            for key in filter(None, (records, file)):
                found.setdefault(key, []).append(each)
        return found

    def matching(self, source: _Listed) -> list[_Input]:
        name, content = source
        if content is None:
            return self.by_name.get(name) or self.by_name.get(os.path.abspath(os.path.expanduser(name)), [])
        candidates = dict.fromkeys(self._by_hash.get(content.records, []) + self._by_hash.get(content.file, []))
        return [each for each in candidates if content.has_rows_of(self._content_id(each))]


def _check_for_changes(matches: Mapping[_Listed, list[_Input]], inputs: _Inputs, warn: Callable[[str], None]) -> None:
    """Refuse a source whose place another input has taken. Only warn if the list serves one of the two versions."""
    by_content = {source: found for source, found in matches.items() if source.content}
    if not by_content:
        return
    served = set(itertools.chain.from_iterable(by_content.values()))
    by_path: dict[tuple[str, str], list[_Input]] = defaultdict(list)
    for name, found in inputs.by_name.items():
        by_path[_folder_and_name(name)] += found
    moved_to: dict[str, set[str]] = defaultdict(set)  # the files that did match show where their folder is now
    for source, found in by_content.items():
        moved_to[_folder_and_name(source.name)[0]].update(
            _folder_and_name(inputs.entry(each)["name"])[0] for each in found
        )

    warnings = []
    for source, found in by_content.items():
        folder, name = _folder_and_name(source.name)
        folders = [folder] if found else [folder, *sorted(moved_to[folder])]
        for each in (each for now in folders for each in by_path.get((now, name), [])):
            if found and each in served:
                continue
            cause = (
                f"The list's rows of {source.name} were counted in other data than "
                f"{inputs.datasets[each.dataset].location} read from {inputs.entry(each)['name']}"
            )
            remedy = "Make the list again from that dataset, with `lmshard find` or `lmshard show`."
            if not found and each not in served:
                raise LmshardError(
                    f"{cause}, so they would name other documents. The file has other records or another order, or it "
                    f"has another time and no digest that can be compared. {remedy} If its rows are sure to be the "
                    'same, take "content_id" off its lines.'
                )
            warnings.append(f"{cause}, so they name nothing there. {remedy}")
    if warnings:
        warn(warnings[0])


def _folder_and_name(name: str) -> tuple[str, str]:
    """The same under any compression."""
    return os.path.split(_COMPRESSION.sub("", name))


def _may_differ(entries: list[InputEntry]) -> bool:
    """As two pipes do, two versions of a file, or two URLs that differ only in their query."""
    return any(entry != entries[0] or entry["size"] is None for entry in entries)


def _no_such_source(source: _Listed, known: list[str], datasets: Sequence[Dataset]) -> str:
    if not known:
        return (
            f"{datasets[0].location} is {datasets[0].what}, and a list of documents needs their boundaries. Build "
            "the dataset with `lmshard tokenize`."
        )
    name, locations = source.name, ", ".join(str(dataset.location) for dataset in datasets)
    cause = f"The list names {name!r}, which is no source of {locations}."
    if source.content:
        return (
            f"{cause} No input there has the records of any file that it names, as far as digests show: they depend "
            "on --where and on the field read. Make the list again from this data, with `lmshard find` or "
            "`lmshard show`."
        )
    same_file_name = [other for other in known if other.endswith(f"/{os.path.basename(name)}")]
    hint = did_you_mean(name, same_file_name[:_NAMES_TO_SUGGEST_FROM])  # any other would be other data
    return (
        f"{cause} A source is an input file, named as `lmshard show` prints it, such as {known[0]}. Correct the name, "
        f"or take it off the list. {hint}".strip()
    )
