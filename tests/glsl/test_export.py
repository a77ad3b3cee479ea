"""`bnorm shader`, and what it writes in a real browser."""

import json
import re
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import bnorm
from benchmarks import browser
from bnorm import activations, checkpoints, glsl
from bnorm.cli import main
from bnorm.glsl import export
from support import gl
from support.primitives import every_primitive

NAME = "</script><b>`${1}`@@ \x1b[2J"


def shader(folder, *options):
    return CliRunner().invoke(main, ["shader", *map(str, options), "-o", str(folder)])


@pytest.fixture
def layer(tmp_path, rng):
    layer = bnorm.BatchNorm(5, eps=0.1, axis=-1, dtype=float).eval()
    layer.running_mean += 1000 + rng.normal(size=5)
    layer.weight[...], layer.bias[...] = rng.normal(size=(2, 5))
    checkpoints.save(tmp_path / "a.safetensors", {NAME: layer})
    return layer


def test_sources(tmp_path):
    options = ["--operand", "bias=none", "--operand", "residual", "--operand", "inv_std=4,1"]
    done = shader(tmp_path / "new", "--shape", "2x3x4x5", "--activation", "elu(0.5)", *options)
    assert done.exit_code == 0, done.output
    shapes = {"mean": 3, "inv_std": (4, 1), "weight": 3, "residual": (2, 3, 4, 5)}
    program = glsl.program((2, 3, 4, 5), shapes, activation=activations.elu(0.5))
    assert (tmp_path / "new/shader.frag").read_text() == program.fragment
    described = json.loads((tmp_path / "new/shader.json").read_text())["textures"]
    assert {n: t["width"] for n, t in described.items()} == {
        n: t.width for n, t in program.textures.items()
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "2,4", "--params", "a.safetensors"], "5 channels on axis -1; --axis"),
        (["--shape", "2,5", "--params", "a.safetensors", "--layer", "b"], r"\x1b[2J"),
        (["--shape", "2,5", "--params", "absent"], "absent: No such file"),
        (["--shape", "2,5", "--operand", "bias=3,3"], "bias has shape (3, 3)"),
    ],
)
def test_errors(tmp_path, layer, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    done = shader("new", *options)
    assert (done.exit_code, len(done.output.splitlines())) == (1, 1)
    assert message in done.output
    assert not (tmp_path / "new").exists()


def test_the_module(tmp_path, layer, rng):
    gl.need_browser()
    x, residual = np.float32(
        rng.normal(size=(2, 2, 3, 7, 5)) + np.reshape([1000, 0], (2, 1, 1, 1, 1))
    )
    common = "--shape", "2,3,7,5", "--params", tmp_path / "a.safetensors", "--format", "module"
    for name in ("packed", "unpacked"):
        shader(
            tmp_path / name, *common, f"--{name}", "--activation", "mish", "--operand", "residual"
        )
    code = f"""
        import * as packed from "./packed/shader.js";
        import * as unpacked from "./unpacked/shader.js";
        const inputs = {{ x: {x.ravel().tolist()}, residual: {residual.ravel().tolist()} }};
        const gl = document.createElement("canvas").getContext("webgl2");
        gl.enable(gl.BLEND);
        gl.pixelStorei(gl.UNPACK_FLIP_Y_WEBGL, true);
        const [first, second] = [packed.create(gl), packed.create(gl)];
        const results = [first.run(inputs), unpacked.create().run(inputs)];
        second.uniforms.eps = 1e6;
        results.push(second.run({{ x: first.output, residual: inputs.residual }}));
        const refusal = (call) => {{ try {{ call(); }} catch (error) {{ return error.message; }} }};
        const refusals = [() => first.run({{ x: [1] }}), packed.create(gl).draw].map(refusal);
        for (const x of [first.output, unpacked.create(gl).output, packed.create().output]) {{
          refusals.push(refusal(() => first.set({{ x }})));
        }}
        first.dispose();
        refusals.push(refusal(first.run));
        report({{ results: results.map((r) => [...r]), refusals, status: gl.getError() }});
    """
    reported = browser.evaluate(tmp_path, code)
    layer.activation = activations.mish()
    expected = [layer(x.astype(float), residual=residual)] * 2
    layer.eps = 1e6
    expected.append(layer(expected[0], residual=residual))
    for tol, result, exact in zip((1e-5, 1e-5, 1e-3), reported["results"], expected, strict=True):
        np.testing.assert_allclose(np.reshape(result, x.shape), exact, tol, tol)
    causes = (
        "has 1 values",
        "not been given",
        "own output",
        "1 a texel",
        "another context",
        "disposed",
    )
    assert all(cause in text for cause, text in zip(causes, reported["refusals"], strict=True))
    assert reported["status"] == 0


_APP = """
    import { create, description, type Norm } from "./norm/shader.js";
    declare function report(value: unknown): void;

    const refusal = (call: () => unknown) => {
      try { call(); } catch (error) { return String(error); }
    };
    const gl = document.createElement("canvas").getContext("webgl2")!;
    const norm: Norm = create(gl);
    const x = new Float32Array(description.textures.x.shape[0] * 5).fill(1000);
    const y: number[] = Array.from(norm.run({ x }));
    const refusals = [
      refusal(() => norm.run({ x: x.subarray(1) })),
      refusal(() => norm.run({ x: [[1], [2]] })),
      refusal(() => norm.run({ x: undefined })),
      // @ts-expect-error: The inputs have names.
      refusal(() => norm.run(x)),
      // @ts-expect-error: This module has no such input.
      refusal(() => norm.set({ residual: x })),
    ];
    gl.getExtension("WEBGL_lose_context")!.loseContext();
    refusals.push(...[() => norm.set({ x }), norm.draw, norm.read, () => create(gl)].map(refusal));
    norm.dispose();
    const shared = create();
    shared.gl.getExtension("WEBGL_lose_context")!.loseContext();
    report({ y, refusals, again: Array.from(create().run({ x })) });
"""


def test_through_typescript_and_a_bundler(tmp_path, layer):
    gl.need_browser()
    programs = gl.need_npm_packages() / ".bin"
    given = "--shape", "2,5", "--params", tmp_path / "a.safetensors", "--format", "module"
    shader(tmp_path / "norm", *given)
    (tmp_path / "app.ts").write_text(_APP)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    checked = "--strict", "--noEmit", "--target", "es2022", "--moduleResolution", "bundler"
    on_a_server = (
        "import('./norm/shader.js').then((m) => m.create()).catch((e) => console.log(e.message))"
    )
    outputs = [
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        for command in (
            [programs / "tsc", *checked, "--skipDefaultLibCheck", "app.ts"],
            [programs / "esbuild", "app.ts", "--bundle", "--minify", "--format=esm"],
            ["node", "-e", on_a_server],
        )
    ]
    assert [done.returncode for done in outputs] == [0] * 3, outputs
    assert "no OffscreenCanvas here" in outputs[2].stdout
    (tmp_path / "bundle.js").write_text(outputs[1].stdout)
    reported = browser.evaluate(tmp_path, 'import "./bundle.js";')
    expected = layer(np.full((2, 5), 1000.0)).ravel()
    np.testing.assert_allclose([reported["y"], reported["again"]], [expected] * 2, atol=1e-5)
    causes = [
        "RangeError: x has 9 values, but [2,5] takes 10",
        "TypeError: x holds other things than numbers",
        "TypeError: x is undefined",
        "TypeError: the inputs must be given by name",
        "RangeError: there is no input residual",
        *["Error: the WebGL context was lost"] * 4,
    ]
    assert [text[: len(c)] for c, text in zip(causes, reported["refusals"], strict=True)] == causes


def verdict(page):
    return re.search(r'data-passed="(\w+)">([^<]*)', browser.load(page)).groups()


def test_the_page(tmp_path, layer):
    gl.need_browser()
    shader(
        tmp_path,
        "--shape",
        "1,40,30,5",
        "--params",
        tmp_path / "a.safetensors",
        "--format",
        "module",
    )
    page = tmp_path / "demo.html"
    markup = browser.load(page)
    assert 'data-passed="true">The largest error over 6,000 values' in markup
    assert '<h1 id="title">&lt;/script&gt;&lt;b&gt;`${1}`@@' in markup
    assert not re.search(r"\b(src|href)=|\bimport\b", page.read_text())
    page.write_text(page.read_text().replace("z += bias_value", "z -= bias_value"))
    assert verdict(page)[0] == "false"


def test_the_page_knows_every_primitive(tmp_path):
    gl.need_browser()
    own = activations.trace(lambda v: every_primitive(abs(v) + 0.5))
    program = glsl.program((9, 33), {"mean": (), "inv_std": 33}, activation=own, packed=False)
    (tmp_path / "a.html").write_text(export.page(export.module(program, "", {}), program, 1, own))
    page = tmp_path / "a.html"
    assert verdict(page)[0] == "true"
    page.write_text(page.read_text().replace("index % 33u", "0u"))
    assert verdict(page)[0] == "false"
