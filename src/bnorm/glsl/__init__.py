"""Batch-norm shaders for WebGL2 and OpenGL ES 3."""

from bnorm.backends.gl.shaders import Program
from bnorm.backends.gl.textures import Texture
from bnorm.glsl.programs import program

__all__ = ["Program", "Texture", "program"]
