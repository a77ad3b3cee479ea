"""What no file may exceed. The limits are far above real files, and docs/files.md states them."""

import json
from typing import IO, Any

# This bounds JSON and any one key or text. A zip archive's directory may take half as much. The
# index of the largest public models takes about 14 MB.
MAX_HEADER_BYTES = 32 << 20
MAX_JSON_VALUES = 2_000_000
MAX_NAMES = 500_000
MAX_NAME_LENGTH = 10_000
MAX_DEPTH = 100
MAX_VECTOR_BYTES = 256 << 20
# A pickle also holds any NumPy arrays that were saved beside the weights.
MAX_PICKLE_BYTES = 256 << 20
MAX_PICKLE_READS = 5_000_000
MAX_CLASSES = 10_000
# All that is read or unpacked from a file may add up to `SPARE_BYTES` plus `MAX_INFLATION` times
# the file's size.
SPARE_BYTES = 64 << 20
MAX_INFLATION = 16


class Refusal(ValueError):
    """A file cannot be read. The message says why, and is worded to follow the file's name."""


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise Refusal(f"has more than the limit of {limit:,} {what}")


def parse_json(text: bytes | str) -> Any:
    check("bytes of JSON", len(text), MAX_HEADER_BYTES)
    encoded = text.encode() if isinstance(text, str) else text
    check("values in its JSON", sum(map(encoded.count, (b",", b"[", b"{"))), MAX_JSON_VALUES)
    try:
        return json.loads(text)
    except RecursionError:
        raise Refusal(f"has more than the limit of {MAX_DEPTH} levels of nesting") from None


def read_json(file: IO[bytes]) -> Any:
    return parse_json(file.read(MAX_HEADER_BYTES + 1))
