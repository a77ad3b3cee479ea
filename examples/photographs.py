"""A training step of norm + ReLU on the activations of a convolution over two photographs.

Prints its error against float64, and its speed beside a copy, plain NumPy and PyTorch.
"""

import statistics

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_images

import bnorm
from bnorm.bench import cases, contenders, timing
from bnorm.bench.copy import copier


def convolved_photographs(rng, channels=64):
    """A ResNet's first layer, 7x7 with stride 2, with random filters. Channels come last."""
    pixels = np.stack(load_sample_images().images).astype(np.float32) / 255
    patches = sliding_window_view(pixels, (7, 7), axis=(1, 2))[:, ::2, ::2]
    filters = rng.standard_normal((3, 7, 7, channels), np.float32) / 12
    return np.tensordot(patches, filters, 3).transpose(0, 3, 1, 2)


def bnorm_step(d):
    running = d.mean.copy(), d.var.copy()
    y, saved = bnorm.forward(d.x, *running, d.weight, d.bias, training=True, activation="relu")
    grads = bnorm.backward(d.dy, saved)
    return y, grads.x, grads.weight, grads.bias


def numpy_step(d):
    axes, weight, bias = (0, 2, 3), d.weight[:, None, None], d.bias[:, None, None]
    centered = d.x - d.x.mean(axes, keepdims=True)
    inv_std = 1 / np.sqrt((centered**2).mean(axes, keepdims=True) + 1e-5)
    xhat = centered * inv_std
    y = np.maximum(xhat * weight + bias, 0)
    g = d.dy * (y > 0)
    dweight, dbias = (g * xhat).sum(axes, keepdims=True), g.sum(axes, keepdims=True)
    dx = (g - (dbias + xhat * dweight) * (d.weight.size / d.x.size)) * (weight * inv_std)
    return y, dx, dweight.ravel(), dbias.ravel()


def errors(d, entry, z, saved):
    """The largest in y, and in the gradient by x relative to its largest value."""
    y, dx, _, _ = map(entry.as_array, entry.call())
    # Within rounding of the kink either side is right, so each contender's own side is taken.
    exact_dx = bnorm.backward(d.dy.astype(np.float64) * (y > 0), saved).x
    return np.abs(y - np.maximum(z, 0)).max(), np.abs(dx - exact_dx).max() / np.abs(exact_dx).max()


def main():
    rng = np.random.default_rng(0)
    activations = convolved_photographs(rng)
    vectors = rng.uniform(0.5, 1.5, (4, activations.shape[1])).astype(np.float32)
    for layout, x in (("planar", activations.copy("C")), ("interleaved", activations)):
        dy = np.empty_like(x)
        dy[...] = rng.standard_normal(x.shape, np.float32)
        d = cases.Data(x, dy, *vectors)
        entries = {
            "bnorm": contenders.Entry(lambda d=d: bnorm_step(d)),
            "NumPy": contenders.Entry(lambda d=d: numpy_step(d)),
        }
        if contenders.is_installed("torch"):
            case = cases.Case("photographs", x.shape, layout)
            entries["PyTorch"] = contenders.PEERS["torch"][0](case, d, "step")

        print(f"{bnorm.explain(x, training=True, activation='relu')}\n")
        calls = {"copy": copier(x)} | {name: entry.call for name, entry in entries.items()}
        times = {name: statistics.median(t) for name, t in timing.in_turns(calls, 5).items()}
        exact = bnorm.forward(
            x.astype(np.float64), None, None, d.weight, d.bias, training=True, backend="reference"
        )
        print(f"{layout:12}{'ms':>8}{'copies':>8}{'error in y':>13}{'error in dx':>13}")
        for name, seconds in times.items():
            shown = errors(d, entries[name], *exact) if name in entries else ()
            figures = f"{seconds * 1e3:8.2f}{seconds / times['copy']:8.1f}"
            print(f"{name:12}{figures}{''.join(f'{error:13.1e}' for error in shown)}")
        print()


if __name__ == "__main__":
    main()
