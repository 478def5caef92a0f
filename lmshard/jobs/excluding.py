"""--exclude, for the jobs that copy a dataset."""

from msgspec import Struct

from lmshard.observer import Observer
from lmshard.read.dataset import Dataset
from lmshard.read.exclusion import Excluded, match_exclusions, read_exclusions
from lmshard.storage import Location, locate


def excluded_from(dataset: Dataset, file: str | None, observer: Observer) -> Excluded | None:
    if file is None:
        return None
    (excluded,) = match_exclusions(read_exclusions(file), [dataset], observer.warn)
    return excluded


class ExcludedFile(Struct, frozen=True):
    """How a task finds the excluded documents. The user's list may change in mid-run, or not be on its machine."""

    path: str

    @classmethod
    def write(cls, folder: Location, excluded: Excluded) -> "ExcludedFile":
        file = folder / f"excluded-{excluded.digest}"
        file.write(excluded.to_bytes())
        return cls(str(file))

    def read(self) -> Excluded:
        return Excluded.from_bytes(locate(self.path).read())
