"""A region made ready to run: a list of jobs, and where the values lie that pass between them.

A link with a convolution is one job. A norm that has no convolution on one side does that side's
share as a lone norm would: the first finds its moments and finishes dx, and the last writes y and
takes its sums.
"""

import functools
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from bnorm.backends.cpu import pointwise, stencil
from bnorm.backends.cpu.links import frame, program
from bnorm.backends.cpu.links.program import LinkPlan, Lying
from bnorm.backends.cpu.program import CpuProgram, Job, whole_lines
from bnorm.backends.cpu.runtime import job
from bnorm.backends.cpu.runtime.job import FIRST_OPERAND, FIXED, SCRATCH, Origin
from bnorm.backends.vector import CACHE_LINE
from bnorm.core import sizes
from bnorm.core.dtypes import FLOAT64, DType
from bnorm.core.formulas import Moments, Sums
from bnorm.core.plan import Host, Part, Runner
from bnorm.core.region import (
    CONVOLUTION_INPUTS,
    NORM_INPUTS,
    NORM_VECTORS,
    PARAMETERS,
    Link,
    Region,
)

_KINDS = {"depthwise": stencil.work_of, "pointwise": pointwise.work_of}
_SCALARS = ("constants", "eps", "momentum")
_UNSCALED = Origin(FIXED, struct.unpack("q", struct.pack("d", 1.0))[0])


class _Operand(NamedTuple):
    origin: Origin
    dtype: DType = FLOAT64


_Operands = dict[str, _Operand]


