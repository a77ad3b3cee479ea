"""When `ghost` and `renorm` help: a small network on scikit-learn's handwritten digits.

Each row trains on one kind of batch, and is then tested in eval mode on images that it has not
seen. It takes two or three minutes; `python examples/batches.py 1` uses one seed and not five.
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import bnorm.torch as bt

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
TRAINING = 1200
BY_LABEL = [torch.nonzero(labels[:TRAINING] == label)[:, 0] for label in range(10)]


def at_random(size: int) -> Callable[[], Tensor]:
    return lambda: torch.randperm(TRAINING)[:size]


def two_digits() -> Tensor:
    """32 images that show only two of the ten digits."""
    chosen = (BY_LABEL[label] for label in torch.randperm(10)[:2])
    return torch.cat([rows[torch.randperm(len(rows))[:16]] for rows in chosen])


def accuracy(draw: Callable[[], Tensor], steps: int, seed: int, **options: Any) -> float:
    torch.manual_seed(seed)
    hidden = (
        [nn.Linear(size, 128), nn.BatchNorm1d(128, momentum=0.02), nn.ReLU()] for size in (64, 128)
    )
    model = nn.Sequential(*(layer for block in hidden for layer in block), nn.Linear(128, 10))
    bt.convert(model, **options)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        if "renorm" in options:
            # The running statistics mean little at first, so the limits open gradually.
            opened = min(2 * step / steps, 1)
            model[1].renorm = model[4].renorm = [1 + 2 * opened, 5 * opened]
        rows = draw()
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    guesses = model.eval()(images[TRAINING:]).argmax(1)
    return 100 * float((guesses == labels[TRAINING:]).float().mean())


def main(seeds: int = 5) -> None:
    renorm = {"renorm": (1, 0)}
    for name, draw, steps, options in (
        ("32 at random", at_random(32), 2000, renorm),
        ("32 of only two digits", two_digits, 2000, renorm),
        ("2 at random", at_random(2), 4000, renorm),
        ("All 1,200", at_random(TRAINING), 300, {"ghost": 32}),
    ):
        cells = []
        for chosen in ({}, options):
            found = [accuracy(draw, steps, seed, **chosen) for seed in range(seeds)]
            spread = f"{min(found):.1f} to {max(found):.1f}"
            cells.append(f"{next(iter(chosen), 'plain')} {statistics.mean(found):.1f}% ({spread})")
        print(f"{name}: {', '.join(cells)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
