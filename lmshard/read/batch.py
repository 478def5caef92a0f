"""Turn chosen samples into the fields of a batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmshard.errors import LmshardError, did_you_mean
from lmshard.format.layout import IGNORE, Array
from lmshard.read.samples import Questions, Rows, Samples
from lmshard.read.split import Reads, Split

Batch = dict[str, Array]

_SEGMENT_FIELDS = ("segment_ids", "cu_seqlens", "max_seqlen")
_ROW_FIELDS = ("input_ids", "targets", "labels", "attention_mask", "position_ids", *_SEGMENT_FIELDS, "text")
_CHOICE_FIELDS = ("answer_token_id", "choice_token_ids", "answer_position", "subject")
FIELDS = (*_ROW_FIELDS, "sample_ids", "source_ids", *_CHOICE_FIELDS)
_DEFAULTS = ("input_ids", "targets")
_QUESTION_DEFAULTS = (*_DEFAULTS, "attention_mask", *_CHOICE_FIELDS)


class Picks(NamedTuple):
    """What each row of a batch shows. Source and sample are -1 for filling."""

    sources: Array
    samples: Array
    offsets: Array
    length: int
    filled: bool  # whether any row may be filling


class LeftOut(NamedTuple):
    """What an exclusion list took out of some batches."""

    tokens: int = 0
    documents: int = 0


_NONE_LEFT_OUT = LeftOut()


def keep_heap_for(values: int) -> None:
    """Stop glibc from returning each batch's memory to the kernel, which makes reading several times slower.

    glibc keeps free memory up to twice the size of the largest block that has been freed, if that was under 32 MiB.
    So this allocates and frees one such block. It is never touched, and so costs no memory.
    """
    np.empty(min(32 * values, 31 << 20), np.uint8)


def common_cap(caps: Iterable[int | None]) -> int | None:
    """The most documents in any of the rows, if all have a cap."""
    return max(caps, key=lambda cap: cap or math.inf)


def segment_edges(is_start: Array, most_documents: int | None) -> Array:
    """Through the rows laid end to end. Under a cap, the last is repeated up to the most that such rows can have."""
    starts = np.flatnonzero(is_start)
    segments = len(is_start) * (most_documents + 1) if most_documents else len(starts)
    if segments < len(starts):
        raise LmshardError(f"A row has more documents than max_docs_per_row={most_documents}. Give the pack's own cap.")
    return np.append(starts, np.full(segments + 1 - len(starts), is_start.size)).astype(np.int32)


class Batcher:
    def __init__(
        self,
        sources: Sequence[Samples],
        fields: Sequence[str] | None,
        for_transformers: bool = False,
        source_ids: Array | None = None,
    ) -> None:
        self._sources = sources
        self._source_ids = None if source_ids is None else np.append(source_ids, -1)  # filling stays -1
        self._questions = sources[0] if len(sources) == 1 and isinstance(sources[0], Questions) else None
        if fields is None:
            fields = _QUESTION_DEFAULTS if self._questions else _DEFAULTS
        self.fields = tuple(fields)
        for field in self.fields:
            self._check(field)
        self._isolate = np.array([source.isolate for source in sources])
        self._isolating = bool(self._isolate.any())
        self._has_segments = any(field in _SEGMENT_FIELDS for field in self.fields)
        self._boundaries = self._isolating or self._has_segments
        # `labels` are what transformers takes, so they say where the batch is going.
        self.labels_span_documents = "labels" in self.fields and any(s.isolate and s.shares_rows for s in sources)
        if for_transformers and self.labels_span_documents:
            self._add_positions()
        self.most_documents = common_cap(source.most_documents for source in sources)
        self._remote = [number for number, source in enumerate(sources) if source.dataset.location.is_remote]
        self.has_remote_source = bool(self._remote)

    def _check(self, field: str) -> None:
        if field not in FIELDS:
            raise LmshardError(f"There is no field {field!r}. {did_you_mean(field, FIELDS)}")
        if field in _CHOICE_FIELDS and self._questions is None:
            raise LmshardError(f"The field {field!r} needs one unpacked dataset made with --kind choice. Leave it out.")
        if field == "labels" and any(isinstance(source, Questions) for source in self._sources):
            raise LmshardError("A question's answer is no input, so it has no 'labels'. Use 'targets', or pack it.")
        for source in self._sources:
            if field in _SEGMENT_FIELDS:
                source.split.require_index(f"the field {field!r}")
            elif field == "text":
                source.dataset.require_tokenizer(f"the field {field!r}")

    def _add_positions(self) -> None:
        if "attention_mask" in self.fields and "segment_ids" not in self.fields:  # which are for a model of one's own
            raise LmshardError(
                "The documents of a row would see each other, since transformers ignores their boundaries beside an "
                "attention_mask. Leave 'attention_mask' out: padding is kept apart too. For a model of your own, ask "
                "for 'segment_ids', which are 0 on padding. If documents may see each other, pass "
                "isolate_documents=False."
            )
        if "position_ids" not in self.fields:
            self.fields += ("position_ids",)

    def warnings(self) -> list[str]:
        """Of fields with which a model would attend across documents that are meant to be apart."""
        if not self.labels_span_documents or self._has_segments:
            return []
        if "position_ids" not in self.fields:
            cause = "no field says where they begin. Add 'position_ids' to the fields"
        elif "attention_mask" in self.fields:
            cause = "transformers ignores position_ids beside an attention_mask. Leave 'attention_mask' out"
        else:
            return []
        return [
            f"The documents of a row will see each other, since {cause}. For a transformers model, use "
            "lmshard.torch.Loader, which gives all that its kernels need. If they may, pass isolate_documents=False."
        ]

    def __call__(self, picks: Picks) -> tuple[Batch, LeftOut]:
        isolate = self._isolate[picks.sources] if self._isolating else None
        made = _Fields(self._rows(picks), picks, isolate, self._sources, self.most_documents)
        answers = self._questions.answers(picks.samples) if self._questions else {}
        batch = {field: answers[field] if field in answers else getattr(made, field)() for field in self.fields}
        if self._source_ids is not None and "source_ids" in batch:
            batch["source_ids"] = self._source_ids[picks.sources]
        return batch, made.left_out

    def remote_reads(self, picks: Picks) -> Iterator[tuple[Split, Reads]]:
        """What a batch of these picks will read from the sources that lie at URLs."""
        for number in self._remote:
            source = self._sources[number]
            if len(mine := np.flatnonzero(picks.sources == number)):
                boundaries = source.isolate or self._has_segments
                for reads in source.reads(picks.samples[mine], picks.offsets[mine], picks.length, boundaries):
                    yield source.split, reads

    def remote_index_reads(self, picks: Picks) -> Iterator[tuple[Split, Reads]]:
        """Those without the tokens."""
        return ((split, reads._replace(width=0)) for split, reads in self.remote_reads(picks))

    def _rows(self, picks: Picks) -> Rows:
        if len(self._sources) == 1 and not picks.filled:
            return self._sources[0].rows(picks.samples, picks.offsets, picks.length, self._boundaries)
        return self._merged_rows(picks)

    def _merged_rows(self, picks: Picks) -> Rows:
        """Each source's rows where they were picked, and empty ones for filling."""
        count, width = len(picks.samples), picks.length + 1
        tokens = np.zeros((count, width), np.int64)
        inputs = np.zeros(count, int)
        known = np.zeros(count, int)
        merged = Rows(tokens, starts=np.zeros((count, width), bool) if self._boundaries else None)
        for number in set(picks.sources.tolist()) - {-1}:
            mine = np.flatnonzero(picks.sources == number)
            source = self._sources[number]
            boundaries = source.isolate or self._has_segments  # a bare folder beside packed rows has none
            rows = source.rows(picks.samples[mine], picks.offsets[mine], picks.length, boundaries)
            tokens[mine] = rows.tokens
            inputs[mine] = picks.length if rows.inputs is None else rows.inputs
            known[mine] = width if rows.known is None else rows.known
            if merged.starts is not None and rows.starts is not None:
                merged.starts[mine] = rows.starts
            for name, elsewhere in (("mask", True), ("gaps", False), ("excluded", False)):
                if (flags := getattr(rows, name)) is not None:
                    if getattr(merged, name) is None:
                        setattr(merged, name, np.full((count, width), elsewhere))
                    getattr(merged, name)[mine] = flags
            merged.excluded_documents += rows.excluded_documents
        if known.min() < width:
            merged.inputs, merged.known = inputs, known
        return merged


