"""What a pass does to one channel and to one element, however a back end walks its tensors."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, Protocol

from bnorm.core import formulas
from bnorm.core.activation import Function
from bnorm.core.derivative import chain
from bnorm.core.dtypes import compute_dtype
from bnorm.core.formulas import Affine, Correction, Moments, Running, Slope, Statistics, Sums
from bnorm.core.graph import replay
from bnorm.core.options import Mode, Options
from bnorm.core.plan import FURTHER, LIMITS, SUMMED_GRADIENTS, Plan
from bnorm.core.term import T, where


class ChannelVectors(Protocol[T]):
    """A back end's access to some channels of a plan's vectors, as float64 terms."""

    def has(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> T: ...

    def write(self, values: Mapping[str, T]) -> None:
        """Stores into the vectors by name. A pass calls this only after its last read."""

    def as_stored(self, name: str, value: T) -> T:
        """`value`, rounded as the vector `name` would store it."""

    def statistics(self, name: str) -> Statistics[T]:
        """Reads the record of that name."""

    def scalar(self, name: str) -> T: ...

    def number(self, value: float) -> T: ...

    def narrow(self, value: T) -> T:
        """Rounds `value` to the nearest finite value of the type of x's arithmetic."""


class Elements(Protocol[T]):
    """A back end's access to some elements of a plan's tensors, in the type of x's arithmetic."""

    def has(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> T: ...

    def store(self, name: str, value: T, *, add: bool = False) -> None:
        """Writes or adds `value` to the tensor `name`. Masked positions get 0."""

    def gate(self) -> T: ...

    def store_gate(self, is_open: T) -> None:
        """Writes the gate's bits. Masked positions are closed."""


class Rule(NamedTuple):
    """Where a forward pass gets its statistics, and how it updates the running ones."""

    mode: Mode
    options: Options

    @staticmethod
    def of(plan: Plan) -> "Rule":
        """The plan's rule. A ghost batch's runs are channels, and leave the update to `joining`."""
        paused = plan.options.paused or plan.layout.runs is not None
        return Rule(plan.mode, plan.options._replace(ghost=None, paused=paused))

    @staticmethod
    def joining(plan: Plan) -> "Rule":
        """The rule of the last stage, which makes one update from all runs of a ghost batch."""
        return Rule(plan.mode, plan.options._replace(ghost=None, renorm=None))


def update(c: ChannelVectors[T], batch: Moments[T], rule: Rule) -> Running[T]:
    """Returns the new running statistics, and writes them unless the rule is paused."""
    new, count = formulas.update(
        Running(c["mean"], c["var"]),
        batch,
        c.scalar("momentum"),
        c["count"] if c.has("count") else None,
        lambda field, value: c.as_stored(Running._fields[field], value),
        rule.options,
    )
    if not rule.options.paused:
        c.write(new._asdict() | ({} if count is None else {"count": count}))
    return new


def statistics(c: ChannelVectors[T], batch: Moments[T] | None, rule: Rule) -> Statistics[T]:
    """Returns what the channels are normalized with, and writes any new running statistics."""

    def read(name: str, absent: float = 0) -> T:
        return c[name] if c.has(name) else c.number(absent)

    mean, mean_low, var = read("mean"), c.number(0), read("var")
    weight, bias = read("weight", absent=1), read("bias")
    if batch is not None and c.has("mean"):
        mean, var = update(c, batch, rule)
    if batch is not None and rule.mode == "batch":
        _, mean, mean_low, var = batch
    inv_std = (
        c["inv_std"]
        if c.has("inv_std")
        else formulas.inverse_std(var, c.scalar("eps"), training=rule.mode != "given")
    )
    return Statistics(mean, mean_low, inv_std, weight, bias)


class SavedChannel(NamedTuple, Generic[T]):
    """What a forward pass leaves of a channel."""

    used: Statistics[T]
    correction: Correction[T] | None

    @staticmethod
    def of(fields: Sequence[T]) -> "SavedChannel[T]":
        own = len(Statistics._fields)
        return SavedChannel(
            Statistics(*fields[:own]), Correction(*fields[own:]) if fields[own:] else None
        )

    @property
    def fields(self) -> list[T]:
        return [*self.used, *(self.correction or ())]


def saved(c: ChannelVectors[T], batch: Moments[T] | None, rule: Rule) -> SavedChannel[T]:
    """Does what `statistics` does, and adds any correction by `renorm`."""
    if batch is None or rule.options.renorm is None:
        return SavedChannel(statistics(c, batch, rule), None)
    old = Running(c["mean"], c["var"])
    by = formulas.correction(old, batch, *map(c.scalar, ("eps", *LIMITS)))
    return SavedChannel(formulas.corrected(statistics(c, batch, rule), by), by)


def further_coefficients(c: ChannelVectors[T]) -> list[T]:
    """What a channel's elements need beyond their norm's: any `Affine` of the residual, and then
    any leak."""
    found: list[T] = []
    if c.has("residual_statistics"):
        found += formulas.affine(c.statistics("residual_statistics"), c.narrow)
    return [*found, c["leak"]] if c.has("leak") else found


class Coefficients(NamedTuple, Generic[T]):
    """What is the same for all elements of a channel, in the type of x's arithmetic."""

    affine: Affine[T]
    further: Sequence[T]
    """These come from `further_coefficients`."""
    constants: Sequence[T]
    """Those of the activation. There are none if a leak stands for them."""
    slope: Slope[T] | None = None


def _with_residual(e: Elements[T], value: T, k: Coefficients[T]) -> T:
    """`value` times any factor, plus any residual."""
    value = value * e["factor"] if e.has("factor") else value
    if not e.has("residual"):
        return value
    if not e.has("residual_statistics"):
        return value + e["residual"]
    own = Affine(*k.further[: len(Affine._fields)])
    return value + formulas.preactivation(formulas.scaled_deviation(e["residual"], own), own, None)


def _preactivation(e: Elements[T], k: Coefficients[T], activates_first: bool) -> tuple[T, T]:
    """Returns `u` and `z`. Both passes form them here, and so land on the same side of a kink."""
    u = formulas.scaled_deviation(e["x"], k.affine)
    z = formulas.preactivation(u, k.affine, None)
    return u, z if activates_first else _with_residual(e, z, k)


def _constants(e: Elements[T], k: Coefficients[T]) -> Sequence[T]:
    return k.further[-1:] if e.has("leak") else k.constants


def output(
    e: Elements[T], k: Coefficients[T], activation: Function | None, activates_first: bool
) -> None:
    _, z = _preactivation(e, k, activates_first)
    if e.has("z"):
        e.store("z", z)
    if e.has("gate"):
        e.store_gate(~(z <= 0))
    y = replay(activation.graph, [z, *_constants(e, k)]) if activation else z
    e.store("y", _with_residual(e, y, k) if activates_first else y)


class Sweep(NamedTuple):
    """One trip of a backward pass over the tensors.

    It forms `g`, the gradient by z, from the tensor `source`. It may then take the `Sums`, store
    `g` in the tensor `g_into`, and write dx.
    """

    source: str
    activation: Function | None
    sums: bool = False
    g_into: str | None = None
    dx: bool = False
    through_statistics: bool = False
    accumulate: frozenset[str] = frozenset()
    activates_first: bool = False

    @property
    def written(self) -> list[str]:
        return [name for name in (self.g_into, self.dx and "dx") if name]

    @property
    def tensors(self) -> list[str]:
        """The tensors that the sweep uses if they are present, beside x and the mask."""
        return [self.source, "gate", *(("residual", "z") if self.activation else ()), *self.written]

    @property
    def further(self) -> list[str]:
        """Likewise those of a region's last norm."""
        return [*FURTHER, *["dleak"] * self.sums] if self.activation else ["factor"]


def _place_for_g(plan: Plan) -> str | None:
    """An output that can carry the gradient by z, unrounded, from one sweep to the next."""
    if plan.activation is None:
        return None
    exact = {compute_dtype(plan.dtypes["x"])}
    if plan.activation.only_selects:  # The gradient by z then fits dy's dtype exactly.
        exact.add(plan.dtypes["dy"])
    name = (
        "dresidual" if "dresidual" in plan.dtypes else "dx" if plan.activation.is_costly else None
    )
    return name if name and plan.dtypes[name] in exact and name not in plan.accumulate else None


def sweeps(plan: Plan, carriers: Sequence[str] = ("dresidual", "dx")) -> list[Sweep]:
    """The sweeps of a backward pass. `carriers` are the outputs that may hold g between two.

    With g in the residual's gradient, the second sweep reads a tensor less. Keeping g in dx costs a
    store instead, which may be cheaper than computing a transcendental derivative again.
    """
    dresidual = "dresidual" if "dresidual" in plan.dtypes else None
    dx = "dx" in plan.dtypes
    from_dy = Sweep("dy", plan.activation, activates_first=plan.activates_first)
    if dx and plan.mode == "batch":
        first, second = from_dy, from_dy._replace(g_into=dresidual)
        if (place := _place_for_g(plan)) and place in carriers:
            first, second = from_dy._replace(g_into=place), Sweep(place, None)
        jobs = [first._replace(sums=True), second._replace(dx=True, through_statistics=True)]
    else:
        sums = plan.part == "reduce" or not plan.dtypes.keys().isdisjoint(SUMMED_GRADIENTS)
        jobs = [from_dy._replace(sums=sums, g_into=dresidual, dx=dx)]
    return [
        job._replace(accumulate=plan.accumulate.intersection(job.written))
        for job in jobs
        if job.sums or job.written
    ]


def gradient(e: Elements[T], job: Sweep, k: Coefficients[T]) -> list[T]:
    """Stores what the sweep writes. Returns `g` and `u`, which the norm's `Sums` take, and then the
    element's share of any gradient by the leak."""
    u, z = _preactivation(e, k, job.activates_first)
    z = e["z"] if e.has("z") else z
    by_result = g = e[job.source]
    if e.has("gate"):
        g = where(e.gate(), g, 0.0)
    if job.activation:
        g = chain(job.activation.graph, [z, *_constants(e, k)], g)
    if job.g_into:
        e.store(job.g_into, g, add=job.g_into in job.accumulate)
    if e.has("factor"):
        g *= e["factor"]
        by_result = by_result * e["factor"] if job.activates_first else by_result
    if job.dx:
        dx = formulas.input_gradient(g, u, k.affine, k.slope)
        e.store("dx", dx, add="dx" in job.accumulate)
    return [g, u, formulas.by_leak(z, by_result)] if job.sums and e.has("dleak") else [g, u]


def parameter_gradients(
    c: ChannelVectors[T], left: SavedChannel[T], sums: Sums[T], by_leak: T | None = None
) -> dict[str, T]:
    scale = c.scalar("scale")
    gradients = formulas.parameter_gradients(left.used, sums, scale, c.narrow, left.correction)
    return gradients if by_leak is None else gradients | {"dleak": by_leak * scale}


def shared_by_runs(c: ChannelVectors[T]) -> tuple[str, ...]:
    """The gradients that the runs of a ghost batch each have a share of."""
    return ("dweight", "dbias", "dleak") if c.has("dleak") else ("dweight", "dbias")


def write_gradients(
    c: ChannelVectors[T], gradients: Mapping[str, T], accumulate: frozenset[str]
) -> None:
    c.write(
        {
            name: value + c[name] if name in accumulate else value
            for name, value in gradients.items()
            if c.has(name)
        }
    )
