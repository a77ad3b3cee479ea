"""`bnorm bench`, which picks a benchmark of `bnorm.bench`, runs it and writes its results."""

import importlib.util
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from bnorm.bench import cases, contenders, report, runner, webgl
from bnorm.cli import plots
from bnorm.cli.options import PATH, one_line_errors
from bnorm.utilities.files import replacing


def _gpu_run(quick: bool, only: str, rehearse: bool) -> Any:
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise ValueError("--gpu needs torch and triton, which the `gpu` extra has")
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    from bnorm.bench import gpu

    return gpu.GpuBenchmark(only, rehearse, with_compile=not quick)


@click.command()
@click.option("--quick", is_flag=True, help="A few shapes and no torch.compile: under a minute.")
@click.option("--all", "everything", is_flag=True, help="Also steps in 16 bits, and without ReLU.")
@click.option("--sweep", is_flag=True, help="300 random layers beside torch.nn's.")
@click.option("--models", is_flag=True, help="Whole models through bnorm.torch, in float32.")
@click.option("--tape", is_flag=True, help="Replay, recording and estimates of bnorm.graph.")
@click.option("--gpu", is_flag=True, help="The GPU kernels, in three dtypes: up to eight minutes.")
@click.option("--rehearse", is_flag=True, help="With --gpu: on the CPU, in Triton's interpreter.")
@click.option("--webgl", "in_browser", is_flag=True, help="The shaders, in headless Chromium.")
@click.option(
    "--tfjs", type=PATH, metavar="FOLDER", help="With --webgl: a node_modules with the peer."
)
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
    type=click.Choice(list(runner.ALLOCATORS)),
    help="Only this allocator regime.  [default: both]",
)
@click.option("--dtype", type=click.Choice(cases.DTYPES), default="float32", show_default=True)
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write every time."
)
@click.option(
    "--markdown", type=click.Path(dir_okay=False, path_type=Path), help="Write the tables."
)
@click.option("--chart", type=PATH, metavar="IMAGE", help="Draw the layers' headline figures.")
@one_line_errors
def bench(
    quick: bool,
    everything: bool,
    sweep: bool,
    models: bool,
    tape: bool,
    gpu: bool,
    rehearse: bool,
    in_browser: bool,
    tfjs: Path | None,
    only: str,
    peers: tuple[str, ...],
    allocators: tuple[str, ...],
    dtype: str,
    json_path: Path | None,
    markdown: Path | None,
    chart: Path | None,
) -> None:
    """Check bnorm's results, then time it in turns beside a copy and the installed peers."""
    try:
        kinds = [
            name
            for name, on in (
                ("--sweep", sweep),
                ("--models", models),
                ("--tape", tape),
                ("--gpu", gpu),
                ("--webgl", in_browser),
            )
            if on
        ]
        if kinds and (everything or peers or allocators or chart or dtype != "float32"):
            raise ValueError(f"{kinds[0]} takes no --all, --peer, --allocator, --dtype or --chart")
        if len(kinds) > 1:
            raise ValueError(f"{' and '.join(kinds)} are separate runs")
        if (rehearse and not gpu) or (tfjs and not in_browser):
            raise ValueError("--rehearse goes only with --gpu, and --tfjs with --webgl")
        files = [path.resolve() for path in (json_path, markdown, chart) if path]
        if len(set(files)) < len(files):
            raise ValueError("--json, --markdown and --chart must name different files")
        run: Any
        if gpu:
            run = _gpu_run(quick, only, rehearse)
        elif in_browser:
            run = webgl.WebglBenchmark(quick, only, tfjs)
        elif tape:
            run = runner.CpuBenchmark.of_tapes(quick, only)
        elif sweep:
            run = runner.CpuBenchmark.of_sweep(quick, only)
        elif models:
            run = runner.CpuBenchmark.of_models(quick, only)
        else:
            run = runner.CpuBenchmark.of(quick, only, peers, allocators, dtype, everything)
    except ValueError as error:
        raise click.UsageError(str(error)) from None

    if chart:
        plots.check(chart)
    with ExitStack() as stack:
        drafts = {
            path: stack.enter_context(replacing(path)) for path in (json_path, markdown) if path
        }
        errors = Console(stderr=True, markup=False, highlight=False)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=errors, auto_refresh=False, transient=True) as progress:
            bar = progress.add_task("starting", total=run.length)

            def advance(finished: str) -> None:
                progress.update(bar, advance=1, description=finished, refresh=True)
                if not errors.is_terminal:
                    errors.print(f"{progress.tasks[0].completed}/{run.length} {finished}")

            try:
                results = run.measure(advance)
            except runner.BenchmarkError as error:
                raise click.ClickException(str(error)) from None

        report.show(results, Console(markup=False, highlight=False))
        if json_path:
            drafts[json_path].write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        if markdown:
            drafts[markdown].write_text(report.as_markdown(results), encoding="utf-8")
    if chart:
        plots.headline(results, chart)
    if results.get("wrong"):
        raise click.ClickException(results["wrong"][0])
