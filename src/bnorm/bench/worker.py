"""The process that measures. Its allocator is set by its environment, before it starts.

It reads its orders as JSON from its argument, and prints one line of JSON for each case.
"""

import json
import os
import sys
from typing import Any

from bnorm.bench import cases, check, contenders, features, models, sweep, tapes, timing
from bnorm.bench.copy import copier


def _measure(
    case: cases.Case, data: cases.Data, task: str, peers: list[str], rounds: int
) -> dict[str, Any]:
    oracle = check.Check(data, task, case.activation)
    entries = {"bnorm": contenders.ours(case, data, task)}
    errors = {"bnorm": oracle.error(entries["bnorm"])}
    if errors["bnorm"] > check.LIMITS[data.x.dtype.name]:
        sys.exit(f"bnorm's {task} on {case.name} is wrong by {errors['bnorm']:.1e}")
    failures = {}
    for peer in peers:
        try:
            if entry := contenders.PEERS[peer][0](case, data, task):
                errors[peer] = oracle.error(entry)
                entries[peer] = entry
        except Exception as error:  # A peer may fail in any way; the report says how it did.
            failures[peer] = f"{type(error).__name__}: {error}".splitlines()[0]
    calls = {"copy": copier(data.x), **{name: entry.call for name, entry in entries.items()}}
    variants = {name: entry.call for name, entry in contenders.variants(case, data, task).items()}
    seconds = timing.in_turns(calls | variants, rounds)
    return {
        **case._asdict(),
        "task": task,
        "bytes": data.x.nbytes,
        "seconds": {name: seconds[name] for name in calls},
        "variants": {name: seconds[name] for name in variants},
        "errors": errors,
        "failures": failures,
    }


def _layer(name: str, orders: dict[str, Any]) -> list[dict[str, Any]]:
    case = next(case for case in cases.cases(quick=False) if case.name == name)
    data = cases.data(case, orders["dtype"])
    if orders["allocator"] == "reused":
        timing.touch_heap(data.x.nbytes)
    case = case._replace(activation=orders["activation"])
    return [
        _measure(case, data, task, orders["peers"], orders["rounds"]) | {"dtype": orders["dtype"]}
        for task in orders["tasks"]
        if task != "forward" or case.source == "tiny"
    ]


def _rows(name: str, orders: dict[str, Any]) -> list[dict[str, Any]]:
    rounds = orders["rounds"]
    match orders["kind"]:
        case "layers":
            return _layer(name, orders)
        case "sweep":
            return sweep.measure(name, rounds, orders["allocator"])
        case "tapes":
            return tapes.measure(name, rounds, "torch" in orders["peers"])
        case "models":
            measure = features.measure if name in features.CASES else models.measure
            return measure(name, rounds)
    raise ValueError(f"a worker cannot measure {orders['kind']}")


def main() -> None:
    orders = json.loads(sys.argv[1])
    # Whatever the peers print must not get between the results.
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)
        for name in orders["cases"]:
            print(json.dumps(_rows(name, orders)), file=results, flush=True)


if __name__ == "__main__":
    main()
