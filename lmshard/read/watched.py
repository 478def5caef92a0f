"""Shards whose files are served as they were on opening, from a disk or a URL."""

from lmshard.read.files import Files
from lmshard.read.remote.files import RemoteFiles
from lmshard.read.remote.watch import RemoteWatch
from lmshard.read.shards import ShardSet
from lmshard.read.watch import Sentinel, Vouch, Watch


class WatchedShards(ShardSet):
    _files: Files

    def _watch(self, vouch: Vouch = lambda file, data: False, sentinel: Sentinel | None = None) -> None:
        """Without checksums, nothing can vouch for a file that was touched."""
        if self.root.is_remote:
            self._files = RemoteFiles(RemoteWatch(self.root, vouch, sentinel))
        else:
            self._files = Files(Watch(self.root, vouch, sentinel))

    def require_unchanged(self) -> None:
        self._files.watch.look()
