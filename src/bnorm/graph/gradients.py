"""Derives the commands of a backward pass from those of a forward pass."""

from collections.abc import Collection, Sequence

from bnorm.core.plan import PARAMETERS
from bnorm.graph.commands import GRAD, Command, Tensor

_OVERWRITING = ("batch_norm", "activation", "add", "fill", "copy")
# The commands that have a backward command of their own, and the operands that it reads again.
_NONLINEAR = ("batch_norm", "activation")
_READ_AGAIN = ("x", "mask", "residual", "statistics")


def _sources(command: Command) -> dict[str, Tensor]:
    """What the command's output has a gradient by."""
    vectors = PARAMETERS if command.mode == "given" else ("weight", "bias")
    return {r: t for r, t in command.operands.items() if r in ("x", "residual", *vectors)}


def leaves(commands: Sequence[Command], y: Tensor) -> list[Tensor]:
    """The inputs, weights and biases that `y` depends on."""
    needed = {y: None}
    for command in reversed(commands):
        if (output := command.operands["y"]) in needed:
            if command.op in _OVERWRITING:
                del needed[output]
            sources = _sources(command).items()
            needed |= {t: None for role, t in sources if role not in ("mean", "var", "inv_std")}
    return list(needed)


class _Recorder:
    def __init__(self, y: Tensor, accumulate: Collection[Tensor]) -> None:
        self.commands: list[Command] = []
        self._y, self._accumulate = y, accumulate
        self.started = {y, *accumulate}
        """The tensors whose gradient holds something, which further ones are added to."""

    def gradient(self, tensor: Tensor) -> Tensor:
        return tensor.like(tensor.name + GRAD, 0.0 if tensor in self._accumulate else None)

    def target(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The gradient that takes a contribution for `tensor`, and whether that is added to it."""
        if tensor == self._y:
            raise ValueError(f"{tensor.name} is written in place from itself; differentiate a copy")
        adds = tensor in self.started
        self.started.add(tensor)
        return self.gradient(tensor), adds

    def pass_on(self, g: Tensor, tensor: Tensor, scale: float = 1.0) -> None:
        """Records that `scale * g` goes to the gradient by `tensor`."""
        target, adds = self.target(tensor)
        if not adds and scale != 1:
            self.commands.append(Command("fill", {"y": target}))
        op = "scaled_add" if adds or scale != 1 else "copy"
        self.commands.append(Command(op, {"x": g, "y": target}, value=scale * (op != "copy")))

    def through(self, command: Command, g: Tensor, wanted: dict[str, Tensor]) -> None:
        """Records how `g`, the gradient by the command's output, reaches the `wanted` operands."""
        if command.op not in _NONLINEAR:
            for tensor in wanted.values():
                self.pass_on(g, tensor, command.value if command.op == "scaled_add" else 1.0)
            return
        operands = {r: t for r, t in command.operands.items() if r in _READ_AGAIN} | {"dy": g}
        accumulate, later = set(), []
        for i, (role, tensor) in enumerate(wanted.items()):
            # One command cannot write two gradients of the same tensor.
            if tensor in [*wanted.values()][:i]:
                operands[f"d{role}"] = tensor.like(f"{command.operands['y'].name}/{role}{GRAD}")
                later.append((operands[f"d{role}"], tensor))
                continue
            operands[f"d{role}"], adds = self.target(tensor)
            accumulate |= {f"d{role}"} if adds else set()
        back = command._replace(op=f"{command.op}_backward", operands=operands, value=0.0, eps=0.0)
        options = command.options_for_backward
        self.commands.append(back._replace(options=options, accumulate=frozenset(accumulate)))
        for part, tensor in later:
            self.pass_on(part, tensor)


def backward(
    commands: Sequence[Command], y: Tensor, wrt: Sequence[Tensor], accumulate: Collection[Tensor]
) -> list[Command]:
    """The commands that compute the gradients of `y` by `wrt`, from fused forward `commands`.

    If a tensor is written several times, its gradient is by the first value that `y` depends on.
    """
    produced = {command.operands["y"] for command in commands}
    for tensor in produced.intersection(accumulate):
        raise ValueError(f"accumulate names {tensor.name}, but the tape writes that tensor")
    depends, wanted = set(wrt), []
    for command in commands:
        wanted.append({role: t for role, t in _sources(command).items() if t in depends})
        if wanted[-1]:
            depends.add(command.operands["y"])

    recorder, reached = _Recorder(y, accumulate), set()
    changed_later: set[Tensor] = set()
    for command, sources in zip(reversed(commands), reversed(wanted), strict=True):
        output = command.operands["y"]
        if output in recorder.started:
            if sources and command.op in _NONLINEAR:
                for role in command.operands.keys() & _READ_AGAIN:
                    if (tensor := command.operands[role]) in changed_later:
                        raise ValueError(
                            f"backward needs {tensor.name} as {output.name} read it, "
                            "but the tape changes it afterwards"
                        )
            if sources:
                recorder.through(command, recorder.gradient(output), sources)
            reached.add(output)
            if command.op in _OVERWRITING:
                recorder.started.remove(output)
        changed_later.update(command.writes)
    for tensor in wrt:
        if tensor not in recorder.started and tensor not in reached:
            raise ValueError(f"wrt names {tensor.name}, but {y.name} has no gradient by it")
    return recorder.commands
