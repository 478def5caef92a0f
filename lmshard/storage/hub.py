"""A folder of a dataset repository on the Hugging Face hub, read at one commit through the hub's standard cache.

The commit's list of files says what exists, so a folder is known to be a dataset before any of it is fetched, and a
cache that holds half of it is never taken for the whole. A file that has been fetched is read as any other on the
disk. Its address stays the user's URL, for messages and loader states.

Processes that share a cache take turns under one lock, so the first fetches and the others find the files there. What
is in the cache at a known commit costs neither a lock nor a request.
"""

import errno
import glob
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from lmshard.errors import LmshardError, brief, explain, tell, warn
from lmshard.storage.backoff import TOO_MANY_REQUESTS, RateLimit
from lmshard.storage.local import LocalLocation
from lmshard.storage.location import FileInfo, Location, StoreError

T = TypeVar("T")

ACCEPT_TERMS = "Accept its terms on the hub, and set HF_TOKEN or run `hf auth login`"
COMMIT = re.compile(r"[0-9a-f]{40}")
# Only `HubLocation.pinned` writes the part after #.
_URL = re.compile(
    r"(?P<root>(?i:hf)://datasets/(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/#]+|[^/#]+))?)"
    rf"(?P<path>/.*?)?(?:#(?P<commit>{COMMIT.pattern}))?"
)
_ANSWER_SECONDS = 10  # after which the hub counts as down, when it is asked for a branch's commit


def refuse_output(url: str) -> NoReturn:
    raise LmshardError(
        f"lmshard does not write to the hub ({url}). Give -o a folder, and publish that with "
        "`hf upload OWNER/NAME FOLDER --repo-type dataset`."
    )


class HubLocation(Location):
    """Making one sends no request. All that derive from it share its commit."""

    __slots__ = ("_path", "_repository")

    def __init__(self, repository: "_Repository", path: str) -> None:
        super().__init__(f"{repository.url}/{path}".rstrip("/"))
        self._repository = repository
        self._path = path

    @classmethod
    def at(cls, url: str) -> "HubLocation":
        match = _URL.fullmatch(url)
        if match is None or ".." in re.split("[/@]", unquote(url)):
            raise LmshardError(
                f"{url} is no address of a dataset on the hub. Write it as hf://datasets/owner/name[@revision][/folder]."
            )
        revision = unquote(match["revision"] or "main")
        repository = _Repository(match["root"], match["name"], revision, match["commit"])
        return cls(repository, "/".join(part for part in (match["path"] or "").split("/") if part not in ("", ".")))

    def __truediv__(self, name: str) -> "HubLocation":
        return HubLocation(self._repository, posixpath.join(self._path, name))

    @property
    def parent(self) -> "HubLocation":
        return HubLocation(self._repository, posixpath.dirname(self._path))

    @property
    def pinned(self) -> str:
        return f"{self.address}#{self._repository.commit}"

    def resolved(self) -> Location:
        return (self._repository.snapshot / self._path).resolved()

    def is_file(self) -> bool:
        return self._path in self._repository.sizes

    def is_folder(self) -> bool:
        return self._path in self._repository.folders

    def names(self) -> list[str]:
        return list(self._repository.folders.get(self._path, ()))

    def download(self, names: Iterable[str]) -> None:
        files = [self / name for name in names]
        if absent := next((file for file in files if not file.is_file()), None):
            raise LmshardError(f"{absent} is missing. Upload the whole dataset, or name a revision that has it.")
        self._repository.fetch([file._path for file in files])

    def info(self) -> FileInfo | None:
        return self._cached().info() if self.is_file() else None

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return self._cached().read(start, stop)

    def map(self, scattered: bool = False) -> NDArray[np.uint8]:
        return self._cached().map(scattered)

    def _cached(self) -> Location:
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such file", self.address)
        return self._repository.file(self._path)

    def is_locked(self) -> bool:
        return False

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse_output(self.address)

    require_writable = writing = make_folder = move_to = flush = locked = _refuse
    remove = remove_if_empty = remove_tree = remove_unfinished = _refuse


