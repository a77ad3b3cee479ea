"""Reads an NVIDIA binary with the disassembler that Triton ships, and counts what it holds."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from triton import knobs

# Arithmetic, comparisons, conversions and the seeds of divisions all share the float64 units.
_FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)\b|\S*(F64|64H)\b")
_ACCESS_BITS = re.compile(r"\.[US]?(8|16|64|128)\b")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str

    @property
    def target(self) -> int:
        """The address that a branch or a call goes to."""
        return int(self.operands.rpartition("0x")[2], 16)

    @property
    def is_float64(self) -> bool:
        return bool(_FLOAT64.match(self.opcode))

    def global_bytes(self, kind: str) -> int:
        """How much one thread moves, if this is an "LDG" or "STG" as `kind` asks."""
        if self.opcode.partition(".")[0] != kind:
            return 0
        bits = _ACCESS_BITS.search(self.opcode)
        return int(bits[1]) // 8 if bits else 4


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    """The local memory of a thread, which is where registers spill."""
    instructions: list[Instruction]

    @property
    def float64_instructions(self) -> int:
        """How many the whole binary holds, with the subroutines for rare operands."""
        return sum(i.is_float64 for i in self.instructions)

    @property
    def main_path(self) -> list[Instruction]:
        """The kernel without its subroutines, which follow it."""
        calls = (i.target for i in self.instructions if i.opcode.startswith("CALL"))
        end = min(calls, default=self.instructions[-1].address)
        return [i for i in self.instructions if i.address < end]

    @property
    def loops(self) -> list[list[Instruction]]:
        """The bodies of the innermost loops that read global memory, in order."""
        path = self.main_path
        spans = [(i.target, i.address) for i in path if i.opcode.startswith("BRA")]
        bodies = [[i for i in path if low <= i.address <= high] for low, high in spans]
        reading = [body for body in bodies if any(i.global_bytes("LDG") for i in body)]
        return [body for body in reading if not any({*other} < {*body} for other in reading)]

    def executed(self, trips: Sequence[float], *, only_float64: bool = False) -> float:
        """The instructions of a thread that goes through each of `loops` that many times."""

        def count(instructions: list[Instruction]) -> int:
            return sum(i.is_float64 or not only_float64 for i in instructions)

        repeated = (count(body) * (n - 1) for body, n in zip(self.loops, trips, strict=True))
        return count(self.main_path) + sum(repeated)


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(cubin: bytes) -> tuple[int, int]:
    """A thread's registers and bytes of stack. This is much quicker than `disassemble`."""
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage"))
    return int(registers), int(stack)


def disassemble(cubin: bytes) -> MachineCode:
    text = _dump(cubin, "-sass")
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([\w.]+) ?(.*?) ?;", text)
    instructions = [Instruction(int(at, 16), op, rest) for at, op, rest in lines if op != "NOP"]
    return MachineCode(*resources(cubin), instructions)
