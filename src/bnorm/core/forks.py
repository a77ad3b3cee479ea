"""What a forked child has inherited. This is imported with the package, and so sees every fork."""

from bnorm.core import system

inherited_gl_driver = False
"""Its threads are gone, so any draw would wait for ever."""

# Libraries that are loaded only when a context is made.
_DRIVERS = ("libEGL_mesa.so.0", "libGLX_mesa.so.0", "libEGL_nvidia.so.0", "libGLX_nvidia.so.0")


def _look() -> None:
    global inherited_gl_driver
    inherited_gl_driver = any(map(system.is_loaded, _DRIVERS))


system.at_fork(after_in_child=_look)
