"""Picks the planar or the interleaved `Tile`, so that no stage has to know its layout."""

from bnorm.backends.triton.frame import Frame
from bnorm.backends.triton.interleaved import Interleaved
from bnorm.backends.triton.planar import Planar
from bnorm.backends.triton.tile import Tile


def tile_of(frame: Frame, *, backwards: bool = False) -> Tile:
    family = Planar if frame.form.family == "planar" else Interleaved
    return family(frame, backwards=backwards)
