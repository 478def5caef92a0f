"""What each format's writer is given."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lmshard.format.writing import check_shard
from lmshard.jobs.export.folder import NewFiles
from lmshard.jobs.export.kept import KeptShard
from lmshard.read.dataset import Dataset
from lmshard.read.split import Split


class SplitExport(NamedTuple):
    dataset: Dataset
    split: Split
    kept: list[KeptShard]
    files: NewFiles
    add_tokens: Callable[[int], None]  # to the progress shown

    def shards(self, some: Sequence[KeptShard] | None = None) -> Iterator[KeptShard]:
        """Each one once its files are checked. It counts as done when the next is asked for."""
        for shard in self.kept if some is None else some:
            self._check(shard.number)
            yield shard
            self.add_tokens(shard.tokens)

    def _check(self, number: int) -> None:
        if manifest := self.dataset.manifest:
            entry = manifest["shards"][number - manifest["shards"][0]["number"]]
            check_shard(self.dataset.location, entry)

    def name(self, number: int, suffix: str, joiner: str = "_") -> str:
        return f"{self.split.name}{joiner}{number:06}{suffix}"
