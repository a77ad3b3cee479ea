"""The `Run`, through which rewritten code makes its calls and additions.

It decides which steps wait in a box, and when they run. It is plain Python, so `torch.compile`
traces through it. Between two convolutions the interpreter's caches are cold, so the commonest
steps of an undisturbed eager call take as few functions as they can.
"""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from types import BuiltinMethodType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import Module

from bnorm.torch import compat, context, patches, replays, stack, tables, tensors
from bnorm.torch.compat import (
    COMPILED_CALL,
    OWN_CALL,
    USUAL_CALLS,
    calls_of,
    hooks_in,
    runs_only_forward,
)
from bnorm.torch.dispatch import gating
from bnorm.torch.fusion import (
    activations,
    drop_path,
    formulas,
    layers,
    outcomes,
    padding,
    steps,
)
from bnorm.torch.fusion.box import Box
from bnorm.torch.fusion.converted import Method, Normalizer, method_of
from bnorm.torch.fusion.folded import is_passed_over
from bnorm.torch.fusion.layers import HARMLESS
from bnorm.torch.fusion.running import Running, is_alike
from bnorm.torch.fusion.shortcuts import SHORTCUTS, Contents, Shortcut, Shortcuts, may_have_shortcut
from bnorm.torch.fusion.steps import Added, Convolving, Described, Gating, Normalizing
from bnorm.torch.tensors import PLAIN_TYPES

SETTINGS = (NoneType, bool, int, float, str)
# Operators on these types run no code that could see a tensor's values.
_INERT = (*SETTINGS, slice, range, tuple, list, dict, torch.Size)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# A run remembers the inputs of this many recent layers, enough to have a block's input among them.
_REMEMBERED_INPUTS = 8
_NOTHING = Normalizing()
_MULTIPLY = torch.mul
# A shortcut finds its weights in the modules' tables, and any other may have been computed.
_LEARNED = {nn.Parameter, NoneType}
# `report` words these reasons by the place in the code.
READ, RETURNED, OTHER_CODE = "read", "returned", "other code"


def is_inert(value: Any) -> bool:
    """Whether testing, comparing, indexing or iterating the value runs none of the model's code."""
    return type(value) in _INERT or isinstance(value, CONTAINERS)


def _is_subclass(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) not in PLAIN_TYPES


def _call_method(value: Any, name: str, *args: Any) -> Any:
    return getattr(value, name)(*args)


def _sides(left: Any, right: Any, in_place: bool) -> tuple[tuple[Any, Any], ...]:
    """The operands of an add in the order in which they may take it over, each with the other."""
    # `left += right` changes a tensor that others may hold, unless nobody has been given it.
    is_box = isinstance(left, Box)
    if not isinstance(right, Box) or (in_place and (not is_box or left.was_given)):
        return ((left, right),)
    # A norm comes before a gate. A region can take a lone norm along, but not the other way round.
    if is_box and (not left.norms or (right.steps and left.is_lone_norm)):
        return (right, left), (left, right)
    return (left, right), (right, left)


