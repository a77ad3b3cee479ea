"""The GL back end: inference as GLSL ES 3.00 programs, run through moderngl."""

from bnorm.backends.gl.runner import GlProgram as prepare

__all__ = ["prepare"]
