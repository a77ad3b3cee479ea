"""All that a call's plan depends on, read from its tensors into one string of bytes.

`read(*arguments)` takes tensors, integers and None. It gives a word for each argument that says
what kind it is, and then the numbers: each integer, and each tensor's sizes and strides. It gives
None if a tensor is not plain memory, or does not hold what its shape claims.

Generated code does this through PyTorch's stable C interface, in a tenth of the time that Python
takes. What that interface leaves out is found by looking at a few tensors, and if that fails,
Python does the reading.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.backends import ABILITIES
from bnorm.backends.vector import (
    INT,
    INT32,
    WORD,
    Builder,
    Module,
    Pointer,
    Value,
    load_forever,
    python,
)
from bnorm.backends.vector.target import Target
from bnorm.core import checks, sizes
from bnorm.core.dtypes import Shape
from bnorm.core.layout import extent
from bnorm.torch import compat, tensors

# The most words that generated code gives. Its frame must stay under a page, since Windows would
# probe it. A region has the most arguments, and needs about half as many.
_MAX_WORDS = 448
_NONE, _INTEGER, _TENSOR = range(3)
# Each getter takes a tensor's handle and a place for its result, and returns 0 unless it fails.
_GETTERS = ("dim", "sizes", "strides", "storage_offset", "storage_size", "dtype", "device_index")
_FUNCTIONS = (*(f"aoti_torch_get_{name}" for name in _GETTERS), "aoti_torch_dtype_element_size")
# The dispatch keys lie within this many words of the start of a tensor's implementation.
_KEYS_WITHIN = 24
_REQUIRES_GRAD = "requires_grad"
_gpu_is_in_use: Callable[[], bool] = torch.cuda.is_initialized
_DTYPE_CODES = {d: i for i, d in enumerate(vars(torch).values()) if isinstance(d, torch.dtype)}


class TensorSpec(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    dtype: torch.dtype


def with_numbers(arguments: Sequence[Any], numbers: list[int]) -> list[Any]:
    """The arguments of `read` rebuilt from the words that it gave, with specs for the tensors."""
    rest = iter(numbers[len(arguments) :])

    def described(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument if argument is None else next(rest)
        rank = argument.dim()
        return TensorSpec(tuple(islice(rest, rank)), tuple(islice(rest, rank)), argument.dtype)

    return [*map(described, arguments)]


def storage(t: Tensor) -> tuple[int, int] | None:
    """The bytes that `t` needs and those that its storage has, or None if it is not plain."""
    if not tensors.is_plain(t) or t.is_neg() or t.is_conj():
        return None
    try:
        held = t.untyped_storage()
        if held.nbytes() and not held.data_ptr():
            return None
    except RuntimeError:
        return None
    elements = extent(t.shape, t.stride())
    return elements and int(t.storage_offset() + elements) * t.element_size(), held.nbytes()


def _read_in_python(*arguments: Any) -> bytes | None:
    kinds, numbers = [], []
    for t in arguments:
        if t is None or type(t) is int:
            kinds.append(_NONE if t is None else _INTEGER)
            numbers += [] if t is None else [t]
            continue
        if (found := storage(t)) is None or found[0] > found[1] or t.dim() > checks.MAX_RANK:
            return None
        flags = _TENSOR | t.requires_grad << 2 | t.is_inference() << 3
        kinds.append(flags | t.dim() << 4 | (t.get_device() + 1) << 8 | _DTYPE_CODES[t.dtype] << 32)
        numbers += *t.shape, *t.stride()
    return sizes.pack(*kinds, *numbers)


def _read_tensor(b: Builder, tensor: Value, numbers: Pointer) -> tuple[Value, Value]:
    """Emit code that stores a tensor's sizes and strides in `numbers`, and gives its kind and rank.

    That code returns None to Python if the tensor is not plain.
    """
    handle = tensor + b.symbol("handle offset")
    keys = Pointer.at(Pointer.at(handle, INT)[0] + b.symbol("keys offset"), INT)[0]
    with b.when((keys & ~b.symbol("plain keys")) != 0):
        python.return_none(b)
    places, failed = b.stack(len(_GETTERS)), b.value(0, INT32)
    for i, name in enumerate(_GETTERS):
        places[i] = 0
        failed |= b.call(f"aoti_torch_get_{name}", handle, (places + i).address, returns=INT32)
    rank, shape, strides, offset, held, dtype, device = (places[i] for i in range(len(_GETTERS)))
    with b.when((failed != 0) | (rank > checks.MAX_RANK)):
        python.return_none(b)

    last, is_empty = b.variable(offset), b.variable(0)
    with b.loop(0, rank) as axis:
        size, stride = Pointer.at(shape, INT)[axis], Pointer.at(strides, INT)[axis]
        numbers[axis], numbers[rank + axis] = size, stride
        last.value += (size - 1) * stride
        is_empty.value |= (size == 0).to(INT)
    needed = (last.value + 1) * b.call("aoti_torch_dtype_element_size", dtype.to(INT32))
    with b.when((needed > held) & (is_empty.value == 0)):
        python.return_none(b)

    flag = b.call("PyObject_GetAttr", tensor, b.symbol(_REQUIRES_GRAD))
    with b.when(flag == 0):
        b.leave(0)
    b.call("Py_DecRef", flag)
    requires_grad = (flag == b.symbol("_Py_TrueStruct")).to(INT)
    is_inference = ((keys & b.symbol("autograd keys")) == 0).to(INT)
    flags = requires_grad << 2 | is_inference << 3 | _TENSOR
    return flags | rank << 4 | (device + 1 & 0xFFFF) << 8 | dtype << 32, rank


def build(target: Target) -> Module:
    """Generate the native `read`, which does the work of `_read_in_python`."""
    module = Module(target)
    with module.function("read", 3) as b:
        _, arguments, count = python.arguments(b)
        words = b.stack(_MAX_WORDS)
        end = b.variable(count)
        with b.loop(0, count) as i:
            with b.when(end.value + 2 * checks.MAX_RANK > _MAX_WORDS):
                python.return_none(b)
            argument, kind = arguments[i], python.type_of(arguments[i])
            is_tensor = (kind == b.symbol("Tensor")) | (kind == b.symbol("Parameter"))
            is_integer = kind == b.symbol("PyLong_Type")
            words[i] = _NONE
            with b.when(is_tensor):
                words[i], rank = _read_tensor(b, argument, words + end.value)
                end.value += 2 * rank
            with b.when(is_integer):
                words[i], words[end.value] = _INTEGER, b.call("PyLong_AsSsize_t", argument)
                end.value += 1
            with b.when(~is_tensor & ~is_integer & (argument != b.symbol("_Py_NoneStruct"))):
                python.return_none(b)
        b.leave(b.call("PyBytes_FromStringAndSize", words.address, end.value * WORD))
    return module


def _offset_of(found: list[tuple[int, int]], words: int) -> int:
    """The offset at which each object holds its value, from (address, value) pairs, or else 0."""
    for offset in range(WORD, words * WORD, WORD):
        if all(ctypes.c_uint64.from_address(at + offset).value == value for at, value in found):
            return offset
    return 0


def _symbols() -> dict[str, int]:
    """What the generated code needs to know. Whatever could not be found is 0."""
    with compat.without_dispatch_modes(), torch.inference_mode(False):
        ordinary = torch.empty(1, device="cpu")
        unusual = torch.empty(1, device="meta"), ordinary.to(torch.complex64).conj().imag
        with torch.inference_mode():
            for_inference = torch.empty(1, device="cpu")
        on_gpu = [torch.empty(0, device="cuda")] if _gpu_is_in_use() else []
    samples = ordinary, nn.Parameter(ordinary), for_inference, *unusual
    implementations = [*map(compat.implementation_address, samples)]
    keys = [*map(compat.dispatch_keys, samples)]
    in_objects = [*zip(map(id, samples), implementations, strict=True)]
    return {
        **{name: compat.symbol(name) for name in _FUNCTIONS},
        "handle offset": _offset_of(in_objects, Tensor.__basicsize__ // WORD),
        "keys offset": _offset_of([*zip(implementations, keys, strict=True)], _KEYS_WITHIN),
        "plain keys": keys[0] | sum(map(compat.dispatch_keys, on_gpu)),
        "autograd keys": keys[0] & ~keys[2],
        "Tensor": id(Tensor),
        "Parameter": id(nn.Parameter),
        _REQUIRES_GRAD: id(_REQUIRES_GRAD),
    }


@functools.cache
def _reader(with_gpu: bool) -> Callable[..., bytes | None]:
    if compat.SHOWS_TENSORS and all((symbols := _symbols()).values()):
        return python.as_builtin("read", load_forever("tensor facts", build, symbols)["read"])
    return _read_in_python


def renew(backend: str) -> None:
    """Point `read` at the fastest reader. Call this before deciding a call.

    Generated code learns what a GPU's tensors look like only once a GPU is in use.
    """
    global read
    if ABILITIES[backend].is_generated:
        read = _reader(_gpu_is_in_use())


read: Callable[..., bytes | None] = _read_in_python
