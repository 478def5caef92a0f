"""One encoder for each process."""

import functools
from pathlib import Path

from lmshard.encode.choice import ChoiceEncoder
from lmshard.encode.documents import Encoder, Encoding
from lmshard.encode.text import TextEncoder


@functools.lru_cache(maxsize=1)
def load_encoder(tokenizer_path: str, encoding: Encoding, fast: bool) -> Encoder:
    """The file at `tokenizer_path` must never change."""
    return new_encoder(Path(tokenizer_path).read_text(encoding="utf-8"), encoding, fast)


def new_encoder(text: str, encoding: Encoding, fast: bool) -> Encoder:
    if encoding.kind == "chat":
        from lmshard.encode.chat.encoder import ChatEncoder

        return ChatEncoder(text, encoding, fast)
    return (TextEncoder if encoding.kind == "text" else ChoiceEncoder)(text, encoding, fast)
