"""Datasets and files on the Hugging Face hub, each pinned to one commit.

For a name such as `owner/name`, `datasets` lists the split's files. lmshard reads them itself, as URLs, wherever that
gives the same rows, and otherwise streams the rows through `datasets`. An `hf://` URL is listed by the hub's client.
"""

import copy
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lmshard.errors import LmshardError, brief, did_you_mean_path
from lmshard.fields import find_path
from lmshard.inputs.batches import BatchFilter, Reading, RecordBatch, Unreachable
from lmshard.inputs.filesystems import search
from lmshard.inputs.filter import LacksFields, RecordFilter
from lmshard.inputs.input import HubStream, Input, suggested_format
from lmshard.inputs.retries import RateLimited, Transient, retrying
from lmshard.storage.backoff import TOO_MANY_REQUESTS
from lmshard.storage.hub import ACCEPT_TERMS, COMMIT, error_kinds, is_transient

# A card that sets one of these changes the rows, so only `datasets` can read its files.
_ROW_OPTIONS = {"columns": None, "filters": None, "field": None, "encoding": "utf-8", "encoding_errors": None}
_STREAM_ROWS = 256
_STREAM_NAME = re.compile(
    r"hf://datasets/(?P<dataset>.+?)@(?P<commit>\w+)#(?P<subset>.+)/(?P<split>[^/]+)/(?P<share>\d+)"
)


def find_on_hub(name: str, subset: str | None, split: str, revision: str | None, download: bool) -> list[Input]:
    """The files of a split, pinned to a commit."""
    datasets = _datasets()
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=revision, **_no_scripts())
        if builder.name == "cache":
            raise ConnectionError("the hub did not answer, and a cached copy may be of another version")
        files = builder.config.data_files
        if split not in files:
            raise LmshardError(
                f"{name} has no split {split!r}. Choose one of {', '.join(map(str, files))} with --split."
            )
        if _reads_natively(builder, files[split]):
            return [_hub_file(url, download) for url in files[split]]
        commit = COMMIT.findall(builder.base_path)[0]
        subset = builder.config.name
        shares = _stream(name, subset, split, commit).num_shards
    except Exception as error:  # `datasets` and the hub client raise dozens of kinds
        raise LmshardError(_explain(name, error)) from None
    streams = [HubStream(name, subset, split, commit, share, shares) for share in range(shares)]
    label = f"hf://datasets/{name}@{commit}#{subset}/{split}"
    return [Input(f"{label}/{stream.share}", None, commit, seekable=False, stream=stream) for stream in streams]


def pin(url: str, commits: dict[str, str]) -> str:
    """An hf:// URL with a commit in place of its branch or tag. `commits` holds those that were looked up before."""
    hub = hub_library()
    try:
        found = _retried(lambda: hub.HfFileSystem().resolve_path(url))
        revision = f"{found.repo_type} {found.repo_id} {found.revision}"
        if COMMIT.fullmatch(found.revision):
            commits[revision] = found.revision
        elif revision not in commits:
            where = {"repo_id": found.repo_id, "repo_type": found.repo_type, "revision": found.revision}
            commits[revision] = _retried(lambda: hub.HfApi().repo_info(**where)).sha
    except Exception as error:
        raise LmshardError(_explain(url, error)) from None
    repository = hub.constants.REPO_TYPES_URL_PREFIXES.get(found.repo_type, "") + found.repo_id
    return f"hf://{repository}@{commits[revision]}/{found.path_in_repo}".rstrip("/")


def list_files(pinned_url: str) -> list[Input]:
    """The files that match a glob, or lie at or below a path, sorted by name."""
    try:
        found = _retried(lambda: _search(pinned_url))
        files = {f"hf://{path}": info for path, info in found.items() if info["type"] == "file"}
        return [_hub_file(url, download=False, info=files[url]) for url in sorted(files)]
    except Exception as error:
        raise LmshardError(_explain(pinned_url, error)) from None


def find_again(name: str) -> Input:
    """The input that was given this name."""
    try:
        if match := _STREAM_NAME.fullmatch(name):
            shares = find_on_hub(match["dataset"], match["subset"], match["split"], match["commit"], download=False)
            return shares[int(match["share"])]
        return _hub_file(pin(name, {}), download=False)
    except Exception as error:
        raise LmshardError(_explain(name, error)) from None


def read_stream(stream: HubStream, reading: Reading, record_filter: RecordFilter | None) -> Iterator[RecordBatch]:
    """One share of a dataset, through `datasets`."""
    row = 0
    try:
        data = _stream(stream.dataset, stream.subset, stream.split, stream.commit).shard(stream.shares, stream.share)
        outline = dict.fromkeys(data.column_names or ())
        paths = (find_path(outline, field.partition(".")[0]) for field in reading.columns or reading.text_fields)
        wanted = list(dict.fromkeys(path[0] for path in paths if path))
        where: BatchFilter | None = None
        if record_filter:
            from lmshard.inputs.arrow import StreamFilter  # which loads pyarrow

            stream_filter = StreamFilter(record_filter, data.features.arrow_schema if data.features else None, wanted)
            where, wanted = stream_filter.apply, stream_filter.columns
        records = iter(data.select_columns(wanted) if wanted else data)
        while values := list(itertools.islice(records, _STREAM_ROWS)):
            row += len(values)
            batch = RecordBatch(range(row - len(values) + 1, row + 1), values, row)
            yield where(batch) if where else batch
    except LacksFields:
        raise
    except Exception as error:
        cause = brief(error)
        raise Unreachable(
            f"`datasets` failed after row {row} ({cause}). Run the same command again to resume"
        ) from None


