"""Typed pointers. Loads and stores convert, and never touch memory outside their lanes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from llvmlite import ir

from bnorm.backends.vector import halves
from bnorm.backends.vector.types import BYTE, INT, INT16, INT32, POINTER, llvm_type, suffix
from bnorm.backends.vector.value import Value
from bnorm.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from bnorm.core.term import where
from bnorm.utilities.system import CACHE_LINE

if TYPE_CHECKING:
    from bnorm.backends.vector.builder import Builder

_STORED_AS = {BOOL: BYTE, FLOAT16: INT16, BFLOAT16: INT16}


class Lanes(NamedTuple):
    """The index of a vector: `width` consecutive elements from `start`.

    In a tail only the first few elements exist, and the mask `valid` is true for those.
    """

    start: Value | int
    width: int = 1
    valid: Value | None = None
    present: Value | None = None
    """How many lanes of `valid` are true."""
    is_full: Value | bool = True
    """Whether all lanes exist. It is False in a tail, and a `Value` if only the run can tell."""

    @property
    def whole(self) -> Lanes:
        return Lanes(self.start, self.width)


def _encode(value: Value, dtype: DType) -> Value:
    if dtype in (FLOAT16, BFLOAT16):
        return halves.narrow(value.to(FLOAT32), dtype)
    return value.to(_STORED_AS.get(dtype, dtype))


def _decode(stored: Value, dtype: DType) -> Value:
    if dtype in (FLOAT16, BFLOAT16):
        return halves.widen(stored, dtype)
    return stored != 0 if dtype == BOOL else stored


class Pointer:
    """A typed address, indexed by an integer for a scalar or by `Lanes` for a vector.

    16-bit floats are loaded as float32.
    """

    def __init__(self, b: Builder, pointer: Any, dtype: DType) -> None:
        self.b = b
        self.ir = pointer
        self.dtype = dtype
        self._stored = _STORED_AS.get(dtype, dtype)

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(address.b, address.b.ir.inttoptr(address.ir, POINTER), dtype)

    @property
    def address(self) -> Value:
        return Value(self.b, self.b.ir.ptrtoint(self.ir, llvm_type(INT)), INT)

    def __add__(self, elements: Value | int) -> Pointer:
        index = self.b.value(elements, INT).ir
        moved = self.b.ir.gep(self.ir, [index], source_etype=llvm_type(self._stored))
        return Pointer(self.b, moved, self.dtype)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.b, self.ir, dtype)

    def __getitem__(self, index: Lanes | Value | int) -> Value:
        """Lanes that do not exist read as 0."""
        b, lanes = self.b, index if isinstance(index, Lanes) else Lanes(index)
        pointer, kind = (self + lanes.start).ir, llvm_type(self._stored, lanes.width)
        if lanes.valid is None:
            loaded = Value(b, b.ir.load(pointer, typ=kind, align=1), self._stored, lanes.width)
        elif self._loads_pairs(lanes):
            loaded = self._load_pairs(lanes)
        else:
            name = f"llvm.masked.load.{suffix(self._stored, lanes.width)}.p0"
            zeros = ir.Constant(kind, None)
            masked = b.intrinsic(name, kind, pointer, llvm_type(INT32)(1), lanes.valid.ir, zeros)
            loaded = Value(b, masked, self._stored, lanes.width)
            if "avx512f" in b.target.features:
                # LLVM 22 may merge the load into a use with the same mask, and later split it off
                # again without the mask. It would then read past the end of the array.
                loaded = loaded.fenced()
        return _decode(loaded, self.dtype)

    def __setitem__(self, index: Lanes | Value | int, value: Value | float) -> None:
        b, lanes = self.b, index if isinstance(index, Lanes) else Lanes(index)
        typed = value if isinstance(value, Value) else b.value(value, self.dtype)
        stored = _encode(typed, self.dtype).repeated(lanes.width)
        if lanes.valid is None:
            self._store(lanes.start, stored)
        elif "avx512f" in b.target.features:
            self._store_masked(lanes, stored)
        elif lanes.is_full is False:
            self._store_in_pieces(lanes, stored)
        else:
            assert isinstance(lanes.is_full, Value)
            for is_full in b.either(lanes.is_full):
                if is_full:
                    self._store(lanes.start, stored)
                elif self._stored == INT16:
                    self._store_in_pieces(lanes, stored)
                else:
                    # Only a loop's last vector gets here, and a mask compiles faster than pieces.
                    self._store_masked(lanes, stored)

    def _store_masked(self, lanes: Lanes, stored: Value) -> None:
        assert lanes.valid is not None
        name = f"llvm.masked.store.{suffix(self._stored, lanes.width)}.p0"
        pointer, alignment = (self + lanes.start).ir, llvm_type(INT32)(1)
        self.b.intrinsic(name, ir.VoidType(), stored.ir, pointer, alignment, lanes.valid.ir)

    def _store(self, start: Value | int, stored: Value) -> None:
        self.b.ir.store(stored.ir, (self + start).ir, align=1)

    def _store_in_pieces(self, lanes: Lanes, stored: Value) -> None:
        """Stores a vector that is not full, with one plain store for each bit of its length.

        A masked store is slow on AMD's AVX2 and takes no 16-bit lanes, and SSE and NEON have none.
        """
        b, count = self.b, lanes.present
        assert count is not None
        while (half := stored.lanes // 2) > 0:
            low = stored.pick([*range(half)])
            rest = b.variable(low)
            with b.when(count & half != 0):
                self._store((count & -2 * half) + lanes.start, low)
                rest.value = stored.pick([*range(half, 2 * half)])
            stored = rest.value

    def _loads_pairs(self, lanes: Lanes) -> bool:
        """Whether 16-bit lanes are masked in pairs. AVX2 masks nothing under 32 bits, and LLVM
        would branch for each lane."""
        return self._stored == INT16 and self.b.target.register_bytes == 32 and lanes.width >= 8

    def _load_pairs(self, lanes: Lanes) -> Value:
        b, pairs, count = self.b, (self + lanes.start).view(INT32), lanes.present
        assert count is not None
        whole = b.partial(b.value(0), count >> 1, lanes.width // 2)
        single = b.variable(b.value(0, INT32))
        with b.when(count & 1 != 0):
            single.value = pairs.view(INT16)[count - 1].to(INT32)
        is_half = b.positions(whole.width) == (count >> 1).to(INT32)
        return where(is_half, single.value.repeated(whole.width), pairs[whole]).view(INT16)

    def wrapping(self, start: Value, period: Value, width: int) -> Value:
        """Loads `width` booleans from `start`, and wraps around to index 0 at `period`.

        `period` must be at least `width`.
        """
        b, bits = self.b, ir.IntType(width)

        def packed(at: Value | int) -> Value:
            word = b.ir.zext(b.ir.bitcast(self[Lanes(at, width)].ir, bits), llvm_type(INT))
            return Value(b, word, INT)

        whole = start.min(period - width)
        both = (packed(whole) | packed(0) << width) >> (start - whole)
        return Value(
            b, b.ir.bitcast(b.ir.trunc(both.ir, bits), llvm_type(BOOL, width)), BOOL, width
        )

    def alignment(self, width: int) -> int:
        return min(width * self.dtype.itemsize, CACHE_LINE)

    def stream(self, lanes: Lanes, value: Value) -> None:
        """Store a whole vector past the caches. Its address must have `alignment`."""
        stored, pointer = _encode(value, self.dtype).ir, (self + lanes.start).ir
        store = self.b.ir.store(stored, pointer, align=self.alignment(lanes.width))
        store.set_metadata("nontemporal", self.b.ir.module.add_metadata([llvm_type(INT32)(1)]))

    def as_stored(self, value: Value) -> Value:
        """What `value` would be after a store and a load."""
        return _decode(_encode(value, self.dtype), self.dtype).to(value.dtype)

    def prefetch(self, level: int) -> None:
        """Fetches this address into that level of the cache. It is safe at any address."""
        flags = (llvm_type(INT32)(flag) for flag in (0, 4 - level, 1))  # Reading, locality, data.
        self.b.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.ir, *flags)

    # Atomic operations on one int64, all sequentially consistent.

    def atomic_load(self) -> Value:
        loaded = self.b.ir.load_atomic(self.ir, "seq_cst", INT.itemsize, typ=llvm_type(INT))
        return Value(self.b, loaded, INT)

    def fetch_add(self, value: Value | int) -> Value:
        return self._update("add", value)

    def exchange(self, value: Value | int) -> Value:
        return self._update("xchg", value)

    def _update(self, op: str, value: Value | int) -> Value:
        old = self.b.ir.atomic_rmw(op, self.ir, self.b.value(value, INT).ir, "seq_cst")
        return Value(self.b, old, INT)

    def replace(self, old: int, new: int) -> Value:
        """Store `new` if the value is `old`, and return whether it was."""
        pair = self.b.ir.cmpxchg(self.ir, llvm_type(INT)(old), llvm_type(INT)(new), "seq_cst")
        return Value(self.b, self.b.ir.extract_value(pair, 1), BOOL)


class Bits:
    """An array of booleans in one bit each, read or set up to 32 at a time.

    Bits are reached through whole words, so a spare word of memory must follow the last one.
    """

    def __init__(self, address: Value) -> None:
        self._bytes = Pointer.at(address, BYTE)

    def __getitem__(self, at: Lanes) -> Value:
        b = self._bytes.b
        start = b.value(at.start)
        word = (self._bytes + (start >> 3)).view(INT)[0] >> (start & 7)
        bits = b.ir.trunc(word.ir, ir.IntType(at.width))
        return Value(b, b.ir.bitcast(bits, llvm_type(BOOL, at.width)), BOOL, at.width)

    def set(self, at: Lanes, values: Value) -> None:
        """Writes `values` to bits that are still 0. Other threads may set neighbouring bits."""
        b = self._bytes.b
        start = b.value(at.start)
        values = values if at.valid is None else values & at.valid
        bits = b.ir.bitcast(values.ir, ir.IntType(at.width))
        can_be_whole = at.valid is None and at.width % 8 == 0
        for fills_bytes in b.either(start & 7 == 0) if can_be_whole else [False]:
            if fills_bytes:
                b.ir.store(bits, (self._bytes + (start >> 3)).ir, align=1)
                continue
            shifted = Value(b, b.ir.zext(bits, llvm_type(INT)), INT) << (start & 31)
            for i, part in enumerate((shifted.to(INT32), (shifted >> 32).to(INT32))):
                with b.when(part != 0):
                    word = self._bytes.view(INT32) + ((start >> 5) + i)
                    b.ir.atomic_rmw("or", word.ir, part.ir, "monotonic")
