"""Batches for one rank."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from lmshard.errors import LmshardError
from lmshard.read.dataset import PathLike
from lmshard.read.fields import Batch, Batcher, keep_heap_for
from lmshard.read.mixture import Mixture
from lmshard.read.ranks import resolve_rank
from lmshard.read.samples import Questions
from lmshard.read.sequence import Cursor, Data, SampleSequence, whole_number
from lmshard.read.state import Position, load_state, save_state
from lmshard.read.steps import steps_from

B = TypeVar("B")


class BaseLoader(Generic[B]):
    """The position and its rules, shared by the numpy and torch loaders."""

    def __init__(
        self,
        data: Data,
        seq_len: int | None = None,
        batch_size: int = 1,
        *,
        seed: int = 42,
        split: str = "train",
        epochs: int | None = None,
        shuffle: bool | str = True,
        max_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        fields: Sequence[str] | None = None,
        isolate_documents: bool | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self._recipe = (data, seq_len, seed, split, epochs, shuffle, max_samples, isolate_documents), fields
        self._open()
        self._position = Position(Cursor(), Mixture.fresh(self._sequence.weights))
        self._placed_by: str | None = None  # "state" or "seek", until the next batch
        if self.truncated_questions:
            warnings.warn(
                f"{self.truncated_questions} prompts are longer than seq_len={self.seq_len}, and lose their start",
                stacklevel=2,
            )

    def _open(self) -> None:
        arguments, fields = self._recipe
        self._sequence = SampleSequence(*arguments)
        self._batcher = Batcher(self._sequence.sources, fields)
        self._batches: Iterator[tuple[B, Position]] = iter(())
        self._batches_serve: tuple[Position, int, int] | None = None

    def _batches_from(self, position: Position, batch_size: int, seq_len: int) -> Iterator[tuple[B, Position]]:
        raise NotImplementedError

    def _arrays_from(self, position: Position, batch_size: int, seq_len: int) -> Iterator[tuple[Batch, Position]]:
        batcher = self._batcher
        keep_heap_for(batch_size * seq_len * len(batcher.fields))
        steps = steps_from(self._sequence, position, self.rank, self.world_size, batch_size, seq_len)
        return ((batcher(picks), after) for picks, after in steps)

    @property
    def seq_len(self) -> int:
        return self._sequence.seq_len

    @property
    def samples_per_epoch(self) -> int:
        return self._sequence.size

    @property
    def position(self) -> int:
        """How many samples of the global sequence have been handed out whole, on all ranks together."""
        return self._position.cursor.sample

    @property
    def skipped_tokens(self) -> int:
        """Tokens passed over because the rest of a window was shorter than the length asked for."""
        return self._position.cursor.skipped

    @property
    def truncated_questions(self) -> int:
        """Multiple-choice prompts that lose their start at this `seq_len`."""
        return sum(source.truncated for source in self._sequence.sources if isinstance(source, Questions))

    def next_batch(self, batch_size: int | None = None, seq_len: int | None = None) -> B:
        """The next step, in another shape if asked. All ranks must ask for the same. Ends with StopIteration."""
        batch_size = whole_number("batch_size", self.batch_size if batch_size is None else batch_size)
        seq_len = self._sequence.row_length(seq_len)
        if self._batches_serve != (self._position, batch_size, seq_len):
            self._batches = self._batches_from(self._position, batch_size, seq_len)
        self._batches_serve = None  # so that a step which fails is tried again, and not taken for the end
        batch, self._position = next(self._batches)
        self._batches_serve, self._placed_by = (self._position, batch_size, seq_len), None
        return batch

    def __next__(self) -> B:
        return self.next_batch()

    def __iter__(self) -> Iterator[B]:
        if self._sequence.split == "val" and not (self._placed_by and self.position != self._sequence.end()):
            self._position = self._position._replace(cursor=Cursor())
        return self

    def __len__(self) -> int:
        """The steps of a whole run, on every rank."""
        end = self._sequence.end()
        if end is None:
            raise TypeError("this loader never ends; pass epochs= or max_samples= to give it a length")
        return -(-end // (self.batch_size * self.world_size))

    def __bool__(self) -> bool:
        return True

    def seek(self, sample: int) -> None:
        """Go to a position of the global sequence.

        A mixture that goes back before its last change of weights acts as if they had held from the start.
        """
        sample, mixture = whole_number("sample", sample, 0), self._position.mixture
        if sample < mixture.start:
            mixture = Mixture.fresh(mixture.weights)
        self._position, self._placed_by = Position(Cursor(sample), mixture, self._position.epoch), "seek"

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a state from within that epoch has just been loaded."""
        epoch, size = whole_number("epoch", epoch, 0), self._sequence.size
        if self._sequence.split == "val":
            return
        if len(self._sequence.sources) > 1:
            raise LmshardError("A mixture has no epochs: each source runs through its own. Use seek().")
        finished_it = self.position == (epoch + 1) * size and self._position.epoch == epoch
        if not (self._placed_by == "state" and (self.position // size == epoch or finished_it)):
            self._position = Position(Cursor(epoch * size), Mixture.fresh(self._sequence.weights))
        self._position = self._position._replace(epoch=epoch)

    def set_weights(self, weights: Mapping[str, float] | Mapping[PathLike, float]) -> None:
        """Mix in other proportions from the next window on. All ranks must call this at the same step."""
        self._position = self._position.reweighted(self._sequence.checked_weights(weights))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: small, JSON-safe and the same on every rank."""
        return save_state(self._sequence, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the same global sequence, with any number of ranks and any batch size."""
        self._position, self._placed_by = load_state(self._sequence, state), "state"

    def __getstate__(self) -> dict[str, Any]:
        opened = ("_sequence", "_batcher", "_batches", "_batches_serve", "_position")
        return {name: value for name, value in vars(self).items() if name not in opened} | {"": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update((name, value) for name, value in saved.items() if name)
        self._open()
        self._position = load_state(self._sequence, saved[""])


class Loader(BaseLoader[Batch]):
    """Seeded, rank-disjoint batches as dicts of numpy arrays. See docs/reader.md."""

    def _batches_from(self, position: Position, batch_size: int, seq_len: int) -> Iterator[tuple[Batch, Position]]:
        return self._arrays_from(position, batch_size, seq_len)
