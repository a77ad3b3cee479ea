"""Shows a tape as text: as a list of commands, a table of costs or a tree."""

from collections.abc import Sequence

from bnorm.graph import cost
from bnorm.graph.commands import Command, Tensor

# A deeper branch of a tree starts again at the margin.
MAX_DEPTH = 24
_MODES = {"batch": "training", "online": "online", "given": "given statistics"}


def _title(command: Command) -> str:
    """The op, and what is fused with it."""
    if command.op == "activation":
        return repr(command.activation)
    adds = command.is_norm and "residual" in command.operands
    return " + ".join(
        [command.op, *["add"] * adds, *[repr(command.activation)] * bool(command.activation)]
    )


def _options(command: Command) -> list[str]:
    if command.op in ("fill", "scaled_add"):
        return [f"{'value' if command.op == 'fill' else 'scale'}={command.value:g}"]
    if not command.is_norm:
        return []
    axis = command.axes if len(command.axes) > 1 else command.axes[0]
    shown = [_MODES[command.mode], f"axis={axis}"]
    if not command.is_backward:
        shown.append(f"eps={command.eps:g}")
    if not command.is_backward and command.mode != "given" and "mean" in command.operands:
        shown.append(f"momentum={command.value:g}")
    if command.options is not None:
        changed = command.options.in_effect(command.mode, "mean" in command.operands).changed()
        if "renorm" in changed:
            changed["renorm"] = command.is_backward or command.options.renorm
        changed.pop("online", None)  # The mode shows it.
        shown += [name if value is True else f"{name}={value}" for name, value in changed.items()]
    return shown


def _line(command: Command) -> str:
    results = command.results
    arguments = [
        t.name if role == "x" else f"{role}={t.name}"
        for role, t in command.operands.items()
        if role not in results
    ]
    names = (t.name + "(+)" * (t in command.reads) for t in results.values())
    return f"{', '.join(names)} = {_title(command)}({', '.join(arguments + _options(command))})"


def commands(inputs: Sequence[Tensor], fused: Sequence[Command]) -> str:
    return "\n".join([*(f"input {tensor}" for tensor in inputs), *map(_line, fused)])


def summary(fused: list[Command]) -> str:
    def counts(commands: list[Command]) -> list[str]:
        c = cost.of(commands)
        return [f"{n:,}" for n in (c.parameters, c.trainable, c.operations, c.bytes)]

    rows = [["output", "op", "shape", "parameters", "trainable", "operations", "bytes"]]
    for command in fused:
        output = next(iter(command.results.values()), command.main)
        rows.append([output.name, _title(command), str(command.main.shape), *counts([command])])
    rows.append(["total", "", "", *counts(fused)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<>'[i > 2]}{widths[i]}}" for i, cell in enumerate(row)) for row in rows
    )


def tree(recorded: Sequence[Command], output: Tensor) -> str:
    """Draws what `output` depends on as a tree. A value that is used twice is unfolded once."""
    writer: dict[str, int] = {}
    sources: list[list[tuple[Tensor, int | None]]] = []
    for i, command in enumerate(recorded):
        sources.append([(tensor, writer.get(tensor.name)) for tensor in command.reads])
        writer |= {tensor.name: i for tensor in command.writes}

    lines, shown = [], set()
    roots = [(output, writer.get(output.name))]
    for root in roots:
        stack = [(*root, "", "")]
        while stack:
            tensor, position, branch, indent = stack.pop()
            if position is None:
                lines.append(f"{branch}{tensor}")
                continue
            note = " (see above)" * (position in shown)
            if not note and len(indent) >= 3 * MAX_DEPTH:
                note = " (see below)"
                roots.append((tensor, position))
            lines.append(f"{branch}{tensor} = {_title(recorded[position])}{note}")
            if not note:
                shown.add(position)
                for i, source in enumerate(reversed(sources[position])):
                    twig, below = ("|- ", "|  ") if i else ("`- ", "   ")
                    stack.append((*source, indent + twig, indent + below))
    return "\n".join(lines)
