"""Real input: scikit-learn's two photographs."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import nn

import bnorm
import bnorm.torch as bt
from bnorm.bench import timing
from support import turns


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


def mobile_network():
    def unit(inputs, outputs, size=1, stride=1, groups=1):
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())

    def block(inputs, outputs, size):
        wide = 3 * inputs
        return unit(inputs, wide), unit(wide, wide, size, 2, wide), unit(wide, outputs)[:2]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 8)
    return nn.Sequential(unit(3, 8, 3), *block(8, 16, 3), *block(16, 24, 5), *head)


def losses_on_patches(model, steps=80):
    """It learns from which quarter of which photograph a patch comes."""
    images = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    rng, optimizer = np.random.default_rng(0), torch.optim.SGD(model.parameters(), 0.03, 0.9)
    height, width = (size - 16 for size in images.shape[2:])
    for _ in range(steps):
        places = rng.integers((2, height, width), size=(32, 3))
        patches = [images[i, :, top : top + 16, left : left + 16] for i, top, left in places]
        labels = torch.from_numpy((places * 2 // (2, height, width)) @ (4, 2, 1))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.stack(patches)), labels)
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.in_turns
@pytest.mark.usefixtures("_one_thread")
def test_a_mobile_network_learns_the_same_with_its_chains(memory_format):
    torch.manual_seed(0)
    original = mobile_network().to(memory_format=memory_format)
    apart, chained = (bt.convert(copy.deepcopy(original), fuse=fuse) for fuse in (False, True))
    expected, *curves = ([*losses_on_patches(model)] for model in (original, apart, chained))
    assert str(bt.report(chained)).count("+ depthwise convolution") == 2
    assert np.mean(expected[-10:]) < 0.7 * expected[0]
    np.testing.assert_allclose(curves, [expected] * 2, rtol=2e-3)


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(timing, "in_turns", lambda calls, _, timed=timing.in_turns: timed(calls, 1))
    photographs = load_sample_images()
    photographs.images = [image[: turns.amount(100, None)] for image in photographs.images]
    monkeypatch.setattr("sklearn.datasets.load_sample_images", lambda: photographs)
    runpy.run_path(Path(__file__).parents[1] / "examples" / "photographs.py", run_name="__main__")
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines()]
    errors = [float(word) for row in rows if row[:1] == ["bnorm"] for word in row[3:]]
    assert len(errors) == 4
    assert max(errors) < 1e-5
    assert printed.count("PyTorch") == printed.count("copied:  nothing") == 2
