"""tokenize --dry-run: predict a run from samples of its input."""

import functools
import itertools
import time
from bisect import bisect_right
from typing import Any

import numpy as np

from lmshard.encode.encoders import new_encoder
from lmshard.encode.engine import AuditedEngine, Mismatch
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.events import is_bad
from lmshard.jobs.tokenize.job import validation_target
from lmshard.jobs.tokenize.plan import Plan, encoding_of
from lmshard.jobs.tokenize.shuffle import passes
from lmshard.options.jobs import RunOptions
from lmshard.runner.executors.cpus import usable_cpus
from lmshard.sources.batches import BrokenFile
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records

_SAMPLES, _SAMPLE_BYTES = 24, 1 << 20
_MOST_SECONDS = 30
_COPY_BYTES_A_SECOND = 300e6  # for one worker; a dry run may write nothing, so it cannot measure this


class _Sampler:
    """Finds the tokens, documents and seconds that a stored byte gives."""

    def __init__(self, plan: Plan) -> None:
        began, encoding = time.perf_counter(), encoding_of(plan.recipe, plan.templates)
        self.encoder = new_encoder(plan.tokenizer.text, encoding, plan.options.engine == "auto")
        self.loading_seconds, self.bad_records = time.perf_counter() - began, 0
        self._reading, self._engine = plan.reading, AuditedEngine(self.encoder.engine)

    def totals(self, inputs: list[Input]) -> list[float]:
        """From samples evenly spaced over the stored bytes, in an order that stays even if time runs out."""
        starts = [0, *itertools.accumulate(item.size or 0 for item in inputs)]
        total, deadline = starts[-1], time.perf_counter() + _MOST_SECONDS
        many_small_files = len(inputs) > _SAMPLES and total < len(inputs) * _SAMPLE_BYTES // 4
        count, head_bytes = (
            _SAMPLES * (8 if many_small_files else 1),
            _SAMPLE_BYTES * min(4, -(-_SAMPLES // len(inputs))),
        )
        head = functools.cache(lambda file: self._rates(inputs[file], 0, head_bytes) or [0, 0, 0])
        rates = []
        for number in sorted(range(count), key=lambda number: f"{number:08b}"[::-1]):
            position = total * number // count
            file = min(bisect_right(starts, position), len(inputs)) - 1
            within = position > starts[file] and (inputs[file].size or 0) > _SAMPLE_BYTES
            # A file that cannot be divided gives nothing from its middle.
            rates.append((within and self._rates(inputs[file], position - starts[file], _SAMPLE_BYTES)) or head(file))
            if time.perf_counter() > deadline:
                break
        return list(np.mean(rates, axis=0) * total)

    def _rates(self, item: Input, start: int, wanted: int) -> list[float] | None:
        records, began = Records(item, Unit([item], start, item.size), self._reading), time.perf_counter()
        tokens = documents = 0
        try:
            for batch in records:
                encoded = self.encoder.encode(batch.rows, batch.values, self._engine)
                tokens, documents = tokens + len(encoded.tokens), documents + len(encoded.rows)
                self.bad_records += sum(is_bad(event.reason) for event in batch.events + encoded.events)
                if records.bytes_read >= wanted:
                    break
        except BrokenFile as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except Mismatch:
            raise LmshardError(f"The engines disagree on {item.name}. Pass --engine reference.") from None
        amounts = (tokens, documents, time.perf_counter() - began)
        return [amount / records.bytes_read for amount in amounts] if documents and records.bytes_read else None


def estimate(plan: Plan, run: RunOptions) -> dict[str, Any]:
    options, inputs, kind = plan.options, [*plan.inputs, *plan.val_inputs], plan.recipe["kind"]
    if unknown := next((item for item in inputs if item.size is None), None):
        raise LmshardError(f"The size of {unknown.name} is unknown, so nothing can be predicted. Try --max-docs.")
    sampler = _Sampler(plan)
    tokens, documents, seconds = sampler.totals(inputs)
    if not documents:
        raise LmshardError("The samples hold no documents. Check the files and --text-field.")

    skipped = min(1, options.skip_docs / documents)
    kept = min(1 - skipped, (options.max_docs or documents) / documents, (options.max_tokens or tokens) / tokens)
    tokens, documents = round(tokens * kept), round(documents * kept)
    val = 0 if plan.val_inputs else validation_target(options, tokens)
    if kind == "choice" and options.val_tokens is None and not plan.val_inputs:
        val = tokens
    token_bytes = np.dtype(plan.recipe["dtype"]).itemsize + layout.has_masks(kind)
    size = tokens * token_bytes + documents * layout.index_dtype(kind).itemsize
    workers = run.workers or usable_cpus()
    in_flight = min(size, workers * options.shard_tokens * token_bytes)
    copies = 2 + (passes(tokens, documents, options.sizes) if options.shuffle else 0)
    seconds = seconds * (skipped + kept) + copies * size / _COPY_BYTES_A_SECOND
    return {
        "files": len(inputs),
        "input_bytes": sum(item.size or 0 for item in inputs),
        "kind": kind,
        "engine": sampler.encoder.engine.name,
        "fallback": sampler.encoder.engine.fallback,
        "tokens": tokens,
        "documents": documents,
        "shards": -(-max(0, tokens - val) // options.shard_tokens) + bool(val or plan.val_inputs),
        "output_bytes": size,
        "peak_disk_bytes": 2 * size if options.shuffle else size + in_flight,
        "workers": workers,
        "seconds": round(sampler.loading_seconds + float(seconds) / workers, 1),
        "bad_records_in_sample": sampler.bad_records,
    }
