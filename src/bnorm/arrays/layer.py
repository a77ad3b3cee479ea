"""The layer `BatchNorm`, which holds parameters and statistics and passes them to the functions."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from bnorm import backends
from bnorm.activations import ActivationLike, resolve
from bnorm.arrays.backward import Gradients, backward
from bnorm.arrays.convert import as_array
from bnorm.arrays.forward import Axis, forward, normalize
from bnorm.arrays.saved import Saved
from bnorm.core import checks, options, region
from bnorm.core.dtypes import FLOAT64, Array, Shape, compute_dtype, is_float, named, native_float
from bnorm.core.plan import RUNNING

_ARRAYS = ("weight", "bias", "running_mean", "running_var", "running_count")
_COUNTER = "num_batches_tracked"
# These map the name of an operand to the layer's attribute that holds it.
_AFFINE = {"weight": "weight", "bias": "bias"}


class BatchNorm:
    """A batch-norm layer on NumPy arrays. It starts in training mode.

    Args:
        num_features: The number of channels, or their shape if `axis` is a tuple.
        momentum: None keeps the cumulative mean of all batches.
        affine: Whether the layer has `weight` and `bias`.
        bias: False leaves out the bias alone.
        track_running_stats: If False, the layer uses the batch's statistics in both modes.
        online: The layer keeps float64 statistics and `running_count`, so that its initial values
            leave no trace.
        dtype: The dtype of weight and bias. The running statistics are never narrower than float32.

    The other options are those of `bnorm.forward`.
    """

    _skipped: Any = 0
    """Without a `running_count`, how many batches each channel has skipped as not finite."""

    @options.as_keywords
    def __init__(
        self,
        num_features: int | tuple[int, ...],
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        bias: bool = True,
        track_running_stats: bool = True,
        axis: Axis = 1,
        activation: ActivationLike = None,
        dtype: Any = np.float32,
        backend: str | None = None,
        **keywords: Any,
    ) -> None:
        shape = checks.integers("num_features", num_features)
        if min(shape, default=0) < 1 or len(shape) != len(checks.integers("axis", axis)):
            raise ValueError(
                f"num_features is {num_features}, but axis={axis} needs one positive size each"
            )
        dtype = native_float("the layer", named(np.float64 if dtype is None else dtype))
        affine, bias = checks.flag("affine", affine), checks.flag("bias", bias)
        tracks = checks.flag("track_running_stats", track_running_stats)
        chosen = options.checked(keywords, "BatchNorm")
        vars(self).update(chosen.as_attributes())
        self.num_features = num_features
        self.eps = checks.eps(eps)
        self.momentum = None if momentum is None else checks.momentum(momentum)
        self.axis = axis
        self.activation = resolve(activation)
        self.backend = backends.check(backend)
        self.training = True
        self._checked_shape: tuple[int, ...] | None = None

        counts = chosen.keeps_count(tracks, momentum, keywords)
        wide = FLOAT64 if chosen.online else compute_dtype(dtype)
        self.weight: Array | None = np.ones(shape, dtype) if affine else None
        self.bias: Array | None = np.zeros(shape, dtype) if affine and bias else None
        self.running_mean: Array | None = np.zeros(shape, wide) if tracks else None
        self.running_var: Array | None = np.ones(shape, wide) if tracks else None
        self.running_count: Array | None = np.zeros(shape, FLOAT64) if counts else None
        self.num_batches_tracked = 0

    def train(self, mode: bool = True) -> Self:
        """Normalize with each batch's statistics, and update the running ones."""
        self.training = checks.flag("mode", mode)
        return self

    def eval(self) -> Self:
        """Normalize with the running statistics, and leave them alone."""
        return self.train(False)

    def __call__(self, x: Any, *, residual: Any = None, mask: Any = None, out: Any = None) -> Array:
        """Returns only the output. With running statistics in eval mode, `out` may be `x`."""
        if self.training or self.running_mean is None:
            return self.forward(x, residual=residual, mask=mask, out=out)[0]
        return normalize(
            self._checked(x),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            axis=self.axis,
            eps=self.eps,
            activation=self.activation,
            residual=residual,
            mask=mask,
            out=out,
            backend=self.backend,
        )

    def forward(
        self,
        x: Any,
        *,
        residual: Any = None,
        mask: Any = None,
        out: Any = None,
        saved: Saved | None = None,
    ) -> tuple[Array, Saved]:
        """The output, and what `backward` needs."""
        tracks, count = self.running_mean is not None, self._count()
        y, saved = forward(
            self._checked(x),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            training=self.training or not tracks,
            axis=self.axis,
            momentum=self.momentum or 0.0,
            eps=self.eps,
            activation=self.activation,
            residual=residual,
            mask=mask,
            running_count=count,
            out=out,
            saved=saved,
            backend=self.backend,
            **options.of_layer(self),
        )
        arranged = saved._setup.arranged
        updates = tracks and arranged.mode != "given" and all(arranged.shape)
        if updates and (mask is None or as_array("mask", mask).any()):
            self._note_batch(count)
        return y, saved

    def backward(self, dy: Any, saved: Saved, **keywords: Any) -> Gradients:
        """The gradients of a `forward` pass, as `bnorm.backward` computes them."""
        return backward(dy, saved, **keywords)

    def _count(self) -> Array | None:
        """The `running_count` for a call. For a cumulative mean, each channel has its own."""
        if self.running_count is not None or self.momentum is not None or self.running_mean is None:
            return self.running_count
        taken = self.num_batches_tracked - self._skipped
        count: Array = np.maximum(taken, np.zeros(np.shape(self.running_mean)))
        return count

    def _note_batch(self, count: Array | None) -> None:
        """Counts a batch. `count` is what the call has made of `_count`."""
        self.num_batches_tracked += 1
        if self.running_count is None and count is not None:
            self._skipped = self.num_batches_tracked - count

    def _checked(self, x: Any) -> Array:
        array = as_array("x", x)
        if array.shape != self._checked_shape:
            axes = checks.channel_axes(self.axis, array.shape)
            shape = checks.integers("num_features", self.num_features)
            checks.parameter_shape("num_features", shape, array.shape, axes, broadcast=False)
            self._checked_shape = array.shape
        return array

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and statistics, under PyTorch's names."""
        state = {n: np.array(a) for n in _ARRAYS if (a := getattr(self, n)) is not None}
        if self.running_mean is not None:
            state[_COUNTER] = np.array(self.num_batches_tracked, np.int64)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy `state` into the layer: all of it, or on an error none. The counter is optional."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state is a {type(state).__name__}, but must map names to arrays")
        own = self.state_dict()
        missing, unknown = own.keys() - state.keys() - {_COUNTER}, state.keys() - own.keys()
        if missing or unknown:
            raise ValueError(f"state has the keys {list(state)}, but the layer has {list(own)}")
        for name, value in state.items():
            array = as_array(name, value)
            native_float(name, array.dtype)
            checks.same_shape(name, array.shape, f"the layer's {name}", own[name].shape)
            own[name][...] = array
        self.num_batches_tracked = int(checks.number(_COUNTER, own.pop(_COUNTER, 0), low=0))
        self._skipped = 0
        for name, array in own.items():
            getattr(self, name)[...] = array

    def __repr__(self) -> str:
        shown = f"{self.num_features}, axis={self.axis}, eps={self.eps}, momentum={self.momentum}"
        shown += f", activation={self.activation!r}" if self.activation else ""
        changed = options.Options.of(self).changed()
        return f"BatchNorm({shown}{''.join(f', {n}={v!r}' for n, v in changed.items())})"


