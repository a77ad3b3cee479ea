"""A backward pass that can be differentiated again, as a gradient penalty needs.

The first gradients come from the usual kernel, inside a function of their own. Its backward pass is
a few more runs of the same kernels. With `g` the gradient by z, `n` values in a channel, and

    P(t) = t - mean(t) - xhat * mean(t * xhat)

the first gradients are `dx = weight * inv_std * P(g)`, `dweight = sum(g * xhat)`, `dbias = sum(g)`
and `dresidual = g`. With given statistics P changes nothing.

`_second_gradients` differentiates these. It is given `v`, `vw` and `vb`, the gradients by dx,
dweight and dbias. Its other names are means over a channel: `v1` of v, `vx` of v * xhat, `vg` of
v * g, and `g1` and `gx` alike. With `c = vg - v1 * g1 - vx * gx`, the gradients are

    by g:       weight * inv_std * P(v) + vw * xhat + vb, plus the one by dresidual
    by weight:  inv_std * n * c
    by x:       vw * inv_std * P(g) - weight * inv_std**2 * (c * xhat + gx * P(v) + vx * P(g))

The last is computed as a sum of multiples of xhat, 1, g and v. A curved activation adds a backward
pass with its slope in its place.
"""

import functools
import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bnorm.core.activation import CUSTOM
from bnorm.core.derivative import chain
from bnorm.core.formulas import Statistics
from bnorm.core.graph import record
from bnorm.torch import context
from bnorm.torch.dispatch import engine, facts, gates, standard
from bnorm.torch.dispatch.engine import BackwardRequest
from bnorm.torch.options import Act
from bnorm.utilities.cache import REMEMBERED

_INPUTS = ("dy", "dz", "x", "mask", "residual", "z", "gate", "weight", "bias")
_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu", "hardtanh")


class _NoKernelError(Exception):
    """Standard operators have to serve after all."""


def on_standard_operators(
    dy: Tensor, dz: Tensor | None, saved: Any, statistics: Any, eps: float, request: BackwardRequest
) -> list[Any]:
    """The four gradients on PyTorch's operators: slow, but right for any tensors and any order."""
    x, mask, residual, z, gate, weight, bias = saved
    if not context.is_compiling():
        engine.check_storage(dict(zip(_INPUTS, (dy, dz, *saved), strict=True)))
    settings, used = request.settings, torch.as_tensor(statistics, device=dy.device)
    if gate is not None:
        mask = gates.unpack(gate, tuple(dy.shape), request.order, settings.backend)
    exact = standard.backward(dy, dz, (x, mask, residual, z, weight, bias), used, eps, settings)
    shapes = [dy.shape] * 2 + [[dy.shape[axis] for axis in settings.axis]] * 2
    results = zip(exact, shapes, request.dtypes, strict=True)
    return [None if dtype is None else g.reshape(shape).to(dtype) for g, shape, dtype in results]


@functools.lru_cache(REMEMBERED)
def _slope(activation: Act) -> Act:
    """The activation's derivative, as an activation."""
    graph, inputs = activation.resolved().function.graph, 1 + len(activation.constants)
    slope, _ = record(lambda *values: chain(graph, values, values[0] * 0 + 1), inputs)
    return Act(CUSTOM, activation.constants, slope)


