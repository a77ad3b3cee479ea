"""`Tape`, on which users record commands. The other modules fuse, differentiate and run them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from bnorm import backends
from bnorm.activations import ActivationLike, resolve
from bnorm.core import checks, options
from bnorm.core.dtypes import FLOAT64, compute_dtype
from bnorm.core.plan import PARAMETERS
from bnorm.graph import commands, cost, gradients, listing, replay, storage
from bnorm.graph.commands import GRAD, Command, Tensor
from bnorm.graph.fusion import fuse
from bnorm.graph.workspace import Workspace, names_of

Parameter = Tensor | str | bool | None


class Tape:
    """A list of commands over named tensors. Recording checks them at once, and computes nothing.

    Wherever a tensor is expected, its name will do, and so will a tensor of another tape. Tapes
    that run on one workspace share the tensors that you have given the same name. `print(tape)`
    lists the commands as they run.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._commands: list[Command] = []
        self._is_loaded = False
        self._backward: list[Tape] = []
        self._derivation: tuple[int, Callable[[Iterable[str]], Tape]] | None = None
        # Workspaces keep replays under this key, which changes with every new command.
        self._key = object()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise KeyError(f"the tape has no {name!r}")
        return self._tensors[name]

    def __contains__(self, name: str | Tensor) -> bool:
        return (name.name if isinstance(name, Tensor) else name) in self._tensors

    __iter__ = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All tensors that the tape declares or uses."""
        return tuple(self._tensors.values())

    def _expected(self) -> Iterator[Tensor]:
        for tape in (self, *self._backward):
            yield from tape._tensors.values()
        read = {tensor for command in self._commands for tensor in command.reads}
        outputs = (command.operands.get("y") for command in self._commands)
        yield from (y.like(y.name + GRAD) for y in outputs if y and y not in read)

    def _find(self, argument: str, given: Any) -> Tensor:
        if isinstance(given, str) and given not in self._tensors:
            raise ValueError(f"{argument} is {given!r}, but the tape has no such tensor")
        if not isinstance(given, str | Tensor):
            raise TypeError(
                f"{argument} is a {type(given).__name__}, but must be a tensor of a tape; "
                "declare one with tape.input, and put the array in the workspace"
            )
        return self._tensors[given] if isinstance(given, str) else given

    def _name(self, name: str | None, op: str) -> str:
        numbered = (f"{op}_{number}" for number in itertools.count(len(self._commands)))
        return next(n for n in numbered if n not in self._tensors) if name is None else name

    def _record(self, command: Command | None, new: Iterable[Tensor] = ()) -> None:
        """Checks and adds the command and the `new` tensors. An error changes nothing."""
        used: dict[str, Tensor] = {}
        for tensor in new:
            if tensor.name in self._tensors:
                raise ValueError(f"the name {tensor.name!r} is taken")
            used[tensor.name] = tensor
        for tensor in command.operands.values() if command else ():
            known = self._tensors.get(tensor.name) or used.setdefault(tensor.name, tensor)
            if known != tensor:
                raise ValueError(f"{tensor} is used, but the tape already has {known}")
        if command is not None:
            commands.check(command)
            self._commands.append(command)
        self._tensors |= used
        self._key = object()

    def _produce(self, command: Command, name: str | None) -> Tensor:
        y = command.main.like(self._name(name, command.op))
        self._record(command._replace(operands={**command.operands, "y": y}), [y])
        return y

    def input(
        self,
        name: str,
        shape: int | tuple[int, ...],
        dtype: Any = "float32",
        *,
        initial: float | None = None,
    ) -> Tensor:
        """Declare a tensor that you or another tape fill: of floats, or bool for a mask.

        In a new workspace it holds `initial`, or else 0.
        """
        tensor = Tensor(name, checks.integers("shape", shape), dtype, initial)
        self._record(None, [tensor])
        return tensor

    @options.as_keywords
    def batch_norm(
        self,
        x: Tensor | str,
        running_mean: Parameter = True,
        running_var: Parameter = True,
        weight: Parameter = True,
        bias: Parameter = True,
        *,
        training: bool,
        name: str | None = None,
        parameters: str | None = None,
        inv_std: Tensor | str | None = None,
        axis: int | tuple[int, ...] = 1,
        momentum: float = 0.1,
        eps: float = 1e-5,
        activation: ActivationLike = None,
        residual: Tensor | str | None = None,
        mask: Tensor | str | None = None,
        running_count: Parameter = None,
        **keywords: Any,
    ) -> Tensor:
        """Record a `bnorm.forward`, with its options, and return its output.

        Each parameter is a tensor of your own, None to go without, or True to declare
        `NAME/mean`, `NAME/var`, `NAME/weight`, `NAME/bias` or `NAME/count`. They start at 0, 1, 1,
        0 and 0. With a count the running statistics are float64, as in an online layer.
        `parameters` takes the place of NAME in those, so that norms can share them. For backward,
        `NAME/saved` keeps the statistics of training, and `NAME/given` those of inference.
        """
        x = self._find("x", x)
        y, axes = x.like(self._name(name, "batch_norm")), checks.channel_axes(axis, x.shape)
        chosen = options.checked(keywords, "batch_norm")
        mode = chosen.mode_for(checks.flag("training", training), x.shape, axes)
        if isinstance(running_count, np.ndarray) or running_count not in (None, True, False):
            self._find("running_count", running_count)
        shape, real = tuple(x.shape[a] for a in axes), compute_dtype(x.dtype)
        running = real if running_count in (None, False) else FLOAT64
        if inv_std is not None and running_var is True:
            running_var = None
        arguments = {
            "mean": (running_mean, running, 0.0),
            "var": (running_var, running, 1.0),
            "weight": (weight, real, 1.0),
            "bias": (bias, real, 0.0),
            "count": (running_count if training else None, FLOAT64, 0.0),
        }
        owner = y.name if parameters is None else parameters
        own = {
            role: Tensor(f"{owner}/{role}", shape, dtype, initial)
            for role, (given, dtype, initial) in arguments.items()
            if given is True
        }
        saved_as = f"{y.name}/{'saved' if training else 'given'}"
        saved = commands.statistics_of(saved_as, x, axes, mode, chosen)
        new = [*(own.values() if parameters is None else ()), y, saved]
        own |= {"y": y, "statistics": saved}
        others: dict[str, Parameter] = {"mask": mask, "residual": residual, "inv_std": inv_std}
        others |= {role: given for role, (given, *_) in arguments.items() if role not in own}
        found = {r: self._find(r, t) for r, t in others.items() if t is not None and t is not False}
        if training and mode == "given":
            chosen.check_running_statistics("mean" in found | own)
        command = Command(
            "batch_norm",
            {"x": x} | found | own,
            resolve(activation),
            checks.momentum(momentum),
            mode,
            axes,
            checks.eps(eps),
            chosen._replace(online=mode == "online"),
        )
        self._record(command, new)
        return y

    def activation(
        self, x: Tensor | str, activation: ActivationLike, *, name: str | None = None
    ) -> Tensor:
        """A new tensor `activation(x)`."""
        operands = {"x": self._find("x", x)}
        return self._produce(Command("activation", operands, resolve(activation)), name)

    def add(self, a: Tensor | str, b: Tensor | str, *, name: str | None = None) -> Tensor:
        """A new tensor `a + b`. The two have one shape and dtype."""
        operands = {"x": self._find("a", a), "residual": self._find("b", b)}
        return self._produce(Command("add", operands), name)

    def copy(
        self, source: Tensor | str, target: Tensor | str | None = None, *, name: str | None = None
    ) -> Tensor:
        """Copy into `target`, or else into a new tensor."""
        operands = {"x": self._find("source", source)}
        if target is None:
            return self._produce(Command("copy", operands), name)
        if name is not None:
            raise ValueError("name is for a new tensor, but target is given")
        operands["y"] = self._find("target", target)
        self._record(Command("copy", operands))
        return operands["y"]

    def fill(self, target: Tensor | str, value: float) -> Tensor:
        """Set every element of `target`."""
        y = self._find("target", target)
        self._record(Command("fill", {"y": y}, value=checks.number("value", value)))
        return y

    def scaled_add(self, target: Tensor | str, source: Tensor | str, scale: float) -> Tensor:
        """`target += scale * source`. With a gradient and minus the learning rate, this is SGD."""
        operands = {"x": self._find("source", source), "y": self._find("target", target)}
        self._record(Command("scaled_add", operands, value=checks.finite("scale", scale)))
        return operands["y"]

    def backward(self, y: Tensor | str, wrt: Any = None, accumulate: Any = ()) -> "Tape":
        """A second tape, which reads `Y/grad` and writes `NAME/grad`. Run it after this one.

        Args:
            wrt: The tensors to differentiate by. By default these are the inputs, weights and
                biases that `y` depends on. Given statistics and values in between may be named too.
            accumulate: The tensors whose gradient is added to, not overwritten, or True for all.
        """
        if any(command.is_backward for command in self._commands):
            raise ValueError("a backward tape cannot be differentiated again")

        def own(argument: str, given: Any) -> list[Tensor]:
            names = (n if n in self else n.removesuffix(GRAD) for n in names_of(argument, given))
            return [self._find(argument, name) for name in names]

        (root,), recorded = own("y", [y]), list(self._commands)
        if (isinstance(y, Tensor) and y != root) or all(c.operands["y"] != root for c in recorded):
            raise ValueError(f"y is {y}, but must be the output of one of this tape's commands")
        by = gradients.leaves(recorded, root) if wrt is None else own("wrt", wrt)
        added = set(by if accumulate is True else own("accumulate", accumulate or ()))
        for tensor in added.difference(by):
            raise ValueError(f"accumulate names {tensor.name}, which is not among wrt")

        def derive(stored: Iterable[str]) -> Tape:
            back = Tape()
            fused = fuse(recorded, {*stored, *(tensor.name for tensor in (root, *by))})
            for command in gradients.backward(fused, root, by, added):
                back._record(command)
            return back

        back = derive(())
        for tensor in (t for command in back._commands for t in command.writes if t in self):
            raise ValueError(f"the name {tensor.name!r} is taken, but a gradient needs it")
        back._derivation = len(back._commands), derive
        self._backward.append(back)
        return back

    def workspace(self, align: int = 1, *, device: Any = None, keep: Any = ()) -> Workspace:
        """Arrays for this tape and its backward tapes.

        Args:
            align: Pad each row with zeros, to a multiple of this many elements.
            device: Hold PyTorch's tensors on this device, in place of NumPy's arrays.
            keep: Tensors to store even where they could be fused into what follows them.
        """
        ws = Workspace(align, device)
        ws.include(self, keep)
        for back in self._backward:
            ws.include(back)
        return ws

    def _fused_for(self, ws: Workspace) -> list[Command]:
        """The commands as they run on `ws`, which gets any arrays that it lacks for them."""
        if not isinstance(ws, Workspace):
            raise TypeError(f"ws is a {type(ws).__name__}, but must come from tape.workspace()")
        tape = self
        if self._derivation:
            # Where the forward pass stores a value, and so rounds it, backward has to read that.
            derived, derive = self._derivation
            tape = derive(ws)
            for command in self._commands[derived:]:
                tape._record(command)
        return ws._admit(tape, (), needs_inputs=True)

    def run(self, ws: Workspace, backend: str | None = None) -> None:
        """Run every command: on `"cpu"` as one foreign call, and on a GPU as a CUDA graph.

        `"reference"` and `"triton"` exist too. The first run on a workspace compiles.
        """
        try:
            run = ws._replays[self._key, backend]
        except (AttributeError, KeyError, TypeError):
            run = None
        if run is None:
            fused = self._fused_for(ws)
            run = replay.prepare(fused, ws, replay.backend_for(ws, backend))
            ws._replays.keep((self._key, backend), run)
        elif ws._loans:
            ws._check_loans()
        run()

    def estimate(self, ws: Workspace, sample: float = 0.05) -> float:
        """The seconds that `run` would take on the CPU, from that share of each command's tiles.

        The workspace is left as it was. Small tensors are timed whole.
        """
        if not checks.number("sample", sample, 0, 1) > 0:
            raise ValueError("sample is 0, but must be more")
        key = self._key, Tape.estimate
        calls = ws._replays.get(key) if isinstance(ws, Workspace) else None
        if calls is None:
            fused = self._fused_for(ws)
            calls = ws._replays.keep(key, replay.lowered(fused, ws, replay.backend_for(ws, "cpu")))
        ws._check_loans()
        each = (backends.sampled_seconds(c.program, c.operands, c.written, sample) for c in calls)
        return sum(each, 0.0)

    @property
    def cost(self) -> cost.Cost:
        """The operations, bytes and parameters of one run."""
        return cost.of(fuse(self._commands, ()))

    @property
    def parameters(self) -> int:
        """How many values the norms hold: four for each channel, of which two train."""
        return sum(tensor.size for tensor in cost.parameters(self._commands, PARAMETERS))

    @property
    def trainable(self) -> tuple[Tensor, ...]:
        """The weights and biases."""
        return cost.parameters(self._commands, ("weight", "bias"))

    @property
    def state(self) -> tuple[Tensor, ...]:
        """The weights, biases, running statistics and counts: what a checkpoint needs."""
        return cost.parameters(self._commands, (*PARAMETERS, "count"))

    def summary(self) -> str:
        """A table of each command's shape and `Cost`."""
        return listing.summary(fuse(self._commands, ()))

    def tree(self, output: Tensor | str) -> str:
        """A drawing of what `output` depends on, as text."""
        return listing.tree(self._commands, self._find("output", *names_of("output", [output])))

    def __str__(self) -> str:
        used = commands.names_in(self._commands)
        vectors = {tensor for command in self._commands for tensor in command.vectors}
        read = set(commands.first_reads(self._commands)) - vectors
        inputs = [tensor for tensor in self.tensors if tensor in read or tensor.name not in used]
        return listing.commands(inputs, fuse(self._commands, ()))

    def __repr__(self) -> str:
        return f"Tape({len(self._commands)} commands, {len(self._tensors)} tensors)"

    def to_bytes(self) -> bytes:
        """The commands and the tensors' declarations, without any values."""
        return storage.dump(self.tensors, self._commands)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Tape":
        """Read what `to_bytes` wrote. Nothing in it is executed; any fault raises `ValueError`."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data is a {type(data).__name__}, but must be bytes")
        if (size := memoryview(data).nbytes) > storage.MAX_BYTES:
            raise ValueError(f"data has {size} bytes, but a tape has at most {storage.MAX_BYTES}")
        tape, contents = cls(), storage.parse(bytes(data))
        tape._is_loaded = True
        try:
            for item in contents:
                if isinstance(item, Tensor):
                    tape._record(None, [item])
                else:
                    tape._record(item)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the tape is inconsistent: {error}") from None
        return tape

    def __reduce__(self) -> tuple[Any, ...]:
        return Tape.from_bytes, (self.to_bytes(),)
