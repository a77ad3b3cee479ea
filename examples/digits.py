"""Trains one small residual network on scikit-learn's digits twice: as it is, and converted."""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import bnorm.torch as bt

EPOCHS = 5
BATCH = 128


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)) + x)


def train(model, images, labels):
    """The mean loss of each epoch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    order = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        total = 0.0
        for batch in torch.randperm(len(images), generator=order).split(BATCH):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        yield total / len(images)


def main():
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    torch.manual_seed(0)
    stem = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    original = nn.Sequential(*stem, Block(16), Block(16), nn.Flatten(), nn.Linear(16 * 64, 10))
    converted = bt.convert(copy.deepcopy(original))

    print(f"{bt.report(converted)}\n\nloss      PyTorch     bnorm")
    curves = (train(model, images, labels) for model in (original, converted))
    for epoch, (theirs, ours) in enumerate(zip(*curves, strict=True), 1):
        print(f"epoch {epoch}{theirs:10.6f}{ours:10.6f}")


if __name__ == "__main__":
    main()
