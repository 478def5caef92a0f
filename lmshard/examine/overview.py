"""What a dataset holds."""

from typing import Any

import numpy as np

from lmshard.format.manifest import Manifest
from lmshard.read.dataset import Dataset


def summarize(manifest: Manifest) -> dict[str, Any]:
    """From the manifest alone."""
    splits: dict[str, dict[str, int]] = {}
    for shard in manifest["shards"]:
        totals = splits.setdefault(
            "train" if shard["number"] else "val", dict.fromkeys(("shards", "tokens", "documents", "trained_tokens"), 0)
        )
        totals["shards"] += 1
        totals["tokens"] += shard["tokens"] - shard["padding"]
        totals["documents"] += shard["documents"]
        totals["trained_tokens"] += shard["trained"]
    tokens, trained = (sum(totals[key] for totals in splits.values()) for key in ("tokens", "trained_tokens"))
    return {
        "kind": manifest["kind"],
        "dtype": manifest["dtype"],
        "fingerprint": manifest["fingerprint"],
        "tokenizer": manifest["tokenizer"],
        "engine": manifest["engine"],
        "tokens": tokens,
        "trained_share": trained / max(1, tokens),
        "splits": dict(sorted(splits.items())),
        "accounting": manifest["accounting"],
        "packing": manifest["packing"],
    }


def inspect(dataset: Dataset) -> dict[str, Any]:
    """The summary, and what a pass over the index adds: sources and lengths."""
    manifest = dataset.manifest
    if manifest is None:
        sizes = {
            name: {"shards": len(dataset.split(name).shards), "tokens": len(dataset.tokens(name))}
            for name in dataset.splits
        }
        return {
            "path": str(dataset.path),
            "dtype": dataset.dtype.name,
            "tokens": sum(size["tokens"] for size in sizes.values()),
            "splits": sizes,
        }
    files = len(manifest["inputs"])
    documents, tokens, buckets, longest = (
        np.zeros(files, np.int64),
        np.zeros(files, np.int64),
        np.zeros(64, np.int64),
        0,
    )
    for split in map(dataset.split, dataset.splits):
        for index in map(split.index.file, range(len(split.shards))):
            lengths = index["end"] - index["start"]
            np.add.at(documents, index["file"], 1)
            np.add.at(tokens, index["file"], lengths)
            buckets += np.bincount(np.frexp(lengths)[1] - 1, minlength=64)
            longest = max(longest, int(lengths.max()))
    used = np.flatnonzero(buckets)
    return {
        "path": str(dataset.path),
        **summarize(manifest),
        "options": manifest["options"],
        "sources": [
            {"name": name, "documents": count, "tokens": size}
            for name, count, size in zip(dataset.sources, documents.tolist(), tokens.tolist())
        ],
        "lengths": {
            "mean": float(tokens.sum() / documents.sum()),
            "longest": longest,
            "histogram": [
                {"from": 1 << n, "to": (2 << n) - 1, "documents": int(buckets[n])} for n in range(used[0], used[-1] + 1)
            ],
        },
    }
