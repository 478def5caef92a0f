"""--exclude, for the jobs that copy a dataset."""

from msgspec import Struct

from lmshard.display.phrases import counted
from lmshard.observer import Observer
from lmshard.read.dataset import Dataset
from lmshard.read.exclusion import Exclude, Excluded, match_exclusions, read_exclusions
from lmshard.storage import Location, locate


def excluded_from(dataset: Dataset, given: Exclude | None, observer: Observer) -> Excluded | None:
    if given is None:
        return None
    (excluded,) = match_exclusions(read_exclusions(given), [dataset], observer.warn)
    if excluded is None:
        observer.warn("--exclude leaves nothing out: its list is empty.")
    return excluded


def warn_of_no_match(excluded: Excluded, dataset: Dataset, observer: Observer, appending: bool = False) -> None:
    """For a job that has met none of the list's documents."""
    document = "new document" if appending else "document"
    observer.warn(
        f"--exclude leaves nothing out: its list of {counted(len(excluded.keys), 'item')} names no {document} of "
        f"{dataset.location}. Check the rows, which count from 1 in each source, as `lmshard show` prints them."
    )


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
