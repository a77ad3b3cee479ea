"""A headless GL context, on a thread of its own.

A GL context is current for only one thread, so this one never disturbs a context of the caller's.
"""

import functools
import os
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, TypeVar

from bnorm.backends.gl.shaders import Program
from bnorm.core.dtypes import Array
from bnorm.utilities import forks

MAX_PROGRAMS = 128
_INSTEAD = "or use backend='cpu'"

Result = TypeVar("Result")


class Renderer:
    """Only its own thread may call its methods."""

    def __init__(self) -> None:
        try:
            import moderngl
        except ImportError:
            raise RuntimeError(
                f"backend='gl' needs moderngl: install bnorm's `gl` extra, {_INSTEAD}"
            ) from None
        # moderngl would hand the newest context to the caller's `get_context`.
        store: Any = getattr(moderngl, "_store", None)
        theirs = getattr(store, "default_context", None)
        try:
            self.gl: Any = moderngl.create_context(330, standalone=True, backend="egl")  # type: ignore[arg-type]
        except Exception as error:  # It raises nothing more specific.
            raise RuntimeError(
                f"backend='gl' found no OpenGL driver with EGL ({error}). On Debian or Ubuntu "
                f"install libegl1 libgl1 libgl1-mesa-dri libegl-mesa0, {_INSTEAD}"
            ) from None
        finally:
            if store is not None:
                store.default_context = theirs
        info = self.gl.info
        self.name: str = info["GL_RENDERER"]
        if "GL_ARB_ES3_compatibility" not in self.gl.extensions:
            self.gl.release()
            raise RuntimeError(
                f"{self.name} cannot run GLSL ES 3.00: update its driver, {_INSTEAD}"
            )
        self.max_size: int = min(info["GL_MAX_TEXTURE_SIZE"], *info["GL_MAX_VIEWPORT_DIMS"])
        self._nearest = moderngl.NEAREST, moderngl.NEAREST
        # moderngl goes back to the last framebuffer that was used, even if it is gone.
        self._idle = self.gl.simple_framebuffer((1, 1))
        self.compiled: OrderedDict[str, Any] = OrderedDict()

    def _triangle(self, program: Program) -> Any:
        if program.fragment not in self.compiled:
            if len(self.compiled) >= MAX_PROGRAMS:
                _, oldest = self.compiled.popitem(last=False)
                oldest.program.release()
                oldest.release()
            linked = self.gl.program(vertex_shader=program.vertex, fragment_shader=program.fragment)
            self.compiled[program.fragment] = self.gl.vertex_array(linked, [])
        self.compiled.move_to_end(program.fragment)
        return self.compiled[program.fragment]

    def load(self, program: Program, texels: Mapping[str, Array], stack: ExitStack) -> Any:
        """A function that draws, and the framebuffer. `stack` releases their textures."""
        gl, triangle, output = self.gl, self._triangle(program), program.output

        def released(thing: Any) -> Any:
            stack.callback(thing.release)
            return thing

        target = released(gl.texture((output.width, output.height), output.components, dtype="f4"))
        frame = released(gl.framebuffer([target]))
        values: dict[str, Any] = dict(program.uniforms)
        for unit, (name, t) in enumerate(program.textures.items()):
            size = t.width, t.height
            texture = released(gl.texture(size, t.components, texels[name], dtype="f4"))
            texture.filter = self._nearest
            texture.use(unit)
            values[name] = unit
        for name, value in values.items():
            # The compiler drops what a constant activation does not use.
            if (uniform := triangle.program.get(name, None)) is not None:
                uniform.value = value
        stack.callback(self._idle.use)
        frame.use()
        return functools.partial(triangle.render, vertices=3), frame

    def render(self, program: Program, texels: Mapping[str, Array]) -> bytes:
        with ExitStack() as stack:
            draw, frame = self.load(program, texels, stack)
            draw()
            result: bytes = frame.read(components=program.output.components, dtype="f4")
        if (error := self.gl.error) != "GL_NO_ERROR":
            raise (MemoryError if "MEMORY" in error else RuntimeError)(f"{self.name}: {error}")
        return result


class _Server:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._renderer: Renderer | None = None
        threading.Thread(target=self._serve, name="bnorm gl", daemon=True).start()

    def _answer(self, work: Callable[[Renderer], Any], future: Future[Any]) -> None:
        try:
            self._renderer = self._renderer or Renderer()
            future.set_result(work(self._renderer))
        except Exception as error:
            future.set_exception(error)

    def _serve(self) -> None:
        while True:
            self._answer(*self.requests.get())


_server: _Server | None = None
# A signal handler may call while its own thread holds this. At worst a spare thread starts.
_starting = threading.RLock()


def call(work: Callable[[Renderer], Result]) -> Result:
    """Do `work` on the context's thread, and wait for it."""
    global _server
    if forks.inherited_gl_driver or (_server and _server.process != os.getpid()):
        raise RuntimeError(
            f"a GL driver does not survive fork: start processes with 'spawn', {_INSTEAD}"
        )
    with _starting:
        _server = _server or _Server()
    future: Future[Result] = Future()
    _server.requests.put((work, future))
    return future.result()
