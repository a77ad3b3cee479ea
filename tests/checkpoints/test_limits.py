"""Files beyond the limits, files of other kinds, and the parsers that are bnorm's own."""

import gzip
import io
import json
import pickle
import struct
import sys
import tarfile
import tracemalloc
import zipfile

import h5py
import msgpack
import numpy as np
import onnx
import pytest
import torch
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import bnorm
from bnorm import checkpoints
from bnorm.checkpoints import limits
from bnorm.checkpoints.readers import flax_files, protobuf, pytorch
from bnorm.checkpoints.readers.source import OpenFiles
from support import turns
from support.loading import quietly

NAMES = ("running_mean", "running_var")


def zipped(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def npy(shape, payload=b""):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue() + payload


def hdf5(fill):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        fill(file)
    return content.getvalue()


def saved(tree):
    torch.save(tree, content := io.BytesIO())
    return content.getvalue()


def pickled(code):
    return zipped({"a/data.pkl": b"\x80\x04" + code + b"."})


def calling(callee, times):
    return [helper.make_node(callee, [], [str(i)], domain="own") for i in range(times)]


def with_functions(calls, nodes):
    functions = [
        helper.make_function("own", name, [], [], calling(*c), []) for name, c in calls.items()
    ]
    return helper.make_model(
        helper.make_graph(nodes, "", [], []), functions=functions
    ).SerializeToString()


# Python 3.15 reads in pieces, and so finds the end of the file first.
LONG_PICKLE_ERROR = "EOFError" if sys.version_info >= (3, 15) else "bytes of pickle"
TOO_MUCH = {
    "a header of 268,435,456 bytes": lambda: zipped(
        {f"{n}.npy": b"\x93NUMPY\2\0" + struct.pack("<I", 1 << 28) + bytes(1 << 20) for n in NAMES}
    ),
    "16 times its size": lambda: zipped({f"{n}.npy": npy((50 << 20,)) for n in NAMES}),
    "another method than deflate": lambda: zipped({"a.npy": b"a"}, zipfile.ZIP_BZIP2),
    "bytes in its directory": lambda: zipped({f"{i}{'a' * 60000}.npy": b"" for i in range(300)}),
    "bytes in its header": lambda: struct.pack("<Q", 90 << 20) + b"{}",
    "values in its JSON": lambda: b'{"a": [' + b"[]," * 1_500_000,
    "levels of nesting: JSON": lambda: b'{"a":' * 100_000,
    "levels of nesting: msgpack": lambda: b"\x81\xa1a" * 100_000,
    "levels of nesting: tuples": lambda: pickled(b"}K\1" + b"\x85" * 100_000 + b"q\0K\1sh\0\x86"),
    "levels of nesting: HDF5": lambda: hdf5(lambda file: file.create_group("a/" * 200)),
    "levels of nesting: ONNX": lambda: with_functions({"f": ("f", 1)}, calling("f", 1)),
    "nodes": lambda: with_functions(
        {f"f{i}": (f"f{i + 1}", 2) for i in range(60)}, calling("f0", 1)
    ),
    "names: msgpack": lambda: b"\xdf\xff\xff\xff\xff\xa1a",
    "bytes in one text": lambda: b"\x81\xa1a\xdb" + struct.pack(">I", 1 << 20) + bytes(1 << 20),
    LONG_PICKLE_ERROR: lambda: pickled(b"\x96" + struct.pack("<Q", 1 << 40)),
    "steps in its pickle": lambda: pickled(b"N0" * 100_000),
    "claims the shape: PyTorch": lambda: saved({n: torch.ones(1).expand(1 << 40) for n in NAMES}),
    "claims the shape: HDF5": lambda: hdf5(
        lambda f: [f.create_dataset(n, (1 << 40,), "f4") for n in NAMES]
    ),
    "claims the shape: msgpack": lambda: msgpack.packb(
        dict.fromkeys(NAMES, msgpack.ExtType(1, msgpack.packb([[1 << 40], "float32", b""])))
    ),
    "16 times its size: Keras": lambda: zipped(
        {"config.json": b"{}", "model.weights.h5": bytes(80 << 20)}
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_beyond_a_limit(tmp_path, monkeypatch, case):
    if case in ("nodes", "steps in its pickle"):  # Reaching the real ones takes seconds.
        monkeypatch.setattr(limits, "MAX_NAMES" if case == "nodes" else "MAX_PICKLE_READS", 10_000)
    if case == "bytes in one text":
        monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 10_000)
    (tmp_path / "a").write_bytes(TOO_MUCH[case]())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=case.partition(":")[0]):
            checkpoints.load(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_only_what_save_wrote_may_have_a_larger_vector(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VECTOR_BYTES", 8)
    for name in ("a.safetensors", "a.pt"):
        checkpoints.save(tmp_path / name, bnorm.BatchNorm(3))
        assert checkpoints.load(tmp_path / name)[""].num_features == 3
    torch.save(torch.nn.BatchNorm1d(3).state_dict(), tmp_path / "b.pt")
    with pytest.raises(ValueError, match="beyond the limit of 8 bytes"):
        checkpoints.load(tmp_path / "b.pt")


def tarred():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model_weights.ckpt"))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pt", b"\n<!DOCTYPE html>", "is a web page"),
        ("a.npy", npy((1,), bytes(4)), "is a single array"),
        ("a.npy", npy((1,), bytes(4)) * 2, "several arrays in a row.*np.savez"),
        ("a.npy", npy((1,)).replace(b"'<f4'", b" '|O'"), "holds pickled objects"),
        ("fingerprint.pb", b"\x08\1", "SavedModel.*save it as .keras"),
        ("v.data-00000-of-00001", b"\x80\2\0\0", "TensorFlow's format for checkpoints"),
        ("group1-shard1of1.bin", b"\x08\0\0\0", "one part of a TensorFlow.js model"),
        ("weights.bin", bytes(4), "put its model.json beside it"),
        ("a.json", b'[{"paths": [], "weights": []}]', "is a weights manifest"),
        ("folder/a-weights_manifest.json", b"[]", "is a weights manifest"),
        ("folder/model.json", b'{"class_name": "Sequential"}', "has no weights; open its weights"),
        ("a.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        ("a.gguf", b"GGUF\3\0\0\0", "GGUF"),
        ("a.gz", gzip.compress(b"a", mtime=0), "unpack it"),
        ("a.nemo", tarred(), "unpack it"),
        ("a.zip", zipped({"a.pt": b""}), "unpack it"),
        ("a.pt", zipped({"a/data.pkl": b"", "a/constants.pkl": b""}), "TorchScript"),
        ("a.pt2", zipped({"a/archive_format": b"pt2"}), "exported program"),
        ("a.pdparams", pickle.dumps({"a": 1}), "torch.save did not write"),
        ("config.json", b'{"model_type": "resnet"}', "open its folder"),
        ("folder/saved_model.pb", b"\x08\1\x12\0", "TensorFlow's format"),
        ("folder/ckpt-1.index", b"\0\0", "TensorFlow's format"),
        ("folder/__0_0.distcp", b"", "distributed checkpoint"),
        ("folder/notes.txt", b"", "a folder without a model"),
        ("a.png", b"\x89PNG\r\n", "is another kind of file"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_another_kind_is_named_with_the_way_out(tmp_path, name, content, said):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=said):
        checkpoints.load(tmp_path / name.partition("/")[0])


def test_a_saved_model_is_told_among_its_other_files(tmp_path):
    for name in ("a.pb", "fingerprint.pb", "saved_model.pb"):
        (tmp_path / name).write_bytes(b"\x08\1")
    with pytest.raises(ValueError, match=r"SavedModel.*save it as \.keras"):
        checkpoints.load(tmp_path)


@pytest.mark.parametrize("start", [b"\0", b"\x08", b"\x80\2", b"\x81\1", b"{", b"PK"])
def test_the_weights_of_tensorflow_js_may_start_like_anything(tmp_path, start):
    manifest = [{"paths": ["./net.bin"], "weights": []}]
    (tmp_path / "net.bin").write_bytes(start + bytes(8))
    for name, content, way_out in [
        ("net-weights_manifest.json", manifest, "open the checkpoint"),
        ("model.json", {"weightsManifest": manifest}, "open the model.json beside it"),
    ]:
        (tmp_path / name).write_text(json.dumps(content))
        with pytest.raises(ValueError, match=f"one part of a TensorFlow.js model; {way_out}"):
            checkpoints.load(tmp_path / "net.bin")


def test_a_folder_with_one_checkpoint_or_two(tmp_path):
    checkpoints.save(tmp_path / "last.pt", bnorm.BatchNorm(2))
    assert len(checkpoints.load(tmp_path)) == 1
    checkpoints.save(tmp_path / "best.pt", bnorm.BatchNorm(2))
    with pytest.raises(ValueError, match=r"2 checkpoints; open one of best\.pt, last\.pt"):
        checkpoints.load(tmp_path)


_ARRAYS = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype),
    st.lists(st.sampled_from([0, 1, 2, 3, 150]), max_size=2),
    st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]),
)
_PLAIN = (
    st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary(max_size=300)
)
_KEYS = st.text("abc_", min_size=1, max_size=40)
_TREES = st.dictionaries(
    _KEYS,
    st.recursive(
        _ARRAYS | _PLAIN,
        lambda v: st.lists(v, max_size=18) | st.dictionaries(_KEYS, v),
        max_leaves=30,
    ),
)


