"""Hub datasets. `datasets` lists a split's files, and lmshard reads them itself wherever that gives the same rows."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from lmshard.errors import LmshardError, brief
from lmshard.lookup import find_path
from lmshard.sources.batches import Reading, RecordBatch, Unreachable
from lmshard.sources.inputs import HubStream, Input
from lmshard.sources.names import redact_urls, suggested_format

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
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        if builder.name == "cache":
            raise ConnectionError("the hub did not answer, and a cached copy may be of another version")
        files = builder.config.data_files
        if split not in files:
            raise LmshardError(
                f"{name} has no split {split!r}. Choose one of {', '.join(map(str, files))} with --split."
            )
        if _reads_natively(builder, files[split]):
            return [_hub_file(url, download) for url in files[split]]
        commit = builder.base_path.partition("@")[2].partition("/")[0]  # from hf://datasets/owner/name@commit/...
        subset = builder.config.name
        shares = _stream(name, subset, split, commit).num_shards
    except LmshardError:
        raise
    except Exception as error:  # `datasets` and the hub client raise dozens of kinds
        raise LmshardError(_explain(name, error)) from None
    streams = [HubStream(name, subset, split, commit, share, shares) for share in range(shares)]
    label = f"hf://datasets/{name}@{commit}#{subset}/{split}"
    return [Input(f"{label}/{stream.share}", None, commit, seekable=False, stream=stream) for stream in streams]


def find_again(name: str) -> Input:
    """The input that `find_on_hub` gave this name."""
    try:
        if match := _STREAM_NAME.fullmatch(name):
            shares = find_on_hub(match["dataset"], match["subset"], match["split"], match["commit"], download=False)
            return shares[int(match["share"])]
        return _hub_file(name, download=False)
    except Exception as error:
        raise LmshardError(_explain(name, error)) from None


def read_stream(stream: HubStream, reading: Reading) -> Iterator[RecordBatch]:
    """One share of a dataset, through `datasets`."""
    row = 0
    try:
        data = _stream(stream.dataset, stream.subset, stream.split, stream.commit).shard(stream.shares, stream.share)
        outline = dict.fromkeys(data.column_names or ())
        paths = (find_path(outline, field.partition(".")[0]) for field in reading.columns or reading.text_fields)
        wanted = list(dict.fromkeys(path[0] for path in paths if path))
        records = iter(data.select_columns(wanted) if wanted else data)
        while values := list(itertools.islice(records, _STREAM_ROWS)):
            row += len(values)
            yield RecordBatch(range(row - len(values) + 1, row + 1), values, row)
    except Exception as error:
        cause = redact_urls(brief(error))
        raise Unreachable(
            f"`datasets` failed after row {row} ({cause}). Run the same command again to resume"
        ) from None


def _datasets() -> Any:
    import datasets
    import huggingface_hub.utils

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    huggingface_hub.utils.disable_progress_bars()
    datasets.config.USE_PARQUET_EXPORT = False  # the hub's own conversion may be of another commit
    return datasets


def _stream(name: str, subset: str | None, split: str, commit: str) -> Any:
    return _datasets().load_dataset(name, subset, split=split, revision=commit, streaming=True)


def _reads_natively(builder: Any, urls: list[str]) -> bool:
    return (
        builder.name in ("parquet", "json", "arrow")
        and all(getattr(builder.config, option, default) == default for option, default in _ROW_OPTIONS.items())
        and all(url.startswith("hf://") and suggested_format(url) for url in urls)
    )


def _hub_file(url: str, download: bool) -> Input:
    import huggingface_hub as hub

    system = hub.HfFileSystem()
    found = system.resolve_path(url)
    commit = found.revision
    where = {"repo_id": found.repo_id, "filename": found.path_in_repo, "repo_type": "dataset", "revision": commit}
    if download:
        path = str(hub.hf_hub_download(**where))
        return Input(url, os.path.getsize(path), commit, location=path)
    headers = hub.utils.build_hf_headers(library_name="lmshard")
    return Input(url, system.info(url)["size"], commit, location=hub.hf_hub_url(**where), headers=headers)


def _explain(name: str, error: Exception) -> str:
    message = " ".join(redact_urls(str(error)).split())[:600].rstrip(".")
    if "scripts are no longer supported" in message:
        return (
            f"{name} is a script dataset, which `datasets` no longer runs. Such a repository usually lists its files, "
            "as allenai/dolma does in urls/v1_7.txt: save the URLs in a file, one a line, and pass @that-file.txt."
        )
    if "gated" in message or "401" in message or "403" in message:
        remedy = "Accept its terms on the hub, and set HF_TOKEN or run `hf auth login`"
    elif "onfig" in message:  # "config" or "Config"
        remedy = "Choose one with --subset"
    else:
        remedy = "Check the name and --revision; a private dataset needs HF_TOKEN"
    return f"{name} is no local path, and the hub cannot serve it: {message}. {remedy}."
