"""Parses a kernel's PTX into instructions whose operands are all rows of a register file.

Literals, parameters and special registers get rows too, which the driver fills in.
"""

import re
from typing import NamedTuple

# The first rows, as machine.h numbers them. The parameters follow.
FIXED_ROWS = ("%tid.x", "%laneid", "%ctaid.x")
_IGNORED = r"^\s*\.(loc|pragma)\b.*"
_STATEMENT = re.compile(r"(?:@(!?)(\S+) )?([a-z]\S*) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
_REGISTER = re.compile(r"%(p|r|rs|rd|f|fd)\d+|[A-Za-z_]\w*")


class UnknownInstruction(NotImplementedError):
    pass


class Instruction(NamedTuple):
    text: str
    opcode: str
    widths: tuple[int, ...]
    """How many registers each operand has. A vector in braces has several."""
    rows: list[int]
    offset: int
    """What an address adds to its register, or the instruction that a branch goes to."""
    guard: int
    """The row of the predicate, or -1."""
    guard_value: int


class Kernel(NamedTuple):
    threads: int
    parameter_bytes: list[int]
    rows: int
    literals: dict[int, int]
    """The bits of a literal, by its row."""
    instructions: list[Instruction]


def _literal(text):
    if text == "global_smem":
        return 0
    if re.fullmatch(r"0[fd][0-9A-Fa-f]+", text):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64 if re.match(r"-?\d", text) else None


def _statements(body):
    """The statements in order, and the number of the statement that follows each label."""
    statements, labels = [], {}
    for chunk in re.sub(_IGNORED, "", body, flags=re.M).split(";"):
        text = " ".join(chunk.split())
        while prefix := re.match(r"[{}] ?|(\$\w+): ?", text):
            labels[prefix[1]] = len(statements)
            text = text[prefix.end() :]
        statements += [text] * bool(text)
    return statements, labels


def parse(ptx):
    code = re.sub(r"//.*", "", ptx)
    head, body = re.search(r"\.entry(.*?)\{(.*?)\$L__func_end", code, re.S).groups()
    parameters = re.findall(r"\.param \.[a-z](\d+) .*?(\w+),?$", head, re.M)
    rows = {name: i for i, name in enumerate([*FIXED_ROWS, *(name for _, name in parameters)])}
    # An underscore takes a result that nothing reads.
    declared = {"_", *re.findall(r"\w+", " ".join(re.findall(r"\.reg [^;]*", body)))}
    statements, labels = _statements(re.sub(r"\.reg [^;]*;", "", body))

    def row(name, text):
        is_register = _REGISTER.fullmatch(name) and (name[0] == "%" or name in declared)
        if not (name in rows or is_register or _literal(name) is not None):
            raise UnknownInstruction(f"the executor does not know the operand {name} of `{text}`")
        return rows.setdefault(name, len(rows))

    def instruction(text):
        if not (match := _STATEMENT.fullmatch(text)):
            raise UnknownInstruction(f"the executor does not know `{text}`")
        negated, guard, opcode, rest = match.groups()
        operands, offset = [], 0
        for operand in _OPERAND.findall(rest):
            if operand in labels:
                offset = labels[operand]
            elif operand[0] == "[":
                base, _, added = operand.strip("[]").replace(" ", "").partition("+")
                operands.append([base])
                offset = int(added or "0", 0)
            else:
                operands.append(operand.strip("{}").replace(" ", "").split(","))
        used = [row(name, text) for names in operands for name in names]
        widths = tuple(map(len, operands))
        guard_row = row(guard, text) if guard else -1
        return Instruction(text, opcode, widths, used, offset, guard_row, not negated)

    instructions = [*map(instruction, statements)]
    return Kernel(
        int(re.search(r"\.reqntid (\d+)", head)[1]),
        [int(bits) // 8 for bits, _ in parameters],
        len(rows),
        {i: bits for name, i in rows.items() if (bits := _literal(name)) is not None},
        instructions,
    )
