"""Trains a YOLO detector on bnorm's kernels, and leaves checkpoints that open without bnorm.

python examples/recipes/with_ultralytics.py FOLDER
"""

import os
import shutil
import sys
from pathlib import Path

from matplotlib import font_manager
from PIL import Image

import bnorm.torch as bt


def stay_offline(folder: Path) -> None:
    """Ultralytics reads these on import. It downloads a font unless its settings hold one."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder))
    (folder / "Ultralytics").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(font_manager.findfont("DejaVu Sans"), folder / "Ultralytics" / "Arial.ttf")


def write_squares(folder: Path) -> Path:
    """Write a data set of white squares on black, and return the file that describes it."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for i in range(4):
        image, corner = Image.new("RGB", (64, 64)), 8 * i
        image.paste("white", (corner, corner, corner + 32, corner + 32))
        image.save(folder / "images" / f"{i}.png")
        center = (corner + 16) / 64
        (folder / "labels" / f"{i}.txt").write_text(f"0 {center} {center} 0.5 0.5\n")
    (folder / "squares.yaml").write_text("train: images\nval: images\nnames: [square]\n")
    return folder / "squares.yaml"


def main(folder: Path) -> None:
    stay_offline(folder / "settings")
    from ultralytics import YOLO

    data = write_squares(folder / "data")
    options = {"imgsz": 64, "batch": 4, "amp": False, "plots": False, "exist_ok": True}

    # `train` builds a new model, so that one is converted. Checkpoints pickle the moving average,
    # which must stay plain: it is copied from the converted model after a recovery from NaN.
    yolo = YOLO("yolo11n.yaml")
    yolo.add_callback("on_train_start", lambda trainer: bt.convert(trainer.model))
    yolo.add_callback("on_train_epoch_end", lambda trainer: bt.revert(trainer.ema.ema))
    yolo.train(data=data, epochs=2, save_period=1, project=folder, name="run", **options)
    print(bt.report(yolo.trainer.model))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
