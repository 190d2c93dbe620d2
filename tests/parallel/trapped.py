"""A ResNet-18 that trains until `stop`, with a trap between its halves. It sleeps for each sample, as paced.py does.

A worker falls into the trap once its folder has a file named after the phase, which says what is to happen there.
"""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import paramserver

SCRIPT, BATCH, PACE = Path(__file__), 48, 0.02

SLOWER = Path("slower")
"""With this file in its folder a machine sleeps twice as long. The server has it, so that workers clearly help."""

WIDTH = 8
"""An eighth of the usual, since encrypting 90 MB each way for each worker would take most of the test's time."""

REAL_SHARE = 7
"""More samples than a trial, a check or a first answer has."""


def pass_trap(phase, samples):
    print(phase, "of", samples, flush=True)
    if samples >= REAL_SHARE and (trap := Path(phase)).exists():
        strike = trap.read_text()
        trap.unlink()
        print("trapped in", phase, "for", strike, flush=True)
        if strike.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, strike))
        else:
            deadline = time.monotonic() + 120
            while not Path(f"{phase} may go on").exists() and time.monotonic() < deadline:
                time.sleep(0.005)


class Trapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pass_trap("forward", len(x))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        pass_trap("backward", len(gradient))
        return gradient


def normed(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(normed(inputs, outputs, 3, stride), nn.ReLU(), normed(outputs, outputs, 3, 1))
        self.shortcut = normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self, pace):
        super().__init__()
        widths = [WIDTH * times for times in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        blocks = list(map(Block, widths, widths[1:]))
        self.pace = pace
        self.lower = nn.Sequential(normed(3, WIDTH, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks[:4])
        self.upper = nn.Sequential(*blocks[4:], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))

    def forward(self, x):
        x = self.lower(x)
        if self.pace:
            time.sleep(self.pace * len(x) * (1 + SLOWER.exists()))
            x = Trapped.apply(x)
        return self.upper(x)


def train(model, done):
    data = torch.Generator().manual_seed(1)
    # A low rate, so that training itself does not multiply rounding errors, however many steps the run takes.
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.5), []
    while not done(len(losses)):
        x = torch.randn(BATCH, 3, 16, 16, generator=data, dtype=torch.float64)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), x.flatten(1)[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return {"losses": losses, "state": model.state_dict()}


def made(pace):
    torch.manual_seed(0)
    return ResNet18(pace).double()


def assert_exact(lab):
    ours = torch.load(lab.folder / "result.pt")
    torch.testing.assert_close(ours, train(made(0), lambda steps: steps == len(ours["losses"])), rtol=0, atol=1e-9)


def main():
    SLOWER.touch()
    model = paramserver.parallel(made(PACE))
    report = model._compiled_call_impl.report

    def done(steps):
        broken = sum(count for cause, count in report.whole.items() if "in the middle of an exchange" in cause)
        print(f"step {steps}: {report.by_workers} by workers, {broken} forward, {report.replayed.total()} backward")
        return Path("stop").exists()

    torch.save(train(model, done), "result.pt")


if __name__ == "__main__":
    main()
