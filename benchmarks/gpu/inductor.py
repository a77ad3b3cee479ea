"""Counts the work of the kernels that `torch.compile` writes for an H100, without a GPU.

The graphs, the kernels and their launch configurations all come from Inductor, through private
interfaces of torch 2.13. Nothing is allocated or run.
"""

import contextlib
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch._inductor import compile_fx
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import KernelCallLine
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.gpu.machine_code import Instruction, MachineCode, disassemble

_ACCESS = re.compile(r"tl\.(load|store)\((\w+)")
_POLICIES = {"evict_first": ".EF", "evict_last": ".EL"}
_CUDA = torch.device("cuda", 0)
_H100 = DeviceProperties(
    type="cuda",
    index=0,
    multi_processor_count=132,
    cc=90,
    major=9,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)


class Counts(NamedTuple):
    launches: int
    bytes_moved: float
    """Global memory read and written, each element once per sweep of a kernel over its buffer."""
    instructions: float
    """Machine instructions executed, summed over all threads of all launches."""
    registers: int
    """The most that any of the kernels takes per thread."""


class _Launch(NamedTuple):
    source: str
    arguments: list[int]
    """The size in bytes of each buffer, and the value of each integer."""


class _Stop(BaseException):
    """Ends a compilation early. Inductor would wrap an `Exception` in an error of its own."""


def step_counts(
    shape: tuple[int, ...], channels_last: bool, dtype: torch.dtype
) -> tuple[Counts, Counts]:
    """The forward and the backward pass of a compiled batch norm and ReLU in training."""
    with _pretend_h100():
        forward, backward = (
            [_count(launch) for launch in launches]
            for launches in _trace(shape, channels_last, dtype)
        )
    return _total(forward), _total(backward)


def _total(counts: list[Counts]) -> Counts:
    launches, moved, instructions, registers = zip(*counts, strict=True)
    return Counts(sum(launches), sum(moved), sum(instructions), max(registers))


@contextlib.contextmanager
def _pretend_h100() -> Iterator[None]:
    with (
        # Inductor would move Triton's cache for the rest of the process.
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=triton.knobs.cache.dir),
        torch._inductor.config.patch(
            compile_threads=1, fx_graph_cache=False, autotune_local_cache=False
        ),
        torch._functorch.config.patch(
            force_non_lazy_backward_lowering=True, enable_autograd_cache=False
        ),
        mock.patch.object(DeviceProperties, "create", return_value=_H100),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch("torch._inductor.compile_fx._check_triton_bf16_support"),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        # This pass drops "+ 0" and "* 1", which the step lacks, and whatever is computed on "meta".
        mock.patch("torch._inductor.fx_passes.joint_graph.remove_no_ops"),
    ):
        yield


