"""--exclude, for the jobs that copy a dataset."""

from lmshard.observer import Observer
from lmshard.read.dataset import Dataset
from lmshard.read.exclusion import Excluded, match_exclusions, read_exclusions


def excluded_from(dataset: Dataset, file: str | None, observer: Observer) -> Excluded | None:
    if file is None:
        return None
    (excluded,) = match_exclusions(read_exclusions(file), [dataset], observer.warn)
    return excluded
