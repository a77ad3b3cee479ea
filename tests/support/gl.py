"""The GL driver, the browser and npm's packages, if installed."""

import functools
from pathlib import Path

import pytest

from bnorm.backends.gl import context


@functools.cache
def _obstacle():
    try:
        context.call(lambda renderer: None)
    except RuntimeError as error:
        return str(error)
    return None


def need_driver():
    if why := _obstacle():
        pytest.skip(why)


def need_browser():
    # Programs that are started from `tests` import this module, and cannot see `benchmarks`.
    from benchmarks import browser

    if browser.find() is None:
        pytest.skip("needs Chromium on the PATH; Debian's package is chromium")


def need_npm_packages():
    """Their folder."""
    if not (folder := Path(__file__).parents[2] / "build/web/node_modules").exists():
        pytest.skip("needs Node.js and the packages that `make build/web/ready` installs")
    return folder


def run(program, arrays):
    texels = {name: texture.pack(arrays[name]) for name, texture in program.textures.items()}
    return program.output.unpack(context.call(lambda renderer: renderer.render(program, texels)))
