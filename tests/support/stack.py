"""A plugin that gives each test room on CPython's stack of frames.

That stack grows in blocks of 16 KB, each of which is mapped on a call and unmapped on its return.
The tracers of JAX and PyTorch cross such a boundary all the time.

PYTEST_DONT_REWRITE, since `warm` imports this module before it starts pytest.
"""

import functools


def with_room(function):
    return function()


# A frame of just over 1 MB gets a block of 2 MB, and the frames of its calls go into the rest.
with_room.__code__ = with_room.__code__.replace(co_stacksize=2**17)


def pytest_itemcollected(item):
    item.runtest = functools.partial(with_room, item.runtest)
