"""A job finishes, with the same bits, however another library's loop hands out its threads."""

import ctypes
import threading

import numpy as np
import pytest

import bnorm
from bnorm.backends.cpu.runtime import parallel_for, pool
from support import engines
from support.tensors import channels_last, same_bits

_WORD = ctypes.c_int64
_Body = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)
_Loop = ctypes.CFUNCTYPE(ctypes.c_int32, _WORD, _WORD, _WORD, _Body, _WORD)
THREADS = 5


def as_one_chunk(run, count):
    """As PyTorch runs a loop inside another."""
    run(0, count)


def one_after_another(run, count):
    for i in range(count):
        run(i, i + 1)


def last_first(run, count):
    for i in reversed(range(count)):
        run(i, i + 1)


def on_fewer_threads(run, count):
    other = threading.Thread(target=run, args=(count // 2, count))
    other.start()
    run(0, count // 2)
    other.join()


def with_latecomers(run, count):
    others = [threading.Timer(1e-4 * i, run, (i, i + 1)) for i in range(1, count)]
    for other in others:
        other.start()
    run(0, 1)
    for other in others:
        other.join()


def failing_at_once(run, count):
    return 1


def failing_at_the_end(run, count):
    run(0, count)
    return 1


def results(x):
    """Of jobs that go slab by slab, stage by stage, and through a closing stage."""
    found, weight = [], np.ones(x.shape[1], np.float32)
    for options in ({}, {"ghost": 4}):
        running = np.zeros_like(weight), np.ones_like(weight)
        y, saved = bnorm.forward(x, *running, weight, training=True, **options)
        gradients = bnorm.backward(x * x, saved)
        found += y, *running, gradients.x, gradients.weight
    y, saved = bnorm.depthwise(x, x[0, :, :3, :3].copy(), before=bnorm.BatchNorm(x.shape[1]))
    return [*found, y, bnorm.depthwise_backward(y, saved).x]


@pytest.mark.parametrize("arranged", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "hand_out",
    [
        as_one_chunk,
        one_after_another,
        last_first,
        on_fewer_threads,
        with_latecomers,
        failing_at_once,
        failing_at_the_end,
    ],
)
def test_any_way_to_hand_out_the_chunks(hand_out, arranged, rng, monkeypatch):
    counts = []

    @_Loop
    def loop(begin, end, grain, body, data):
        counts.append(end - begin)
        return hand_out(lambda first, stop: body(first, stop, data), end) or 0

    x = arranged(rng.standard_normal((16, 32, 12, 12), np.float32))
    with engines.forced(engines.SHRUNK._replace(threads=1)):
        expected = results(x)
    executor = parallel_for.executor(ctypes.cast(loop, ctypes.c_void_p).value)
    monkeypatch.setattr(pool, "executor", lambda threads: executor)
    with engines.forced(engines.SHRUNK._replace(threads=THREADS)):
        assert all(map(same_bits, results(x), expected))
    assert max(counts) == THREADS
