"""The options that change what a norm computes, in one table for every front end.

Keywords, checks, layers' attributes and reprs, the operator's schema and what a checkpoint records
all follow from the rows. A new option needs its row, its formula, its meaning in the reference and
its tests.
"""

import inspect
import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_type_hints

from bnorm.core import checks
from bnorm.core.dtypes import Shape

F = TypeVar("F", bound=Callable[..., Any])

# Where the statistics come from. "batch" also updates the running `mean` and `var`, if present;
# "online" updates them and then uses them; "given" only reads `mean`, and `var` or `inv_std`.
Mode: TypeAlias = Literal["batch", "online", "given"]

# The limits of `renorm` reach the kernels as scalars, like eps. Wherever options identify a plan or
# a kernel, this pair stands for any limits.
ANY_LIMITS = 1.0, 0.0
_NOT_WITH_ONLINE = ("ghost", "renorm", "on_single")


class Row(NamedTuple):
    """What the table of `Options` says of one option."""

    check: Callable[[str, Any], Any]
    """Takes the option's name and what the caller gave, and returns its plain form."""
    modes: tuple[Mode, ...]
    """The modes in which the option has an effect."""
    needs_running_statistics: bool
    """Whether the option has that effect only if there are running statistics to update."""
    meaning: str
    changes_backward: bool = False
    """Whether a backward pass has to know of it."""
    is_keyword: bool = True
    """Whether users can pass the option. If not, only bnorm's own tools set it."""


