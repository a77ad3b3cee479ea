"""The two formats that hold nothing but named arrays: npz and safetensors."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from bnorm.checkpoints import limits
from bnorm.checkpoints.conventions import SETTINGS
from bnorm.checkpoints.readers.archives import Archive
from bnorm.checkpoints.readers.source import Contents, OpenFiles, in_natural_order
from bnorm.core.dtypes import Array, array_bfloat16
from bnorm.utilities import npy


def npz(source: OpenFiles, path: Path) -> Contents:
    archive = Archive(source, path).zip

    def read(member: str) -> Array:
        with archive.open(member) as file:
            shape, _, dtype = npy.read_header(file)
            source.claim(member, shape, dtype.itemsize)
            file.seek(0)
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
        return array.view(dtype)

    readers = {member.removesuffix(".npy"): partial(read, member) for member in archive.namelist()}
    return Contents(readers, recorded=archive.comment)


def tensors(source: OpenFiles, path: Path) -> Contents:
    header = source.open(path)
    length = int.from_bytes(header.read(8), "little")
    limits.check("bytes in its header", length, limits.MAX_HEADER_BYTES)
    limits.check("values in its header", header.read(length).count(b","), limits.MAX_JSON_VALUES)
    file: Any = source.enter_context(safetensors.safe_open(path, "numpy"))

    def read(name: str) -> Array:
        described = file.get_slice(name)
        bits = re.search(r"\d+", described.get_dtype())
        source.claim(name, described.get_shape(), int(bits[0]) // 8 if bits else 1)
        if described.get_dtype() == "BF16":
            array_bfloat16()  # After this call NumPy knows bfloat16 by name.
        array: Array = file.get_tensor(name)
        return array

    readers = {name: partial(read, name) for name in in_natural_order(file.keys())}
    if recorded := (file.metadata() or {}).get(SETTINGS):
        source.allow_any_vector()
    return Contents(readers, recorded=recorded)
