"""An input's bytes over HTTP, from the hub too.

Each answer must be from the file that was planned for, and hold the bytes asked for. urllib3 retries a request that
gets no answer, or a server's error. A rate limit and a transfer that stops are left to the caller's `Retries`.
"""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lmshard.errors import LmshardError, brief
from lmshard.inputs.batches import Unreachable
from lmshard.inputs.hub import hub_headers
from lmshard.inputs.input import Input, of_url, query_digest, redact, strong
from lmshard.inputs.retries import ATTEMPTS, Changed, RateLimited, Transient, given_up
from lmshard.storage import Location, locate
from lmshard.storage.backoff import TOO_MANY_REQUESTS, asked_wait, backoff, pause

_CHUNK = 1 << 16
_LONGEST_WAIT = 300.0  # that a failing server may ask for
_CONNECT_TIMEOUT = 15
_READ_TIMEOUT = 120
_MOST_REDIRECTS = 10
_PARTIAL_CONTENT = 206
_RETRIED_STATUSES = (408, *range(500, 600))
_RANGE_NOT_SATISFIABLE = 416
_EXPIRED = (400, 401, 403, 404, 410)  # stores differ in how they refuse an old signature
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)
_REMEDIES = {
    401: "Give credentials (for the hub, set HF_TOKEN or run `hf auth login`)",
    403: "Check that you have access (a gated dataset's terms must be accepted) and that a signed URL is still valid",
    404: "Check the address",
}

_HUB_FILE_PATH = re.compile(
    r"(?P<repository>(datasets/|spaces/)?([\w.-]+/)?[\w.-]+)/resolve/(refs/(convert|pr)/)?[^/?#]+/(?P<path>[^?#]+)"
)
_ADDRESS_FOLDER = "addresses"
_LOCK_TIMEOUT = 3600  # the worker that is asking may have to wait out a rate limit


class _Address(Struct, frozen=True):
    """Where the hub redirects a request for a file."""

    url: str  # may hold a secret
    commit: str  # empty if the hub named none


_addresses: dict[str, _Address] = {}  # by /resolve/ URL


def describe(url: str) -> Input:
    item = Input(redact(url), None, "", location=url, query=query_digest(url))
    if is_hub_file(url):
        item = replace(item, headers=hub_headers(), on_hub=True)
    with _get(item, {"Range": "bytes=0-0"}) as response:  # not HEAD: a signed URL is valid for one method only
        is_empty = response.status_code == _RANGE_NOT_SATISFIABLE
        size = 0 if is_empty else _file_size(response)
        seekable = is_empty or (response.status_code == _PARTIAL_CONTENT and size is not None)
        version = next(iter(_versions(response)), "")
    address = _addresses.get(url)
    known_as = _pinned_name(url, address.commit) if address and address.commit else of_url(url, size, version)
    return replace(item, size=size, version=version, seekable=seekable, identity=known_as)


def read_range(item: Input, start: int, stop: int) -> Iterator[bytes]:
    """Bytes [start, stop), or the first of them."""
    with _get(item, {"Range": f"bytes={start}-{stop - 1}"}) as response:
        _require_same_file(item, response)
        if response.status_code == _PARTIAL_CONTENT:
            stop = _checked_stop(response, start, stop)
            yield from _body(response, stop - start)
            return
        at = 0  # a server may ignore the range and send the whole file
        for chunk in _body(response, item.size):
            if piece := chunk[max(0, start - at) : stop - at]:
                yield piece
            at += len(chunk)
            if at >= stop:
                return


def read_whole(item: Input) -> Iterator[bytes]:
    with _get(item, {}) as response:
        _require_same_file(item, response)
        if response.status_code == _PARTIAL_CONTENT:
            raise Transient("the server sent a part of the file when asked for all of it")
        yield from _body(response, item.size)


