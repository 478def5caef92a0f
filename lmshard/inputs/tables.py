"""Tables that span a folder of files: the fields that their partition folders hold, and the formats with a log.

Delta, Iceberg and Hudi keep the files of deleted and rewritten rows, and only their logs say which rows count. lmshard
does not read those logs, so it must not take such a folder for plain parquet.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from lmshard.inputs.input import is_url, suggested_format
from lmshard.storage import STORE_SCHEMES, locate
from lmshard.storage.location import unless_denied

_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LOG_FOLDERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_LOG_FILE = re.compile(r"(?P<table>.*)/(?P<log>_delta_log|\.hoodie|metadata(?=/[^/]*\.metadata\.json(\.gz)?$))/")
_EXPORTS = {
    "Delta": 'deltalake.DeltaTable(path).to_pyarrow_dataset(), or Spark\'s read.format("delta")',
    "Iceberg": "pyiceberg's table.scan(), or Spark's read.format(\"iceberg\")",
    "Hudi": 'Spark\'s read.format("hudi")',
}


def partition_of(name: str) -> dict[str, str | None]:
    """The fields that a file has by its folders: {"lang": "en"} for web/lang=en/part-0.parquet."""
    pairs = _PARTITION.findall(name)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}


class LoggedTable(NamedTuple):
    folder: str
    format: str

    @property
    def cause(self) -> str:
        return (
            f"{self.folder} is a table in the {self.format} format, whose files also hold deleted and earlier rows. "
            "lmshard does not read its log"
        )

    @property
    def remedy(self) -> str:
        return f"Read it with {_EXPORTS[self.format]}, and save the rows as plain parquet in another folder"


def logged_table(inputs: Sequence[str], listed: Iterable[str] = ()) -> LoggedTable | None:
    """One to which any of these inputs belongs. `listed` are other files that were seen beside them."""
    parents = {os.path.dirname(name) for name in inputs if suggested_format(name) == "parquet"}
    parents |= {os.path.realpath(parent) for parent in parents if not is_url(parent)}
    folders = {folder for parent in parents for folder in _folders_above(f"{parent}/")}
    logs = [f"{folder}/{log}" for folder in sorted(folders) if _can_be_listed(folder) for log in _LOG_FOLDERS]
    found = locate(logs[0]).map_concurrently(_files_in, logs) if logs else []
    for name in (*listed, *(name for names in found for name in names)):
        if (match := _LOG_FILE.match(name)) and match["table"] in folders:
            return LoggedTable(match["table"], _LOG_FOLDERS[match["log"]])
    return None


def _folders_above(name: str) -> Iterable[str]:
    """But for partitions, of which there may be thousands, and which hold no log."""
    parts = name.split("/")
    first = 3 if is_url(name) else 2
    return ("/".join(parts[:depth]) for depth in range(first, len(parts)) if "=" not in parts[depth - 1])


def _can_be_listed(folder: str) -> bool:
    return not is_url(folder) or folder.partition(":")[0] in STORE_SCHEMES


def _files_in(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in unless_denied(locate(folder).names) or ()]
    except OSError:  # a folder above the user's own may be closed
        return []
