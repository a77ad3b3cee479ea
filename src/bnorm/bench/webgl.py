"""The exported module in Chromium: packed, unpacked, and beside TensorFlow.js."""

import json
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from bnorm import glsl
from bnorm.bench import browser
from bnorm.bench.runner import QUICK_ROUNDS, ROUNDS, BenchmarkError, chosen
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
_SCRIPTS = ("tfjs-core/dist/tf-core.min.js", "tfjs-backend-webgl/dist/tf-backend-webgl.min.js")


class WebglBenchmark:
    def __init__(self, quick: bool, only: str, tfjs: Path | None) -> None:
        """`tfjs` is a `node_modules` folder."""
        self._cases = chosen(list(CASES)[: 1 if quick else None], only, quick)
        self._rounds = QUICK_ROUNDS if quick else ROUNDS
        self._scripts = tuple(tfjs / "@tensorflow" / name for name in _SCRIPTS) if tfjs else ()
        for script in self._scripts:
            if not script.is_file():
                raise ValueError(f"{script} is missing; `make bench-webgl` installs it")
        if browser.find() is None:
            raise ValueError("--webgl needs Chromium on the PATH; Debian's package is chromium")
        self.length = len(self._cases)

    def _row(self, case: str) -> dict[str, Any]:
        shape, axis = CASES[case]
        shapes = dict.fromkeys(("mean", "var", "weight", "bias"), (shape[axis],))
        code = (
            'import * as bnorm from "./bnorm.js"; import * as unpacked from "./unpacked.js";\n'
            f"const [shape, axis, rounds] = {json.dumps([shape, axis, self._rounds])};\n"
            "const modules = { bnorm, unpacked };\n"
        ) + resources.files(__package__).joinpath("webgl.js").read_text("utf-8")
        with tempfile.TemporaryDirectory() as folder:
            for name, packed in (("bnorm", True), ("unpacked", False)):
                program = glsl.program(shape, shapes, axis=axis, activation="relu", packed=packed)
                Path(folder, f"{name}.js").write_text(export.module(program, case, {}), "utf-8")
            try:
                row: dict[str, Any] = browser.evaluate(Path(folder), code, self._scripts)
            except RuntimeError as error:
                raise BenchmarkError(str(error)) from None
        if any(
            row["errors"][name] is None or row["errors"][name] > LIMIT
            for name in ("bnorm", "unpacked")
        ):
            raise BenchmarkError(f"the shaders' results on {case} are wrong: {row['errors']}")
        return {"shader": case, **row}

    def measure(self, finished: Callable[[str], None]) -> dict[str, Any]:
        rows = []
        for case in self._cases:
            rows.append(self._row(case))
            finished(case)
        return {"kind": "shaders", "rounds": self._rounds, "rows": rows}
