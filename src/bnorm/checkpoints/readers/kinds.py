"""Tells a file's kind by its first bytes, and finds the model in a folder."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NoReturn

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.readers import archives, flax_files, keras_files
from bnorm.checkpoints.readers.source import in_natural_order
from bnorm.utilities import npy
from bnorm.utilities.files import first_bytes
from bnorm.utilities.wording import some_of

_KNOWN = "a file of PyTorch, Keras, Flax, ONNX, TensorFlow.js, safetensors or NumPy's npz"
_THROUGH_KERAS = "load it in Keras or TensorFlow, and save it as .keras or .h5"
_FROM_THE_SOURCE = "open the checkpoint that it was converted from"
_UNPACK = "unpack it, and open what is inside"
_WITH_NAMES = "save the arrays with np.savez, under names such as bn.running_mean"
_OF_TFJS = "one part of a TensorFlow.js model"
_MANIFEST = (
    f"is a weights manifest, which is {_OF_TFJS}; open the model.json that holds it, "
    f"or {_FROM_THE_SOURCE}"
)

# Patterns for the first bytes of the kinds that are read. Their order matters.
_READ_BY_START = {
    rb"\x89HDF": "HDF5",
    # A safetensors file starts with a length, which may look like any other mark.
    rb".{5}\0{3}\{": "safetensors",
    rb"PK": "zip",
    rb"\x80[\x02-\x05]": "old PyTorch",
    rb"\x08": "ONNX",
    rb"(\xef\xbb\xbf|\xff\xfe)?\s*\{": "JSON",
    rb"([\x81-\x8f]|\xde..|\xdf....)[\0-\x09\xa1-\xbf\xd9]": "msgpack",
}
# For the kinds that are not read, a refusal says what the file is and what to do instead. They are
# told by a file's name, by its first bytes, or by a member of an archive.
_REFUSED_BY_NAME = {
    r"saved_model\.pb(txt)?|fingerprint\.pb|keras_metadata\.pb": (
        f"is in TensorFlow's format for a SavedModel; {_THROUGH_KERAS}"
    ),
    r".*\.(index|data-\d+-of-\d+)": f"is in TensorFlow's format for checkpoints; {_THROUGH_KERAS}",
    r".*\.(mlmodel|caffemodel)": f"is a Core ML or Caffe model; {_FROM_THE_SOURCE}",
    r".*\.distcp|\.metadata": "is a distributed checkpoint; join it with dcp_to_torch_save",
    r"group\d+-shard\d+of\d+(\.bin)?": f"is a shard, which is {_OF_TFJS}; open its model.json",
    r".*\.onnx[._]data": "holds the arrays of an ONNX model; open the .onnx file beside it",
}
# A file that is read may have one of these names too, so they only count when nothing else does.
_REFUSED_BY_A_COMMON_NAME = {
    r".*\.pb": f"is a TensorFlow graph; {_FROM_THE_SOURCE}, or convert it with tf2onnx",
    r".*weights_manifest\.json": _MANIFEST,
    r"(.*\.)?weights\.bin": f"has bare weights, such as {_OF_TFJS}; put its model.json beside it",
}
_REFUSED_BY_START = {
    rb"\Z": f"is empty, but must be {_KNOWN}",
    rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"(paths|weights)"': _MANIFEST,
    rb"\x89BNTAPE": "is a tape, which holds no values; open the file that its workspace saved",
    rb"version https://git-lfs": "is only a pointer of Git LFS's; fetch the file with git lfs pull",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype )?html)": "is a web page; download the file itself",
    rb"....TFL3": f"is a TensorFlow Lite model, whose norms are folded; {_FROM_THE_SOURCE}",
    rb"....ORTM": "is in ONNX Runtime's own format; open the .onnx file that it was made from",
    rb"GGUF": f"is a GGUF model; {_FROM_THE_SOURCE}",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": f"is an archive; {_UNPACK}",
}
_REFUSED_BY_MEMBER = {
    "constants.pkl": "is TorchScript, which holds code; save its state_dict()",
    "archive_format": "is an exported program of PyTorch's; save its state_dict with torch.save",
}
_READ_BY_MEMBER = {"data.pkl": "PyTorch", keras_files.WEIGHTS: "Keras"}

# The usual names of the model in a folder, in the order of preference.
_IN_A_FOLDER = (
    *("model.safetensors.index.json", "model.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
    *("flax_model.msgpack.index.json", "flax_model.msgpack", "tf_model.h5"),
    *("model.weights.json", keras_files.WEIGHTS, "model.json", "model.onnx", "onnx/model.onnx"),
)
_SUFFIXES = re.compile(r".*\.(safetensors|npz|pth?|bin|ckpt|onnx|keras|h5|hdf5|msgpack)", re.I)
_INDEX = re.compile(r".*\.(index(\.\w+)?|weights)\.json")
_STEP = re.compile(r"\D*\d+")
# Only a JSON file with this key is a whole model of TensorFlow.js's.
_WHOLE = b"weightsManifest"
_SHOWN_NAMES = 5
_START_BYTES = 512


def _refuse_by_name(names: Collection[str], refusals: Mapping[str, str]) -> None:
    for pattern, refusal in refusals.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise Refusal(refusal)


def _refuse_an_array(path: Path) -> NoReturn:
    with path.open("rb") as file:
        shape, _, dtype = npy.read_header(file)
        if dtype.hasobject:
            raise Refusal(f"holds pickled objects; load it where you trust it, and {_WITH_NAMES}")
        if npy.is_followed_by_another(file, shape, dtype):
            raise Refusal(f"holds several arrays in a row, without names; {_WITH_NAMES}")
    raise Refusal("is a single array, and no checkpoint; `bnorm stats` takes its statistics")


def refuse_a_part_of_tfjs(path: Path) -> None:
    """TensorFlow.js's weights are bare numbers, so only the JSON that names them tells."""
    if path.suffix not in ("", ".bin") or not path.is_file():
        return
    naming = re.compile(rb'["/]%s"' % re.escape(os.fsencode(path.name)))
    own = path.with_name(f"{path.name.partition('.')[0]}.json")
    for json in (path.with_name("model.json"), own, *path.parent.glob("*weights_manifest.json")):
        text = first_bytes(json, limits.MAX_HEADER_BYTES) if json.is_file() else b""
        if b'"paths"' in text and naming.search(text):
            way_out = f"open the {json.name} beside it" if _WHOLE in text else _FROM_THE_SOURCE
            raise Refusal(f"holds the weights that are {_OF_TFJS}; {way_out}")