class _Norm:
    """Runs the kernels in several ways on the tensors that one forward pass has saved."""

    def __init__(self, dy: Tensor, saved: Any, statistics: Any, request: BackwardRequest) -> None:
        x, self.mask, self._residual, self._z, self._gate, _, _ = saved
        self._x = dy if x is None else x
        self._statistics, self._order, self._settings = statistics, request.order, request.settings
        self.used: Any = Statistics(*torch.as_tensor(statistics, device=dy.device))
        axes = [axis % dy.dim() for axis in self._settings.axis]
        self._kept = [size if axis in axes else 1 for axis, size in enumerate(dy.shape)]
        self.size: Any = dy.numel() // math.prod(self._kept)
        if self.mask is not None:
            self.size = (self.mask.sum() * (self.size // self.mask.numel())).clamp(min=1)

    def _like_statistics(self, fields: Any) -> Any:
        stacked = torch.stack(fields)
        return stacked if isinstance(self._statistics, Tensor) else stacked.numpy()

    def _backward(self, inputs: tuple[Any, ...], dtypes: tuple[Any, ...], **changes: Any) -> Any:
        request = engine.request(dtypes, self._order, self._settings._replace(**changes))
        if (results := engine.backward(inputs, request)) is None:
            raise _NoKernelError
        return results

    def through(self, t: Tensor, activation: Act | None, dtypes: tuple[Any, ...]) -> Any:
        """The gradients that `t` gives as dy, with that activation in place of the norm's."""
        inputs = self._x, self.mask, self._residual, self._z, self._gate, t, self._statistics
        return self._backward(inputs, dtypes, activation=activation)

    def without_activation(self, t: Tensor, dtypes: tuple[Any, ...]) -> Any:
        inputs = self._x, self.mask, None, None, None, t, self._statistics
        return self._backward(inputs, dtypes, activation=None)

    def sum_of_products(self, a: Tensor, b: Tensor) -> Any:
        """Each channel's sum of `a * b`, found as the weight's gradient in an identity norm."""
        zeros = torch.zeros_like(self.used.mean)
        identity = self._like_statistics([zeros, zeros, zeros + 1, zeros + 1, zeros])
        inputs = a, self.mask, None, None, None, b, identity
        dtypes = None, None, torch.float64, None
        return self._backward(inputs, dtypes, activation=None)[2].flatten()

    def scaled(self, weight: Tensor, bias: Tensor, added: Tensor | None) -> Tensor:
        """Compute `xhat * weight + bias + added` with the forward kernel."""
        statistics = self._like_statistics(self.used._replace(weight=weight, bias=bias))
        dtype = self._x.dtype if added is None else added.dtype
        request = engine.request((dtype,), self._order, self._settings._replace(activation=None))
        return engine.output((self._x, self.mask, added, statistics), request)

    def lined_up(self, vector: Tensor, like: Tensor) -> Tensor:
        return vector.to(torch.promote_types(like.dtype, torch.float32)).view(self._kept)


def _plus(total: Any, more: Any) -> Any:
    return more if total is None else total if more is None else total + more


def _second_gradients(inputs: Any, rest: Any, given: Any, needed: Any) -> list[Any]:
    """The gradients by the inputs of `_Gradients`, from those `given` by its four results."""
    dy, dz, *saved = inputs
    statistics, _, request = rest
    x, _, residual, z, gate, _, _ = saved
    v, by_residual, by_weight, by_bias = given
    needs_dy, needs_dz, needs_x, _, needs_residual, needs_z, _, needs_weight, needs_bias = needed
    norm, wide = _Norm(dy, saved, statistics, request), torch.float64
    activation, is_batch = request.settings.activation, request.settings.mode == "batch"
    n, inv_std, zeros = norm.size, norm.used.inv_std, torch.zeros_like(norm.used.mean)
    vw, vb = (zeros if t is None else t.flatten().to(wide) for t in (by_weight, by_bias))

    by_g, vx, v1, vg = by_residual, zeros, zeros, zeros
    if v is not None:
        sums = wide if is_batch else None
        projected, _, *totals = norm.without_activation(v, (dy.dtype, None, sums, sums))
        by_g = _plus(projected, by_g)
        vx, v1 = (t.flatten() / n for t in totals) if is_batch else (zeros, zeros)
    if by_weight is not None or by_bias is not None:
        by_g = norm.scaled(vw, vb, by_g).to(dy.dtype)
    if norm.mask is not None:
        by_g = torch.where(norm.mask, by_g, 0)

    to_x = to_weight = to_bias = to_residual = to_z = None
    if needs_x or needs_weight:
        is_direct = activation is None and gate is None and norm.mask is None
        dtypes = None, None if is_direct else dy.dtype, wide, wide
        _, g, *totals = norm.through(dy, activation, dtypes)
        g = dy if is_direct else g
        if dz is not None:
            g = g + dz
            totals = norm.without_activation(g, (None, None, wide, wide))[2:]
        gx, g1 = (t.flatten() / n for t in totals) if is_batch else (zeros, zeros)
        if v is not None:
            vg = norm.sum_of_products(v, g) / n
            to_weight = inv_std * n * (vg - v1 * g1 - vx * gx)
        if needs_x and (is_batch or by_weight is not None):
            gain, direct = norm.used.weight * inv_std * inv_std * is_batch, vw * inv_std
            tilt = -gain * (vg - v1 * g1 - 3 * vx * gx) - direct * gx
            to_x = norm.scaled(tilt, gain * (gx * v1 + vx * g1) - direct * g1, None)
            to_x.addcmul_(g, norm.lined_up(direct - gain * vx, g))
            if v is not None and is_batch:
                to_x.addcmul_(v, norm.lined_up(-gain * gx, v))
            to_x = to_x if norm.mask is None else torch.where(norm.mask, to_x, 0)
        del g

    if activation is not None and activation.name not in _PIECEWISE_LINEAR:
        wanted: tuple[torch.dtype | None, ...]
        if z is not None:
            wanted = None, z.dtype if needs_z else None, None, None
        else:
            wanted = (
                x.dtype if needs_x else None,
                residual.dtype if needs_residual else None,
                *(wide if need else None for need in (needs_weight, needs_bias)),
            )
        more_x, more, more_weight, to_bias = norm.through(by_g * dy, _slope(activation), wanted)
        to_residual, to_z = (more, None) if z is None else (None, more)
        to_x = _plus(to_x, more_x)
        to_weight = _plus(to_weight, None if more_weight is None else more_weight.flatten())

    to_dy = by_g if needs_dy else None
    if needs_dy and (activation is not None or gate is not None):
        to_dy = norm.through(by_g, activation, (None, dy.dtype, None, None))[1]
    to_dz = by_g if needs_dz else None
    results = to_dy, to_dz, to_x, None, to_residual, to_z, None, to_weight, to_bias
    return [
        t.view(like.shape).to(like.dtype) if need and t is not None else None
        for t, like, need in zip(results, inputs, needed, strict=True)
    ]


def _by_autograd(inputs: Any, rest: Any, given: Any, needed: Any) -> list[Any]:
    """As `_second_gradients`, in a form that can be differentiated further, or batched."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Some inputs depend on others. Views of them have no paths but those that are made here.
        views = [t.view_as(t) if need else t for t, need in zip(inputs, needed, strict=True)]
        dy, dz, *saved = views
        pairs = zip(on_standard_operators(dy, dz, saved, *rest), given, strict=True)
        used = [(first, v) for first, v in pairs if v is not None and first.requires_grad]
    if not used:
        return [None] * len(inputs)
    wanted = [t for t, need in zip(views, needed, strict=True) if need]
    outputs, gradients = zip(*used, strict=True)
    found = iter(
        torch.autograd.grad(outputs, wanted, gradients, create_graph=is_recorded, allow_unused=True)
    )
    return [next(found) if need else None for need in needed]


class _Gradients(torch.autograd.Function):
    """The backward pass as a function that autograd can differentiate.

    It takes a tuple of the statistics, eps and the request, then dy, dz and the saved tensors.
    """

    @staticmethod
    def forward(ctx: Any, rest: Any, dy: Tensor, dz: Tensor | None, *saved: Any) -> Any:
        statistics, _, request = ctx.rest = rest
        ctx.save_for_backward(dy, dz, *saved)
        ctx.set_materialize_grads(False)
        norm, activation = _Norm(dy, saved, statistics, request), request.settings.activation
        if dz is None:
            return tuple(norm.through(dy, activation, request.dtypes))
        g = norm.through(dy, activation, (None, dy.dtype, None, None))[1].add_(dz)
        return tuple(norm.without_activation(g, request.dtypes))

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if all(v is None for v in given):
            return None, *[None] * len(inputs)
        if not torch.is_grad_enabled() and context.is_eager() and facts.read(*given) is not None:
            with suppress(_NoKernelError):
                return None, *_second_gradients(inputs, ctx.rest, given, needed)
        return None, *_by_autograd(inputs, ctx.rest, given, needed)


def _of_instances(
    dy: Tensor, dz: Tensor | None, saved: Any, statistics: Any, eps: float, request: BackwardRequest
) -> list[Any] | None:
    """`gradients` for an instance norm, as a plain norm whose samples are channels too.

    The samples share the parameters, so the parameters' gradients are summed over them.
    """
    *tensors, weight, bias = saved
    settings = request.settings.with_options(ghost=None)
    axes = 0, *(axis % dy.dim() for axis in settings.axis)
    shape = [dy.shape[axis] for axis in axes]
    shared = (p if p is None else p.reshape(shape[1:]).expand(shape) for p in (weight, bias))
    dtypes = *request.dtypes[:2], *(dtype and torch.float64 for dtype in request.dtypes[2:])
    plain = engine.request(dtypes, request.order, settings._replace(axis=axes))
    if (found := gradients(dy, dz, (*tensors, *shared), statistics, eps, plain)) is None:
        return None
    sums = zip(found[2:], request.dtypes[2:], strict=True)
    return [*found[:2], *(dtype and gradient.sum(0).to(dtype) for gradient, dtype in sums)]


def gradients(
    dy: Tensor, dz: Tensor | None, saved: Any, statistics: Any, eps: float, request: BackwardRequest
) -> list[Any] | None:
    """Differentiable gradients by x, residual, weight and bias, or None if no kernel can serve."""
    if request.settings.ranks > 1 or not context.is_eager() or facts.read(dy, dz, *saved) is None:
        return None
    ghost, renorm = request.settings.in_effect.ghost, request.settings.in_effect.renorm
    _, mask, *_ = saved
    if ghost == 1 and renorm is None and mask is None:
        return _of_instances(dy, dz, saved, statistics, eps, request)
    if ghost is not None or renorm is not None:
        return None
    try:
        return [*_Gradients.apply((statistics, eps, request), dy, dz, *saved)]  # type: ignore[no-untyped-call]
    except _NoKernelError:
        return None
