"""Which test records were found, from the tasks' counts of each target."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from lmshard.format.keys import differs_from_previous, file_and_row
from lmshard.format.layout import Array
from lmshard.jobs.find.targets import NgramArrays, TargetCounts, TargetFiles, WholeRecord
from lmshard.read.dataset import Dataset
from lmshard.storage import Location

STATES = ("found", "not_found", "too_short", "unreadable")
_SAVED = np.dtype([("target", "<i8"), ("documents", "<i8"), ("first_origin", "<i8")])


class TargetTally:
    """For each target, how many documents hold it, and the origin of the first."""

    def __init__(self, targets: int) -> None:
        self.documents = np.zeros(targets, np.int64)
        self.first_origins = np.zeros(targets, np.int64)

    def add(self, targets: Array, origins: Array) -> None:
        """One sighting for each item. Those of one target are in the order of the documents."""
        unseen = np.flatnonzero(self.documents[targets] == 0)
        new, firsts = np.unique(targets[unseen], return_index=True)
        self.first_origins[new] = origins[unseen[firsts]]
        np.add.at(self.documents, targets, 1)

    def save(self, file: Location) -> None:
        seen = np.flatnonzero(self.documents)
        saved = np.empty(len(seen), _SAVED)
        saved["target"] = seen
        saved["documents"] = self.documents[seen]
        saved["first_origin"] = self.first_origins[seen]
        file.write(saved.tobytes())

    def add_saved(self, file: Location) -> None:
        """Of documents that come after those counted so far."""
        saved = np.frombuffer(file.read(), _SAVED)
        new = saved[self.documents[saved["target"]] == 0]
        self.first_origins[new["target"]] = new["first_origin"]
        self.documents[saved["target"]] += saved["documents"]


def summarize_records(
    files: TargetFiles, tallies: Iterable[Location], dataset: Dataset, ngram: int, counts: TargetCounts
) -> dict[str, Any]:
    """The keys of the result that are about the test set."""
    test_set, ngrams, wholes = files.test_set(), files.ngrams(), files.wholes()
    tally = TargetTally(len(ngrams.hashes) + len(wholes))
    for file in tallies:
        tally.add_saved(file)

    with_wholes = {whole.record for whole in wholes}  # a record may have several
    whole_targets = enumerate(wholes, len(ngrams.hashes))
    found_whole = {whole.record: target for target, whole in whole_targets if tally.documents[target]}
    is_seen = tally.documents[ngrams.numbers] > 0
    totals = np.bincount(ngrams.records, minlength=len(test_set.records)).tolist()
    seen = np.bincount(ngrams.records[is_seen], minlength=len(test_set.records)).tolist()
    rarest = _rarest(ngrams.records[is_seen], ngrams.numbers[is_seen], tally)

    verdicts = []
    for place, record in enumerate(test_set.records):
        verdict: dict[str, Any] = {"record": place + 1, "source": test_set.sources[record.file], "row": record.row}
        target = found_whole.get(place, rarest.get(place))
        if record.fault:
            verdict |= {"state": "unreadable", "reason": record.fault}
        elif not totals[place] and place not in with_wholes:
            verdict |= {"state": "too_short"}
        elif target is None:
            verdict |= {"state": "not_found"}
        else:
            file_number, row = file_and_row(int(tally.first_origins[target]))
            verdict |= {"state": "found", "ngrams": totals[place], "ngrams_found": seen[place]}
            if place in found_whole:
                verdict["whole"] = True
            verdict["example"] = {"source": dataset.sources[file_number], "row": row}
        verdicts.append(verdict)

    states = Counter(verdict["state"] for verdict in verdicts)
    overlap = {
        "ngram": ngram,
        "inputs": [{"name": name, "kind": kind} for name, kind in zip(test_set.sources, test_set.kinds)],
        "records": len(verdicts),
        "tokens": counts.tokens,
        **{state: states[state] for state in STATES},
        "unreadable_reasons": dict(Counter(record.fault for record in test_set.records if record.fault)),
        "short_records": sum(not totals[record] for record in with_wholes),
        "short_texts": counts.short_texts,
        "commonest": _commonest(tally, ngrams, wholes, ngram, dataset),
    }
    return {"overlap": overlap, "records": verdicts}


def _commonest(
    tally: TargetTally, ngrams: NgramArrays, wholes: list[WholeRecord], ngram: int, dataset: Dataset
) -> dict[str, Any] | None:
    """The target that the most documents hold. It shows when the hits come from indentation or a licence."""
    target = int(tally.documents.argmax())
    if not tally.documents[target]:
        return None
    if target < len(ngrams.places):
        place = ngrams.places[target]
        text = dataset.decode(ngrams.tokens[place : place + ngram])
    else:
        text = wholes[target - len(ngrams.places)].texts[0]
    return {"text": text, "hits": int(tally.documents[target])}


def _rarest(records: Array, targets: Array, tally: TargetTally) -> dict[int, int]:
    """For each record, the target that the fewest documents hold, which is the least likely to be a stock phrase."""
    order = np.lexsort((tally.documents[targets], records))
    firsts = order[differs_from_previous(records[order])]
    return dict(zip(records[firsts].tolist(), targets[firsts].tolist()))