class Options(NamedTuple):
    unbiased: Annotated[
        bool,
        Row(
            checks.flag,
            ("batch",),
            True,
            "Whether the variance that enters `running_var` divides by `n - 1`.",
        ),
    ] = True
    online: Annotated[
        bool,
        Row(
            checks.flag,
            ("online",),
            False,
            "Update the running statistics first, and normalize with them. This serves batches "
            "as small as one sample.",
        ),
    ] = False
    skip_nonfinite: Annotated[
        bool,
        Row(
            checks.flag,
            ("batch", "online"),
            True,
            "Leave a channel's running statistics alone if they would not be finite.",
        ),
    ] = True
    ghost: Annotated[
        int | None,
        Row(
            checks.run_length,
            ("batch",),
            False,
            "Take the statistics over each run of this many samples along axis 0. A shorter last "
            "run joins the one before it. 1 is instance norm.",
            changes_backward=True,
        ),
    ] = None
    renorm: Annotated[
        tuple[float, float] | None,
        Row(
            checks.limits,
            ("batch",),
            False,
            "`(r_max, d_max)`: correct the output towards what the running statistics would "
            "give, by at most that factor and that shift.",
            changes_backward=True,
        ),
    ] = None
    on_single: Annotated[
        str,
        Row(
            checks.raise_or_running,
            (),
            False,
            'With "running", a batch of one value per channel is normalized with the running '
            "statistics, and changes nothing.",
        ),
    ] = "raise"
    # The options that are not keywords come last, so that they can be appended to a layer's.
    paused: Annotated[
        bool,
        Row(
            checks.flag,
            ("batch", "online"),
            True,
            "Compute the usual result, but leave the running statistics as they are.",
            is_keyword=False,
        ),
    ] = False
    pooled: Annotated[
        bool,
        Row(
            checks.flag,
            ("batch",),
            True,
            "Update as an online norm does, though the batch's own statistics normalize it.",
            is_keyword=False,
        ),
    ] = False

    @staticmethod
    def of(layer: object) -> "Options":
        """A layer's options. One that is missing from an older pickle has its default."""
        # The keywords are the first fields. Chains ask in every call, and `map` is the fastest way.
        values: Iterable[Any] = map(getattr, itertools.repeat(layer), KEYWORDS, DEFAULT)
        return Options(*values)

    @property
    def counts_values(self) -> bool:
        """Whether the running statistics pool all values, and so count values, not batches."""
        return self.online or self.pooled

    def as_attributes(self) -> dict[str, Any]:
        """The options that a layer holds as attributes, which are the keywords."""
        return {name: getattr(self, name) for name in KEYWORDS}

    @property
    def option_reading_statistics(self) -> str | None:
        """The option, as a caller writes it, by which training reads the running statistics."""
        if self.online:
            return "online=True"
        if self.renorm is not None:
            return "renorm"
        return "on_single='running'" if self.on_single == "running" else None

    def mode(self, training: bool) -> Mode:
        return "given" if not training else "online" if self.online else "batch"

    def mode_for(self, training: bool, shape: Shape, axes: tuple[int, ...]) -> Mode:
        """The mode of a call on a whole batch of that shape, which `on_single` can make "given"."""
        is_spared = training and self.on_single == "running" and checks.is_single(shape, axes)
        return self.mode(training and not is_spared)

    def without_limits(self) -> "Options":
        return self if self.renorm is None else self._replace(renorm=ANY_LIMITS)

    def for_backward(self) -> "Options":
        """Keeps only the options that change a backward pass."""
        return Options(**{name: getattr(self, name) for name in _IN_BACKWARD}).without_limits()

    def validated(self) -> "Options":
        """Checks the options, which a layer's user can set at any time, and returns plain forms."""
        chosen = Options(*[row.check(n, v) for n, row, v in zip(NAMES, ROWS, self, strict=True)])
        for name in _NOT_WITH_ONLINE if chosen.online else ():
            if name in chosen.changed():
                raise ValueError(
                    f"{name} cannot go with online=True, which never normalizes with a batch's own "
                    "statistics"
                )
        return chosen

    def check_running_statistics(self, are_present: bool) -> None:
        """Raises if training with these options needs running statistics, and there are none."""
        if not are_present and (option := self.option_reading_statistics):
            raise ValueError(f"there are no running statistics, but {option} normalizes with them")

    def check_synchronized(self) -> None:
        if self.ghost is not None:
            raise ValueError("ghost splits a batch, and cannot go with sync, which joins batches")

    def changed(self) -> dict[str, Any]:
        """The options that do not have their defaults, by name."""
        return {
            name: value for name, value in zip(NAMES, self, strict=True) if value != DEFAULTS[name]
        }

    def in_effect(self, mode: Mode, has_running_statistics: bool) -> "Options":
        """Resets each option that has no effect to its default, so that it needs no new kernel."""
        return Options._make(
            [
                value
                if mode in row.modes
                and (has_running_statistics or not row.needs_running_statistics)
                else DEFAULTS[name]
                for name, row, value in zip(NAMES, ROWS, self.without_limits(), strict=True)
            ]
        )

    def keeps_count(self, tracks: bool, momentum: float | None, given: Container[str]) -> bool:
        """Whether a layer stores a `running_count`. `given` names the options that were passed.

        Channels that skip batches count their own for a cumulative mean. That count is stored only
        if `skip_nonfinite` was asked for, so that by default a layer's state has PyTorch's keys.
        """
        if not tracks and (option := self.option_reading_statistics):
            raise ValueError(f"track_running_stats is False, but {option} normalizes with them")
        is_asked_for = self.skip_nonfinite and "skip_nonfinite" in given
        return self.online or (tracks and momentum is None and is_asked_for)


NAMES = Options._fields
DEFAULTS = dict(Options._field_defaults)
DEFAULT = Options()
TYPES = get_type_hints(Options)
ROWS: list[Row] = [
    hint.__metadata__[0] for hint in get_type_hints(Options, include_extras=True).values()
]
KEYWORDS = {name: row for name, row in zip(NAMES, ROWS, strict=True) if row.is_keyword}
_IN_BACKWARD = [name for name, row in zip(NAMES, ROWS, strict=True) if row.changes_backward]


def checked(keywords: Mapping[str, Any], function: str) -> Options:
    """Checks the keywords that a public `function` has left over, and returns them as options."""
    if not keywords:
        return DEFAULT
    for name in keywords:
        if name not in KEYWORDS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return Options(**keywords).validated()


def of_layer(layer: object) -> dict[str, Any]:
    """A layer's options as keywords."""
    return Options.of(layer).as_attributes()


def as_keywords(function: F) -> F:
    """Spells out a function's `**options` in its signature, and explains them in its docstring."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    own += [
        inspect.Parameter(n, keyword, default=DEFAULTS[n], annotation=TYPES[n]) for n in KEYWORDS
    ]
    function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    meanings = "".join(f"\n    {n}: {row.meaning}" for n, row in KEYWORDS.items())
    function.__doc__ = (
        f"{inspect.cleandoc(function.__doc__ or '')}\n\nKeyword Args:{meanings}".strip()
    )
    return function
