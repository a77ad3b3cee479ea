"""`load`, which makes layers of the norms that the readers find, and says what it assumed."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.arrays.layer import BatchNorm
from bnorm.checkpoints import limits, naming, readers, statistics
from bnorm.checkpoints.assumptions import by_layer, check_eps, fitting_axis, with_roles
from bnorm.checkpoints.conventions import (
    BATCHES_TRACKED,
    CONVENTIONS,
    RECORDED,
    ROLES,
    RUNNING_COUNT,
    convention,
)
from bnorm.checkpoints.naming import Norms
from bnorm.core import checks
from bnorm.core.dtypes import FLOAT64, Shape, native_float
from bnorm.utilities.wording import some_of


class CheckpointWarning(UserWarning):
    """A setting was assumed, or something was left out."""


class Checkpoint(dict[str, BatchNorm]):
    """A file's layers by name, in eval mode.

    Attributes:
        frameworks: The convention that each layer's names follow.
        notes: What was assumed or left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.frameworks: dict[str, str] = {}
        self.notes: list[str] = []


def _recorded(text: str | bytes | None) -> Mapping[str, Mapping[str, Any]]:
    """The settings that `save` has recorded, by layer. An archive's comment may hold anything, so
    text that `save` did not write gives {}."""
    try:
        return {name: dict(own) for name, own in limits.parse_json(text or "")["layers"].items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        return {}


def _layer(
    found: naming.FoundNorm, settings: Mapping[str, Any], kind: type[BatchNorm]
) -> BatchNorm:
    arrays, axes = dict(found.arrays), checks.integers("axis", settings["axis"])
    several_axes = len(axes) > 1
    for role in arrays.keys() - {BATCHES_TRACKED}:
        array = arrays[role].astype(native_float(role, arrays[role].dtype))
        # Some files keep their vectors in the shape in which they broadcast against x.
        if array.ndim > len(axes) > 1 and all(-array.ndim <= a < array.ndim for a in axes):
            array = array.reshape([array.shape[a] for a in axes])
        is_vector = not several_axes and array.size in (1, *array.shape)
        arrays[role] = array.ravel() if is_vector else array
    mean, affine = arrays["running_mean"], [arrays[r] for r in ROLES[:2] if r in arrays]
    if not several_axes and mean.ndim != 1:
        raise ValueError(
            f"its mean has shape {mean.shape}; pass axis= with the axes that it lies on, "
            "or with one axis if it is a stack of layers or of replicas"
        )
    for role in arrays.keys() - {BATCHES_TRACKED}:
        checks.same_shape(role, arrays[role].shape, "running_mean", mean.shape)
    layer = kind(mean.shape if several_axes else len(mean), affine=False, **settings)
    layer.weight, layer.bias = (arrays.get(role) for role in ROLES[:2])
    if affine and layer.weight is None:
        layer.weight = np.ones_like(affine[0])
    for role in ROLES[2:]:
        dtype = FLOAT64 if arrays[role].dtype == FLOAT64 else getattr(layer, role).dtype
        setattr(layer, role, arrays[role].astype(dtype))
    if layer.running_count is not None and RUNNING_COUNT in arrays:
        layer.running_count[...] = arrays[RUNNING_COUNT]
    counter = float(arrays[BATCHES_TRACKED].reshape(())) if BATCHES_TRACKED in arrays else 0
    # Casting a whole state_dict to float16 makes a large counter infinite.
    if 0 <= counter < math.inf:
        layer.num_batches_tracked = int(counter)
    return layer.eval()


def _settings(
    found: naming.FoundNorm, known: Mapping[str, Any], notes: list[str], needs_axis: bool
) -> dict[str, Any]:
    """The settings in `known`, completed with the framework's defaults. An eps that is assumed adds
    a note, and so does an axis if `needs_axis`."""
    first, *others = (CONVENTIONS[name] for name in found.frameworks)
    settings = {name: getattr(first, name) for name in ("eps", "axis", "momentum", "unbiased")}
    assumed = [option for option in ("eps", "axis")[: 1 + needs_axis] if option not in known]
    if "axis" in assumed and any(own.axis != first.axis for own in others):
        raise ValueError(
            f"its names fit {' and '.join(found.frameworks)}, which differ in axis; "
            "pass framework= or axis="
        )
    if assumed:
        taken = " and ".join(f"{option}={settings[option]:g}" for option in assumed)
        notes.append(
            f"the file records no {' or '.join(assumed)}: taking {taken}, "
            f"as {found.frameworks[0]} does by default"
        )
    return settings | dict(known)


def _unstacked(found: naming.FoundNorm) -> list[naming.FoundNorm]:
    """Splits a stack of Flax layers into one norm each, and leaves any other norm whole. `scan`,
    `vmap` and `pmap` put their axes in front of a Flax layer's vectors."""
    shape = found.arrays["running_mean"].shape
    if "flax" not in found.frameworks or math.prod(shape[:-1]) <= 1 or shape[-1] == 1:
        return [found]
    limits.check("layers in a stack", math.prod(shape[:-1]), limits.MAX_NAMES)
    if any(array.shape != shape for array in found.arrays.values()):
        return [found]
    return [
        found._replace(
            name="/".join([found.name, *map(str, place)]),
            arrays={role: array[place] for role, array in found.arrays.items()},
        )
        for place in np.ndindex(shape[:-1])
    ]


def _norms_in(
    path: Path, framework: str | None, axis: Any, notes: list[str]
) -> tuple[Norms, Mapping[str, Mapping[str, Any]]]:
    """The file's norms under the names that `load` gives them, and what `save` has recorded."""
    if framework is not None:
        convention(framework)
    norms, contents = readers.read(path, framework, notes)
    if not norms:
        whose = f"{framework}'s names" if framework else "names such as running_mean or moving_mean"
        why = notes[-1] if notes else contents.why_empty or f"no arrays have {whose}"
        raise ValueError(f"{path} holds no batch norm; {why}")
    recorded = _recorded(contents.recorded)
    wrapper = "" if recorded else naming.wrapper_of([n.name for n in norms], contents.holders)
    if isinstance(axis, int):
        norms = [layer for found in norms for layer in _unstacked(found)]
    positions = {name: i for i, name in enumerate(recorded)}
    norms.sort(key=lambda found: positions.get(found.name, 0))
    return {found.name[len(wrapper) :]: found for found in norms}, recorded


def read(
    path: str | os.PathLike[str],
    framework: str | None,
    given: Mapping[str, Any],
    *,
    lacks: Any = None,
    choose: Callable[[Norms], str] | None = None,
    inputs: Mapping[Any, Shape] = {},
    asks: bool = True,
) -> Checkpoint:
    """`load` without its warnings.

    Args:
        given: The caller's settings, with None for one that is left open.
        choose: Picks the only layer to make, and so the only one to ask about.
        inputs: The shapes that the layers are for, from which an unrecorded axis is told.
        asks: False is for a caller that only looks at the values. It gets the default eps, flat
            vectors where the axis is unknown, and no vector whose role is unknown.
    """
    path, result = Path(path), Checkpoint()
    notes = result.notes
    norms, recorded = _norms_in(path, framework, given.get("axis"), notes)
    chosen = {name: norms[name] for name in ([choose(norms)] if choose else norms)}
    named = with_roles(path, norms, chosen, lacks, notes, asks)
    stated = {option: by_layer(option, own, norms) for option, own in given.items()}
    without_eps = {}

    for name, found in named.items():
        own = recorded.get(name, {})
        known = {**found.settings, **{option: own[option] for option in RECORDED if option in own}}
        kind = BatchNorm
        if name not in stated["eps"] and statistics.are_of_a_data_set(found, own):
            kind, known["eps"] = statistics.Standardizer, 0.0
        known |= {option: values[name] for option, values in stated.items() if name in values}
        mean = found.arrays["running_mean"]
        is_vector = mean.size in (1, *mean.shape)
        if "axis" not in known and not asks:
            found = found._replace(arrays={role: a.ravel() for role, a in found.arrays.items()})
        if "axis" not in known and is_vector and (axis := fitting_axis(inputs, mean.size)):
            known["axis"] = axis
            notes.append(f"the file records no axis: taking axis={axis}, which has the channels")
        try:
            result[name] = _layer(found, _settings(found, known, notes, asks), kind)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}, layer {name!r}: {error}") from None
        if asks and "eps" not in known:
            without_eps[name] = result[name]
        said = own.get("framework")
        result.frameworks[name] = str(said) if said in found.frameworks else found.frameworks[0]
    check_eps(path, without_eps, len(without_eps) < len(result))
    in_doubt = {name: own for name, own in named.items() if not (recorded or own.is_complete)}
    for role in ROLES[:2]:
        if bare := [name for name, own in in_doubt.items() if role not in own.arrays]:
            notes.append(f"no {role} was found for {some_of(map(repr, bare), 1)}")
    result.notes = list(dict.fromkeys(notes))
    return result


