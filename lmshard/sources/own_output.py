"""The files of lmshard's own datasets, unfinished runs and exports, which are never training data.

They are told by names alone, so that the listing of a bucket serves as well as a disk.
"""

import os
from collections.abc import Callable

from lmshard.format import layout

# A dataset has shard 0 or shard 1. A run has its record, or while it begins and ends its list of files.
_MARKS_OF_A_DATASET = (
    layout.shard_file(layout.INDEX, 0, 0),
    layout.shard_file(layout.INDEX, 1, 0),
    f"{layout.WORK}/job.json",
    f"{layout.WORK}/owned.json",
)
_IN_A_DATASET = {layout.MANIFEST, layout.SHARDS, layout.INDEX, layout.MASKS, layout.WORK, "tokenizer"}


class OwnOutput:
    def __init__(self, exists: Callable[[str], bool]) -> None:
        self._exists = exists
        self._folders: dict[str, str | None] = {}

    def holder_of(self, path: str) -> str | None:
        """The dataset, run or export that a file or folder is part of. What a user keeps beside those is not."""
        folder, name = os.path.split(path)
        if not name:
            return None
        if any(self._exists(f"{folder}/{mark}") for mark in _marks_beside(name)):
            return folder
        if folder not in self._folders:
            self._folders[folder] = self.holder_of(folder)
        return self._folders[folder]


def _marks_beside(name: str) -> tuple[str, ...]:
    """The files of which one would show that lmshard wrote something of this name."""
    if name in _IN_A_DATASET or layout.is_bad_records_file(name):
        return _MARKS_OF_A_DATASET
    if name == layout.EXPORT_LISTING or layout.is_export_file(name):
        return (layout.EXPORT_LISTING,)
    return ()