def _require_same_file(item: Input, response: Any) -> None:
    if response.status_code == _RANGE_NOT_SATISFIABLE:
        raise Changed
    size = _file_size(response)
    if None not in (size, item.size) and size != item.size:
        raise Changed
    is_pinned = item.name.startswith("hf://")  # its version is the commit in its URL, not an ETag
    versions = _versions(response)
    if versions and not is_pinned and item.version not in versions:
        raise Changed


def _versions(response: Any) -> list[str]:
    found = (strong(response.headers.get("ETag", "")), response.headers.get("Last-Modified", ""))
    return [version for version in found if version]


def _file_size(response: Any) -> int | None:
    if response.status_code == _PARTIAL_CONTENT:
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        total = response.headers.get("Content-Length", "")
    return int(total) if total.strip().isdecimal() else None


def _checked_stop(response: Any, start: int, stop: int) -> int:
    """Where a partial answer ends. It may hold fewer bytes than were asked for, but no others."""
    header = response.headers.get("Content-Range", "").strip()
    match = _CONTENT_RANGE.fullmatch(header)
    if not match or int(match[1]) != start or not start <= int(match[2]) < stop:
        raise Transient(f"asked for bytes {start}-{stop - 1}, the server sent Content-Range {header[:80]!r}")
    length = int(match[2]) + 1 - start
    if response.headers.get("Content-Length", str(length)).strip() != str(length):
        raise Transient(f"the server's Content-Length does not fit its Content-Range {header[:80]!r}")
    return start + length


def _body(response: Any, most: int | None) -> Iterator[bytes]:
    import urllib3

    received = 0
    try:
        for chunk in response.raw.stream(_CHUNK, decode_content=False):
            received += len(chunk)
            if most is not None and received > most:
                raise Changed
            yield chunk
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise Transient(f"the connection broke ({type(error).__name__})") from None


def _get(item: Input, headers: dict[str, str]) -> Any:
    url = item.location or ""
    if not item.on_hub:
        return _accepted(_send(url, headers))
    expired = None
    while True:
        address, is_new = _find_address(item, expired, lambda: _resolve(url, item.headers))
        credentials = item.headers if _same_origin(address.url, url) else {}
        response = _send(address.url, credentials | headers)
        if is_new or response.status_code not in _EXPIRED:
            return _accepted(response)
        response.close()
        expired = address


def _resolve(url: str, credentials: dict[str, str]) -> _Address:
    """Follow the hub's redirects until one leaves it. No range is named, since the address must serve them all."""
    commit = ""
    for _ in range(_MOST_REDIRECTS):
        with _send(url, credentials, follow=False) as response:
            commit = response.headers.get("X-Repo-Commit", commit)
            if not response.is_redirect:
                _accepted(response)
                return _Address(url, commit)
            target = urljoin(url, response.headers["Location"])
        if not _same_origin(target, url):
            return _Address(target, commit)
        url = target
    raise Unreachable(f"the hub redirects in a circle. {_REMEDIES[404]}")


def _same_origin(first: str, second: str) -> bool:
    return urlsplit(first.lower())[:2] == urlsplit(second.lower())[:2]


def _send(url: str, headers: dict[str, str], follow: bool = True) -> Any:
    """`requests` drops the Authorization header when it follows a redirect to another origin."""
    import requests

    try:
        return _session().get(
            url,
            headers={"Accept-Encoding": "identity", **headers},
            stream=True,
            allow_redirects=follow,
            timeout=(_CONNECT_TIMEOUT, _READ_TIMEOUT),
        )
    except ValueError as error:  # not quoted, since it may hold any part of the URL
        cause = f"the URL, or one that it redirects to, is malformed ({type(error).__name__})"
        raise Unreachable(f"{cause}. {_REMEDIES[404]}") from None
    except requests.RequestException as error:
        cause = brief(error)
        if isinstance(error, requests.TooManyRedirects) or "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise Unreachable(f"{cause}. {_REMEDIES[404]}") from None
        is_retried = isinstance(error, requests.ConnectionError) and not isinstance(error, requests.exceptions.SSLError)
        raise (given_up(cause) if is_retried else Transient(cause)) from None


