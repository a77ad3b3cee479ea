"""Builds the stand-in driver, and makes it Triton's active device. Its memory is the host's."""

import ctypes
import functools
import hashlib
import os
import subprocess
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path

import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, include_dirs

from bnorm.backends.triton import driver, trial
from bnorm.core.layout import extent
from bnorm.utilities.files import replacing
from executor import instructions, ptx

_HERE = Path(__file__).parent
_BUILT = _HERE.parents[1] / "build" / "executor"
_FLAGS = ["-O2", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"]


def _build(source, name):
    """A shared library, kept under the hash of all that went into it."""
    key = hashlib.sha256(f"{source}{(_HERE / 'machine.h').read_text()}{_FLAGS}".encode())
    path = _BUILT / key.hexdigest()[:20] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        options = [*_FLAGS, f"-Wl,-soname,{name}", *(f"-I{d}" for d in (_HERE, *include_dirs))]
        with replacing(path) as draft:
            command = ["cc", *options, "-xc", "-", "-o", draft, "-lm"]
            subprocess.run(command, input=source, text=True, check=True)
    return path


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("text", c_char_p),
        ("offset", c_int64),
        *((name, c_int32) for name in ("kind", "guard", "guard_value")),
        ("rows", c_int32 * 10),
    )


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("instructions", POINTER(_Instruction)),
        ("literals", POINTER(c_uint64)),
        ("parameter_bytes", POINTER(c_int32)),
        *((name, c_int32) for name in ("literal_count", "parameter_count", "rows", "threads")),
    )


def _array(kind, values):
    return (kind * len(values))(*values)


@functools.cache
def _function(opcode, widths):
    kind, source = instructions.translate(opcode, widths)
    run = source and ctypes.CDLL(_build(source, "instruction.so")).run
    return kind, ctypes.cast(run, c_void_p)


def _assemble(text):
    kernel = ptx.parse(text)

    def assembled(i):
        kind, run = _function(i.opcode, i.widths)
        return _Instruction(
            run, i.text.encode(), i.offset, kind, i.guard, i.guard_value, (*i.rows,)
        )

    return _Kernel(
        _array(_Instruction, [*map(assembled, kernel.instructions)]),
        _array(c_uint64, [word for pair in kernel.literals.items() for word in pair]),
        _array(c_int32, kernel.parameter_bytes),
        len(kernel.literals),
        len(kernel.parameter_bytes),
        kernel.rows,
        kernel.threads,
    )


def _extent(tensor):
    """From its first element to its last. A tensor may stand for more, given as its `memory`."""
    tensor = getattr(tensor, "memory", tensor)
    size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    return tensor.data_ptr(), tensor.data_ptr() + size


class Device(CudaDriver):
    """Triton's own driver, with the questions that it asks of PyTorch answered here."""

    def __init__(self, capability):
        library = _build((_HERE / "driver.c").read_text(), "libcuda.so.1")
        self._library = ctypes.CDLL(library, os.RTLD_GLOBAL)
        triton.knobs.nvidia.libcuda_path = str(library.parent)
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        self.get_device_capability = lambda device: divmod(capability, 10)
        self.launcher_cls = self._checked(CudaLauncher)
        self._bnorms_launcher, driver.launcher = driver.launcher, self._checked(driver.launcher)
        self.kernels = []
        triton.knobs.runtime.kernel_load_start_hook.add(self._load)

    @property
    def launches(self):
        return c_int32.in_dll(self._library, "executor_launches").value

    def run_nothing(self):
        """From now on a launch only goes as far as the driver, and has no result to check."""
        self._library.executor_run_nothing()
        self.launcher_cls, driver.launcher = CudaLauncher, self._bnorms_launcher
        trial.run = lambda plan, layout, launch, operands: launch(*operands) or True

    def _load(self, module, function, name, files, key):
        self.kernels.append(_assemble(Path(files[f"{name}.ptx"]).read_text()))
        self._library.executor_will_load(ctypes.byref(self.kernels[-1]))

    def _checked(self, make_launcher):
        """Its launchers let a kernel touch only the tensors that they are given."""

        def within_bounds(launch, *arguments):
            given = [*arguments, *(arguments[-1] if type(arguments[-1]) is tuple else ())]
            tensors = [a for a in given if hasattr(a, "data_ptr")]
            extents = _array(c_uint64, [end for tensor in tensors for end in _extent(tensor)])
            self._library.executor_will_launch(extents, len(tensors))
            return launch(*arguments)

        return lambda *about: functools.partial(within_bounds, make_launcher(*about))


def install(capability=90):
    device = Device(capability)
    triton.runtime.driver.set_active(device)
    return device
