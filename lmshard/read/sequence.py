"""The one global sequence of samples that every rank takes its share of.

`SampleSequence` says which source and sample stand at each position, by mixture.py and order.py. It never changes. All
that does change as a run goes on is a `Position`, whose `Cursor` may stand within a window that is cut in rows.
"""

import copy
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np

from lmshard.errors import LmshardError, keyword
from lmshard.format.layout import TOKENIZER, Array
from lmshard.format.manifest import DIFFERENT_RULES, matching_rules
from lmshard.format.recipe import tokenize_recipe
from lmshard.read.batch import Picks
from lmshard.read.dataset import Dataset, changed_since_opened
from lmshard.read.exclude import Excluded, match_exclusions
from lmshard.read.held_out import validation_warning
from lmshard.read.mixture import Mixture, are_weights
from lmshard.read.options import SampleOptions, Weights, whole_number
from lmshard.read.order import Growth
from lmshard.read.samples import Samples, open_samples

LAST_POSITION = 1 << 62  # positions are added and multiplied as int64
_S = TypeVar("_S", bound="SampleSequence")


class Cursor(NamedTuple):
    sample: int = 0  # in the global sequence
    offset: int = 0  # tokens of that sample already served
    skipped: int = 0  # tokens passed over because a remainder was too short


class Position(NamedTuple):
    """All that changes as a loader runs. Sources are numbered by their `Slot`s."""

    cursor: Cursor
    mixture: Mixture
    growths: tuple[Growth, ...]
    epoch: int = 0  # the last one given to set_epoch

    @classmethod
    def start(cls, weights: tuple[float, ...]) -> "Position":
        return cls(Cursor(), Mixture.fresh(weights), (Growth(),) * len(weights))

    @property
    def edge(self) -> int:
        """The first sample that is not begun. Every change holds from here."""
        return self.cursor.sample + 1 if self.cursor.offset else self.cursor.sample

    def reweighted(self, weights: tuple[float, ...]) -> "Position":
        if weights == self.mixture.weights:  # which changes no sample, and so need not cut the history short
            return self
        return self._replace(mixture=self.mixture.reweighted(weights, self.edge))

    def joined(self, sources: int) -> "Position":
        """With so many more sources, each at its beginning and of weight 0."""
        return self._replace(
            mixture=self.mixture.joined(sources, self.edge), growths=self.growths + (Growth(),) * sources
        )

    def appended(self, slot: int, size: int, new_size: int) -> "Position":
        if new_size == size:
            return self
        draws = self.mixture.counts_at(self.edge)[slot]
        begun_epoch = None if self.cursor.offset else self.epoch
        return self.with_growth(slot, self.growths[slot].appended(draws, size, begun_epoch))

    def with_growth(self, slot: int, growth: Growth) -> "Position":
        return self._replace(growths=(*self.growths[:slot], growth, *self.growths[slot + 1 :]))

    def remembers(self, sample: int) -> bool:
        """Whether the run's history is known from this sample on. Only the last change of weights or data is kept."""
        if sample < self.mixture.start:
            return False
        return all(draws >= growth.first_draw for growth, draws in zip(self.growths, self.mixture.counts_at(sample)))


Step = tuple[Picks, Position]  # a step's rows, and where the run stands after it
Steps = Iterator[Step]


