"""The one global sequence of samples that every rank takes its share of."""

import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.dataset import Dataset, PathLike
from lmshard.read.mixture import Mixture
from lmshard.read.order import samples_at
from lmshard.read.samples import open_samples

Data = PathLike | Dataset | Mapping[str, float] | Mapping[PathLike, float]


class Cursor(NamedTuple):
    sample: int = 0  # in the global sequence
    offset: int = 0  # tokens of that sample already served
    skipped: int = 0  # tokens passed over because a remainder was too short


def whole_number(name: str, value: int, least: int | None = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise LmshardError(f"{name} must be a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise LmshardError(f"{name} must be {least} or more, not {number}.")
    return number


def advance(cursor: Cursor, pieces: int, length: int, seq_len: int) -> Cursor:
    """The cursor after `pieces` more rows of `length` tokens, cut in order from windows of `seq_len`."""
    sample, offset, skipped = cursor
    here = (seq_len - offset) // length
    if pieces <= here:
        offset += pieces * length
    else:
        windows, last = divmod(pieces - here - 1, seq_len // length)
        skipped += (seq_len - offset) % length + windows * (seq_len % length)
        sample, offset = sample + 1 + windows, (last + 1) * length
    return Cursor(sample + 1, 0, skipped) if offset == seq_len else Cursor(sample, offset, skipped)


def locate(cursor: Cursor, pieces: Array, length: int, seq_len: int) -> tuple[Array, Array]:
    """The global position and token offset of the rows that come `pieces` rows after the cursor."""
    here = (seq_len - cursor.offset) // length
    windows, within = np.divmod(pieces - here, seq_len // length)
    first = pieces < here
    positions = np.where(first, 0, windows + 1) + cursor.sample
    return positions, np.where(first, cursor.offset + pieces * length, within * length)


class SampleSequence:
    """Maps a global position to a source and a sample. It holds no position itself."""

    def __init__(
        self,
        data: Data,
        seq_len: int | None,
        seed: int,
        split: str,
        epochs: int | None,
        shuffle: bool | str,
        max_samples: int | None,
        isolate: bool | None,
    ) -> None:
        if shuffle not in (True, False, "blocks"):
            raise LmshardError(f"shuffle must be True, False or 'blocks', not {shuffle!r}.")
        self.is_mixture = isinstance(data, Mapping)
        paths = list(data) if isinstance(data, Mapping) else [data]
        if not paths:
            raise LmshardError("The mixture is empty. Give at least one path and weight.")
        if len(paths) > 1 and epochs is not None:
            raise LmshardError("A mixture has no epochs: each source runs through its own. Use max_samples to end it.")
        datasets = [path if isinstance(path, Dataset) else Dataset(path) for path in paths]
        _require_one_tokenizer(datasets)
        if seq_len is None:
            seq_len = next((dataset.seq_len for dataset in datasets if dataset.seq_len), None)
        if seq_len is None:
            raise LmshardError(f"{datasets[0].path} is not packed, so it has no length of its own. Pass seq_len.")
        self.seq_len, self.seed = whole_number("seq_len", seq_len), whole_number("seed", seed, None)
        self.split, self.shuffle = split, split != "val" and (shuffle if shuffle == "blocks" else bool(shuffle))
        self.epochs = None if epochs is None else whole_number("epochs", epochs)
        self.max_samples = None if max_samples is None else whole_number("max_samples", max_samples, 0)
        self.sources = [open_samples(dataset, split, self.seq_len, isolate) for dataset in datasets]
        for stream in (stream for source in self.sources for stream in (source.split.tokens, source.split.mask)):
            if stream is not None:
                stream.scattered = self.shuffle is True
        self.size = sum(source.count for source in self.sources)
        self._names = [str(path) for path in paths]
        # The mixture sees sources in the order of their contents, so that neither paths nor their order matter.
        self.canonical = sorted(range(len(datasets)), key=lambda number: datasets[number].fingerprint)
        self.weights = self.checked_weights(data) if isinstance(data, Mapping) else (1.0,)

    def checked_weights(self, weights: Mapping[str, float] | Mapping[PathLike, float]) -> tuple[float, ...]:
        """The weights in canonical order."""
        named = {str(path): weight for path, weight in weights.items()}
        if not self.is_mixture or sorted(named) != sorted(self._names):
            raise LmshardError(
                f"Weights are given for {sorted(named)}, and the loader reads {sorted(self._names)}. "
                "Give a weight for each source of a mixture; 0 pauses one."
            )
        try:
            values = tuple(float(named[self._names[number]]) for number in self.canonical)
        except (TypeError, ValueError):
            values = ()
        if not any(values) or not all(math.isfinite(value) and value >= 0 for value in values):
            raise LmshardError(f"Weights must be finite numbers, none negative and not all 0, unlike {named}.")
        return values

    def row_length(self, wanted: int | None) -> int:
        """The length to serve, provided that samples can be cut to it."""
        length = self.seq_len if wanted is None else whole_number("seq_len", wanted)
        if length > self.seq_len:
            raise LmshardError(
                f"seq_len {length} is more than the loader's {self.seq_len}. Build it with the longest you will use."
            )
        if length < self.seq_len and not all(source.can_cut for source in self.sources):
            raise LmshardError(f"Packed rows and questions are never cut. Keep seq_len at {self.seq_len}.")
        return length

    def end(self, epoch: int = 0) -> int | None:
        """The position at which the sequence stops, if it does. An epoch that `set_epoch` named is served whole."""
        passes = 1 if self.split == "val" else self.epochs and max(self.epochs, epoch + 1)
        ends = [end for end in (passes and passes * self.size, self.max_samples) if end is not None]
        return min(ends, default=None)

    def at(self, positions: Array, mixture: Mixture) -> tuple[Array, Array]:
        """The source, numbered as the caller gave them, and the sample at each of the ascending `positions`."""
        if self.split == "val":
            edges = np.cumsum([0, *(source.count for source in self.sources)])
            sources = edges.searchsorted(positions, "right") - 1
            return sources, positions - edges[sources]
        places, samples = mixture.draws(positions)
        for place in np.unique(places).tolist():
            mine, size = places == place, self.sources[self.canonical[place]].count
            samples[mine] = samples_at(samples[mine], size, self.shuffle, self.seed, place, self.seq_len)
        return np.array(self.canonical)[places], samples


def _require_one_tokenizer(datasets: list[Dataset]) -> None:
    known = [(dataset.path, dataset.manifest["tokenizer"]) for dataset in datasets if dataset.manifest]
    for path, tokenizer in known[1:]:
        if tokenizer["fingerprint"] != known[0][1]["fingerprint"]:
            raise LmshardError(
                f"{known[0][0]} and {path} were made with different tokenizers ({known[0][1]['name']} and "
                f"{tokenizer['name']}), so their ids cannot be mixed. Tokenize both with one."
            )