def _of_an_archive(path: Path) -> str:
    names = archives.names_in(path)
    if all(name.endswith(".npy") for name in names):
        return "npz"
    leaves = {name.rpartition("/")[2] for name in names}
    for member, refusal in _REFUSED_BY_MEMBER.items():
        if member in leaves:
            raise Refusal(refusal)
    for member, kind in _READ_BY_MEMBER.items():
        if member in leaves:
            return kind
    raise Refusal(f"is a zip archive of other files; {_UNPACK}")


def is_orbax(folder: Path) -> bool:
    if any((folder / mark).is_file() for mark in flax_files.ORBAX_MARKS):
        return True
    aggregate = folder / flax_files.AGGREGATE
    return aggregate.is_file() and _by_its_start(aggregate, _READ_BY_START) == "msgpack"


def _by_its_start(path: Path, patterns: Mapping[bytes, str]) -> str | None:
    start = first_bytes(path, _START_BYTES)
    return next((text for p, text in patterns.items() if re.match(p, start, re.DOTALL)), None)


def kind_of(path: Path) -> str:
    """The name of the path's format. One that is not read raises a `Refusal`. Any folder counts as
    Orbax's, so `model_in` has to come first."""
    if path.is_dir():
        return "Orbax"
    if path.exists() and not path.is_file():
        raise Refusal("is a pipe or a device, but must be a file or a folder")
    kind = _by_its_start(path, _READ_BY_START)
    # These kinds have no mark of their own, so other formats can start in the same way.
    if kind in (None, "ONNX", "msgpack", "old PyTorch", "JSON"):
        if refusal := _by_its_start(path, _REFUSED_BY_START):
            raise Refusal(refusal)
        if npy.is_array(path):
            _refuse_an_array(path)
        _refuse_by_name([path.name], _REFUSED_BY_NAME)
    if kind is None:
        _refuse_by_name([path.name], _REFUSED_BY_A_COMMON_NAME)
        raise Refusal(f"is another kind of file, but must be {_KNOWN}")
    return _of_an_archive(path) if kind == "zip" else kind


def model_in(path: Path, notes: list[str], depth: int = 0) -> Path:
    """The file or the Orbax folder to read for this path. A checkpoint manager has a folder for
    each step, of which the last is taken, and in that a folder for each item."""
    if not path.is_dir() or is_orbax(path):
        return path
    usual = next((name for name in _IN_A_FOLDER if (path / name).is_file()), None)
    # Keras' description of a model has the same usual name as TensorFlow.js's whole model.
    if usual == "model.json" and _WHOLE not in first_bytes(path / usual, limits.MAX_HEADER_BYTES):
        usual = None if any(map(_SUFFIXES.fullmatch, os.listdir(path))) else usual
    if usual:
        return path / usual
    names = in_natural_order(entry.name for entry in path.iterdir())
    describing = [name for name in names if _INDEX.fullmatch(name)]
    describing += [n for n in names if n.endswith(".json") and f"{n[:-5]}.weights.bin" in names]
    if len(describing) == 1:
        return path / describing[0]
    found = [
        n for n in names if (is_orbax(path / n) if (path / n).is_dir() else _SUFFIXES.fullmatch(n))
    ]
    steps = [name for name in names if _STEP.fullmatch(name) and "tmp" not in name]
    steps = [name for name in steps if (path / name).is_dir() or name.startswith("checkpoint")]
    if steps and not depth and set(found) <= set(steps):
        notes += [f"taking the last of {len(steps)} steps, {steps[-1]!r}"] * (len(steps) > 1)
        return model_in(path / steps[-1], notes, depth + 1)
    if len(found) == 1:
        return path / found[0]
    if found:
        shown = some_of(describing or found, _SHOWN_NAMES)
        inside = f" in {path.name}" * bool(depth)
        raise Refusal(f"is a folder with {len(found)} checkpoints{inside}; open one of {shown}")
    if not depth and (path / "checkpoints").is_dir():  # Lightning keeps its files there.
        return model_in(path / "checkpoints", notes, depth + 1)
    _refuse_by_name(names, _REFUSED_BY_NAME | _REFUSED_BY_A_COMMON_NAME)
    raise Refusal(f"is a folder without a model, which must be {_KNOWN}")
