"""Token shards for language models. The reader loads numpy and the standard library only."""

import importlib
from typing import TYPE_CHECKING

from lmshard.errors import LmshardError, LmshardWarning
from lmshard.version import __version__

__all__ = [
    "Dataset",
    "Document",
    "LmshardError",
    "LmshardWarning",
    "Loader",
    "Plan",
    "__version__",
    "annotate",
    "export",
    "find",
    "open",
    "pack",
    "select",
    "tokenize",
    "verify",
]

if TYPE_CHECKING:
    from lmshard.api import annotate, export, find, pack, select, tokenize, verify
    from lmshard.read.dataset import Dataset, Document
    from lmshard.read.dataset import open_dataset as open
    from lmshard.read.loader import Loader
    from lmshard.read.plan import Plan
else:  # each is imported at its first use, so that the command line can set up its process before numpy loads
    _HOMES = {
        **{name: ("api", name) for name in ("annotate", "export", "find", "pack", "select", "tokenize", "verify")},
        "Dataset": ("read.dataset", "Dataset"),
        "Document": ("read.dataset", "Document"),
        "Loader": ("read.loader", "Loader"),
        "Plan": ("read.plan", "Plan"),
        "open": ("read.dataset", "open_dataset"),
    }

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module("lmshard.torch")
        if name not in _HOMES:
            raise AttributeError(f"module 'lmshard' has no attribute {name!r}")
        module, attribute = _HOMES[name]
        found = globals()[name] = getattr(importlib.import_module(f"lmshard.{module}"), attribute)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
