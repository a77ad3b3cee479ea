"""Trains a timm model on bnorm's kernels, with a moving average of its weights.

python examples/recipes/with_timm.py FOLDER
"""

import sys
from pathlib import Path

import timm
import timm.optim
import timm.utils
import torch
import torch.nn.functional as F

import bnorm.torch as bt


def main(folder: Path) -> None:
    model = bt.convert(timm.create_model("mobilenetv3_small_050", num_classes=2))
    average = timm.utils.ModelEmaV3(model, decay=0.9)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3)
    print(bt.report(model))

    labels = torch.arange(8) % 2
    for _ in range(4):
        images = torch.randn(8, 3, 32, 32) + labels.view(-1, 1, 1, 1)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        average.update(model)

    folder.mkdir(parents=True, exist_ok=True)
    torch.save(average.module.state_dict(), folder / "model.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
