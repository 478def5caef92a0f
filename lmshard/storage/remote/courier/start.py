"""Run as a file, with the caller's `sys.path` as its arguments. Its input and its output are sockets to the caller."""

import os
import sys
import types

if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    # These two packages import numpy and the reader, which would treble the time that a courier takes to start.
    storage = os.path.abspath(f"{__file__}/../../..")
    for name, folder in (("lmshard", os.path.dirname(storage)), ("lmshard.storage", storage)):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [folder]

    from lmshard.storage.remote.courier.serve import main

    main()
