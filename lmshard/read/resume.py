"""Take up a saved state, though the data may have changed since."""

from collections.abc import Iterable
from typing import NamedTuple

from lmshard.errors import LmshardError
from lmshard.read.cursor import Cursor, Position
from lmshard.read.match import SourceMatch
from lmshard.read.sequence import SampleSequence
from lmshard.read.state import LoadedState, SavedState


class Resumed(NamedTuple):
    sequence: SampleSequence
    position: Position
    warning: str | None


def resume(opened: SampleSequence, loaded: LoadedState, strict: bool) -> Resumed:
    """`opened` is a fresh sequence. With `strict`, the result serves each source as the state knew it."""
    match = SourceMatch(opened, loaded.places)
    match.require_known()
    _require_same_order(opened, loaded.saved)
    if strict and match.comings_and_goings:
        raise LmshardError(
            f"This loader state was saved on other sources: {'; '.join(match.comings_and_goings)}. To go on with "
            "these, build the loader with strict=False."
        )
    if opened.is_validation:
        return _resume_validation(opened, loaded, match)
    _require_fit(match, loaded.position)

    sources = list(opened.sources)
    position = loaded.position
    changes = list(match.comings_and_goings)
    for place, source in match.appended.items():
        before, now = match.as_saved(place), opened.sources[source]
        if strict:
            sources[source] = before
            changes.append(
                f"{opened.names[source]} was appended to, and is served as it was; strict=False takes in its "
                f"{now.count - before.count:,} new samples"
            )
        else:
            position = position.appended(place, before.count, now.count)
            changes.append(f"{opened.names[source]} grows from {before.count:,} to {now.count:,} samples")

    sequence = opened.arranged(sources, match.places(sources))
    if match.comings_and_goings:
        position = _past_a_window_that_left(position, sequence, changes)
        if loaded.saved.weights != loaded.saved.initial_weights:
            changes.append("the loader's own weights replace those that the run had changed to")
        position = position.joined(len(match.newcomers)).reweighted(sequence.weights)
    elif tuple(loaded.saved.initial_weights) != sequence.weights:
        # A script that is merely restarted keeps the weights it had set; one that was edited gets its new ones.
        position = position.reweighted(sequence.weights)
    return Resumed(sequence, position, _warning(changes + match.exclusion_changes()))


def _resume_validation(opened: SampleSequence, loaded: LoadedState, match: SourceMatch) -> Resumed:
    """An append leaves validation as it was."""
    position = Position.start(opened.weights)
    changes = match.comings_and_goings + match.exclusion_changes()
    if match.comings_and_goings:
        changes.append("validation starts again")
    else:
        if loaded.position.cursor.offset:
            _require_cut_allowed(match, match.source_in)
        position = position._replace(cursor=loaded.position.cursor)
    return Resumed(opened, position, _warning(changes))


def _warning(changes: list[str]) -> str | None:
    return f"Since this loader state was saved: {'; '.join(changes)}." if changes else None


def _past_a_window_that_left(position: Position, sequence: SampleSequence, changes: list[str]) -> Position:
    sample, offset, skipped = position.cursor
    if not offset or not sequence.places[position.mixture.source_at(sample)].has_left:
        return position
    rest = sequence.seq_len - offset
    changes.append(f"the last {rest:,} tokens of a window that was partly served are skipped")
    return position._replace(cursor=Cursor(sample + 1, 0, skipped + rest))


def _require_fit(match: SourceMatch, position: Position) -> None:
    """What only the data can show to be wrong with a state."""
    if position.cursor.offset:
        _require_cut_allowed(match, [position.mixture.source_at(position.cursor.sample)])
    for place in match.source_in:
        appends = position.growths[place].appends
        if appends and appends[-1].size >= match.as_saved(place).count:
            raise LmshardError("This loader state is damaged: it has a source grow past its size. Use an earlier one.")


def _require_cut_allowed(match: SourceMatch, places: Iterable[int]) -> None:
    if not all(match.as_saved(place).can_cut for place in places if place in match.source_in):
        raise LmshardError(
            "This loader state is damaged: it stands within a row that is never cut. Use an earlier one."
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
