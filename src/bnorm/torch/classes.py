"""Keeps `restore` importable from here, because pickles of converted modules name this module."""

from bnorm.torch.nn.converting import restore

__all__ = ["restore"]
