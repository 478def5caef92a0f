"""An input, and the units of work that it is cut into."""

from msgspec import Struct


class HubStream(Struct, frozen=True):
    """One share of a hub dataset that only `datasets` can read."""

    dataset: str
    subset: str | None
    split: str
    commit: str
    share: int
    shares: int


class Input(Struct, frozen=True, omit_defaults=True):
    name: str  # safe to show and to store
    size: int | None
    version: str  # changes when the content does
    seekable: bool = True
    location: str | None = None  # where to fetch it, if not a file at `name`; may hold a secret
    headers: dict[str, str] = {}
    stream: HubStream | None = None
    pipe: bool = False  # can be read only once, by the driver
    identity: str = ""  # the same under every name of one file; if empty, the name is that
    query: str | None = None  # a digest of the URL's parameters that select the file, which `name` leaves out
    on_hub: bool = False  # `location` is a /resolve/ URL, and `headers` are for its origin alone
    address_folder: str | None = None  # where a run's workers share the hub's redirects

    @property
    def is_remote(self) -> bool:
        return "://" in (self.location or "")


class Unit(Struct, frozen=True):
    """Whole files, or the records of one file that begin in bytes [start, stop)."""

    inputs: list[Input]
    start: int = 0
    stop: int | None = None
    cuts: int = 1  # the fewest shares that a parquet file should be read in

    @property
    def size(self) -> int:
        if self.stop is None:
            return sum(item.size or 0 for item in self.inputs)
        return self.stop - self.start
