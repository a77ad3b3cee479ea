"""The three primitives behind an operation, and their rules for JAX's transformations.

`forward` is the pass itself. Its derivative is `tangent`, whose transpose is `backward`. Whether
one runs on the kernels is settled when it is lowered, since only then are the devices known. The
kernels have no `tangent`, and no derivative of `backward`: those are always plain operators.

Plain operators take the statistics from x again, where XLA finds that it already has them. So
`backward` is right whichever way its `forward` went.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import checkify  # Its table of rules has no public name.
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bnorm.core.plan import Step
from bnorm.jax import kernels, paths
from bnorm.jax.settings import Operands


class Operation(Protocol):
    """A norm or a region, without its arrays. Its methods see no axes of `vmap`."""

    def results(self, operands: Operands) -> Operands:
        """The shapes and dtypes of the results: "y", then "statistics" for backward, then any that
        pass no gradient."""

    def plain(self, operands: Operands) -> Operands:
        """Computes all results except "statistics" in plain operators."""

    def differentiable(self, operands: Operands) -> Collection[str]:
        """The names of the operands by which y has a derivative."""

    def additive_operand(self, operands: Operands) -> str | None:
        """The name of an operand that is only added to y, or None if there is none."""

    def for_gradients(self) -> "Operation":
        """The same operation, with all in its "statistics" that backward needs."""

    def on_kernels(self, step: Step, operands: Operands, results: Operands) -> kernels.Pass | None:
        """The pass, or None if the kernels do not find all these results."""


class Site(NamedTuple):
    """The static parameter `site` of all three primitives.

    Their arguments start with the same arrays, which `primals` names. `tangent` goes on with the
    statistics and a tangent for each operand in `wrt`, and `backward` with the statistics and dy.
    """

    operation: Operation
    primals: tuple[str, ...]
    wrt: tuple[str, ...] = ()
    mapped: int = 0
    """How many axes `vmap` has put in front of every argument and result."""

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The primals among a primitive's arguments, by name."""
        return dict(zip(self.primals, arguments, strict=False))

    def linear(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The arguments after the statistics, in which the primitive is linear."""
        return arguments[len(self.primals) + 1 :]


def _like(x: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """A type that is on x's mesh, and varies over the same axes of `shard_map`."""
    sharding = x.sharding.update(spec=jax.P(*[None] * len(shape)))
    return x.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)


def _forward_types(site: Site, arguments: Sequence[Any]) -> dict[str, Any]:
    primals = site.named(arguments)
    x, results = primals["x"], site.operation.results(kernels.unmapped(primals, site.mapped))
    return {n: _like(x, x.shape[: site.mapped] + r.shape, r.dtype) for n, r in results.items()}


def _tangent_types(site: Site, arguments: Sequence[Any]) -> dict[str, Any]:
    return {"dy": _forward_types(site, arguments)["y"]}


def _backward_types(site: Site, arguments: Sequence[Any]) -> dict[str, Any]:
    return {f"d{name}": site.named(arguments)[name].update(weak_type=False) for name in site.wrt}


def _plain_forward(site: Site, *arguments: Any) -> list[Any]:
    primals = site.named(arguments)
    y, *others = site.operation.plain(primals).values()
    # Plain operators save no statistics. These bits are NaN, so that it would show if a kernel were
    # ever handed them.
    shape = site.operation.results(primals)["statistics"].shape
    return [y, jnp.full(shape, np.uint32(0xFFFF_FFFF)), *others]


