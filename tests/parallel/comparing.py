"""Runs a case as plain PyTorch and with `parallel`, and compares both the results and who computed them."""

import contextlib
import random
import re
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

from paramserver.parallel import target
from paramserver.shares.options import Options


class Case(NamedTuple):
    run: object
    """Given `parallel`, it returns tensors and numbers, nested in any way."""
    stays: str | None
    """A pattern for the reason why some calls stay on the server. With None, none may."""
    spreads: bool
    replays: bool
    tolerance: float
    exchanges: bool | None
    """Whether shares wait for each other within a call."""
    most: bool
    """All that is asked is that the target, or a part of it, is spread in four of five calls."""


class Table(dict):
    def __call__(
        self, run=None, *, stays=None, spreads=None, replays=False, tolerance=1e-9, exchanges=False, most=False
    ):
        def add(run):
            spread = stays is None if spreads is None else spreads
            self[run.__name__] = Case(run, stays, spread, replays, tolerance, exchanges, most)
            return run

        return add(run) if run else add


@contextlib.contextmanager
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def reports():
    """Of the targets that are made within it."""
    made, real = [], target.Report
    with mock.patch.object(target, "Report", lambda name, **how: made.append(real(name, **how)) or made[-1]):
        yield made


def without_parts():
    """So that a module which cannot be cut stays on the server, with its reason."""
    return mock.patch.object(Options, "has_parts", False)


def plain(target=None, **_):
    return plain if target is None else target


def seeded(run, parallel):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return run(parallel)


def compare(case, parallel, *, even=True, parts=False):
    """Unless shares are `even`, or with `parts`, others may compute too, so only the results are compared."""
    with float64():
        expected = seeded(case.run, plain)
        with reports() as made, contextlib.nullcontext() if parts or not (even and case.stays) else without_parts():
            found = seeded(case.run, parallel)
    torch.testing.assert_close(found, expected, rtol=0, atol=case.tolerance, equal_nan=True)
    if case.most:
        counts = [(report.name, report.spread, dict(report.whole)) for report in made]
        _, spread, whole = max(counts, key=lambda each: each[1] + sum(each[2].values()))
        assert spread >= max(4, 4 * sum(whole.values())), counts
    if case.most or parts or not even:
        return
    causes = [cause for report in made for cause in report.whole]
    assert bool(causes) == bool(case.stays) and all(re.search(case.stays, each) for each in causes), causes
    for report in made:
        if report.spread or report.whole or not report.nested:
            assert bool(report.spread) == case.spreads, (report.name, report.spread, causes)
            assert report.by_workers >= report.samples / 4, (report.by_workers, report.samples)
    assert any(report.replayed for report in made) == case.replays, [report.replayed for report in made]
    assert case.exchanges in (None, any(report.exchanges for report in made)), [report.exchanges for report in made]


def toy(samples=48):
    x = torch.randn(samples, 6)
    return x, x[:, :3].argmax(1)


def batches(count=4, size=12):
    x, y = toy(count * size)
    return list(zip(x.split(size), y.split(size), strict=True))


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs))


def sgd(model, rate=0.1):
    return torch.optim.SGD(model.parameters(), rate)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(model, loss=None, data=None, optimizer=None):
    """The plain loop. `loss` takes a batch, and is cross entropy unless given."""
    optimizer = optimizer or sgd(model)
    loss = loss or (lambda x, y: nn.functional.cross_entropy(model(x), y))
    losses = [step(optimizer, loss(*batch)) for batch in (batches() if data is None else data)]
    return losses, dict(model.state_dict())
