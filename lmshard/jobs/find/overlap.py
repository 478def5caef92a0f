"""--overlap: the documents that hold an n-gram of a test record, or all of a short one.

Both are targets, with one range of ids in which the n-grams come first. A short record is found in three steps: its
anchor, which is an n-gram from its middle; the tokens beside the anchor; and its text, in the decoded document.

No step pairs a document with every record that has one of its n-grams, since a common phrase may be in thousands of
records and in millions of documents. Tasks count the documents of each target instead, and the summary works out from
those counts which records were found.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct

from lmshard.format.layout import Array, differs_from_previous, file_and_row, sorted_distinct
from lmshard.jobs.find.decoder import NO_BYTE
from lmshard.jobs.find.documents import CONTEXT_CHARACTERS, DocumentBatch, Excerpt, Hit, Matched, Matcher, Searched
from lmshard.jobs.find.grams import BLOCK, BlockHashes, BloomFilter, Grams, GramSet, distinct_grams, hashes_of
from lmshard.jobs.find.targets import (
    ANCHOR_LENGTHS,
    TOKENS_BESIDE_ANCHOR,
    NgramArrays,
    TargetCounts,
    TargetFiles,
    WholeRecord,
)
from lmshard.read.dataset import Dataset
from lmshard.read.spelling import REPLACEMENT
from lmshard.storage import Location, locate

_RECORDS_LISTED = 10  # in a hit's line
_PAIR_BITS = 40
_MOST_PENDING = 1 << 19  # candidates, before they are confirmed
_MOST_SHARING = 8  # where more records share an anchor, checking the tokens beside it for each costs more than it saves
_NO_TOKEN = -1
_STATES = ("found", "not_found", "too_short", "unreadable")
_SAVED = np.dtype([("target", "<i8"), ("documents", "<i8"), ("first_origin", "<i8")])


class OverlapQuery(Struct, frozen=True, tag=True):
    folder: str  # that holds the targets
    ngram: int

    def matcher(self, searched: Searched) -> Matcher:
        return _OverlapMatcher(_load(self, searched), searched)

    def summary(self, tallies: Iterable[Location], searched: Searched, counts: TargetCounts) -> dict[str, Any]:
        return _summarize(TargetFiles(locate(self.folder)), tallies, searched.dataset, self.ngram, counts)


class _Targets:
    """What a process looks for."""

    def __init__(self, files: TargetFiles, ngram: int, searched: Searched) -> None:
        arrays = files.ngrams()
        self.ngrams = GramSet(arrays.tokens, Grams(arrays.hashes, arrays.positions), ngram)
        self.ngram_count = len(arrays.hashes)
        self.wholes = files.wholes()
        self.records = np.append(arrays.first_records, np.array([whole.record for whole in self.wholes], np.int64))
        lengths = dict.fromkeys(len(whole.anchor) for whole in self.wholes)
        self.anchors = [_Anchors(self.wholes, length, searched) for length in lengths]
        shortest = min(ANCHOR_LENGTHS)  # one pass over a corpus finds where an anchor of any length may begin
        starts = np.array([whole.anchor[:shortest] for whole in self.wholes], searched.dataset.dtype).ravel()
        self.anchor_starts = BloomFilter(hashes_of(starts, shortest)[::shortest])


@functools.lru_cache(maxsize=1)
def _load(query: OverlapQuery, searched: Searched) -> _Targets:
    return _Targets(TargetFiles(locate(query.folder)), query.ngram, searched)


class _OverlapMatcher:
    def __init__(self, targets: _Targets, searched: Searched) -> None:
        self._targets = targets
        self._searched = searched
        self._tally = _Tally(len(targets.records))

    def find(self, batch: DocumentBatch, excerpts: int) -> list[Hit]:
        documents, targets = self._occurrences(batch)
        indices, distinct_targets = documents, targets
        if len(batch.origins) < len(batch.origin_indices):
            indices, distinct_targets = _unpaired(sorted_distinct(_paired(batch.origin_indices[documents], targets)))
        self._tally.add(distinct_targets, batch.origins[indices])
        origins = batch.origins.tolist()
        hits: list[Hit] = []
        for index, records, matched in self._matched(indices, distinct_targets):
            excerpt = None
            if len(hits) < excerpts:
                is_shown = (batch.origin_indices[documents] == index) & (self._targets.records[targets] == records[0])
                first = is_shown.argmax()
                excerpt = self._excerpt(batch.document(documents[first]), int(targets[first]))
            hits.append(Hit(origins[index], matched, excerpt))
        return hits

    def save_tally(self, file: Location) -> None:
        self._tally.save(file)

    def _occurrences(self, batch: DocumentBatch) -> tuple[Array, Array]:
        """Each document and target such that the one holds the other. A target's documents are in order."""
        targets = self._targets
        ngrams = _Candidates(batch, targets.ngrams)
        anchors = [_Candidates(batch, each.grams, each) for each in targets.anchors]
        is_new_ngram = ~_repeats_previous(batch, targets.ngrams.length)
        is_new_anchor = ~_repeats_previous(batch, max(ANCHOR_LENGTHS))
        for start in range(0, len(batch.tokens), BLOCK):
            block = BlockHashes(batch.tokens, start)
            ngrams.add(block, _passing(block, targets.ngrams.filter, targets.ngrams.length, is_new_ngram))
            if anchors:
                offsets = _passing(block, targets.anchor_starts, min(ANCHOR_LENGTHS), is_new_anchor)
                for candidates in anchors:
                    candidates.add(block, offsets)
        documents, ids = ngrams.confirmed()
        wholes = np.array(self._whole_records(batch, anchors), np.int64).reshape(-1, 2)
        return np.append(documents, wholes[:, 0]), np.append(ids, targets.ngram_count + wholes[:, 1])

    def _whole_records(self, batch: DocumentBatch, found: list["_Candidates"]) -> list[tuple[int, int]]:
        """Each document, and the index of each short record whose anchor and whose texts it holds."""
        anchored: dict[int, list[int]] = defaultdict(list)
        for anchors, candidates in zip(self._targets.anchors, found):
            documents, ids = candidates.confirmed()
            for document, anchor in zip(documents.tolist(), ids.tolist()):
                anchored[document] += anchors.owners[anchor]
        if not anchored:
            return []
        in_order = sorted(anchored)
        chosen = [batch.document(document) for document in in_order]
        texts = self._searched.decoder.decode(np.concatenate(chosen), np.cumsum([0, *map(len, chosen)]))
        pairs = []
        for document, text in zip(in_order, texts):
            for index in anchored[document]:
                wanted = self._targets.wholes[index].texts
                if wanted[0] in text and all(_stands_apart(other, text) for other in wanted[1:]):
                    pairs.append((document, index))
        return pairs

    def _matched(self, indices: Array, targets: Array) -> Iterable[tuple[int, list[int], Matched]]:
        """Each origin's index, the records that it matched, the closest first, and the keys of its line."""
        ngrams = np.bincount(
            indices[targets < self._targets.ngram_count], minlength=indices.max(initial=0) + 1
        ).tolist()
        pairs, counts = _counted(_paired(indices, self._targets.records.take(targets)))
        indices, records = _unpaired(pairs)
        ranked = records[np.lexsort((records, -counts, indices))].tolist()
        starts = np.flatnonzero(differs_from_previous(indices))
        for index, (start, end) in zip(indices[starts].tolist(), pairwise([*starts.tolist(), len(indices)])):
            listed = ranked[start : min(end, start + _RECORDS_LISTED)]
            matched: Matched = {"ngrams": ngrams[index], "records": [record + 1 for record in listed]}
            if end - start > _RECORDS_LISTED:
                matched["more_records"] = end - start - _RECORDS_LISTED
            yield index, listed, matched

    def _excerpt(self, document: Array, target: int) -> Excerpt:
        if target >= self._targets.ngram_count:
            (text,) = self._searched.decoder.decode(document, np.array([0, len(document)]))
            wanted = self._targets.wholes[target - self._targets.ngram_count].texts[0]
            return Excerpt.of(text, text.index(wanted), text.index(wanted) + len(wanted))
        decode = self._searched.dataset.decode
        start, end = self._longest_match(document, self._targets.records[target])
        low = max(0, start - CONTEXT_CHARACTERS)
        before = decode(document[low:start]).rstrip(REPLACEMENT)  # the match may begin within a character
        return Excerpt.of(decode(document[low : end + CONTEXT_CHARACTERS]), len(before), len(decode(document[low:end])))

    def _longest_match(self, document: Array, record: int) -> tuple[int, int]:
        """The longest range in which every n-gram is this record's, within the first block that has one."""
        ngrams = self._targets.ngrams
        for start in range(0, len(document), BLOCK):
            hashes = BlockHashes(document, start).of_all(ngrams.length)
            offsets = np.flatnonzero(ngrams.filter.passes(hashes))
            positions, ids = ngrams.look_up(document, start + offsets, hashes[offsets])
            matches = positions[self._targets.records[ids] == record]
            if len(matches):
                break
        longest = max(np.split(matches, np.flatnonzero(np.diff(matches) > 1) + 1), key=len)
        return int(longest[0]), int(longest[-1]) + ngrams.length


