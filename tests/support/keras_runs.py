"""Running the tests of Keras on another back end, of which a process can have only one."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def start(backend, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=TESTS,
        env=os.environ | {"KERAS_BACKEND": backend, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_succeed(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0, output[-5000:]
    finally:
        for process in processes:
            process.kill()


def assert_tests_pass(backend):
    files = [f"keras/test_{name}.py" for name in ("layer", "conversion")]
    assert_succeed(start(backend, "pytest", "-q", "-p", "no:cacheprovider", *files))
