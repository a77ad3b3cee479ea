"""The options that change what a norm computes, in one table for every front end.

Keywords, checks, layers' attributes and reprs, the operator's schema and what a checkpoint records
all follow from the rows. A new option needs its row, its formula, its meaning in the reference and
its tests.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_type_hints

from bnorm.core import checks

F = TypeVar("F", bound=Callable[..., Any])

# Where the statistics come from. "batch" also updates the running `mean` and `var`, if present;
# "online" updates them and then uses them; "given" only reads `mean`, and `var` or `inv_std`.
Mode: TypeAlias = Literal["batch", "online", "given"]


class Row(NamedTuple):
    check: Callable[[str, Any], Any]
    """Takes the option's name and what the caller gave, and returns its plain form."""
    modes: tuple[Mode, ...]
    """Those in which it has an effect."""
    needs_running_statistics: bool
    """Whether it has that effect only if there are running statistics to update."""
    meaning: str
    is_keyword: bool = True
    """If not, only bnorm's own tools set it."""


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

    @property
    def counts_values(self) -> bool:
        """Whether the running statistics are the moments of all values, which the count counts."""
        return self.online or self.pooled

    def as_attributes(self) -> dict[str, Any]:
        """Those that a layer holds."""
        return {name: getattr(self, name) for name in KEYWORDS}

    def mode(self, training: bool) -> Mode:
        return "given" if not training else "online" if self.online else "batch"

    def changed(self) -> dict[str, Any]:
        """Those that do not have their defaults."""
        return {
            name: value for name, value in zip(NAMES, self, strict=True) if value != DEFAULTS[name]
        }

    def in_effect(self, mode: Mode, has_running_statistics: bool) -> "Options":
        """With the default for each that has no effect, so that it causes no other kernel."""
        return Options(
            *[
                value
                if mode in row.modes
                and (has_running_statistics or not row.needs_running_statistics)
                else DEFAULTS[name]
                for name, row, value in zip(NAMES, ROWS, self, strict=True)
            ]
        )

    def keeps_count(self, tracks: bool, momentum: float | None) -> bool:
        """Whether a layer needs a `running_count`: channels that skip batches count their own."""
        if self.online and not tracks:
            raise ValueError("track_running_stats is False, but online=True normalizes with them")
        return self.online or (tracks and momentum is None and self.skip_nonfinite)


NAMES = Options._fields
DEFAULTS = dict(Options._field_defaults)
DEFAULT = Options()
TYPES = get_type_hints(Options)
ROWS: list[Row] = [
    hint.__metadata__[0] for hint in get_type_hints(Options, include_extras=True).values()
]
KEYWORDS = {name: row for name, row in zip(NAMES, ROWS, strict=True) if row.is_keyword}


def checked(keywords: Mapping[str, Any], function: str) -> Options:
    """From the keywords that a public `function` has left over."""
    if not keywords:
        return DEFAULT
    for name in keywords:
        if name not in KEYWORDS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return Options(
        *[
            row.check(name, keywords.get(name, DEFAULTS[name]))
            for name, row in zip(NAMES, ROWS, strict=True)
        ]
    )


def of_layer(layer: object) -> dict[str, Any]:
    """As keywords. A layer that was pickled before an option existed has its default."""
    return {name: getattr(layer, name, DEFAULTS[name]) for name in KEYWORDS}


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