class _Jobs:
    """The list of jobs while it is being made, with the memory that they share."""

    def __init__(self, region: Region, allowed: int, are_lent: bool) -> None:
        self.region, self.shapes, self._threads = region, region.shapes, (allowed, are_lent)
        self._positions = {name: i for i, name in enumerate(region.operands)}
        self._jobs: list[tuple[Job, list[Origin]]] = []
        self._scratch_bytes = 0
        self._kept = self.given("kept").origin
        if not region.keeps:
            self._kept = self.reserve(region.statistics_offsets[-1]).origin
        # A tensor that is not kept is needed by two links only, so two places serve all in turn.
        inner = [*map(region.padded_bytes, self.shapes[1:-1])]
        self._kept_inputs = [region.statistics_offsets[-1]]
        for size in inner:
            self._kept_inputs.append(self._kept_inputs[-1] + size)
        self._passing: list[_Operand] = []
        if region.step == "backward" or not region.keeps:
            largest = (functools.reduce(sizes.maximum, inner[i::2], 0) for i in range(2))
            self._passing = [self.reserve(size, region.dtypes["x"]) for size in largest]

    def given(self, name: str) -> _Operand:
        if name.startswith("statistics"):
            offsets = self.region.statistics_offsets
            return self._in_kept(offsets[int(name.removeprefix("statistics"))])
        return _Operand(Origin(FIRST_OPERAND + self._positions[name]), self.region.dtype_of(name))

    def of_last_norm(self, number: int) -> _Operands:
        named = self.region.operands_of_norm(number)
        own = {name: self.given(given) for name, given in named.items()}
        return own | {"x": self.input_of(number)} if number < len(self.region.links) else own

    def of_link(self, number: int, names: Iterable[str], prefix: str = "") -> _Operands:
        """Those of a link's operands that are present, by the names that its job knows."""
        present = (name for name in names if f"{name}{number}" in self._positions)
        return {prefix + name: self.given(f"{name}{number}") for name in present}

    def reserve(self, size: int, dtype: DType = FLOAT64) -> _Operand:
        start = self._scratch_bytes
        self._scratch_bytes += whole_lines(size)
        return _Operand(Origin(SCRATCH, start), dtype)

    def records(self, number: int, fields: int) -> _Operand:
        """Room for that many float64 vectors over the channels of a link's input."""
        return self.reserve(fields * self.shapes[number][1] * FLOAT64.itemsize)

    def _in_kept(self, offset: int, dtype: DType = FLOAT64) -> _Operand:
        return _Operand(Origin(self._kept.base, self._kept.offset + offset), dtype)

    def statistics(self, number: int) -> _Operands:
        has_norm = self.region.links[number].norm is not None
        return {"statistics": self.given(f"statistics{number}")} if has_norm else {}

    def input_of(self, number: int) -> _Operand:
        """The input of a link. That of the link past the last is y."""
        if number in (0, len(self.region.links)):
            return self.given("y" if number else "x")
        if self.region.keeps:
            return self._in_kept(self._kept_inputs[number - 1], self.region.dtypes["x"])
        return self._passing[(number - 1) % 2]

    def gradient_by(self, number: int) -> _Operand:
        """Where the gradient by the input of any link but the first is passed on."""
        return self._passing[(number - 1) % 2]

    def _lying(self, number: int) -> Lying:
        region = self.region
        if 0 < number < len(region.links) and region.links[number].convolution:
            return "blocks"
        return (
            "last"
            if (region.y_is_channels_last if number else region.x_is_channels_last)
            else "first"
        )

    def _add(self, new: Job, names: Iterable[str], operands: _Operands) -> None:
        origins = {name: operand.origin for name, operand in operands.items()} | {
            "scale": _UNSCALED
        }
        self._jobs.append((new, [origins.get(name, Origin(FIXED)) for name in names]))

    def add_norm(self, number: int, operands: _Operands, part: Part, **fields: Any) -> None:
        """Adds a part of a lone norm's pass. `fields` go to its plan."""
        dtypes = {name: operand.dtype for name, operand in operands.items()}
        plan = replace(self.region.plan_of_norm(number, dtypes, part), **fields)
        self._add(CpuProgram(plan).as_job(*self._threads), plan.operands, operands)

    def add_convolution(self, number: int, operands: _Operands, **fields: Any) -> int:
        """Adds the job of a link, and returns how many parts it has. `fields` go to its plan.

        If "after_moments" is among the operands, it is given room for a record from each part.
        """
        region, link = self.region, self.region.links[number]
        plan = LinkPlan(
            region.step,
            link,
            (self.shapes[number], self.shapes[number + 1]),
            (self._lying(number), self._lying(number + 1)),
            {name: operand.dtype for name, operand in operands.items()},
            # Each job starts on the rows that the one before has left in cache.
            is_reversed=len(self._jobs) % 2 == 1,
            **fields,
        )
        assert link.convolution is not None
        work = _KINDS[link.convolution.name](plan, *self._threads)
        if "after_moments" in operands:
            operands["after_moments"] = self.records(number + 1, len(Moments._fields) * work.parts)
        self._add(program.job_of(plan, work), frame.OPERANDS[region.step], operands)
        return work.parts

    def as_job(self) -> Job:
        jobs = [new for new, _ in self._jobs]
        shared = self.reserve(functools.reduce(sizes.maximum, (j.scratch_bytes for j in jobs)))
        table = job.table_of_list([(j.table, shared.origin, own) for j, own in self._jobs])
        threads = functools.reduce(sizes.maximum, (j.threads for j in jobs))
        code = [code for j in jobs for code in j.code]
        return Job(code, threads, table, self._scratch_bytes + CACHE_LINE)


def _forward(jobs: _Jobs) -> None:
    region, links = jobs.region, jobs.region.links
    moments: _Operands = {}
    records = 1
    if links[0].measures and region.has_convolutions:
        moments = {"moments": jobs.records(0, len(Moments._fields))}
        jobs.add_norm(0, {"x": jobs.given("x"), **jobs.of_link(0, ["eps"]), **moments}, "reduce")
    for i, (link, after) in enumerate(zip(links, [*links[1:], Link()], strict=True)):
        if link.convolution is None:
            break
        own = jobs.of_link(i, (*NORM_INPUTS, "leak", "factor", *CONVOLUTION_INPUTS, *_SCALARS))
        own |= {"x": jobs.input_of(i), "y": jobs.input_of(i + 1), **jobs.statistics(i), **moments}
        is_plain = not (after.measures or after.has_factor or region.residual_norm or region.keeps)
        if region.last_norms == [i + 1] and is_plain and not region.residual_strides:
            # The last link is then applied on the way out.
            own |= jobs.of_link(i + 1, (*NORM_VECTORS, "leak", *_SCALARS), "after_")
            own |= {"residual": jobs.given("residual")} if after.has_residual else {}
            activating = Link(activation=after.activation, activates_first=after.activates_first)
            jobs.add_convolution(i, own | {"y": jobs.given("y")}, after=activating, records=records)
            return
        own |= {"after_moments": _Operand(Origin(FIXED))} if after.measures else {}
        records = jobs.add_convolution(i, own, records=records)
        moments = {"moments": own["after_moments"]} if after.measures else {}
    for i in region.last_norms:
        if moments and i < len(links):
            jobs.add_norm(i, jobs.of_last_norm(i) | moments, "finish", records=records)
        else:
            jobs.add_norm(i, jobs.of_last_norm(i), "whole")


