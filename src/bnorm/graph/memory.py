"""Where a workspace keeps its arrays: in NumPy's, or in PyTorch's tensors on a device."""

from typing import Any

from bnorm.arrays.allocate import aligned_zeros
from bnorm.arrays.convert import as_array, as_tensor
from bnorm.arrays.overlap import overlap
from bnorm.core.dtypes import Array, DType, Shape, named
from bnorm.core.layout import extent


class HostMemory:
    """Keeps arrays in NumPy. `DeviceMemory` has the same methods for PyTorch's tensors."""

    device: Any = None

    def zeros(self, shape: Shape, dtype: DType) -> Any:
        return aligned_zeros(shape, dtype)

    def adopt(self, name: str, value: Any) -> Any:
        """Returns a view of the caller's own memory, for the workspace to hold."""
        if isinstance(value, list | tuple | float | int):
            kind = type(value).__name__
            raise TypeError(
                f"{name} is a {kind}, but must be an array; ws[name][...] = takes values"
            )
        return as_array(name, value, written=True).view()

    def layout(self, array: Any) -> tuple[DType, Shape, bool]:
        """The array's dtype, its strides in bytes, and whether it can be written."""
        return array.dtype, array.strides, array.flags.writeable

    def overlap(self, a: Any, b: Any) -> bool:
        return overlap(a, b)

    def to_host(self, array: Any) -> Any:
        return array

    def assign(self, array: Any, values: Array) -> None:
        array[...] = values


class DeviceMemory(HostMemory):
    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        self.device = torch.empty(0, device=device).device
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"device is {device!r}, but there are kernels only for cpu and cuda")

    def zeros(self, shape: Shape, dtype: DType) -> Any:
        return self._torch.zeros(shape, dtype=getattr(self._torch, dtype.name), device=self.device)

    def adopt(self, name: str, value: Any) -> Any:
        if not isinstance(value, self._torch.Tensor) or value.device != self.device:
            came = f"a {type(value).__name__} on {getattr(value, 'device', 'the host')}"
            raise TypeError(f"{name} is {came}, but must be a tensor on {self.device}")
        if value.layout != self._torch.strided or value.is_neg():
            raise TypeError(f"{name} is sparse or a negated view, but must be plain memory")
        return value.detach()

    def layout(self, array: Any) -> tuple[DType, Shape, bool]:
        dtype = named(str(array.dtype).removeprefix("torch."))
        return dtype, tuple(stride * dtype.itemsize for stride in array.stride()), True

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether the two ranges of addresses overlap, even if the tensors share no element."""

        def end(t: Any) -> Any:
            return t.data_ptr() + extent(t.shape, t.stride()) * t.element_size()

        return bool(a.data_ptr() < end(b) and b.data_ptr() < end(a))

    def to_host(self, array: Any) -> Array:
        return as_array("the tensor", array.cpu())

    def assign(self, array: Any, values: Array) -> None:
        array.copy_(as_tensor(values.copy()))
