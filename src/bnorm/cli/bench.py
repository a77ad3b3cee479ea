"""`bnorm bench`, which times one layer on the CPU or on a GPU and prints the tables."""

import importlib.util
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bnorm.bench import cases, contenders, heaps, report
from bnorm.bench.cpu import CpuBenchmark
from bnorm.bench.processes import BenchmarkError
from bnorm.cli.options import one_line_errors
from bnorm.utilities.files import check_writable, replacing

if TYPE_CHECKING:
    from bnorm.bench.gpu import GpuBenchmark


def _on_gpu(quick: bool, only: str, rehearse: bool) -> "GpuBenchmark":
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise ValueError("--gpu needs torch and triton, which the `gpu` extra has")
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    from bnorm.bench.gpu import GpuBenchmark

    return GpuBenchmark(only, rehearse, with_compile=not quick)


@click.command()
@click.option("--quick", is_flag=True, help="A few shapes and no torch.compile: under a minute.")
@click.option("--gpu", is_flag=True, help="The GPU kernels, in three dtypes: up to eight minutes.")
@click.option("--rehearse", is_flag=True, help="With --gpu: on the CPU, in Triton's interpreter.")
@click.option("--only", metavar="TEXT", default="", help="Only the cases whose name holds TEXT.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*contenders.PEERS, "none"]),
    help="Only this peer; may be repeated.  [default: all that are installed]",
)
@click.option(
    "--allocator",
    "allocators",
    multiple=True,
    type=click.Choice(list(heaps.ENVIRONMENTS)),
    help="Only this heap.  [default: both]",
)
@click.option("--dtype", type=click.Choice(cases.DTYPES), default="float32", show_default=True)
@click.option("--no-relu", is_flag=True, help="The norm alone.")
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write every time."
)
@one_line_errors
def bench(
    quick: bool,
    gpu: bool,
    rehearse: bool,
    only: str,
    peers: tuple[str, ...],
    allocators: tuple[str, ...],
    dtype: str,
    no_relu: bool,
    json_path: Path | None,
) -> None:
    """Check a norm with ReLU, then time it in turns beside a copy and the installed peers."""
    if gpu and (peers or allocators or no_relu or dtype != "float32"):
        raise click.UsageError("--gpu takes no --peer, --allocator, --dtype or --no-relu")
    if rehearse and not gpu:
        raise click.UsageError("--rehearse goes only with --gpu")
    if json_path:
        check_writable(json_path)
    benchmark = (
        _on_gpu(quick, only, rehearse)
        if gpu
        else CpuBenchmark(quick, only, peers, allocators, dtype, "none" if no_relu else "relu")
    )
    count = itertools.count(1)
    try:
        results = benchmark.run(
            lambda case: click.echo(f"{next(count)}/{benchmark.length} {case}", err=True)
        )
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from None
    click.echo(report.page(results))
    if json_path:
        with replacing(json_path) as draft:
            draft.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if results.get("wrong"):
        raise click.ClickException(results["wrong"][0])
