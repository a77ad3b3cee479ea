"""What some tests need, and not every operating system has."""

import os
import sys
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")


def link(path, target):
    """Makes `path` a symbolic link. Windows may refuse that, and Wine only claims to have."""
    try:
        path.symlink_to(target)
    except OSError:
        if not IS_WINDOWS:
            raise
    if not path.is_symlink():
        pytest.skip("needs symbolic links")
