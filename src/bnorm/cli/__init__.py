"""The `bnorm` command."""

import io
import sys

import click

from bnorm.cli import apply, bench, inspect, shader, stats


@click.group(commands=[apply.apply, stats.stats, inspect.inspect, shader.shader, bench.bench])
@click.version_option(package_name="bnorm")
def main() -> None:
    """Batch normalization at the speed of memory."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
