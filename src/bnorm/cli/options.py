"""The options that several commands share, the loading of a layer, and one-line errors."""

import functools
import mimetypes
import re
import signal
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from bnorm import activations
from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import CONVENTIONS, conventions, health, loading, saving, statistics
from bnorm.checkpoints.naming import Norms
from bnorm.core import checks
from bnorm.core.dtypes import Shape
from bnorm.utilities.wording import escaped, some_of

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(readable=False, path_type=Path)
# Of a file's layers, this many are named in an error.
SHOWN_NAMES = 5
# The suffixes of the formats for data, models and shaders that Python's own table may lack.
_FORMATS = re.compile(
    r"\.(np[yz]|h5|hdf5?|keras|ckpt|pb|tflite|gguf|msgpack|pkl|pickle|joblib|mat|parquet|arrow|"
    r"feather|zarr|jsonl|ya?ml|toml|ini|md|xlsx|sqlite|db|raw|exr|webp|zst|7z|glsl|frag|vert|ts)"
)


def _with_options(text: str) -> str:
    """Rewords a message of the library's for the command line: "pass eps=" becomes "pass --eps"."""
    return escaped(re.sub(r"(pass| or) (\w+)=(?=\s|$)", r"\1 --\2", text))


def note(*texts: str) -> None:
    for text in texts:
        click.echo(f"note: {_with_options(text)}", err=True)


def one_line_errors(command: Command) -> Command:
    @functools.wraps(command)
    def guarded(*arguments: Any, **options: Any) -> Any:
        # SIGTERM is made to act like Ctrl-C, so that a half-written file is still removed.
        on_main = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, signal.default_int_handler) if on_main else None
        try:
            return command(*arguments, **options)
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            message = f"{place}{error.strerror or error}"
        except (ValueError, TypeError, ImportError, MemoryError) as error:
            message = str(error) or "out of memory"
        finally:
            if before is not None:
                signal.signal(signal.SIGTERM, before)
        raise click.ClickException(_with_options(message))

    return guarded  # type: ignore[return-value]


def integers(text: str) -> tuple[int, ...]:
    """Parses a list such as 2,3,4 or 2x3x4. An empty text gives (), the shape of a scalar."""
    try:
        inside = text.strip("()[] ").removesuffix(",")
        return tuple(map(int, re.split("[,x]", inside))) if inside else ()
    except ValueError:
        raise ValueError(f"{text!r} is not a list of integers such as 1,3,224,224") from None


def axis(text: str) -> int | tuple[int, ...]:
    axes = integers(text)
    return axes[0] if len(axes) == 1 else axes


def channel_axes(given: Any, shape: Shape, source: object) -> tuple[int, ...]:
    try:
        return checks.channel_axes(given, shape)
    except ValueError:
        if len(shape) == 1:
            way_out = "--axis 0 makes each value a channel, and one column needs the shape (n, 1)"
        else:
            way_out = f"--axis takes one or more of 0 to {len(shape) - 1}, in ascending order"
        if not 1 <= len(shape) <= checks.MAX_RANK:
            way_out = f"it must have 1 to {checks.MAX_RANK} axes"
    raise ValueError(f"{source} has shape {shape}, and the axis is {given}; {way_out}")


def activation(text: str) -> activations.Activation:
    """Parses an activation's name, with any constants in brackets, as in `leaky_relu(0.2)`."""
    parsed = re.fullmatch(r"(\w+)(?:\((.*)\))?", re.sub(r"\(\W*tanh\W*\)", "_tanh", text.strip()))
    if parsed is None or (name := parsed[1]) not in activations.BUILT_IN:
        raise ValueError(f"{text!r} is not one of {', '.join(activations.BUILT_IN)}")
    known = activations.BUILT_IN[name]
    constants = [*map(float, parsed[2].split(","))] if parsed[2] else []
    if constants and len(constants) != len(known.values):
        raise ValueError(f"{name} takes {len(known.values)} constants, but has {len(constants)}")
    return getattr(activations, name)(*constants) if constants else known