def _accepted(response: Any) -> Any:
    status = response.status_code
    if status < 300 or status == _RANGE_NOT_SATISFIABLE:
        return response
    response.close()
    if status == TOO_MANY_REQUESTS:
        raise RateLimited(response)
    if status in _RETRIED_STATUSES:
        raise given_up(f"HTTP {status} {response.reason}")
    raise Unreachable(f"HTTP {status} {response.reason}. {_REMEDIES.get(status, _REMEDIES[404])}")


@functools.cache
def _session() -> Any:
    import requests
    import urllib3

    class Retry(urllib3.Retry):
        def sleep(self, response: Any = None) -> None:
            asked = min(_LONGEST_WAIT, asked_wait(response.headers)) if response else 0
            pause(f"HTTP {response.status}" if response else "no answer", max(asked, backoff(len(self.history))))

    # `other` are failures of TLS, of which a bad certificate must fail at once.
    retry = Retry(
        ATTEMPTS - 1,
        other=0,
        status_forcelist=_RETRIED_STATUSES,
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)  # its warning of a retry quotes a signed URL
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return session


def _close_session() -> None:
    """A forked worker must not share its parent's connections."""
    if _session.cache_info().currsize:
        _session().close()
        _session.cache_clear()


os.register_at_fork(before=_close_session)


# Where the hub's files can be fetched.
#
# The hub limits `/resolve/` requests, but answers each with a signed address that serves until it expires. A process
# keeps the addresses that it has seen. A run's workers also share them through files, so that only one of them asks.


def shared_in(work_folder: Location, inputs: Sequence[Input]) -> list[Input]:
    """The same inputs, whose readers will share addresses through this folder, if it can keep a secret."""
    if work_folder.is_remote:
        return list(inputs)
    folder = str(work_folder / _ADDRESS_FOLDER)
    return [replace(item, address_folder=folder) if item.on_hub else item for item in inputs]


def _find_address(item: Input, expired: _Address | None, resolve: Callable[[], _Address]) -> tuple[_Address, bool]:
    """An address other than the expired one, and whether the hub was asked for it just now."""
    url = item.location or ""
    address = _addresses.get(url)
    if address is not None and address != expired:
        return address, False
    with _shared_file(item) as file:
        address = _read_address(file)
        is_new = False
        if address is None or address == expired:
            address = resolve()
            is_new = True
            _write_address(file, address)
    _addresses[url] = address
    return address, is_new


@contextmanager
def _shared_file(item: Input) -> Iterator[Location | None]:
    """The input's file, locked. Sharing only saves requests, so the run goes on without the file or the lock."""
    if not item.address_folder:
        yield None
        return
    folder = locate(item.address_folder) / hashlib.sha256((item.location or "").encode()).hexdigest()[:32]
    with ExitStack() as stack:
        with suppress(OSError, LmshardError):
            folder.make_folder()
            stack.enter_context(folder.locked(_LOCK_TIMEOUT))
        yield folder / "address.json"


def _read_address(file: Location | None) -> _Address | None:
    if file is not None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode(file.read(), type=_Address)
    return None


def _write_address(file: Location | None, address: _Address) -> None:
    if file is not None:
        with suppress(OSError):
            file.write(msgspec.json.encode(address), durable=False, private=True)


def is_hub_file(url: str) -> bool:
    return _match_hub_file(url) is not None


def _pinned_name(file_url: str, commit: str) -> str:
    """The hf:// name of the same file."""
    match = _match_hub_file(file_url)
    assert match
    return f"hf://{match['repository']}@{commit}/{unquote(match['path'])}"


def _match_hub_file(url: str) -> re.Match[str] | None:
    # The text is compared, not the parsed host: parsers disagree on odd URLs, and this decides who gets the token.
    prefix = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/") + "/"
    if not url.lower().startswith(prefix.lower()):
        return None
    return _HUB_FILE_PATH.match(url[len(prefix) :])
