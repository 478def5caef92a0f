"""Tell a tokenizer file's form by its content. Names mislead: Llama 3's tokenizer.model is a rank file."""

import re
from enum import Enum
from pathlib import Path

_HEAD_BYTES = 1 << 20  # a tekken.json may list its special tokens before its vocabulary
_RANK_LINES = re.compile(rb"\s*((?:[A-Za-z0-9+/=]{4})+[ \t]+\d+\s+){2}")
_TEKKEN_TOKEN = re.compile(rb'"token_bytes"\s*:\s*"')
_FIRST_PIECE = re.compile(rb"\n.\n.[^\n]{1,120}?\x15", re.DOTALL)  # protobuf: a piece, its text, then its score
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


class Form(Enum):
    """The value is the library that defines the ids."""

    RANK_FILE = "tiktoken"
    TEKKEN = "mistral-common"
    SENTENCEPIECE = "sentencepiece"
    PICKLE = "pickle"


def form_of(path: Path) -> Form | None:
    """None for any other file, such as a tokenizer.json, and for one that cannot be read."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if _RANK_LINES.match(head):
        return Form.RANK_FILE
    if head.lstrip().startswith(b"{") and _TEKKEN_TOKEN.search(head):
        return Form.TEKKEN
    if _FIRST_PIECE.match(head):
        return Form.SENTENCEPIECE
    if _PICKLE.match(head):
        return Form.PICKLE
    return None


def files_to_convert(folder: Path) -> dict[Path, Form]:
    """Nothing if the folder has a tokenizer.json. Of files with equal content, the first."""
    if (folder / "tokenizer.json").exists():
        return {}
    forms = {path: form for path in sorted(folder.iterdir()) if path.is_file() and (form := form_of(path))}
    found: dict[Path, Form] = {}
    for path, form in forms.items():
        if form is not Form.PICKLE and not any(path.read_bytes() == other.read_bytes() for other in found):
            found[path] = form
    if found:
        return found
    return {path: form for path, form in forms.items() if path.name.startswith("tokenizer")}  # a pickle, to refuse
