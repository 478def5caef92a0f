"""tokenize --dry-run: predict a run from samples of its input."""

import functools
import itertools
import time
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from lmshard.encode.kinds import new_encoder, settings_of
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.events import is_bad
from lmshard.inputs.batches import BrokenFile
from lmshard.inputs.filter import LacksFields
from lmshard.inputs.input import Input, Unit
from lmshard.inputs.records import Records
from lmshard.jobs.tokenize.encode import FATAL_REASONS, Limits
from lmshard.jobs.tokenize.plan import TokenizePlan
from lmshard.jobs.tokenize.shuffle import passes
from lmshard.runner.local import usable_cpus
from lmshard.tokenizer.engine import AuditedEngine, Mismatch

_SAMPLES, _SAMPLE_BYTES = 24, 1 << 20
_MOST_SECONDS = 30
_ENOUGH_DOCUMENTS = 1000  # in the samples, for --where's share to be known to within a few percent
_GROWTH = 4
_COPY_BYTES_A_SECOND = 300e6  # for one worker; a dry run may write nothing, so it cannot measure this


class _Amounts(NamedTuple):
    tokens: float = 0
    documents: float = 0
    seconds: float = 0


class _Sample(NamedTuple):
    amounts: _Amounts
    size: int  # the stored bytes that gave them
    rows: int


