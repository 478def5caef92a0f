"""What someone probably meant by a word that the parser cannot take."""

import re

from lmshard.options.condition.tree import KEYWORDS, MISSPELLED, quoted
from lmshard.options.condition.words import Word

_NO_ARITHMETIC = "There is no arithmetic: compare a field with a number"
_IN_TEXT = "To look for text in a field, write 'word' in text"
_REMEDIES = {
    "=": "Write == to compare",
    "===": "Write ==",
    "!==": "Write !=",
    "<>": "Write !=",
    "=>": "Write >=",
    "=<": "Write <=",
    "&&": "Write and",
    "&": "Write and",
    "||": "Write or",
    "|": "Write or",
    "!": "Write not",
    "~": "Write not",
    "`": "Write a field with an unusual name like field('my field')",
    "{": "Write a list like ('en', 'de')",
    "[": "Reach a nested field with a dot, as in meta.lang; a list's items cannot be reached",
    ",": "Join conditions with and, or with or; write numbers like 1000 or 0.5",
    ")": "Check the brackets",
    "between": "Write it like 1 <= score <= 3",
    "like": _IN_TEXT,
    "contains": _IN_TEXT,
    **dict.fromkeys("+-*/%", _NO_ARITHMETIC),
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "Use straight quotes"),
}
_UNQUOTED = re.compile(r"[^\s=!<>()\[\],'\"]+")
_MOST_WORDS = 6  # in a field's name


def respelled(word: Word) -> str | None:
    """For `AND`, `null`, `true` and the like."""
    keyword = MISSPELLED.get(word.spelling.lower())
    if word.sort != "name" or keyword in (None, word.spelling):
        return None
    return f"Write {keyword}, or for a field of that name, field({quoted(word.spelling)})"


def remedy_for_value(word: Word) -> str:
    """Where a field or a value should have come."""
    if word.spelling in KEYWORDS:
        return f"For a field of that name, write field({quoted(word.spelling)})"
    if word.spelling == "[":
        return "A list can only follow in, as in lang in ['en', 'de']"
    return _REMEDIES.get(word.spelling, "Write it like score >= 3")


def remedy_after(before: Word, word: Word, source: str) -> str:
    """Where a comparison, `and`, `or` or the end should have come."""
    if remedy := respelled(word):
        return remedy
    is_joined = before.stop == word.at and before.sort in ("name", "number")
    if is_joined and word.spelling in ("-", "/", ":", "@", "#", "$", "."):
        match = _UNQUOTED.match(source, before.at)
        assert match
        whole = quoted(match[0][:60])
        return f"If it is text, write {whole}; if it is a field, field({whole}). There is no arithmetic"
    if remedy := _REMEDIES.get(word.spelling.lower()):
        return remedy
    if before.sort == "name" and before.spelling not in KEYWORDS and word.sort in ("name", "number"):
        whole = quoted(_phrase(source[before.at :])[:60])
        return f"If it is text, write {whole}; if it is a field, field({whole}). Join conditions with and, or with or"
    return "Compare with ==, !=, <, <=, >, >=, in or is None, and join conditions with and, or with or"


def _phrase(rest: str) -> str:
    """The words at the start, up to a sign or a keyword."""
    words = []
    for word in re.split(r"[^\w .-]", rest, maxsplit=1)[0].split()[:_MOST_WORDS]:
        if word in KEYWORDS:
            break
        words.append(word)
    return " ".join(words)
