"""Deal a step's rows among the ranks by what attention costs on them, so that none waits for a slower one.

Every rank reads the index for the whole step and finds the same deal, so the ranks exchange nothing.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from lmshard.format.layout import Array
from lmshard.read.batch import Batcher, Picks
from lmshard.read.samples import Samples
from lmshard.read.sequence import Steps


def balanced(steps: Steps, sources: Sequence[Samples], rank: int, world_size: int, shape: tuple[int, int]) -> Steps:
    """This rank's share of `steps`, which have the rows of all ranks. It gets as many as it would without this."""
    if any(source.dataset.location.is_remote for source in sources):
        from lmshard.read.prefetch import fetched_ahead

        steps = fetched_ahead(steps, Batcher(sources, ()).remote_index_reads, shape[0] * world_size, shape[1])
    for picks, after in steps:
        costs = np.zeros(np.count_nonzero(picks.sources >= 0))  # filling comes last
        for number in set(picks.sources.tolist()) - {-1}:
            its = np.flatnonzero(picks.sources == number)
            costs[its] = sources[number].attention_costs(picks.samples[its], picks.offsets[its], picks.length)
        mine = deal(costs, world_size)[rank]
        batch_size = len(picks.samples) // world_size
        rows = np.array(mine + [-1] * (batch_size - len(mine)))  # if there is filling, the last row is one
        filled = len(mine) < batch_size
        yield Picks(picks.sources[rows], picks.samples[rows], picks.offsets[rows], picks.length, filled), after


def deal(costs: Array, world_size: int) -> list[list[int]]:
    """Each rank's rows, in their order. The dearest goes first, to the least loaded rank that has room."""
    each, rest = divmod(len(costs), world_size)
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0.0, rank) for rank in range(min(world_size, len(costs)))]
    order = np.argsort(-costs, kind="stable")
    for row, cost in zip(order.tolist(), costs[order].tolist()):
        load, rank = heapq.heappop(loads)
        shares[rank].append(row)
        if len(shares[rank]) < each + (rank < rest):
            heapq.heappush(loads, (load + cost, rank))
    return list(map(sorted, shares))