def load(
    path: str | os.PathLike[str],
    *,
    framework: str | None = None,
    eps: float | Mapping[str, float] | None = None,
    axis: int | tuple[int, ...] | None = None,
    momentum: float | None = None,
    lacks: str | Mapping[str, str] | None = None,
) -> Checkpoint:
    """The batch norms in a file or folder of PyTorch, Keras, Flax, Hugging Face, ONNX or
    TensorFlow.js, or in safetensors or npz. No code from it is run.

    Where neither the file nor the call gives `eps` or `axis`, the framework's default is taken,
    with a `CheckpointWarning`. But if the choice between 1e-5 and 1e-3 would move a channel by more
    than 1%, a `ValueError` asks for `eps`. A file of `bnorm stats` standardizes unless it is given.

    Args:
        framework: One of `CONVENTIONS`. By default the arrays' names tell.
        eps: One value for all layers, or a dict whose keys are their names or patterns with `*`.
        momentum: The weight of the new batch, whatever the framework's own direction.
        lacks: `"scale"` or `"center"`, or a dict as for `eps`. A Keras `.weights.h5` does not say
            which of them a norm with three arrays is without.
    """
    result = read(path, framework, {"eps": eps, "axis": axis, "momentum": momentum}, lacks=lacks)
    for note in result.notes:
        warnings.warn(note, CheckpointWarning, stacklevel=2)
    return result
