"""Runs a generator in a fresh process, which works only while its next item is awaited."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, TypeVar

T = TypeVar("T")

# The variables by which glibc's heap is tuned start with these.
_OF_HEAPS = "MALLOC_", "GLIBC_TUNABLES"


class BenchmarkError(Exception):
    """A contender has failed, or given a wrong result."""


def _items(process: "subprocess.Popen[bytes]", errors: IO[str]) -> Iterator[Any]:
    assert process.stdin is not None
    assert process.stdout is not None
    while process.stdout.peek(1):  # type: ignore[attr-defined]
        yield pickle.load(process.stdout)
        process.stdin.write(b".")
        process.stdin.flush()
    if process.wait():
        errors.seek(0)
        *before, last = errors.read().strip().split("\n")
        error = BenchmarkError(f"the benchmark stopped with status {process.returncode}: {last}")
        error.add_note("\n".join(before))
        raise error


@contextmanager
def started(
    job: Callable[[], Iterable[T]], environment: Mapping[str, str]
) -> Iterator[Iterator[T]]:
    """Gives the job's items. The first is made at once, so that processes can start side by side.

    The job must survive pickling. Its heap is the default one unless `environment` says otherwise.
    """
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(_OF_HEAPS)}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            [sys.executable, "-m", __name__],
            env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as process,
    ):
        assert process.stdin is not None
        try:
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            yield _items(process, errors)
        finally:
            process.kill()


def _serve() -> None:
    # Whatever the job prints must not get between its items.
    with os.fdopen(os.dup(1), "wb") as items:
        os.dup2(2, 1)
        for item in pickle.load(sys.stdin.buffer)():
            pickle.dump(item, items)
            items.flush()
            if not sys.stdin.buffer.read(1):
                return


if __name__ == "__main__":
    _serve()
