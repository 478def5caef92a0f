"""Batches for one rank."""

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from lmshard.errors import LmshardError, LmshardWarning
from lmshard.read.cursor import LAST_POSITION, Cursor, Position
from lmshard.read.fields import Batch, Batcher, keep_heap_for
from lmshard.read.forks import pause_for_forks
from lmshard.read.mixture import Mixture
from lmshard.read.options import Data, SampleOptions, Weights, whole_number
from lmshard.read.ranks import resolve_rank
from lmshard.read.sequence import SampleSequence
from lmshard.read.state import read_state, restore_position, save_state
from lmshard.read.steps import Shape, steps_from

B = TypeVar("B")
_MADE_ON_OPENING = ("_lock", "_sequence", "_batcher", "_batches", "_batches_serve", "_position", "_last_thread")
_PICKLED_STATE = ""  # a key that no attribute can have


class BaseLoader(Generic[B]):
    """The position and its rules, shared by the numpy and torch loaders."""

    def __init__(
        self,
        data: Data,
        seq_len: int | None = None,
        batch_size: int = 1,
        *,
        seed: int = SampleOptions.seed,
        split: str = SampleOptions.split,
        epochs: int | None = None,
        shuffle: bool | str = SampleOptions.shuffle,
        max_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        fields: Sequence[str] | None = None,
        isolate_documents: bool | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self._options = SampleOptions(
            data,
            seq_len,
            seed=seed,
            split=split,
            epochs=epochs,
            shuffle=shuffle,
            max_samples=max_samples,
            isolate_documents=isolate_documents,
            fields=fields,
        )
        self._open()
        self._position = Position.start(self._sequence.weights)
        self._placed_by: Literal["state", "seek"] | None = None  # until the next batch
        if self.truncated_questions:
            warnings.warn(
                f"{self.truncated_questions} prompts are longer than seq_len={self.seq_len}, and lose their start",
                LmshardWarning,
                stacklevel=2,
            )

    def _open(self) -> None:
        self._sequence = SampleSequence(self._options)
        self._batcher = Batcher(self._sequence.sources, self._options.fields)
        self._batches: Iterator[tuple[B, Position]] = iter(())
        self._batches_serve: tuple[Position, Shape] | None = None  # what the next of `_batches` is
        self._last_thread: int | None = None  # that was handed a batch
        self._lock = threading.RLock()  # held while the position moves, so that threads never get the same step
        pause_for_forks(self)

    def _pause(self) -> None:
        self._lock.acquire()

    def _resume(self) -> None:
        self._lock.release()

    def _batches_from(self, position: Position, shape: Shape) -> Iterator[tuple[B, Position]]:
        raise NotImplementedError

    def _arrays_from(self, position: Position, shape: Shape) -> Iterator[tuple[Batch, Position]]:
        batcher = self._batcher
        keep_heap_for(shape.batch_size * shape.length * len(batcher.fields))
        steps = steps_from(self._sequence, position, self.rank, self.world_size, shape)
        return ((batcher(picks), after) for picks, after in steps)

    @property
    def seq_len(self) -> int:
        return self._sequence.seq_len

    @property
    def samples_per_epoch(self) -> int:
        """The samples of the split, on all ranks together. For a mixture, the sum over its sources."""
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
        return sum(source.truncated for source in self._sequence.sources)

    def next_batch(self, batch_size: int | None = None, seq_len: int | None = None) -> B:
        """The next step, in another shape if asked. All ranks must ask for the same. Ends with StopIteration."""
        batch_size = whole_number("batch_size", self.batch_size if batch_size is None else batch_size)
        shape = Shape(batch_size, self._sequence.row_length(seq_len))
        with self._lock:
            if self._batches_serve != (self._position, shape):
                self._batches = self._batches_from(self._position, shape)
            self._batches_serve = None  # so that a step which fails is tried again, and not taken for the end
            batch, self._position = next(self._batches)
            self._batches_serve = (self._position, shape)
            self._placed_by = None
            self._last_thread = threading.get_ident()
        return batch

    def __next__(self) -> B:
        return self.next_batch()

    def __iter__(self) -> Iterator[B]:
        """Validation starts again, unless it has just been placed somewhere before its end."""
        with self._lock:
            placed_within = self._placed_by is not None and self.position != self._sequence.end()
            if self._sequence.is_validation and not placed_within:
                self._warn_of_shared_pass()
                self._position = self._position._replace(cursor=Cursor())
        return self

    def _warn_of_shared_pass(self) -> None:
        in_mid_pass = self.position not in (0, self._sequence.end())
        if in_mid_pass and self._last_thread not in (None, threading.get_ident()):
            warnings.warn(
                f"Validation starts again, and so repeats the {self.position:,} samples that another thread has read. "
                "To share one pass, call iter(loader) once, and next(loader) in each thread.",
                LmshardWarning,
                stacklevel=3,
            )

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
        sample = whole_number("sample", sample, 0, LAST_POSITION)
        with self._lock:
            mixture = self._position.mixture
            if sample < mixture.start:
                mixture = Mixture.fresh(mixture.weights)
            self._position = Position(Cursor(sample), mixture, self._position.epoch)
            self._placed_by = "seek"

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a state from within that epoch has just been loaded."""
        epoch = whole_number("epoch", epoch, 0, LAST_POSITION // self.samples_per_epoch)
        if self._sequence.is_validation:
            return
        if len(self._sequence.sources) > 1:
            raise LmshardError("A mixture has no epochs: each source runs through its own. Use seek().")
        size = self.samples_per_epoch
        with self._lock:
            within_it = self.position // size == epoch
            at_its_end = self.position == (epoch + 1) * size and self._position.epoch == epoch
            resumes_it = self._placed_by == "state" and (within_it or at_its_end)
            if not resumes_it:
                self._position = Position(Cursor(epoch * size), Mixture.fresh(self._sequence.weights))
            self._position = self._position._replace(epoch=epoch)

    def set_weights(self, weights: Weights) -> None:
        """Mix in other proportions from the next window on. All ranks must call this at the same step."""
        with self._lock:
            self._position = self._position.reweighted(self._sequence.checked_weights(weights))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: small, JSON-safe and the same on every rank."""
        return save_state(self._sequence, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the same global sequence, with any number of ranks and any batch size."""
        with self._lock:
            self._position = restore_position(self._sequence, read_state(state))
            self._placed_by = "state"

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in _MADE_ON_OPENING}
        return kept | {_PICKLED_STATE: self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        attributes = dict(pickled)
        state = read_state(attributes.pop(_PICKLED_STATE))
        if "_recipe" in attributes:
            attributes["_options"] = SampleOptions.from_old_pickle(attributes.pop("_recipe"))
        vars(self).update(attributes)
        self._open()
        self._position = restore_position(self._sequence, state)


class Loader(BaseLoader[Batch]):
    """Seeded, rank-disjoint batches as dicts of numpy arrays. See docs/reader.md."""

    def _batches_from(self, position: Position, shape: Shape) -> Iterator[tuple[Batch, Position]]:
        return self._arrays_from(position, shape)
