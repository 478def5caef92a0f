"""Token shards for language models. Importing this package loads numpy and the standard library only."""

from lmshard.errors import LmshardError
from lmshard.read.dataset import Dataset, Document
from lmshard.read.dataset import open_dataset as open
from lmshard.read.loader import Loader
from lmshard.version import __version__

__all__ = ["Dataset", "Document", "LmshardError", "Loader", "__version__", "open"]