class _Candidates:
    """The positions of one batch at which an n-gram of a set may begin. They are confirmed many at a time."""

    def __init__(self, batch: DocumentBatch, grams: GramSet, anchors: "_Anchors | None" = None) -> None:
        self._batch = batch
        self._grams = grams
        self._anchors = anchors
        self._pending: list[tuple[Array, Array]] = []  # positions and their hashes
        self._pending_count = 0
        self._pairs = np.zeros(0, np.int64)

    def add(self, block: BlockHashes, offsets: Array) -> None:
        if self._pending_count >= _MOST_PENDING:  # one document may be very long
            self._confirm()
        offsets = offsets[: offsets.searchsorted(block.count(self._grams.length))]
        hashes = block.at(offsets, self._grams.length)
        passing = np.flatnonzero(self._grams.filter.passes(hashes))
        self._pending.append((block.start + offsets[passing], hashes[passing]))
        self._pending_count += len(passing)

    def confirmed(self) -> tuple[Array, Array]:
        """Each document, and the id of each n-gram that begins and ends in it."""
        self._confirm()
        return _unpaired(self._pairs)

    def _confirm(self) -> None:
        tokens, edges = self._batch.tokens, self._batch.edges
        positions, ids = self._grams.look_up(tokens, *map(np.concatenate, zip(*self._pending)))
        self._pending, self._pending_count = [], 0
        if self._anchors and len(positions):
            fits = self._anchors.fit(tokens, positions, ids)
            positions, ids = positions[fits], ids[fits]
        counts = np.diff(positions.searchsorted(edges))
        documents = np.repeat(np.arange(len(counts)), counts)
        is_within = positions + self._grams.length <= np.repeat(edges[1:], counts)
        self._pairs = sorted_distinct(np.append(self._pairs, _paired(documents, ids)[is_within]))