def advance(cursor: Cursor, rows: int, length: int, seq_len: int) -> Cursor:
    """The cursor after so many more rows of `length` tokens, cut in order from windows of `seq_len`."""
    sample, offset, skipped = cursor
    left_in_window = (seq_len - offset) // length
    if rows <= left_in_window:
        offset += rows * length
    else:
        whole_windows, last_row = divmod(rows - left_in_window - 1, seq_len // length)
        skipped += (seq_len - offset) % length + whole_windows * (seq_len % length)
        sample += 1 + whole_windows
        offset = (last_row + 1) * length
    if offset == seq_len:
        return Cursor(sample + 1, 0, skipped)
    return Cursor(sample, offset, skipped)


def finish(cursor: Cursor, end: int, length: int, seq_len: int) -> Cursor:
    """The cursor after every row that is left before position `end`."""
    remainders = (seq_len - cursor.offset) % length + (end - cursor.sample - 1) * (seq_len % length)
    return Cursor(end, 0, cursor.skipped + remainders)


def rows_before(end: int, cursor: Cursor, length: int, seq_len: int) -> int:
    """How many rows of `length` tokens are left before position `end`."""
    if cursor.sample >= end:
        return 0
    return (seq_len - cursor.offset) // length + (end - cursor.sample - 1) * (seq_len // length)


def rows_ahead(cursor: Cursor, distances: Array, length: int, seq_len: int) -> tuple[Array, Array]:
    """The global position and token offset of the rows that lie `distances` rows after the cursor."""
    left_in_window = (seq_len - cursor.offset) // length
    windows, within = np.divmod(distances - left_in_window, seq_len // length)
    in_this_window = distances < left_in_window
    positions = np.where(in_this_window, 0, windows + 1) + cursor.sample
    offsets = np.where(in_this_window, cursor.offset + distances * length, within * length)
    return positions, offsets


class Slot(NamedTuple):
    """A source as a run knows it. Its number in the run's list of slots keys its shuffle, and never changes.

    A run's first sources are listed in the order of their contents, so that neither paths nor their order matter. One
    that joins goes last, and one that leaves keeps its slot.
    """

    fingerprint: str
    origin: str  # its fingerprint before anything was appended
    path: str
    exclusions: str  # a digest of its excluded documents; empty if there are none
    source: int | None  # as the caller numbered them; None if it has left

    @classmethod
    def of(cls, samples: Samples, source: int) -> "Slot":
        dataset = samples.dataset
        exclusions = samples.excluded.digest if samples.excluded else ""
        return cls(dataset.fingerprint, dataset.fingerprints[0], str(dataset.location), exclusions, source)

    @property
    def has_left(self) -> bool:
        return self.source is None


class SampleSequence:
    """Maps a global position to a source and a sample. It holds no position itself."""

    source_ids: Array | None = None  # what the field of that name calls the sources, if not 0, 1, ...

    def __init__(self, options: SampleOptions, pins: Mapping[str, str] = {}, names: list[str] | None = None) -> None:
        """`pins` are those of a sequence that was pickled. Without `names`, sources are named by their paths."""
        data = options.data
        paths: list[Any] = list(data) if isinstance(data, Mapping) else [data]
        datasets = [path if isinstance(path, Dataset) else Dataset(pins.get(str(path), path)) for path in paths]
        require_one_tokenizer(datasets)
        self.options = options
        self.seq_len = options.seq_len or _own_length(datasets)
        self.names = names or list(map(_name_of, paths))
        self.warnings = [warning for dataset in datasets for warning in dataset.warnings]  # for the caller to warn of
        excluded: Sequence[Excluded | None] = [None] * len(datasets)
        if options.exclude is not None:
            excluded = match_exclusions(options.exclude, datasets, self.warnings.append)
        sources = [open_samples(each, options, self._sample_length(each), its) for each, its in zip(datasets, excluded)]
        self.canonical = sorted(range(len(datasets)), key=lambda number: datasets[number].fingerprint)
        self._arrange(sources, [Slot.of(sources[number], number) for number in self.canonical])
        self._note_unknown_tokenizers()
        self._note_shared_data()
        self._note_unscored_sources()

    def _sample_length(self, dataset: Dataset) -> int:
        return self.seq_len

    def _arrange(self, sources: list[Samples], slots: list[Slot]) -> None:
        self.sources = sources
        self.slots = slots
        most = self.options.max_samples_per_source
        self.sizes = [source.count if most is None else min(source.count, most) for source in sources]
        self.edges = list(itertools.accumulate(self.sizes, initial=0))  # of the sources, in validation
        self.size = self.edges[-1]
        self._source_in = np.array([-1 if slot.source is None else slot.source for slot in slots])
        if isinstance(self.options.data, Mapping):
            self.weights = self.checked_weights(self.options.data)
        else:
            self.weights = tuple(0.0 if slot.has_left else 1.0 for slot in slots)

    def arranged(self: _S, sources: list[Samples], slots: list[Slot]) -> _S:
        """The sequence of a run that has a history."""
        sequence = copy.copy(self)
        sequence._arrange(sources, slots)
        return sequence

    def as_it_was(self, source: int, fingerprint: str) -> Samples:
        """A source's samples before an append."""
        now = self.sources[source]
        return open_samples(now.dataset.as_it_was(fingerprint), self.options, now.seq_len, now.excluded)

    def with_contents(self: _S, fingerprints: list[str]) -> _S:
        """The fresh sequence that the same options gave when the sources had these fingerprints."""
        sources = list(self.sources)
        for number, fingerprint in enumerate(fingerprints):
            if fingerprint not in sources[number].dataset.fingerprints:
                raise changed_since_opened(self.names[number])
            if fingerprint != sources[number].dataset.fingerprint:
                sources[number] = self.as_it_was(number, fingerprint)
        canonical = sorted(range(len(sources)), key=fingerprints.__getitem__)
        return self.arranged(sources, [Slot.of(sources[number], number) for number in canonical])

    def _note_unknown_tokenizers(self) -> None:
        unknown = [name for name, source in zip(self.names, self.sources) if not source.dataset.has_tokenizer]
        if unknown and len(self.sources) > 1:
            self.warnings.append(
                f"No tokenizer is named by {', '.join(unknown)}, so the mixture's sources cannot be compared. Be sure "
                "that one tokenizer made them all."
            )

    def _note_shared_data(self) -> None:
        first_with: dict[str, str] = {}  # by origin
        for name, source in zip(self.names, self.sources):
            other = first_with.setdefault(source.dataset.fingerprints[0], name)
            if other != name:
                self.warnings.append(
                    f"{other} and {name} are copies of one dataset, but for what was appended to them. What they share "
                    "is served by each."
                )
        if warning := validation_warning(self.names, [source.dataset for source in self.sources]):
            self.warnings.append(warning)

    def _note_unscored_sources(self) -> None:
        most = self.options.max_samples
        if not self.is_validation or len(self.sources) == 1 or most is None or most >= self.size:
            return
        shares = ", ".join(f"{count:,} of {name}" for count, name in zip(self.validation_counts(most), self.names))
        self.warnings.append(
            f"A mixture's validation runs its sources in turn, so {keyword('max_samples', most)} scores {shares}. To "
            f"cap each source, pass {keyword('max_samples_per_source')} in its place."
        )

    def validation_counts(self, samples: int) -> list[int]:
        """How many of validation's first so many samples each source gives."""
        return [min(max(0, samples - start), size) for start, size in zip(self.edges, self.sizes)]

    def other_separators(self) -> str | None:
        """How two text sources differ in what parts their documents, if any do. `--kind tokens` brings its own."""
        texts = [
            (name, manifest["tokenizer"])
            for name, source in zip(self.names, self.sources)
            if (manifest := source.dataset.manifest) and tokenize_recipe(manifest["options"]).kind == "text"
        ]
        for (first, its), (other, theirs) in itertools.pairwise(texts):
            for role, ids in ("EOS", (its["eos_id"], theirs["eos_id"])), ("BOS", (its["bos_id"], theirs["bos_id"])):
                if ids[0] != ids[1]:
                    one, another = ("none" if token is None else f"the id {token}" for token in ids)
                    return (
                        f"For {role}, {first} has {one} and {other} has {another}, so a model would learn two ways to "
                        "part documents. Tokenize both alike"
                    )
        return None

    def warnings_without_strict(self) -> list[str]:
        """For a command that describes a run: its loader's warnings, and what only strict=False would let pass."""
        difference = self.other_separators()
        return self.warnings + ([f"{difference}, or a loader mixes them only with strict=False."] if difference else [])

    def require_same_separators(self) -> None:
        if difference := self.other_separators():
            raise LmshardError(f"{difference}, or pass strict=False to mix them as they are.")

    @property
    def pins(self) -> dict[str, str]:
        """By name, the address at which each source on the hub stays as it was opened."""
        locations = zip(self.names, (source.dataset.location for source in self.sources))
        return {name: location.pinned for name, location in locations if location.pinned != str(location)}

    @property
    def is_validation(self) -> bool:
        return self.options.split == "val"

    def slot_of(self, source: int) -> int:
        return int(np.flatnonzero(self._source_in == source)[0])

    def checked_weights(self, weights: Weights) -> tuple[float, ...]:
        """A weight for each slot."""
        named = {_name_of(path): weight for path, weight in weights.items()}
        data = self.options.data
        keys = list(map(_name_of, data)) if isinstance(data, Mapping) else None
        if keys is None or sorted(named) != sorted(keys):
            raise LmshardError(
                f"Weights are given for {sorted(named)}, and the loader reads {sorted(self.names)}. "
                "Give a weight for each source of a mixture; 0 pauses one."
            )
        try:
            values = tuple(0.0 if slot.source is None else float(named[keys[slot.source]]) for slot in self.slots)
        except (TypeError, ValueError, OverflowError):
            values = ()
        if not are_weights(values):
            raise LmshardError(f"Weights must be finite numbers, none negative and not all 0, unlike {named}.")
        return values

    def row_length(self, wanted: int | None) -> int:
        """The length to serve, provided that samples can be cut to it."""
        length = self.seq_len if wanted is None else whole_number("seq_len", wanted)
        if length > self.seq_len:
            raise LmshardError(
                f"{keyword('seq_len')} {length} is more than the loader's {self.seq_len}. Build it with the longest "
                "you will use."
            )
        if length < self.seq_len and not all(source.can_cut for source in self.sources):
            raise LmshardError(f"Packed rows and questions are never cut. Keep {keyword('seq_len')} at {self.seq_len}.")
        return length

    def end(self, position: Position) -> int | None:
        """Where the sequence stops, if it does. An epoch that `set_epoch` named is served whole."""
        ends = []
        if self.is_validation:
            ends.append(self.size)
        elif self.options.epochs is not None:
            ends.append(self.epoch_start(max(self.options.epochs, position.epoch + 1), position))
        if self.options.max_samples is not None:
            ends.append(self.options.max_samples)
        return min(ends, default=None)

    def run_length(self, position: Position) -> int | None:
        """The samples of one loop from the start. In a later turn of a `set_epoch` loop, epochs have today's size."""
        epochs = self.options.epochs
        if epochs is not None and position.growths[self.slot_of(0)].epoch >= epochs:
            position = Position.start(self.weights)
        return self.end(position._replace(epoch=0))

    def epoch_start(self, epoch: int, position: Position) -> int:
        """For a single source. An epoch before the one in which it last grew counts as having had today's size."""
        slot, mixture = self.slot_of(0), position.mixture
        growth = position.growths[slot]
        if epoch < growth.epoch:
            return min(epoch * self.size, self.epoch_start(growth.epoch, position))
        drawn_from_others = mixture.start - mixture.counts[slot]  # before they left
        return drawn_from_others + growth.start_of(epoch, self.size)

    def at(self, positions: Array, position: Position) -> tuple[Array, Array]:
        """The source, numbered as the caller gave them, and the sample at each of the ascending `positions`."""
        if self.is_validation:
            edges = np.array(self.edges)
            sources = edges.searchsorted(positions, "right") - 1
            return sources, positions - edges[sources]
        slots, samples = position.mixture.draws(positions)
        order, seed = self.options.order, self.options.seed
        for slot in np.flatnonzero(np.bincount(slots)).tolist():
            mine = slots == slot
            size = self.sizes[self._source_in[slot]]
            samples[mine] = position.growths[slot].samples_at(samples[mine], size, order, seed, slot, self.seq_len)
        return self._source_in[slots], samples


def _name_of(source: object) -> str:
    return str(source.location if isinstance(source, Dataset) else source)


def _own_length(datasets: list[Dataset]) -> int:
    for dataset in datasets:
        if dataset.seq_len:
            return dataset.seq_len
    raise LmshardError(
        f"{datasets[0].location} is not packed, so it has no length of its own. Pass {keyword('seq_len')}."
    )


def require_one_tokenizer(datasets: list[Dataset]) -> None:
    known = [(dataset, dataset.manifest) for dataset in datasets if dataset.manifest and dataset.has_tokenizer]
    for dataset, manifest in known[1:]:
        first, its_manifest = known[0]
        names = f"{its_manifest['tokenizer']['name']} and {manifest['tokenizer']['name']}"
        difference = None
        if manifest["tokenizer"]["fingerprint"] != its_manifest["tokenizer"]["fingerprint"]:
            difference = names
        elif manifest["files"].get(TOKENIZER) != its_manifest["files"].get(TOKENIZER):
            ours, theirs = (matching_rules(json.loads(each.read_file(TOKENIZER))) for each in (first, dataset))
            difference = f"{names}: {DIFFERENT_RULES}" if ours != theirs else None
        if difference:
            raise LmshardError(
                f"{first.location} and {dataset.location} were made with different tokenizers ({difference}), so "
                "their ids cannot be mixed. Tokenize both with one."
            )


# The epochs of a run on a single source, as `set_epoch` moves through them.


def lies_in_epoch(sequence: SampleSequence, position: Position, epoch: int) -> bool:
    """The end of an epoch lies in it too, if `set_epoch` has not named the next."""
    if epoch < position.growths[sequence.slot_of(0)].epoch:
        return False
    start, stop = sequence.epoch_start(epoch, position), sequence.epoch_start(epoch + 1, position)
    sample = position.cursor.sample
    return start <= sample < stop or (sample == stop and position.epoch == epoch)


def left_of_grown_epoch(sequence: SampleSequence, position: Position, epoch: int) -> int:
    """The samples of an epoch that an append made longer, which going on to `epoch` would pass over."""
    growth = position.growths[sequence.slot_of(0)]
    if not growth.appends or epoch <= growth.epoch:
        return 0
    return max(0, sequence.epoch_start(growth.epoch + 1, position) - position.cursor.sample)


def at_epoch(sequence: SampleSequence, position: Position, epoch: int) -> Position:
    """The start of an epoch. Sources that have left stay where they stood."""
    slot = sequence.slot_of(0)
    if epoch < position.growths[slot].epoch:  # whose order is forgotten
        position = position.with_growth(slot, Growth())
    start = sequence.epoch_start(epoch, position)
    mixture = Mixture.fresh(sequence.weights)
    if len(sequence.slots) > 1:
        counts = list(position.mixture.counts)
        counts[slot] = position.growths[slot].start_of(epoch, sequence.size)
        mixture = dataclasses.replace(mixture, start=start, counts=tuple(counts))
    return Position(Cursor(start), mixture, position.growths, epoch)


# How much of each source a run has used.


class Usage(TypedDict):
    samples: int
    tokens: int  # `seq_len` for each sample, padding included
    trained_tokens: int  # at the source's mean share, and so exact only over whole epochs
    epochs: float


def usage_at(sequence: SampleSequence, position: Position, sample: int) -> dict[str, Usage]:
    """By each source's name, once `sample` samples of the global sequence have been served at the present weights."""
    if sequence.is_validation:
        counts = sequence.validation_counts(sample)
        epochs = [count / source.count for count, source in zip(counts, sequence.sources)]
    else:
        draws = position.mixture.counts_at(sample)
        slots = [sequence.slot_of(source) for source in range(len(sequence.sources))]
        counts = [draws[slot] for slot in slots]
        epochs = [position.growths[slot].epochs_after(draws[slot], size) for slot, size in zip(slots, sequence.sizes)]
    return {
        name: Usage(
            samples=count,
            tokens=count * sequence.seq_len,
            trained_tokens=round(count * sequence.seq_len * source.trained_share),
            epochs=passes,
        )
        for name, source, count, passes in zip(sequence.names, sequence.sources, counts, epochs)
    }
