"""Read a SentencePiece model. It is a protobuf message, of which a few fields decide the ids."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from lmshard.encode.convert.converted import Inexact

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


class ModelType(IntEnum):
    UNIGRAM = 1
    BPE = 2
    WORD = 3
    CHAR = 4


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class ModelPiece(NamedTuple):
    text: str
    score: float
    type: PieceType


class ModelProto(NamedTuple):
    """The names are those of sentencepiece_model.proto."""

    pieces: list[ModelPiece]  # by id
    model_type: ModelType
    treat_whitespace_as_suffix: bool
    byte_fallback: bool
    bos_piece: str
    eos_piece: str
    pad_piece: str
    normalizer_name: str
    precompiled_charsmap: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool
    escape_whitespaces: bool

    def texts_of(self, *types: PieceType) -> list[str]:
        return [piece.text for piece in self.pieces if piece.type in types]


def read_model_proto(data: bytes) -> ModelProto:
    try:
        fields = list(_fields(data))
        trainer, normalizer = _message(fields, 2), _message(fields, 3)
        return ModelProto(
            pieces=[_piece(value) for number, value in fields if number == 1],
            model_type=ModelType(trainer.get(3, ModelType.UNIGRAM)),
            treat_whitespace_as_suffix=bool(trainer.get(24, False)),
            byte_fallback=bool(trainer.get(35, False)),
            bos_piece=trainer.get(46, b"<s>").decode(),
            eos_piece=trainer.get(47, b"</s>").decode(),
            pad_piece=trainer.get(48, b"<pad>").decode(),
            normalizer_name=normalizer.get(1, b"").decode(),
            precompiled_charsmap=normalizer.get(2, b""),
            add_dummy_prefix=bool(normalizer.get(3, True)),
            remove_extra_whitespaces=bool(normalizer.get(4, True)),
            escape_whitespaces=bool(normalizer.get(5, True)),
        )
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise Inexact("it is not a whole SentencePiece model. Download or copy it again") from None


def _piece(data: bytes) -> ModelPiece:
    fields = dict(_fields(data))
    (score,) = struct.unpack("<f", fields.get(2, bytes(4)))
    return ModelPiece(fields[1].decode(), score, PieceType(fields.get(3, PieceType.NORMAL)))


def _message(fields: list[tuple[int, Any]], wanted: int) -> dict[int, Any]:
    """The fields of a nested message, which must be there: a file cut short would otherwise pass, with defaults."""
    parts = [value for number, value in fields if number == wanted]
    if not parts:
        raise KeyError(wanted)
    return dict(_fields(b"".join(parts)))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its value: an int or bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            value, at = _varint(data, at)
            yield number, value
            continue
        if wire_type == _LENGTH_PREFIXED:
            size, at = _varint(data, at)
        else:
            size = _FIXED_SIZES[wire_type]
        if at + size > len(data):
            raise ValueError("cut short")
        yield number, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The value, and the place after it."""
    value = 0
    for place in range(10):
        byte = data[at + place]
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("too long")
