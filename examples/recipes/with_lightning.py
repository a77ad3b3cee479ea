"""Trains a LightningModule on bnorm's kernels.

python examples/recipes/with_lightning.py FOLDER
"""

import sys
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.conv, self.norm = nn.Conv2d(3, width, 3, bias=False), nn.BatchNorm2d(width)
        self.head = nn.Linear(width, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(F.relu(self.norm(self.conv(x))).mean((2, 3)))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main(folder: Path) -> None:
    # Only training imports bnorm, so `Classifier` can be loaded where it is not installed.
    import bnorm.torch as bt

    labels = torch.arange(16) % 2
    images = torch.randn(16, 3, 32, 32) + labels.view(-1, 1, 1, 1)
    loader = DataLoader(TensorDataset(images, labels), batch_size=8)
    trainer = lightning.Trainer(max_epochs=2, devices=1, default_root_dir=folder, logger=False)

    model = bt.convert(Classifier())
    print(bt.report(model))
    trainer.fit(model, loader)
    trainer.save_checkpoint(folder / "model.ckpt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
