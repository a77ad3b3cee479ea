"""The GL driver, the browser and npm's packages, if installed. In CI a lack is a failure."""

import functools
import os
from pathlib import Path

import pytest

from bnorm.backends.gl import context
from bnorm.bench import browser


def _lacking(why):
    (pytest.fail if os.getenv("BNORM_TESTS_SKIP_NOTHING") else pytest.skip)(why)


@functools.cache
def _obstacle():
    try:
        context.call(lambda renderer: None)
    except RuntimeError as error:
        return str(error)
    return None


def need_driver():
    if why := _obstacle():
        _lacking(why)


def need_browser():
    if browser.find() is None:
        _lacking("needs Chromium on the PATH; Debian's package is chromium")


def need_npm_packages():
    """Their folder."""
    if not (folder := Path(__file__).parents[2] / "build/web/node_modules").exists():
        _lacking("needs Node.js and the packages that `make build/web/ready` installs")
    return folder


def run(program, arrays):
    texels = {name: texture.pack(arrays[name]) for name, texture in program.textures.items()}
    return program.output.unpack(context.call(lambda renderer: renderer.render(program, texels)))
