"""Runs a plan by drawing a shader program, a piece of the tensor at a time.

The program's mean, inv_std, weight and bias hold each channel's `formulas.Affine`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bnorm.backends.gl import context, shaders, textures
from bnorm.backends.gl.coefficients import float32_parameters
from bnorm.core.activation import Activation
from bnorm.core.dtypes import FLOAT64, Array, Shape
from bnorm.core.layout import memory_order, pieces
from bnorm.core.plan import OPERANDS, Host, Plan, Runner

# A piece takes 64 MB in each texture at most.
MAX_PIECE_SIDE = 2048

Piece = tuple[slice, ...]


def _pieces(shape: Shape, texels: int) -> Iterator[Piece]:
    """Each needs at most that many texels, however its axes are merged."""
    for *outer, last in pieces(textures.in_texels(shape, textures.LANES), texels):
        yield *outer, slice(last.start * textures.LANES, last.stop * textures.LANES)


def _part(array: Array, piece: Piece) -> Array:
    return array[
        tuple(s if n > 1 else slice(None) for s, n in zip(piece, array.shape, strict=False))
    ]


class GlProgram:
    def __init__(self, plan: Plan) -> None:
        if plan.step != "forward" or plan.mode != "given" or "z" in plan.dtypes:
            asked = {"forward": "training", "backward": "gradients"}.get(plan.step, plan.step)
            raise ValueError(f"backend is 'gl', but shaders do no {asked}; use backend='cpu'")
        if plan.dtypes["x"] == FLOAT64:
            raise TypeError(
                "x is float64, or an integer that needs it, but shaders have no such type; "
                "use x.astype('float32'), or backend='cpu'"
            )
        self._plan = plan
        self._renderer, limit = context.call(lambda renderer: (renderer.name, renderer.max_size))
        self._texels = min(MAX_PIECE_SIDE, limit) ** 2

    def bind(self, host: Host) -> Runner:
        return self._run

    def _run(self, *operands: Any) -> None:
        plan, layout = self._plan, self._plan.layout
        given = {n: o for n, o in zip(OPERANDS["forward"], operands, strict=False) if o is not None}
        used, vectors = float32_parameters(given, layout.channels)
        constants = tuple(given.get("constants", ()))
        activation = Activation(plan.activation, constants) if plan.activation else None

        # In x's memory order, which is also that of the channels in a vector.
        x = given["x"].reshape(layout.shape)
        order = memory_order(x.shape, x.strides)
        kept = [x.shape[a] if a in layout.channel_axes else 1 for a in range(x.ndim)]
        others = [a for a in range(x.ndim) if a not in layout.channel_axes]
        own = [*layout.channel_axes, *others]
        arrays = {
            name: vector.reshape([kept[a] for a in own]).transpose(np.argsort(own))
            for name, vector in vectors.items()
        }
        for name in given.keys() & {"x", "residual", "mask", "y"}:
            arrays[name] = given[name][(None,) * (x.ndim - given[name].ndim)]
        arrays = {name: array.transpose(order) for name, array in arrays.items()}
        y = arrays.pop("y")
        for piece in _pieces(y.shape, self._texels) if y.size else ():
            result = _draw({name: _part(a, piece) for name, a in arrays.items()}, activation)
            with np.errstate(over="ignore"):
                y[piece] = result
        given["statistics"][...] = used

    def describe(self) -> dict[str, str]:
        return {
            "kernel": f"GLSL ES 3.00 on {self._renderer}, four values to a texel",
            "stages": "per-channel coefficients in NumPy -> upload -> draw -> read back",
            "tiles": f"pieces of up to {self._texels} texels",
        }


def _draw(arrays: Mapping[str, Array], activation: Activation | None) -> Array:
    shapes = {name: array.shape for name, array in arrays.items()}
    program = shaders.generate(shapes, shapes, activation, 0.0, packed=True)
    texels = {name: texture.pack(arrays[name]) for name, texture in program.textures.items()}
    return program.output.unpack(context.call(lambda renderer: renderer.render(program, texels)))