def arrays_in(tree, path=()):
    if isinstance(tree, dict | list):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {n: a for key, v in items for n, a in arrays_in(v, (*path, str(key))).items()}
    return {path: tree} if isinstance(tree, np.ndarray) else {}


def with_tensors(tree):
    if isinstance(tree, dict | list):
        is_dict = isinstance(tree, dict)
        return (
            {k: with_tensors(v) for k, v in tree.items()} if is_dict else [*map(with_tensors, tree)]
        )
    return torch.from_numpy(np.array(tree, order="F")) if isinstance(tree, np.ndarray) else tree


@settings(max_examples=turns.amount(30, 60))
@given(_TREES, st.sampled_from([flax_files.msgpack, pytorch.archive, pytorch.old_format]))
def test_a_parser_finds_what_the_library_wrote(tmp_path, tree, reader):
    path, separator = tmp_path / "a", "/" if reader is flax_files.msgpack else "."
    if reader is flax_files.msgpack:
        path.write_bytes(serialization.msgpack_serialize(tree))
    else:
        torch.save(
            with_tensors(tree), path, _use_new_zipfile_serialization=reader is pytorch.archive
        )
    with OpenFiles(None, []) as source:
        found = {name: read() for name, read in reader(source, path).readers.items()}
    expected = {separator.join(names): array for names, array in arrays_in(tree).items()}
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@given(st.text(max_size=300), st.integers(-(2**63), 2**63 - 1), st.floats(width=32), st.binary())
def test_the_fields_of_a_message_make_it_again(name, number, real, content):
    message = onnx.AttributeProto(name=name, f=real, i=number, s=content).SerializeToString()
    file = io.BytesIO(message)
    found = {field.number: field for field in protobuf.fields(file, protobuf.Span(0, len(message)))}
    assert b"".join(field.whole.read(file) for field in found.values()) == message
    assert [found[n].content.read(file) for n in (1, 4)] == [name.encode(), content]


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    folder, norm = tmp_path_factory.mktemp("whole"), torch.nn.BatchNorm1d(3)
    checkpoints.save(folder / "a.onnx", bnorm.BatchNorm(3))
    torch.save(norm, old := io.BytesIO(), _use_new_zipfile_serialization=False)
    weights = [{"name": f"bn/{n}", "shape": [2], "dtype": "float32"} for n in NAMES]
    (folder / "w").write_bytes(bytes(16))
    return folder, [
        (folder / "a.onnx").read_bytes(),
        old.getvalue(),
        saved(norm.state_dict()),
        serialization.msgpack_serialize({"bn": {n: np.ones(3) for n in NAMES}}),
        json.dumps({"weightsManifest": [{"paths": ["w"], "weights": weights}]}).encode(),
    ]


@settings(max_examples=600)
@given(st.integers(0, 4), st.randoms(use_true_random=False))
def test_a_damaged_file_opens_or_is_refused_by_name(whole_files, which, random):
    folder, content = whole_files[0], bytearray(whole_files[1][which])
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(content))
        content[start : start + random.choice([0, 1, 1, 9])] = random.randbytes(
            random.choice([1, 1, 4])
        )
    (folder / "damaged").write_bytes(
        content[: random.choice([None, None, random.randrange(len(content))])]
    )
    try:
        outcome = len(quietly(folder / "damaged")) > 0
    except ValueError as error:
        outcome = str(error).startswith(str(folder / "damaged"))
    assert outcome
