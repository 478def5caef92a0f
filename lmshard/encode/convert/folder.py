"""Choose between a conversion and AutoTokenizer, for a folder that has no tokenizer.json.

AutoTokenizer loads some such folders, and datasets hold the fingerprint of what it gave. So its result stands unless
it is seen to be wrong.
"""

import random
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import structs

from lmshard.encode.convert.converted import Inexact
from lmshard.encode.convert.file import describe_converted, refused
from lmshard.encode.convert.forms import Form
from lmshard.encode.description import Description, config_beside
from lmshard.encode.probe import probe_texts
from lmshard.errors import LmshardError

_CONFIGS = ("tokenizer_config.json", "config.json")
# These keep a SentencePiece model's ids. Other classes may shift them, as XLMRobertaTokenizer does.
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend", "Llama", "CodeLlama", "Gemma", "Mistral")
_LONGEST_RUN = 70
_RANDOM_TEXTS, _TOKENS_A_TEXT = 500, 20


def describe_folder(files: dict[Path, Form], load_auto: Callable[[], Description]) -> Description:
    """`files` are what `files_to_convert` found."""
    path, form = next(iter(files.items()))
    try:
        if len(files) > 1:
            others = ", ".join(other.name for other in files if other != path)
            raise Inexact(f"its folder holds other tokenizers too ({others}). Pass the file that you mean")
        exact = describe_converted(path, form)
    except Inexact as refusal:
        return _auto_instead(path, refusal, load_auto)
    try:
        auto = load_auto()
    except LmshardError as error:
        if form is Form.SENTENCEPIECE and not _class_keeps_ids(path):
            raise LmshardError(f"{error} For the ids that sentencepiece gives, pass --tokenizer {path}") from None
        return exact
    return _choose(auto, exact, path, form)


def _auto_instead(path: Path, refusal: Inexact, load_auto: Callable[[], Description]) -> Description:
    """With no config to follow, AutoTokenizer could only guess."""
    if not any(path.with_name(name).is_file() for name in _CONFIGS):
        raise refused(path, refusal) from None
    try:
        auto = load_auto()
    except LmshardError as error:
        raise LmshardError(f"{refused(path, refusal)} AutoTokenizer fails too. {error}") from None
    warning = f"lmshard follows AutoTokenizer for {path.parent}, and cannot promise the ids of {path.name}: {refusal}."
    return structs.replace(auto, warning=warning)


def _class_keeps_ids(path: Path) -> bool:
    name = config_beside(path).get("tokenizer_class")
    return name is None or str(name).startswith(_PLAIN_CLASSES)


def _choose(auto: Description, exact: Description, path: Path, form: Form) -> Description:
    auto_tokenizer, exact_tokenizer = _loaded(auto), _loaded(exact)
    texts = _telling_texts(exact_tokenizer)
    if form is Form.SENTENCEPIECE:  # any piece may be a user-defined symbol, next to which conversions go wrong
        texts += [piece + exact.special_tokens["unk_token"] for piece in exact_tokenizer.get_vocab()]
    encodes_alike = _ids(auto_tokenizer, texts) == _ids(exact_tokenizer, texts)
    if encodes_alike and _has_right_special_tokens(auto, exact):
        return auto
    what = "special tokens" if encodes_alike else "ids"
    difference = f"AutoTokenizer gives other {what} for {path.parent} than {form.value} does for its {path.name}"
    if form is Form.SENTENCEPIECE and _is_meant_to_differ(auto, auto_tokenizer, exact_tokenizer):
        warning = f"{difference}. lmshard follows AutoTokenizer; to follow the file, pass --tokenizer {path}"
        return structs.replace(auto, warning=warning)
    remedy = "to match a dataset that was made with AutoTokenizer's, pass that dataset's tokenizer.json"
    return structs.replace(exact, warning=f"{difference}. lmshard follows {form.value}; {remedy}")


def _has_right_special_tokens(auto: Description, exact: Description) -> bool:
    if "eos_token" in exact.special_tokens and "eos_token" not in auto.special_tokens:
        return False
    return all(exact.known_ids.get(token, number) == number for token, number in auto.known_ids.items())


def _is_meant_to_differ(auto: Description, auto_tokenizer: Any, exact_tokenizer: Any) -> bool:
    """Whether the class renumbers the pieces, or the chat template is written for no dummy prefix after a token."""
    auto_vocab = auto_tokenizer.get_vocab()
    if any(auto_vocab.get(token, number) != number for token, number in exact_tokenizer.get_vocab().items()):
        return True
    if not auto.chat_templates:
        return False
    turn = [auto.special_tokens.get("eos_token", "") + "word"]
    return _ids(auto_tokenizer, turn, parse_special=True) != _ids(exact_tokenizer, turn, parse_special=True)


def _loaded(description: Description) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(description.text)


def _ids(tokenizer: Any, texts: list[str], parse_special: bool = False) -> list[list[int]]:
    """One at a time: a batch would start threads, and the driver forks."""
    tokenizer.encode_special_tokens = not parse_special
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def _telling_texts(tokenizer: Any) -> list[str]:
    """Runs show the order of merges, and the tokenizer's own tokens show its pattern."""
    runs = [f"a{character * length}b" for character in string.printable for length in range(1, _LONGEST_RUN)]
    rng = random.Random(0)
    every_id = range(tokenizer.get_vocab_size())
    words = [tokenizer.decode(rng.choices(every_id, k=_TOKENS_A_TEXT)) for _ in range(_RANDOM_TEXTS)]
    return [*probe_texts([]), *runs, *words]
