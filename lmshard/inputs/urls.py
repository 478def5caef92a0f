"""Bytes from a URL: in an object store, over HTTP (http.py), or through fsspec (filesystems.py).

`describe` and `list_files` record a file's size and version, and `fetch` streams its bytes, going on from where a
transfer stopped. Every answer is checked against that size and version, so that two versions of a file are never
spliced. Object stores are reached as datasets are, through the I/O worker, which outlasts their failures.
"""

import fnmatch
import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager

import xxhash

from lmshard.errors import LmshardError
from lmshard.inputs import filesystems, http
from lmshard.inputs.batches import Unreachable
from lmshard.inputs.input import Input, is_web_url, remote_input, require_well_formed
from lmshard.inputs.retries import Changed, NotFound, Retries, Transient, retrying
from lmshard.storage.connection import ObjectInfo
from lmshard.storage.location import StoreError, unless_denied
from lmshard.storage.object_store import RemoteLocation

# Requests grow, so that a run which stops early has fetched little and a long one makes few.
_FIRST_REQUEST = 1 << 16
_LARGEST_REQUEST = 32 << 20
_CHUNK = 1 << 16

# An access point's ARN and a container@account are forms that only fsspec's back ends know.
_STORE_URL = re.compile(r"(?P<scheme>s3a?|gc?s|az)://(?!arn:|[^/:]*@)(?P<bucket>[^/]*)/?(?P<key>.*)", re.IGNORECASE)
_STORE_ALIASES = {"s3a": "s3", "gcs": "gs"}


def describe(url: str) -> Input:
    """The size and version of a remote file."""
    require_well_formed(url)
    with _naming(url):
        if is_web_url(url):
            return retrying(lambda: http.describe(url))
        if _STORE_URL.match(url):
            return _describe_object(url)
        return filesystems.describe(url)


def list_files(url: str) -> list[Input]:
    """The file of this name, or else those below it or that match it as a glob, sorted by URL."""
    with _naming(url):
        return _list_objects(url) if _STORE_URL.match(url) else filesystems.list_files(url)


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise LmshardError(f"{url}: {error}.") from None


def fetch(item: Input, start: int, stop: int | None = None) -> Iterator[bytes]:
    """Bytes [start, stop) in small chunks. Without `stop`, up to the end of the file."""
    if item.seekable and item.size is not None:
        request = _FIRST_REQUEST if stop is None else _LARGEST_REQUEST
        return _in_ranges(item, start, item.size if stop is None else stop, request)
    assert (start, stop) == (0, None), "a file without ranges is read whole"
    return _whole(item)


def _in_ranges(item: Input, start: int, stop: int, request: int) -> Iterator[bytes]:
    url = item.location or ""
    read = http.read_range if is_web_url(url) else _read_object if _STORE_URL.match(url) else filesystems.read_range
    retries = Retries()
    while start < stop:
        until = min(stop, start + request)
        try:
            for chunk in _in_chunks(read(item, start, until)):
                start += len(chunk)
                retries.reset()
                yield chunk
            if start < until:
                raise Transient("the connection closed early")
            request = min(2 * request, _LARGEST_REQUEST)
        except Transient as error:
            retries.wait(error)


def _whole(item: Input) -> Iterator[bytes]:
    """Each attempt begins at the first byte, and must repeat exactly what the earlier ones gave."""
    is_web = is_web_url(item.location or "")
    retries = Retries()
    given = 0
    given_hash = xxhash.xxh3_128()
    while True:
        repeated_hash = xxhash.xxh3_128()
        to_repeat = given
        try:
            for chunk in _in_chunks(http.read_whole(item) if is_web else filesystems.read_range(item, 0, None)):
                if to_repeat:
                    repeated, chunk = chunk[:to_repeat], chunk[to_repeat:]
                    repeated_hash.update(repeated)
                    to_repeat -= len(repeated)
                    if not to_repeat and repeated_hash.digest() != given_hash.digest():
                        raise Changed
                if chunk:
                    given += len(chunk)
                    given_hash.update(chunk)
                    retries.reset()
                    yield chunk
            if to_repeat or given < (item.size or 0):
                raise Transient("the connection closed early")
            return
        except Transient as error:
            retries.wait(error)


def _in_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    return (bytes(piece[at : at + _CHUNK]) for piece in pieces for at in range(0, len(piece), _CHUNK))


# Object stores.


def _object_at(url: str) -> RemoteLocation:
    parts = _STORE_URL.match(url)
    assert parts
    scheme = parts["scheme"].lower()
    return RemoteLocation.of_key(f"{_STORE_ALIASES.get(scheme, scheme)}://{parts['bucket']}", parts["key"])


def _describe_object(url: str) -> Input:
    info = _object_at(url).head()
    if info is None:
        raise NotFound
    return remote_input(url, info.size, _object_version(url, info))


def _object_version(url: str, info: ObjectInfo) -> str:
    """In forms that `is_same` can compare with those that s3fs and gcsfs gave."""
    if url.lower().startswith("g"):
        return f"{info.etag}#{info.generation}"
    return f'"{info.etag or info.modified}"'


def _list_objects(url: str) -> list[Input]:
    named = _object_at(url)
    info = None if url.endswith("/") else unless_denied(named.head)
    if info and info.size:  # an empty one may only mark a folder
        return [remote_input(url, info.size, _object_version(url, info))]
    scheme, _, rest = url.rstrip("/").partition("://")
    bucket, *names = rest.split("/")
    root = _object_at(f"{scheme}://{bucket}")
    found = _match_objects(root, names)

    def described(address: str) -> Input | None:
        """A listing gives no generation, and gives a folder's marker, `name/`, as the empty file `name`."""
        is_enough = found[address].size and not address.startswith("gs:")
        info = found[address] if is_enough else RemoteLocation(address).head()
        name = f"{scheme}://{address.partition('://')[2]}"
        return info and remote_input(name, info.size, _object_version(name, info))

    return list(filter(None, root.map_concurrently(described, sorted(found))))


def _match_objects(folder: RemoteLocation, names: list[str], is_glob: bool = False) -> dict[str, ObjectInfo]:
    """By address. A name that exists is no pattern. Only the folders that can hold a match are listed."""
    if not names or "**" in names[0]:
        from fsspec.utils import glob_translate

        pattern = re.compile(glob_translate("/".join(names or ["**"])))
        return {f"{folder}/{path}": info for path, info in folder.tree().items() if pattern.match(path)}
    name, *rest = names
    if not glob.has_magic(name) and (rest or not is_glob):
        return _match_objects(folder / name, rest, is_glob)
    files, folders = folder.listing()
    if name in folders and (rest or not is_glob):
        return _match_objects(folder / name, rest, is_glob)
    if not rest:
        return {f"{folder}/{each}": files[each] for each in ([name] if name in files else fnmatch.filter(files, name))}
    matches = folder.map_concurrently(
        lambda each: _match_objects(folder / each, rest, True), fnmatch.filter(folders, name)
    )
    return {address: info for some in matches for address, info in some.items()}


def _read_object(item: Input, start: int, stop: int) -> Iterator[bytes]:
    url = item.location or ""
    try:
        for data, info in _object_at(url).pieces(start, stop):
            if (info.size, _object_version(url, info)) != (item.size, item.version):
                raise Changed
            yield data
    except FileNotFoundError:
        raise NotFound from None
    except StoreError as error:
        raise Unreachable(str(error).rstrip(".")) from None
