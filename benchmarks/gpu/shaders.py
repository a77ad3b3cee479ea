"""The shaders' speed through EGL, on whichever renderer that finds.

    python -m benchmarks.gpu.shaders RESULTS.json [--rehearse]

Inputs are already textures, and a turn is many draws and a wait. Results are checked first.
"""

import argparse
import functools
import math
import statistics
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import bnorm
from benchmarks import results
from benchmarks.sections.webgl import CASES, LIMIT
from bnorm import glsl
from bnorm.backends.gl import context
from bnorm.bench import figures, report, timing
from bnorm.bench.figures import Row

ROUNDS = 7
DRAWS_IN_A_TURN = 200
# Only a tensor that outgrows the cache shows the speed of memory.
LARGE = {"64x112x112x64 interleaved": ((64, 112, 112, 64), -1)}


def _measure(shape: tuple[int, ...], axis: int, draws: int, renderer: context.Renderer) -> Row:
    rng = np.random.default_rng(0)
    vectors = {n: rng.random(shape[axis], np.float32) + 0.5 for n in ("var", "weight", "bias")}
    arrays = {"x": rng.standard_normal(shape, np.float32) + 1000, **vectors}
    arrays["mean"] = vectors["var"] + 999
    expected = bnorm.normalize(**arrays, axis=axis, activation="relu")
    shapes = {name: array.shape for name, array in arrays.items() if name != "x"}
    seconds, errors = {}, {}
    for name, packed in (("bnorm", True), ("unpacked", False)):
        program = glsl.program(shape, shapes, axis=axis, activation="relu", packed=packed)
        texels = {n: texture.pack(arrays[n]) for n, texture in program.textures.items()}
        y = program.output.unpack(renderer.render(program, texels))
        errors[name] = float(np.abs(y - expected).max() / expected.max())
        with ExitStack() as stack:
            draw, _ = renderer.load(program, texels, stack)
            turns = (timing.queued(draw, draws, renderer.gl.finish) for _ in range(ROUNDS))
            seconds[name] = [whole for whole, _ in turns]
    if not max(errors.values()) <= LIMIT:
        raise SystemExit(f"the shaders' results on {shape} are wrong: {errors}")
    packed_seconds = statistics.median(seconds["bnorm"])
    found = {
        "Packed (us)": packed_seconds * 1e6,
        "GB/s": 2 * math.prod(shape) * expected.itemsize / packed_seconds / 1e9,
        "Over unpacked (x)": figures.gain({"seconds": seconds}, "unpacked"),
        "Largest error": errors["bnorm"],
    }
    return {"figures": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="one small case")
    given = parser.parse_args()
    cases = {"2x8x8x4": ((2, 8, 8, 4), -1)} if given.rehearse else CASES | LARGE
    rows = [
        {"group": "Norm and ReLU", "case": name}
        | context.call(functools.partial(_measure, *case, 1 if given.rehearse else DRAWS_IN_A_TURN))
        for name, case in cases.items()
    ]
    renderer = context.call(lambda renderer: renderer.name)
    measured = results.Results(renderer, report.software(["moderngl"]), ROUNDS, False, rows)
    results.save(measured, given.results)


if __name__ == "__main__":
    main()
