"""The GL driver and the browser, where they are installed. In CI their absence is a failure."""

import functools
import os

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


def run(program, arrays):
    texels = {name: texture.pack(arrays[name]) for name, texture in program.textures.items()}
    return program.output.unpack(context.call(lambda renderer: renderer.render(program, texels)))
