"""obstore's description of an object, as ours."""

from typing import Any

from lmshard.storage.info import FileInfo


def info_of(meta: Any) -> FileInfo:
    """Listings and reads spell tags and times differently, and must give one version."""
    modified = int(meta["last_modified"].timestamp())
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return FileInfo(meta["size"], modified, f"{meta['size']} {tag or modified}")
