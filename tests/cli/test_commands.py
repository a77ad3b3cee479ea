"""`apply`, `stats` and `inspect`."""

import io
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import bnorm
from bnorm import checkpoints
from bnorm.cli import apply, main, npy
from support.systems import IS_WINDOWS
from support.tensors import BFLOAT16

HOSTILE = "[red]a\x1b]0;b\x07\n$x^$:smile:"
# Windows has other words for it, in its own language.
NO_SUCH_FILE = "" if IS_WINDOWS else "No such file"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def save(name, array):
    with open(name, "wb") as file:
        np.save(file, array)


@pytest.mark.parametrize("piece", [1 << 20, 400, 24])
@pytest.mark.parametrize(
    ("dtype", "order", "axis"),
    [
        ("f4", "C", "1"),
        (">f8", "F", "-1"),
        ("u1", "F", "0"),
        (">i8", "C", "0,2"),
        (BFLOAT16, "C", "2"),
    ],
)
def test_stats_then_apply(rng, monkeypatch, dtype, order, axis, piece):
    monkeypatch.setattr(npy, "PIECE_BYTES", piece)
    x = rng.uniform(100, 200, (2, 6, 5, 7, 3)).astype(dtype)
    names = "a b.NPY", "-é"
    for name, part in zip(names, x, strict=True):
        save(name, np.asarray(part, order=order))
    assert run("stats", f"--axis={axis}", "-o", "s", "--", *names).exit_code == 0
    done = run("apply", names[0], "--params", "s", "--activation", "leaky_relu(0.5)", "-o", "y")
    assert (done.exit_code, done.output) == (0, "")

    others = tuple({0, 1, 2, 3, 4} - {int(a) % 4 + 1 for a in axis.split(",")})
    wide = x.astype(float)
    z = ((wide - wide.mean(others, keepdims=True)) / wide.std(others, keepdims=True))[0]
    y = np.load("y").view(dtype) if dtype is BFLOAT16 else np.load("y")
    assert (y.dtype, np.isfortran(y)) == (bnorm.normalize(x[0], 0, 1).dtype, order == "F")
    assert_allclose(y.astype(float), np.maximum(z, z / 2), atol=2e-2 if dtype is BFLOAT16 else 1e-5)
    assert_allclose(checkpoints.load("s")[""].running_var, wide.var(others), rtol=1e-13)


def test_a_checkpoints_layer_in_place():
    np.savez(
        "k.npz", **{f"{n}/{k}": [1.0, 3] for n in "ab" for k in ("moving_mean", "moving_variance")}
    )
    np.save("x.npy", np.full((1, 1, 2), 5.0))
    assert (
        "holds 2 norms; pass --layer with one of 'a', 'b'"
        in run("apply", "x.npy", "--params", "k.npz", "-o", "y").output
    )
    done = run("apply", "x.npy", "--params", "k.npz", "--layer", "b", "--eps", "1", "-o", "x.npy")
    assert "note: the file records no axis: taking axis=-1, which has the channels" in done.output
    assert_allclose(np.load("x.npy").ravel(), [4 / 2**0.5, 1])


def test_another_layer_does_not_get_in_the_way():
    ours = {"module.a.running_mean": [np.nan], "module.a.running_var": [1.0]}
    np.savez("p.npz", **ours, **{f"module.b.{leaf}": np.ones((2, 2)) for leaf in ("mean", "var")})
    save("x", np.ones((3, 1)))
    for name in ("a", "module.a"):
        done = run("apply", "x", "--params", "p.npz", "--layer", name, "-o", "y")
        assert (done.exit_code, "channels are not finite" in done.output) == (0, True)
    assert "2 norms of 5 channels" in run("inspect", "p.npz").output


def test_memory_does_not_grow_with_the_file():
    np.lib.format.open_memmap("x.npy", "w+", "f4", (1, 2, 2**24))
    for command in (["stats", "x.npy", "-o", "s"], ["apply", "x.npy", "--params", "s", "-o", "y"]):
        tracemalloc.start()
        assert run(*command).exit_code == 0
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 40e6


