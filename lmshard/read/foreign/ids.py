"""Another trainer's files may hold integers of any type, and no vocabulary bounds them."""

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array

_MOST_ID = np.iinfo(np.int32).max


def require_token_ids(tokens: Array, where: object) -> None:
    if tokens.dtype == np.uint16 or not tokens.size:
        return
    for extreme in (int(tokens.min()), int(tokens.max())):
        if not 0 <= extreme <= _MOST_ID:
            raise LmshardError(
                f"{where} holds numbers that are no token ids, such as {extreme}. If they overflowed {tokens.dtype}, "
                "build it again with a wider type."
            )
