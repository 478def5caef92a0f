"""The dataset that is packed, as a manifest. One that has none, but has documents, is described as if it had."""

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.manifest import NO_TOKENIZER, Manifest
from lmshard.format.recipe import TokenizeRecipe
from lmshard.read.dataset import Dataset


def source_manifest(dataset: Dataset) -> Manifest:
    if dataset.manifest:
        return dataset.manifest
    split = dataset.split("train")
    split.require_index("packing")
    tokens, documents = len(split.tokens), len(split.index)
    is_narrow = dataset.dtype.itemsize <= 2
    dtype = "uint16" if is_narrow else "uint32"
    return {
        "format": "lmshard",
        "format_version": 1,
        "written_by": "",
        "fingerprint": dataset.fingerprint,
        "checksum": dataset.fingerprint,
        "kind": "text",
        "dtype": dtype,
        "options": _as_token_records(dtype, tokens).stored(),
        "tokenizer": {
            "name": NO_TOKENIZER,
            "fingerprint": NO_TOKENIZER,
            "vocab_size": int(np.iinfo(np.uint16 if is_narrow else np.int32).max) + 1,
            "special_tokens": {},
            "pad_id": 0,
            "bos_id": None,
            "eos_id": None,
        },
        "engine": {"name": NO_TOKENIZER, "fallback": None},
        "inputs": dataset.inputs,
        "accounting": {"records": documents, "documents": documents, "tokens": tokens, "skipped": {}, "notes": {}},
        "packing": None,
        "choice": None,
        "files": {},
        "shards": [
            {"number": 1, "tokens": tokens, "padding": 0, "trained": tokens, "documents": documents, "checksums": {}}
        ],
    }


def named_pad_id(token: str, dataset: Dataset) -> int:
    """The id of --pad-token. Where there is no tokenizer, it is given as a number."""
    if dataset.has_tokenizer:
        found: int | None = dataset.tokenizer.token_to_id(token)
        if found is None:
            raise LmshardError(f"{token!r} is no token of this tokenizer. Name one of its tokens with --pad-token.")
        return found
    most = min(np.iinfo(dataset.dtype).max, np.iinfo(np.int32).max)
    if not (token.isdecimal() and int(token) <= most):
        raise LmshardError(f"{dataset.location} names no tokenizer. Give --pad-token as an id, from 0 to {most}.")
    return int(token)


def _as_token_records(dtype: str, tokens: int) -> TokenizeRecipe:
    return TokenizeRecipe(
        kind="tokens",
        tokenizer=NO_TOKENIZER,
        dtype=dtype,
        text_field=None,
        format=None,
        encoding=None,
        separator=None,
        special_tokens="text",
        shard_tokens=tokens,
        val_tokens=0,
        val_from="sample",
        skip_docs=0,
        max_docs=None,
        max_tokens=None,
        shuffle=False,
        seed=0,
        val_inputs=0,
        bos_id=None,
        eos_id=None,
    )
