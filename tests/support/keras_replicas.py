"""A synchronized Keras norm on two replicas, against one that sees the whole batch.

`python -m support.keras_replicas` on TensorFlow's back end, and with `STORE` on PyTorch's.
"""

import multiprocessing
import sys

import keras
import numpy as np

from bnorm.keras import BatchNormalization
from support.keras_checks import BACKEND, assert_close

_RNG = np.random.default_rng(0)
X, DY = _RNG.normal(size=(2, 2, 3, 5, 4)).astype("f4")
X += np.float32([1e4, 1e4 + 3]).reshape(2, 1, 1, 1)
MASK = _RNG.random((2, 3, 5)) < 0.7


def step(norm, x, dy, mask):
    """The output, and the gradient by x."""
    x = keras.ops.convert_to_tensor(x)
    mask = None if mask is None else keras.ops.convert_to_tensor(mask)
    if BACKEND == "torch":
        y = norm(x.requires_grad_(), training=True, mask=mask)
        y.backward(keras.ops.convert_to_tensor(dy))
        return y, x.grad
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = norm(x, training=True, mask=mask)
    return y, tape.gradient(y, x, dy)


def built(synchronized):
    norm = BatchNormalization(momentum=0.5, activation="silu", synchronized=synchronized)
    norm.build(X[0].shape)
    return norm


def check(norm, found, replica, is_masked):
    whole, mask = built(False), np.concatenate(MASK) if is_masked else None
    expected = step(whole, np.concatenate(X), np.concatenate(DY), mask)
    assert_close([*found], [tensor[3 * replica : 3 * replica + 3] for tensor in expected])
    assert_close(norm.moving_variance, whole.moving_variance)


def on_tensorflow():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        norm = built(True)
    parts = strategy.experimental_distribute_values_from_function(
        lambda own: [tf.constant(a[own.replica_id_in_sync_group]) for a in (X, DY, MASK)]
    )
    found = tf.function(lambda: strategy.run(lambda arrays: step(norm, *arrays), (parts,)))()
    for replica, own in enumerate(strategy.experimental_local_results(found)):
        check(norm, own, replica, is_masked=True)


def on_torch(store, rank):
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for is_masked in (False, True):
        norm = built(True)
        check(
            norm, step(norm, X[rank], DY[rank], MASK[rank] if is_masked else None), rank, is_masked
        )
    dist.destroy_process_group()


def on_two_ranks(store):
    """The second is forked where that is safe, and then need not import Keras again."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    second = context.Process(target=on_torch, args=(store, 1), daemon=True)
    second.start()
    on_torch(store, 0)
    second.join()
    assert second.exitcode == 0


if __name__ == "__main__":
    on_two_ranks(sys.argv[1]) if BACKEND == "torch" else on_tensorflow()
