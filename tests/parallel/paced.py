"""A script whose model sleeps for each sample, so that workers help even on a busy computer. It trains until `stop`.

python paced.py [CALLS_A_STEP [STEPS_BETWEEN_EVALUATIONS]]
"""

import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import paramserver

SCRIPT, BATCH = Path(__file__), 48


class Paced(nn.Module):
    def __init__(self, pace):
        super().__init__()
        self.pace = pace
        self.frozen = nn.Linear(6, 96).requires_grad_(False)
        self.layers = nn.Sequential(nn.Tanh(), nn.Linear(96, 384), nn.Tanh(), nn.Linear(384, 3))

    def forward(self, x):
        if self.pace:
            print("share of", len(x), flush=True)
            time.sleep(self.pace * len(x))
        return self.layers(self.frozen(x))


def train(pace, parallel, done, calls=1, evaluate_every=0):
    torch.manual_seed(0)
    model, data = parallel(Paced(pace).double()), torch.Generator().manual_seed(1)
    optimizer, steps, scores = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), 0, []
    while not done(steps):
        optimizer.zero_grad()
        for _ in range(calls):
            x = torch.randn(BATCH, 6, generator=data, dtype=torch.float64)
            (F.cross_entropy(model(x), x[:, :3].argmax(1)) / calls).backward()
        optimizer.step()
        steps += 1
        if evaluate_every and steps % evaluate_every == 0:
            with torch.no_grad():
                scores.append(model(x))
        print("step", steps, flush=True)
    return {"steps": steps, "weights": model.state_dict(), "scores": scores}


def assert_exact(lab, *arguments):
    ours = torch.load(lab.folder / "result.pt")
    plain = train(0, lambda model: model, lambda steps: steps == ours["steps"], *arguments)
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-9)


if __name__ == "__main__":
    arguments = map(int, sys.argv[1:])
    torch.save(train(0.004, paramserver.parallel, lambda _: Path("stop").exists(), *arguments), "result.pt")
