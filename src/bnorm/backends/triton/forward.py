"""The forward pass: in one launch, or as `moments.reduce`, `finish` and `apply`."""

from bnorm.backends.triton import moments
from bnorm.backends.triton.families import tile_of
from bnorm.backends.triton.frame import Frame
from bnorm.backends.triton.records import Records
from bnorm.backends.triton.source import Value
from bnorm.backends.triton.tile import Tile
from bnorm.core import passes
from bnorm.core.activation import Function
from bnorm.core.formulas import Affine


def _output(tile: Tile, affine: Affine[Value], activation: Function | None) -> None:
    constants = tile.frame.constants(activation)
    tile.each(lambda block: passes.output(block, affine, activation, constants))


def whole(frame: Frame, rule: passes.Rule, activation: Function | None) -> None:
    tile = tile_of(frame)
    batch = None if rule.mode == "given" else moments.of_tile(tile).moments()
    used = passes.statistics(tile.channels, batch, rule)
    tile.channels.write_record("statistics", used)
    _output(tile, tile.channels.affine(used), activation)


def finish(frame: Frame, rule: passes.Rule, from_ranks: bool) -> None:
    records = Records(frame, given=from_ranks)
    used = passes.statistics(records.channels, moments.merged(records), rule)
    records.channels.write_record("statistics", used)
    records.channels.write_record("scratch", records.channels.affine(used))


def apply(frame: Frame, activation: Function | None) -> None:
    tile = tile_of(frame, backwards=True)
    _output(tile, Affine(*tile.channels.read_record("scratch", len(Affine._fields))), activation)


def repeat(frame: Frame, activation: Function | None) -> None:
    """Writes the output again, from the statistics of an earlier pass."""
    tile = tile_of(frame)
    _output(tile, tile.channels.affine(tile.channels.statistics()), activation)
