"""Bytes in a folder. Every read and write of a dataset or a work folder goes through a `Location`."""

import os
import re
from collections.abc import Callable

from lmshard.errors import LmshardError
from lmshard.storage.local import LocalLocation
from lmshard.storage.location import Location

__all__ = ["SCHEMES", "Location", "PathLike", "locate"]

PathLike = str | os.PathLike[str]

# The implementation that serves each scheme of URL.
SCHEMES: dict[str, Callable[[str], Location]] = {}
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")


def locate(path: PathLike) -> Location:
    """The location that a user's path stands for. `locate(str(location))` gives the same one in any process."""
    text = os.fspath(path)
    url = _URL.match(text)
    if url is None:
        return LocalLocation(os.path.abspath(os.path.expanduser(text)))
    scheme = url[1].lower()
    if scheme not in SCHEMES:
        raise LmshardError(f"lmshard cannot keep a dataset at a {scheme}:// address. Name a folder.")
    return SCHEMES[scheme](text)
