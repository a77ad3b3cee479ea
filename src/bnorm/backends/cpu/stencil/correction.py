"""The last stage of a backward pass under batch statistics, which turns the gradient by z into dx.

It works in place, in the order of memory, on what the stage before the last has left in cache.
"""

from collections.abc import Callable

from bnorm.backends.cpu.stencil.frame import BEFORE, SLOPE, Band, Frame
from bnorm.backends.vector import Lanes, Pointer, Value
from bnorm.core import formulas
from bnorm.core.formulas import Affine, Slope

# The hardware's own prefetching starts anew on every page.
_FETCH_BYTES_AHEAD = 1024
# Such a function takes a slot, and gives that coefficient of one channel or of a vector of them.
_Coefficients = Callable[[int], Value]


def _gradient(x: Pointer, dx: Pointer, at: Lanes, coefficient: _Coefficients) -> Value:
    affine = Affine(*(coefficient(BEFORE + i) for i in range(len(Affine._fields))))
    slope = Slope(*(coefficient(SLOPE + i) for i in range(len(Slope._fields))))
    return formulas.input_gradient(dx[at], formulas.scaled_deviation(x[at], affine), affine, slope)


def _correct_run(
    frame: Frame, x: Pointer, dx: Pointer, length: Value, find: Callable[[Value], _Coefficients]
) -> None:
    """Corrects `length` consecutive elements of dx, which must be at least a vector.

    The last vector overlaps the one before, and so is computed first. `find` gives a vector's
    coefficients, from the place where the vector would start if it did not overlap.
    """
    lanes = frame.lanes
    last, start_of_last = Lanes(length - lanes, lanes), (length - 1) & -lanes
    of_last = _gradient(x, dx, last, find(start_of_last))
    with frame.b.loop(0, start_of_last, lanes) as start:
        for tensor in (x, dx):
            (tensor + start + _FETCH_BYTES_AHEAD // x.dtype.itemsize).prefetch(1)
        dx[Lanes(start, lanes)] = _gradient(x, dx, Lanes(start, lanes), find(start))
    dx[last] = of_last


def _along_channels(frame: Frame, band: Band) -> None:
    channels, first = frame.tiles.channels, frame.first_channel
    x, dx = (frame.stretch(name, first, band) for name in ("x", "dx"))
    with frame.b.loop(0, x.length * channels, channels) as position:
        source, target = x.first + position, dx.first + position

        def coefficients(start: Value) -> _Coefficients:
            own = frame.coefficients(first + start)
            return lambda slot: own[frame.slot(slot)]

        _correct_run(frame, source, target, frame.stop_channel - first, coefficients)


def _along_planes(frame: Frame, band: Band) -> None:
    """Corrects dx with channels first, where a band takes a share of the sample's whole planes in
    place of its own rows."""
    b, t, lanes = frame.b, frame.tiles, frame.lanes
    first, stop, number = frame.first_channel, frame.stop_channel, band.row // t.band_rows
    plane = t.rows * t.columns
    with b.loop(*(first + (stop - first) * n // t.bands for n in (number, number + 1))) as channel:
        start = channel & -lanes
        own = frame.coefficients(start) + (channel - start.min(stop - lanes))
        values = [own[slot * lanes] for slot in range(SLOPE + len(Slope._fields))]
        x, dx = (
            frame.vector(n) + (band.sample * t.channels + channel) * plane for n in ("x", "dx")
        )
        for fills_vectors in b.either(plane >= lanes):
            if fills_vectors:
                _correct_run(frame, x, dx, plane, lambda _, values=values: values.__getitem__)  # type: ignore[misc]
                continue
            with b.loop(0, plane) as i:
                dx[i] = _gradient(x, dx, Lanes(i), values.__getitem__)


def correct(frame: Frame) -> None:
    with frame.pieces() as (band, _):
        (_along_channels if frame.signature.is_channels_last else _along_planes)(frame, band)
