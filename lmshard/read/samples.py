"""The three kinds of sample: windows of the token stream, packed rows and multiple-choice questions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lmshard.errors import LmshardError, keyword
from lmshard.format.layout import IGNORE, Array
from lmshard.format.manifest import Choice
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import Excluded
from lmshard.read.options import SampleOptions
from lmshard.read.split import Pieces, Reads, Split


@dataclass
class Rows:
    """Rows one token wider than the batch, so that the last position has its target."""

    tokens: Array
    inputs: Array | None = None  # how many leading tokens of each row are real inputs; None: all, in every row
    known: Array | None = None  # likewise, counting a token that is only a target
    mask: Array | None = None  # true where a token is trained on
    starts: Array | None = None  # true where a document begins
    excluded: Array | None = None  # true on the tokens of excluded documents; None if there are none
    gaps: Array | None = None  # true on the padding that aligns documents
    excluded_documents: int = 0  # whose first token is an input


class Samples(ABC):
    """The samples of one dataset's split, numbered from 0."""

    count: int
    can_cut = False  # whether a sample may be served as several shorter rows
    shares_rows = True  # whether a row may hold several documents
    most_documents: int | None = None  # in a row, if they are capped
    truncated = 0  # how many lose their start
    excluded: Excluded | None = None

    def __init__(self, dataset: Dataset, split: Split, seq_len: int, isolate: bool) -> None:
        self.dataset = dataset
        self.split = split
        self.seq_len = seq_len
        self.isolate = isolate

    @cached_property
    def trained_share(self) -> float:
        """Of the tokens that its samples take up, padding included, those within the loss mask."""
        trained = len(self.split.tokens)
        if manifest := self.dataset.manifest:
            numbers = {shard.number for shard in self.split.shards}
            trained = sum(shard["trained"] for shard in manifest["shards"] if shard["number"] in numbers)
        return trained / self._extent

    @property
    def _extent(self) -> int:
        return max(len(self.split.tokens), self.count * self.seq_len)  # validation's last window is padded

    @abstractmethod
    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        """The range of the stream that each row takes as inputs."""

    @abstractmethod
    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        """With `boundaries`, the rows have their `starts`."""

    @abstractmethod
    def reads(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> list[Reads]:
        """What serving these rows will read, so that it can be fetched beforehand."""

    def attention_costs(self, samples: Array, offsets: Array, length: int) -> Array:
        """For each row, the sum of its segments' squared lengths. The padding at its end is a segment too."""
        if not (self.isolate and self.shares_rows):
            return np.full(len(samples), length**2)
        (reads,) = self.reads(samples, offsets, length, boundaries=True)
        pieces = self.split.pieces(reads.starts, reads.piece_width, padded=isinstance(self, PackedRows))
        lengths = np.minimum(pieces.ends, length) - np.maximum(pieces.starts, 0)
        lengths += -lengths % self.split.align
        return np.asarray(np.bincount(pieces.rows, lengths**2) + np.maximum(0, length - pieces.row_ends) ** 2)

    def _read(self, starts: list[int], length: int) -> Rows:
        self.split.require_unchanged()
        rows = Rows(self.split.tokens.gather(starts, length + 1))
        self.split.require_ids(rows.tokens, starts)
        if self.split.mask is not None:
            rows.mask = self.split.mask.gather(starts, length + 1)
        return rows

    def _mark_excluded(self, rows: Rows, pieces: Pieces) -> None:
        if self.excluded is None or not (hit := self.excluded.holds(pieces.entries)).any():
            return
        width, hit_rows, starts = rows.tokens.shape[1], pieces.rows[hit], pieces.starts[hit]
        rows.excluded = _covered(rows.tokens.shape, hit_rows, starts, pieces.ends[hit])
        begins_here = (starts >= 0) & (starts < (width - 1 if rows.inputs is None else rows.inputs[hit_rows]))
        if self.dataset.packing:
            begins_here &= pieces.entries["offset"][hit] == 0
        rows.excluded_documents = int(np.count_nonzero(begins_here))


def _covered(shape: tuple[int, ...], rows: Array, starts: Array, ends: Array) -> Array:
    """True within these ranges, which ascend. Laid end to end, the rows are runs that are false and true by turns."""
    count, width = shape
    edges = np.column_stack([starts, ends]).clip(0, width) + rows[:, None] * width
    run_lengths = np.diff(edges.ravel(), prepend=0, append=count * width)
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(shape)


class Windows(Samples):
    """Window k is tokens [k * seq_len, (k + 1) * seq_len + 1). Rows of the `concat` strategy are windows too."""

    def __init__(self, dataset: Dataset, split: Split, seq_len: int, isolate: bool) -> None:
        super().__init__(dataset, split, seq_len, isolate)
        self._packed = dataset.seq_len is not None
        self.can_cut = not self._packed
        self.count = self._count()

    def _count(self) -> int:
        tokens = len(self.split.tokens)
        if self._packed:
            return tokens // self.seq_len
        is_validation = self.split.name == "val"
        least = 2 if is_validation else self.seq_len + 1
        if tokens < least:
            raise LmshardError(
                f"The {self.split.name} split of {self.dataset.location} has {tokens} tokens, and one window needs "
                f"{least}. Use a shorter {keyword('seq_len')}, or more data."
            )
        whole, rest = divmod(tokens - 1, self.seq_len)
        return whole + 1 if is_validation and rest else whole  # validation has a last, partial window

    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        starts = samples * self.seq_len + offsets
        return starts, np.clip(self.split.real_ends(starts), starts, starts + length)

    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        wanted = samples * self.seq_len + offsets
        starts = wanted.tolist()
        if max(starts) + length < self.split.first_real_end or (self.split.real_ends(wanted) > wanted + length).all():
            rows = self._read(starts, length)
        else:  # some row runs past the end, or into padding
            starts = np.minimum(wanted, len(self.split.tokens) - 1).tolist()
            rows = self._read(starts, length)
            rows.known = np.clip(self.split.real_ends(wanted) - wanted, 0, length + 1)
            rows.inputs = np.minimum(rows.known, length)
        if boundaries or self.excluded:
            pieces = self.split.pieces(starts, length + 1)
            self._mark_excluded(rows, pieces)
            if boundaries:
                rows.starts = self._document_starts(pieces, rows.tokens.shape)
        return rows

    def reads(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> list[Reads]:
        starts = np.minimum(samples * self.seq_len + offsets, len(self.split.tokens) - 1).tolist()
        return [Reads(starts, length + 1, piece_width=length + 1 if boundaries or self.excluded else 0)]

    def _document_starts(self, pieces: Pieces, shape: tuple[int, ...]) -> Array:
        begins_here = pieces.starts >= 0
        if self._packed:  # a piece that `concat` cut from the row before continues its document
            begins_here &= pieces.entries["offset"] == 0
        found = np.zeros(shape, bool)
        found[pieces.rows[begins_here], pieces.starts[begins_here]] = True
        return found


class PackedRows(Samples):
    """Boundary-aware rows: nothing follows a row's last piece."""

    def __init__(self, dataset: Dataset, split: Split, seq_len: int, isolate: bool) -> None:
        super().__init__(dataset, split, seq_len, isolate)
        self.count = len(split.tokens) // seq_len
        self.shares_rows = len(split.index) > self.count
        self.most_documents = dataset.packing.get("max_docs_per_row") if dataset.packing else None

    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        starts = samples * length
        return starts, starts + self.split.pieces(starts.tolist(), length, padded=True).row_ends

    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        starts = (samples * length).tolist()
        rows = self._read(starts, length)
        pieces = self.split.pieces(starts, length, padded=True)
        rows.starts = np.zeros(rows.tokens.shape, bool)
        rows.starts[pieces.rows, pieces.starts] = True
        rows.inputs = rows.known = pieces.row_ends
        if (align := self.split.align) > 1:
            rows.gaps = _covered(rows.tokens.shape, pieces.rows, pieces.ends, pieces.ends + -pieces.ends % align)
        self._mark_excluded(rows, pieces)
        return rows

    def reads(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> list[Reads]:
        return [Reads((samples * length).tolist(), length + 1, piece_width=length)]


class Questions(Samples):
    """One prompt a row. Its answer is the only target, and is no input."""

    shares_rows = False

    def __init__(self, dataset: Dataset, split: Split, seq_len: int, isolate: bool, choice: Choice) -> None:
        super().__init__(dataset, split, seq_len, isolate)
        self._choice = choice
        self._bos_id = dataset.require_manifest("multiple choice")["tokenizer"]["bos_id"]
        least = choice["cue_tokens"] if self._bos_id is None else choice["cue_tokens"] + 1
        if seq_len < least:
            raise LmshardError(f"{keyword('seq_len')} {seq_len} cannot hold 'Answer:'. Use {least} or more.")
        self.count = len(split.index)

    @property
    def _extent(self) -> int:
        return self.count * self.seq_len

    @cached_property
    def _entries(self) -> Array:
        entries = self.split.entries(0, self.count)
        self.dataset.require_listed(entries)
        return entries

    @cached_property
    def truncated(self) -> int:  # type: ignore[override]
        prompt_lengths = self._entries["end"] - 1 - self._entries["start"]
        return int(np.count_nonzero(prompt_lengths > self.seq_len))

    def extents(self, samples: Array, offsets: Array | int, length: int) -> tuple[Array, Array]:
        entries = self._entries[samples]
        answers = entries["end"] - 1
        return np.maximum(entries["start"], answers - length), answers

    def rows(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> Rows:
        starts, stops = self.extents(samples, offsets, length)
        rows = self._read(starts.tolist(), length)
        if self._bos_id is not None:  # a prompt that loses its start keeps its BOS
            rows.tokens[:, 0] = self._bos_id
        rows.inputs = stops - starts
        rows.known = stops - starts + 1
        rows.starts = np.zeros(rows.tokens.shape, bool)
        if self.excluded and (hit := self.excluded.holds(self._entries[samples])).any():
            rows.excluded = np.repeat(hit[:, None], length + 1, axis=1)
            rows.excluded_documents = int(np.count_nonzero(hit))
        return rows

    def reads(self, samples: Array, offsets: Array | int, length: int, boundaries: bool) -> list[Reads]:
        starts, stops = self.extents(samples, offsets, length)
        return [Reads(starts.tolist(), length + 1), Reads(stops.tolist(), 1)]

    def answers(self, samples: Array) -> dict[str, Array]:
        """The multiple-choice fields. A sample of -1 is filling, and an excluded question is served like it."""
        entries = self._entries[samples]
        real = samples >= 0
        if self.excluded:
            real &= ~self.excluded.holds(entries)
        starts, stops = self.extents(samples, 0, self.seq_len)
        answers = self.split.tokens.gather(stops.tolist(), 1)[:, 0].astype(np.int64)
        letters = np.array(self._choice["letter_ids"], np.int64)
        offered = real[:, None] & (np.arange(len(letters)) < entries["choices"][:, None])
        subjects = [self._choice["subjects"][str(code)] for code in entries["subject"].tolist()]
        return {
            "answer_token_id": np.where(real, answers, IGNORE),
            "choice_token_ids": np.where(offered, letters, IGNORE),
            "answer_position": np.where(real, stops - starts - 1, 0),
            "subject": np.where(real, np.array(subjects, object), ""),
        }


def open_samples(dataset: Dataset, options: SampleOptions, seq_len: int, excluded: Excluded | None) -> Samples:
    samples = _of_their_kind(dataset, options, seq_len)
    samples.excluded = excluded
    return samples


def _of_their_kind(dataset: Dataset, options: SampleOptions, seq_len: int) -> Samples:
    split = dataset.open_split(options.split, scattered=options.order is True)
    if not split.shards:
        remedy = (
            "Tokenize with --val-tokens or --val-input" if split.name == "val" else f"Pass {keyword('split', 'val')}"
        )
        if split.name == "val" and dataset.is_foreign:
            remedy = "To score files of its kind, give them a loader of their own, with shuffle=False and epochs=1"
        raise LmshardError(f"{dataset.location} has no {split.name} split. {remedy}.")
    if dataset.seq_len not in (None, seq_len):
        raise LmshardError(
            f"{dataset.location} is packed in rows of {dataset.seq_len}, which are never cut to {seq_len}. "
            f"Leave {keyword('seq_len')} out, or pack again."
        )
    if dataset.packing and dataset.packing["strategy"] != "concat":
        return PackedRows(dataset, split, seq_len, isolate=options.isolate_documents is not False)
    isolate = bool(options.isolate_documents)
    if isolate:
        split.require_index(keyword("isolate_documents"))
    if dataset.manifest and dataset.manifest["choice"]:
        return Questions(dataset, split, seq_len, isolate, dataset.manifest["choice"])
    return Windows(dataset, split, seq_len, isolate)
