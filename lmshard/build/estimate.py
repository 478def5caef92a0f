"""tokenize --dry-run: predict a run from samples of its input."""

import time
from typing import Any

import numpy as np

from lmshard.build.options import RunOptions
from lmshard.build.plan import Plan, encoding_of
from lmshard.build.tokenize import validation_target
from lmshard.encode.encoders import new_encoder
from lmshard.encode.engine import AuditedEngine, Mismatch
from lmshard.errors import LmshardError
from lmshard.executors.cpus import usable_cpus
from lmshard.format import layout
from lmshard.format.events import is_bad
from lmshard.sources.model import BrokenFile, Input, Unit
from lmshard.sources.records import Records

_SAMPLES, _SAMPLE_BYTES = 24, 1 << 20
_MOST_SECONDS = 30
_COPY_BYTES_A_SECOND = 300e6  # for one worker; a dry run may write nothing, so it cannot measure this


def estimate(plan: Plan, run: RunOptions) -> dict[str, Any]:
    options, inputs = plan.options, [*plan.inputs, *plan.val_inputs]
    if unknown := next((item for item in inputs if item.size is None), None):
        raise LmshardError(
            f"The size of {unknown.name} is unknown, so nothing can be predicted. Try --max-docs instead."
        )
    began = time.perf_counter()
    encoder = new_encoder(plan.tokenizer.text, encoding_of(plan.recipe, plan.templates), options.engine == "auto")
    engine, loading = AuditedEngine(encoder.engine), time.perf_counter() - began
    ends = np.cumsum([item.size or 0 for item in inputs])
    total, rates, bad, seen = int(ends[-1]), [], 0, {}

    def sample(item: Input, start: int, wanted: int) -> tuple[float, ...] | None:
        """Tokens, documents and seconds for each stored byte from `start` on."""
        nonlocal bad
        records = Records(item, Unit([item], start, item.size), plan.reading)
        tokens = documents = 0
        clock = time.perf_counter()
        for batch in records:
            encoded = encoder.encode(batch.rows, batch.values, engine)
            tokens, documents = tokens + len(encoded.tokens), documents + len(encoded.rows)
            bad += sum(is_bad(event.reason) for event in batch.events + encoded.events)
            if records.bytes_read >= wanted:
                break
        size = records.bytes_read
        return (
            (tokens / size, documents / size, (time.perf_counter() - clock) / size)
            if size and (documents or not start)
            else None
        )

    # Evenly spaced over the stored bytes, in an order that stays even if time runs out.
    count = _SAMPLES * (8 if len(inputs) > _SAMPLES and total < len(inputs) * _SAMPLE_BYTES // 4 else 1)
    for number in sorted(range(count if total else 0), key=lambda number: f"{number:08b}"[::-1]):
        position = total * number // count
        file = int(ends.searchsorted(position, "right"))
        item = inputs[file]
        try:
            start = position - int(ends[file]) + (item.size or 0)
            rate = sample(item, start, _SAMPLE_BYTES) if start and (item.size or 0) > _SAMPLE_BYTES else None
            if rate is None and file not in seen:
                seen[file] = sample(item, 0, _SAMPLE_BYTES * max(1, min(4, _SAMPLES // len(inputs))))
        except BrokenFile as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except Mismatch:
            raise LmshardError(
                f"The fast engine differs from the reference on {item.name}. Pass --engine reference."
            ) from None
        rates.append(rate or seen[file] or (0, 0, 0))
        if time.perf_counter() - began > _MOST_SECONDS:
            break
    tokens, documents, seconds = np.mean(rates, axis=0) * total if rates else (0, 0, 0)
    if not documents:
        raise LmshardError("The samples hold no documents. Check the files and --text-field.")

    read = min(
        1,
        options.skip_docs / documents
        + min((options.max_docs or documents) / documents, (options.max_tokens or tokens) / tokens),
    )
    kept = max(0, read - options.skip_docs / documents)
    tokens, documents, kind = round(tokens * kept), round(documents * kept), plan.recipe["kind"]
    val = 0 if plan.val_inputs else validation_target(options, tokens)
    if kind == "choice" and options.val_tokens is None and not plan.val_inputs:
        val = tokens
    token_bytes = np.dtype(plan.recipe["dtype"]).itemsize + layout.has_masks(kind)
    size = tokens * token_bytes + documents * layout.index_dtype(kind).itemsize
    workers = run.workers or usable_cpus()
    in_flight = min(size, workers * options.shard_tokens * token_bytes)
    copies = 2 + (
        0 if not options.shuffle else 1 if tokens <= options.sizes.direct_runs * options.sizes.run_tokens else 3
    )
    return {
        "files": len(inputs),
        "input_bytes": total,
        "kind": kind,
        "engine": encoder.engine.name,
        "fallback": encoder.engine.fallback,
        "tokens": tokens,
        "documents": documents,
        "shards": -(-max(0, tokens - val) // options.shard_tokens) + bool(val or plan.val_inputs),
        "output_bytes": size,
        "peak_disk_bytes": 2 * size if options.shuffle else size + in_flight,
        "workers": workers,
        "seconds": round(loading + (seconds * read + copies * size / _COPY_BYTES_A_SECOND) / workers, 1),
        "bad_records_in_sample": bad,
    }
