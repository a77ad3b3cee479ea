"""Sweeps a tile as planar or as interleaved, so that no stage has to know its layout."""

from bnorm.backends.cpu.kernels import interleaved, planar
from bnorm.backends.cpu.kernels.cursor import Work
from bnorm.backends.cpu.kernels.frame import Frame, Tile


def sweep(frame: Frame, tile: Tile, work: Work) -> None:
    family = planar if frame.signature.family == "planar" else interleaved
    family.sweep(frame, tile, work)
