"""`backend="gl"`, beyond the contract."""

import ctypes
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bnorm
from bnorm.backends.gl import context, runner
from support import engines, gl
from support.engines import run_python
from support.tensors import channels_last, same_bits

ONES = np.ones((4, 3), np.float32), np.zeros(3), np.ones(3)


@pytest.mark.parametrize("shape", [(5, 3, 9, 11), (2, 3, 1000), (3, 301)])
def test_what_exceeds_a_texture_is_split(rng, monkeypatch, shape):
    gl.need_driver()
    x, parameters = rng.standard_normal(shape, np.float32), rng.uniform(1, 2, (4, shape[1]))
    widths, render = [], context.Renderer.render

    def spy(renderer, program, texels):
        widths.append(program.output.width)
        return render(renderer, program, texels)

    for tensor in (x, channels_last(x)):
        options = {"residual": tensor, "mask": rng.random((shape[0], 1, *shape[2:])) < 0.8}
        engines.forget_plans()
        whole = bnorm.normalize(tensor, *parameters, backend="gl", **options)
        widths.clear()
        with monkeypatch.context() as patch:
            patch.setattr(runner, "MAX_PIECE_SIDE", 4)
            patch.setattr(context.Renderer, "render", spy)
            engines.forget_plans()
            assert same_bits(bnorm.normalize(tensor, *parameters, backend="gl", **options), whole)
        engines.forget_plans()
        assert len(widths) > 10
        assert max(widths) == 4


def test_programs_are_cached_and_textures_released(monkeypatch):
    gl.need_driver()
    monkeypatch.setattr(context, "MAX_PROGRAMS", 3)

    def textures_beside_a_new_one(renderer):
        new = renderer.gl.texture((1, 1), 1)
        alive = sum(ctypes.CDLL("libGL.so.1").glIsTexture(n) & 1 for n in range(1, new.glo + 100))
        new.release()
        return alive - 1

    context.call(lambda renderer: renderer.compiled.clear())
    for rows in (1, 2, 3, 4, 4):
        before = context.call(lambda renderer: [*renderer.compiled.values()])
        bnorm.normalize(ONES[0][:rows], *ONES[1:], backend="gl")
    assert context.call(lambda renderer: [*renderer.compiled.values()]) == before
    assert len(before) == 3
    assert context.call(textures_beside_a_new_one) == 0


@pytest.mark.parametrize("first", ["call()", "[[1.0]]"])
def test_a_callers_context_stays_current_and_a_fork_is_told(first):
    gl.need_driver()
    code = f"""
        import os, moderngl, numpy as np, bnorm
        theirs = moderngl.create_context(standalone=True, backend="egl")
        frame = theirs.simple_framebuffer((2, 2))
        frame.use()
        frame.clear(1, 0, 0, 1)
        call = lambda: bnorm.normalize(np.float32([[3]]), [1], [4], eps=0, backend="gl")
        y = np.array({first})
        print(y, frame.read()[:3], theirs.error, moderngl.get_context() is theirs, flush=True)
        if os.fork() == 0:
            try:
                call()
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    first, second = run_python(code).splitlines()
    assert first == r"[[1.]] b'\xff\x00\x00' GL_NO_ERROR True"
    assert "'spawn'" in second


@pytest.mark.parametrize(
    ("setup", "advice"), [("", "install libegl1"), ("sys.modules['moderngl'] = None", "`gl` extra")]
)
def test_without_a_driver(setup, advice):
    code = f"""
        import sys, numpy as np, bnorm
        {setup}
        try:
            bnorm.normalize(np.float32([[3]]), [1], [4], backend="gl")
        except RuntimeError as error:
            print(error)
    """
    assert advice in run_python(code, env=os.environ | {"GLCONTEXT_LINUX_LIBEGL": "absent.so"})


def test_what_shaders_do_not_do():
    gl.need_driver()
    _, saved = bnorm.forward(*ONES, training=False, backend="gl")
    assert_allclose(saved.inv_std, (1 + 1e-5) ** -0.5)
    assert "GLSL ES 3.00 on" in bnorm.explain(ONES[0], training=False, backend="gl")
    for call, what in [
        (lambda: bnorm.forward(*ONES, training=True, backend="gl"), "no training"),
        (lambda: bnorm.backward(ONES[0], saved), "no gradients"),
        (lambda: bnorm.moments(ONES[0], backend="gl"), "no moments"),
        (lambda: bnorm.normalize(ONES[0].astype(float), *ONES[1:], backend="gl"), "float64"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"{what}.*backend='cpu'"):
            call()