def header(shape, descr="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@pytest.mark.parametrize("command", ["apply x --params p.npz -o y", "stats good x -o y"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, f"x: {NO_SUCH_FILE}"),
        (b"", "x is empty"),
        (b"1,2\n3,4\n", "must be a .npy file"),
        (header((4, 2))[:40], "damaged header"),
        (header((4, 2)).replace(b"(4", b"[4"), "damaged header"),
        (header((4, 2)) + bytes(31), "x is truncated"),
        ((header((1, 2)) + bytes(8)) * 2, "x holds several arrays in a row"),
        (b"\x89PNG\r\n", "x is a picture"),
        (header((2**60, 2)), "x is truncated"),
        (header((-4, 2)), "real sizes"),
        (header((4, 2), "|O"), "has dtype object"),
        (header((4, 2), "<c8") + bytes(64), "has dtype complex64"),
        (header((4, 3)) + bytes(48), "has shape (4, 3)"),
        (header((2,)) + bytes(8), "has shape (2,)"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_input_gets_one_line(command, content, message):
    np.savez("p.npz", running_mean=np.zeros(2), running_var=np.ones(2))
    save("good", np.ones((3, 2)))
    Path("y").write_text("old")
    if content is not None:
        Path("x").write_bytes(content)
    done = run(*command.split())
    assert (done.exit_code, done.output.count("\n")) == (1, 1)
    assert message in done.output
    assert Path("y").read_text() == "old"


def test_a_bad_output_or_a_missing_extra(monkeypatch):
    save("x", np.ones((3, 2)))
    checkpoints.save("p.pt", bnorm.BatchNorm(2))
    refusals = {"no/y": f"{Path('no/y')}: {NO_SUCH_FILE}", ".": "regular file", "x": "be lost"}
    if not IS_WINDOWS:
        os.mkfifo("pipe")
        refusals["pipe"] = "regular file"
    for output, message in refusals.items():
        assert message in run("stats", "x", "-o", output).output
    assert "be lost" in run("apply", "x", "--params", "p.pt", "-o", "p.pt").output
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`plot` extra" in run("inspect", "p.pt", "--plot", "a.png").output
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run("inspect", "p.pt").exit_code == 0
    assert (
        run("stats", "x", "-o", "s.pt").output
        == "Error: a PyTorch file needs torch, which bnorm's `torch` extra has\n"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_old_file(monkeypatch, number):
    save("x", np.ones((3, 2)))
    checkpoints.save("p.npz", bnorm.BatchNorm(2))
    Path("y").write_text("old")
    monkeypatch.setattr(apply, "normalize", lambda *_, **__: signal.raise_signal(number))
    # A shell starts background jobs with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run("apply", "x", "--params", "p.npz", "-o", "y").exit_code == 1
    finally:
        signal.signal(signal.SIGINT, before)
    assert (sorted(os.listdir()), Path("y").read_text()) == (["p.npz", "x", "y"], "old")


@pytest.mark.skipif(IS_WINDOWS, reason="needs a pseudoterminal and limits on files")
def test_a_full_disk_on_a_terminal():
    import pty
    import resource

    save("x", np.ones((2**20, 2)))
    checkpoints.save("p.npz", bnorm.BatchNorm(2))
    Path("y").write_text("old")
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [sys.executable, "-m", "bnorm", "apply", "x", "--params", "p.npz", "-o", "y"],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9 << 20, 9 << 20)),
    )
    shown = os.read(screen, 1 << 16).decode()
    assert (done.returncode, Path("y").read_text(), len(os.listdir())) == (1, "old", 3)
    assert "Normalizing" in shown
    assert shown.strip().endswith("Error: y: File too large")


def test_inspect_flags_faults_and_prints_names_as_text():
    layer = bnorm.BatchNorm(6)
    layer.running_mean[0], layer.running_var[1:4], layer.weight[4] = np.nan, (-1, 0, 1e-9), 0
    checkpoints.save("a.safetensors", {HOSTILE: layer, "fine": bnorm.BatchNorm(2, affine=False)})
    shown = run("inspect", "a.safetensors", "--plot", "a.svg").output
    assert r"[red]a\x1b]0;b\x07\n$x^$:smile:" in shown
    assert "1 non-finite, 1 negative variance, 2 vanishing variance, 1 dead" in shown
    assert shown.endswith("2 norms of 8 channels, named as in pytorch; 1 flagged\n")
    assert "$x^$" in Path("a.svg").read_text()
    first, _ = json.loads(run("inspect", "a.safetensors", "--json").output)["norms"]
    assert (first["name"], [*first["flags"].values()]) == (HOSTILE, [[0], [1], [2, 3], [4]])


def test_inspect_prints_a_tape():
    tape = Path(__file__).parents[1] / "fixtures" / "forward-1.tape"
    assert "b = batch_norm + gelu(h," in run("inspect", tape).output
    assert json.loads(run("inspect", tape, "--json").output)["trainable"] == 36
    Path("cut").write_bytes(tape.read_bytes()[:-9])
    assert "cut: the tape is truncated" in run("inspect", "cut").output


@pytest.mark.parametrize(
    ("model", "norms"), [("timm/resnet18.a1_in1k", 20), ("microsoft/resnet-50", 53)]
)
def test_inspect_on_pretrained_models(model, norms):
    path = huggingface_hub.hf_hub_download(model, "model.safetensors")
    assert f"\n{norms} norms of " in run("inspect", path).output


def test_a_picture_of_many_norms_names_every_flagged_one():
    layers = {
        f"a.long.start.block{i}.{'deep.' * 20}norm{i}": bnorm.BatchNorm(3) for i in range(400)
    }
    for layer in [*layers.values()][7::50]:
        layer.running_var[0] = 0
    checkpoints.save("a.npz", {n: layers[n] for n in [*layers][:200]})
    checkpoints.save("b.safetensors", layers)
    for path, count, shown in (("a.npz", 200, 200), ("b.safetensors", 400, 288)):
        assert run("inspect", path, "--plot", "a.svg").exit_code == 0
        picture = Path("a.svg").read_text()
        assert all(f"deep.norm{i}<" in picture for i in range(7, count, 50))
        assert (picture.count(">block"), picture.count(">1 vanishing<")) == (shown, count // 50)
