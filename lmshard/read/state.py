"""A loader's position in its saved form."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lmshard.errors import LmshardError
from lmshard.format.stored import Malformed, from_stored, require
from lmshard.read.cursor import LAST_POSITION, Cursor, Position
from lmshard.read.mixture import PHASE_END, Mixture, are_weights
from lmshard.read.sequence import SampleSequence

STATE_VERSION = 1


@dataclass(frozen=True)
class SavedState:
    """What `state_dict` returns. Sources are in canonical order.

    It is flat and always has every key, because torch.distributed.checkpoint loads only the keys that a fresh loader
    reports. To add a field, give it a default (see format/stored.py).
    """

    version: int
    datasets: list[str]  # their fingerprints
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


def save_state(sequence: SampleSequence, position: Position) -> dict[str, Any]:
    datasets = [sequence.sources[number].dataset for number in sequence.canonical]
    cursor, mixture, epoch = position
    state = SavedState(
        version=STATE_VERSION,
        datasets=[dataset.fingerprint for dataset in datasets],
        paths=[str(dataset.location) for dataset in datasets] if len(datasets) > 1 else [],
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


def read_state(stored: Any) -> SavedState:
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
    except Malformed as error:
        raise LmshardError(
            f"This loader state is damaged: {error}. Pass what `state_dict()` returned, whole."
        ) from None
    return state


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


def restore_position(sequence: SampleSequence, state: SavedState) -> Position:
    _require_same_data(sequence, state)
    _require_same_order(sequence, state)
    if state.offset and not all(source.can_cut for source in sequence.sources):
        raise LmshardError(
            "This loader state is damaged: it stands within a row that is never cut. Use an earlier one."
        )
    source, draw = state.before
    mixture = Mixture(
        tuple(state.weights), state.weights_since, tuple(state.counts), tuple(state.phases), (source, draw)
    )
    position = Position(Cursor(state.sample, state.offset, state.skipped_tokens), mixture, state.epoch)
    # A script that is merely restarted keeps the weights it had set; one that was edited gets its new ones.
    if tuple(state.initial_weights) == sequence.weights:
        return position
    return position.reweighted(sequence.weights)


def _require_same_data(sequence: SampleSequence, state: SavedState) -> None:
    datasets = [source.dataset for source in sequence.sources]
    if list(state.datasets) == sorted(dataset.fingerprint for dataset in datasets):
        return
    strangers = [str(dataset.location) for dataset in datasets if dataset.fingerprint not in state.datasets]
    cause = f"it does not know {', '.join(strangers)}" if strangers else f"it has {len(state.datasets)} sources"
    raise LmshardError(
        f"This loader state was saved on another dataset: {cause}. Open the data that it was saved on, or start "
        "without the state."
    )


def _require_same_order(sequence: SampleSequence, state: SavedState) -> None:
    mine: dict[str, object] = {"split": sequence.options.split, "seq_len": sequence.seq_len}
    if not sequence.is_validation:
        mine |= {"seed": sequence.options.seed, "shuffle": sequence.options.order}
    saved = {name: getattr(state, name) for name in mine}
    changed = [f"{name}={saved[name]!r}, not {mine[name]!r}" for name in mine if saved[name] != mine[name]]
    if changed:
        raise LmshardError(
            f"This loader state was saved with {'; '.join(changed)}. Build the loader as it was built then, or start "
            "without the state."
        )
