"""`bnorm shader`, which writes a GLSL program for one shape as files. `bnorm.glsl` generates it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np

from bnorm import glsl
from bnorm.activations import Activation
from bnorm.arrays.layer import BatchNorm
from bnorm.backends.gl.coefficients import float32_parameters
from bnorm.checkpoints import assumptions
from bnorm.cli import by_channel, options
from bnorm.core.dtypes import FLOAT32, Array, Shape
from bnorm.glsl import export
from bnorm.utilities.files import replacing
from bnorm.utilities.wording import escaped


def _values(layer: BatchNorm) -> dict[str, Array]:
    """The layer's vectors as the shader is to get them, by the names of its operands."""
    own = {"mean": layer.running_mean, "var": layer.running_var}
    own |= {"weight": layer.weight, "bias": layer.bias}
    values = {name: array for name, array in own.items() if array is not None}
    mean = values["mean"]
    with np.errstate(all="ignore"):
        if not np.array_equal(mean.astype(FLOAT32), mean, equal_nan=True):
            # The bias takes what float32 loses of the mean.
            _, near = float32_parameters(values | {"eps": layer.eps}, mean.size)
            values["bias"] = near["bias"].reshape(mean.shape)
    return values


def _apply_operand_options(
    shapes: dict[str, Any], operands: tuple[str, ...], x_shape: Shape
) -> None:
    """Adds, reshapes or drops entries of `shapes` in place, as each --operand says."""
    for operand in operands:
        name, has_shape, text = operand.partition("=")
        if not has_shape:
            shapes[name] = x_shape if name in ("residual", "mask") else shapes["mean"]
        else:
            shapes[name] = None if text == "none" else options.integers(text)
        if name == "inv_std":
            shapes["var"] = None


@click.command()
@click.option(
    "--shape", type=options.integers, metavar="SHAPE", required=True, help="Of x: 1,224,224,3."
)
@click.option("--params", type=options.PATH, metavar="FILE", help="Take a layer, with its values.")
@options.LAYER
@options.FRAMEWORK
@options.LACKS
@options.AXIS
@options.EPS
@options.ACTIVATION
@click.option(
    "--operand",
    "operands",
    multiple=True,
    metavar="NAME[=SHAPE|none]",
    help="Add, reshape or drop mean, var, inv_std, weight, bias, residual or mask; may be repeated."
    "  [default: mean, var, weight and bias, one value a channel]",
)
@click.option("--packed/--unpacked", default=True, help="Four values to a texel, or one.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["source", "module"]),
    default="source",
    show_default=True,
    help="GLSL with a JSON description, or an ES module with its types and a demo page.",
)
@options.output("FOLDER", "It is made if need be.")
@options.one_line_errors
def shader(
    shape: Shape,
    params: Path | None,
    layer: str | None,
    framework: str | None,
    lacks: dict[str, str] | None,
    axis: int | tuple[int, ...] | None,
    eps: float | None,
    activation: Activation | None,
    operands: tuple[str, ...],
    packed: bool,
    form: str,
    output: Path,
) -> None:
    """Write a GLSL ES 3.00 program that normalizes tensors of one shape."""
    if not output.is_dir():
        options.check_suffix(output, [], "-o names the folder for the shader's files")
    name, values = "Batch norm", {}
    notes: list[str] = []
    if params is not None:
        found, norm, notes = options.load_layer(
            params, layer, framework, lacks, {"x": shape}, eps=eps, axis=axis
        )
        options.check_channels(norm, shape, "x")
        notes += by_channel.notes_on_eps(norm, "apply --standardize")
        name, values, axis, eps = found or name, _values(norm), norm.axis, norm.eps
    elif (layer, framework, lacks) != (None, None, None):
        raise ValueError("--layer, --framework and --lacks need --params")
    if axis is None:
        axis = assumptions.fitting_axis({"x": shape}) or 1
    eps = 1e-5 if eps is None else eps
    axes = options.channel_axes(axis, shape, "--shape")
    usual = dict.fromkeys(("mean", "var", "weight", "bias"), tuple(shape[a] for a in axes))
    shapes = {name: array.shape for name, array in values.items()} or usual
    _apply_operand_options(shapes, operands, shape)
    for operand, array in values.items():
        if shapes[operand] != array.shape:
            raise ValueError(f"--operand changes {operand}, which comes from {params}")

    program = glsl.program(shape, shapes, axis=axis, activation=activation, packed=packed, eps=eps)
    title = f"{name}{f' + {activation!r}' * bool(activation)} on {shape}"
    if form == "source":
        files = export.sources(program, title, values)
    else:
        module = export.module(program, title, values)
        files = {
            "shader.js": module,
            "shader.d.ts": export.declarations(program),
            "demo.html": export.page(module, program, axes[-1], activation),
        }
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for file, text in files.items():
            stack.enter_context(replacing(output / file)).write_text(text, encoding="utf-8")
    options.note(*notes)
    for file in files:
        click.echo(escaped(output / file))