class StagedLayer:
    """A layer's checked operands for a region, which works on copies until `commit`."""

    def __init__(self, layer: BatchNorm, shape: Shape, name: str) -> None:
        """`shape` is that of the layer's input, and `name` is what errors call the layer."""
        self._layer, tracks = layer, layer.running_mean is not None
        chosen = options.checked(options.of_layer(layer), "BatchNorm")
        axes = checks.channel_axes(layer.axis, shape)
        self.mode = chosen.mode_for(layer.training or not tracks, shape, axes)
        self.options = chosen.in_effect(self.mode, tracks)
        if option := region.refused_option(self.options):
            raise ValueError(
                f"{name} has {option}, which a region cannot train with; call it apart"
            )
        self._updated = RUNNING if self.mode != "given" else {}
        if self.mode == "batch":
            checks.enough_to_train(shape, axes)
        self.operands: dict[str, Any] = {}
        for operand, attribute in (_AFFINE | RUNNING).items():
            value = layer._count() if operand == "count" else getattr(layer, attribute)
            if value is None or (operand, self.mode) == ("count", "given"):
                continue
            label, is_written = f"{name}.{attribute}", operand in self._updated
            array = as_array(label, value, written=is_written)
            checks.parameter_shape(label, array.shape, shape, axes, broadcast=False)
            if is_written and not (array.flags.writeable and is_float(array.dtype)):
                raise ValueError(f"{label} is updated, and so must be a writable array of floats")
            self.operands[operand] = np.array(array, native_float(label, array.dtype), order="C")
        checks.statistics({n: array.dtype for n, array in self.operands.items()}, self.mode)
        activation = resolve(layer.activation)
        self.function = None if activation is None else activation.function
        self.operands |= {
            "constants": activation and activation.constants,
            "eps": checks.eps(layer.eps),
            "momentum": checks.momentum(layer.momentum or 0.0),
        }

    def commit(self) -> None:
        """Copies any updated running statistics back into the layer, and counts the batch."""
        layer, updated = self._layer, self._updated.keys() & self.operands.keys()
        for operand in updated:
            if (own := getattr(layer, attribute := self._updated[operand])) is not None:
                as_array(attribute, own, written=True)[...] = self.operands[operand]
        if "mean" in updated:
            layer._note_batch(self.operands.get("count"))