class _Repository:
    """One revision of a repository, and its folder in the cache."""

    def __init__(self, url: str, name: str, revision: str, commit: str | None) -> None:
        self.url = url
        self._name = name
        self._revision = revision
        self._known_commit = revision if COMMIT.fullmatch(revision) else commit
        self._fetched: set[str] = set()

    @cached_property
    def commit(self) -> str:
        """A branch or tag is looked up once. Without the hub, it stands where the cache last saw it."""
        if self._known_commit:
            return self._known_commit
        ref = self._folder / "refs" / self._revision
        last_seen = ref.read().decode().strip() if ref.is_file() else None
        api = self._hub.HfApi()
        try:
            info = self._ask(api.dataset_info, self._name, revision=self._revision, timeout=_ANSWER_SECONDS)
        except _Unreachable:
            if not last_seen:
                raise
            if not self._hub.constants.HF_HUB_OFFLINE:
                warn(f"The hub does not answer, so {self.url} is read from the cache, at commit {last_seen}.")
            return last_seen
        if info.sha != last_seen:
            with suppress(OSError):  # a cache may be read-only
                ref.parent.make_folder()
                ref.write(info.sha.encode(), durable=False)
        return str(info.sha)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of all the commit's files, by path."""
        listing = self._folder / "lmshard" / f"{self.commit}.json"
        if not listing.is_file():
            with self._locked():
                if not listing.is_file():
                    sizes = self._ask(self._list)
                    listing.parent.make_folder()
                    listing.write(json.dumps(sizes).encode())
        return dict(json.loads(listing.read()))

    def _list(self) -> dict[str, int]:
        entries = self._hub.HfApi().list_repo_tree(
            self._name, recursive=True, revision=self.commit, repo_type="dataset"
        )
        return {entry.path: entry.size for entry in entries if isinstance(entry, self._hub.hf_api.RepoFile)}

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """The names in each folder, by path."""
        folders: dict[str, set[str]] = {"": set()}
        for path in self.sizes:
            while path:
                path, _, name = path.rpartition("/")
                folders.setdefault(path, set()).add(name)
        return folders

    @cached_property
    def snapshot(self) -> Location:
        return self._folder / "snapshots" / self.commit

    def file(self, path: str) -> Location:
        """It is fetched at most once, so a cache that is cleared in mid-run counts as a dataset that was removed."""
        if path not in self._fetched:
            if self._absent([path]):
                with self._locked():
                    self._download(self._hub.hf_hub_download, filename=path)
            self._fetched.add(path)
        return self.snapshot / path

    def fetch(self, paths: list[str]) -> None:
        if self._absent(paths):
            with self._locked():
                if absent := self._absent(paths):
                    self._announce(absent)
                    self._download(self._hub.snapshot_download, **_patterns(absent))
        for path in paths:  # without the hub, snapshot_download may return with what the cache had
            self.file(path)

    def _absent(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not (self.snapshot / path).is_file()]

    def _announce(self, paths: list[str]) -> None:
        if not self._hub.utils.are_progress_bars_disabled() and not self._hub.constants.HF_HUB_OFFLINE:
            size = sum(self.sizes[path] for path in paths)
            tell(f"Fetching {size / 1e6:,.1f} MB of {self.url}, at commit {self.commit}, into {self._cache}.")

    def _download(self, function: Callable[..., object], **which: Any) -> None:
        self._ask(function, self._name, repo_type="dataset", revision=self.commit, cache_dir=str(self._cache), **which)

    def _ask(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """One call of the hub's client, which is made again after a rate limit."""
        rate_limit = RateLimit()
        while True:
            try:
                return function(*arguments, **keywords)
            except Exception as error:  # the client raises dozens of kinds, which differ between its versions
                refusals = [response for response in _responses(error) if response.status_code == TOO_MANY_REQUESTS]
                if not refusals or rate_limit.has_lasted_too_long:
                    raise self._explain(error) from None
            rate_limit.wait(f"The hub limits the requests for {self.url}", refusals[0].headers)

    def _explain(self, error: Exception) -> StoreError:
        kinds = error_kinds(error)
        if "OfflineModeIsEnabled" in kinds:
            return _Unreachable(
                f"HF_HUB_OFFLINE is set, and {self._cache} lacks some of {self.url}. Run `lmshard inspect` on the same "
                "URL once where the hub can be reached. It fetches only what the cache lacks."
            )
        if is_transient(error):
            return _Unreachable(
                f"The hub does not answer ({brief(error)}), and {self._cache} lacks some of {self.url}. Check the "
                "network and HF_ENDPOINT, then try again. What was fetched is kept."
            )
        if "GatedRepoError" in kinds:
            return StoreError(f"{self.url} is gated. {ACCEPT_TERMS}.")
        if "RevisionNotFoundError" in kinds:
            return StoreError(f"{self.url} names no branch, tag or commit of {self._name}. Check the part after @.")
        if "RepositoryNotFoundError" in kinds:
            return StoreError(f"The hub shows no dataset {self._name}. Check the name; a private one needs HF_TOKEN.")
        if isinstance(error, OSError) and error.errno:
            return StoreError(
                f"Cannot fetch {self.url} into {self._cache}, which HF_HUB_CACHE can move: {explain(error)}"
            )
        return StoreError(f"The hub cannot serve {self.url} ({brief(error)}). Check the address, and try again.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The client's own locks come after its request for each file, which every rank would send."""
        folder = self._cache / ".locks" / self._folder.name
        try:
            folder.make_folder()
            with self._hub.utils.WeakFileLock(str(folder / "lmshard.lock")):
                yield
        except OSError as error:
            raise self._explain(error) from None

    @cached_property
    def _cache(self) -> Location:
        return LocalLocation(os.path.abspath(os.path.expanduser(self._hub.constants.HF_HUB_CACHE)))

    @cached_property
    def _folder(self) -> Location:
        return self._cache / f"datasets--{self._name.replace('/', '--')}"

    @property
    def _hub(self) -> Any:
        try:
            import huggingface_hub.constants
            import huggingface_hub.utils
        except ImportError:
            raise LmshardError(f"Reading {self.url} needs the hub's client: pip install huggingface_hub") from None
        return huggingface_hub


def _patterns(paths: list[str]) -> dict[str, list[str]]:
    """One for each folder, since the client matches every file of the repository with every pattern."""
    series = defaultdict(list)
    for path in paths:
        series[posixpath.dirname(path), posixpath.splitext(path)[1]].append(path)
    allowed, ignored = [], []
    for (_, suffix), members in series.items():
        start = glob.escape(os.path.commonprefix([path.removesuffix(suffix) for path in members]))
        allowed.append(f"{start}{'*' if len(members) > 1 else ''}{glob.escape(suffix)}")
        ignored.append(f"{start}*/*")  # a * also matches the folders below
    return {"allow_patterns": allowed, "ignore_patterns": ignored}


# The errors of the hub's client.


class _Unreachable(StoreError):
    pass


def is_transient(error: BaseException) -> bool:
    is_unanswered = bool(error_kinds(error) & {"TransportError", "ConnectionError", "Timeout"})
    return is_unanswered or any(response.status_code >= 500 for response in _responses(error))


def error_kinds(error: BaseException) -> set[str]:
    """The names of the classes of an error and its causes, which spares importing each library that defines one."""
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _responses(error: BaseException) -> list[Any]:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return [response for response in responses if response is not None]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