def _lacks(_: Any, __: Any, texts: tuple[str, ...]) -> dict[str, str] | None:
    """Parses each --lacks. One without a name is for all the layers that no other names."""
    pairs = sorted((text.rpartition("=") for text in texts), key=lambda pair: not pair[1])
    for _, _, kind in pairs:
        if kind not in conventions.LACKS:
            raise click.BadParameter(f"{kind!r} is not one of {', '.join(conventions.LACKS)}")
    return {name if is_named else "*": kind for name, is_named, kind in pairs} or None


FRAMEWORK = click.option(
    "--framework",
    type=click.Choice(list(CONVENTIONS)),
    help="Whose names and defaults the file has.  [default: as its names tell]",
)
LACKS = click.option(
    "--lacks",
    multiple=True,
    callback=_lacks,
    metavar="[NAME=]scale|center",
    help="What a norm with three arrays in a Keras .weights.h5 is without; may be repeated.",
)
LAYER = click.option("--layer", metavar="NAME", help="Which norm, if the file holds several.")
AXIS = click.option(
    "--axis",
    type=axis,
    metavar="A",
    help="The channel axis, or several: 1,2.  [default: 1 or -1, if only one of them fits]",
)
EPS = click.option("--eps", type=float, metavar="E", help="In place of the file's or the default.")
ACTIVATION = click.option(
    "--activation", type=activation, metavar="F", help="Such as relu, gelu or 'leaky_relu(0.2)'."
)


def output(metavar: str, help: str, required: bool = True) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=PATH, metavar=metavar, required=required, help=help)


def check_suffix(output: Path, own: Collection[str], written: str) -> None:
    """Refuses an output whose suffix names a format, but none of its `own`."""
    suffix, known = output.suffix.lower(), mimetypes.MimeTypes()
    tables = known.types_map[True], known.encodings_map, known.suffix_map, saving.KINDS
    if suffix not in own and (_FORMATS.fullmatch(suffix) or any(suffix in t for t in tables)):
        raise ValueError(f"{output} ends in {suffix}, but {written}")


def check_channels(layer: BatchNorm, shape: Shape, source: object) -> tuple[int, ...]:
    """Checks that the shape has the layer's channels, and returns the axes that they lie on.
    `source` is what an error calls the array."""
    axes = channel_axes(layer.axis, shape, source)
    channels = checks.integers("", layer.num_features)
    if tuple(shape[a] for a in axes) != channels:
        raise ValueError(
            f"{source} has shape {shape}, but the layer has {' x '.join(map(str, channels))} "
            f"channels on axis {layer.axis}; --axis chooses another"
        )
    return axes


def _chosen(path: Path, wanted: str | None, norms: Norms) -> str:
    """The name of the layer that --layer means. Without --layer the file must hold only one."""
    if wanted is None and len(norms) == 1:
        return next(iter(norms))
    if wanted is not None and wanted in norms:
        return wanted
    # A user may give a name with some of the wrappers, such as "module.", that it has in the file.
    for name, found in norms.items():
        if wanted and f".{found.name}".endswith(f".{wanted}") and wanted.endswith(name):
            return name
    problem = f"holds {len(norms)} norms" if wanted is None else f"has no norm {wanted!r}"
    names = some_of(map(repr, norms), SHOWN_NAMES)
    raise ValueError(f"{path} {problem}; pass --layer with one of {names}")


def load_layer(
    path: Path,
    name: str | None,
    framework: str | None,
    lacks: Mapping[str, str] | None,
    inputs: Mapping[Any, Shape],
    **given: Any,
) -> tuple[str, BatchNorm, list[str]]:
    """Returns one layer's name, the layer, and the notes to show if the command succeeds. `inputs`
    has the shape that the layer is for, by what an error calls it."""
    choose = functools.partial(_chosen, path, name)
    layers = loading.read(path, framework, given, lacks=lacks, choose=choose, inputs=inputs)
    ((name, layer),) = layers.items()
    faults = health.flags(layer)
    if count := len({*faults["non-finite"], *faults["negative variance"]}):
        fault = "are not finite, or have a negative variance"
        layers.notes.append(f"{count} of the layer's channels {fault}")
    return name, statistics.for_export(layer), layers.notes
