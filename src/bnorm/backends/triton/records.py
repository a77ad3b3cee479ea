"""Reads and sums the records that an earlier launch has left, for a few channels at a time."""

from collections.abc import Callable, Sequence

from bnorm.backends.triton.frame import Frame, SlabVectors
from bnorm.backends.triton.source import INT32, Value, Variable
from bnorm.backends.triton.tiling import COEFFICIENT_RECORDS
from bnorm.core.dtypes import FLOAT64, INT64


class Records:
    """The records of one program's channels. The frame's block is records by channels.

    The records lie in the scratch, unless `given` names a float64 operand that has them: "moments"
    with one for each rank, or "runs" with one for each run of a ghost batch.
    """

    def __init__(self, frame: Frame, given: str | None = None) -> None:
        self._frame, self.given = frame, given
        self._name, self._first = (given, 0) if given else ("scratch", COEFFICIENT_RECORDS)
        width = frame.form.block[1]
        index = frame.program * width + frame.arange(width)
        exists = index < frame.size("channels")
        self.channels = SlabVectors(frame, index, exists, owns=exists)

    def first(self, fields: int) -> list[Value]:
        return self.channels.read_record(self._name, fields, self._first)

    def sums(
        self, fields: int, addends: Callable[[list[Value]], Sequence[Value]], count: int
    ) -> list[Value]:
        """Sums the `count` values that `addends` makes of each record's `fields`, into float64.

        The first addend is a number of values, and is summed as an integer. One block is summed as
        a tree, in the records' own type. Absent records hold zeros.
        """
        frame, k, (height, width) = self._frame, self._frame.k, self._frame.form.block
        dtypes = [INT64, *[FLOAT64] * (count - 1)]
        totals = [Variable(k.number(0, dtype, (width,))) for dtype in dtypes]
        stop = frame.size("records") + self._first
        with k.loop(k.number(self._first, frame.index), stop, height) as first:
            record = first + frame.arange(height).as_column()
            size, *others = addends(
                self.channels.read_record(self._name, fields, record, record < stop)
            )
            exact_size = size.to(INT64 if self.given else INT32)
            for total, addend, dtype in zip(totals, (exact_size, *others), dtypes, strict=True):
                total.set(total.get() + addend.sum(0).to(dtype))
        return [total.get().to(FLOAT64) for total in totals]
