"""Tell which of a loader's sources a saved state knows. They are known by content, as they are now or once were."""

from collections import defaultdict
from typing import NamedTuple

from lmshard.errors import LmshardError
from lmshard.read.samples import Samples
from lmshard.read.sequence import Place, SampleSequence

_REPLACED = (
    "was built again and not appended to, so it joins as a new source, and all that it shares with the old one is "
    "served again"
)


class _Candidate(NamedTuple):
    """A source that could be the one in a saved place. The likeliest sort first."""

    has_grown: bool
    had_left: bool
    has_moved: bool
    place: int
    source: int


class SourceMatch:
    """Which of a loader's sources stands in each place of a saved state."""

    def __init__(self, opened: SampleSequence, saved: list[Place]) -> None:
        self._opened = opened
        self._saved = saved
        self.source_in: dict[int, int] = {}  # by place
        self.appended: dict[int, int] = {}  # those of them that have grown
        taken: set[int] = set()
        for found in sorted(self._candidates()):
            if found.place not in self.source_in and found.source not in taken:
                taken.add(found.source)
                self.source_in[found.place] = found.source
                if found.has_grown:
                    self.appended[found.place] = found.source
        self.newcomers = [source for source in opened.canonical if source not in taken]
        self.comings_and_goings = self._comings_and_goings()

    def _candidates(self) -> list[_Candidate]:
        places_of = defaultdict(list)
        for number, place in enumerate(self._saved):
            places_of[place.fingerprint].append(number)
        candidates = []
        for source, samples in enumerate(self._opened.sources):
            dataset = samples.dataset
            for fingerprint in dataset.fingerprints:
                for number in places_of[fingerprint]:
                    place = self._saved[number]
                    has_moved = place.path != str(dataset.location)
                    candidates.append(
                        _Candidate(fingerprint != dataset.fingerprint, place.has_left, has_moved, number, source)
                    )
        return candidates

    def _comings_and_goings(self) -> list[str]:
        names = self._opened.names
        leaving = [place for at, place in enumerate(self._saved) if not place.has_left and at not in self.source_in]
        paths = {source: str(self._opened.sources[source].dataset.location) for source in self.newcomers}
        replaced = set(paths.values()) & {place.path for place in leaving}
        changes = [f"{names[source]} {_REPLACED if path in replaced else 'joins'}" for source, path in paths.items()]
        changes += [f"{names[source]} returns" for at, source in self.source_in.items() if self._saved[at].has_left]
        return changes + [f"{place.path or 'a source'} leaves" for place in leaving if place.path not in replaced]

    def require_known(self) -> None:
        """An older copy of a source must not pass for a newcomer, which would serve its samples again."""
        origins = {place.origin for number, place in enumerate(self._saved) if number not in self.source_in}
        for source in self.newcomers:
            if self._opened.sources[source].dataset.fingerprints[0] in origins:
                raise LmshardError(
                    f"This loader state was saved on {self._opened.names[source]} after an append that this copy "
                    "lacks. Bring the copy up to date, or load a state from before that append."
                )
        if not self.source_in:
            strangers = ", ".join(str(source.dataset.location) for source in self._opened.sources)
            raise LmshardError(
                f"This loader state was saved on another dataset: it does not know {strangers}. Open the data that "
                "it was saved on, or start without the state."
            )

    def as_saved(self, place: int) -> Samples:
        """The samples that the source in this place had when the state was saved."""
        source = self.source_in[place]
        if place not in self.appended:
            return self._opened.sources[source]
        return self._opened.as_it_was(source, self._saved[place].fingerprint)

    def places(self, sources: list[Samples]) -> list[Place]:
        kept = [
            Place.of(sources[self.source_in[number]], self.source_in[number])
            if number in self.source_in
            else place._replace(source=None)
            for number, place in enumerate(self._saved)
        ]
        return kept + [Place.of(sources[source], source) for source in self.newcomers]

    def exclusion_changes(self) -> list[str]:
        changed = [
            self._opened.names[source]
            for place, source in sorted(self.source_in.items())
            if self._saved[place].exclusions != Place.of(self._opened.sources[source], source).exclusions
        ]
        return [f"the exclusion list differs for {', '.join(changed)}"] if changed else []
