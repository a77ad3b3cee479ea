"""Turns a program into the text of files: GLSL with a JSON description, or an ES module with its
types and a demo page."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources
from typing import Any

import numpy as np

from bnorm.backends.gl.shaders import Program
from bnorm.core.activation import Activation
from bnorm.core.dtypes import FLOAT32, Array


def _json(value: Any, indent: int | None = None) -> str:
    """It is safe inside a script element, whatever text it holds."""
    return json.dumps(value, indent=indent, allow_nan=False).replace("<", "\\u003c")


def _number(value: float) -> float | str:
    """JavaScript's `Number` reads the names of those that JSON lacks."""
    return value if math.isfinite(value) else json.dumps(value)


def _template(name: str, **fields: str) -> str:
    """Fields stand between `@@`, and nothing is looked for in their values."""
    parts = resources.files(__package__).joinpath(name).read_text("utf-8").split("@@")
    return "".join(fields[part] if i % 2 else part for i, part in enumerate(parts))


def _description(program: Program, title: str, values: Mapping[str, Array]) -> dict[str, Any]:
    return {
        "title": title,
        "uniforms": program.uniforms,
        "textures": {name: asdict(texture) for name, texture in program.textures.items()},
        "output": asdict(program.output),
        "values": {
            name: [_number(float(str(v))) for v in np.asarray(array, FLOAT32).flat]
            for name, array in values.items()
        },
    }


def sources(program: Program, title: str, values: Mapping[str, Array]) -> dict[str, str]:
    """By file name. `values` are those of the operands that are known."""
    return {
        "shader.vert": program.vertex,
        "shader.frag": program.fragment,
        "shader.json": _json(_description(program, title, values), indent=1) + "\n",
    }


def module(program: Program, title: str, values: Mapping[str, Array]) -> str:
    description = _json(_description(program, title, values))
    return _template(
        "module.js", vertex=program.vertex, fragment=program.fragment, description=description
    )


def declarations(program: Program) -> str:
    """The module's types, for TypeScript and for editors."""
    inputs, uniforms = (
        " | ".join(map(_json, names)) for names in (program.textures, program.uniforms)
    )
    return _template("module.d.ts", inputs=inputs, uniforms=uniforms or "never")


def page(module: str, program: Program, axis: int, activation: Activation | None) -> str:
    """It holds the module's text, since a page that is opened as a file cannot import one."""
    definition = {
        "shapes": {name: texture.lined_up for name, texture in program.textures.items()},
        "axis": axis,
        "graph": activation.function.graph if activation else [],
        "constants": [*map(_number, activation.values)] if activation else [],
    }
    return _template("demo.html", module=module, definition=_json(definition))
