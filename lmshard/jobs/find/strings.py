"""Which of some strings each document holds."""

from collections.abc import Iterator, Sequence

from lmshard.jobs.find.decoding import arrow_bytes

_FEW = 12  # up to so many strings, a pass for each is faster than one pass of a regular expression
_HEAD_BYTES = 64
_PATTERN_BYTES = 8192  # RE2 slows down once its automaton outgrows its memory


class StringSet:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._groups = list(_groups(strings)) if len(strings) > _FEW else []
        self._patterns = ["|".join(_escaped(strings[number]) for number in group) for group in self._groups]

    def held_by(self, documents: list[str]) -> Iterator[tuple[int, int]]:
        """Each document's number and each of its strings' numbers. A document's strings come in order."""
        for group, candidates in self._candidates(documents):
            for number in group:
                string = self._strings[number]
                for candidate in candidates:
                    if string in documents[candidate]:
                        yield candidate, number

    def _candidates(self, documents: list[str]) -> Iterator[tuple[range, Sequence[int]]]:
        """Groups of strings, each with the documents that may hold one of them."""
        if not self._groups:
            yield range(len(self._strings)), range(len(documents))
            return
        import pyarrow.compute as pc

        array = arrow_bytes([document.encode() for document in documents])
        for group, pattern in zip(self._groups, self._patterns):
            yield group, pc.indices_nonzero(pc.match_substring_regex(array, pattern)).to_pylist()


def _groups(strings: Sequence[str]) -> Iterator[range]:
    first = size = 0
    for number, string in enumerate(strings):
        size += len(_head(string))
        if size >= _PATTERN_BYTES or number == len(strings) - 1:
            yield range(first, number + 1)
            first, size = number + 1, 0


def _head(string: str) -> bytes:
    """Enough of a string to tell candidates by."""
    return string.encode()[:_HEAD_BYTES]


def _escaped(string: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in _head(string))
