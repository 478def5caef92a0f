"""Text for people. Corpus text and file names are shown as text, and can send a terminal no control code."""

import re
import sys
from collections.abc import Iterable

# Control characters but for tab and newline, surrogates, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """The text with each unsafe character written as its Python escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0]).strip("'"), text)


def tell(message: str) -> None:
    """On stderr, where progress and warnings go."""
    print(safe(message), file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items())


def table(heading: str, rows: Iterable[tuple[str, str]]) -> list[str]:
    lines = [heading] + [f"  {name:<10} {text}" for name, text in rows]
    return [safe(line) for line in lines]


def short(number: float, unit: str = "") -> str:
    """1234567 as 1.23M, or with the unit "B" as 1.23 MB."""
    prefixes = ("", "k", "M", "G" if unit else "B", "T")
    for power in range(len(prefixes)):
        if number < 999.5 * 1000**power:  # anything larger would round to four digits
            break
    space = " " if unit else ""
    return f"{number / 1000**power:.3g}{space}{prefixes[power]}{unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    if minutes:
        return f"{minutes}m {rest:02}s"
    return f"{seconds:.1f}s"
