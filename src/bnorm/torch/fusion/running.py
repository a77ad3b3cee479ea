"""How the steps of a box run: as one region if they can, or else apart.

Without gradients, a lone norm writes its result over its input if all of these hold:

- The input is the result of the harmless module that has just run, and so was not lent by anyone.
- Only the norm's box refers to it, and no other tensor shares its memory, which is PyTorch's own.
  An earlier box that a variable goes on showing to a debugger refers to it too. Code that leaves
  such a variable behind passes the box through `Run.shown`.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from bnorm.torch import context, stack, tensors
from bnorm.torch.dispatch import gating, regions
from bnorm.torch.dispatch.regions.steps import Cut, GateStep, NormStep, activate
from bnorm.torch.fusion import outcomes, steps
from bnorm.torch.fusion.box import Box, owns_input
from bnorm.torch.fusion.outcomes import RAN_APART, How, note_apart
from bnorm.torch.fusion.steps import Added, Convolving, Described, Gating, Normalizing, Waiting
from bnorm.torch.tensors import PLAIN_TYPES

_GATE = GateStep()
_module_of = attrgetter("module")
_UNUSUAL = "it is masked, or is no usual norm"
_RECOMPUTED = "it comes last inside recompute"


def _has_the_same_layout(x: Tensor, residual: Tensor) -> bool:
    """Whether the residual has its axes in the memory order that the norm's result will have.

    Gaps, as in a slice of the channels, do not matter, since they do not reach the sum.
    """
    if x.is_contiguous():
        if residual.is_contiguous():
            return True
        order = tuple(range(x.dim()))
    else:
        last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        if x.is_contiguous(memory_format=last) and residual.is_contiguous(memory_format=last):
            return True
        order = tensors.output_order(tuple(x.shape), x.stride(), (1,))
    strides = [residual.stride(axis) for axis in order if x.shape[axis] > 1]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))


def is_alike(x: Any, residual: Any) -> bool:
    """Whether the sum has the shape, dtype and strides of the result of a norm on x."""
    return (
        (type(residual) in PLAIN_TYPES or tensors.only_carries_metadata(residual))
        and residual.shape == x.shape
        and residual.dtype is x.dtype
        and residual.layout is x.layout
        and (residual.is_cpu if x.is_cpu else residual.device == x.device)
        # `torch.func` takes standard operators anyway, and cannot tell a tensor's format.
        and not context.is_transforming()
        and _has_the_same_layout(x, residual)
    )


def _for_each_channel(leak: Tensor, earlier: Sequence[Waiting], x: Tensor) -> Tensor:
    """A PReLU's slopes as a vector, if it has one slope for all channels."""
    kernels = [step.weight for step in earlier if isinstance(step, Convolving)]
    channels = kernels[-1].shape[0] if kernels else x.shape[1]
    return leak.expand(channels).contiguous() if leak.shape == (1,) else leak


def _note(waiting: Sequence[Waiting], why: str | None, how: str = How.ALONE) -> None:
    for step in waiting:
        if step.module is not None:
            note_apart(step.module, why, how)


