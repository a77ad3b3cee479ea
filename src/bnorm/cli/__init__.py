"""The `bnorm` command."""

import click

from bnorm.cli.bench import bench
from bnorm.cli.shader import shader


@click.group()
@click.version_option(package_name="bnorm")
def main() -> None:
    """Batch normalization at the speed of memory."""


for command in (bench, shader):
    main.add_command(command)
