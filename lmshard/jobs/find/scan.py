"""The task that searches some documents, and writes a line for each hit."""

from typing import Any

import msgspec
from msgspec import Struct

from lmshard.format.keys import file_and_row
from lmshard.jobs.find.documents import TokenRange, batches_of
from lmshard.jobs.find.overlap_search import OverlapQuery
from lmshard.jobs.find.regroup import OriginRange
from lmshard.jobs.find.searched import Searched
from lmshard.jobs.find.text_search import TextQuery
from lmshard.runner.task import Report
from lmshard.runner.workspace import PARTS
from lmshard.storage import Location, locate

HITS_SHOWN = 5


class Scanned(Struct):
    documents: int = 0  # those of one record count as one
    hits: int = 0
    first_hits: list[dict[str, Any]] = []  # their lines, each with its excerpt
    hit_bytes: int = 0


class Scan(Struct, frozen=True):
    searched: Searched
    documents: TokenRange | OriginRange
    query: TextQuery | OverlapQuery
    folder: str
    number: int
    keeps_hits: bool

    def run(self, report: Report) -> Scanned:
        dataset = self.searched.dataset
        split = dataset.split(self.documents.split)
        matcher = self.query.matcher(self.searched)
        encoder = msgspec.json.Encoder()
        scanned = Scanned()
        tokens = 0
        batches = (batch for pieces in self.documents.pieces(dataset) for batch in batches_of(split, pieces))
        with hits_part(locate(self.folder), self.number).writing() as file:
            for batch in batches:
                lines = []
                for hit in matcher.find(batch, HITS_SHOWN - len(scanned.first_hits)):
                    source, row = file_and_row(hit.origin)
                    lines.append({"source": dataset.sources[source], "row": row, "split": split.name, **hit.matched})
                    if hit.excerpt:
                        scanned.first_hits.append(lines[-1] | msgspec.structs.asdict(hit.excerpt))
                if self.keeps_hits:
                    scanned.hit_bytes += file.write(encoder.encode_lines(lines))
                scanned.documents += len(batch.origins)
                scanned.hits += len(lines)
                tokens += len(batch.tokens)
                report(tokens * dataset.dtype.itemsize, tokens)
        matcher.save_tally(tally_part(locate(self.folder), self.number))
        return scanned


def hits_part(folder: Location, task: int) -> Location:
    return folder / PARTS / f"hits-{task}"


def tally_part(folder: Location, task: int) -> Location:
    return folder / PARTS / f"tally-{task}"
