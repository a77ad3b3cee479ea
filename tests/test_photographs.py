"""Real input: scikit-learn's two photographs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images

import bnorm


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_the_first_norm_of_a_pretrained_resnet(training, memory_format):
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    state = {name[4:]: value for name, value in weights.items() if name.startswith("bn1.")}
    pixels = np.stack(load_sample_images().images) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    images = torch.from_numpy(pixels).float().permute(0, 3, 1, 2)
    x = F.conv2d(images, weights["conv1.weight"], stride=2, padding=3)

    theirs = torch.nn.BatchNorm2d(64).train(training)
    theirs.load_state_dict(state)
    expected = theirs(x.contiguous()).relu().detach()
    ours = bnorm.BatchNorm(64, activation="relu").train(training)
    ours.load_state_dict(state)
    y = ours(x.contiguous(memory_format=memory_format))

    assert expected.max() > 5
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
    for name, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name], value, rtol=1e-5, atol=1e-6)


def test_the_example():
    example = Path(__file__).parents[1] / "examples" / "photographs.py"
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    rows = [line.split() for line in printed.stdout.splitlines()]
    errors = [float(word) for row in rows if row[:1] == ["bnorm"] for word in row[3:]]
    assert len(errors) == 4
    assert max(errors) < 1e-5
    assert printed.stdout.count("PyTorch") == printed.stdout.count("copied:  nothing") == 2
