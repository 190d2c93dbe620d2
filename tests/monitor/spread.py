"""A `parallel` script to look at from outside. It goes on until the test lets it end."""

import itertools
import time
from pathlib import Path

import torch

import paramserver
from paramserver.monitor import pace, progress
from paramserver.parallel import startup

pace.STALLED_AFTER = 1
progress.FIRST_LINE = progress.LINE_EVERY = 0.5


class Paced(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.005 * len(x))
        return super().forward(x)


def rolled(x):
    return x - x.roll(1, 0)


def prepare():
    if (doing := Path("preparing")).exists():
        startup.current.workforce.accounting.monitor.preparing["attic"] = doing.read_text()


model, roll = paramserver.parallel(Paced(4, 1)), paramserver.parallel(rolled)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in itertools.count():
    optimizer.zero_grad()
    loss = model(torch.randn(16, 4)).square().mean()
    loss.backward()
    optimizer.step()
    paramserver.log(loss=loss)
    if step % 20 == 0:
        roll(torch.randn(4, 2))
        paramserver.log(val_accuracy=0.75)
    while Path("evaluate").exists():
        prepare()
        time.sleep(0.01)
    if Path("stop").exists():
        break