class _Fields:
    """One method a field. Each returns an array of its own, so that a trainer may write to it."""

    def __init__(
        self, rows: Rows, picks: Picks, isolate: Array | None, sources: Sequence[Samples], most_documents: int | None
    ) -> None:
        self._rows, self._picks, self._isolate, self._sources = rows, picks, isolate, sources
        self._most_documents = most_documents

    def input_ids(self) -> Array:
        ids = self._rows.tokens[:, :-1].astype(np.int64)
        if self._rows.inputs is not None or self._rows.excluded is not None:
            pad_ids = np.array([source.dataset.pad_id for source in self._sources])[np.maximum(self._picks.sources, 0)]
            np.copyto(ids, pad_ids[:, None], where=self._padding)
        return ids

    def targets(self) -> Array:
        return self._trained(slice(1, None))

    def labels(self) -> Array:
        return self._trained(slice(None, -1))

    def attention_mask(self) -> Array:
        return (~self._padding).astype(np.int64)

    def position_ids(self) -> Array:
        columns = np.arange(self._picks.length)
        if self._isolate is None:
            return np.tile(columns, (len(self._rows.tokens), 1))
        restarts = self._segment_starts & self._isolate[:, None]
        return np.asarray(columns - np.maximum.accumulate(restarts * columns, axis=1))

    def segment_ids(self) -> Array:
        return np.asarray(np.cumsum(self._segment_starts, axis=1, dtype=np.int64) * ~self._in_no_document)

    def cu_seqlens(self) -> Array:
        return segment_edges(self._segment_starts, self._most_documents)

    def max_seqlen(self) -> Array:
        return np.array(np.diff(self.cu_seqlens()).max(), np.int64)

    def sample_ids(self) -> Array:
        return self._picks.samples.copy()

    def source_ids(self) -> Array:
        return self._picks.sources.copy()

    def text(self) -> Array:
        decode = self._sources[0].dataset.decode
        return np.array([decode(row[:-1][~padding]) for row, padding in zip(self._rows.tokens, self._padding)], object)

    @property
    def left_out(self) -> LeftOut:
        if self._rows.excluded is None:
            return _NONE_LEFT_OUT
        tokens = np.count_nonzero(self._in_no_document) - (self._picks.length - self._lengths).sum()
        return LeftOut(int(tokens), self._rows.excluded_documents)

    def _trained(self, columns: slice) -> Array:
        rows = self._rows
        ids = rows.tokens[:, columns].astype(np.int64)
        if rows.mask is not None:
            np.putmask(ids, ~rows.mask[:, columns], IGNORE)
        if rows.excluded is not None:
            np.putmask(ids, rows.excluded[:, columns], IGNORE)
        if rows.gaps is not None:  # nor is what follows them predicted from them
            np.putmask(ids, (rows.gaps | np.roll(rows.gaps, 1, axis=1))[:, columns], IGNORE)
        if rows.known is not None:
            np.putmask(ids, np.arange(rows.tokens.shape[1])[columns] >= rows.known[:, None], IGNORE)
        if self._isolate is not None:
            assert rows.starts is not None
            firsts = rows.starts & self._isolate[:, None]
            firsts[:, 0] = self._isolate
            np.putmask(ids, firsts[:, columns], IGNORE)
        return ids

    @cached_property
    def _lengths(self) -> Array:
        return np.full(len(self._rows.tokens), self._picks.length) if self._rows.inputs is None else self._rows.inputs

    @cached_property
    def _past_the_end(self) -> Array:
        return np.arange(self._picks.length) >= self._lengths[:, None]

    @cached_property
    def _padding(self) -> Array:
        gaps = self._rows.gaps
        return self._in_no_document if gaps is None else self._in_no_document | gaps[:, :-1]

    @cached_property
    def _in_no_document(self) -> Array:
        excluded = self._rows.excluded
        return self._past_the_end if excluded is None else self._past_the_end | excluded[:, :-1]

    @cached_property
    def _segment_starts(self) -> Array:
        """Where a row, a document or the padding at a row's end begins. Exclusion moves none of these."""
        assert self._rows.starts is not None
        starts: Array = self._rows.starts[:, :-1] & ~self._past_the_end
        starts |= np.arange(self._picks.length) == self._lengths[:, None]
        starts[:, 0] = True
        return starts
