"""Notes whether a forked child has inherited a GL driver.

This module is imported with the package, and so sees every fork.
"""

from bnorm.utilities import system

inherited_gl_driver = False
"""An inherited driver has lost its threads, so any draw would wait for ever."""

# These libraries are loaded only when a GL context is made.
_DRIVERS = ("libEGL_mesa.so.0", "libGLX_mesa.so.0", "libEGL_nvidia.so.0", "libGLX_nvidia.so.0")


def _look_for_gl_driver() -> None:
    global inherited_gl_driver
    inherited_gl_driver = any(map(system.is_loaded, _DRIVERS))


system.at_fork(after_in_child=_look_for_gl_driver)
