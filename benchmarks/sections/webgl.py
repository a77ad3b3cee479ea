"""The exported module in Chromium: packed, unpacked, and beside TensorFlow.js.

Chromium is headless, and its software renderer says little about a GPU. Inputs are already
textures, and a turn is four draws and a wait, timed in the browser. The peer is `tf.batchNorm` and
`tf.relu`.
"""

import functools
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ROOT, browser
from benchmarks.sections import Trial
from bnorm import glsl
from bnorm.bench.figures import Row, gain
from bnorm.glsl import export

CASES = {
    f"{'x'.join(map(str, shape))} {'interleaved' if axis == -1 else 'planar'}": (shape, axis)
    for shape, axis in [
        ((1, 112, 112, 64), -1),
        ((8, 28, 28, 256), -1),
        ((16, 7, 7, 1024), -1),
        ((1, 720, 1280, 3), -1),
        ((1, 64, 112, 112), 1),
        ((16, 1024, 7, 7), 1),
    ]
}
# The promise's bound on the benchmark's data is above this.
LIMIT = 1e-5
_SCRIPTS = tuple(
    ROOT / "build/tfjs/node_modules/@tensorflow" / name
    for name in ("tfjs-core/dist/tf-core.min.js", "tfjs-backend-webgl/dist/tf-backend-webgl.min.js")
)


def _measure(case: str, rounds: int) -> Row:
    shape, axis = CASES[case]
    shapes = dict.fromkeys(("mean", "var", "weight", "bias"), (shape[axis],))
    code = (
        'import * as bnorm from "./bnorm.js"; import * as unpacked from "./unpacked.js";\n'
        f"const [shape, axis, rounds] = {json.dumps([shape, axis, rounds])};\n"
        "const modules = { bnorm, unpacked };\n"
    ) + Path(__file__).with_suffix(".js").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        for name, packed in (("bnorm", True), ("unpacked", False)):
            program = glsl.program(shape, shapes, axis=axis, activation="relu", packed=packed)
            Path(folder, f"{name}.js").write_text(export.module(program, case, {}), "utf-8")
        row = browser.evaluate(Path(folder), code, _SCRIPTS)
    errors = row["errors"]
    if any(errors[name] is None or errors[name] > LIMIT for name in ("bnorm", "unpacked")):
        raise SystemExit(f"the shaders' results on {case} are wrong: {errors}")
    figures = {
        "Packed (ms)": statistics.median(row["seconds"]["bnorm"]) * 1e3,
        "Over unpacked (x)": gain(row, "unpacked"),
        "Over TensorFlow.js (x)": gain(row, "tfjs"),
        "Largest error": errors["bnorm"],
    }
    return {"figures": figures, "renderer": row["renderer"], "tfjs": row["tfjs"]}


def trials() -> Iterator[Trial]:
    for script in _SCRIPTS:
        if not script.is_file():
            raise SystemExit(f"{script} is missing; `make bench-webgl` installs it")
    for case in CASES:
        yield Trial("Norm and ReLU", case, functools.partial(_measure, case))
