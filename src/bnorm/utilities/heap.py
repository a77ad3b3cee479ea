"""Keeping glibc's heap from shrinking between two steps.

glibc hands the free end of its heap back to the system. A training step frees nearly all that it
has allocated, so the next would fault every page in again. One small block near the end prevents
that, while all below it stays free for anyone. No setting of the allocator changes, and with any
other allocator this does nothing.
"""

from bnorm.utilities.system import PAGE, c_function, has_glibc

# A stop leaves room below it for this many more such blocks, which a framework's next operator
# needs for a moment. Pages that nobody touches cost nothing.
_HEADROOM = 2
# glibc would cache a smaller block once that is freed, where it would go on holding the heap.
_STOP_BYTES = 2048


class _Stop:
    """The start of the last of a few blocks from `malloc`. All the rest is given back."""

    def __init__(self, size: int) -> None:
        self._free, allocate = c_function("free", 1), c_function("malloc", 1)
        *others, last = sorted(allocate(size) for _ in range(_HEADROOM + 1))
        self.address: int = c_function("realloc", 2)(last, _STOP_BYTES)
        for address in others:
            self._free(address)

    def __del__(self) -> None:
        self._free(self.address)


_IS_GLIBC = has_glibc()
_stops: list[_Stop] = []


def _is_in_heap(address: int) -> bool:
    return _IS_GLIBC and address < c_function("sbrk", 1)(0)


def hold(address: int, size: int) -> bool:
    """Keeps the heap from shrinking past this new block. Returns whether the block is below a stop,
    and so will be used again."""
    if any(address < stop.address for stop in _stops):
        return True
    if not _is_in_heap(address):
        return False
    # The allocator found no room lower down, so further such blocks lie higher still. It asks
    # for a little more to align a block, and so has passed over holes of just this size.
    stop = _Stop(size + PAGE)
    if is_above := address < stop.address and _is_in_heap(stop.address):
        _stops[:] = [stop]
    return is_above


def release() -> None:
    """Gives back the pages that the stop has held, even if other blocks lie above them by now."""
    if _stops:
        _stops.clear()
        c_function("malloc_trim", 1)(0)
