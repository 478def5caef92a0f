"""The three kinds of sample: windows of the token stream, packed rows and multiple-choice questions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.dataset import Dataset

IGNORE = -100


@dataclass
class Rows:
    """Rows one token wider than the batch, so that the last position has its target."""

    tokens: Array
    inputs: Array | None = None  # how many leading tokens of each row are real inputs; None: all, in every row
    known: Array | None = None  # likewise, counting a token that is only a target
    mask: Array | None = None  # true where a token is trained on
    starts: Array | None = None  # true where a document begins


class Windows:
    """Window k is tokens [k * seq_len, (k + 1) * seq_len + 1). Validation has a last, partial window."""

    can_cut = True

    def __init__(self, dataset: Dataset, split: str, seq_len: int, isolate: bool | None) -> None:
        self.dataset, self.split, self.seq_len = dataset, dataset.split(split), seq_len
        self.isolate = bool(isolate)
        self.pad_id = (dataset.manifest["tokenizer"]["pad_id"] or 0) if dataset.manifest else 0
        self.count = self._count(split)

    def _count(self, split: str) -> int:
        targets = len(self.split.tokens) - 1
        count = -(-targets // self.seq_len) if split == "val" else targets // self.seq_len
        if count < 1:
            raise LmshardError(
                f"The {split} split of {self.dataset.path} has {targets + 1} tokens, and one window needs "
                f"{2 if split == 'val' else self.seq_len + 1}. Use a shorter seq_len, or more data."
            )
        return count

    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        """The range of the stream that each row takes as inputs."""
        starts = samples * self.seq_len + offsets
        return starts, np.clip(self.split.real_tokens, starts, starts + length)

    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        starts = (samples * self.seq_len + offsets).tolist()
        if max(starts) + length < self.split.real_tokens:
            return self._read(starts, length, boundaries)
        rows = self._read([min(start, len(self.split.tokens) - 1) for start in starts], length, boundaries)
        rows.known = np.clip(self.split.real_tokens - np.array(starts), 0, length + 1)
        rows.inputs = np.minimum(rows.known, length)
        return rows

    def _read(self, starts: list[int], length: int, boundaries: bool) -> Rows:
        rows = Rows(self.split.tokens.gather(starts, length + 1))
        if self.split.mask is not None:
            rows.mask = self.split.mask.gather(starts, length + 1)
        if boundaries:
            rows.starts = np.zeros((len(starts), length + 1), bool)
            for row, start in zip(rows.starts, starts):
                for base, entries in self.split.overlapping(start, start + length + 1):
                    columns = entries["start"] + (base - start)
                    # A piece that `concat` cut from the row before continues its document.
                    row[columns[(columns >= 0) & self._begins_document(entries)]] = True
        return rows

    def _begins_document(self, entries: Array) -> Array | bool:
        return True


class ConcatRows(Windows):
    """Rows of the `concat` strategy: windows whose last target is the next row's first token."""

    can_cut = False

    def __init__(self, dataset: Dataset, split: str, seq_len: int, isolate: bool | None) -> None:
        super().__init__(dataset, split, seq_len, isolate)
        assert dataset.manifest and dataset.manifest["packing"]
        self.pad_id = dataset.manifest["packing"]["pad_id"]

    def _count(self, split: str) -> int:
        return len(self.split.tokens) // self.seq_len

    def _begins_document(self, entries: Array) -> Array | bool:
        return np.asarray(entries["offset"] == 0)


class PackedRows(ConcatRows):
    """Boundary-aware rows: nothing follows a row's last piece."""

    def __init__(self, dataset: Dataset, split: str, seq_len: int, isolate: bool | None) -> None:
        super().__init__(dataset, split, seq_len, isolate is not False)

    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        return samples * length, samples * length + self._pieces(samples, length)[1]

    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        rows = self._read((samples * length).tolist(), length, boundaries=False)
        rows.starts, rows.inputs = self._pieces(samples, length)
        rows.known = rows.inputs
        return rows

    def _pieces(self, samples: Array, length: int) -> tuple[Array, Array]:
        starts, filled = np.zeros((len(samples), length + 1), bool), np.empty(len(samples), np.int64)
        for row, start in enumerate((samples * length).tolist()):
            ((base, entries),) = self.split.overlapping(start, start + length)
            starts[row, entries["start"] + (base - start)] = True
            filled[row] = entries["end"][-1] + (base - start)
        return starts, filled


class Questions(Windows):
    """One prompt a row. Its answer is the only target, and is no input."""

    can_cut = False

    def _count(self, split: str) -> int:
        manifest = self.dataset.require_manifest("multiple choice")
        assert manifest["choice"]
        self._choice, self._bos_id = manifest["choice"], manifest["tokenizer"]["bos_id"]
        least = self._choice["cue_tokens"] + (self._bos_id is not None)
        if self.seq_len < least:
            raise LmshardError(f"seq_len {self.seq_len} cannot hold 'Answer:'. Use {least} or more.")
        return len(self.split.index)

    @cached_property
    def _entries(self) -> Array:
        return self.split.entries(0, self.count)

    @cached_property
    def truncated(self) -> int:
        return int(np.count_nonzero(self._entries["end"] - 1 - self._entries["start"] > self.seq_len))

    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        entries = self._entries[samples]
        return np.maximum(entries["start"], entries["end"] - 1 - length), entries["end"] - 1

    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        starts, stops = self.extents(samples, offsets, length)
        rows = self._read(starts.tolist(), length, boundaries=False)
        if self._bos_id is not None:  # a prompt that loses its start keeps its BOS
            rows.tokens = rows.tokens.copy()
            rows.tokens[:, 0] = self._bos_id
        rows.inputs, rows.known = stops - starts, stops - starts + 1
        rows.starts = np.zeros(rows.tokens.shape, bool)
        return rows

    def answers(self, samples: Array) -> dict[str, Array]:
        """The multiple-choice fields. A sample of -1 is filling."""
        real, entries = samples >= 0, self._entries[samples]
        starts, stops = self.extents(samples, 0, self.seq_len)
        letters = np.array(self._choice["letter_ids"], np.int64)
        offered = real[:, None] & (np.arange(len(letters)) < entries["choices"][:, None])
        subjects = [self._choice["subjects"][str(code)] for code in entries["subject"].tolist()]
        return {
            "answer_token_id": np.where(
                real, self.split.tokens.gather(stops.tolist(), 1)[:, 0].astype(np.int64), IGNORE
            ),
            "choice_token_ids": np.where(offered, letters, IGNORE),
            "answer_position": np.where(real, stops - starts - 1, 0),
            "subject": np.where(real, np.array(subjects, object), ""),
        }


def open_samples(dataset: Dataset, split: str, seq_len: int, isolate: bool | None) -> Windows:
    if not dataset.split(split).shards:
        remedy = "Tokenize with --val-tokens or --val-input" if split == "val" else "Pass split='val'"
        raise LmshardError(f"{dataset.path} has no {split} split. {remedy}.")
    manifest = dataset.manifest
    if manifest and manifest["packing"]:
        if seq_len != dataset.seq_len:
            raise LmshardError(
                f"{dataset.path} is packed in rows of {dataset.seq_len}, which are never cut to {seq_len}. "
                "Leave seq_len out, or pack again."
            )
        kind = ConcatRows if manifest["packing"]["strategy"] == "concat" else PackedRows
        return kind(dataset, split, seq_len, isolate)
    if isolate:
        dataset.require_manifest("isolate_documents")
    return (Questions if manifest and manifest["choice"] else Windows)(dataset, split, seq_len, isolate)