@functools.cache
def hub_library() -> Any:
    """`huggingface_hub`, made to wait out a rate limit in every request, including those that `datasets` sends."""
    import huggingface_hub
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    default = huggingface_hub.get_session()  # copied, since its hooks keep HF_HUB_OFFLINE working
    if hasattr(huggingface_hub, "set_client_factory"):
        settings = {name: getattr(default, name) for name in ("event_hooks", "follow_redirects", "timeout")}
        huggingface_hub.set_client_factory(lambda: _with_retries(type(default)(**settings)))
        os.register_at_fork(before=huggingface_hub.close_session)
    else:  # before 1.0, which transformers 4 needs, each process has a session of `requests`
        huggingface_hub.configure_http_backend(lambda: _with_retries(copy.deepcopy(default)))
    return huggingface_hub


def hub_headers() -> dict[str, str]:
    """These hold the user's token, if there is one."""
    return dict(hub_library().utils.build_hf_headers(library_name="lmshard"))


def _with_retries(client: Any) -> Any:
    """Both `httpx` and `requests` pass every request through the client's `send`."""
    send = client.send

    def send_once(request: Any, options: dict[str, Any]) -> Any:
        response = send(request, **options)
        if response.status_code == TOO_MANY_REQUESTS:
            response.close()
            raise RateLimited(response)
        return response

    def send_with_retries(request: Any, **options: Any) -> Any:
        return retrying(lambda: send_once(request, options))

    client.send = send_with_retries
    return client


def _datasets() -> Any:
    import datasets

    hub_library()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    datasets.config.USE_PARQUET_EXPORT = False  # the hub's own conversion may be of another commit
    return datasets


def _stream(name: str, subset: str | None, split: str, commit: str) -> Any:
    return _datasets().load_dataset(name, subset, split=split, revision=commit, streaming=True, **_no_scripts())


def _no_scripts() -> dict[str, bool]:
    """Before 4.0, `datasets` would offer to run a repository's code. Since then it complains of the argument."""
    return {"trust_remote_code": False} if _datasets().__version__.startswith("3.") else {}


def _reads_natively(builder: Any, urls: list[str]) -> bool:
    return (
        builder.name in ("parquet", "json", "arrow")
        and all(getattr(builder.config, option, default) == default for option, default in _ROW_OPTIONS.items())
        and all(url.startswith("hf://") and suggested_format(url) for url in urls)
    )


def _hub_file(url: str, download: bool, info: dict[str, Any] | None = None) -> Input:
    hub = hub_library()
    system = hub.HfFileSystem()
    found = system.resolve_path(url)
    commit = found.revision
    where = {"repo_id": found.repo_id, "filename": found.path_in_repo, "repo_type": found.repo_type, "revision": commit}
    if download:
        path = str(hub.hf_hub_download(**where))
        return Input(url, os.path.getsize(path), commit, location=path)
    info = info or system.info(url)
    location = hub.hf_hub_url(**where)
    return Input(url, info["size"], commit, location=location, headers=hub_headers(), on_hub=True, blob=info["blob_id"])


def _search(url: str) -> Any:
    """Each match's description, by path."""
    system = hub_library().HfFileSystem()
    with suppress(FileNotFoundError):
        info = system.info(url)  # from its folder's listing, so a long list of files costs few requests
        return {info["name"]: info} if info["type"] == "file" else system.find(url, detail=True)
    return search(system, url) if glob.has_magic(url) else {}


def _retried(call: Callable[[], Any]) -> Any:
    def attempt() -> Any:
        try:
            return call()
        except Exception as error:
            if is_transient(error) and "OfflineModeIsEnabled" not in error_kinds(error):
                raise Transient(brief(error)) from None
            raise

    return retrying(attempt)


def _explain(name: str, error: Exception) -> str:
    """The message for a failure of `datasets` or the hub's client.

    `datasets` drops an error's cause, so some errors are recognised by their text. Only its start is tested, because
    the rest may quote the dataset's name.
    """
    if isinstance(error, Unreachable):
        return f"{name}: {error}."
    if isinstance(error, LmshardError):
        return str(error)
    text = str(error)
    if text.startswith(("Dataset scripts are no longer supported", f"Loading {name} requires you to execute")):
        return (
            f"{name} is a script dataset, which `datasets` no longer runs. Such a repository usually lists its files, "
            "as allenai/dolma does in urls/v1_7.txt: save the URLs in a file, one a line, and pass @that-file.txt."
        )
    is_url = name.startswith("hf://")
    if text.startswith("Couldn't find any data file at"):  # the rest blames the Internet, whatever the hub answered
        return (
            f"{name} is no local path, and was not found on the hub.{did_you_mean_path(name)} Check the name. For a "
            "hub dataset, check --revision and the network too; a private one needs HF_TOKEN."
        )
    if "GatedRepoError" in error_kinds(error) or text.startswith(f"Dataset '{name}' is a gated dataset"):
        remedy = ACCEPT_TERMS
    elif text.startswith(("BuilderConfig ", "Config name is missing")):
        remedy = "Choose one with --subset"
    elif is_transient(error):
        remedy = "Check the network and HF_ENDPOINT, then run the same command again"
    elif is_url:
        remedy = (
            "Check the address, which reads like hf://datasets/owner/name@revision/path; a private one needs HF_TOKEN"
        )
    else:
        remedy = "Check the name and --revision; a private dataset needs HF_TOKEN"
    message = " ".join(text.split())[:600].rstrip(".")
    if is_url:
        return f"The hub cannot serve {name}: {message}. {remedy}."
    return f"{name} is no local path, and the hub cannot serve it: {message}. {remedy}.{did_you_mean_path(name)}"
