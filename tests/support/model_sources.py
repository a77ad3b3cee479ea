"""The source text of small seeded models, written in the many ways that people write them.

Every tensor has one shape, so that any statement can take any variable.
"""

import random

CHANNELS = 8

_HEADER = """
import torch
import torch.nn.functional as F
from torch import nn


def helper(norm, activation, x):
    return activation(norm(x))


def add_into(a, b):
    a += b
    return a


def drop_path(x, training):
    if not training:
        return x
    return x * x.new_empty((x.shape[0], 1, 1, 1)).uniform_(0.5, 2)


class DropPath(nn.Module):
    def forward(self, x):
        return drop_path(x, self.training)


class Swish(nn.Module):
    def __init__(self, alpha, inplace=False):
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x):
        gate = torch.sigmoid(self.alpha * x)
        return x.mul_(gate) if self.inplace else x * gate
"""
_NORMS = [
    *[f"nn.BatchNorm2d({CHANNELS})"] * 5,
    f"nn.BatchNorm2d({CHANNELS}, affine=False)",
    f"nn.BatchNorm2d({CHANNELS}, eps=0.1, momentum=None)",
    f"nn.BatchNorm2d({CHANNELS}, track_running_stats=False)",
]
_CONVOLUTIONS = [
    f"nn.Conv2d({CHANNELS}, {CHANNELS}, {rest})"
    for rest in (
        *("1", "1, bias=False", "3, padding=1, groups=2"),
        *[f"3, padding=1, groups={CHANNELS}, bias=False"] * 2,
        f"3, padding='same', dilation=2, groups={CHANNELS}",
        f"3, padding=1, groups={CHANNELS}, padding_mode='reflect'",
    )
]
_UNPADDED = f"nn.Conv2d({CHANNELS}, {CHANNELS}, 3, groups={CHANNELS})"
_ACTIVATIONS = [
    *("nn.ReLU()", "nn.ReLU(inplace=True)", "nn.ReLU6(inplace=True)", "nn.SiLU()", "nn.Tanh()"),
    *("nn.SiLU(inplace=True)", "nn.LeakyReLU(0.2, True)", "nn.Identity()", "nn.Dropout(0.0)"),
    *("nn.Dropout(0.5)", "nn.PReLU()", f"nn.PReLU({CHANNELS})", "DropPath()", "DropPath()"),
    *("Swish(1.0)", "Swish(1.5, True)"),
]
_FUNCTIONS = [
    *("F.relu({})", "F.relu({}, inplace=True)", "torch.relu_({})", "{}.relu()", "{}.relu_()"),
    *("F.silu({})", "F.leaky_relu({}, 0.3)", "torch.tanh({})", "F.relu(input={})"),
    "drop_path({}, self.training)",
]
_SUMS = [
    *["({} + {})"] * 4,
    *("torch.add({}, {})", "torch.add({}, {}, alpha=2)", "{}.add_({})", "add_into({}, {})"),
    *("({} + {}.mean((2, 3), keepdim=True))", "({} * {}.sigmoid())", "({} - {})"),
    "({} * {}.mean((2, 3), keepdim=True))",
]
_ALIASES = ["{}", "{}[:]", "{}.contiguous()", "{}.detach()", "{}.clone()", "({} + 1)", "{}.mul_(2)"]
# A write through `.data` would spoil what PyTorch itself has saved for backward.
_CHANGES = [
    *("{}[:, 0] = 0.5", "{}[:, 1] *= 2", "{1} and {0}.mul_(2)", "[t.add_(1) for t in [{}]]"),
    *(
        "torch.is_grad_enabled() or {}.data.neg_()",
        "_ = dict(**dict(t={}.add_(1)))",
        "assert {}.add_(1) is not None",
    ),
]
# The mean of a norm's output is 0 but for rounding, so that is no place for a threshold.
_CONDITIONS = [
    "self.training",
    "self.flag",
    "not self.flag",
    "x.mean() > 0.0123",
    "self.flag is None",
]


