"""Finds the fields of a protobuf message in a file. The library only parses whole messages."""

from collections.abc import Iterator
from typing import IO, NamedTuple

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class Span(NamedTuple):
    start: int
    stop: int

    def read(self, file: IO[bytes]) -> bytes:
        file.seek(self.start)
        return file.read(self.stop - self.start)


class Field(NamedTuple):
    number: int
    whole: Span
    content: Span


def _varint(file: IO[bytes]) -> int:
    value = 0
    for position in range(_MAX_VARINT_BYTES):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * position
        if byte[0] < 0x80:
            return value
    raise Refusal("is truncated or damaged: a number in it does not end")


def fields(file: IO[bytes], message: Span) -> Iterator[Field]:
    start, count = message.start, 0
    while start < message.stop:
        limits.check("fields in one message", count := count + 1, limits.MAX_NAMES)
        file.seek(start)
        number, kind = divmod(_varint(file), 8)
        if kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise Refusal("is damaged: a field has no known type")
        length = _FIXED_BYTES.get(kind) or _varint(file) * (kind == _DELIMITED)
        content = Span(file.tell(), file.tell() + length)
        if content.stop > message.stop:
            raise Refusal("is truncated or damaged: a field reaches beyond its end")
        yield Field(number, Span(start, content.stop), content)
        start = content.stop
