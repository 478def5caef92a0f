"""Local copies of some files that a run has sent to a store, so that it need not fetch them back."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from lmshard.storage.location import Location
from lmshard.storage.remote.address import root_and_key
from lmshard.storage.remote.line import current_line
from lmshard.storage.remote.upload import upload_file

_MOST_BYTES = 768 << 20  # for all workers together


@contextmanager
def folder_for_copies() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="lmshard-", ignore_cleanup_errors=True) as folder:
        current_line().remove_at_the_end(folder)  # even if we are killed
        yield folder


@contextmanager
def writing_with_copy(file: Location, copy: Location) -> Iterator[BinaryIO]:
    """The copy is made only while its folder has room."""
    copy.remove()
    infos = ((copy.parent / name).info() for name in copy.parent.names())
    if sum(info.size for info in infos if info) >= _MOST_BYTES:
        with file.writing() as stream:
            yield stream
        return
    with copy.writing(durable=False) as stream:
        yield stream
    upload_file(*root_and_key(file.address), copy.address)