def _sums(jobs: _Jobs, number: int) -> _Operands:
    """Room for the sums of a norm whose gradient the convolution before it finishes."""
    has_slope = jobs.region.links[number].has_slope
    return {"sums": jobs.records(number, len(Sums._fields))} if has_slope else {}


def _for_the_link_before(own: _Operands) -> _Operands:
    """What a convolution needs to finish the gradient of the norm that has these operands."""
    if "sums" not in own:
        return {}
    return {"y": own["x"], "after_statistics": own["statistics"], "after_sums": own["sums"]}


def _backward_of_the_last_link(jobs: _Jobs, number: int) -> tuple[_Operands, Link]:
    """Adds the job of a last link after a convolution. Returns the operands that it leaves to that,
    and any activation."""
    link, left = jobs.region.links[number], jobs.gradient_by(number)
    own = jobs.of_last_norm(number) | _sums(jobs, number)
    own.pop("dx", None)
    if not link.has_slope:
        jobs.add_norm(number, own | {"dx": left}, "whole")
        return {"dy": left}, Link()
    # Going through a simple activation again takes less time than storing the gradient by z.
    is_simple = not (link.activates_the_sum or link.has_factor or "leak" in own)
    again = (
        link.activation if is_simple and link.activation and not link.activation.is_costly else None
    )
    if link.activation and not again:
        own.setdefault("dresidual", left)
    jobs.add_norm(number, own, "reduce")
    later = {f"after_{name}": own[name] for name in ("factor", "constants") if name in own}
    later |= {"dy": own.get("dresidual", own["dy"]), **_for_the_link_before(own)}
    return later, Link(activation=again)


def _backward(jobs: _Jobs) -> None:
    region, later, after = jobs.region, {"dy": jobs.given("dy")}, Link()
    for i, link in reversed([*enumerate(region.links)]):
        if link.convolution is None:
            if i:
                later, after = _backward_of_the_last_link(jobs, i)
            else:
                jobs.add_norm(i, jobs.of_last_norm(i), "whole")
            continue
        gradients = (f"d{name}" for name in PARAMETERS)
        own = jobs.of_link(i, ("kernel", "leak", "factor", "constants", *gradients))
        own |= {"x": jobs.input_of(i), **jobs.statistics(i), **_sums(jobs, i), **later}
        if i or "dx" in region.dtypes:
            own["dx"] = jobs.gradient_by(i) if i else jobs.given("dx")
        if region.adds_x and not i:
            own["dresidual"] = jobs.given(
                "dresidual" if region.links[-1].activates_the_sum else "dy"
            )
        jobs.add_convolution(i, own, after=after)
        if i:
            later, after = {"dy": own["dx"], **_for_the_link_before(own)}, Link()
        elif link.has_slope and "dx" in own:
            finished = {name: own[name] for name in ("x", "dx", "statistics", "sums")}
            jobs.add_norm(0, finished | {"dy": own["dx"]}, "finish", is_in_place=True)
    # The residual's norm comes last, since it writes over the gradient by z.
    for i in region.last_norms[1:]:
        is_in_place = region.links[-1].activates_the_sum
        jobs.add_norm(i, jobs.of_last_norm(i), "whole", is_in_place=is_in_place)


class RegionProgram:
    def __init__(self, region: Region) -> None:
        self.region = region

    def as_job(self, allowed: int, are_lent: bool = False) -> Job:
        jobs = _Jobs(self.region, allowed, are_lent)
        (_forward if self.region.step == "forward" else _backward)(jobs)
        return jobs.as_job()

    def bind(self, host: Host) -> Runner:
        return self.as_job(host.threads, host.executor is not None).bind(host)
