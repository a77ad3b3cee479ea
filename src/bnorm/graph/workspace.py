"""`Workspace`, which holds the arrays that tapes run on and checks that they suit those tapes."""

import os
import re
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import safetensors

from bnorm.arrays import dlpack
from bnorm.arrays.overlap import repeats
from bnorm.core import checks
from bnorm.core.dtypes import Shape
from bnorm.core.layout import follows, is_dense
from bnorm.core.plan import PARAMETERS
from bnorm.graph.commands import GRAD, Command, Tensor, first_reads, names_in
from bnorm.graph.fusion import fuse
from bnorm.graph.memory import DeviceMemory, HostMemory
from bnorm.utilities.cache import Cache
from bnorm.utilities.files import replacing, save_safetensors

MAX_ALIGN = 4096
# How many pairs of a tape and a back end stay ready to run.
_REPLAYS = 64
# The names of the dtypes in a safetensors file.
_CODES = {"bool": "BOOL", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}


class Recording(Protocol):
    """What a workspace needs of a tape."""

    _tensors: dict[str, Tensor]
    _commands: list[Command]
    _is_loaded: bool

    def _expected(self) -> Iterable[Tensor]:
        """The tensors of the tape and its backward tapes, and any gradient that could start one."""


def names_of(argument: str, given: Any) -> list[str]:
    """The names in an argument that is one tensor or name, or several of them."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [item.name if isinstance(item, Tensor) else item for item in items]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} is {given!r}, but must hold tensors or their names")
    return names


class Workspace(Mapping[str, Any]):
    """The arrays that tapes run on, by name. `Tape.workspace` makes one.

    `ws[name][...] = values` copies, and `ws[name] = array` binds your own array in its place.
    """

    def __init__(self, align: int = 1, device: Any = None) -> None:
        self.align = checks.integer("align", align)
        checks.number("align", align, 1, MAX_ALIGN)
        self._memory = HostMemory() if device is None else DeviceMemory(device)
        self._arrays: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        self._strides: dict[str, Shape] = {}
        self._bound: set[str] = set()
        self._loans: dict[str, dlpack.Loan] = {}
        self._vectors: set[str] = set()
        self._written: set[str] = set()
        self._fused_away: set[str] = set()
        self._stale: set[str] = set()
        """The tensors that a run has fused away, and that no later run has stored."""
        self._unnamed: dict[str, tuple[Command, bool]] = {}
        """For each automatic name, its command and whether that was loaded from bytes."""
        self._tapes: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._replays: Cache[Hashable, Any] = Cache(_REPLAYS)

    @property
    def device(self) -> Any:
        """The device of the workspace's tensors, or None if it holds NumPy's arrays."""
        return self._memory.device

    def __len__(self) -> int:
        return len(self._arrays)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __contains__(self, name: object) -> bool:
        return (name.name if isinstance(name, Tensor) else name) in self._arrays

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> Any:
        raise TypeError("a workspace cannot be pickled or copied; use its save and load")

    def __repr__(self) -> str:
        return f"Workspace({len(self)} arrays, align={self.align}, device={self.device})"

    def __getitem__(self, name: str | Tensor) -> Any:
        """The array of that name. One that an included tape has declared since is added here."""
        try:
            return self._arrays[name]  # type: ignore[index]
        except KeyError:
            tensor = self._declared(name)
        if tensor.name not in self._arrays:
            if tensor.name in self._fused_away:
                raise KeyError(
                    f"{tensor.name} is fused into what follows it, and never stored; "
                    f"pass keep=[{tensor.name!r}] to workspace()"
                )
            self._allocate(tensor)
        return self._arrays[tensor.name]

    def __setitem__(self, name: str | Tensor, value: Any) -> None:
        tensor = self._declared(name)
        name = tensor.name
        if value is self._arrays.get(name, self):  # As after `ws[name] += 1`.
            return
        array, loans = self._memory.adopt(name, value), dlpack.loans({name: value})
        for loan in loans.values():
            loan.check()
        dtype, byte_strides, _ = self._memory.layout(array)
        checks.same_shape(name, tuple(array.shape), "the tape's", tensor.shape)
        if dtype != tensor.dtype:
            raise TypeError(f"{name} has dtype {dtype}, but the tape's has {tensor.dtype}")
        strides = tuple(stride // dtype.itemsize for stride in byte_strides)
        if not _has_rows(tensor.shape, strides) or any(s % dtype.itemsize for s in byte_strides):
            raise ValueError(
                f"{name} has strides {byte_strides}, but must lie in C order with contiguous rows; "
                "for channels last, record that shape with axis=-1"
            )
        self._check_use(name, array, name in self._vectors, name in self._written)
        for other, held in self._arrays.items():
            if other != name and self._memory.overlap(array, held):
                raise ValueError(f"{name} shares memory with {other}, but must be apart from it")
        self._hold(tensor, array)
        self._bound.add(name)
        self._loans.pop(name, None)
        self._loans |= loans
        self._stale.discard(name)
        self._replays.clear()

    def include(self, tape: Recording, keep: Any = ()) -> None:
        """Add what another tape needs and is not here yet. `keep` is as for `Tape.workspace`."""
        if not hasattr(tape, "_commands"):
            raise TypeError(f"tape is a {type(tape).__name__}, but must be a Tape")
        self._admit(tape, names_of("keep", keep), needs_inputs=False)

    def save(self, path: str | os.PathLike[str], names: Any = None) -> None:
        """Write the arrays, or those named, to a safetensors file: whole or not at all."""
        chosen = list(self) if names is None else names_of("names", names)
        self._check_loans()
        arrays = {name: self._memory.to_host(self[name]) for name in chosen}
        with replacing(Path(path)) as draft:
            save_safetensors(draft, arrays)

    def load(self, path: str | os.PathLike[str], names: Any = None) -> None:
        """Copy a file's arrays, or those with these names, into this workspace: all or none."""
        chosen = None if names is None else names_of("names", names)
        self._check_loans()
        Path(path).open("rb").close()  # Python's own errors name the path and the cause.
        try:
            with safetensors.safe_open(os.fspath(path), "numpy") as file:
                chosen = file.keys() if chosen is None else chosen
                if missing := set(chosen).difference(file.keys()):
                    raise ValueError(f"{path} has no {min(missing)!r}")
                for name in chosen:
                    self._check_stored(path, name, file.get_slice(name))
                loaded = {name: file.get_tensor(name) for name in chosen}
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error!r}") from None
        for name, values in loaded.items():
            if name not in self._arrays:
                self._allocate(self._declared(name))
            self._memory.assign(self._arrays[name], values)

    def _check_stored(self, path: object, name: str, stored: Any) -> None:
        """Checks that an array in a safetensors file can be loaded, before it is read."""
        try:
            tensor = self._declared(name)
        except KeyError as error:
            raise ValueError(f"{error.args[0]}; names= chooses what to load") from None
        if name in self._arrays:
            self._check_use(name, self._arrays[name], vector=False, written=True)
        code, shape = stored.get_dtype(), tuple(stored.get_shape())
        if (code, shape) != (_CODES[tensor.dtype.name], tensor.shape):
            raise ValueError(f"{path} has {code} {shape}, but the tape {tensor}")

    def _check_loans(self) -> None:
        for loan in self._loans.values():
            loan.check()

    def _declared(self, name: str | Tensor) -> Tensor:
        (name,) = names_of("name", [name])
        if name in self._tensors:
            return self._tensors[name]
        for tape in self._tapes:
            for tensor in tape._expected():
                if tensor.name == name:
                    return tensor
        raise KeyError(f"the workspace has no {name!r}, and none of its tapes declares one")

    def _hold(self, tensor: Tensor, array: Any) -> None:
        _, strides, _ = self._memory.layout(array)
        self._arrays[tensor.name], self._tensors[tensor.name] = array, tensor
        self._strides[tensor.name] = tuple(s // tensor.dtype.itemsize for s in strides)

    def _allocate(self, tensor: Tensor) -> None:
        shape = tensor.shape
        if shape and not {tensor.name, tensor.name.removesuffix(GRAD)} & self._vectors:
            padded = (*shape[:-1], shape[-1] + -shape[-1] % self.align)
            array = self._memory.zeros(padded, tensor.dtype)[..., : shape[-1]]
        else:
            array = self._memory.zeros(shape, tensor.dtype)
        if tensor.initial:
            array[...] = tensor.initial
        self._hold(tensor, array)
        # A prepared replay may have fused this tensor away, and would then never write it.
        self._replays.clear()

    def _check_use(self, name: str, array: Any, vector: bool, written: bool) -> None:
        dtype, strides, writable = self._memory.layout(array)
        if written and not writable:
            raise ValueError(f"{name} is read-only, but it is written to")
        if vector and not is_dense(tuple(array.shape), tuple(s // dtype.itemsize for s in strides)):
            raise ValueError(f"{name} has padded rows, but a norm's parameters must be dense")

    def _admit(self, tape: Recording, keep: Sequence[str], *, needs_inputs: bool) -> list[Command]:
        """Check a tape against the arrays, add those it lacks, and return its fused commands."""
        self._check_loans()
        for name in keep:
            if name not in tape._tensors:
                raise ValueError(f"keep names {name!r}, but the tape has no such tensor")
        for name, tensor in tape._tensors.items():
            if self._tensors.get(name, tensor) != tensor:
                raise ValueError(f"the tape has {tensor}, but the workspace {self._tensors[name]}")
        unnamed = _unnamed(tape._commands)
        for name, command in unnamed.items():
            other, is_loaded = self._unnamed.get(name, (command, False))
            if not _are_one(other, command, is_loaded or tape._is_loaded):
                raise ValueError(
                    f"this tape and another on the workspace both call something {name}, and so "
                    "would overwrite each other's values; give one a name=, or to share a norm's "
                    "statistics, give both the same parameters="
                )
        commands = fuse(tape._commands, {*self._arrays, *keep})
        vectors = {tensor.name for command in commands for tensor in command.vectors}
        written = {tensor.name for command in commands for tensor in command.writes}
        for tensor in first_reads(commands) if needs_inputs else ():
            if tensor.name in self._stale:
                raise ValueError(
                    f"the tape reads {tensor.name}, which the last run fused away; "
                    "call ws.include(tape), and then run the tape that computes it again"
                )
            if tensor.initial is None and tensor.name not in self:
                raise ValueError(
                    f"the tape reads {tensor.name}, which is not in the workspace; "
                    "ws.include(tape) adds it"
                )
        for name in (vectors | self._bound & written) & self._arrays.keys():
            self._check_use(name, self._arrays[name], name in vectors, name in written)

        self._tapes.add(tape)
        self._unnamed = {n: (c, tape._is_loaded) for n, c in unnamed.items()} | self._unnamed
        self._tensors = tape._tensors | self._tensors
        self._vectors |= vectors
        self._written |= written
        fused_away = names_in(tape._commands) - names_in(commands)
        self._fused_away |= fused_away
        if needs_inputs:
            self._stale = (self._stale | fused_away) - written
        for name, tensor in tape._tensors.items():
            if name not in self._arrays and name not in fused_away:
                self._allocate(tensor)
        return commands


def _unnamed(commands: Iterable[Command]) -> dict[str, Command]:
    """The commands that first write a tensor with an automatic name, such as `batch_norm_0`."""
    outputs = ((c.operands["y"].name, c) for c in reversed([*commands]) if "y" in c.operands)
    return {name: c for name, c in outputs if re.fullmatch(rf"{c.op}_\d+", name)}


def _are_one(a: Command, b: Command, may_be_a_copy: bool) -> bool:
    """Whether two commands with one automatic name are meant to share what they declare.

    A norm's unnamed parameters are its own, or those of its copy in a tape from bytes. Norms whose
    parameters have names may share an output, as one for training and one for inference do.
    """
    prefix = f"{a.operands['y'].name}/"
    names = [{t.name for role, t in c.operands.items() if role in PARAMETERS} for c in (a, b)]
    if any(name.startswith(prefix) for name in names[0] & names[1]):
        return a is b or (may_be_a_copy and a == b)
    return a == b or (bool(names[0] & names[1]) and a.main == b.main)


def _has_rows(shape: Shape, strides: Shape) -> bool:
    """Whether an array is in C order with contiguous rows, and no elements share an address."""
    return follows(shape, strides, tuple(range(len(shape)))) and not repeats(shape, strides, 1)
