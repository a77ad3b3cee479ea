"""Trains a small mobile network and an MLP on scikit-learn's digits: as they are, and converted.

The 1,797 images of handwritten digits come from the UCI repository.
"""

import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import bnorm.torch as bt

EPOCHS = 4
BATCH = 64
SIZE = 32


def unit(inputs, outputs, size=1, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide, self.adds = 4 * inputs, inputs == outputs and stride == 1
        self.body = nn.Sequential(
            *(unit(inputs, wide), nn.SiLU()),
            *(unit(wide, wide, 3, stride, groups=wide), nn.SiLU()),
            unit(wide, outputs),
        )

    def forward(self, x):
        return x + self.body(x) if self.adds else self.body(x)


def mobile_network():
    blocks = (InvertedResidual(*b) for b in ((16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(unit(1, 16, 3, 2), nn.SiLU(), *blocks, *head)


def mlp():
    layers = [nn.Flatten()]
    for inputs in (SIZE * SIZE, 128, 128, 128):
        layers += nn.Linear(inputs, 128), nn.BatchNorm1d(128), nn.SiLU()
    return nn.Sequential(*layers, nn.Linear(128, 10))


def train(model, images, labels):
    """Yields the mean loss and the seconds of each epoch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    order = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        start, losses = time.perf_counter(), []
        for batch in torch.randperm(len(images), generator=order).split(BATCH)[:-1]:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        yield sum(losses) / len(losses), time.perf_counter() - start


def main():
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    images = F.interpolate(images, SIZE, mode="bilinear")
    for build in (mobile_network, mlp):
        torch.manual_seed(0)
        original = build()
        converted = bt.convert(copy.deepcopy(original))
        print(f"{build.__name__:16}{'loss in PyTorch':>16}{'with bnorm':>12}{'gain':>8}")
        curves = (train(model, images, labels) for model in (original, converted))
        for epoch, ((theirs, before), (ours, after)) in enumerate(zip(*curves, strict=True), 1):
            remark = "  with the kernels' first use" * (epoch == 1)
            print(f"epoch {epoch:<10}{theirs:16.5f}{ours:12.5f}{before / after:7.2f}x{remark}")
        print()


if __name__ == "__main__":
    main()
