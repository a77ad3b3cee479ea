"""Runs a call on stand-ins for the arrays that a back end cannot take as they are."""

from typing import Any

import numpy as np

from bnorm.arrays.allocate import allocator
from bnorm.core.call import Arrangement, Copy
from bnorm.core.dtypes import FLOAT64, Array
from bnorm.core.plan import OPERANDS, PARAMETER_GRADIENTS, TENSORS, Runner, Step


class StandIns:
    def __init__(
        self,
        step: Step,
        copies: dict[str, Copy],
        arranged: Arrangement,
        written: frozenset[str],
        accumulate: frozenset[str],
        hosts: dict[str, int],
    ) -> None:
        """`hosts` has the position of a fresh result for each copy that can be made in one."""
        self._channels, self._lined_up = arranged.channels, arranged.lined_up
        self._written, self._accumulate, self._hosts = written, accumulate, hosts
        self._slots = {name: OPERANDS[step].index(name) for name in copies}
        self._allocators = {
            name: allocator(s.shape, s.dtype, self._channels.order if name in TENSORS else None)
            for name, (_, s) in copies.items()
        }

    def run(self, runner: Runner, operands: list[Any]) -> None:
        staged = list(operands)
        with np.errstate(all="ignore"):
            for name, slot in self._slots.items():
                host = self._hosts.get(name)
                staged[slot] = self._allocators[name]() if host is None else operands[host]
                self._fill(name, staged[slot], operands[slot])
            runner(*staged)
            for name, slot in self._slots.items():
                if name in self._written:
                    self._copy_back(name, staged[slot], operands[slot])

    def _fill(self, name: str, stand_in: Array, operand: Array) -> None:
        if name in PARAMETER_GRADIENTS:
            stand_in.fill(0)
        elif name not in TENSORS:
            self._channels.arranged(stand_in)[...] = operand.reshape(self._lined_up[name])
        elif name not in self._written or name in self._accumulate:
            stand_in[...] = operand.reshape(stand_in.shape)

    def _copy_back(self, name: str, stand_in: Array, operand: Array) -> None:
        values = stand_in if name in TENSORS else self._channels.arranged(stand_in)
        if name in PARAMETER_GRADIENTS:
            lined_up = self._lined_up[name.removeprefix("d")]
            broadcast = tuple(a for a, size in enumerate(lined_up) if size != values.shape[a])
            values = np.asarray(values.sum(broadcast)).reshape(operand.shape)
            if name in self._accumulate:
                values = values + operand.astype(FLOAT64)
        operand[...] = values.reshape(operand.shape)
