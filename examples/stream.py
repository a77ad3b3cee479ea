"""Normalizes a stream one sample at a time, as an agent does its observations."""

import time

import numpy as np

from bnorm import activations
from bnorm.graph import Tape

FEATURES = 64
STEPS = 20_000


def main() -> None:
    tape = Tape()
    observation = tape.input("observation", FEATURES)
    options = {"axis": 0, "online": True, "running_count": True, "momentum": 1e-3}
    normalized = tape.batch_norm(observation, name="norm", training=True, **options)
    tape.activation(normalized, activations.hardtanh(-5, 5), name="input")
    print(tape)

    rng = np.random.default_rng(0)
    scales, offsets = 10 ** rng.uniform(-1, 3, FEATURES), rng.normal(0, 1000, FEATURES)
    stream = (rng.standard_normal((STEPS, FEATURES)) * scales + offsets).astype(np.float32)
    results = np.empty_like(stream)

    ws = tape.workspace()
    source, result = ws["observation"], ws["input"]
    source[...] = stream[0]
    tape.run(ws)  # The first run compiles.
    start = time.perf_counter()
    for step in range(1, STEPS):
        source[...] = stream[step]
        tape.run(ws)
        results[step] = result
    each = (time.perf_counter() - start) / (STEPS - 1)

    late = results[STEPS // 2 :]
    print(f"in: means up to {abs(offsets).max():.0f}, spreads up to {scales.max():.0f}")
    print(f"out: mean {late.mean():.2f}, spread {late.std():.2f}")
    print(f"{each * 1e6:.1f} us a sample, with the copies in and out")


if __name__ == "__main__":
    main()
