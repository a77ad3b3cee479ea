"""`ghost`, `renorm` and `on_single` on a tape, and in its format."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import bnorm
from bnorm.graph import Tape

FIXTURES = Path(__file__).parent.parent / "fixtures"
ALL = {"ghost": 3, "renorm": (1.5, np.inf), "on_single": "running"}


def recorded(shape, **options):
    tape = Tape()
    y = tape.batch_norm(tape.input("x", shape), training=True, name="norm", **options)
    return tape, tape.backward(tape.activation(y, "relu", name="y"))


def version(tape):
    return tape.to_bytes()[8]


def check(tapes, rng, **options):
    ws = tapes[0].workspace()
    ws.include(tapes[1])
    layer = bnorm.BatchNorm(ws["x"].shape[1], activation="relu", backend="reference", **options)
    for _ in range(2):
        x, dy = rng.normal(1, 2, (2, *ws["x"].shape)).astype(np.float32)
        ws["x"][...], ws["y/grad"][...] = x, dy
        for tape in tapes:
            tape.run(ws)
        y, saved = layer.forward(x)
        grads = layer.backward(dy, saved)
        expected = {"y": y, "x/grad": grads.x, "norm/weight/grad": grads.weight}
        for name, value in (expected | {"norm/var": layer.running_var}).items():
            np.testing.assert_allclose(ws[name], value, rtol=1e-4, atol=1e-4, err_msg=name)
    return ws


@pytest.mark.parametrize("shape", [(11, 4, 9), (1, 4), (11, 4, 30000)])
def test_a_stored_tape_does_what_the_layer_does(rng, shape):
    tapes = [Tape.from_bytes(tape.to_bytes()) for tape in recorded(shape, **ALL)]
    ws = check(tapes, rng, **ALL)
    assert tapes[0].estimate(ws) > 0


def test_the_listing_shows_the_options():
    assert "ghost=3, renorm=(1.5, inf)" in str(recorded((11, 4), **ALL)[0])


@pytest.mark.parametrize("name", ALL)
def test_only_a_new_option_needs_the_new_version(name):
    assert version(recorded((11, 4), **{name: ALL[name]})[0]) == 2
    assert [*map(version, recorded((11, 4), unbiased=False, skip_nonfinite=True))] == [1, 1]


def test_files_of_version_2_stay_readable(rng):
    stored = [(FIXTURES / f"{name}-2.tape").read_bytes() for name in ("forward", "backward")]
    check([*map(Tape.from_bytes, stored)], rng, **ALL)


@pytest.mark.parametrize(
    "text",
    [
        b'{"ghost": 2}',
        b'{"ghost": 0}',
        b'{"paused":1}',
        b'{"online":1}',
        b"[" * 12,
        b"[]" + b" " * 10,
    ],
)
def test_other_options_than_were_recorded_are_refused(text):
    data = recorded((11, 4), ghost=3)[0].to_bytes()[:-4].replace(b'{"ghost": 3}', text)
    with pytest.raises(ValueError, match="inconsistent"):
        Tape.from_bytes(data + struct.pack("<I", zlib.crc32(data)))
