"""Binds fused commands to a workspace's arrays, as one function that takes no arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bnorm import backends
from bnorm.arrays.convert import as_tensor
from bnorm.core.plan import Host
from bnorm.graph import steps
from bnorm.graph.commands import Command, names_in
from bnorm.graph.workspace import Workspace


def _in_turn(calls: list[steps.LoweredCommand], host: Host) -> Callable[[], None]:
    bound = [(call.program.bind(host), call.operands) for call in calls]

    def run() -> None:
        for runner, operands in bound:
            runner(*operands)

    return run


class _CudaGraph:
    """The first run launches the kernels, and then captures them for later ones."""

    def __init__(self, launch: Callable[[], None], device: Any) -> None:
        import torch

        self._cuda, self._device = torch.cuda, device
        self._launch = launch
        self._graph: Any = None

    def __call__(self) -> None:
        cuda = self._cuda
        with cuda.device(self._device):
            if cuda.is_current_stream_capturing():
                self._launch()
            elif self._graph is not None:
                self._graph.replay()
            else:
                self._launch()
                graph = cuda.CUDAGraph()
                with cuda.graph(graph, stream=cuda.Stream(), capture_error_mode="thread_local"):
                    self._launch()
                self._graph = graph


def backend_for(ws: Workspace, backend: Any) -> str:
    name = backends.check(backend, backends.FOR_TAPES)
    on_gpu = ws.device is not None and ws.device.type == "cuda"
    if on_gpu and backend not in (None, backends.AUTO, "triton"):
        raise ValueError(f"backend is {backend!r}, but the workspace is on {ws.device}")
    if not on_gpu and name != "triton":
        return name
    import torch

    from bnorm.torch.dispatch import devices

    devices.backend_for(ws.device or torch.device("cpu"), devices.check_backend("triton"))
    return "triton"


def lowered(commands: Sequence[Command], ws: Workspace, backend: str) -> list[steps.LoweredCommand]:
    """Lowers each command, with its arrays in the form that the back end takes."""
    make: Callable[[list[Any]], Any] = np.array
    if backends.ABILITIES[backend].is_for_gpus:
        import torch

        arrays = {n: ws[n] if ws.device else as_tensor(ws[n]) for n in names_in(commands)}
        make = functools.partial(torch.tensor, dtype=torch.float64, device=ws.device or "cpu")
    else:
        arrays = {name: ws._memory.to_host(ws[name]) for name in names_in(commands)}
    return [steps.lower(command, arrays, ws._strides, backend, make) for command in commands]


def prepare(commands: Sequence[Command], ws: Workspace, backend: str) -> Callable[[], None]:
    calls, can = lowered(commands, ws, backend), backends.ABILITIES[backend]
    if can.is_for_cpus:
        return backends.sequence([(call.program, call.operands) for call in calls])
    if not (can.is_for_gpus and calls):
        return _in_turn(calls, Host(1))
    from bnorm.torch.dispatch.calls import host_on

    device = calls[0].operands[0].device
    launch = _in_turn(calls, host_on(device))
    return _CudaGraph(launch, device) if device.type == "cuda" else launch
