"""Pickles of converted modules name this module."""

from bnorm.torch.nn.chains import EMPTY
from bnorm.torch.nn.converting import restore

__all__ = ["EMPTY", "restore"]
