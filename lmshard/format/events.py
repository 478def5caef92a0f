"""What can happen to a record, other than becoming a document unchanged. Manifests count these reasons."""

from collections.abc import Mapping
from typing import NamedTuple

# The record became a document, and is counted here too.
NOTES = {
    "lone_surrogate": "had a lone surrogate escape, which became U+FFFD",
    "special_token_parsed": "spell a special token that this tokenizer cannot keep as text, so it became that token",
    "control_token_as_text": "spell a control token inside a message, which was kept as text",
}
# The record is skipped whatever --on-error says. Every other reason marks a bad record.
HARMLESS = frozenset({"blank", "null", "missing_field", "no_tokens", "skip_docs"})
# The record stops the run whatever --on-error says, since the fault is not its own and would cost time on every record.
RUNAWAY_TEMPLATE = "runaway_template"


class Event(NamedTuple):
    row: int
    reason: str
    detail: str = ""
    line: int | None = None  # where the row is not itself a line number


class BadRecord(Exception):
    """One record cannot be used. The rest of its file can."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


def is_bad(reason: str) -> bool:
    return reason not in NOTES and reason not in HARMLESS


def count_bad(skipped: Mapping[str, int]) -> int:
    return sum(count for reason, count in skipped.items() if is_bad(reason))
