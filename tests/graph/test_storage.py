"""Tapes as bytes, and workspaces as files."""

import copy
import pickle
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from bnorm.core.term import PRIMITIVES
from bnorm.graph import Tape, commands, storage
from support import tapes

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = [(FIXTURES / f"{name}-1.tape").read_bytes() for name in ("forward", "backward")]


def resealed(data):
    """With the size and the checksum that it should have."""
    checked = data[:12] + struct.pack("<I", len(data)) + data[16:-4]
    return checked + struct.pack("<I", zlib.crc32(checked))


def test_version_1_opens_and_gives_what_it_gave():
    tape, back = map(Tape.from_bytes, STORED)
    ws, expected = tape.workspace(), tape.workspace()
    expected.include(back)
    expected.load(FIXTURES / "workspace-1.safetensors")
    ws.load(FIXTURES / "workspace-1.safetensors", ["x", "mask", "y/grad"])
    tape.run(ws)
    back.run(ws)
    assert ws.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(ws[name].astype(float), array.astype(float), 1e-5, 1e-5)


def test_a_round_trip_changes_nothing():
    for tape in tapes.everything():
        for again in (
            Tape.from_bytes(bytearray(tape.to_bytes())),
            pickle.loads(pickle.dumps(tape)),
        ):
            assert (str(again), again.to_bytes()) == (str(tape), tape.to_bytes())
            assert again._commands == tape._commands
        assert copy.deepcopy(tape).cost == tape.cost


def test_the_codes_are_complete_and_documented():
    assert set(storage._PRIMITIVES) == {"input", *PRIMITIVES}
    assert set(storage._OPS) == set(commands.OPS)
    page = (FIXTURES.parents[1] / "docs" / "tape-format.md").read_text()
    for kind in ("dtype", "mode", "op", "role", "primitive"):
        listed = re.search(rf"^\| {kind} \| (.*) \|$", page, re.M)[1]
        assert tuple(listed.split(", ")) == getattr(storage, f"_{kind.upper()}S")


def test_every_truncation_and_every_flipped_byte_is_refused():
    data = STORED[0]
    for i in range(len(data)):
        with pytest.raises(ValueError, match="truncated"):
            Tape.from_bytes(data[:i])
        with pytest.raises(ValueError, match=r"magic|version|declares|damaged"):
            Tape.from_bytes(data[:i] + bytes([data[i] ^ 16]) + data[i + 1 :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d[:8] + struct.pack("<I", 3) + d[12:], "needs a newer bnorm"),
        (lambda d: d[:16] + b"\xff" * 4 + d[20:], "the limit is"),
        (lambda d: d[:-4] + bytes(5), "after the last command"),
        (lambda d: d.replace(struct.pack("<3Q", 6, 4, 5), struct.pack("<3Q", 7, 4, 5), 1), "shape"),
        (lambda d: d.replace(struct.pack("<Q", 6), struct.pack("<Q", 2**63)), "more than 2"),
        (lambda d: d.replace(struct.pack("<d", -0.5), struct.pack("<d", np.inf)), "be finite"),
        (lambda d: d.replace(b"gelu", b"exec"), "not a built-in"),
        (lambda d: d.replace(b"a/var", b"b/var"), "is taken"),
        (lambda d: d + bytes(storage.MAX_BYTES), "at most"),
    ],
)
def test_a_valid_checksum_is_not_enough(change, message):
    with pytest.raises(ValueError, match=message):
        Tape.from_bytes(resealed(change(STORED[0])))


@settings(max_examples=1000)
@given(st.sampled_from(STORED), st.randoms(use_true_random=True))
def test_what_loads_can_run(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        data[random.randrange(16, len(data))] = random.choice([0, 1, 2, 3, 4, 9, 19, 255])
    try:
        tape = Tape.from_bytes(resealed(bytes(data)))
    except ValueError:
        return
    assert Tape.from_bytes(tape.to_bytes()).summary() == tape.summary()
    if sum(tensor.size for tensor in tape.tensors) < 1e6:
        tape.run(tape.workspace(), "reference")


def test_a_workspace_saves_without_its_padding(tmp_path):
    tape, _ = tapes.everything()
    ws, other = tapes.fill(tape.workspace(align=8)), tape.workspace(device="cpu")
    tape.run(ws)
    ws.save(tmp_path / "a")
    (tmp_path / "usual").touch()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "usual").stat().st_mode
    other.load(tmp_path / "a")
    other.save(tmp_path / "b")
    assert tapes.snapshot(safetensors.numpy.load_file(tmp_path / "b")) == tapes.snapshot(ws)


def test_a_failure_keeps_the_file_and_the_workspace(tmp_path, monkeypatch):
    ws, path = tapes.fill(tapes.everything()[0].workspace()), tmp_path / "a"
    before, zeros = tapes.snapshot(ws), np.zeros_like(ws["x"])
    for arrays, message in [({"y": zeros[1:]}, "but the tape y"), ({"z": zeros}, "no 'z'")]:
        safetensors.numpy.save_file({"x": zeros} | arrays, path)
        with pytest.raises(ValueError, match=message):
            ws.load(path)
    path.write_bytes(old := path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        ws.load(path)
    assert tapes.snapshot(ws) == before

    def interrupted(arrays, draft, metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ws.save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [old]
