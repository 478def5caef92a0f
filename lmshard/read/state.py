"""A loader's position, and its saved form.

The saved form is flat and always has the same keys, because torch.distributed.checkpoint loads only the keys that a
fresh loader reports.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.read.mixture import Mixture
from lmshard.read.sequence import Cursor, SampleSequence

STATE_VERSION = 1


class Position(NamedTuple):
    cursor: Cursor
    mixture: Mixture
    epoch: int = 0  # the last one given to set_epoch

    def reweighted(self, weights: tuple[float, ...]) -> "Position":
        """New weights hold from the next window's edge."""
        return self._replace(mixture=self.mixture.reweighted(weights, self.cursor.sample + (self.cursor.offset > 0)))


def save_state(sequence: SampleSequence, position: Position) -> dict[str, Any]:
    datasets = [sequence.sources[number].dataset for number in sequence.canonical]
    cursor, mixture, epoch = position
    return {
        "version": STATE_VERSION,
        "datasets": [dataset.fingerprint for dataset in datasets],
        "paths": [str(dataset.path) for dataset in datasets if len(datasets) > 1],  # only for `lmshard show`
        "split": sequence.split,
        "seed": sequence.seed,
        "seq_len": sequence.seq_len,
        "shuffle": sequence.shuffle,
        "sample": cursor.sample,
        "offset": cursor.offset,
        "skipped_tokens": cursor.skipped,
        "epoch": epoch,
        "initial_weights": list(sequence.weights),
        "weights": list(mixture.weights),
        "weights_since": mixture.start,
        "counts": list(mixture.counts),
        "phases": list(mixture.phases),
        "before": list(mixture.before),
    }


def check_state(state: Any) -> None:
    """Refuse what is no loader state, or one of a later version."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise LmshardError("This is not an lmshard loader state. Pass what `state_dict()` returned.")
    if state["version"] != STATE_VERSION:
        raise LmshardError(
            f"This loader state has version {state['version']}, and this lmshard reads version {STATE_VERSION}. "
            "Upgrade lmshard."
        )


def load_state(sequence: SampleSequence, state: Mapping[str, Any]) -> Position:
    check_state(state)
    mine = save_state(sequence, Position(Cursor(), Mixture.fresh(sequence.weights)))
    if missing := [key for key in mine if key not in state]:
        raise LmshardError(f"This loader state lacks {missing[0]!r}. Pass what `state_dict()` returned, whole.")
    if list(state["datasets"]) != mine["datasets"]:
        datasets = [source.dataset for source in sequence.sources]
        strangers = [str(dataset.path) for dataset in datasets if dataset.fingerprint not in state["datasets"]]
        cause = f"it does not know {', '.join(strangers)}" if strangers else f"it has {len(state['datasets'])} sources"
        raise LmshardError(
            f"This loader state was saved on another dataset: {cause}. Open the data that it was saved on, or start "
            "without the state."
        )
    keys = ("split", "seq_len", *(() if sequence.split == "val" else ("seed", "shuffle")))
    if changed := [f"{key}={state[key]!r}, not {mine[key]!r}" for key in keys if state[key] != mine[key]]:
        raise LmshardError(
            f"This loader state was saved with {'; '.join(changed)}. Build the loader as it was built then, or start "
            "without the state."
        )
    source, draw = state["before"]
    mixture = Mixture(
        tuple(state["weights"]), state["weights_since"], tuple(state["counts"]), tuple(state["phases"]), (source, draw)
    )
    position = Position(Cursor(state["sample"], state["offset"], state["skipped_tokens"]), mixture, state["epoch"])
    # A script that is merely restarted keeps the weights it had set; one that was edited gets its new ones.
    return position if tuple(state["initial_weights"]) == sequence.weights else position.reweighted(sequence.weights)
