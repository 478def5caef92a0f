"""What encoders take and give."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from lmshard.encode.engine import AuditedEngine, Engine, Flat
from lmshard.encode.pieces import TooLong
from lmshard.encode.record import ChatFields, ChoiceFields
from lmshard.format.events import Event
from lmshard.format.layout import Array, InputKind
from lmshard.format.manifest import Choice
from lmshard.options.commands import TokenizeOptions

HASH_END = 1 << 62


class ChatSettings(Struct, frozen=True):
    templates: tuple[tuple[str, str], ...]  # name and source
    variables: tuple[tuple[str, str], ...]  # bos_token and so on
    train_on: str
    now: str | None  # for templates that print the date, which must not change in mid-run
    per_turn: bool = False
    fields: ChatFields = ChatFields()


class EncoderSettings(Struct, frozen=True):
    """Everything but the tokenizer that decides a record's tokens."""

    kind: InputKind
    dtype: str
    seed: int
    bos_id: int | None = None
    eos_id: int | None = None
    parse_special: bool = False
    chat: ChatSettings | None = None
    choice_fields: ChoiceFields = ChoiceFields.named_by(TokenizeOptions)  # the defaults, for the other kinds
    context_field: str | None = None
    answer_as: str | None = None
    ids_field: str | None = None
    masked: bool = False


@dataclass
class Encoded:
    """The documents of a batch. A record that is not in `rows` has an event, unless the run stops before it."""

    rows: Array  # with --per-turn, a record's row comes once for each of its documents
    tokens: Array
    lengths: Array
    hashes: Array  # of the content, seeded, and below HASH_END
    mask: Array | None = None
    columns: dict[str, Array] = field(default_factory=dict)  # more for the index
    events: list[Event] = field(default_factory=list)
    choice: Choice | None = None  # what the manifest must say of these questions

    def keeping(self, chosen: Array) -> "Encoded":
        """Only the documents for which `chosen` is true. The caller adds the events of the others."""
        chosen_tokens = np.repeat(chosen, self.lengths)
        return Encoded(
            rows=self.rows[chosen],
            tokens=self.tokens[chosen_tokens],
            lengths=self.lengths[chosen],
            hashes=self.hashes[chosen],
            mask=None if self.mask is None else self.mask[chosen_tokens],
            columns={name: column[chosen] for name, column in self.columns.items()},
            events=list(self.events),
            choice=self.choice,
        )


class Encoder(Protocol):
    engine: Engine
    warnings: Sequence[str]  # about the tokenizer or the template

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded: ...


def row_array(rows: Sequence[int]) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows, np.int64)


def too_long_events(rows: Sequence[int], flat: Flat) -> list[Event]:
    return [Event(rows[place], TooLong.REASON, TooLong().detail) for place in flat.too_long]


def frame(ids: Array, lengths: Array, dtype: str, bos_id: int | None, eos_id: int | None) -> tuple[Array, Array]:
    """Narrow the ids to `dtype`, and put BOS and EOS round each document."""
    if dtype != ids.dtype and ids.max(initial=0) > np.iinfo(dtype).max:  # astype would wrap silently
        raise RuntimeError(f"token id {ids.max()} does not fit {dtype}")
    ids = ids.astype(dtype, copy=False)
    if (bos_id is None and eos_id is None) or not len(lengths):
        return ids, lengths
    bos = np.array([] if bos_id is None else [bos_id], dtype)
    eos = np.array([] if eos_id is None else [eos_id], dtype)
    view = ids.data
    ends = np.cumsum(lengths).tolist()
    documents: list[Any] = [view[start:end] for start, end in zip([0, *ends], ends)]
    # One join is several times faster than np.insert. Its first EOS and last BOS are cut off.
    between = eos.tobytes() + bos.tobytes()
    joined = np.frombuffer(between.join([b"", *documents, b""]), dtype)
    return joined[len(eos) : len(joined) - len(bos)], lengths + len(bos) + len(eos)