def _output(site: Site, arguments: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """Returns y as a function of the operands in `wrt`, and the values of those operands."""
    primals = site.named(arguments)

    def output(*varied: Any) -> Any:
        return site.operation.plain(primals | dict(zip(site.wrt, varied, strict=True)))["y"]

    return output, [primals[name] for name in site.wrt]


def _plain_tangent(site: Site, *arguments: Any) -> list[Any]:
    return [jax.jvp(*_output(site, arguments), [*site.linear(arguments)])[1]]


def _plain_backward(site: Site, *arguments: Any) -> list[Any]:
    output, values = _output(site, arguments)
    return [*jax.vjp(output, *values)[1](*site.linear(arguments))]


class _Primitive:
    """A primitive, with the rules that are alike for all three."""

    def __init__(
        self,
        name: str,
        step: Step | None,
        types: Callable[[Site, Sequence[Any]], dict[str, Any]],
        in_plain_operators: Callable[..., list[Any]],
    ) -> None:
        self._step, self._types, self._plain = step, types, in_plain_operators
        self.primitive = primitive = Primitive(f"bnorm_{name}")
        primitive.multiple_results = True
        self._compiled = jax.jit(primitive.bind, static_argnames="site")
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(lambda *arguments, site: [*types(site, arguments).values()])
        mlir.register_lowering(primitive, self._lower)
        batching.primitive_batchers[primitive] = self._map
        ad.primitive_jvps[primitive] = self._differentiate
        checkify.error_checks[primitive] = functools.partial(checkify.nan_error_check, primitive)

    def __call__(self, site: Site, *arguments: Any) -> list[Any]:
        """Binds the primitive. Inside `shard_map`, all arguments are first made to vary over the
        same axes."""
        varying = [jax.typeof(a).manual_axis_type.varying for a in arguments]
        every = frozenset().union(*varying)
        alike = [
            a if own == every else jax.lax.pcast(a, tuple(sorted(every - own)), to="varying")
            for a, own in zip(arguments, varying, strict=True)
        ]
        return [*self.primitive.bind(*alike, site=site)]

    def _run_eagerly(self, *arguments: Any, site: Site) -> Any:
        with jax.disable_jit(False):
            return self._compiled(*arguments, site=site)

    def _mapped_plain(self, site: Site) -> Any:
        function = functools.partial(self._plain, site)
        for _ in range(site.mapped):
            function = jax.vmap(function)
        return function

    def _lower(self, context: Any, *values: Any, site: Site) -> Any:
        step, destination = self._step, paths.Destination.of_lowering(context.module_context)
        if step is None or paths.reason_when_lowered(destination):
            return mlir.lower_fun(self._mapped_plain(site))(context, *values)

        def on_kernels(*arguments: Any) -> Any:
            operands = dict(zip((*site.primals, "statistics", "dy"), arguments, strict=False))
            results = self._types(site, context.avals_in)
            types = (kernels.unmapped(named, site.mapped) for named in (operands, results))
            if (decided := site.operation.on_kernels(step, *types)) is None:
                return self._mapped_plain(site)(*arguments)
            return kernels.run(decided, operands, results, site.mapped)

        return mlir.lower_fun(on_kernels)(context, *values)

    def _map(self, arguments: Sequence[Any], axes: Sequence[int | None], *, site: Site) -> Any:
        pairs = [*zip(arguments, axes, strict=True)]
        size = next(a.shape[axis] for a, axis in pairs if axis is not None)
        moved = [
            jnp.broadcast_to(a, (size, *a.shape)) if axis is None else jnp.moveaxis(a, axis, 0)
            for a, axis in pairs
        ]
        results = self(site._replace(mapped=site.mapped + 1), *moved)
        return results, [0] * len(results)

    def _differentiate(self, arguments: Sequence[Any], dots: Sequence[Any], *, site: Site) -> Any:
        moving = [i for i, dot in enumerate(dots) if type(dot) is not ad.Zero]

        def function(*varied: Any) -> Any:
            changed = dict(zip(moving, varied, strict=True))
            return self._mapped_plain(site)(*(changed.get(i, a) for i, a in enumerate(arguments)))

        return jax.jvp(function, [arguments[i] for i in moving], [dots[i] for i in moving])


forward = _Primitive("forward", "forward", _forward_types, _plain_forward)
tangent = _Primitive("tangent", None, _tangent_types, _plain_tangent)
backward = _Primitive("backward", "backward", _backward_types, _plain_backward)


def _zero(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _forward_jvp(arguments: Sequence[Any], tangents: Sequence[Any], *, site: Site) -> Any:
    shown = _forward_types(site, [*map(jax.typeof, arguments)])["statistics"]
    site = site._replace(operation=site.operation.for_gradients())
    y, statistics, *others = forward(site, *arguments)
    # The caller's own equation may have no room for what backward needs, and then never reads it.
    own = statistics if shown.shape == statistics.shape else statistics[..., :0]
    results = [y, own, *others]
    primals = site.named(arguments)
    dots = {
        name: dot
        for name, dot in site.named(tangents).items()
        if type(dot) is not ad.Zero and name in site.operation.differentiable(primals)
    }
    terms = []
    if (added := site.operation.additive_operand(primals)) is not None:
        # Its gradient is dy itself, which backward then need not write again.
        del primals[added]
        terms += [dots.pop(added).astype(y.dtype)] if added in dots else []
    if dots:
        linear = site._replace(primals=tuple(primals), wrt=tuple(dots))
        terms += tangent(linear, *primals.values(), statistics, *dots.values())
    return results, [sum(terms[1:], terms[0]) if terms else _zero(y), *map(_zero, results[1:])]


def _transposing_to(other: _Primitive) -> Callable[..., list[Any]]:
    def transpose(cotangents: Sequence[Any], *arguments: Any, site: Site) -> list[Any]:
        fixed = arguments[: len(site.primals) + 1]
        found = other(site, *fixed, *map(ad.instantiate_zeros, cotangents))
        return [None] * len(fixed) + [
            cotangent if ad.is_undefined_primal(argument) else None
            for argument, cotangent in zip(site.linear(arguments), found, strict=True)
        ]

    return transpose


ad.primitive_jvps[forward.primitive] = _forward_jvp
ad.primitive_transposes[tangent.primitive] = _transposing_to(backward)
ad.primitive_transposes[backward.primitive] = _transposing_to(tangent)


def run(operation: Operation, operands: Operands) -> Operands:
    """Returns what `operation.plain` would, but through the primitives, so that kernels can run."""
    results = forward(Site(operation, tuple(operands)), *operands.values())
    named = zip(operation.results(operands), results, strict=True)
    return {name: result for name, result in named if name != "statistics"}
