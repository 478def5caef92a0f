"""How a task finds the dataset that is searched. Each process opens it, and builds its decoder, once."""

import functools

from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.manifest import Manifest, state_with_checksum
from lmshard.jobs.find.decoding import BatchDecoder
from lmshard.read.dataset import Dataset


class Searched(Struct, frozen=True):
    path: str
    checksum: str  # of the manifest
    run: str  # so that a worker which outlives a search, as Ray's do, keeps no maps for the next

    @property
    def dataset(self) -> Dataset:
        return _open(self)

    @property
    def manifest(self) -> Manifest:
        return self.dataset.require_manifest("searching")

    @property
    def decoder(self) -> BatchDecoder:
        return _decoder(self)


@functools.lru_cache(maxsize=1)
def _open(searched: Searched) -> Dataset:
    """As it was when the search began. An append since then does no harm."""
    dataset = Dataset(searched.path)
    planned = state_with_checksum(dataset.require_manifest("searching"), searched.checksum)
    if planned is None:
        raise LmshardError(f"{dataset.location} changed while it was being searched. Run the command again.")
    return dataset.as_it_was(planned["fingerprint"])


@functools.lru_cache(maxsize=1)
def _decoder(searched: Searched) -> BatchDecoder:
    return BatchDecoder(searched.dataset.tokenizer, searched.manifest["tokenizer"]["vocab_size"])
