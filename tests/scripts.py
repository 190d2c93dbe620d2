"""Users' scripts written as functions, and what they have in common. A failed assert in one fails its process."""

import contextlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import paramserver
from tests import cases

CALL = Path(__file__).with_name("call.py")
ALONE = 0
"""As a number of workers."""
everywhere = pytest.mark.parametrize("workers", [ALONE, 2])


def argv(script, *arguments):
    return [CALL, f"{script.__module__}:{script.__name__}", json.dumps(arguments)]


def play(lab, script, *arguments, workers=2, **how):
    """What the script returns on the server. Alone, it runs in this process."""
    if workers == ALONE:
        with contextlib.chdir(lab.folder):
            return script(*arguments)
    lab.train(*argv(script, *arguments), workers=workers, **how)
    return cases.result(lab)


def train(lab, case, workers=2, **how):
    if workers != ALONE:
        return lab.train(*case.argv(), workers=workers, **how)
    with contextlib.chdir(lab.folder), mock.patch.object(sys, "argv", [str(word) for word in case.argv()]):
        runpy.run_path(str(cases.SCRIPT))
    return None


def refusal(lab, *command, options=()):
    """What a worker says as it stops. Its server would go on waiting for another."""
    return lab.worker(lab.server(*command, options=options), *command).fail()


def note(topic, value):
    """From any process, for the test to read."""
    with open(f"{topic}.notes", "a") as file:
        file.write(json.dumps(value) + "\n")


def notes(lab, topic):
    path = lab.folder / f"{topic}.notes"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def join_case(case, **settings):
    case.run = paramserver.join(
        case.model, case.optimizers, step_scheduler=case.scheduler, clip_norm=case.clip_norm, **settings
    )
    return case.run


class Probe(nn.Module):
    """Weights that start at 0, and whose gradient is whatever the script says. With rate 1, they add up minus that."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float64))

    def sgd(self, lr=1.0, **options):
        return torch.optim.SGD(self.parameters(), lr=lr, **options)

    def backward(self, gradient):
        """Returns a loss to report."""
        (self.weight * gradient).sum().backward()
        return 0.0

    def count(self, indices):
        """The mean, over these samples, of a gradient that raises each one's own weight."""
        counts = torch.bincount(torch.as_tensor(indices).view(-1), minlength=len(self.weight)).double()
        return self.backward(-counts / counts.sum())

    def values(self):
        return self.weight.tolist()
