"""What `report` returns, and how that prints."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from bnorm.torch import compat
from bnorm.torch.dispatch import threads
from bnorm.utilities.wording import escaped, some_of

# A report starts with at most this many causes, and names this many layers for each.
_SHOWN_CAUSES, _SHOWN_NAMES = 5, 2


class Entry(NamedTuple):
    """What `report` says of one norm."""

    name: str
    status: str
    """One of "fused", "plain" (alone on bnorm's kernels), "skipped" (the original) or "folded"."""
    detail: str
    """What the norm is fused with, or why it is not. This also names any back end but the CPU's."""


class Cause(NamedTuple):
    """One reason for which something runs apart, at any number of norms."""

    share: float
    """The part of all bytes that enter a norm which enters those norms."""
    what: str
    """Such as "plain norms" or "depthwise convolutions left"."""
    names: tuple[str, ...]
    why: str


def _label(name: str) -> str:
    """Names are the user's text, and must not reach a terminal as control codes."""
    return escaped(name) or "(the model)"


class Report(tuple[Entry, ...]):
    """One entry for each norm. It prints as a table."""

    regions: tuple[tuple[str, ...], ...] = ()
    """For each region, the names of the norms and convolutions that run as one call."""
    causes: tuple[Cause, ...] = ()
    """After a run, what stands in the way, starting with what concerns the most bytes."""
    fused_share: float | None = None
    """After a run, the part of the bytes that enter a norm which ran fused."""
    unweighed: int = 0
    """How many norms count for neither, since bnorm has not seen them run on a plain tensor."""

    @property
    def counts(self) -> Counter[str]:
        """How many norms have each status."""
        return Counter(entry.status for entry in self)

    def _weights(self) -> Iterator[str]:
        for share, what, names, why in self.causes[:_SHOWN_CAUSES]:
            listed = some_of(map(_label, names), _SHOWN_NAMES)
            yield f"{share:6.1%} of the bytes: {what} ({listed}), since {why}"
        if self.fused_share is not None:
            others = f", not counting {self.unweighed} of the norms" * bool(self.unweighed)
            yield f"{self.fused_share:6.1%} of the bytes that enter a norm ran fused{others}"
            yield ""

    def _table(self) -> Iterator[str]:
        width = max((len(_label(entry.name)) for entry in self), default=0)
        for name, status, detail in self:
            yield f"{_label(name):{width}}  {status:7}  {detail}"
        for number, names in enumerate(self.regions, 1):
            yield f"region {number}: {', '.join(map(_label, names))}"

    def _summary(self) -> str:
        statuses = ("fused", "plain", "skipped", *["folded"] * ("folded" in self.counts))
        counts = ", ".join(f"{self.counts[s]} {s}" for s in statuses)
        pool = "PyTorch's threads" if threads.uses_pytorchs() else "bnorm's own threads"
        if compat.missing:
            pool += (
                f"; {len(compat.missing)} of PyTorch's private names are replaced by slower code"
            )
        return f"{len(self)} norms: {counts}; up to {torch.get_num_threads()} of {pool}"

    def __str__(self) -> str:
        return "\n".join([*self._weights(), *self._table(), self._summary()])

    __repr__ = __str__
