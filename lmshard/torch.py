"""The reader for PyTorch: tensors, prefetch and devices."""

import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from lmshard.errors import LmshardError, warn
from lmshard.isolation import PackedItem, boundaries, check_isolation, collate, require_isolating_trainer
from lmshard.options.values import Exclude
from lmshard.read.batch import Batch, Batcher, Picks
from lmshard.read.exclude import read_exclusions
from lmshard.read.loader import BaseLoader, Effect, Shape
from lmshard.read.options import Data, SampleOptions, explaining_keywords, whole_number
from lmshard.read.plan import Plan
from lmshard.read.plan_sequence import open_sequence
from lmshard.read.ranks import require_same_data, surroundings
from lmshard.read.sequence import Position, SampleSequence
from lmshard.storage.location import waiting_out_outages
from lmshard.trainers import LightningLoop, batches_lightning_has_counted, calling_hugging_face_trainer

__all__ = ["Dataset", "Loader", "check_isolation", "collate"]

T = TypeVar("T")
Tensors = dict[str, Any]  # `text` and `subject` stay strings, and `max_seqlen` is an int


def _tensors(batch: Batch) -> Tensors:
    return {
        name: array.tolist() if array.dtype == object or not array.ndim else torch.from_numpy(array)
        for name, array in batch.items()
    }


