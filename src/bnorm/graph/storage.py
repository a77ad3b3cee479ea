"""The format of a stored tape, which docs/tape-format.md describes.

A code is a position in one of the tables here, so these may only grow at their ends.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from bnorm import activations
from bnorm.core import dtypes, options
from bnorm.core.activation import CUSTOM, Activation
from bnorm.core.graph import Node
from bnorm.core.options import Mode
from bnorm.graph.commands import Command, Tensor

MAGIC = b"\x89BNTAPE\n"
# Version 2 only adds a field to each command. A tape that does not need it is written as version 1.
VERSION = 2
MAX_BYTES = 16 << 20
MAX_RECORDS = 1 << 18
MAX_OPTIONS_LENGTH = 256

_DTYPES = ("bool", "float16", "bfloat16", "float32", "float64")
# The options that have a flag of their own. `online` is stored as the mode.
_FLAGGED = ("unbiased", "skip_nonfinite")
_MODES: tuple[Mode, ...] = ("given", "batch", "online")
_OPS = (
    *("batch_norm", "activation", "add", "fill", "copy", "scaled_add"),
    *("batch_norm_backward", "activation_backward"),
)
_ROLES = (
    *("x", "mask", "residual", "y", "mean", "var", "inv_std", "weight", "bias", "count"),
    *("statistics", "dy", "dx", "dresidual", "dmean", "dvar", "dinv_std", "dweight", "dbias"),
)
_PRIMITIVES = (
    *("input", "add", "sub", "mul", "div", "neg", "fma", "abs", "minimum", "maximum", "sqrt"),
    *("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "where"),
    *("lt", "le", "eq", "ne", "and", "or", "not"),
)
_FLAGS = (False, True)

_HEADER = struct.Struct("<8sII")
_CHECKSUM = struct.Struct("<I")
Item = TypeVar("Item")


def _text(text: str) -> bytes:
    return struct.pack("<H", len(text.encode())) + text.encode()


def _tensor(t: Tensor) -> bytes:
    fields = _DTYPES.index(t.dtype.name), t.initial is not None, t.initial or 0.0, len(t.shape)
    return _text(t.name) + struct.pack(f"<BBdB{len(t.shape)}Q", *fields, *t.shape)


def _node(node: Node) -> bytes:
    numbers = (int(node.value),) if node.op == "input" else node.operands
    return struct.pack(f"<BB{len(numbers)}H", _PRIMITIVES.index(node.op), len(numbers), *numbers)


def _activation(a: Activation) -> bytes:
    graph = a.function.graph if a.function.name == CUSTOM else ()
    counts = struct.pack(f"<H{len(a.values)}dH", len(a.values), *a.values, len(graph))
    return _text(a.function.name) + counts + b"".join(map(_node, graph))


def _further_options(c: Command) -> str:
    """The options that version 1 has no place for, as JSON, or "" if there are none."""
    changed = {} if c.options is None else c.options.changed()
    further = {name: value for name, value in changed.items() if name not in ("online", *_FLAGGED)}
    return json.dumps(further) if further else ""


def _command(c: Command, tensors: dict[str, int], activation: int) -> bytes:
    flags = (c.op == "batch_norm" and getattr(c.options, name) for name in _FLAGGED)
    choices = _MODES.index(c.mode), *flags, sum(1 << a for a in c.axes)
    head = struct.pack(
        "<5BIddB", _OPS.index(c.op), *choices, activation, c.value, c.eps, len(c.operands)
    )
    return head + b"".join(
        struct.pack("<BBI", _ROLES.index(role), role in c.accumulate, tensors[tensor.name])
        for role, tensor in c.operands.items()
    )


def dump(tensors: Sequence[Tensor], commands: Sequence[Command]) -> bytes:
    # Activations are told apart by their bytes, since 0.0 and -0.0 are equal as constants.
    encoded = [_activation(c.activation) if c.activation else b"" for c in commands]
    numbers = {data: i for i, data in enumerate(dict.fromkeys([b"", *encoded]))}
    positions = {tensor.name: i for i, tensor in enumerate(tensors)}
    records = [_command(c, positions, numbers[a]) for c, a in zip(commands, encoded, strict=True)]
    further = [*map(_further_options, commands)]
    version = VERSION if any(further) else 1
    if version > 1:
        records = [record + _text(text) for record, text in zip(records, further, strict=True)]
    tables = [*map(_tensor, tensors)], [*numbers][1:], records
    body = b"".join(struct.pack("<I", len(table)) + b"".join(table) for table in tables)
    size = _HEADER.size + len(body) + _CHECKSUM.size
    if size > MAX_BYTES or max(map(len, tables)) > MAX_RECORDS:
        raise ValueError(
            "the tape is beyond 16 MiB or 2**18 records, and could not be loaded again"
        )
    data = _HEADER.pack(MAGIC, version, size) + body
    return data + _CHECKSUM.pack(zlib.crc32(data))


def _entry(table: Sequence[Item], code: int, kind: str) -> Item:
    if code >= len(table):
        raise ValueError(f"there is no {kind} with the number {code}")
    return table[code]


class _Reader:
    def __init__(self, body: bytes, version: int) -> None:
        self._body, self._at, self._version = body, 0, version

    def take(self, fields: str) -> tuple[Any, ...]:
        start, self._at = self._at, self._at + struct.calcsize("<" + fields)
        if self._at > len(self._body):
            raise ValueError("a record runs past the end")
        return struct.unpack_from("<" + fields, self._body, start)

    def several(self, count: str, field: str) -> tuple[Any, ...]:
        """Reads a count in the `struct` format `count`, and then that many of `field`."""
        return self.take(f"{self.take(count)[0]}{field}")

    def records(self, count: str) -> range:
        if (n := self.take(count)[0]) > MAX_RECORDS:
            raise ValueError(f"a table has {n} records, but the limit is {MAX_RECORDS}")
        return range(n)

    def text(self) -> str:
        return str(self.several("H", "s")[0], "utf-8")

    def tensor(self) -> Tensor:
        name, (code, has_initial, initial) = self.text(), self.take("BBd")
        dtype = dtypes.named(_entry(_DTYPES, code, "dtype"))
        if initial and not has_initial:
            raise ValueError("a tensor has an initial value, and says that it has none")
        initial = initial if _entry(_FLAGS, has_initial, "flag") else None
        return Tensor(name, self.several("B", "Q"), dtype, initial)

    def node(self) -> Node:
        op, numbers = _entry(_PRIMITIVES, self.take("B")[0], "primitive"), self.several("B", "H")
        return Node(op, (), *numbers) if op == "input" and len(numbers) == 1 else Node(op, numbers)

    def activation(self) -> Activation:
        name, constants = self.text(), self.several("H", "d")
        graph = tuple(self.node() for _ in self.records("H"))
        return activations.restore(name, constants, graph)

    def further_options(self) -> dict[str, Any]:
        text = self.text() if self._version > 1 else ""
        if len(text) > MAX_OPTIONS_LENGTH:
            raise ValueError(f"a command's options are longer than {MAX_OPTIONS_LENGTH} characters")
        further = json.loads(text or "{}")
        if not isinstance(further, dict) or not further.keys().isdisjoint(("online", *_FLAGGED)):
            raise ValueError(f"{text!r} are not a command's further options")
        return further

    def command(self, tensors: list[Tensor], known: list[Activation | None]) -> Command:
        op, mode, *flags, axes, activation, value, eps = self.take("5BIdd")
        rows = [self.take("BBI") for _ in self.records("B")]
        roles = [_entry(_ROLES, row[0], "role") for row in rows]
        if len(set(roles)) < len(roles):
            raise ValueError("a command has two operands in one role")
        named = dict(zip(roles, rows, strict=True)).items()
        op, mode = _entry(_OPS, op, "command"), _entry(_MODES, mode, "mode")
        stored = self.further_options()
        if op == "batch_norm" or any(flags):
            stored |= {n: _entry(_FLAGS, f, "flag") for n, f in zip(_FLAGGED, flags, strict=True)}
            stored["online"] = mode == "online"
        return Command(
            op,
            {role: _entry(tensors, row[2], "tensor") for role, row in named},
            _entry(known, activation, "activation"),
            value,
            mode,
            tuple(a for a in range(8) if axes >> a & 1),
            eps,
            options.checked(stored, op) if stored else None,
            frozenset(role for role, row in named if _entry(_FLAGS, row[1], "flag")),
        )

    def contents(self) -> Iterator[Tensor | Command]:
        tensors = []
        for _ in self.records("I"):
            tensors.append(self.tensor())
            yield tensors[-1]
        known = [None, *(self.activation() for _ in self.records("I"))]
        for _ in self.records("I"):
            yield self.command(tensors, known)
        if self._at < len(self._body):
            raise ValueError("there are bytes after the last command")


def parse(data: bytes) -> Iterator[Tensor | Command]:
    """Yields a stored tape's tensors and commands.

    It checks the header and the checksum at once, and each record as it comes. Whether a command
    can run is left to the tape to check.
    """
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise ValueError("these bytes are not a tape: they do not start with its magic number")
    if len(data) < _HEADER.size + _CHECKSUM.size:
        raise ValueError(f"the tape is truncated: it has only {len(data)} bytes")
    _, version, size = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        hint = "; it needs a newer bnorm" * (version > VERSION)
        raise ValueError(
            f"the tape has format version {version}, but 1 to {VERSION} are known{hint}"
        )
    if size != len(data):
        state = "truncated" if len(data) < size else "followed by other bytes"
        raise ValueError(f"the tape is {state}: it has {len(data)} bytes, and declares {size}")
    checked = data[: -_CHECKSUM.size]
    if _CHECKSUM.pack(zlib.crc32(checked)) != data[len(checked) :]:
        raise ValueError("the tape is damaged: its checksum does not match")
    return _Reader(checked[_HEADER.size :], version).contents()
