"""Inputs that are objects in the caller's process: tables, `datasets` datasets, and iterables of texts or records.

A job runs in another process, and gets them in one of two ways. What has a length is copied to a file that has no name,
so that no kill can leave it behind. That input is named by its digest, so it resumes and appends as any file does. What
has no length may have no end. The job asks the caller for it a chunk at a time, and treats it as a pipe.
"""

import glob
import itertools
import json
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import IOBase
from typing import IO, TYPE_CHECKING, Any

from lmshard.errors import LmshardError, brief, clean

if TYPE_CHECKING:
    from lmshard.inputs.input import Input

_ARGUMENT = re.compile(r"(?P<name><\w+( (?P<digest>\w+))?>\.(jsonl|parquet))(?(digest)@(?P<descriptor>\d+))")
_URL = re.compile(r"@?\w+://")
_BETWEEN_WORDS = re.compile("[ \u3001\u3002\uff01\uff0c\uff1f]")  # Chinese and Japanese have only punctuation
_NAMES_TRIED, _LONGEST_NAME = 100, 400
_AS_RECORDS = "If these are texts, give them as records: [{'text': text} for text in texts]."
_CHUNK_BYTES = 1 << 18
_GROUP_BYTES, _GROUP_ROWS = 16 << 20, 10_000  # in a row group of the copy

_partly_read: dict[int, Iterator[Any]] = {}  # kept alive, so that no other gets its id
ask_caller: Callable[[], bytes] = bytes  # for the next chunk, which is empty at the end. The job's process sets this.


class Data:
    """Texts or records, or a table of them."""

    def __init__(self, given: Any, items: Iterable[Any] | None, length: int) -> None:
        """A table has no `items`. The `length` is 0 if it is unknown."""
        self._given, self._items = given, items
        self._kind = re.sub(r"\W", "", type(given).__name__)
        self.name = f"<{self._kind}>.jsonl"
        self.length = length
        self.has_length = items is None or self.length > 0

    def chunks(self, advance: Callable[[int], None] = lambda rows: None) -> Iterator[bytes]:
        """The items as JSON Lines."""
        encode = json.JSONEncoder(ensure_ascii=False, default=_as_json).encode
        chunk = bytearray()
        for row, item in enumerate(self._items or (), 1):
            try:  # a lone surrogate becomes JSON's escape of it
                chunk += encode({"text": item} if isinstance(item, str) else item).encode(errors="backslashreplace")
            except (TypeError, ValueError, RecursionError) as error:
                raise LmshardError(
                    f"Item {row:,} of the {self._kind} cannot be read ({brief(error)}). Each must be one text, or a "
                    "dict that holds only what JSON could: leave other fields out, and join several datasets into one."
                ) from None
            chunk += b"\n"
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
                advance(row)
        yield bytes(chunk)

    def copy_to(self, file: IO[bytes], advance: Callable[[int], None]) -> str:
        """Returns the argument by which a process that inherits the file finds it."""
        import xxhash

        if self._items is None:
            _write_parquet(self._given, file, advance)
        else:
            file.writelines(self.chunks(advance))
        file.seek(0)
        digest = xxhash.xxh3_64()
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
        return f"<{self._kind} {digest.hexdigest()}>.{'parquet' if self._items is None else 'jsonl'}@{file.fileno()}"


def names_or_data(given: Any, may_be_deleted: bool = False) -> Any:
    """What a keyword for inputs was given: `Data`, or else names, which the option will check.

    Strings are texts unless the first is written as a path. A list is the usual way to give names, so it holds texts
    only if the first or most of them cannot be names, and none exists.
    """
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(given, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise LmshardError(f"This dataset has the splits {list(given)}. Give one of them, as in dataset['train'].")
    length = operator.length_hint(given)  # which iter() of a list has too
    if datasets and isinstance(given, datasets.Dataset):  # a transform of the user's runs only as it is iterated
        return Data(given, given if given.format["type"] == "custom" else None, length)
    if hasattr(given, "columns"):  # of pandas, polars or pyarrow
        return Data(given, None, length)
    if hasattr(given, "to_pylist"):  # a column of pyarrow
        return Data(given, (item.as_py() for item in given), length)
    if isinstance(given, Mapping):
        raise LmshardError(
            "A value of type dict is no input. Give a list of names or records, or for columns, pyarrow.table(columns)."
        )
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | set | frozenset | IOBase):
        return given
    rest = iter(given)
    if rest is given:
        rest = _read_once(rest)
    if not (firsts := list(itertools.islice(rest, 1))):
        return []
    first, items = firsts[0], itertools.chain(firsts, rest)
    is_name = isinstance(first, str) and _is_written_as_path(first)
    if isinstance(first, str) and isinstance(given, list | tuple):
        some = given[:_NAMES_TRIED]
        prose = [isinstance(each, str) and _is_prose(each) for each in some]
        is_name = may_be_deleted or not (prose[0] or 2 * sum(prose) > len(some)) or any(map(_exists, some))
    if not is_name and not isinstance(first, os.PathLike | bytes):
        return Data(given, items, length)
    return list(items if may_be_deleted else map(_refuse_text, items))


