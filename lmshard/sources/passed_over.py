"""Which files of a folder or glob are no data, and the one line that says so."""

import os
import re
from collections import defaultdict
from collections.abc import Collection

from lmshard.sources import names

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

METADATA = "hidden or metadata"
OWN_OUTPUT = "written by lmshard"
UNKNOWN_FORMAT = "of no known format"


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


def is_metadata(path: str) -> bool:
    return names.is_passed_over(path) or _BOOKKEEPING.fullmatch(os.path.basename(path)) is not None


class PassedOver:
    """What a search has left out."""

    def __init__(self) -> None:
        self._paths: dict[str, list[str]] = defaultdict(list)  # by reason

    def add(self, path: str, reason: str) -> None:
        self._paths[reason].append(path)

    def take_warning(self, read: list[str]) -> str | None:
        """Forget all so far, and say what it was. A README and the like are no cause for a warning by themselves."""
        by_reason, self._paths = self._paths, defaultdict(list)
        formats = {names.suffix(path) for path in read} - {""}
        doubtful = {path for path in by_reason.get(METADATA, []) if _may_be_data(path, formats)}
        if not doubtful and by_reason.keys() <= {METADATA}:
            return None
        groups = []
        for reason in sorted(by_reason, key=lambda reason: reason == METADATA):
            paths = sorted(set(by_reason[reason]), key=lambda path: (path not in doubtful, path))
            groups.append(f"{reason} ({some_names(paths)})")
        everything = {path for paths in by_reason.values() for path in paths}
        folder = os.path.dirname(os.path.commonprefix([path.rstrip("/") for path in everything]))
        place = f"in {folder}" if folder else "found"
        return (
            f"Passed over {len(everything):,} of the paths {place}: {'; '.join(groups)}. Name a file to have it read."
        )


def _may_be_data(path: str, formats: set[str]) -> bool:
    """Whether a hidden folder is no known tool's, or a file has the extension of those that are read."""
    name = os.path.basename(path.rstrip("/"))
    if path.endswith("/"):
        return name not in _TOOL_FOLDERS
    if _SURELY_NO_DATA.fullmatch(name) or _BOOKKEEPING.fullmatch(name) or _TOOL_FOLDERS.intersection(path.split("/")):
        return False
    return names.suffix(name) in formats


def some_names(paths: list[str]) -> str:
    shown = ", ".join(os.path.basename(path.rstrip("/")) for path in paths[:_NAMES_SHOWN])
    return shown if len(paths) <= _NAMES_SHOWN else f"{shown} and {len(paths) - _NAMES_SHOWN:,} more"
