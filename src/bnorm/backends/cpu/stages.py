"""Which kernels carry out a plan."""

from collections.abc import Callable, Hashable, Iterable

from bnorm.backends.cpu.kernels import Kernel, backward, forward, moments
from bnorm.backends.cpu.kernels.frame import Signature
from bnorm.core.dtypes import FLOAT32, compute_dtype
from bnorm.core.plan import PARAMETER_GRADIENTS, PARAMETERS, Plan

# Float32 runs need a pivot from a sample, which pays from about this many values per channel and
# in all. Below that, and for `moments`, sums are float64 from the start.
FLOAT32_RUNS_FROM_VALUES = 128
FLOAT32_RUNS_FROM_ELEMENTS = 1 << 16

# These pass dy or 0, so the gradient by z fits dy's dtype exactly.
_GATES = ("relu", "relu6", "hardtanh")
# A derivative with one of these costs more than storing the result and loading it again.
_COSTLY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf")


def uses_float32_runs(plan: Plan) -> bool:
    values = plan.layout.row_count * plan.layout.inner
    return (
        plan.step == "forward"
        and compute_dtype(plan.dtypes["x"]) == FLOAT32
        and values >= FLOAT32_RUNS_FROM_VALUES
        and values * plan.layout.channels >= FLOAT32_RUNS_FROM_ELEMENTS
    )


def _signature(plan: Plan, operands: Iterable[str | None]) -> Signature:
    used = {"x", *operands}
    return Signature(plan.step, tuple(sorted(i for i in plan.dtypes.items() if i[0] in used)))


def _per_tile(
    plan: Plan, stage: Callable[..., None], tensors: Iterable[str | None], *options: Hashable
) -> Kernel:
    signature = _signature(plan, ["mask", *tensors])._replace(
        family=plan.layout.family,
        mask_per_row="mask" in plan.dtypes and plan.layout.mask_per_row,
    )
    return Kernel(stage, signature, options)


def _forward(plan: Plan) -> list[Kernel]:
    reduce = _per_tile(plan, moments.reduce, [], uses_float32_runs(plan))
    if plan.step == "moments":
        return [reduce, Kernel(moments.finish, _signature(plan, []))]
    options = (plan.mode, plan.unbiased, plan.skip_nonfinite)
    finish = Kernel(forward.finish, _signature(plan, [*PARAMETERS, "count"]), options)
    apply = _per_tile(plan, forward.apply, ["residual", "y"], plan.activation)
    return [finish, apply] if plan.mode == "given" else [reduce, finish, apply]


def _place_for_g(plan: Plan) -> str | None:
    """An output that can carry the gradient by z, unrounded, from the first pass to the second."""
    if plan.activation is None:
        return None
    exact = {compute_dtype(plan.dtypes["x"])}
    if plan.activation.name in _GATES:
        exact.add(plan.dtypes["dy"])
    costly = any(node.op in _COSTLY for node in plan.activation.graph)
    name = "dresidual" if "dresidual" in plan.dtypes else "dx" if costly else None
    return name if name and plan.dtypes[name] in exact and name not in plan.accumulate else None


def _backward(plan: Plan) -> list[Kernel]:
    def sweep(job: backward.Pass) -> Kernel:
        written = [job.g_into, "dx" if job.dx else None]
        job = job._replace(accumulate=plan.accumulate.intersection(written))
        residual = "residual" if job.activation else None
        return _per_tile(plan, backward.gradient, [job.source, residual, *written], job)

    dresidual = "dresidual" if "dresidual" in plan.dtypes else None
    dx = "dx" in plan.dtypes
    two_passes = dx and plan.mode == "batch"
    options = (two_passes, plan.accumulate.intersection(PARAMETER_GRADIENTS))
    finish = Kernel(backward.finish, _signature(plan, PARAMETER_GRADIENTS), options)
    from_dy = backward.Pass("dy", plan.activation)

    if not two_passes:
        sums = any(name in plan.dtypes for name in PARAMETER_GRADIENTS)
        only = sweep(from_dy._replace(sums=sums, g_into=dresidual, dx=dx))
        return [only, finish] if sums else [only]
    if place := _place_for_g(plan):
        first = from_dy._replace(g_into=place, g_is_read_again=True)
        second = backward.Pass(place, None)
    else:
        first, second = from_dy, from_dy._replace(g_into=dresidual)
    return [
        sweep(first._replace(sums=True)),
        finish,
        sweep(second._replace(dx=True, through_statistics=True)),
    ]


def kernels(plan: Plan) -> list[Kernel]:
    """In order. Those with a family run on each tile, the others on each slab."""
    return _backward(plan) if plan.step == "backward" else _forward(plan)
