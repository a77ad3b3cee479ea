"""Writes the GLSL program that normalizes operands of given shapes. `textures` decides how they are
laid out, and `source` writes the functions that the program calls."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from bnorm.backends.gl import textures
from bnorm.backends.gl.source import Expression, Functions
from bnorm.backends.gl.textures import Texture
from bnorm.core.activation import CUSTOM, Activation
from bnorm.core.dtypes import Shape
from bnorm.core.graph import replay
from bnorm.core.term import where

OPERANDS = ("x", "mean", "var", "inv_std", "weight", "bias", "residual", "mask")

VERTEX = """\
#version 300 es
// One triangle that covers the viewport. Draw three vertices, without attributes.
void main() {
    gl_Position = vec4((gl_VertexID & 1) * 4 - 1, (gl_VertexID & 2) * 2 - 1, 0, 1);
}
"""


@dataclass(frozen=True)
class Program:
    """Shaders in GLSL ES 3.00. Draw three vertices into a target like `output`, filling it.

    Attributes:
        vertex, fragment: Their sources.
        uniforms: The values of the float uniforms, by name.
        textures: The inputs, by the names of their samplers. They need NEAREST filtering.
    """

    vertex: str
    fragment: str
    uniforms: dict[str, float]
    textures: dict[str, Texture]
    output: Texture


def _position(own: Shape, full: Shape) -> str:
    """An operand's texel, from `index`. Both shapes count texels."""
    terms = []
    for axis, size in enumerate(own):
        if size > 1:
            inner, stride = math.prod(full[axis + 1 :]), math.prod(own[axis + 1 :])
            term = "index" + f" / {inner}u" * (inner > 1) + f" % {size}u" * (axis > 0)
            terms.append(term + f" * {stride}u" * (stride > 1))
    return " + ".join(terms)


def _fetches(inputs: Mapping[str, Texture], merged: Mapping[str, Shape]) -> Iterator[str]:
    x = inputs["x"]
    full = textures.in_texels(merged["x"], x.components)
    places = {"": "ivec2(0)"}
    yield "ivec2 here = ivec2(gl_FragCoord.xy);"
    for name, texture in inputs.items():
        own = textures.in_texels(merged[name], x.components)
        position = _position(own, full)
        if own != full and position not in places:
            if len(places) == 1:
                yield "// The last row may have texels to spare."
                last = math.prod(full) - 1
                yield f"uint index = min(uint(here.y * {x.width} + here.x), {last}u);"
            places[position] = f"at_{name}"
            shift = texture.width.bit_length() - 1
            yield f"uint index_{name} = {position};"
            column, row = f"index_{name} & {texture.width - 1}u", f"index_{name} >> {shift}"
            yield f"ivec2 at_{name} = ivec2({column}, {row});"
        fetch = f"texelFetch({name}, {'here' if own == full else places[position]}, 0)"
        is_vector = texture.components > 1 and (name == "x" or merged[name][-1] > 1)
        yield f"vec4 {name}_value = {fetch};" if is_vector else f"float {name}_value = {fetch}.r;"


def _arithmetic(names: Mapping[str, Texture], kind: str, activates: bool) -> Iterator[str]:
    """The mean comes off first, which keeps the digits of data far from zero."""
    scale = "inv_std_value" if "inv_std" in names else "inversesqrt(var_value + eps)"
    yield f"{kind} z = (x_value - mean_value) * {scale};"
    for name, operator in (("weight", "*"), ("bias", "+"), ("residual", "+")):
        if name in names:
            yield f"z {operator}= {name}_value;"
    y = "activation(z)" if activates else "z"
    if "mask" in names and kind == "vec4":
        y = f"mix(vec4(0.0), {y}, bvec4(mask_value))"
    elif "mask" in names:
        y = f"bool(mask_value) ? {y} : 0.0"
    yield f"y = {y};" if kind == "vec4" else f"y = vec4({y}, 0.0, 0.0, 1.0);"


def _activated(activation: Activation, v: Expression) -> Any:
    y = replay(activation.function.graph, [v, *map(v.functions.number, activation.values)])
    # Compilers turn a comparison and a choice into `max`, which drops NaN.
    return y if activation.function.name == CUSTOM else where(v != v, v, y)


def generate(
    shapes: Mapping[str, Shape],
    lined_up: Mapping[str, Shape],
    activation: Activation | None,
    eps: float,
    packed: bool,
) -> Program:
    """`lined_up` has the operands' shapes in x's rank. No operand is empty."""
    merged, components = textures.merged(lined_up), textures.LANES if packed else 1
    inputs = {
        name: textures.texture(name, shapes[name], lined_up[name], merged[name], components)
        for name in OPERANDS
        if name in shapes
    }
    functions = Functions("vec4" if packed else "float")
    if activation is not None:
        functions.define("activation", functools.partial(_activated, activation))
    uniforms = {"eps": eps} if "var" in inputs else {}
    body = [*_fetches(inputs, merged), "", *_arithmetic(inputs, functions.type, bool(activation))]
    lines = [
        "#version 300 es",
        f"// Batch norm{f' + {activation!r}' * bool(activation)} on {shapes['x']}, "
        f"{'four values' if packed else 'one value'} to a texel.",
        *(f"precision highp {kind};" for kind in ("float", "int", "sampler2D")),
        "",
        *(
            f"uniform sampler2D {name}; // {t.shape} in {t.width} x {t.height} texels"
            for name, t in inputs.items()
        ),
        *(f"uniform float {name};" for name in uniforms),
        "out vec4 y;",
        "",
        *functions.texts.values(),
        "void main() {",
        *(f"    {line}".rstrip() for line in body),
        "}\n",
    ]
    return Program(VERTEX, "\n".join(lines), uniforms, inputs, replace(inputs["x"], name="y"))
