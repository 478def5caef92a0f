"""The one global sequence of samples that every rank takes its share of."""

import json
from collections.abc import Mapping

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.added_tokens import DIFFERENT_RULES, matching_rules
from lmshard.format.layout import TOKENIZER, Array
from lmshard.read.dataset import Dataset, changed_since_opened
from lmshard.read.mixture import Mixture, are_weights
from lmshard.read.options import SampleOptions, Weights, whole_number
from lmshard.read.order import samples_at
from lmshard.read.samples import open_samples


class SampleSequence:
    """Maps a global position to a source and a sample. It holds no position itself."""

    def __init__(self, options: SampleOptions) -> None:
        data = options.data
        paths = list(data) if isinstance(data, Mapping) else [data]
        datasets = [path if isinstance(path, Dataset) else Dataset(path) for path in paths]
        _require_one_tokenizer(datasets)
        self.options = options
        self.seq_len = options.seq_len or _own_length(datasets)
        self.sources = [open_samples(dataset, options, self.seq_len) for dataset in datasets]
        self.size = sum(source.count for source in self.sources)
        self.fingerprints = [dataset.fingerprint for dataset in datasets]
        self._names = [str(path) for path in paths]
        # The mixture sees sources in the order of their contents, so that neither paths nor their order matter.
        self.canonical = sorted(range(len(datasets)), key=self.fingerprints.__getitem__)
        self.weights = self.checked_weights(data) if isinstance(data, Mapping) else (1.0,)

    @property
    def is_validation(self) -> bool:
        return self.options.split == "val"

    def require_contents(self, fingerprints: list[str]) -> None:
        """Those of an earlier sequence with the same options."""
        for name, before, now in zip(self._names, fingerprints, self.fingerprints, strict=True):
            if before != now:
                raise changed_since_opened(name)

    def checked_weights(self, weights: Weights) -> tuple[float, ...]:
        """The weights in canonical order."""
        named = {str(path): weight for path, weight in weights.items()}
        if not isinstance(self.options.data, Mapping) or sorted(named) != sorted(self._names):
            raise LmshardError(
                f"Weights are given for {sorted(named)}, and the loader reads {sorted(self._names)}. "
                "Give a weight for each source of a mixture; 0 pauses one."
            )
        try:
            values = tuple(float(named[self._names[number]]) for number in self.canonical)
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
                f"seq_len {length} is more than the loader's {self.seq_len}. Build it with the longest you will use."
            )
        if length < self.seq_len and not all(source.can_cut for source in self.sources):
            raise LmshardError(f"Packed rows and questions are never cut. Keep seq_len at {self.seq_len}.")
        return length

    def end(self, epoch: int = 0) -> int | None:
        """The position at which the sequence stops, if it does. An epoch that `set_epoch` named is served whole."""
        ends = []
        if self.is_validation:
            ends.append(self.size)
        elif self.options.epochs is not None:
            ends.append(max(self.options.epochs, epoch + 1) * self.size)
        if self.options.max_samples is not None:
            ends.append(self.options.max_samples)
        return min(ends, default=None)

    def at(self, positions: Array, mixture: Mixture) -> tuple[Array, Array]:
        """The source, numbered as the caller gave them, and the sample at each of the ascending `positions`."""
        if self.is_validation:
            edges = np.cumsum([0, *(source.count for source in self.sources)])
            sources = edges.searchsorted(positions, "right") - 1
            return sources, positions - edges[sources]
        places, samples = mixture.draws(positions)
        for place in np.unique(places).tolist():
            mine = places == place
            size = self.sources[self.canonical[place]].count
            samples[mine] = samples_at(samples[mine], size, self.options.order, self.options.seed, place, self.seq_len)
        return np.array(self.canonical)[places], samples


def _own_length(datasets: list[Dataset]) -> int:
    for dataset in datasets:
        if dataset.seq_len:
            return dataset.seq_len
    raise LmshardError(f"{datasets[0].location} is not packed, so it has no length of its own. Pass seq_len.")


def _require_one_tokenizer(datasets: list[Dataset]) -> None:
    known = [(dataset, dataset.manifest) for dataset in datasets if dataset.manifest]
    for dataset, manifest in known[1:]:
        first, its_manifest = known[0]
        difference = None
        if manifest["tokenizer"]["fingerprint"] != its_manifest["tokenizer"]["fingerprint"]:
            difference = f"{its_manifest['tokenizer']['name']} and {manifest['tokenizer']['name']}"
        elif manifest["files"].get(TOKENIZER) != its_manifest["files"].get(TOKENIZER):
            ours, theirs = (matching_rules(json.loads(each.read_file(TOKENIZER))) for each in (first, dataset))
            difference = DIFFERENT_RULES if ours != theirs else None
        if difference:
            raise LmshardError(
                f"{first.location} and {dataset.location} were made with different tokenizers ({difference}), so "
                "their ids cannot be mixed. Tokenize both with one."
            )