class _Anchors:
    """The anchors of one length. The tokens beside them rule out most matches, so that few documents need decoding.

    Going outwards from the anchor, a document that holds the record has the record's tokens, up to a first that differs
    because it joined a neighbour. That one still begins, on the anchor's side, with the same byte.
    """

    def __init__(self, wholes: list[WholeRecord], length: int, searched: Searched) -> None:
        indices = [index for index, whole in enumerate(wholes) if len(whole.anchor) == length]
        tokens = np.array([wholes[index].anchor for index in indices], searched.dataset.dtype).ravel()
        grams, ids = distinct_grams(tokens, np.arange(0, len(tokens), length), length)
        self.grams = GramSet(tokens, grams, length)
        self.owners: list[list[int]] = [[] for _ in grams.hashes]  # for each anchor, its records' indices in `wholes`
        for index, anchor in zip(indices, ids.tolist()):
            self.owners[anchor].append(index)

        self._counts = np.bincount(ids)
        self._firsts = np.cumsum(self._counts) - self._counts
        # In a run of one token only the first position is looked at, and the record may stand at a later one.
        is_one_token = np.array([len(set(wholes[owners[0]].anchor)) == 1 for owners in self.owners])
        self._always_fits = is_one_token | (self._counts > _MOST_SHARING)
        records = [wholes[index] for owners in self.owners for index in owners]
        first_bytes, last_bytes = searched.decoder.edge_bytes
        self._sides = (
            _Side([record.before[::-1] for record in records], last_bytes, -1, -1),
            _Side([record.after for record in records], first_bytes, length, 1),
        )

    def fit(self, tokens: Array, positions: Array, anchors: Array) -> Array:
        """For each position of an anchor, whether one of its records may stand there."""
        counts = self._counts.take(anchors)
        fit: Array = self._always_fits.take(anchors)
        for rank in range(min(_MOST_SHARING, counts.max(initial=0))):
            pending = np.flatnonzero(~fit & (counts > rank))
            for side in self._sides:
                records = self._firsts.take(anchors.take(pending)) + rank
                pending = pending[side.fits(tokens, positions.take(pending), records)]
            fit[pending] = True
        return fit


