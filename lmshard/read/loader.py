"""Batches for one rank.

A loader is a position in the global sequence (sequence.py). `steps_from` deals each step's samples among the ranks, and
a `Batcher` (batch.py) reads this rank's and makes their fields. The position moves only when a batch is handed out.
Under a plan, `planned_steps_from` deals them, and the position's step decides the shape. `rank_steps` chooses.
"""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, NoReturn, TypeVar

import numpy as np

from lmshard.errors import LmshardError, warn
from lmshard.format.layout import Array
from lmshard.options.values import Exclude
from lmshard.read.balance import balanced
from lmshard.read.batch import Batch, Batcher, LeftOut, Picks, keep_heap_for
from lmshard.read.exclude import read_exclusions
from lmshard.read.options import Data, SampleOptions, Weights, explaining_keywords, token_count, whole_number
from lmshard.read.plan import Plan
from lmshard.read.plan_sequence import PlanSequence, decided_by_plan, open_sequence
from lmshard.read.ranks import require_one_worker, require_same_data, require_same_rank, resolve_rank, surroundings
from lmshard.read.schedule import Stage
from lmshard.read.sequence import (
    LAST_POSITION,
    Cursor,
    Position,
    SampleSequence,
    Steps,
    Usage,
    advance,
    at_epoch,
    finish,
    left_of_grown_epoch,
    lies_in_epoch,
    rows_ahead,
    rows_before,
    usage_at,
)
from lmshard.read.state import Resumed, read_state, resume, save_state
from lmshard.storage.location import waiting_out_outages

B = TypeVar("B")
_LOOKAHEAD_ROWS = 8192
_MADE_ON_OPENING = (
    "_lock",
    "_opened",
    "_sequence",
    "_batcher",
    "_batches",
    "_batches_serve",
    "_checked_in",
    "_position",
    "_last_thread",
)
_PICKLED_STATE = ""  # a key that no attribute can have

_loaders: "weakref.WeakSet[BaseLoader[Any]]" = weakref.WeakSet()
_paused: "list[BaseLoader[Any]]" = []
_fork_lock = threading.RLock()


class Shape(NamedTuple):
    """Of one rank's batch."""

    batch_size: int
    length: int


Effect = tuple[Position, LeftOut]  # what handing a batch out does to the loader


class NotADatasetError(LmshardError, TypeError):
    """A TypeError too, which is how trainers learn that something has no length."""

    def __init__(self, _: str = "") -> None:
        super().__init__(
            "A loader gives whole batches, and takes neither an index nor a DataLoader. Loop over it: `for batch in "
            "loader`. lmshard.torch.Loader reads ahead by itself. For a DataLoader, use lmshard.torch.Dataset."
        )


