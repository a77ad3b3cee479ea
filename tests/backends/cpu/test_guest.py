"""Promise 5: threads, fork, exit, the GIL, idle workers and bounded caches."""

import functools
import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bnorm
from bnorm.arrays import forward
from bnorm.backends.cpu import kernels
from bnorm.utilities import system
from bnorm.utilities.cache import Cache
from support import engines, turns, warm
from support.engines import run_python
from support.tensors import same_bits

PRELUDE = """
import os, threading, time, numpy as np, bnorm
bnorm.set_num_threads(3)
x = np.random.default_rng(0).standard_normal((64, 16, 1000), np.float32)
def step(activation=None):
    return bnorm.forward(x, training=True, activation=activation)[0]
def os_threads():
    time.sleep(0.5)  # The system lists the thread of a compile for a moment after it is joined.
    return len(os.listdir("/proc/self/task"))
"""


def test_many_python_threads_at_once(rng):
    inputs = [rng.standard_normal((n, 8, 300), np.float32) for n in range(2, 10)]

    def step(x):
        y, saved = bnorm.forward(x, training=True, activation=lambda v: v * v)
        return bnorm.backward(y, saved).x

    with engines.forced(engines.SHRUNK), ThreadPoolExecutor(6) as threads:
        results = list(threads.map(step, inputs * 100))
        assert all(map(same_bits, results, [step(x) for x in inputs] * 100))


def test_the_gil_is_released():
    x, running, seen = np.zeros((4000, 4000), np.float32), False, []
    bnorm.moments(x)

    def watch():
        while not seen and not stop.wait(0.001):
            if running:
                seen.append(True)

    stop, interval = threading.Event(), sys.getswitchinterval()
    watcher = threading.Thread(target=watch)
    # Now the watcher can only run while this thread lets go of the GIL of its own accord.
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        running, deadline = True, time.monotonic() + 20
        while not seen and time.monotonic() < deadline:
            bnorm.moments(x)
        running = False
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert seen


def test_workers_start_on_demand_and_then_sleep():
    code = """
before = os_threads()
bnorm.forward(x[:2, :, :10], training=True)
small = os_threads() - before
known = set(os.listdir("/proc/self/task"))
step()
time.sleep(1)
workers = set(os.listdir("/proc/self/task")) - known
print(small, *(open(f"/proc/self/task/{w}/stat").read().split()[2] for w in workers))
"""
    assert run_python(PRELUDE + code) == "0 S S"


def test_fork_while_other_threads_run_and_compile():
    code = """
expected = step()
def disturb(compiles):
    for power in range(2, 100_000):
        step((lambda v: v ** (power % 100 + 2)) if compiles else None)
for compiles in (False, True):
    threading.Thread(target=disturb, args=(compiles,), daemon=True).start()
children = []
for _ in range(8):
    time.sleep(0.03)
    if (child := os.fork()) == 0:
        good = np.array_equal(step("relu"), np.maximum(expected, 0)) and os_threads() == 3
        os._exit(0 if good else 1)
    children.append(child)
print(*(os.waitpid(child, 0)[1] for child in children), sep="")
"""
    assert run_python(PRELUDE + code) == "0" * 8


def test_exit_with_busy_threads_and_calls_from_atexit():
    code = """
import atexit
def forever():
    while True:
        step()
atexit.register(lambda: print(step("relu").min()))
threading.Thread(target=forever, daemon=True).start()
step()
"""
    for _ in range(3):
        assert run_python(PRELUDE + code) == "0.0"


@pytest.mark.parametrize("front_end", ["numpy", "torch"])
def test_ctrl_c_leaves_whole_results_and_working_threads(front_end):
    code = f"""
import signal
x, call = np.tile(x, (8, 1, 1)), lambda *arrays: bnorm.forward(*arrays, training=True)[0]
if {front_end == "torch"}:
    import torch, bnorm.torch as bt
    call = lambda *arrays: bt.batch_norm(*map(torch.from_numpy, arrays), training=True).numpy()
def fresh():
    return np.array([[0] * 16, [1] * 16], np.float32)
expected = call(x, *(updated := fresh()))
signal.signal(signal.SIGALRM, signal.default_int_handler)
after_the_kernel = 0
for delay in np.geomspace(1e-5, 0.03, 40):
    running = fresh()
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            call(x, *(running := fresh()))
    except KeyboardInterrupt:
        assert any(np.array_equal(running, whole) for whole in (fresh(), updated))
        after_the_kernel += np.array_equal(running, updated)
    assert np.array_equal(call(x, *fresh()), expected)
print(after_the_kernel > 0)
"""
    run = run_python if front_end == "numpy" else functools.partial(warm.run, "-c")
    assert run(PRELUDE + code) == "True"


