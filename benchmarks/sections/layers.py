"""One norm, as `bnorm bench` times it on the reused heap."""

import functools
import math
from collections.abc import Iterator

from benchmarks.sections import Trial
from bnorm.bench import cases, contenders, cpu, heaps, report
from bnorm.bench.figures import Row

PUBLISHED = {(32, 256, 56, 56), (32, 64, 56, 56), (32, 256, 14, 14), (8, 64)}
LAYOUTS = {"planar": "channels first", "interleaved": "channels last"}
# `torch.compile` takes seconds for each case.
_QUICK_PEERS = [peer for peer in contenders.PEERS if peer != "compile"]


def _measure(case: cases.Case, dtype: str, task: str, peers: list[str], rounds: int) -> Row:
    data = cases.data(case, dtype)
    heaps.touch(data.x.nbytes)
    row = cpu.measure(case, data, task, peers, rounds)
    if row["failures"]:
        raise SystemExit(f"a peer is missing from {case.name}: {row['failures']}")
    return row


def trials() -> Iterator[Trial]:
    for case in cases.cases(quick=False):
        is_large = 4 * math.prod(case.shape) >= report.LARGE_BYTES
        where = LAYOUTS[case.layout] if is_large else "under 4 MB"
        variants = {
            f"Step, {where}": (case, "float32", "step", [*contenders.PEERS]),
            f"Inference, {where}": (case, "float32", "inference", [*contenders.PEERS]),
        }
        if is_large:
            alone = case._replace(activation="none")
            variants |= {
                "Step in bfloat16": (case, "bfloat16", "step", _QUICK_PEERS),
                "Step in float16": (case, "float16", "step", _QUICK_PEERS),
                "Step without ReLU": (alone, "float32", "step", _QUICK_PEERS),
            }
        for group, arguments in variants.items():
            measure = functools.partial(_measure, *arguments)
            yield Trial(group, case.name, measure, is_extra=case.shape not in PUBLISHED)
