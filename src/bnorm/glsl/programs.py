"""`program`, which checks a request for a shader and leaves writing it to `backends.gl.shaders`."""

from collections.abc import Mapping
from typing import Any

from bnorm.activations import ActivationLike, resolve
from bnorm.backends.gl import shaders
from bnorm.core import checks

# Its texels still count in 32 bits. WebGL2 guarantees 2048, and most devices have 16384.
MAX_SIZE = 16384
_NORMAL_FLOATS = 2.0**-126, 3.4e38


def program(
    x_shape: tuple[int, ...],
    shapes: Mapping[str, Any],
    *,
    axis: int | tuple[int, ...] = 1,
    activation: ActivationLike = None,
    packed: bool = True,
    eps: float = 1e-5,
) -> shaders.Program:
    """Shaders that do what `bnorm.normalize` does, for these shapes. It needs no GL driver.

    Args:
        shapes: Those of `"mean"`, of `"var"` or `"inv_std"`, and of any of `"weight"`, `"bias"`,
            `"residual"` and `"mask"`. A 1-D parameter lies along `axis`. All else broadcasts
            against x, each on its own.
        activation: Its constants are written into the source.
        packed: Whether a texel holds four values, or one.
        eps: The value in `uniforms`, which you may set otherwise.
    """
    x_shape = checks.integers("x_shape", x_shape)
    if min(x_shape, default=1) < 1:
        raise ValueError(f"x has shape {x_shape}, but a texture cannot be empty")
    axes = checks.channel_axes(axis, x_shape)
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes is a {type(shapes).__name__}, but must map names to shapes")
    own, lined_up = {"x": x_shape}, {"x": x_shape}
    for name, given in shapes.items():
        if name not in shaders.OPERANDS[1:]:
            raise ValueError(f"shapes has {name!r}, but takes {', '.join(shaders.OPERANDS[1:])}")
        if given is None:
            continue
        own[name] = shape = checks.integers(f"the shape of {name}", given)
        if name in ("residual", "mask"):
            lined_up[name] = checks.broadcast_shape(name, shape, x_shape)
        else:
            lined_up[name] = checks.parameter_shape(name, shape, x_shape, axes, broadcast=True)
    if "mean" not in own:
        raise ValueError("the shape of mean is None, but a shader needs it")
    if checks.eps(eps) != 0:
        checks.number("eps, which is a float32 uniform,", eps, *_NORMAL_FLOATS)
    checks.statistics(dict.fromkeys(own), "given", "mean", "var")
    fused, packed = resolve(activation), checks.flag("packed", packed)
    result = shaders.generate(own, lined_up, fused, float(eps), packed)
    if result.output.width > MAX_SIZE:
        raise ValueError(
            f"x has shape {x_shape}, which needs more than {MAX_SIZE} x {MAX_SIZE} texels; "
            "take it in parts"
        )
    return result
