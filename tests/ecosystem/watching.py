"""What really happens in a run of a model, found without any of bnorm's own analysis."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bnorm.torch.dispatch import eager, regions
from bnorm.torch.dispatch.regions import steps
from bnorm.torch.nn import instances
from ecosystem.architectures import call, instance_norms_of, norms_of

_LAYERS = (nn.modules.conv._ConvNd, nn.Linear)


class KernelCall(NamedTuple):
    nbytes: int
    has_add: bool
    has_activation: bool
    has_convolution: bool = False
    has_factor: bool = False
    has_gate: bool = False

    @property
    def is_fused(self):
        return self.has_add or self.has_activation or self.has_convolution or self.has_factor


def tensors_in(value):
    """The tensors in any nest of mappings, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


@contextmanager
def norm_inputs(original):
    """Collects, for each norm that runs, the size in bytes of each of its inputs."""
    sizes = defaultdict(list)
    with ExitStack() as hooks:
        for name, norm in (norms_of(original) | instance_norms_of(original)).items():

            def note(_, arguments, name=name):
                sizes[name].append(arguments[0].nbytes)

            hooks.enter_context(norm.register_forward_pre_hook(note))
        yield sizes


def _in_region(listed):
    """For each norm of a region, its `KernelCall` but for the size."""
    has_convolution = any(isinstance(step, steps.ConvolutionStep) for step in listed)
    has_gate = isinstance(listed[0], steps.GateStep)
    for step in listed:
        if isinstance(step, steps.NormStep) and step.norm is not None:
            own = step.has_residual, step.activation is not None, has_convolution, step.has_factor
            yield *own, has_gate
            if step.residual_norm is not None:
                yield True, False, has_convolution, False


@contextmanager
def kernel_calls(converted):
    """Collects the calls of each norm that reach bnorm's kernels. Hooks would prevent fusion.

    A norm is known by its running mean. An instance norm has none, but is checked before its call.
    """
    by_mean = {norm.running_mean.data_ptr(): name for name, norm in norms_of(converted).items()}
    names, checked = {norm: name for name, norm in instance_norms_of(converted).items()}, []
    calls = defaultdict(list)
    repeat, at_once, is_usual = eager.run, regions.forward, instances._is_usual

    def watched_check(norm, shape):
        checked.append(names[norm])
        return is_usual(norm, shape)

    def watched(tensors, counter, momentum, eps, settings, *rest, **keywords):
        y = repeat(tensors, counter, momentum, eps, settings, *rest, **keywords)
        x, _, residual, mean, *_ = tensors
        # A gate with an add runs as a norm too, under a mean of its own.
        if y is not None and (
            name := checked[-1] if mean is None else by_mean.get(mean.data_ptr())
        ):
            calls[name].append(KernelCall(x.nbytes, residual is not None, settings[2] is not None))
        return y

    def watched_region(listed, tensors, buffers, *rest):
        found = at_once(listed, tensors, buffers, *rest)
        if not isinstance(found, steps.Cut):
            means = buffers[:: len(steps.BUFFERS)]
            norms = zip(means, found[1], _in_region(listed), strict=True)
            for place, (mean, size, facts) in enumerate(norms, -len(means)):
                name = checked[place] if mean is None else by_mean[mean.data_ptr()]
                calls[name].append(KernelCall(size, *facts))
        return found

    with (
        mock.patch.object(instances, "_is_usual", watched_check),
        mock.patch.object(eager, "run", watched),
        mock.patch.object(regions, "forward", watched_region),
    ):
        yield calls


@contextmanager
def regions_run(converted):
    """Collects, for each region with convolutions that runs, the names of those."""
    layers = (item for item in converted.named_modules() if isinstance(item[1], _LAYERS))
    names, found, at_once = {m.weight: name for name, m in layers}, set(), regions.forward

    def watched(listed, tensors, *rest):
        convolutions = tuple(names[t] for t in tensors if t in names)
        result = at_once(listed, tensors, *rest)
        if convolutions and not isinstance(result, steps.Cut):
            found.add(convolutions)
        return result

    with mock.patch.object(regions, "forward", watched):
        yield found


@dataclass
class _LayerOutput:
    layer: nn.Module
    tensor: torch.Tensor
    readers: set = field(default_factory=set)
    """The norms that take it as their input, and None if anything else uses it."""


class _Readers(TorchDispatchMode):
    """Sees every operator that uses the result of a convolution or a linear layer."""

    def __init__(self):
        super().__init__()
        self.outputs = {}
        self.sources = defaultdict(set)
        self._norm = None

    def after_layer(self, layer, _, tensor):
        self.outputs[id(tensor)] = _LayerOutput(layer, tensor)

    def before_norm(self, norm, arguments):
        output = self.outputs.get(id(arguments[0]))
        self.sources[norm].add(output and output.layer)
        self._norm = norm

    def after_norm(self, *_):
        self._norm = None

    def note_use(self, value):
        for tensor in tensors_in(value):
            if id(tensor) in self.outputs:
                self.outputs[id(tensor)].readers.add(self._norm)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.note_use((args, kwargs))
        return operator(*args, **kwargs or {})


def foldable_norms(original, example):
    """The names of the norms that always read one layer's result, which nothing else uses."""
    norms, watcher = norms_of(original), _Readers()
    with ExitStack() as hooks:
        for module in original.modules():
            if isinstance(module, _LAYERS):
                hooks.enter_context(module.register_forward_hook(watcher.after_layer))
        for norm in norms.values():
            hooks.enter_context(norm.register_forward_pre_hook(watcher.before_norm))
            hooks.enter_context(norm.register_forward_hook(watcher.after_norm))
        with torch.no_grad(), watcher:
            watcher.note_use(call(original, example))
    readers = defaultdict(set)
    for output in watcher.outputs.values():
        readers[output.layer] |= output.readers
    return {
        name
        for name, norm in norms.items()
        if [readers[layer] for layer in watcher.sources[norm]] == [{norm}]
    }
