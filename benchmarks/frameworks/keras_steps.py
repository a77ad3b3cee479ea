"""Training steps of Keras' own applications, as they are and converted."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Application(NamedTuple):
    name: str
    backend: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"Keras {self.name} on {self.backend}, {'x'.join(map(str, self.shape))}"


APPLICATIONS = [
    Application(name, backend, shape)
    for backend in ("jax", "torch")
    for name, shape in (
        ("MobileNetV2", (4, 64, 64, 3)),
        ("MobileNetV2", (16, 128, 128, 3)),
        ("ResNet50", (8, 128, 128, 3)),
    )
]


def step(application: Application, is_ours: bool) -> Callable[[], object]:
    """A process can have only one back end, which is chosen before Keras is imported."""
    os.environ["KERAS_BACKEND"] = application.backend
    import keras

    import bnorm.keras

    samples, *size = application.shape
    keras.utils.set_random_seed(0)
    build = getattr(keras.applications, application.name)
    model = build(weights=None, input_shape=tuple(size), classes=10)
    model = bnorm.keras.convert(model) if is_ours else model
    model.compile(keras.optimizers.SGD(1e-3, 0.9), "sparse_categorical_crossentropy")
    images = np.random.default_rng(0).standard_normal(application.shape, np.float32)
    return lambda: model.train_on_batch(images, np.arange(samples) % 10)
