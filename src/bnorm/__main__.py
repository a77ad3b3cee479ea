"""Runs the command line for `python -m bnorm`."""

from bnorm.cli import main

main()
