"""Check a dataset's files before they are copied. A copy gets checksums of its own, which would hide the damage."""

from msgspec import Struct

from lmshard.format.manifest import Manifest, ShardEntry, fingerprint, shard_checksums
from lmshard.format.writing import check_shard, require_checksum
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.task import Report
from lmshard.storage import Location, locate


class CheckShard(Struct, frozen=True):
    root: str
    checksums: dict[str, str]  # by file
    tokens: int

    def run(self, report: Report) -> None:
        for name, expected in self.checksums.items():
            require_checksum(locate(self.root) / name, expected)
        report(0, self.tokens)


def check_here(root: Location, manifest: Manifest) -> None:
    """In this process, before there is a run to hand the work to."""
    for shard in manifest["shards"]:
        check_shard(root, shard)


def check_shards(root: Location, manifest: Manifest, stages: Stages) -> None:
    def assignment(shard: ShardEntry) -> Assignment:
        checksums = shard_checksums(shard)
        infos = list(filter(None, ((root / name).info() for name in checksums)))
        # A resumed run checks again the files that have changed since.
        key = fingerprint([checksums, [info.version for info in infos]])
        weight = sum(info.size for info in infos)
        return Assignment(CheckShard(str(root), checksums, shard["tokens"]), weight, key)

    for _ in stages.run("check", root.at_once(assignment, manifest["shards"]), type(None)):
        pass
