"""From the name of one file to an input."""

import os
import stat
import sys
from pathlib import Path

from lmshard.errors import LmshardError
from lmshard.sources import hub, identity, names, remote
from lmshard.sources.inputs import Input
from lmshard.sources.raw import local_version


def find_again(name: str) -> Input:
    """One file, such as a manifest names."""
    if is_in_repository(name):
        return hub.find_again(name)
    return remote.describe(name) if names.is_url(name) else local_input(name)


def is_in_repository(url: str) -> bool:
    """The hub's buckets have no commits, and are read as any other store."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def require_no_malformed_url(text: str) -> None:
    if names.resembles_url(text) and not os.path.lexists(text):
        names.require_well_formed(text)


def absolute(path: str) -> str:
    """Links are kept, unless `..` follows one: that leads to the parent of the link's target."""
    parts = Path(path).parts
    if ".." in parts:
        after = len(parts) - parts[::-1].index("..")
        parent = os.path.join(*parts[:after])
        if os.path.realpath(parent) != os.path.realpath(os.path.abspath(parent)):
            return os.path.join(os.path.realpath(parent), *parts[after:])
    return os.path.abspath(path)


def standard_input() -> Input:
    try:
        known_as = identity.of_local("-", os.fstat(sys.stdin.fileno()))
    except (AttributeError, OSError, ValueError):  # it is closed, or no real file
        known_as = ""
    return Input("-", None, "", seekable=False, pipe=True, identity=known_as)


def local_input(path: str) -> Input:
    try:
        status = os.stat(path)
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise LmshardError(f"{path} {cause}. Check the path; a hub dataset is named like owner/name.") from None
    name = absolute(path)
    known_as = identity.of_local(path, status)
    if not stat.S_ISREG(status.st_mode):
        return Input(name, None, "", seekable=False, pipe=True, identity=known_as)
    shown = os.fsencode(name).decode(errors="replace")
    if shown != name:
        raise LmshardError(f"The name of {shown} is not valid UTF-8. Rename the file.")
    return Input(name, status.st_size, local_version(status), identity=known_as)
