"""The share of a finished dataset's documents that repeat another."""

import numpy as np

from lmshard.format.manifest import SMALL_TOKENS, Contents, Manifest
from lmshard.jobs.tokenize.dedup.keys import OF_DOCUMENT, first_equals, keys_of_shard
from lmshard.storage import Location


def copy_share(root: Location, manifest: Manifest) -> float | None:
    """None for a packed or deduplicated dataset, and for a large one of a release that made no estimate."""
    if manifest["packing"] or manifest["options"].get("dedup"):
        return None
    if manifest["accounting"]["tokens"] > SMALL_TOKENS:
        return manifest.get("copy_share")
    keys = np.concatenate(
        [keys_of_shard(root, manifest["kind"], manifest["dtype"], shard) for shard in manifest["shards"]]
    )
    return float(np.mean(first_equals(keys, OF_DOCUMENT) != np.arange(len(keys))))


def share_to_store(root: Location, old: Manifest | None, contents: Contents, share: float) -> float | None:
    """`share` is that among the new documents alone. Copies from one append to another are not seen."""
    if contents["accounting"]["tokens"] <= SMALL_TOKENS:
        return None
    old_share = copy_share(root, old) if old else 0
    if old_share is None:
        return None
    documents = contents["accounting"]["documents"]
    old_documents = old["accounting"]["documents"] if old else 0
    return round((old_share * old_documents + share * (documents - old_documents)) / documents, 4)