class _Prefetch(Generic[T]):
    """Runs an iterator ahead of its reader. The thread ends whenever the queue is full, so none is ever left idle."""

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth = items, depth
        self._ready: deque[tuple[T] | BaseException] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._filling = self._served = False

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if not self._served or not self._depth:  # a shape that is asked for only once needs no thread
            self._served = True
            return next(self._items)
        with self._changed:
            if not self._ready:
                self._refill()
                self._changed.wait_for(lambda: self._ready)
            item = self._ready.popleft()
            if isinstance(item, BaseException):
                raise item
            self._refill()
        return item[0]

    def _refill(self) -> None:
        if not self._filling:
            self._filling = True
            self._thread = threading.Thread(target=self._fill, name="lmshard-prefetch")
            self._thread.start()

    def _fill(self) -> None:
        while True:
            item: tuple[T] | BaseException
            try:
                item = (next(self._items),)
            except BaseException as error:  # the end, too, is raised in its turn on the caller's thread
                item = error
            with self._changed:
                self._ready.append(item)
                self._changed.notify()
                if isinstance(item, BaseException) or len(self._ready) >= self._depth:
                    self._filling = False
                    return

    def join(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class Loader(BaseLoader[Tensors]):
    """`lmshard.Loader` with tensors on `device`, read `prefetch` batches ahead. The state counts batches handed out."""

    _for_transformers = True
    _lightning: LightningLoop[Position] | None = None  # if that draws the batches
    batch_sampler = None  # which Lightning asks of whatever has a sampler

    def __init__(self, *args: Any, device: str | int | torch.device = "cpu", prefetch: int = 4, **kwargs: Any) -> None:
        self.device = torch.device(device)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise LmshardError("This torch sees no CUDA device. Pass device='cpu', or install a CUDA build.")
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(*args, **kwargs)

    def _batches_from(self, position: Position, shape: Shape) -> Iterator[tuple[Tensors, Effect]]:
        self.close()
        arrays, has_boundaries = self._arrays_from(position, shape), self._batcher.labels_span_documents
        cap = self.max_docs_per_row
        tensors = (
            (_tensors(batch) | (boundaries(batch["position_ids"], cap) if has_boundaries else {}), effect)
            for batch, effect in arrays
        )
        return _Prefetch(tensors, self._prefetch)

    def next_batch(self, batch_size: int | None = None, seq_len: int | None = None) -> Tensors:
        if self._lightning:
            self._lightning.forget()
        return self._next_on_device(batch_size, seq_len)

    def _next_on_device(self, batch_size: int | None = None, seq_len: int | None = None) -> Tensors:
        batch = super().next_batch(batch_size, seq_len)
        return {name: self._on_device(value) if torch.is_tensor(value) else value for name, value in batch.items()}

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the caller's thread: pinning in another would break the capture of a CUDA graph."""
        if self.device.type != "cuda":
            return tensor.to(self.device)
        with torch.cuda.device(self.device):  # else pinning would give every rank a context on GPU 0
            # The copy joins the caller's stream, so the kernels that follow it need no synchronisation.
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def __iter__(self) -> Iterator[Tensors]:
        if self._lightning:  # which throws away the batch that it has drawn ahead
            self._position = self._back_at(self._lightning.before_drawn_ahead())
        self._lightning = LightningLoop.that_is_calling()
        if not (self._lightning and self._has_epochs):  # else it may name the next epoch only after this
            super().__iter__()
        return self._loop(self._lightning)

    @property
    def _has_epochs(self) -> bool:
        return self._options.epochs == 1 and not self._sequence.is_validation

    def _trained_position(self) -> Position:
        """Before the batches that Lightning has drawn, but that have gone into no optimizer step."""
        return self._back_at(self._lightning.before_untrained() if self._lightning else None)

    def _back_at(self, earlier: Position | None) -> Position:
        if earlier is None or self._placed_by:
            return self._position
        return earlier.reweighted(self._position.mixture.weights)

    def set_epoch(self, epoch: int) -> None:
        if self._lightning and not self._sequence.is_validation:
            self._lightning.forget()
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._saved(self._trained_position())

    @property
    def sampler(self) -> _Sampler:
        """Lightning names each epoch to a loader's sampler, and never to the loader."""
        return _Sampler(self._go_on_to_epoch)

    def _go_on_to_epoch(self, epoch: int) -> None:
        """Never back, and never past samples: Lightning counts an epoch that was stopped as a whole one."""
        if self._has_epochs:
            if epoch > self._position.epoch and not self._position.edge:
                self.set_epoch(epoch)
            elif epoch > self._position.epoch and self._is_spent():
                self.set_epoch(self._position.epoch + 1)
            elif self._placed_by == "state":
                self._warn_of_short_epoch(is_counted_already=epoch > self._position.epoch)
        elif epoch and self._lightning and not self._sequence.is_validation and not self._trained_position().edge:
            warn(
                f"Lightning is in epoch {epoch}, and this loader is at its start, so it will repeat what was trained "
                "on. Lightning loads no loader's state from a checkpoint at an epoch's end: save and load it in a "
                "LightningDataModule too, as docs/trainers.md shows."
            )

    def _warn_of_short_epoch(self, is_counted_already: bool) -> None:
        rows = self._rows_left(self.seq_len) or 0
        room = (len(self) - batches_lightning_has_counted()) * self.batch_size * self.world_size
        if rows and (is_counted_already or rows > room):
            warn(
                f"{rows:,} samples are left of this epoch, and Lightning will take one more of its own epochs for "
                "them, since it was stopped or its batches have grown. None is skipped, but raise max_epochs by 1."
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lightning": None}

    def _loop(self, lightning: LightningLoop[Position] | None) -> Iterator[Tensors]:
        try:
            while True:
                if lightning and self._placed_by:
                    lightning.forget()
                before = self._position
                batch = self._next_on_device() if lightning else self.next_batch()
                if lightning:
                    lightning.note_draw(before)
                yield batch
        except StopIteration:
            return
        finally:
            if lightning:
                lightning.note_steps()  # its trainer may be gone by the time that the state is asked for
            self.close()

    def close(self) -> None:
        """Wait for the prefetch thread to end. The loader can still be used."""
        # This may run while Python shuts down, when the module's names are gone.
        with self._lock:
            if hasattr(self._batches, "join"):
                self._batches.join()

    def _pause(self) -> None:
        super()._pause()
        self.close()


default_collate_fn_map[PackedItem] = lambda items, **_: collate(items)


class Dataset(torch.utils.data.Dataset[Tensors]):
    """Map-style and the same on every rank, for code that shuffles and splits by itself. Item i is sample i."""

    _checked_trainer: Callable[[], object] | None = None  # a weak reference

    @explaining_keywords
    def __init__(
        self,
        data: Data,
        seq_len: int | None = None,
        *,
        seed: int = SampleOptions.seed,
        split: str = SampleOptions.split,
        epochs: int | None = None,
        shuffle: bool | str = False,
        max_samples: int | None = None,
        fields: Sequence[str] | None = None,
        isolate_documents: bool | None = None,
        exclude: Exclude | None = None,
        max_samples_per_source: int | None = None,
        strict: bool = True,
    ) -> None:
        options = SampleOptions(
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
        if isinstance(data, Plan) and split != "val":
            raise LmshardError(
                "A plan decides the rows of every step, which code that samples a Dataset would not keep to. Loop over "
                "lmshard.torch.Loader(plan)."
            )
        self._options = options
        self._serve(open_sequence(options))
        if strict:
            self._sequence.require_same_separators()
        for warning in self._sequence.warnings:
            warn(warning)

    def __getstate__(self) -> dict[str, Any]:
        fingerprints = [source.dataset.fingerprint for source in self._sequence.sources]
        return {"options": self._options, "pins": self._sequence.pins, "fingerprints": fingerprints}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._options = pickled["options"]
        with waiting_out_outages():  # a worker may be started in mid-run
            self._serve(open_sequence(self._options, pickled["pins"]).with_contents(pickled["fingerprints"]))

    def _serve(self, sequence: SampleSequence) -> None:
        options = sequence.options
        self._sequence = sequence
        self._start = Position.start(sequence.weights)
        self._batcher = Batcher(sequence.sources, options.fields, for_transformers=True, source_ids=sequence.source_ids)
        self._checked_in: object = None
        if whole := {"cu_seqlens", "max_seqlen"}.intersection(self._batcher.fields):
            raise LmshardError(f"{min(whole)} describes a whole batch. Use position_ids, or lmshard.torch.Loader.")
        end = sequence.end(self._start)
        if len(sequence.sources) == 1 and options.epochs is None:
            end = sequence.size if end is None else min(end, sequence.size)
        if end is None:
            raise LmshardError("A mixture never ends, and a map-style Dataset needs a length. Pass max_samples.")
        self._length = end

    def __len__(self) -> int:
        if self._checked_in != surroundings():  # a sampler asks this first
            require_same_data(self._sequence)
            self._checked_in = surroundings()
        if self._sequence.options.fields is None and calling_hugging_face_trainer():
            warn(
                "The Hugging Face Trainer drops `targets`, and its models need `labels` to give a loss. Pass "
                "fields=('input_ids', 'labels') to lmshard.torch.Dataset."
            )
        return self._length

    def __repr__(self) -> str:
        samples = f"{self._length:,} {self._options.split} samples of {self._sequence.seq_len} tokens"
        return f"<lmshard.torch.Dataset: {samples} from {list(self._sequence.names)}>"

    def __getitem__(self, index: int) -> Tensors:
        batch, _ = self._batcher(self._picks([index]))
        item = {name: value[0] for name, value in _tensors(batch).items()}
        if not self._batcher.labels_span_documents:
            return item
        trainer = calling_hugging_face_trainer()  # here, since a Subset never asks for the length
        if trainer is not None and not (self._checked_trainer and self._checked_trainer() is trainer):
            require_isolating_trainer(trainer, item)
            self._checked_trainer = weakref.ref(trainer)
        packed = PackedItem(item)
        packed.most_documents = self._batcher.most_documents
        return packed

    def __getitems__(self, indices: Sequence[int]) -> list[Tensors]:
        """A DataLoader calls this, so that a batch's samples can be fetched together."""
        is_overridden = type(self).__getitem__ is not Dataset.__getitem__  # and so may number its items otherwise
        if not self._batcher.has_remote_source or is_overridden or not len(indices):
            return [self[index] for index in indices]
        from lmshard.read.index_search import finish
        from lmshard.read.prefetch import expect

        under_way = expect(self._batcher.remote_reads, [self._picks(indices)])
        finish(under_way.searches)
        return [self[index] for index in indices]

    def _picks(self, indices: Sequence[int]) -> Picks:
        positions = np.array([range(self._length)[operator.index(index)] for index in indices])
        sources, samples = self._sequence.at(positions, self._start)
        return Picks(sources, samples, np.zeros_like(positions), self._sequence.seq_len, filled=False)
