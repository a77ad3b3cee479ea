"""The `bnorm` command."""

import click

from bnorm.cli.bench import bench


@click.group()
@click.version_option(package_name="bnorm")
def main() -> None:
    """Batch normalization at the speed of memory."""


main.add_command(bench)
