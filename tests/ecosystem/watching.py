"""What really happens in a run of a model, found without any of bnorm's own analysis."""

import math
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
from ecosystem.architectures import call, norms_of

_LAYERS = (nn.modules.conv._ConvNd, nn.Linear)


class KernelCall(NamedTuple):
    nbytes: int
    has_add: bool
    has_activation: bool
    has_convolution: bool = False

    @property
    def is_fused(self):
        return self.has_add or self.has_activation or self.has_convolution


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
        for name, norm in norms_of(original).items():

            def note(_, arguments, name=name):
                sizes[name].append(arguments[0].nbytes)

            hooks.enter_context(norm.register_forward_pre_hook(note))
        yield sizes


@contextmanager
def kernel_calls(converted):
    """Collects the calls of each norm that reach bnorm's kernels. Hooks would prevent fusion."""
    names = {norm.running_mean.data_ptr(): name for name, norm in norms_of(converted).items()}
    calls, repeat, at_once = defaultdict(list), eager.run, regions.forward

    def watched(tensors, counter, momentum, eps, settings, *rest, **keywords):
        y = repeat(tensors, counter, momentum, eps, settings, *rest, **keywords)
        if y is not None:
            x, _, residual, mean, *_ = tensors
            seen = KernelCall(x.nbytes, residual is not None, settings[2] is not None)
            calls[names[mean.data_ptr()]].append(seen)
        return y

    def watched_region(listed, tensors, buffers, scalars):
        shape = tensors[0].shape
        y = at_once(listed, tensors, buffers, scalars)
        means = iter(buffers[:: len(steps.BUFFERS)])
        for step, weight in zip(listed, tensors[steps.WEIGHTS :: 2], strict=True):
            if isinstance(y, steps.Cut):
                break
            if isinstance(step, steps.ConvolutionStep):
                along = zip(step.windows(weight.shape[2:]), shape[2:], strict=True)
                shape = shape[0], len(weight), *(window.outputs(n) for window, n in along)
            elif isinstance(step, steps.NormStep) and step.settings is not None:
                size = math.prod(shape) * y.element_size()
                seen = KernelCall(size, step.has_residual, step.activation is not None, True)
                calls[names[next(means).data_ptr()]].append(seen)
        return y

    with (
        mock.patch.object(eager, "run", watched),
        mock.patch.object(regions, "forward", watched_region),
    ):
        yield calls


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