class BaseLoader(Generic[B]):
    """The position and its rules, shared by the numpy and torch loaders."""

    _for_transformers = False  # whether batches may go to a model as they are

    @explaining_keywords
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
        exclude: Exclude | None = None,
        strict: bool = True,
        drop_last: bool = False,
        max_samples_per_source: int | None = None,
        balance: bool = False,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size)
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self._given_rank = rank
        self._taken_rank = (self.rank, self.world_size) if world_size is None else None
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
            max_samples_per_source=max_samples_per_source,
            exclude=None if exclude is None else read_exclusions(exclude),
        )
        self._strict = strict
        self._drop_last = drop_last
        self._balance = balance
        self._left_out = LeftOut()
        self._pins: dict[str, str] = {}
        self._open()
        if self._planned:
            self._require_fit_for_plan(self._planned.plan)
        if strict:
            self._sequence.require_same_separators()
        self._position = Position.start(self._sequence.weights)
        self._placed_by: Literal["state", "seek"] | None = None  # until the next batch
        for warning in (*self._sequence.warnings, *self._batcher.warnings()):
            warn(warning)
        if self.truncated_questions:
            warn(f"{self.truncated_questions} prompts are longer than seq_len={self.seq_len}, and lose their start")
        if self.dropped_samples and len(self) == 0:
            cause = (
                "drop_last leaves out all" if drop_last else f"With {self.world_size} ranks, training leaves out all"
            )
            warn(f"{cause} {self.dropped_samples:,} samples, since they do not fill one step.")

    def _require_fit_for_plan(self, plan: Plan) -> None:
        if self._batch_size != 1:
            raise decided_by_plan(f"batch_size={self._batch_size}", "Give global_batch_size in the stages")
        if self._drop_last:
            raise decided_by_plan("drop_last", "Leave it out: every step is whole")
        if self._strict:  # else the stages that are left are checked before the first batch
            plan.require_divisible(self.world_size, remedy="To resume after that stage, pass strict=False.")

    def _open(self) -> None:
        self._opened = open_sequence(self._options, self._pins)  # a state that is loaded may arrange it otherwise
        self._pins = self._opened.pins
        self._serve(self._opened)
        self._batches: Iterator[tuple[B, Effect]] = iter(())
        self._last_thread: int | None = None  # that was handed a batch
        self._lock = threading.RLock()  # held while the position moves, so that threads never get the same step
        with _fork_lock:
            _loaders.add(self)

    def _serve(self, sequence: SampleSequence) -> None:
        self._sequence = sequence
        self._batcher = Batcher(sequence.sources, self._options.fields, self._for_transformers, sequence.source_ids)
        self._batches_serve: tuple[Position, Shape] | None = None  # what the next of `_batches` is
        self._checked_in: object = None  # the surroundings in which this rank's share was last found to be its own

    def _pause(self) -> None:
        self._lock.acquire()

    def _resume(self) -> None:
        self._lock.release()

    def _batches_from(self, position: Position, shape: Shape) -> Iterator[tuple[B, Effect]]:
        raise NotImplementedError

    def _arrays_from(self, position: Position, shape: Shape) -> Iterator[tuple[Batch, Effect]]:
        batcher = self._batcher
        keep_heap_for(shape.batch_size * shape.length * len(batcher.fields))
        steps = rank_steps(self._sequence, position, self.rank, self.world_size, shape, self._drop_last, self._balance)
        if planned := self._planned:
            planned.plan.require_divisible(self.world_size, planned.step_at(position))
            # A stage of another shape begins here again.
            steps = itertools.takewhile(lambda step: (len(step[0].samples), step[0].length) == shape, steps)
        if batcher.has_remote_source:
            from lmshard.read.prefetch import fetched_ahead

            steps = fetched_ahead(steps, batcher.remote_reads, *shape)

        def arrays() -> Iterator[tuple[Batch, Effect]]:
            for picks, after in steps:
                batch, left_out = batcher(picks)
                yield batch, (after, left_out)

        return arrays()

    @property
    def _planned(self) -> PlanSequence | None:
        """The sequence, if this loader trains by a plan."""
        return self._sequence if isinstance(self._sequence, PlanSequence) else None

    @property
    def step(self) -> int | None:
        """Under a plan, how many steps have been handed out, which is the number of the next."""
        return self._planned.step_at(self._position) if self._planned else None

    def _stage_in_hand(self, planned: PlanSequence) -> Stage:
        step = planned.step_at(self._position)
        return planned.plan.stage_at(step if self._placed_by else max(0, step - 1))

    @property
    def stage(self) -> str | None:
        """Under a plan, the stage of the latest batch, by its name. After a seek or a load, that of the next batch."""
        return self._stage_in_hand(self._planned).name if self._planned else None

    @property
    def seq_len(self) -> int:
        return self._stage_in_hand(self._planned).seq_len if self._planned else self._sequence.seq_len

    @property
    def batch_size(self) -> int:
        if self._planned:
            return self._stage_in_hand(self._planned).global_batch_size // self.world_size
        return self._batch_size

    @batch_size.setter
    def batch_size(self, rows: int) -> None:
        if self._planned:
            raise decided_by_plan("batch_size", "Give global_batch_size in the stages")
        self._batch_size = rows

    @property
    def max_docs_per_row(self) -> int | None:
        """If every source was packed with that cap, the largest."""
        return self._batcher.most_documents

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
        if self._planned:
            return sum(used["skipped_tokens"] for used in self._planned.plan.usage(self.step).values())
        return self._position.cursor.skipped

    @property
    def truncated_questions(self) -> int:
        """Multiple-choice prompts that lose their start at this `seq_len`."""
        return sum(source.truncated for source in self._sequence.sources)

    @property
    def excluded_tokens(self) -> int:
        """Those that `exclude` made padding, in the batches that this loader has handed out."""
        return self._left_out.tokens

    @property
    def excluded_documents(self) -> int:
        """Likewise. A document counts in the batch that held its first token."""
        return self._left_out.documents

    @property
    def dropped_samples(self) -> int:
        """Those that do not fill a last step, and so are left out of this loop, on all ranks together."""
        if self._planned:
            return 0
        rest = (self._rows_left(self.seq_len) or 0) % (self.batch_size * self.world_size)
        return rest if rest < self._fewest_rows else 0

    @property
    def _fewest_rows(self) -> int:
        return fewest_rows(self._sequence, self.world_size, self.batch_size, self._drop_last)

    def _rows_left(self, length: int) -> int | None:
        end = self._sequence.end(self._position)
        return None if end is None else rows_before(end, self._position.cursor, length, self.seq_len)

    def _is_spent(self) -> bool:
        rows = self._rows_left(self.seq_len)
        return rows is not None and rows < self._fewest_rows

    def usage(self, tokens: float | str | None = None) -> dict[str, Usage]:
        """Each source's samples, tokens and epochs so far, or once the run has served so many `tokens` in all."""
        with self._lock:
            if self._planned:
                plan = self._planned.plan
                return dict(plan.usage(self.step if tokens is None else plan.step_after(tokens)))
            sample = self.position if tokens is None else token_count(tokens) // self.seq_len
            if sample != self.position:
                self._require_known(sample)
            return usage_at(self._sequence, self._position, sample)

    def next_batch(self, batch_size: int | None = None, seq_len: int | None = None) -> B:
        """The next step, in another shape if asked. All ranks must ask for the same. Ends with StopIteration."""
        with self._lock:
            shape = self._next_shape(batch_size, seq_len)
            if self._checked_in != surroundings():
                self._require_own_share()
            if self._batches_serve != (self._position, shape):
                self._batches = self._batches_from(self._position, shape)
            self._batches_serve = None  # so that a step which fails is tried again, and not taken for the end
            batch, (self._position, left_out) = next(self._batches)
            self._batches_serve = (self._position, shape)
            if left_out.tokens:
                self._left_out = LeftOut(
                    self.excluded_tokens + left_out.tokens, self.excluded_documents + left_out.documents
                )
            self._placed_by = None
            self._last_thread = threading.get_ident()
        return batch

    def _next_shape(self, batch_size: int | None, seq_len: int | None) -> Shape:
        if not (planned := self._planned):
            if batch_size is None and seq_len is None and self._batches_serve:
                _, latest = self._batches_serve
                if latest == (self._batch_size, self._sequence.seq_len):  # and so has been checked
                    return latest
            batch_size = whole_number("batch_size", self._batch_size if batch_size is None else batch_size)
            return Shape(batch_size, self._sequence.row_length(seq_len))
        stage = planned.plan.stage_at(planned.step_at(self._position))
        shape = Shape(stage.global_batch_size // self.world_size, stage.seq_len)
        if batch_size not in (None, shape.batch_size) or seq_len not in (None, shape.length):
            raise decided_by_plan(f"other shape than that of stage {stage.name}", "Add a stage with that shape")
        return shape

    def _require_own_share(self) -> None:
        if self._taken_rank == (self.rank, self.world_size):  # else the caller has chosen them
            require_same_rank(self._given_rank, self._taken_rank)
        state = self._saved(self._position) | {"paths": None}
        require_one_worker([state if self._options.order else state | {"seed": None}, self.rank, self.world_size])
        epoch = self._position.epoch  # where a later one begins depends on the data
        require_same_data(self._sequence, self.world_size, start=[epoch, 0 if epoch else self.position])
        self._checked_in = surroundings()

    def __next__(self) -> B:
        return self.next_batch()

    def __iter__(self) -> Iterator[B]:
        """Validation starts again, unless it has just been placed somewhere before its end."""
        with self._lock:
            if not self._sequence.is_validation:
                self._warn_if_spent()
            elif self._placed_by is None or self._is_spent():
                self._warn_of_shared_pass()
                self._position = self._position._replace(cursor=Cursor())
        return self

    def _warn_if_spent(self) -> None:
        """A state that was saved at the end, or a seek to it, is no mistake."""
        if not self._is_spent() or self.position == 0:
            return
        if self._placed_by is None:
            max_samples = self._options.max_samples
            is_capped = max_samples is not None and self._sequence.end(self._position) == max_samples
            remedy = "max_samples ends the whole run, whatever set_epoch says. Call seek(0) to go through it again"
            if self._planned:
                remedy = "The plan has ended. Add a stage to go on, or call seek(step=0) to go through it again"
            elif not is_capped:
                remedy = "Call set_epoch(epoch) before each loop"
            warn(f"This loader has served all of its samples, so this loop gets no batch. {remedy}.")
        self._placed_by = None

    def _warn_of_shared_pass(self) -> None:
        in_mid_pass = self.position != 0 and not self._is_spent()
        if in_mid_pass and self._last_thread not in (None, threading.get_ident()):
            warn(
                f"Validation starts again, and so repeats the {self.position:,} samples that another thread has read. "
                "To share one pass, call iter(loader) once, and next(loader) in each thread."
            )

    def __len__(self) -> int:
        """The steps of a whole run, on every rank."""
        if sys._getframe(1).f_globals.get("__name__") == "torch.utils.data.sampler":  # no length would help that
            raise NotADatasetError
        if self._planned:
            return self._planned.plan.steps
        end = self._sequence.run_length(self._position)
        if end is None:
            raise TypeError("this loader never ends; pass epochs= or max_samples= to give it a length")
        steps, rest = divmod(end, self.batch_size * self.world_size)
        return steps + 1 if rest >= self._fewest_rows else steps

    def __getitem__(self, index: int) -> NoReturn:
        raise NotADatasetError

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        at = f"sample {self.position:,}" if self.step is None else f"step {self.step:,} of {len(self):,}"
        name = f"{type(self).__module__.removesuffix('.read.loader')}.{type(self).__name__}"
        shape = f"batches of {self.batch_size} x {self.seq_len} for rank {self.rank} of {self.world_size}"
        return f"<{name}: {self._options.split} of {list(self._sequence.names)}, {shape}, at {at}>"

    def seek(self, sample: int | None = None, *, step: int | None = None) -> None:
        """Go to a sample of the global sequence, at or after the last change of weights or data; or to a step."""
        with self._lock:
            if self._planned:
                if step is None or sample is not None:
                    raise LmshardError("A plan is served in whole steps. Name one, as in seek(step=1200).")
                self._position = self._planned.before_step(step)
            elif sample is None or step is not None:
                raise LmshardError("Only training by a plan has numbered steps. Name a sample, as in seek(4096).")
            else:
                sample = whole_number("sample", sample, 0, LAST_POSITION)
                self._require_known(sample)
                self._position = self._position._replace(cursor=Cursor(sample))
            self._placed_by = "seek"

    def _require_known(self, sample: int) -> None:
        if not self._sequence.is_validation and not self._position.remembers(sample):
            raise LmshardError(
                f"Sample {sample:,} lies before this run's weights or data last changed, and a loader keeps no older "
                "history. Load a state from that time, or build a new loader to start again."
            )

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a state from within that epoch has just been loaded."""
        epoch = whole_number("epoch", epoch, 0, LAST_POSITION // self.samples_per_epoch)
        if self._sequence.is_validation:
            return
        if self._planned:
            raise decided_by_plan("set_epoch", "Each source runs through its own epochs. Use seek(step=...)")
        if len(self._sequence.sources) > 1:
            raise LmshardError("A mixture has no epochs: each source runs through its own. Use seek().")
        with self._lock:
            if self._placed_by == "state" and lies_in_epoch(self._sequence, self._position, epoch):
                self._position = self._position._replace(epoch=epoch)
                return
            if self._placed_by == "state" and (unseen := left_of_grown_epoch(self._sequence, self._position, epoch)):
                warn(
                    f"set_epoch({epoch}) passes over the {unseen:,} samples that are left of the epoch in which "
                    "the data grew. To serve them first, start the loop at that epoch."
                )
            before, self._position = self.position, at_epoch(self._sequence, self._position, epoch)
            epochs = self._options.epochs or 1
            if epochs > 1 and self.position < before:
                warn(
                    f"With epochs={epochs}, one loop serves all {epochs} epochs, so set_epoch({epoch}) goes back and "
                    f"repeats {before - self.position:,} samples. In a set_epoch loop, pass epochs=1."
                )

    def set_weights(self, weights: Weights) -> None:
        """Mix in other proportions from the next window on. All ranks must call this at the same step."""
        if isinstance(self._options.data, Plan):
            raise decided_by_plan("set_weights", "Add a stage with those weights, and load the state under that plan")
        with self._lock:
            self._position = self._position.reweighted(self._sequence.checked_weights(weights))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far: small, JSON-safe and the same on every rank."""
        return self._saved(self._position)

    def _saved(self, position: Position) -> dict[str, Any]:
        return self._planned.save(position) if self._planned else save_state(self._sequence, position)

    def _resumed(self, state: Mapping[str, Any], strict: bool) -> Resumed:
        if isinstance(self._opened, PlanSequence):
            return self._opened.resume(state)
        # A plan may gain sources, and its validation then starts again.
        return resume(self._opened, read_state(state), strict and not isinstance(self._options.data, Plan))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the same global sequence, with any number of ranks and any batch size."""
        with self._lock:
            sequence, position, warning = self._resumed(state, self._strict)
            if warning:  # first, so that a caller who makes errors of warnings keeps the loader as it was
                warn(warning)
            self._serve(sequence)
            self._position = position
            self._placed_by = "state"

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in _MADE_ON_OPENING}
        return kept | {_PICKLED_STATE: self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        attributes = dict(pickled)
        state = attributes.pop(_PICKLED_STATE)
        vars(self).update(attributes)
        with waiting_out_outages():  # a worker may be started in mid-run
            self._open()
        sequence, self._position, _ = self._resumed(state, strict=True)
        self._serve(sequence)


class Loader(BaseLoader[Batch]):
    """Seeded, rank-disjoint batches as dicts of numpy arrays. See docs/reader.md."""

    def _batches_from(self, position: Position, shape: Shape) -> Iterator[tuple[Batch, Effect]]:
        return self._arrays_from(position, shape)


def fewest_rows(sequence: SampleSequence, world_size: int, batch_size: int, drop_last: bool) -> int:
    """Of a last step that is served. Training needs a row for each rank, whose mean loss would be NaN otherwise."""
    if drop_last:
        return world_size * batch_size
    return 1 if sequence.is_validation else world_size


def rank_steps(
    sequence: SampleSequence,
    position: Position,
    rank: int,
    world_size: int,
    shape: Shape,
    drop_last: bool = False,
    balance: bool = False,
) -> Steps:
    """Each step's picks for one rank, and the position after it. A plan's steps have their own shapes."""
    if balance and world_size > 1:
        whole = rank_steps(sequence, position, 0, 1, Shape(shape.batch_size * world_size, shape.length), drop_last)
        fewest = fewest_rows(sequence, world_size, shape.batch_size, drop_last=False)
        served = itertools.takewhile(lambda step: np.count_nonzero(step[0].sources >= 0) >= fewest, whole)
        return balanced(served, sequence.sources, rank, world_size, shape)
    if isinstance(sequence, PlanSequence):
        return planned_steps_from(sequence, position, rank, world_size)
    return steps_from(sequence, position, rank, world_size, shape, drop_last)


def steps_from(
    sequence: SampleSequence, position: Position, rank: int, world_size: int, shape: Shape, drop_last: bool = False
) -> Steps:
    """In order: each rank has the next rows of the step.

    Computing the order costs more than copying a batch, so steps are planned many at a time. The plan starts at one
    step and doubles, so that a caller who changes shape at every step pays for little that it does not use.
    """
    cursor, mixture, growths, epoch = position
    batch_size, length = shape
    seq_len = sequence.seq_len
    end = sequence.end(position)
    step_rows = world_size * batch_size
    rows_left = LAST_POSITION if end is None else rows_before(end, cursor, length, seq_len)

    def pick(distances: Array) -> list[Array]:
        """The source, sample and offset of the rows that lie so far after the cursor."""
        positions, offsets = rows_ahead(cursor, distances.ravel(), length, seq_len)
        return [column.reshape(distances.shape) for column in (*sequence.at(positions, position), offsets)]

    my_rows = np.arange(rank * batch_size, (rank + 1) * batch_size)
    planned_steps = 1
    while steps := min(planned_steps, rows_left // step_rows):
        ahead = []  # made in one go, since copying a batch pushes this code out of the CPU's caches
        for sources, samples, offsets in zip(*pick(np.arange(steps)[:, None] * step_rows + my_rows)):
            cursor = advance(cursor, step_rows, length, seq_len)
            ahead.append((Picks(sources, samples, offsets, length, False), Position(cursor, mixture, growths, epoch)))
        yield from ahead
        rows_left -= steps * step_rows
        planned_steps = min(2 * planned_steps, max(1, _LOOKAHEAD_ROWS // batch_size))

    if end is not None and rows_left >= fewest_rows(sequence, world_size, batch_size, drop_last):
        mine = np.array_split(np.arange(rows_left), world_size)[rank]
        sources, samples, offsets = (
            np.append(column, np.full(batch_size - len(mine), filling))
            for column, filling in zip(pick(mine), (-1, -1, 0))
        )
        after = Position(finish(cursor, end, length, seq_len), mixture, growths, epoch)
        yield Picks(sources, samples, offsets, length, filled=len(mine) < batch_size), after


def planned_steps_from(sequence: PlanSequence, position: Position, rank: int, world_size: int) -> Steps:
    """As `steps_from`, to the end of a plan whose batches the ranks divide."""
    schedule, step = sequence.plan.schedule, sequence.step_at(position)
    _, mixture, growths, epoch = position
    planned_steps = 1
    while step < sequence.plan.steps:
        number = schedule.stage_of_step(step)
        stage, first = schedule.stages[number], schedule.position_of(step)
        step_rows, batch_size = stage.global_batch_size, stage.global_batch_size // world_size
        steps = min(planned_steps, stage.stop - step)
        positions = (
            first + np.arange(steps)[:, None] * step_rows + np.arange(rank * batch_size, (rank + 1) * batch_size)
        )
        columns = (column.reshape(positions.shape) for column in schedule.at(number, positions.ravel()))
        for sources, samples, offsets in zip(*columns):
            first += step_rows
            after = Position(Cursor(first), mixture, growths, epoch)
            yield Picks(sources, samples, offsets, stage.seq_len, filled=False), after
        step += steps
        planned_steps = min(2 * planned_steps, max(1, _LOOKAHEAD_ROWS // batch_size))


def _before_fork() -> None:
    """Wait until every loader is at rest.

    A child has only the thread that forked, so another's lock would stay held.
    """
    _fork_lock.acquire()
    for loader in list(_loaders):
        loader._pause()
        _paused.append(loader)


def _after_fork() -> None:
    while _paused:
        _paused.pop()._resume()
    _fork_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
