"""Cut a stream of slices into shards. A document goes to the shard in whose stretch of the stream it begins."""

import numpy as np
from msgspec import Struct
from numpy.lib.recfunctions import repack_fields

from lmshard.format import layout
from lmshard.jobs.commit import Written, write_shard
from lmshard.jobs.tokenize.parts import Gathered, Slice, Store, laid_end_to_end, total_tokens
from lmshard.runner.stages import Stages, Step
from lmshard.runner.task import Report
from lmshard.runner.workspace import PARTS


class AssembleShard(Struct, frozen=True):
    store: Store
    slices: list[Slice]
    start: int  # counted from the first slice
    stop: int
    key: int

    def run(self, report: Report) -> Written | None:
        """Nothing, if the whole stretch lies within one long document."""
        store, found = self.store, Gathered.from_slices(self.store, self.slices)
        if int(found.lengths.sum()) != total_tokens(self.slices):
            raise RuntimeError(f"the parts of shard task {self.key} do not hold what their summaries say")
        starts = np.cumsum(found.lengths) - found.lengths
        found = found.take(slice(*starts.searchsorted([self.start, self.stop])))
        if not len(found.entries):
            return None
        index = repack_fields(laid_end_to_end(found.entries)[list(layout.index_dtype(store.kind).names or ())])
        tokens = int(index["end"][-1])
        masks = found.masks() if layout.has_masks(store.kind) else None
        written = write_shard(store.folder, self.key, store.dtype, (tokens,), found.tokens(), index, masks)
        report(0, tokens)
        return written


def assemble(store: Store, train: list[Slice], val: list[Slice], shard_tokens: int, stages: Stages) -> list[Written]:
    """Task 0 is validation. Each part is freed by the last task to need it."""
    count = -(-total_tokens(train) // shard_tokens)
    slices: list[list[Slice]] = [val] + [[] for _ in range(count)]
    bases, users, position = [0] * (count + 1), {piece.part: (0, 0) for piece in val}, 0
    for piece in train:
        first, last = position // shard_tokens + 1, (position + piece.tokens - 1) // shard_tokens + 1
        for key in range(first, last + 1):
            if not slices[key]:
                bases[key] = position
            slices[key].append(piece)
        users[piece.part] = (users.get(piece.part, (first,))[0], last)
        position += piece.tokens
    steps = []
    for key, mine in enumerate(slices):
        start = (key - 1) * shard_tokens - bases[key] if key else 0
        tokens = min(shard_tokens, position - (key - 1) * shard_tokens) if key else total_tokens(val)
        frees = [(f"{PARTS}/{piece.part}", *users[piece.part]) for piece in mine]
        work = AssembleShard(store, mine, start, start + tokens, key)
        steps.append(Step(work, tokens * np.dtype(store.dtype).itemsize, frees=frees, here=not mine))
    return [written for written in stages.run("assemble", steps, Written | None) if written]  # type: ignore[arg-type]