class _Block:
    """One class. It may use those that were written before it."""

    def __init__(self, rng, name, earlier):
        self._rng, self._earlier = rng, earlier
        self._modules, self._methods, self._variables = {}, [], ["x"]
        body = self._statements(rng.randint(1, 5), 0)
        result = self._expression(1) if rng.random() < 0.4 else self._variables[-1]
        if rng.random() < 0.3:
            result = f"{result} + {self._variable()}"
        self.lines = [
            f"class {name}(nn.Module):",
            "    def __init__(self, log):",
            "        super().__init__()",
            f"        self.log, self.flag = log, {rng.random() < 0.5}",
            *(f"        self.{own} = {made}" for own, made in self._modules.items()),
            *self._methods,
            "    def forward(self, x):",
            *(f"        {line}" for line in (*body, f"return {result}")),
        ]

    def _module(self, choices):
        """A new one, or now and then one of that kind which is already in use."""
        used = [name for name, made in self._modules.items() if made in choices]
        if used and self._rng.random() < 0.2:
            return f"self.{self._rng.choice(used)}"
        self._modules[name := f"m{len(self._modules)}"] = self._rng.choice(choices)
        return f"self.{name}"

    def _layers(self):
        kinds = [_CONVOLUTIONS, _NORMS, _ACTIVATIONS] * 2
        start = self._rng.randrange(3)
        return ", ".join(map(self._rng.choice, kinds[start : start + self._rng.randint(1, 5)]))

    def _variable(self):
        return (
            self._variables[-1] if self._rng.random() < 0.6 else self._rng.choice(self._variables)
        )

    def _method(self):
        name, norm = f"step{len(self._methods)}", self._module(_NORMS)
        self._methods += [f"    def {name}(self, t):", f"        return {norm}(t)"]
        return f"self.{name}"

    def _expression(self, depth):
        rng, module = self._rng, self._module

        def inner():
            return (
                self._expression(depth + 1) if rng.random() < 0.6 - depth / 6 else self._variable()
            )

        forms = [
            (6, lambda: f"{module(_NORMS)}({inner()})"),
            (4, lambda: f"{module(_NORMS)}({module(_CONVOLUTIONS)}({inner()}))"),
            (3, lambda: f"{module(_CONVOLUTIONS)}({inner()})"),
            (1, lambda: f"{module([_UNPADDED])}(F.pad({inner()}, (0, 2, 1, 1)))"),
            (4, lambda: f"{module(_ACTIVATIONS)}({inner()})"),
            (3, lambda: rng.choice(_FUNCTIONS).format(inner())),
            (4, lambda: rng.choice(_SUMS).format(inner(), inner())),
            (2, lambda: f"({module(_NORMS)}({inner()}) + {module(_NORMS)}({inner()}))"),
            (2, lambda: f"({module(_ACTIVATIONS)}({module(_NORMS)}({inner()})) + {inner()})"),
            (2, lambda: rng.choice(_ALIASES).format(inner())),
            (2, lambda: f"{module([f'nn.Sequential({self._layers()})'])}({inner()})"),
            (1, lambda: f"helper({module(_NORMS)}, {module(_ACTIVATIONS)}, {inner()})"),
            (1, lambda: f"{self._method()}({inner()})"),
            (1, lambda: f"({inner()} if {rng.choice(_CONDITIONS)} else {inner()})"),
            (
                0.5,
                lambda: (
                    f"{module([f'nn.ModuleDict(dict(a={rng.choice(_NORMS)}))'])}['a']({inner()})"
                ),
            ),
            (
                3 * bool(self._earlier),
                lambda: f"{module([f'{n}(log)' for n in self._earlier])}({inner()})",
            ),
        ]
        weights, makers = zip(*forms, strict=True)
        return rng.choices(makers, weights)[0]()

    def _statements(self, count, depth):
        return [line for _ in range(count) for line in self._statement(depth)]

    def _statement(self, depth):
        """Inside a compound statement no new variable is made, since it may not run."""
        rng, known = self._rng, self._variable()

        def indented():
            return [f"    {line}" for line in self._statements(rng.randint(1, 3), depth + 1)]

        def assignment():
            value = self._expression(0)
            if depth or rng.random() < 0.6:
                return [f"{known} = {value}"]
            self._variables.append(f"v{len(self._variables)}")
            return [f"{self._variables[-1]} = {value}"]

        def loop():
            layers = self._module([f"nn.ModuleList([{self._layers()}])"])
            return [f"for layer in {layers}:", f"    {known} = layer({known})"]

        def other():
            return self._expression(2) if rng.random() < 0.4 else rng.choice(self._variables)

        def condition():
            return rng.choice(_CONDITIONS)

        compound = 0.0 if depth > 1 else 1.0
        forms = [
            (14, assignment),
            (3, lambda: [f"{known} += {other()}"]),
            (1, lambda: [self._expression(1)]),
            (1, lambda: [f"{known}, {self._variable()} = {self._expression(1)}, {other()}"]),
            (1, lambda: [f"self.log.append({known})"]),
            (1.5, lambda: [rng.choice(_CHANGES).format(known, condition())]),
            (0.5, lambda: [f"{known} = (lambda t: t + {other()})({self._expression(1)})"]),
            (1, loop),
            (compound, lambda: [f"if {condition()}:", *indented(), "else:", *indented()]),
            (compound / 2, lambda: [f"if {condition()}:", f"    return {self._expression(1)}"]),
            (compound / 2, lambda: ["for _ in range(2):", *indented()]),
            (compound / 4, lambda: ["for _ in range(1):", *indented(), "else:", *indented()]),
            (compound / 4, lambda: ["with torch.no_grad():", *indented()]),
        ]
        weights, makers = zip(*forms, strict=True)
        return rng.choices(makers, weights)[0]()


def source(seed):
    """Its last class is `Model`. Each takes a list, to which it may append tensors."""
    rng, lines = random.Random(seed), [_HEADER]
    names = [*(f"Block{i}" for i in range(rng.randint(0, 2))), "Model"]
    for position, name in enumerate(names):
        lines += ["", *_Block(rng, name, names[:position]).lines]
    return "\n".join(lines) + "\n"
