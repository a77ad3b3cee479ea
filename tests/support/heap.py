"""A plugin that keeps the garbage collector from walking the frameworks over and over.

A full collection visits two million of their objects, and `fold` asks for one with each example.
So whatever is alive when a file's tests begin is set aside for good.
"""

import atexit
import gc

import pytest


def _get_referrers(*objects, original=gc.get_referrers):
    """The original would overlook all that is set aside."""
    gc.unfreeze()
    try:
        return original(*objects)
    finally:
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.get_referrers = _get_referrers
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Triton's bindings would report whatever is still set aside at exit as a leak. Any sooner,
    and pytest's last collections would walk it all."""
    atexit.register(gc.unfreeze)
