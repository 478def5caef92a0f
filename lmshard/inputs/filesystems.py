"""An input's bytes through fsspec, for any URL that is neither on the web nor in an object store that lmshard knows."""

import gc
import glob
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from lmshard.errors import LmshardError, brief
from lmshard.inputs.batches import Unreachable
from lmshard.inputs.input import Input, bare, remote_input
from lmshard.inputs.retries import Changed, NotFound, Transient, retrying

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified")  # each back end has its own
_CLOSING_SECONDS = 5

_async_clients: set[Any] = set()  # the classes of those that were opened since the last fork


def describe(url: str) -> Input:
    system, path = _open(url)
    return _input_of(url, retrying(lambda: _call(system.info, path)))


def search(system: Any, path: str) -> Any:
    """What an fsspec file system has at or below a path, or that matches it. A name that exists is no pattern."""
    names = path.split("/")
    for depth, name in enumerate(names):
        if glob.has_magic(name) and ("**" in name or not system.exists("/".join(names[: depth + 1]))):
            return system.glob("/".join([*map(glob.escape, names[:depth]), *names[depth:]]), detail=True)
    return system.find(path, detail=True)


def list_files(url: str) -> list[Input]:
    system, path = _open(url)
    found = retrying(lambda: _call(search, system, path))
    files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
    # Some protocols leave the host and credentials out of their paths, so what precedes the path in the URL is kept.
    prefix = url.rstrip("/").removesuffix(path.rstrip("/"))
    if prefix == url.rstrip("/"):  # the URL does not end with the path
        by_url = {system.unstrip_protocol(name): info for name, info in files.items()}
    else:
        by_url = {prefix + name: info for name, info in files.items()}
    return [_input_of(file_url, by_url[file_url]) for file_url in sorted(by_url)]


def read_range(item: Input, start: int, stop: int | None) -> Iterator[bytes]:
    """fsspec has no conditional read. So the file is looked up after each read, before any of the bytes are used."""
    system, path = _open(item.location or "")
    try:
        data = _call(system.cat_file, path, start=start, end=stop)
    except Transient:
        _require_same_file(item, system, path)  # a range fails if the file has shrunk
        raise
    _require_same_file(item, system, path)
    if stop is not None and len(data) > stop - start:
        raise Unreachable(
            f"the store sent {len(data):,} bytes when asked for {stop - start:,}, as it may for an object that has a "
            "Content-Encoding. Remove that from the object, or copy the file to a disk"
        )
    yield data


def _input_of(url: str, info: dict[str, Any]) -> Input:
    return remote_input(url, info["size"], next(iter(_versions(info)), ""))


def _versions(info: dict[str, Any]) -> list[str]:
    return [str(info[key]) for key in _VERSION_KEYS if key in info]


def _require_same_file(item: Input, system: Any, path: str) -> None:
    system.invalidate_cache()  # or an earlier listing would answer
    system.dircache.clear()
    info = _call(system.info, path)
    if info["size"] != item.size:
        raise Changed
    versions = [bare(version) for version in _versions(info) if version]
    if item.version and versions and bare(item.version) not in versions:
        raise Changed


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except FileNotFoundError:
        raise NotFound from None
    except Exception as error:  # every back end has errors of its own
        cause = brief(error)
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise Unreachable(f"access denied ({cause}). Check your credentials") from None
        raise Transient(cause) from None


def _open(url: str) -> tuple[Any, str]:
    """The client for a URL, and the path that it knows the URL by."""
    import fsspec

    # For a chain such as zip://a::gs://b. Otherwise gcsfs starts gRPC, which cannot be stopped and breaks a later fork.
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
    try:
        system, path = fsspec.core.url_to_fs(url)
    except Exception as error:  # some back ends connect at once
        is_missing = isinstance(error, ImportError | ValueError)
        remedy = "Check the address" + (", and install its fsspec package" if is_missing else " and your credentials")
        raise LmshardError(f"Cannot open {url}: {brief(error)}. {remedy}.") from None
    if system.async_impl:
        _async_clients.add(type(system))
    return system, path


def _close_clients() -> None:
    """Before a fork, end the clients and the thread that runs their event loop. Both start again when needed."""
    if not _async_clients:
        return
    import asyncio

    from fsspec import asyn

    while _async_clients:
        _async_clients.pop().clear_instance_cache()
    gc.collect()  # a client closes its connections when it is collected, and needs the loop for that
    loop, thread = asyn.loop[0], asyn.iothread[0]
    if loop is None:
        return
    threads = threading.enumerate()
    try:
        asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result(_CLOSING_SECONDS)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join(_CLOSING_SECONDS)
        asyn.reset_lock()
    loop.close()
    _wait_for_exit([thread for thread in threads if not thread.is_alive()])


def _wait_for_exit(ended: list[threading.Thread]) -> None:
    """`join` returns before a thread's last C code has run. OpenSSL's takes a lock, which a fork would copy as held."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    for thread in ended:
        while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
            time.sleep(0.001)


os.register_at_fork(before=_close_clients)
