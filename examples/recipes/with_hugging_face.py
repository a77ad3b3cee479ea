"""Trains a model from transformers on bnorm's kernels, with Hugging Face's Trainer.

python examples/recipes/with_hugging_face.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

import bnorm.torch as bt


def main(folder: Path) -> None:
    data = [{"pixel_values": torch.randn(3, 32, 32) + i % 2, "labels": i % 2} for i in range(16)]
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=2)
    arguments = TrainingArguments(folder, num_train_epochs=2, report_to="none")

    model = bt.convert(ResNetForImageClassification(config))
    print(bt.report(model))
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model(folder / "model")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