def test_saved_from_an_interrupted_call_is_refused(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    x = np.eye(3)
    _, saved = bnorm.forward(x, training=True)
    with monkeypatch.context() as patch:
        patch.setattr(forward.ArrayCall, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            bnorm.forward(x, training=True, saved=saved)
    with pytest.raises(TypeError, match="in a call that finished"):
        bnorm.backward(x, saved)
    assert repr(saved) == "Saved(empty)"
    assert bnorm.forward(x, training=True, saved=saved)[1] is saved
    assert same_bits(saved.mean, x.mean(0))


@pytest.mark.parametrize(
    ("variable", "requested", "cpus", "expected"),
    [
        ("OMP_NUM_THREADS", "", 1, 1),
        ("OMP_NUM_THREADS", "1", 2, 1),
        ("OMP_NUM_THREADS", "1,4", 2, 1),
        ("OMP_NUM_THREADS", "64", 1, 1),
        ("OMP_NUM_THREADS", "many", 1, 1),
        ("OMP_NUM_THREADS", "0", 2, 2),
        ("PYTHON_CPU_COUNT", "1", 2, 1),
        ("PYTHON_CPU_COUNT", "64", 1, 1),
        ("PYTHON_CPU_COUNT", "default", 2, 2),
    ],
)
def test_the_default_thread_count(variable, requested, cpus, expected):
    chosen = sorted(os.sched_getaffinity(0))[:cpus]
    code = f"""
    import os
    os.sched_setaffinity(0, {chosen})
    import bnorm
    print(bnorm.get_num_threads())
    """
    unset = {"OMP_NUM_THREADS": "", "PYTHON_CPU_COUNT": ""}
    printed = run_python(code, env=os.environ | unset | {variable: requested})
    assert int(printed) == min(expected, len(chosen), *system.cpu_quotas())


def test_caches_are_bounded_and_evicted_code_keeps_running(monkeypatch):
    monkeypatch.setattr(kernels._compiled, "recent", Cache(2))
    monkeypatch.setattr(forward._calls.known, "capacity", 50)
    engines.forget_plans()
    x = np.full((2, 1), 2.0)
    for _ in range(2):
        for power in range(2, 8):
            y = bnorm.normalize(x, [0], inv_std=[1], activation=lambda v, p=power: v**p)
            assert y[0, 0] == 2**power
            gc.collect()
    for rows in range(200):
        bnorm.normalize(np.ones((rows, 1)), [0], [1])
    assert len(kernels._compiled.recent) <= 2
    assert len(forward._calls.known) <= 50


def test_a_kernel_is_compiled_once_while_it_is_in_use_and_freed_afterwards(monkeypatch):
    monkeypatch.setattr(kernels._compiled, "recent", Cache(2))
    monkeypatch.setenv("BNORM_CACHE", "off")
    built, build = [], kernels.Kernel.build
    monkeypatch.setattr(kernels.Kernel, "build", lambda k, t: built.append(k) or build(k, t))

    def call(rows):
        bnorm.normalize(np.ones((rows, 1)), [0], [1], activation=lambda v: v * v - v / 3)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, [2] * 4))
    assert len(built) == len(set(built)) > 0
    built.clear()
    kernels._compiled.recent.clear()
    call(3)
    assert not built
    kernels._compiled.recent.clear()
    engines.forget_plans()
    gc.collect()
    call(4)
    assert built


def test_import_loads_no_framework():
    code = """
    import sys, bnorm
    bnorm.moments([[1.0], [2.0]])
    print(*{"torch", "jax", "rich", "click", "ml_dtypes"} & set(sys.modules))
    """
    assert run_python(code) == ""


def test_a_signal_handler_calls_bnorm_while_the_pool_starts():
    code = """
import os, signal
os.environ['BNORM_CACHE'] = 'off'
from bnorm.backends.cpu.runtime import pool
bnorm.set_num_threads(1)
expected, before, results = step(), os_threads(), []
bnorm.set_num_threads(3)
signal.signal(signal.SIGINT, lambda *_: results.append(step()))
def build(*arguments, original=pool.build):
    pool.build = original
    signal.raise_signal(signal.SIGINT)
    return original(*arguments)
pool.build = build
results.append(step())
print([np.array_equal(y, expected) for y in results], os_threads() - before)
"""
    assert run_python(PRELUDE + code) == "[True, True] 2"


def test_ctrl_c_during_a_compile():
    command = [sys.executable, "-m", "support.interrupts", str(turns.amount(12, 25))]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=200)
    assert int(printed.split()[0]) > 0
