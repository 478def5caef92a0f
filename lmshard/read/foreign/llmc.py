"""A folder of llm.c .bin files, which nanoGPT's descendants use too."""

import re
from collections import defaultdict
from typing import NamedTuple

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.arrays import missing
from lmshard.format.llmc import HEADER_BYTES, BinHeader
from lmshard.format.manifest import fingerprint
from lmshard.read.files import Section
from lmshard.read.foreign.sampling import sampled_digest
from lmshard.read.shards import Shard
from lmshard.read.watched import WatchedShards
from lmshard.storage import Location
from lmshard.storage.info import FileInfo
from lmshard.storage.remote.array import Items

_NUMBERED = re.compile(r"(.*?)(\d+)\.bin")


class _TokenFile(NamedTuple):
    name: str
    header: BinHeader
    info: FileInfo


class LlmcShards(WatchedShards):
    """A file with `val` in its name is for validation."""

    what = "a folder of llm.c files"
    is_foreign = True

    @staticmethod
    def recognizes(root: Location) -> bool:
        names = root.names()
        is_another_format = layout.WORK in names or any(map(layout.SHARD_NAME.search, names))
        return not is_another_format and any(map(_is_bin, names))

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._watch()
        all_names = root.names()
        if indexes := sorted(name for name in all_names if name.endswith(".idx")):
            raise LmshardError(
                f"{root} holds Megatron files, of which each pair is a dataset. Name one, such as {root / indexes[0]}; "
                "a mixture takes several."
            )
        names = sorted(filter(_is_bin, all_names), key=_natural_order)
        self.doubts = _gaps(root, names)
        if tests := [name for name in names if _split_of(name) == "test"]:
            self.doubts.append(f"Left out of {root}, as test data: {', '.join(tests)}.")
        names = [name for name in names if name not in tests]
        files = [file for file in root.at_once(self._read_header, names) if file.header.tokens]
        if not files:
            raise LmshardError(f"{root} holds no tokens for training or validation. Name another folder.")
        self.dtype = files[0].header.dtype
        for file in files:
            if file.header.dtype != self.dtype:
                raise LmshardError(
                    f"{root / file.name} holds {file.header.dtype}, and {files[0].name} holds {self.dtype}, so their "
                    "tokenizers differ. Keep one dataset in a folder."
                )
            self._files.watch.note(root / file.name, file.info)
        val = [file for file in files if _split_of(file.name) == "val"]
        train = [file for file in files if _split_of(file.name) == "train"]
        self.shards = [Shard(0, file.header.tokens, name=file.name) for file in val]
        self.shards += [Shard(number, file.header.tokens, name=file.name) for number, file in enumerate(train, 1)]
        ends = [*val[:1], *train[:1], *train[-1:]]
        samples = [sampled_digest(root / file.name, file.info.size) for file in ends]
        self.fingerprint = fingerprint([[[shard.number, shard.tokens] for shard in self.shards], samples])

    def tokens(self, shard: Shard, scattered: bool) -> Items:
        size = BinHeader(self.dtype, shard.tokens).file_bytes
        section = Section(self.dtype, HEADER_BYTES, shard.tokens, size)
        return self._files.section(self.root / shard.name, section, scattered)

    def _read_header(self, name: str) -> _TokenFile:
        file = self.root / name
        info = file.info()
        if info is None:
            raise missing(file)
        header = BinHeader.from_bytes(file.read(0, HEADER_BYTES))
        if header is None:
            raise LmshardError(
                f"{file} does not begin as llm.c's token files do, so its type is unknown. Move it out of the folder; "
                "if it holds tokens with no header, save them with numpy as NAME_i_1_t_COUNT.npy."
            )
        if info.size != header.file_bytes:
            raise LmshardError(
                f"{file} has {info.size:,} bytes, and its header calls for {header.file_bytes:,}. Fetch it again."
            )
        return _TokenFile(name, header, info)


def _is_bin(name: str) -> bool:
    return name.endswith(".bin") and not name.startswith(".")


def _split_of(name: str) -> str:
    """The last word that names one decides, since the dataset's own name comes first."""
    for word in reversed(re.findall("[a-z]+", name.lower())):
        if word in ("train", "test"):
            return str(word)
        if word in ("val", "valid", "validation"):
            return "val"
    return "train"


def _natural_order(name: str) -> tuple[str, int, str]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2]), name) if match else (name, 0, name)


def _gaps(root: Location, names: list[str]) -> list[str]:
    """Many fetch only a dataset's first files, so only one that is missing between others is worth a word."""
    series: dict[str, list[int]] = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1]].append(int(match[2]))
    return [
        f"{root} has {len(numbers):,} of the files {stem}*.bin from {numbers[0]} to {numbers[-1]}. It is served "
        "without the others."
        for stem, numbers in series.items()
        if numbers[-1] - numbers[0] >= len(numbers)
    ]
