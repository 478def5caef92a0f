"""How much of each source a run has used."""

from typing import TypedDict

from lmshard.read.cursor import Position
from lmshard.read.sequence import SampleSequence


class Usage(TypedDict):
    samples: int
    tokens: int  # `seq_len` for each sample, padding included
    epochs: float


def usage_at(sequence: SampleSequence, position: Position, sample: int) -> dict[str, Usage]:
    """By each source's name, once `sample` samples of the global sequence have been served at the present weights."""
    if sequence.is_validation:
        counts = [min(max(0, sample - start), size) for start, size in zip(sequence.edges, sequence.sizes)]
        epochs = [count / source.count for count, source in zip(counts, sequence.sources)]
    else:
        draws = position.mixture.counts_at(sample)
        places = [sequence.place_of(source) for source in range(len(sequence.sources))]
        counts = [draws[place] for place in places]
        epochs = [
            position.growths[place].epochs_after(draws[place], size) for place, size in zip(places, sequence.sizes)
        ]
    return {
        name: Usage(samples=count, tokens=count * sequence.seq_len, epochs=passes)
        for name, count, passes in zip(sequence.names, counts, epochs)
    }
