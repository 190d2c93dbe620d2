"""A model whose computing time is sleep, so that two cores can show how N machines scale. Its gradients are real."""

import os
import random
import time
from typing import Any

import torch
from torch import Tensor, nn

LAYERS, WIDTH, SHARE = 8, 466, 16
SLOWNESS = "BENCHMARK_SLOWNESS"
"""A machine's factor on every sleep. It is read at each call, since a bare worker gets the model from the server."""
SWING = "BENCHMARK_SWING"
"""How far that factor swings from step to step, and the machine's seed."""
STEPS_FILE = "steps"
"""In the folder that a launch's processes share. Its size is the number of steps done, which a worker cannot know."""


def _slowness() -> float:
    # As bytes, since in `os.environ` a worker would be given the server's.
    usual = float(os.getenvb(SLOWNESS.encode(), b"1"))
    if not (swinging := os.getenvb(SWING.encode())):
        return usual
    swing, seed = swinging.decode().split()
    step = os.path.getsize(STEPS_FILE) if os.path.exists(STEPS_FILE) else 0
    return usual * (1 + float(swing) * random.Random(f"{seed} {step}").uniform(-1, 1))


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, seconds: float) -> Tensor:
        ctx.seconds = seconds * len(hidden) * _slowness()
        time.sleep(ctx.seconds / 3)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(ctx.seconds * 2 / 3)
        return gradient, None


class Pace(nn.Module):
    def __init__(self, seconds_a_sample: float) -> None:
        super().__init__()
        self.seconds_a_sample = seconds_a_sample

    def forward(self, hidden: Tensor) -> Tensor:
        return _Sleep.apply(hidden, self.seconds_a_sample)


class WithLoss(nn.Sequential):
    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = super().forward(images)
        return logits if labels is None else nn.functional.cross_entropy(logits, labels)


def model(seconds: float, width: int) -> nn.Module:
    """Forward and backward of `SHARE` samples sleep for `seconds` in all."""
    layers = [
        nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.GELU(), Pace(seconds / SHARE / LAYERS))
        for inputs in [784] + [width] * (LAYERS - 1)
    ]
    return WithLoss(nn.Flatten(), *layers, nn.Linear(width, 10))
