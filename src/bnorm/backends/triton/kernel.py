"""Writes a stage as Triton source, and compiles, loads and launches that."""

import hashlib
import linecache
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.compiler import ASTSource

from bnorm.backends.triton import driver, helpers
from bnorm.backends.triton.frame import Frame, Signature
from bnorm.backends.triton.slabs import WARP
from bnorm.backends.triton.source import Argument
from bnorm.core.layout import ceil_div
from bnorm.utilities.cache import CodeCache

# A gradient scaler's first steps overflow in every layer, and such a result shows nothing.
MOST_TRIALS = 512
# The interpreter keeps its state in globals.
_interpreting = threading.RLock()


def is_interpreted() -> bool:
    """Whether `TRITON_INTERPRET=1` was set when Triton was imported."""
    return not isinstance(triton.language.sum, triton.JITFunction)


class Kernel(NamedTuple):
    """A stage with everything that enters its code. Sizes, strides and constants do not."""

    stage: Callable[..., None]
    signature: Signature
    options: tuple[Hashable, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.stage.__module__.rpartition('.')[2]}_{self.stage.__name__}"

    def load(self, device: Hashable) -> "Code":
        return _loaded.get((self, device), lambda: Code(self))


class Code:
    """A kernel for one device."""

    def __init__(self, kernel: Kernel) -> None:
        frame = Frame(kernel.signature, interpreted=is_interpreted())
        kernel.stage(frame, *kernel.options)
        name = f"bnorm_{kernel.name}"
        self.arguments: dict[str, Argument]
        self.text, self.arguments = frame.k.finish(name)
        self._form = kernel.signature.form
        self._loaded: Any = None
        self.context = 0
        """The context into which it has been loaded, or 0 unless `driver` can launch it."""
        self.trials_left = MOST_TRIALS
        """How many more of its results `trial` may check. One that is right ends that."""

        # Triton reads a function's source through `inspect`.
        file = f"<{name} {hashlib.sha256(self.text.encode()).hexdigest()[:16]} {id(self)}>"
        linecache.cache[file] = len(self.text), None, self.text.splitlines(keepends=True), file
        weakref.finalize(self, linecache.cache.pop, file, None)
        self._name, self._module = name, compile(self.text, file, "exec")

    def _function(self, backend: str) -> Any:
        names = helpers.for_backend(backend) | {"__name__": __name__}
        exec(self._module, names)
        # `triton.jit` would go by TRITON_INTERPRET as it is now, and not as Triton was imported.
        return type(triton.language.sum)(names[self._name])

    def compile(self, target: Any = None) -> Any:
        """Compiles the kernel for a `GPUTarget`, or else for the current device.

        Calling the function instead would compile it anew for sizes of 1 or multiples of 16, and
        spend more time on finding that out than on the launch.
        """
        target = target or triton.runtime.driver.active.get_current_target()
        kinds = list(self.arguments.values())
        source = ASTSource(
            self._function(target.backend),
            {name: kind.type for name, kind in self.arguments.items()},
            attrs={(i,): [["tt.divisibility", a]] for i, (_, a) in enumerate(kinds) if a},
        )
        # Left to fuse products, the compiler could round z differently in the two passes.
        options = {"num_stages": 1, "enable_fp_fusion": False, "maxnreg": self._form.registers}
        # The tiler counts threads in warps of 32, and AMD's may have 64.
        options["num_warps"] = ceil_div(self._form.warps * WARP, target.warp_size)
        return triton.compile(source, target, options)

    def load(self) -> Any:
        """Builds the kernel for the current device, and returns Triton's object for it."""
        if self._loaded is None and is_interpreted():
            self._loaded = self._function("interpreter")
        elif self._loaded is None:
            compiled = self.compile()
            compiled[1, 1, 1]  # This loads the code onto the device, which may fail.
            self.context = driver.current_context() if driver.can_launch(compiled) else 0
            self._loaded = compiled
        return self._loaded

    def launch(self, programs: int, *arguments: Any) -> None:
        """Launches the loaded kernel in Triton's own way, on the current device's stream."""
        if not is_interpreted():
            return self._loaded[programs, 1, 1](*arguments)  # type: ignore[no-any-return]
        with _interpreting, np.errstate(all="ignore"):
            self._loaded[programs,](*arguments)
        return None


_loaded: CodeCache[tuple[Kernel, Hashable], Code] = CodeCache()