class _Side:
    """The tokens that some records have on one side of their anchors, going outwards."""

    def __init__(self, records: list[list[int]], near_bytes: Array, first_offset: int, direction: int) -> None:
        padded = [ids + [_NO_TOKEN] * (TOKENS_BESIDE_ANCHOR - len(ids)) for ids in records]
        self._rows = np.ascontiguousarray(np.array(padded, np.int32).T)  # one for each distance from the anchor
        self._near_bytes = near_bytes  # for each id, its byte that is nearest to the anchor
        self._offsets = first_offset + direction * np.arange(TOKENS_BESIDE_ANCHOR)  # from the anchor's start

    def fits(self, tokens: Array, positions: Array, records: Array) -> Array:
        fits = np.ones(len(positions), bool)
        pending = np.arange(len(positions))
        for row, offset in zip(self._rows, self._offsets):
            pending = pending[row.take(records.take(pending)) != _NO_TOKEN]
            wanted = row.take(records.take(pending))
            found = tokens.take(positions.take(pending) + offset, mode="clip")
            ours, theirs = self._near_bytes.take(wanted), self._near_bytes.take(found, mode="clip")
            fits[pending] = (ours == theirs) | (ours == NO_BYTE) | (theirs == NO_BYTE)
            pending = pending[wanted == found]
        return fits


def _passing(block: BlockHashes, bloom: BloomFilter, length: int, is_wanted: Array) -> Array:
    """The offsets in a block of the n-grams that pass a filter. `is_wanted` is for each position of the batch."""
    passes = bloom.passes(block.of_all(length))
    return np.flatnonzero(passes & is_wanted[block.start : block.start + len(passes)])


def _repeats_previous(batch: DocumentBatch, length: int) -> Array:
    """For each position, whether its `length` tokens are those of the position before, in the same document.

    Indentation and rules are long runs of one token, and can be half of a corpus. One look at each is enough.
    """
    repeats = np.append(~differs_from_previous(batch.tokens), np.zeros(length - 1, bool))
    repeats[batch.edges[:-1]] = False
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        repeats = repeats[:-step] & repeats[step:]
        covered += step
    return repeats


def _stands_apart(wanted: str, text: str) -> bool:
    """The choice "1" is not in "21". Only ASCII counts, since other scripts may have no spaces between words."""
    before = "(?<![A-Za-z0-9])" if wanted[:1].isascii() and wanted[:1].isalnum() else ""
    after = "(?![A-Za-z0-9])" if wanted[-1:].isascii() and wanted[-1:].isalnum() else ""
    return wanted in text and re.search(before + re.escape(wanted) + after, text) is not None


def _paired(firsts: Array, seconds: Array) -> Array:
    """One integer for each pair, which sorts as the pairs do."""
    return np.asarray((firsts << _PAIR_BITS) + seconds)


def _unpaired(pairs: Array) -> tuple[Array, Array]:
    return pairs >> _PAIR_BITS, pairs & ((1 << _PAIR_BITS) - 1)


