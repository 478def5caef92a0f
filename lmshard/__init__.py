"""Token shards for language models. Importing this package loads numpy and the standard library only."""

from lmshard.api import export, find, pack, tokenize, verify
from lmshard.errors import LmshardError, LmshardWarning
from lmshard.read.dataset import Dataset, Document
from lmshard.read.dataset import open_dataset as open
from lmshard.read.loader import Loader
from lmshard.version import __version__

__all__ = [
    "Dataset",
    "Document",
    "LmshardError",
    "LmshardWarning",
    "Loader",
    "__version__",
    "export",
    "find",
    "open",
    "pack",
    "tokenize",
    "verify",
]
