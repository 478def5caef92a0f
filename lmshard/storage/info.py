"""What is known of a file without reading it."""

from typing import NamedTuple


class FileInfo(NamedTuple):
    size: int
    modified: float  # seconds since 1970, of the last change of any kind
    version: str  # changes when the content does
    identity: int = 0  # stays when the file is written over, and not when another takes its name
