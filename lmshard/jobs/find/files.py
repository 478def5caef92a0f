"""A search's files: the hits, the report beside them, and a folder while it is unfinished.

The report holds the checksum of the hits, and its own. That is the proof that find wrote a file, and may replace it.
"""

import json
import os
from collections.abc import Iterable
from typing import Any

from lmshard.errors import LmshardError
from lmshard.format.manifest import manifest_checksum, manifest_text
from lmshard.format.writing import checksum
from lmshard.sources.names import is_url
from lmshard.storage import Location, locate

_FORMAT = "lmshard-find"
_BOOKKEEPING = ("format", "search", "hits_checksum", "checksum")

Findings = dict[str, Any]  # what a search found, as --json prints it


class SearchFiles:
    def __init__(self, hits: Location) -> None:
        self.hits = hits
        self.report = hits.parent / f"{hits.name}.report.json"
        self.unfinished = hits.parent / f"{hits.name}.unfinished"

    def refuse_inputs(self, dataset: Location, inputs: Iterable[str]) -> None:
        """Whatever --overwrite says. `inputs` name the test files, and those that the dataset was made from."""
        for file in (self.hits, self.report):
            if file.is_folder() or (os.path.exists(str(file)) and not os.path.isfile(str(file))):
                raise LmshardError(f"{file} is a folder or a device. Give -o the name of a file, such as hits.jsonl.")
            for place in (file.resolved(), file.parent.resolved()):
                if f"{place}/".startswith(f"{dataset.resolved()}/"):
                    raise LmshardError(f"{file} lies in the dataset, where find does not write. Choose another -o.")
        if self.unfinished.is_file():
            raise LmshardError(f"{self.unfinished} is in the way of the search's work folder. Choose another -o.")
        existing = {str(file.resolved()) for file in (self.hits, self.report) if file.exists()}
        if existing:
            for name in inputs:
                if not is_url(name) and str(locate(name).resolved()) in existing:
                    raise LmshardError(f"{name} is a test file or a source of the dataset. Choose another -o.")

    def refuse_test_folders(self, named: Iterable[str]) -> None:
        """The next search would read the list as a test file."""
        for name in named:
            if not is_url(name) and f"{self.hits.parent.resolved()}/".startswith(f"{locate(name).resolved()}/"):
                raise LmshardError(f"{self.hits} lies in the test set's folder, {name}. Choose another -o.")

    def refuse_strangers(self) -> None:
        stored = self._stored()
        if stored is None and self.report.exists():
            raise _not_ours(self.report)
        if self.hits.exists() and (stored is None or stored["hits_checksum"] != checksum(self.hits)):
            raise _not_ours(self.hits)

    def finished(self, search: str | None = None) -> Findings | None:
        """What the search with this digest found, or any search, if its files are here and unchanged."""
        stored = self._stored()
        if stored is None or search not in (None, stored["search"]):
            return None
        if not self.hits.is_file() or checksum(self.hits) != stored["hits_checksum"]:
            return None
        return {key: value for key, value in stored.items() if key not in _BOOKKEEPING}

    def commit(self, search: str, findings: Findings, hits: Location, hits_checksum: str) -> None:
        """In this order, no kill leaves hits that the report does not vouch for."""
        stored = {"format": _FORMAT, "search": search, "hits_checksum": hits_checksum, **findings}
        stored["checksum"] = manifest_checksum(stored)
        self.hits.remove()
        self.report.write(manifest_text(stored).encode())
        hits.move_to(self.hits)
        self.hits.parent.flush()

    def _stored(self) -> dict[str, Any] | None:
        try:
            stored = json.loads(self.report.read())
        except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeError, RecursionError):
            return None
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            return None
        return stored if stored.get("checksum") == manifest_checksum(stored) else None


def _not_ours(file: Location) -> LmshardError:
    return LmshardError(
        f"{file} exists, and find did not write it, or it has changed since. Choose another -o, or pass --overwrite "
        "to replace it."
    )