class _MethodsOf:
    """A tensor's methods as functions, since the compiler cannot tell the type of such a method."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: getattr(self.tensor, name)(*args, **kwargs)


class Run(Running):
    """The state of one call of a rewritten method, and of the rewritten methods that it enters.

    Throughout, `why` is the reason that `report` gives for a norm that is not fused.
    """

    _box: Callable[..., Box] = Box

    def __init__(self, is_undisturbed: bool = False) -> None:
        """`is_undisturbed` says that `context.is_undisturbed()` holds. Such a run asks that again,
        and looks for patches and checkpoints, only after other code has run."""
        self._began_undisturbed = self._is_undisturbed = is_undisturbed
        self._untouched = context.saving.untouched if is_undisturbed else None
        self._once_watched: Any = ()
        """In a checkpoint's second run, the modules that had hooks in its first. Both runs have to
        save the same tensors."""
        if (is_undisturbed or not context.is_compiling()) and compat.graph_task() != -1:
            self._once_watched = getattr(replays.locate().replayed, "watched", ())
        self._waiting: list[Box] = []
        self._kept: list[tuple[Any, weakref.ref[Any]]] = []
        """The latest harmless layers and their inputs, which they may keep for backward."""

    def value(self, value: Any, why: Any = READ) -> Any:
        """Return what a variable stands for. If it holds a waiting box, the norm runs now."""
        if not isinstance(value, Box):
            return value
        value.was_given = True
        return self._open(value, why) if value.waits else value.result

    def shown(self, value: Any) -> Any:
        """Pass on a variable's value at its last use, when a debugger can go on showing it.

        The box must then stay as it is, and a further step needs a new one.
        """
        if isinstance(value, Box):
            value.is_shown = True
        return value

    def receiver(self, value: Any) -> Any:
        """Pass on a variable's value whose method is about to be called as a step."""
        is_opaque = context.is_dynamo_compiling() and isinstance(value, Tensor)
        return _MethodsOf(value) if is_opaque else value

    def operand(self, value: Any) -> Any:
        """Pass on a value that an operator is about to use, and settle if that could run code."""
        if self._waiting and not is_inert(value):
            self.settle()
        return value

    def owner(self, value: Any, name: str) -> Any:
        """Pass on a value whose attribute `name` is about to be read.

        If that is a property, which can read anything, the waiting norms run first.
        """
        if self._waiting and isinstance(value, Module):
            found = getattr(type(value), name, None)
            if found is not None and isinstance(found, property | cached_property):
                self.settle("a property is read before its result is used")
        return value

    def settle(self, why: Any = OTHER_CODE) -> None:
        """Run every waiting norm, because code follows that could tell."""
        while self._waiting:
            self._open(self._waiting[0], why)
        self._let_other_code_run()

    def done(self, value: Any) -> Any:
        """Unbox a value that leaves the rewritten code, and run all waiting norms."""
        if isinstance(value, Box):
            value = self.value(value, RETURNED)
        self.settle()
        return value

    def defer(self, norm: Normalizer, module: Any, value: Any) -> Box:
        """Return a box in which this call of a norm waits for the steps that follow it."""
        last, is_box = Normalizing(norm, module), isinstance(value, Box)
        if self._waiting:
            self._settle_if_shared(module)
        if is_box and value.waits and value.ends_with_convolution:
            return self._move(value, value.steps, (*value.norms, module), last)
        x = self.value(value, module) if is_box else value
        box = self._box(x, self._is_undisturbed and x is self._latest(), (), (module,), last)
        self._latest = NoneType
        self._waiting.append(box)
        return box

    def _move(
        self,
        box: Box,
        done: tuple[Any, ...],
        norms: tuple[Any, ...],
        last: Any = None,
        widths: Any = (),
    ) -> Box:
        """Return the box with these fields. If a debugger may go on showing it as it is, a new one
        waits in its place."""
        if not box.is_shown:
            box.steps, box.norms, box.last, box.widths = done, norms, last, widths
            box.described = None
            return box
        new, box.waits = self._box(box.x, box.may_overwrite, done, norms, last, widths), False
        self._waiting = [new if other is box else other for other in self._waiting]
        return new

    def _settle_if_shared(self, module: Any) -> None:
        """Settle if a waiting norm has this module's statistics, to keep the updates in order."""
        mean = tables.buffer(module, "running_mean")
        for box in self._waiting:
            for other in box.norms:
                shares = mean is not None and tables.buffer(other, "running_mean") is mean
                if shares or other is module:
                    return self.settle()
        return None

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        """Do `left + right` or `left += right`. If it can, a waiting norm takes the add over."""
        if self._waiting and patches.ADDITION.are_patched():
            self.settle("the addition of tensors has been patched")
        if type(left) is int and left == 0 and isinstance(right, Box) and right.waits:
            return right  # A sum that starts from 0 would only copy it.
        for box, other in _sides(left, right, in_place):
            if isinstance(box, Box) and box.waits and box.takes_residual:
                if (joined := self._add_to(box, other, box is left, in_place)) is not None:
                    return joined
                self._note_apart(box)
        left, right = self.value(left), self.value(right)
        self.operand(left), self.operand(right)
        return self._sum(left, right, in_place)

    def _add_to(self, box: Box, other: Any, is_right: bool, in_place: bool) -> Box | None:
        """Return the box with `other` as its residual, or None if that does not suit it."""
        own, norms, other_norm = box.last or _NOTHING, box.norms, None
        if isinstance(other, Box) and other is not box and self._takes_norm(box, other):
            residual, other_norm = other.x, other.last
        else:
            residual = self.value(other, "it is added to a result that takes the add")
        # Of two subclasses, the sum takes its metadata from the first.
        keeps_order = is_right or not (_is_subclass(box.x) and _is_subclass(residual))
        if not (box.waits and keeps_order and self._may_add(box, residual)):
            return None
        if other_norm is not None:
            norms, other.waits = (*other.norms, *norms), False
            self._waiting = [waiting for waiting in self._waiting if waiting is not other]
        is_kept = other_norm is not None or (bool(self._kept) and self._keeps_anyway(box, residual))
        added = Added(residual, is_right, in_place, is_kept, other_norm)
        norm, module, activation, _, leak, factor, _ = own
        last = Normalizing(norm, module, activation, added, leak, factor, activation is not None)
        box.is_shown = box.is_shown or not in_place
        return self._move(box, box.steps, norms, last)

    def multiply(self, left: Any, right: Any) -> Any:
        """Do `left * right`. A product with a gate waits for a pointwise convolution, or an add."""
        left, right = self.value(left), self.value(right)
        gated = self._gated(left, right)
        return self._product(left, right) if gated is None else gated

    def _gated(self, left: Any, right: Any) -> Box | None:
        self.operand(left), self.operand(right)
        for x, factor in ((left, right), (right, left)):
            if self._is_gate(factor, x):
                self._waiting.append(box := self._box(x, False, (Gating(factor, x is left),)))
                return box
        return None

    def expanded(self, factor: Any, x: Any) -> Any:
        """Do `factor.expand_as(x)` for a product with x, which broadcasts a gate by itself."""
        factor, x = self.value(factor), self.value(x)
        if self._is_gate(factor, x):
            return factor
        self.settle()
        return self._invoke(_call_method, (factor, "expand_as", x), {})

    def method(self, value: Any, name: str) -> Any:
        """Do `value.name()`, where the name is one of `activations.METHODS`."""
        if isinstance(value, Box) and value.waits:
            return self.call(getattr(Tensor, name), value)
        return self._invoke(_call_method, (self.done(value), name), {})

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Do `callee(value, ...)`. The value may be a box, and so may the result."""
        if not isinstance(callee, Module):
            return self._call_function(callee, value, args, kwargs)
        bound: Any = callee.forward
        if args or kwargs or type(bound) is not MethodType:
            return self.call_unknown(callee, value, args, kwargs)
        function, is_waiting = bound.__func__, isinstance(value, Box) and value.waits
        if is_undisturbed := self._is_undisturbed or self._ask_again():
            state = callee.__dict__  # This is `runs_only_forward` without the global hooks.
            is_watched = any(hooks_in(state)) or COMPILED_CALL in state or OWN_CALL in state
            is_watched = is_watched or calls_of(type(callee)) != USUAL_CALLS
        else:
            is_watched = not runs_only_forward(callee)
        if is_watched or bound.__self__ is not callee or callee in self._once_watched:
            self._note_watched(callee)
            if function in HARMLESS and not self._waiting:
                return self._call_harmless(callee, function, self.value(value, callee))
            return self.call_unknown(callee, value, args, kwargs)

        conversion: Any = callee.bnorm_conversion if is_undisturbed else None
        if conversion is not None:
            method = conversion.flowing.get(function)
            if method is not None and method.applies(callee):
                if (norm := method.norm) is None:
                    if is_waiting:  # The caller's variable outlasts the steps inside the block.
                        value.is_shown = True
                    return self.through_block(method, callee, value)
                if norm.remembers_calls and type(value.x if is_waiting else value) is Tensor:
                    box = self.defer(norm, callee, value)
                    return norm.follow(self, callee, box) if norm.then else box
        if isinstance(callee, compat.FOLDABLE_LAYERS):
            kind = layers.kind_of(callee)
            if kind and (joined := self._convolve(callee, function, kind, value)) is not None:
                return joined
        elif function in activations.BY_FORWARD:
            activation = activations.BY_FORWARD[function](callee) if is_waiting else None
            is_known = activation is not None and is_undisturbed and activation is self._fusable
            if (is_known or activations.is_fusable(activation)) and value.takes_activation:
                self._fusable = activation
                return self._activate(value, activation)
        elif (joined := self._pass_over(callee, function, value)) is not None:
            return joined
        elif layers.does_nothing(function, callee):
            return value
        elif is_waiting and (joined := self._join(callee, function, value, (), {})) is not None:
            return joined
        if function in HARMLESS:
            x = self.value(value, callee) if isinstance(value, Box) else value
            if not is_undisturbed:
                return self._call_harmless(callee, function, x)
            # A subclass, or a method on the instance, may run code that patches a function.
            if HARMLESS[function] is not type(callee) or compat.CONVOLVES in state:
                self._is_undisturbed = False
            if is_grad_enabled():
                self._note_kept(callee, x)
                return (
                    gating.averaged(x, partial(bound, x))
                    if layers.averages_images(callee)
                    else bound(x)
                )
            y = bound(x)
            self._latest = weakref.ref(y) if type(y) is Tensor else NoneType
            return y
        if (method := self._method(callee, bound, value)) is not None:
            return self._enter(method, callee, value, args, kwargs)
        return self.call_unknown(callee, value, args, kwargs)

    def through_block(self, method: Any, block: Any, value: Any) -> Any:
        """Do a block's `forward` in an undisturbed run, by a shortcut if it has one that holds."""
        own, key = block.__dict__.get(SHORTCUTS), (block.training, is_grad_enabled())
        is_waiting = isinstance(value, Box) and value.waits
        if own is not None and (shortcut := own.known.get(key)) is not None:
            if (contents := self._contents(shortcut, block)) is None:
                own.known.clear()
            elif (box := self._by_shortcut(contents, value, is_waiting)) is not None:
                own.note_taken()
                return box
            else:
                return method.flow(block, self, value)
        events = self._events + is_waiting
        result = method.flow(block, self, value)
        is_alone = len(self._waiting) == 1 and self._waiting[0] is result and result.steps
        if self._events == events and self._is_undisturbed and is_alone:
            self._leave_shortcut(
                block, key, result, value.result if isinstance(value, Box) else value
            )
        return result

    def _contents(self, shortcut: Shortcut, block: Any) -> Contents | None:
        if (surroundings := shortcut.surroundings) not in self._surroundings:
            if not surroundings.are_unchanged():
                return None
            self._surroundings += (surroundings,)
        return shortcut.contents_for(block)

    def _by_shortcut(self, contents: Contents, value: Any, is_waiting: bool) -> Box | None:
        """Return the box that the block would fill from this value, or None if it might not."""
        done, norms, last, described, kind, rank = contents
        added = last and last.added
        if len(self._waiting) > is_waiting:
            return None
        if is_waiting and not added and value.takes_convolution(kind):
            return None
        x = self.value(value)
        if not (type(x) is Tensor and x.is_cpu and x.dim() == rank):
            return None
        if last and added:
            last = Normalizing(*last[:3], Added(x, *added[1:]), *last[4:])
        if is_grad_enabled():
            self._note_kept(done[0].module, x)
        self._waiting.append(box := Box(x, False, done, norms, last))
        box.described = described
        return box

    def _leave_shortcut(self, block: Any, key: tuple[bool, bool], box: Box, x: Any) -> None:
        """After a call that has only filled this box, and whose input was x."""
        last, first = box.last, box.steps[0]
        added = last and last.added
        is_whole = (
            box.x is x and box.norms and (not added or (added.residual is x and not added.norm))
        )
        if not (is_whole and isinstance(first, Convolving) and self._untouched is None):
            return
        own = block.__dict__[SHORTCUTS] = block.__dict__.get(SHORTCUTS) or Shortcuts()
        if not own.is_due() or stack.may_be_in_checkpoint() or not may_have_shortcut(block):
            return
        described = self._describe((*box.steps, last) if last else box.steps, x)
        if isinstance(described, Described) and {*map(type, described.weights)} <= _LEARNED:
            last = last._replace(added=added._replace(residual=None)) if last and added else last
            kind: Any = layers.kind_of(first.module)
            own.known[key] = Shortcut(
                block, Contents(box.steps, box.norms, last, described, kind, x.dim())
            )

    def _call_function(self, callee: Any, value: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(value, Box) and value.waits:
            activation = activations.of_function(callee, args, kwargs)
            if activations.is_fusable(activation) and value.takes_activation:
                return self._activate(value, activation)
            if callee is nn.functional.dropout and layers.drops_nothing(*args, **kwargs):
                return value
            if (joined := self._join(callee, callee, value, args, kwargs)) is not None:
                return joined
        if isinstance(callee, MethodType) and isinstance(owner := callee.__self__, Module):
            method = self._method(owner, callee, value)
            if method is not None and (method.norm is None or not (args or kwargs)):
                return self._enter(method, owner, value, args, kwargs)
        if self._is_undisturbed and is_grad_enabled():
            is_method = type(callee) is BuiltinMethodType and isinstance(callee.__self__, Tensor)
            if layers.averages_images(callee, *(value,) * is_method, *args, **kwargs):
                first = self.value(value, callee)
                x = callee.__self__ if is_method else first
                return gating.averaged(x, partial(callee, first, *args, **kwargs))
        is_product = callee is _MULTIPLY and len(args) == 1 and not kwargs
        if is_product and (gated := self._gated(self.value(value, callee), args[0])) is not None:
            return gated
        looks_up = (callee is getattr or callee is hasattr) and isinstance(value, Module)
        if looks_up and args[0] not in tables.UPDATED:
            return self._invoke(callee, (value, *args), kwargs)
        return self.call_unknown(callee, value, args, kwargs)

    def call_unknown(self, callee: Any, value: Any, args: Any, kwargs: Any) -> Any:
        """Call code that could do anything, after running every waiting norm."""
        x = self.value(value, callee)
        if self._waiting:
            self.settle()
        return self._invoke(callee, (x, *args), kwargs)

    def _activate(self, box: Box, activation: Any, leak: Any = None) -> Any:
        """Add the activation to the box. It goes on waiting if a further step could join."""
        norm, module, _, added, _, factor, _ = box.last or _NOTHING
        last = Normalizing(norm, module, activation, added, leak, factor)
        box = self._move(box, box.steps, box.norms, last)
        return box if added is None and self._may_extend(box.x) else self._open(box, None)

    def _join(self, callee: Any, function: Any, box: Box, args: Any, kwargs: Any) -> Any:
        """Make a step of a PReLU, or of code that is shown to be a formula, drop path or padding.

        Return None for any other callee. `function` is the callee, or a module's `forward`.
        """
        may_extend = self._may_extend(box.x)
        if may_extend and box.norms and box.takes_activation:
            if (leak := self._leak(callee, function, args, kwargs)) is not None:
                return self._activate(box, activations.LEAKY, leak)
            if (activation := formulas.activation_of(callee, args, kwargs)) is not None:
                return self._activate(box, activation)
        is_open = may_extend and box.takes_factor
        may_scale = is_open and self._may_scale(box, *args, *kwargs.values())
        if may_scale and (scale := drop_path.scaling_of(callee)) is not None:
            if (factor := self._factor(box, scale, args, kwargs)) is None:
                return box
            last: Any = box.last
            last = last._replace(factor=factor, activates_first=last.activation is not None)
            return self._move(box, box.steps, box.norms, last)
        return self._pad(callee, box, args, kwargs)

    def _convolve(self, layer: Any, function: Any, kind: layers.Kind, value: Any) -> Box | None:
        """Return a box in which the layer's call waits, or None if no region can take it."""
        joins = isinstance(value, Box) and value.waits and value.takes_convolution(kind)
        x = value.x if joins else self.value(value, layer)
        if not self._may_join(x):
            if isinstance(x, Tensor) and x.is_cpu:
                self._note_left_out(
                    layer, "it gets a tensor subclass, or a mode or transform is on"
                )
            return None
        earlier, widths = (value.steps, value.widths) if joins else ((), ())
        if self._is_undisturbed and type(layer) is self._usual_layer is HARMLESS.get(function):
            step = layers.usual_convolving(layer, widths)
        else:
            step = None
        if step is None:
            is_traced = kind == layers.DEPTHWISE and function not in layers.CONVOLUTION_FORWARDS
            shape = self._shape(value if joins else x, layer) if is_traced else None
            if isinstance(found := layers.convolving(layer, function, widths, shape), str):
                self._note_left_out(layer, found)
                return None
            step, is_usual = found, self._is_undisturbed and HARMLESS.get(function) is type(layer)
            self._usual_layer = type(layer) if is_usual and layers.is_usual(layer) else None
        if isinstance(x, Tensor) and not layers.fits(step, x, earlier):
            self._note_left_out(layer, "its input has other axes or another dtype than its weight")
            return None
        if joins:
            done = (*earlier, step) if value.last is None else (*earlier, value.last, step)
            return self._move(value, done, value.norms)
        if is_grad_enabled():
            self._note_kept(layer, x)
        if kind in (layers.POINTWISE, layers.WIDENING) and self._is_pooled(layer, x):
            step = step._replace(is_pooled=True)
        self._waiting.append(box := self._box(x, False, (step,)))
        return box

    def _pad(self, callee: Any, box: Box, args: Any, kwargs: Any) -> Box | None:
        """Return the box with the callee's padding added, or None unless the callee only pads."""
        is_open = box.takes_convolution(layers.DEPTHWISE) and self._may_join(box.x)
        shape = self._shape(box, None) if is_open and padding.may_pad(callee) else None
        noted = shape and self._trace(callee, shape, box.widths, args, kwargs)
        if not noted or noted.convolution is not None or noted.widths == box.widths:
            return None
        return self._move(box, box.steps, box.norms, box.last, noted.widths)

    def _pass_over(self, callee: Any, function: Any, value: Any) -> Any:
        """Skip what `fold` has left of a norm, around which a region forms as around the norm.

        Return None if the callee is something else, or cannot be skipped.
        """
        is_waiting = isinstance(value, Box) and value.waits
        x = value.x if is_waiting else value.result if isinstance(value, Box) else value
        if not (is_passed_over(callee, function, x) and self._may_join(x)):
            return None
        if is_waiting and value.steps and type(value.steps[-1]) is Gating:
            return value
        if is_waiting:
            return self._move(value, value.steps, (*value.norms, callee), value.last, value.widths)
        self._waiting.append(box := self._box(x, False, (), (callee,)))
        return box

    def _open(self, box: Box, why: Any) -> Any:
        """Run the box's steps, and keep the result there for later reads.

        `why` is a reason for not fusing more, or the callee that takes the result.
        """
        box.waits = False
        self._events += 1
        waiting = self._waiting
        self._waiting = (
            [] if len(waiting) == 1 else [other for other in waiting if other is not box]
        )
        result = box.result = self._finish(box, why)
        box.x, box.steps, box.last, box.described = None, (), None, None
        return result

    # `analysis.survey` overrides `Running`'s methods and those below, which look at tensors or run
    # other code.

    def _may_join(self, x: Any) -> bool:
        """Whether a region with a convolution can start from this value."""
        return type(x) is Tensor and x.is_cpu and (self._is_undisturbed or self._may_extend(x))

    def _is_pooled(self, layer: Any, x: Any) -> bool:
        """Whether the layer may be the first of a gate's two, which join in eager code."""
        is_eager = self._is_undisturbed or not context.is_compiling()
        return outcomes.note_pooled(layer, is_eager and x.shape[2:] == (1, 1))

    def _shape(self, value: Any, layer: Any) -> tuple[int, ...] | None:
        """The shape of a tensor or of a box's result, for trying code on. `layer` will take it."""
        x, earlier = (value.x, value.steps) if isinstance(value, Box) else (value, ())
        return (
            None if context.is_compiling() or x.is_nested else steps.output_shape(earlier, x.shape)
        )

    def _trace(self, *arguments: Any) -> padding.PaddingTrace | None:
        return padding.trace(*arguments)

    def _may_extend(self, x: Any) -> bool:
        """Whether a region without a convolution could take this value."""
        if self._is_undisturbed or not isinstance(x, Tensor):
            return self._is_undisturbed
        return not context.is_transforming() if context.is_compiling() else context.is_eager()

    def _takes_norm(self, box: Box, other: Box) -> bool:
        """Whether the other side of the box's add is a norm that can run in the box's last link."""
        if not (other.is_lone_norm and box.last and box.last.normalizer):
            return False
        # Without gradients, a region's last norm is cheapest on the way out of its convolution.
        return self._may_extend(box.x) and (len(box.steps) == 0 or is_grad_enabled())

    def _leak(self, callee: Any, function: Any, args: Any, kwargs: Any) -> Any:
        leak = activations.leak_of(callee, function, args, kwargs)
        return leak if type(leak) in PLAIN_TYPES and leak.dim() == 1 else None

    def _may_scale(self, box: Box, *values: Any) -> bool:
        """Whether code that gets the values can neither see nor change what waiting steps use."""
        are_settings = all(isinstance(value, SETTINGS) for value in values)
        if not are_settings and box.norms and not context.is_transforming():
            outcomes.note_scaled_apart(box.norms[-1])
        return are_settings

    def _factor(self, box: Box, callee: Any, args: Any, kwargs: Any) -> Any:
        dtype = steps.output_dtype((*box.steps, box.last or _NOTHING), box.x)
        return drop_path.factor(callee, box.x, dtype, args, kwargs)

    def _keeps_anyway(self, box: Box, residual: Any) -> bool:
        """Whether backward keeps both the input of the box's last norm and the residual.

        Saving the residual then costs no memory, and other code has to leave it unchanged anyway.
        """
        norm, module, *_ = box.last or _NOTHING
        for layer, kept in self._kept:
            if norm is not None and kept() is residual and layers.keeps_input(layer):
                return bool(norm.keeps_input(module))
        return False

    def _note_kept(self, layer: Any, x: Any) -> None:
        if isinstance(x, Tensor):
            self._kept = [*self._kept[-_REMEMBERED_INPUTS:], (layer, weakref.ref(x))]

    def _call_harmless(self, callee: Any, function: Any, x: Any) -> Any:
        """Call a harmless module that has hooks, or may be watched in another way."""
        if is_grad_enabled():
            self._note_kept(callee, x)
        self._let_other_code_run()
        return callee(x)

    def _note_watched(self, module: Module) -> None:
        if not context.is_compiling():
            for notes in replays.locate().recording:
                notes.watched.add(module)

    def _note_left_out(self, layer: Any, why: str) -> None:
        outcomes.note_apart(layer, why)

    def _note_apart(self, box: Box) -> None:
        if box.last is not None and box.last.module is not None and not context.is_transforming():
            outcomes.note_added_apart(box.last.module)

    def _may_add(self, box: Box, residual: Any) -> bool:
        """Whether the box can take the add. In a region that shows only when it runs."""
        return type(residual) in PLAIN_TYPES if box.steps else is_alike(box.x, residual)

    def _is_gate(self, factor: Any, x: Any) -> bool:
        is_gate = steps.is_gate(factor, x) and self._may_extend(x)
        return is_gate and not patches.PRODUCT.are_patched()

    def _product(self, left: Any, right: Any) -> Any:
        return left * right

    def _method(self, module: Any, bound: Any, value: Any) -> Method | None:
        """Return the `Method` of a bound method if the run can enter this call, or else None."""
        method = method_of(bound)
        if method is None or method.norm is None:
            return method
        x = value if not isinstance(value, Box) else value.x if value.waits else value.result
        is_after_steps = isinstance(value, Box) and value.waits and value.steps
        if is_after_steps and not method.norm.remembers_calls:
            # Whether this norm accepts its input shows on a tensor of that rank, dtype and width.
            x = steps.empty_result(value.steps, x) if method.norm.fuses else None
            if x is None:
                value.norms += (module,)
                x = self.value(value, module)
                outcomes.note_apart(
                    module, "it takes only some inputs, which have to be seen first"
                )
        is_usual = type(x) in PLAIN_TYPES or tensors.only_carries_metadata(x)
        is_usual = is_usual and x.layout == torch.strided and not x.is_nested
        return method if is_usual and method.norm.fuses and method.norm.accepts(module, x) else None

    def _enter(self, method: Method, module: Any, value: Any, args: Any, kwargs: Any) -> Any:
        return method.flow(module, self, value, *args, **kwargs)  # type: ignore[misc]

    def _invoke(self, callee: Any, args: Any, kwargs: Any) -> Any:
        if callee is not getattr:
            self._let_other_code_run()
        return callee(*args, **kwargs)