def _read_once(iterator: Iterator[Any]) -> Iterator[Any]:
    """A call that fails or stops at a limit has read ahead, so another call would lack those items, and not know."""
    if id(iterator) in _partly_read:
        raise LmshardError(
            f"An earlier call has read part of this {type(iterator).__name__}, so some items are gone. Make it again."
        )
    _partly_read[id(iterator)] = iterator
    yield from itertools.chain(iterator)  # which has no `close` to pass on to the caller's generator
    del _partly_read[id(iterator)]


def _is_written_as_path(text: str) -> bool:
    """Whether it names something here, or is one ASCII word with a slash or an extension."""
    return os.path.lexists(text) or bool(re.fullmatch("[!-~]+", text) and re.search(r"/|\.[a-z]+$", text))


def _is_prose(text: str) -> bool:
    """Whether it cannot be a mistyped name: it has lines or is long, or has words and no slash, star or extension."""
    is_words = bool(_BETWEEN_WORDS.search(text)) and not re.search(r"[/*]|\.\w+$", text)
    return not text or is_words or (not _URL.match(text) and ("\n" in text.strip() or len(text) > _LONGEST_NAME))


def _exists(name: Any) -> bool:
    """As a file, a folder, a glob or a list of inputs."""
    if not isinstance(name, str):
        return isinstance(name, os.PathLike)
    path = os.path.expanduser(name.removeprefix("@").replace("\0", " "))
    is_glob = "\n" not in path and len(path) <= _LONGEST_NAME and next(glob.iglob(path, recursive=True), None)
    return os.path.lexists(name) or os.path.lexists(path) or bool(is_glob)


def _refuse_text(name: Any) -> Any:
    if not isinstance(name, str) or not re.search(r"\s", name) or _URL.match(name) or _exists(name):
        return name
    raise LmshardError(f"{name[:80]!r} does not exist, and some of the strings look like paths. {_AS_RECORDS}")


@contextmanager
def remedy_for_texts(inputs: Iterable[Any]) -> Iterator[None]:
    """Adds it to an error that quotes a string which `names_or_data` took for a name, and which may be a text."""
    try:
        yield
    except LmshardError as error:
        names = (name for each in inputs if isinstance(each, list) for name in each[:_NAMES_TRIED])
        quoted = (name for name in names if isinstance(name, str) and clean(name[:40]) in str(error))
        if any(not (_is_written_as_path(name) or _URL.match(name) or _exists(name)) for name in quoted):
            error.args = (f"{error} {_AS_RECORDS}",)
        raise


def _as_json(value: Any) -> Any:
    import msgspec

    if (pandas := sys.modules.get("pandas")) and value is pandas.NA:
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)  # as for dates and dataclasses


def _write_parquet(given: Any, file: IO[bytes], advance: Callable[[int], None]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        is_table = hasattr(given, "columns")
        stored = pa.table(given) if is_table else given.data.table
        rows = max(1, min(_GROUP_ROWS, _GROUP_BYTES * len(stored) // max(1, stored.nbytes)))
        if is_table:
            groups = (stored.slice(first, rows) for first in range(0, len(stored), rows))
        else:  # which follows its filter, shuffle or selection
            stored = stored.select(given.format["columns"])
            groups = given.with_format("arrow").select_columns(stored.column_names).iter(rows)
        # Neither the notes of libraries nor the chunks in memory may change the digest.
        with pq.ParquetWriter(file, stored.schema.remove_metadata(), use_dictionary=False) as writer:
            for number, group in enumerate(groups):
                writer.write_table(group.combine_chunks())
                advance(number * rows + len(group))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise LmshardError(
            f"The {type(given).__name__} cannot be read as a table ({brief(error)}). Give each column one type, or "
            "leave that column out."
        ) from None


def is_from_memory(name: str) -> bool:
    """Of an input's name. That of any other is absolute, a URL or -."""
    return name.startswith("<")


def input_of(argument: str) -> "Input | None":
    """In the job's process, for what `Data.name` or `Data.copy_to` gave."""
    from lmshard.inputs.input import Input  # which loads msgspec, as the caller's process must not

    if not (match := _ARGUMENT.fullmatch(argument)):
        return None
    if not match["digest"]:
        return Input(argument, None, "", seekable=False, pipe=True)
    path = f"/proc/self/fd/{match['descriptor']}"  # each opening of which has its own offset
    return Input(match["name"], os.path.getsize(path), match["digest"], location=path)
