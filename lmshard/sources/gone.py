"""Inputs that a command still names, though they were deleted after its dataset took them."""

import os
from collections.abc import Iterable
from functools import cached_property

from lmshard.sources.one_file import absolute


class GoneInputs:
    def __init__(self, held: Iterable[str] = ()) -> None:
        """`held` are the names of the dataset's local files."""
        self._held = set(held)
        self.files: list[str] = []
        self.folders: list[str] = []

    def was_held(self, path: str) -> bool:
        """Whether the dataset took this file, or files of this folder."""
        name = absolute(path)
        return name in self._held or name in self._held_folders

    def pass_over(self, path: str) -> bool:
        """For a path at which there is no data. False if the dataset knows nothing of it either."""
        name = absolute(path)
        if name in self._held:
            self.files.append(name)
        elif name in self._held_folders:
            self.folders.append(name)
        return self.was_held(path)

    @cached_property
    def _held_folders(self) -> set[str]:
        folders = set()
        for name in self._held:
            folder = os.path.dirname(name)
            while folder not in folders:
                folders.add(folder)
                folder = os.path.dirname(folder)
        return folders
