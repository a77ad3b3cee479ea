"""Trains with one sample on each rank, which only synchronized statistics make possible.

torchrun --nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1 examples/synchronized.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import bnorm.torch as bt


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = bt.convert(nn.Sequential(*layers, nn.Linear(8, 1)).to(device), sync=True)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    # The task is to tell an image's brightness, which a norm on one image alone would erase.
    torch.manual_seed(dist.get_rank())
    losses = []
    for step in range(100):
        brightness = torch.tensor([[(step + dist.get_rank()) % 2 * 2 - 1.0]], device=device)
        image = torch.randn(1, 1, 12, 12, device=device) + brightness
        loss = (parallel(image) - brightness).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    if dist.get_rank() == 0:
        print(bt.report(model))
        print(f"loss over the last 20 steps: {torch.stack(losses[-20:]).mean():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