class Running:
    """The half of a `Run` that touches tensors.

    Throughout, `is_ours` says that nobody else can reach x.
    """

    _latest: Callable[[], Any] = NoneType
    """Gives the result of the latest harmless module, to which it refers weakly."""
    _repeating: Any = None
    """The latest class of norm for which `may_repeat` held."""
    _fusable: Any = None
    _usual_layer: Any = None
    """These are the latest activation that was fusable, and the latest class of layer that was
    usual. As with `_repeating`, the answers hold until other code runs."""
    _surroundings: tuple[Any, ...] = ()
    """Those of shortcuts that have been found unchanged since other code last ran."""
    _events = 0
    """How often a box has been opened, a tensor has been added to, or other code has run."""
    _began_undisturbed = _is_undisturbed = False
    _untouched: set[Any] | None = None

    def _let_other_code_run(self) -> None:
        self._is_undisturbed, self._latest = False, NoneType
        self._events += 1
        if self._untouched:
            self._untouched.clear()

    def _ask_again(self) -> bool:
        if self._began_undisturbed:
            self._is_undisturbed = context.is_undisturbed()
            self._repeating = self._fusable = self._usual_layer = None
            self._surroundings = ()
        return self._is_undisturbed

    def _finish(self, box: Box, why: Any) -> Any:
        """Run the box's steps. `why` is as for `Run.value`."""
        last, is_eager = box.last, self._is_undisturbed or self._ask_again()
        is_ours = box.may_overwrite and owns_input(box)
        if not box.steps and (last is None or last.is_lone_call):
            y = box.x if last is None else self._normalize(last, box.x, is_ours)
        elif not box.norms:
            y = self._without_norms(box)
            self._latest = weakref.ref(y) if is_eager and not is_grad_enabled() else NoneType
        else:
            joined = box.steps if last is None else (*box.steps, last)
            needs_copy = steps.keeps_more(joined[0], box.x) and not owns_input(box)
            x = box.x.clone() if needs_copy else box.x
            # `recompute` can rebuild only the result of a norm that has run by itself. A checkpoint
            # must save the same in both runs, of which only one may be inside that block.
            if last and self._untouched is not None and not stack.may_be_in_checkpoint():
                x = self._run(box.steps, x, is_ours)
                y = self._cut_up(last, x, is_ours or bool(box.steps), _RECOMPUTED)
                _note((last,), _RECOMPUTED)
            else:
                y = self._run(joined, x, is_ours, box.described)
        return F.pad(y, box.widths) if box.widths else y

    def _without_norms(self, box: Box) -> Any:
        """Run the layers of a gate, or steps that have waited in vain for a norm."""
        first, last = box.steps[0], box.last
        if box.has_both_layers_of_a_gate:
            x = box.x.clone() if steps.keeps_more(first, box.x) else box.x
            return self._run(box.steps, x, False)
        if last is None or last.added is None or not isinstance(first, Gating):
            return self._one_by_one(box.steps if last is None else (*box.steps, last), box.x, False)
        residual = last.added.residual
        is_eager = self._is_undisturbed or context.is_eager()
        is_large = is_eager and box.x.numel() >= gating.MIN_ADDED_ELEMENTS
        if is_large and is_alike(box.x, residual):
            return gating.with_add(box.x, first.kept_factor(box.x), residual, last.activation)
        return self._in_pieces(last, first.times(box.x), True)

    def _run(
        self,
        waiting: Sequence[Waiting],
        x: Tensor,
        is_ours: bool,
        described: Described | None = None,
    ) -> Any:
        """Run as many steps at once as the kernels take, and the others as the model would."""
        if len(waiting) < 2 and not (waiting and getattr(waiting[0], "is_depthwise", False)):
            return self._one_by_one(waiting, x, is_ours)
        y = self._at_once(waiting, x, described)
        if not isinstance(y, Cut):
            return y
        start, stop, reason = y
        _note(waiting, None)
        x = self._run(waiting[:start], x, is_ours)
        x = self._one_by_one(waiting[start:stop], x, is_ours or start > 0)
        x = self._run(waiting[stop:], x, is_ours or stop > 0)
        how = How.ALONE if stop > start else How.FIRST
        _note(waiting[start : max(stop, start + 1)], reason, how)
        return x

    def _at_once(
        self, waiting: Sequence[Waiting], x: Tensor, known: Described | None = None
    ) -> Any:
        """Return the result of the steps as one region, or else a `Cut`."""
        if isinstance(described := known or self._describe(waiting, x), Cut):
            return described
        own, weights, buffers, scalars, norms, afterwards, members = described
        added = last.added if isinstance(last := waiting[-1], Normalizing) else None
        given = [x, added and added.residual, *weights]
        found = regions.forward(own, given, buffers, scalars, added is None or added.is_kept)
        if isinstance(found, Cut):
            return found
        for finish in afterwards:
            finish()
        for i, norm in enumerate(norms):
            if members:
                outcomes.note_call(norm, found[1][i], None, added is not None, members)
            else:
                outcomes.note_compiled(norm, found[1][i])
        if not self._is_undisturbed or RAN_APART:
            _note(waiting, None)
        return found[0]

    def _describe(self, waiting: Sequence[Waiting], x: Tensor) -> Described | Cut:
        described: list[Any] = []
        given: list[Any] = []
        buffers: list[Any] = []
        scalars: list[Any] = []
        afterwards: list[Any] = []
        norms = []
        for step in waiting:
            if isinstance(step, Convolving):
                described.append(step.step)
                given += step.weight, step.bias
                continue
            if isinstance(step, Gating):
                described.append(_GATE)
                given.append(step.kept_factor(x))
                continue
            _, _, activation, added, leak, factor, first = step
            if leak is not None:
                given.append(_for_each_channel(leak, waiting[: len(described)], x))
            if factor is not None:
                if factor.requires_grad:
                    return Cut(len(described), len(described) + 1, "its factor is learned")
                given.append(factor)
            settings: list[Any] = [None, None]
            for i, own in enumerate((step, added.norm) if added and added.norm else (step,)):
                if (normalizer := own.normalizer) is None:
                    continue
                cls = type(module := own.module)
                if self._is_undisturbed and cls is not self._repeating:
                    self._repeating = cls if normalizer.may_repeat(cls) else None
                may_repeat = self._is_undisturbed and cls is self._repeating
                call = normalizer.in_region(
                    module, added.residual if added and i else x, may_repeat
                )
                if call is None:
                    return Cut(len(described), len(described) + 1, _UNUSUAL)
                vectors, counter, momentum, eps, settings[i], _, later = call
                mean, var, weight, bias, count = vectors
                given += weight, bias
                buffers += mean, var, count, counter
                scalars += eps, momentum
                afterwards += later
                norms.append(module)
            has = added is not None, leak is not None, factor is not None
            described.append(NormStep(settings[0], activation, *has, first, settings[1]))
        is_traced = not self._is_undisturbed and context.is_dynamo_compiling()
        members = () if is_traced else tuple(map(id, map(_module_of, waiting)))
        return Described(tuple(described), given, buffers, scalars, norms, afterwards, members)

    def _one_by_one(self, waiting: Sequence[Waiting], x: Tensor, is_ours: bool) -> Any:
        for step in waiting:
            if isinstance(step, Convolving):
                x = step.module.forward(F.pad(x, step.widths) if step.widths else x)
            elif isinstance(step, Gating):
                x = step.times(x)
            elif step.is_lone_call:
                x = self._in_pieces(step, x, is_ours)
            elif isinstance(y := self._alone(step, x), Cut):
                x = self._cut_up(step, x, is_ours, y.reason)
            else:
                x = y
            is_ours = True
        return x

    def _alone(self, step: Normalizing, x: Tensor) -> Any:
        """Return the result of the step as a region of its own, or else a `Cut`."""
        added = step.added
        if step.normalizer is None:
            return Cut(0, 1, "it has no norm")
        if type(x) is Tensor and (added is None or type(added.residual) in PLAIN_TYPES):
            return self._at_once((step,), x)

        def on_plain(x: Tensor, residual: Any = None) -> Any:
            own = step._replace(added=added and added._replace(residual=residual))
            y = self._at_once((own,), x)
            return self._cut_up(own, x, False, y.reason) if isinstance(y, Cut) else y

        given = (x, added.residual) if added else (x,)
        if not all(type(t) in PLAIN_TYPES or tensors.only_carries_metadata(t) for t in given):
            return Cut(0, 1, "it gets a tensor subclass")
        return tensors.through_subclass(on_plain, *given)

    def _cut_up(self, step: Normalizing, x: Tensor, is_ours: bool, why: str) -> Any:
        """Do `_in_pieces` for a step that one call could have taken, and note why."""
        y = self._in_pieces(step, x, is_ours)
        has_other_norm = step.added is not None and step.added.norm is not None
        _note((step,), why, How.WITHOUT_OTHER_NORM if has_other_norm else How.IN_PIECES)
        return y

    def _in_pieces(self, step: Normalizing, x: Tensor, is_ours: bool) -> Any:
        """Run the step with a norm's own calls. Only now can its add be seen to suit it, or not."""
        normalizer, module, activation, added, leak, factor, first = step
        if added is not None and added.norm is not None:
            residual = self._normalize(added.norm, added.residual, False)
            added = Added(residual, added.is_right, added.in_place, False)
            return self._one_by_one((step._replace(added=added),), x, is_ours)
        is_lone = step.is_lone_call and normalizer is not None
        if is_lone and (added is None or is_alike(x, added.residual)):
            return self._normalize(step, x, is_ours)
        if is_lone and not context.is_transforming():
            outcomes.note_added_apart(module)
        is_first = first or (added is None and factor is None)
        early = activation if is_first and leak is None else None
        y = self._normalize(Normalizing(normalizer, module, early), x, is_ours)
        y = F.prelu(y, leak) if is_first and leak is not None else y
        y = y if factor is None else y * factor
        if added is not None:
            left, right = (y, added.residual) if added.is_right else (added.residual, y)
            y = self._sum(left, right, added.in_place and added.is_right)
        return y if is_first else activate(y, activation, leak)

    def _normalize(self, step: Normalizing, x: Tensor, is_ours: bool) -> Any:
        """Run a step that `is_lone_call`."""
        norm, module, activation, added, _, _, _ = step
        if norm is None:
            return activate(x, activation, None)
        residual, saves_like_pytorch = (
            (None, True) if added is None else (added.residual, not added.is_kept)
        )
        y = None
        if (
            self._is_undisturbed
            and norm.remembers_calls
            and (type(module) is self._repeating or norm.may_repeat(type(module)))
        ):
            self._repeating = type(module)
            y = norm.normalize_again(
                module, x, None, residual, activation, saves_like_pytorch, is_ours
            )
        if y is None:
            y = norm.normalize(module, x, residual, activation, None, saves_like_pytorch)
        else:
            outcomes.note_call(module, y.nbytes, activation, residual is not None)
        if self._untouched is not None:
            self._untouched.add(y.grad_fn)
        return y

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        if in_place:
            self._events += 1
            left += right
            return left
        return left + right