def _counted(values: Array) -> tuple[Array, Array]:
    """The distinct values and their counts. Equal ones are mostly neighbours, so few need sorting."""
    starts = np.flatnonzero(differs_from_previous(values))
    distinct, which = np.unique(values[starts], return_inverse=True)
    return distinct, np.bincount(which, np.diff(starts, append=len(values))).astype(np.int64)


class _Tally:
    """For each target, how many documents hold it, and the origin of the first."""

    def __init__(self, targets: int) -> None:
        self.documents = np.zeros(targets, np.int64)
        self.first_origins = np.zeros(targets, np.int64)

    def add(self, targets: Array, origins: Array) -> None:
        """One occurrence for each item. Those of one target are in the order of the documents."""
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


def _summarize(
    files: TargetFiles, tallies: Iterable[Location], dataset: Dataset, ngram: int, counts: TargetCounts
) -> dict[str, Any]:
    """The keys of the result that are about the test set."""
    test_set, ngrams, wholes = files.test_set(), files.ngrams(), files.wholes()
    tally = _Tally(len(ngrams.hashes) + len(wholes))
    for file in tallies:
        tally.add_saved(file)

    with_wholes = {whole.record for whole in wholes}  # a record may have several
    whole_targets = enumerate(wholes, len(ngrams.hashes))
    found_whole = {whole.record: target for target, whole in whole_targets if tally.documents[target]}
    is_seen = tally.documents[ngrams.ids] > 0
    totals = np.bincount(ngrams.records, minlength=len(test_set.records)).tolist()
    seen = np.bincount(ngrams.records[is_seen], minlength=len(test_set.records)).tolist()
    rarest = _rarest(ngrams.records[is_seen], ngrams.ids[is_seen], tally)

    results = []
    for index, record in enumerate(test_set.records):
        result: dict[str, Any] = {"record": index + 1, "source": test_set.sources[record.file], "row": record.row}
        target = found_whole.get(index, rarest.get(index))
        if record.fault:
            result |= {"state": "unreadable", "reason": record.fault}
        elif not totals[index] and index not in with_wholes:
            result |= {"state": "too_short"}
        elif target is None:
            result |= {"state": "not_found"}
        else:
            file_number, row = file_and_row(int(tally.first_origins[target]))
            result |= {"state": "found", "ngrams": totals[index], "ngrams_found": seen[index]}
            if index in found_whole:
                result["whole"] = True
            result["example"] = {"source": dataset.sources[file_number], "row": row}
        results.append(result)

    states = Counter(result["state"] for result in results)
    overlap = {
        "ngram": ngram,
        "inputs": [{"name": name, "kind": kind} for name, kind in zip(test_set.sources, test_set.kinds)],
        "records": len(results),
        "tokens": counts.tokens,
        **{state: states[state] for state in _STATES},
        "unreadable_reasons": dict(Counter(record.fault for record in test_set.records if record.fault)),
        "short_records": sum(not totals[record] for record in with_wholes),
        "short_texts": counts.short_texts,
        "commonest": _commonest(tally, ngrams, wholes, ngram, dataset),
    }
    return {"overlap": overlap, "records": results}


def _commonest(
    tally: _Tally, ngrams: NgramArrays, wholes: list[WholeRecord], ngram: int, dataset: Dataset
) -> dict[str, Any] | None:
    """The target that the most documents hold. It shows when the hits come from a stock phrase or a licence."""
    target = int(tally.documents.argmax())
    if not tally.documents[target]:
        return None
    if target < len(ngrams.positions):
        start = ngrams.positions[target]
        text = dataset.decode(ngrams.tokens[start : start + ngram])
    else:
        text = wholes[target - len(ngrams.positions)].texts[0]
    return {"text": text, "hits": int(tally.documents[target])}


def _rarest(records: Array, targets: Array, tally: _Tally) -> dict[int, int]:
    """For each record, the target that the fewest documents hold, which is the least likely to be a stock phrase."""
    order = np.lexsort((tally.documents[targets], records))
    firsts = order[differs_from_previous(records[order])]
    return dict(zip(records[firsts].tolist(), targets[firsts].tolist()))
