"""Training steps of Keras' own applications, as they are and converted."""

import functools
import os
from collections.abc import Iterator

import numpy as np

from benchmarks import sides
from benchmarks.sections import Trial

PUBLISHED = ("MobileNetV2", "ResNet50")
EXTRA = ("MobileNetV3Small", "EfficientNetB0", "Xception")
BACKENDS = {"jax": "JAX", "torch": "PyTorch"}
SHAPE = 8, 96, 96, 3


def _step(name: str, backend: str, is_ours: bool) -> sides.Step:
    """A process can have only one back end, which is chosen before Keras is imported."""
    os.environ["KERAS_BACKEND"] = backend
    import keras

    samples, *size = SHAPE
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=tuple(size), classes=10)
    if is_ours:
        import bnorm.keras

        model = bnorm.keras.convert(model)
    model.compile(keras.optimizers.SGD(1e-3, 0.9), "sparse_categorical_crossentropy")
    images = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    return lambda: model.train_on_batch(images, np.arange(samples) % 10)


def trials() -> Iterator[Trial]:
    for name in (*PUBLISHED, *EXTRA):
        for backend, title in BACKENDS.items():
            build = functools.partial(_step, name, backend)
            measure = functools.partial(sides.beside_the_framework, build)
            case = "x".join(map(str, SHAPE))
            yield Trial(f"Training {name} on {title}", case, measure, is_extra=name in EXTRA)