def _trace(shape: tuple[int, ...], channels_last: bool, dtype: torch.dtype) -> list[list[_Launch]]:
    """The launches of the forward graph and those of the backward graph.

    Autograd refuses even fake CUDA tensors in a CPU build, and for CPU tensors batch norm saves its
    statistics in the type of `x`. So the step is traced on "meta" and then lowered for CUDA.
    """
    graphs: list[list[_Launch]] = []

    def step(x: torch.Tensor, *vectors: torch.Tensor) -> torch.Tensor:
        return torch.relu(torch.nn.functional.batch_norm(x, *vectors, True, 0.1, 1e-5))

    def record(graph: GraphLowering) -> None:
        def size(name: Any) -> int:
            if not isinstance(name, str):
                return int(name)
            return int(graph.get_numel(name)) * graph.get_dtype(name).itemsize

        text = graph.codegen()[0].value
        if re.search(r"^[^#\n]*(torch\.ops\.aten|extern_kernels)\.", text, re.M):
            raise RuntimeError("Inductor calls a kernel that is not Triton's")
        sources = dict(re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", text, re.S))
        calls = [line for line in graph.wrapper_code.lines if isinstance(line, KernelCallLine)]
        graphs.append([_Launch(sources[c.kernel_name], [*map(size, c.call_args)]) for c in calls])
        # Inductor may pad what it saves, and the backward graph is compiled for those strides.
        if (strides := torch._guards.TracingContext.get().output_strides) is not None:
            strides += [tuple(map(int, out.get_stride())) for out in graph.graph_outputs]
        raise _Stop

    def lower(module: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        for node in module.graph.nodes:
            node.meta.pop("val", None)
            if "device" in node.kwargs:
                node.update_kwarg("device", _CUDA)
        module.recompile()
        with inputs[0].fake_mode:
            inputs = [t.new_empty_strided(t.shape, t.stride(), device=_CUDA) for t in inputs]
        with contextlib.suppress(_Stop):
            compile_fx.compile_fx_inner(module, inputs, **options)
        return mock.Mock(side_effect=_Stop, _boxed_call=True)

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        return compile_fx.compile_fx(module, inputs, inner_compile=lower)

    x = torch.empty(shape, dtype=dtype, device="meta")
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1).detach()
    vectors = [torch.empty(shape[1], device="meta", requires_grad=i >= 2) for i in range(4)]
    # Dynamo compiles one function only a few times, unless it forgets the earlier ones.
    torch._dynamo.reset_code(step.__code__)
    with mock.patch.object(GraphLowering, "compile_to_module", record), contextlib.suppress(_Stop):
        compiled = torch.compile(step, backend=backend, dynamic=False, fullgraph=True)
        compiled(x.requires_grad_(), *vectors)
    return graphs


def _count(launch: _Launch) -> Counts:
    """Counts the launch with the configuration that executes the fewest instructions."""
    # The heuristics for persistent reductions take other blocks where they find no CUDA.
    with mock.patch("torch.cuda.is_available", return_value=True):
        module = PyCodeCache.load(launch.source)
    (tuner,) = (value for value in vars(module).values() if isinstance(value, CachingAutotuner))
    arguments = dict(zip(tuner.fn.arg_names, launch.arguments, strict=False))
    # A buffer is swept once per loop, even where the sweep is written as several loads.
    sweeps = [{*_ACCESS.findall(part)} for part in tuner.fn.src.split(" in tl.range(")]
    moved = sum(arguments[name] for sweep in sweeps for _, name in sweep)

    def count(config: triton.Config) -> Counts:
        meta = tuner._create_compile_meta(config)
        asm = triton.compile(
            ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]),
            target=GPUTarget("cuda", _H100.cc, _H100.warp_size),
            options=tuner._create_compile_options(config, meta),
        ).asm
        code = disassemble(asm["cubin"])
        threads = config.num_warps * _H100.warp_size
        blocks = math.prod(GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(arguments))
        rounds = triton.cdiv(arguments.get("r0_numel", 1), config.kwargs.get("R0_BLOCK", 1))
        trips = _trips(code, _bytes_loaded(asm["ttgir"], rounds)) if code.loops else []
        return Counts(1, moved, blocks * threads * code.executed(trips), code.registers)

    candidates = [count(config) for config in tuner.configs]
    # Inductor also tries half the block for a reduction whose registers limit its occupancy.
    if tuner._could_rblock_scale:
        tuner.compile_results = [
            SimpleNamespace(config=config, kernel=SimpleNamespace(n_regs=counts.registers))
            for config, counts in zip(tuner.configs, candidates, strict=True)
        ]
        candidates += map(count, tuner._iter_rblock_scale_candidates())
    return min(candidates, key=lambda counts: counts.instructions)


def _bytes_loaded(ttgir: str, rounds: int) -> Counter[str]:
    """What a thread loads under each eviction policy, if the source loops `rounds` times."""
    layouts = dict(re.findall(r"(#\w+) = #ttg\.blocked<(.*)>", ttgir))
    loads = r"^( +)%.* tt\.load .*(evict_\w+).* tensor<(\d+)x(\d+)x!tt\.ptr<\D+(\d+)>, (#\w+)>"
    total: Counter[str] = Counter()
    for indent, policy, *sizes, bits, layout in re.findall(loads, ttgir, re.M):
        # Only the statements in a loop are indented further than the function's body.
        size = int(bits) // 8 * (rounds if len(indent) > 4 else 1)
        axes = zip(sizes, *re.findall(r"\[(\d+), (\d+)\]", layouts[layout])[:3], strict=True)
        for length, run, lanes, warps in (map(int, axis) for axis in axes):
            size *= max(min(length, run), length // (lanes * warps))
        total[_POLICIES[policy]] += size
    return total


def _trips(code: MachineCode, needed: Counter[str]) -> list[float]:
    """How often each loop runs for a thread to load the `needed` bytes under each policy.

    The compilers peel and unroll loops, so a loop loads only what the code around it leaves.
    Inductor marks the last sweep over a buffer with another policy, which tells two loops apart.
    """

    def loaded(instructions: list[Instruction], policy: str) -> int:
        return sum(i.global_bytes("LDG") for i in instructions if policy in i.opcode)

    trips: list[float] = []
    for body in code.loops:
        own = [p for p in needed if [loop for loop in code.loops if loaded(loop, p)] == [body]]
        found = {1 + (needed[p] - loaded(code.main_path, p)) / loaded(body, p) for p in own}
        if len(found) != 1 or min(found) < 1 or min(found) % 1:
            raise RuntimeError(f"a loop's loads establish no whole trip count: {sorted(found)}")
        trips += found
    return trips
