"""What every reader is given, what it gives back, and the guards on all that it reads."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

import numpy as np

from bnorm.checkpoints import limits
from bnorm.checkpoints.limits import Refusal
from bnorm.checkpoints.naming import FoundNorm, LazyArray
from bnorm.core.dtypes import Array, DType


class Contents(NamedTuple):
    """What a reader has found in a file."""

    readers: Mapping[str, LazyArray] = {}
    """A function to read each array, by its name. The norms are found among these names, and only
    their arrays are ever read."""
    norms: Sequence[FoundNorm] = ()
    """The norms that the reader has identified itself, without a search among names."""
    settings: Mapping[str, Mapping[str, Any]] = {}
    """The settings that the file states for the layers among `readers`, by layer."""
    recorded: str | bytes | None = None
    """The JSON in which `save` has recorded the layers' settings, if the file has any."""
    framework: str | None = None
    """The framework that writes this format. It decides where the names fit several."""
    holders: Mapping[str, tuple[str, ...]] = {}
    """For each layer in a pickle, the keys of the dicts around its module or state_dict."""
    why_empty: str | None = None
    """The likely cause to name in the error, should the file hold no norm."""


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorts names so that layer 10 comes after layer 9, for formats that keep no order."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))


def named_file(naming: Path, name: str) -> Path:
    """The file that a name in the file `naming` stands for, which has to be in the same folder.

    A link may also lead to where `naming` itself really lies, as in Hugging Face's cache.
    """
    as_on_windows = PureWindowsPath(name)  # It knows both separators, and drives.
    path = naming.parent / name
    is_inside = not as_on_windows.anchor and ".." not in as_on_windows.parts
    if is_inside:
        real = path.resolve()
        is_inside = real.is_relative_to(naming.parent.resolve())
        is_inside |= naming.is_symlink() and real.parent == naming.resolve().parent
    if not is_inside:
        raise Refusal(f"names the file {name[:100]!r}, which leads outside its folder")
    if not path.is_file():
        raise Refusal(f"names the file {name[:100]!r}, which is not in its folder")
    return path


def read_config(name: str, file: IO[bytes]) -> Any:
    """The JSON that describes the weights being read. If it is damaged, the refusal names it."""
    try:
        stated = limits.read_json(file)
        # `json.dump(model.to_json(), file)` encodes it twice.
        return limits.parse_json(stated) if isinstance(stated, str) else stated
    except Refusal as refusal:
        raise Refusal(f"comes with a {name} that {refusal}") from None
    except ValueError as error:
        raise Refusal(f"comes with a {name} that is damaged ({error})") from None


class OpenFiles(ExitStack):
    """The state of one load. It closes its files at the end, and counts the bytes that come out of
    them against a budget."""

    def __init__(self, framework: str | None, notes: list[str]) -> None:
        super().__init__()
        self.framework, self.notes = framework, notes
        self._allowed, self._largest = limits.SPARE_BYTES, float(limits.MAX_VECTOR_BYTES)

    def open(self, path: Path) -> IO[bytes]:
        file = self.enter_context(path.open("rb"))
        self.allow(os.fstat(file.fileno()).st_size)
        return file

    def allow(self, file_bytes: int) -> None:
        """Raises the budget by what a file of this size may unpack to."""
        self._allowed += limits.MAX_INFLATION * file_bytes

    def allow_any_vector(self) -> None:
        """Lifts the limit on one array's size, for the uncompressed files that `save` writes. Their
        statistics can have a channel per pixel."""
        self._largest = math.inf

    def unpack(self, size: int) -> None:
        """Takes this many bytes from the budget, and refuses the file once that is spent."""
        self._allowed -= size
        if self._allowed < 0:
            raise Refusal(
                f"unpacks to more than the limit of {limits.MAX_INFLATION} times its size"
            )

    def claim(self, name: str, shape: Sequence[int], itemsize: int) -> int:
        """Checks an array against the limits before it is read, and returns its size in bytes."""
        if not all(type(n) is int and n >= 0 for n in shape):
            raise Refusal(f"is damaged: {name[:100]} has no proper shape")
        if (size := math.prod(shape) * itemsize) > self._largest:
            raise Refusal(
                f"has an array {name[:100]} that claims the shape {tuple(shape)}, "
                f"beyond the limit of {limits.MAX_VECTOR_BYTES:,} bytes"
            )
        self.unpack(size)
        return size

    def array(self, name: str, file: IO[bytes], start: int, shape: Any, dtype: DType) -> Array:
        size = self.claim(name, shape, dtype.itemsize)
        file.seek(start)
        if len(content := file.read(size)) < size:
            raise Refusal(f"is truncated: it ends within {name[:100]}")
        return np.frombuffer(content, dtype).reshape(shape)
