"""Reads an NVIDIA binary with the disassembler that Triton ships."""

import re
import subprocess
import tempfile

from triton import knobs

# Arithmetic, comparisons, conversions and the seeds of divisions all share the float64 units.
_FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)\b|\S*(F64|64H)\b")


def _dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(cubin):
    """A thread's registers, and its bytes of stack, which is where registers spill."""
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage"))
    return int(registers), int(stack)


def float64_instructions(cubin):
    """How many the whole binary holds, with the subroutines for rare operands."""
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([\w.]+)", _dump(cubin, "-sass"))
    return sum(bool(_FLOAT64.match(opcode)) for opcode in opcodes)