class _Sampler:
    """Finds the tokens, documents and seconds that a stored byte gives."""

    def __init__(self, plan: TokenizePlan) -> None:
        began = time.perf_counter()
        settings = settings_of(plan.recipe, plan.templates, plan.tokenizer.special_tokens)
        self.encoder = new_encoder(plan.tokenizer.text, settings, fast=plan.options.engine == "auto")
        self.loading_seconds = time.perf_counter() - began
        self.bad_records = 0
        self.first_length = 0  # of the first input's first document
        self._inputs = plan.all_inputs
        self._documents = 0  # in the samples
        self._deadline = time.perf_counter() + _MOST_SECONDS
        self._reading = plan.reading
        self._engine = AuditedEngine(self.encoder.engine)

    def totals(self, inputs: list[Input]) -> _Amounts:
        """With --where, the samples grow until enough records pass, all is read or the time is up."""
        if not self._reading.where:
            return self._sampled(inputs, _SAMPLE_BYTES)
        total = sum(item.size or 0 for item in inputs)
        sample_bytes = _SAMPLE_BYTES
        found = None
        while _SAMPLES * sample_bytes < total:
            sampled = self._sampled(inputs, sample_bytes)
            if self._is_late:  # then that round is uneven, and the one before it is better unless it found nothing
                return found if found and found.documents else sampled
            if self._documents >= _ENOUGH_DOCUMENTS:
                return sampled
            found = sampled
            sample_bytes *= _GROWTH
        counted, share = self._counted(inputs)
        if share < 1 and found and found.documents:
            return found
        return _Amounts(*(amount / share for amount in counted))

    @property
    def _is_late(self) -> bool:
        return time.perf_counter() > self._deadline

    def _counted(self, inputs: list[Input]) -> tuple[_Amounts, float]:
        """From reading everything, and the share of the bytes that there was time for."""
        self.bad_records = 0
        samples = []
        for item in inputs:
            samples.append(self._sample(item, 0, None))
            if self._is_late:
                break
        share = 1.0
        if self._is_late:
            share = max(1, sum(sample.size for sample in samples)) / max(1, sum(item.size or 0 for item in inputs))
        return _Amounts(*np.sum([sample.amounts for sample in samples], axis=0).tolist()), share

    def _sampled(self, inputs: list[Input], sample_bytes: int) -> _Amounts:
        """From samples evenly spaced over the stored bytes."""
        self.bad_records = self._documents = 0
        starts = [0, *itertools.accumulate(item.size or 0 for item in inputs)]
        total = starts[-1]
        many_small_files = len(inputs) > _SAMPLES and total < len(inputs) * _SAMPLE_BYTES // 4
        count = 8 * _SAMPLES if many_small_files else _SAMPLES
        samples_a_file = -(-_SAMPLES // len(inputs))

        @functools.cache
        def head_rates(file: int) -> _Amounts:
            return self._rates(inputs[file], 0, sample_bytes * min(4, samples_a_file)) or _Amounts()

        rates = []
        for number in _evenly_ordered(count):
            position = total * number // count
            file = min(bisect_right(starts, position), len(inputs)) - 1
            within = position - starts[file]
            found = None
            if within and (inputs[file].size or 0) > _SAMPLE_BYTES:
                found = self._rates(inputs[file], within, sample_bytes)
            rates.append(found or head_rates(file))  # a file that cannot be divided gives nothing from its middle
            if self._is_late:
                break
        return _Amounts(*(np.mean(rates, axis=0) * total).tolist())

    def _rates(self, item: Input, start: int, wanted: int) -> _Amounts | None:
        amounts, size, rows = self._sample(item, start, wanted)
        # That --where keeps nothing of a sample is a finding like any other.
        is_telling = rows if self._reading.where else amounts.documents
        if not is_telling or not size:
            return None
        return _Amounts(*(amount / size for amount in amounts))

    def _sample(self, item: Input, start: int, wanted: int | None) -> _Sample:
        began = time.perf_counter()
        records = Records(item, self._reading, Unit([item], start, item.size))
        tokens = documents = rows = 0
        try:
            for batch in records:
                encoded = self.encoder.encode(batch.rows, batch.values, self._engine)
                events = batch.events + encoded.events
                if fatal := next((event for event in events if event.reason in FATAL_REASONS), None):
                    raise LmshardError(f"{item.name}: {fatal.detail}.")
                if item is self._inputs[0] and not start and not documents and len(encoded.rows):
                    self.first_length = int(encoded.lengths[0])
                rows = batch.last_row
                tokens += len(encoded.tokens)
                documents += len(encoded.rows)
                self.bad_records += sum(is_bad(event.reason) for event in events)
                if (wanted is not None and records.bytes_read >= wanted) or (records.filter and self._is_late):
                    break
            else:
                lacking = records.filter.lacking if records.filter else None
                if not start and lacking and lacking.fields:
                    raise LacksFields(lacking)
        except BrokenFile as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except Mismatch:
            raise LmshardError(f"The engines disagree on {item.name}. Pass --engine reference.") from None
        self._documents += documents
        return _Sample(_Amounts(tokens, documents, time.perf_counter() - began), records.bytes_read, rows)


def _evenly_ordered(count: int) -> list[int]:
    """range(count), sorted by reversed bits, so that the first few are spread out too if time runs out."""
    return sorted(range(count), key=lambda number: f"{number:08b}"[::-1])


def _shares(whole: _Amounts, limits: Limits) -> tuple[float, float]:
    """How much of the input the limits skip, and how much they keep."""
    skipped = min(1, limits.skip / whole.documents)
    kept = 1 - skipped
    if limits.documents:
        kept = min(kept, limits.documents / whole.documents)
    if limits.tokens:
        kept = min(kept, limits.tokens / whole.tokens)
    return skipped, kept


def estimate(plan: TokenizePlan) -> dict[str, Any]:
    """For an append, of the new data alone."""
    options, inputs, recipe, limits = plan.options, plan.all_inputs, plan.recipe, plan.limits
    kind = recipe.stored_kind
    if unknown := next((item for item in inputs if item.size is None), None):
        raise LmshardError(f"The size of {unknown.name} is unknown, so nothing can be predicted. Try --max-docs.")
    sampler = _Sampler(plan)
    whole = sampler.totals(inputs) if inputs else _Amounts()
    if inputs and not whole.documents:
        if recipe.where:
            raise LmshardError(
                f'The samples hold no documents that pass --where "{recipe.where:.200}", so a run would keep few or '
                "none. Check it, the files and --text-field."
            )
        raise LmshardError("The samples hold no documents. Check the files and --text-field.")

    skipped_share, kept_share = _shares(whole, limits) if inputs else (0, 1)
    if plan.base and kept_share < 1:
        raise LmshardError(f"To judge by a sample: {plan.past_limits}")
    if not plan.base and not limits.skip and limits.tokens and sampler.first_length > limits.tokens:
        raise LmshardError(plan.too_long(sampler.first_length))
    tokens = round(whole.tokens * kept_share)
    documents = max(round(whole.documents * kept_share), min(1, tokens))

    target = plan.validation_target(tokens)
    val_tokens = tokens if target is None else target
    train_tokens = max(0, tokens - val_tokens)
    train_shards = -(-train_tokens // recipe.shard_tokens)
    if train_shards and recipe.min_shard_tokens:
        train_shards = max(0, train_tokens - recipe.min_shard_tokens) // recipe.shard_tokens + 1
    val_shards = 1 if val_tokens or plan.val_inputs else 0

    workers = options.workers or usable_cpus()
    token_bytes = np.dtype(plan.recipe.dtype).itemsize + (1 if layout.has_masks(kind) else 0)
    size = tokens * token_bytes + documents * layout.index_dtype(kind).itemsize
    in_flight = min(size, workers * recipe.shard_tokens * token_bytes)
    copies = 2 + (passes(tokens, documents, options.sizes) if recipe.shuffle else 0)  # parts and shards are two
    seconds = whole.seconds * (skipped_share + kept_share) + copies * size / _COPY_BYTES_A_SECOND
    return {
        "files": len(inputs),
        "input_bytes": sum(item.size or 0 for item in inputs),
        "kind": recipe.kind,
        "engine": sampler.encoder.engine.name,
        "fallback": sampler.encoder.engine.fallback,
        "tokens": tokens,
        "documents": documents,
        "shards": train_shards + val_shards,
        "output_bytes": size,
        "peak_disk_bytes": 2 * size if recipe.shuffle else size + in_flight,
        "workers": workers,
        "seconds": round(sampler.loading_seconds + seconds / workers, 1),
        "bad_records_in_sample": sampler.bad_records,
        "append": plan.base is not None,
        "dedup": recipe.dedup,
    }
