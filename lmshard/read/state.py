"""A loader's position in its saved form."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.format.stored import Malformed, from_stored, require, without_defaults
from lmshard.read.cursor import LAST_POSITION, Cursor, Position
from lmshard.read.growth import Append, Growth
from lmshard.read.mixture import PHASE_END, Mixture, are_weights
from lmshard.read.sequence import Place, SampleSequence

STATE_VERSION = 2  # the latest. A run whose data never changed, and that excludes nothing, still writes version 1.


@dataclass(frozen=True)
class SavedState:
    """What `state_dict` returns. Each list has an item for each place, in order.

    Its keys can never change. torch.distributed.checkpoint loads only the keys that a fresh loader reports, fails if
    the checkpoint lacks one, and makes keys of its own of any nested mapping. So add to `SavedSource`.
    """

    version: int
    datasets: list[str]  # each a fingerprint or, from version 2, a `SavedSource` as JSON if there is more to say
    paths: list[str]  # of a mixture's sources, only for `lmshard show`
    split: str
    seed: int
    seq_len: int
    shuffle: bool | str
    sample: int
    offset: int
    skipped_tokens: int
    epoch: int
    initial_weights: list[float]
    weights: list[float]
    weights_since: int
    counts: list[int]
    phases: list[int]
    before: list[int]


@dataclass(frozen=True)
class SavedSource:
    """To add a field, give it a default (see format/stored.py)."""

    fingerprint: str
    origin: str | None = None  # if it differs
    left: bool = False
    exclusions: str = ""
    epoch: int = 0  # this and the rest are its `Growth`
    first_draw: int = 0
    appends: list[list[int]] | None = None


class LoadedState(NamedTuple):
    saved: SavedState
    places: list[Place]  # those that have not left are numbered in order
    position: Position


def save_state(sequence: SampleSequence, position: Position) -> dict[str, Any]:
    cursor, mixture, growths, epoch = position
    datasets = [_source_text(place, growth) for place, growth in zip(sequence.places, growths)]
    is_unchanged = datasets == sorted(place.fingerprint for place in sequence.places)
    state = SavedState(
        version=1 if is_unchanged else 2,
        datasets=datasets,
        paths=[place.path for place in sequence.places] if len(datasets) > 1 else [],
        split=sequence.options.split,
        seed=sequence.options.seed,
        seq_len=sequence.seq_len,
        shuffle=sequence.options.order,
        sample=cursor.sample,
        offset=cursor.offset,
        skipped_tokens=cursor.skipped,
        epoch=epoch,
        initial_weights=list(sequence.weights),
        weights=list(mixture.weights),
        weights_since=mixture.start,
        counts=list(mixture.counts),
        phases=list(mixture.phases),
        before=list(mixture.before),
    )
    return dataclasses.asdict(state)


def _source_text(place: Place, growth: Growth) -> str:
    source = SavedSource(
        fingerprint=place.fingerprint,
        origin=None if place.origin == place.fingerprint else place.origin,
        left=place.has_left,
        exclusions=place.exclusions,
        epoch=growth.epoch,
        first_draw=growth.first_draw,
        appends=[list(append) for append in growth.appends] or None,
    )
    if source == SavedSource(place.fingerprint):
        return place.fingerprint
    return json.dumps(without_defaults(source), separators=(",", ":"))


def read_state(stored: Any) -> LoadedState:
    """Upgrades the state of any earlier release. Refuses what is no state, or one of a later version."""
    if not isinstance(stored, Mapping) or "version" not in stored:
        raise LmshardError("This is not an lmshard loader state. Pass what `state_dict()` returned.")
    if stored["version"] not in range(1, STATE_VERSION + 1):
        raise LmshardError(
            f"This loader state has version {stored['version']}, and this lmshard reads up to version {STATE_VERSION}. "
            "Upgrade lmshard."
        )
    try:
        state = from_stored(SavedState, stored)
        _require_sense(state)
        sources = [_read_source(text) for text in state.datasets]
        position = _position(state, sources)
        _require_sense_of_sources(state, sources, position)
    except Malformed as error:
        raise LmshardError(
            f"This loader state is damaged: {error}. Pass what `state_dict()` returned, whole."
        ) from None
    return LoadedState(state, _places(state, sources), position)


def _read_source(text: str) -> SavedSource:
    if not text.startswith("{"):
        return SavedSource(text)
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed("'datasets' holds text that is not JSON") from None
    source = from_stored(SavedSource, stored)
    require(all(len(append) == len(Append._fields) for append in source.appends or ()), "appends")
    return source


def _places(state: SavedState, sources: Sequence[SavedSource]) -> list[Place]:
    numbers = itertools.count()
    return [
        Place(
            fingerprint=source.fingerprint,
            origin=source.origin or source.fingerprint,
            path=path,
            exclusions=source.exclusions,
            source=None if source.left else next(numbers),
        )
        for source, path in zip(sources, state.paths or [""] * len(sources))
    ]


def _position(state: SavedState, sources: Sequence[SavedSource]) -> Position:
    source, draw = state.before
    mixture = Mixture(
        tuple(state.weights), state.weights_since, tuple(state.counts), tuple(state.phases), (source, draw)
    )
    growths = tuple(
        Growth(source.epoch, source.first_draw, tuple(map(Append._make, source.appends or ()))) for source in sources
    )
    return Position(Cursor(state.sample, state.offset, state.skipped_tokens), mixture, growths, state.epoch)


def _require_sense(state: SavedState) -> None:
    sources = len(state.datasets)
    require(sources > 0, "datasets")
    require(len(state.paths) in (0, sources), "paths")
    require(0 <= state.sample <= LAST_POSITION, "sample")
    require(0 <= state.offset < state.seq_len, "offset")
    require(state.skipped_tokens >= 0, "skipped_tokens")
    require(0 <= state.epoch <= LAST_POSITION, "epoch")
    require(len(state.initial_weights) == sources and are_weights(state.initial_weights), "initial_weights")
    require(len(state.weights) == sources and are_weights(state.weights), "weights")
    require(len(state.phases) == sources - 1 and all(0 <= phase < PHASE_END for phase in state.phases), "phases")
    require(len(state.counts) == sources, "counts")
    require(len(state.before) == 2 and 0 <= state.before[0] < sources, "before")
    if state.split != "val":  # which goes back to its start, and draws on no mixture
        require(0 <= state.weights_since <= state.sample + min(1, state.offset), "weights_since")
        require(min(state.counts) >= 0 and sum(state.counts) == state.weights_since, "counts")
        require(0 <= state.before[1] <= state.counts[state.before[0]], "before")


def _require_sense_of_sources(state: SavedState, sources: Sequence[SavedSource], position: Position) -> None:
    for source, weight, initial in zip(sources, state.weights, state.initial_weights):
        require(not source.left or weight == initial == 0, "weights")
    if state.split == "val":
        return
    for growth, draws in zip(position.growths, position.mixture.counts_at(state.sample)):
        require(0 <= growth.epoch <= growth.first_draw <= draws, "first_draw")
        sizes = [append.size for append in growth.appends]
        require(sizes == sorted(set(sizes)) and all(0 < at <= size for size, at in growth.appends), "appends")
