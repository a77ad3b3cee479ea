"""The records that the tiles of an earlier launch have left, summed for a few channels."""

from collections.abc import Callable, Sequence

from bnorm.backends.triton.frame import Channels, Frame
from bnorm.backends.triton.source import Value, Variable
from bnorm.core.dtypes import FLOAT64


class Records:
    """The frame's block is of records by channels. They may be `given` as the operand `moments`."""

    def __init__(self, frame: Frame, *, given: bool = False) -> None:
        self._frame, self.given = frame, given
        self._name, self._first = ("moments", 0) if given else ("scratch", 1)
        width = frame.form.block[1]
        index = frame.program * width + frame.arange(width)
        exists = index < frame.size("channels")
        self.channels = Channels(frame, index, exists, owns=exists)

    def first(self, fields: int) -> list[Value]:
        return self.channels.read_record(self._name, fields, self._first)

    def sums(
        self, fields: int, addends: Callable[[list[Value]], Sequence[Value]], count: int
    ) -> list[Value]:
        """Records that do not exist hold zeros."""
        frame, k, block = self._frame, self._frame.k, self._frame.form.block
        totals = [Variable(k.number(0, FLOAT64, block)) for _ in range(count)]
        stop = frame.size("records") + self._first

        def add(first: Value) -> None:
            record = first + frame.arange(block[0]).as_column()
            values = self.channels.read_record(self._name, fields, record, record < stop)
            for total, addend in zip(totals, addends(values), strict=True):
                total.set(total.get() + addend)

        k.loop(k.number(self._first, frame.index), stop, block[0], add)
        return [total.get().sum(0) for total in totals]
