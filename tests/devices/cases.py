"""Comparisons with the server on one device and its workers on another: cases.py SERVERS WORKERS.

It records what went wrong in each case.
"""

import contextlib
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from paramserver.protocol.tensors import devices
from paramserver.shares import held
from tests.harness import until
from tests.parallel.comparing import Table, batches, compare, float64, mlp, plain, seeded, train
from tests.parallel.in_memory import Cluster
from tests.parallel.targets import Around

SERVERS, WORKERS = sys.argv[1:3]
if "sim" in (SERVERS, WORKERS):
    importlib.import_module("tests.devices.simulated")
DRAWS_ALIKE = SERVERS in ("cpu", WORKERS)
"""Workers can repeat what the server draws for a whole batch."""
case, checks = Table(), []


def simulated(**traits):
    return mock.patch.multiple(torch.sim, **traits) if hasattr(torch, "sim") else contextlib.nullcontext()


@contextlib.contextmanager
def default_dtype(dtype):
    with float64():
        torch.set_default_dtype(dtype)
        yield


def data(count=4):
    return [[each.to(SERVERS) for each in batch] for batch in batches(count)]


def trained(parallel, model, loss=None):
    model = parallel(model.to(SERVERS))
    return train(model, loss and (lambda *batch: loss(model, *batch)), data())


@case
def the_plain_loop(parallel):
    return trained(parallel, mlp())


@case(exchanges=True)
def batch_norm(parallel):
    return trained(parallel, nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), mlp()))


@case
def deferred_pushes(parallel):
    model = parallel(mlp().to(SERVERS))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for at, (x, y) in enumerate(data(12), 1):
        F.cross_entropy(model(x), y).backward()
        if not at % 3:
            optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


@case
def a_model_that_knows_only_the_servers_device(parallel):
    # On a worker, SERVERS itself names the worker's device.
    named = None if SERVERS == "cpu" else SERVERS

    def forward(self, x):
        places = torch.arange(6, device=named)
        total = torch.zeros(6).to(f"{SERVERS}:0")
        total += self.net[0].bias[:6]
        scale = torch.full((6,), 2, device=named)
        view = scale[:3]
        view ^= torch.ones_like(self.net[0].bias[:3], dtype=torch.int64)
        return self.net(x * places * scale + total + torch.ones(6).to(self.where))

    return trained(parallel, Around(forward, where=SERVERS))


@case
def a_held_generator(parallel):
    def forward(self, x):
        return self.net(x) * torch.rand((), generator=self.generator)

    return trained(parallel, Around(forward, generator=torch.Generator().manual_seed(1)))


class Flattening(nn.Linear):
    """As cuDNN's recurrent layers do, it moves its weight to new memory as it arrives, and leaves the version."""

    def __setstate__(self, state):
        super().__setstate__(state)
        self.weight.data = self.weight.data.clone()


@case
def weights_that_move_to_other_memory(parallel):
    return trained(parallel, Flattening(6, 3))


@case(tolerance=0.03)
def autocast_that_gives_other_dtypes(parallel):
    def loss(model, x, y):
        with torch.autocast(SERVERS, torch.bfloat16):
            return F.nll_loss(model(x.float()).float(), y)

    return trained(parallel, nn.Sequential(mlp(), nn.Softmax(1)).float(), loss)


class Recurrent(nn.LSTM):
    def __init__(self, dropout=0.5):
        super().__init__(3, 3, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, x):
        return super().forward(x.view(-1, 2, 3))[0].flatten(1)


@case
def a_recurrent_layer_gets_its_new_weights(parallel):
    return trained(parallel, nn.Sequential(Recurrent(dropout=0.0), mlp()))


def noisy():
    def forward(self, x):
        noise = torch.randn(len(x), 6, device=x.device) if DRAWS_ALIKE else torch.randn_like(x)
        return self.net(F.dropout(self.norm(x + noise)) + torch.rand_like(x))

    return Around(forward, norm=nn.BatchNorm1d(6)).to(SERVERS)


@case(stays=None if DRAWS_ALIKE else "differ|path")
def a_draw_for_the_whole_batch_is_one_processs(parallel):
    """A CPU cannot repeat an accelerator's."""
    return trained(parallel, Around(lambda self, x: self.net(x) * torch.rand(3, device=x.device)))


@case(stays="raised|depends|other samples|across")
def edges_that_are_as_many_as_the_nodes_are_not_cut_into_a_bad_index(parallel):
    model = parallel(Around(lambda self, x, sources: self.net(x[sources])).to(SERVERS))
    return train(model, lambda x, y: F.cross_entropy(model(x, torch.arange(12).flip(0).to(SERVERS)), y), data())


@case(stays="raised|depends|other samples|across")
def nor_are_the_offsets_of_a_bag(parallel):
    model, words = parallel(nn.EmbeddingBag(50, 3).to(SERVERS)), torch.randint(50, (48,)).to(SERVERS)
    with torch.no_grad():
        return [model(words[:12], torch.arange(12).to(SERVERS)) for _ in range(2)]


@case(tolerance=1e-5)
def integer_outputs_need_no_float64(parallel):
    def forward(self, x, y):
        scores = self.net(x)
        right = scores.argmax(1) == y
        return F.cross_entropy(scores, y), right.sum(), right.float().mean(), y.max(), scores.argmax(1)

    model = parallel(Around(forward).float().to(SERVERS))
    given = [(x.float().to(SERVERS), y.to(SERVERS)) for x, y in batches()]
    with simulated(has_float64=False), default_dtype(torch.float32):
        return train(model, lambda x, y: model(x, y)[0], given), model(*given[0])


@checks.append
def a_lost_worker_changes_nothing_though_shares_draw():
    def run(fault, norm):
        engine = Cluster(2, WORKERS)
        model, calls = noisy(), iter(range(4))
        model.norm = {"none": nn.Identity(), "batch": model.norm, "lstm": Recurrent().to(SERVERS)}[norm]
        engine.parallel(model, strict=True)

        def loss(x, y):
            engine.workers[0].fault = fault if next(calls) == 3 else None
            return F.cross_entropy(model(x), y)

        result = train(model, loss, data())
        assert engine.records == [None] * 4 and not engine.aside, (engine.records, engine.aside)
        return result

    for norm in ("none", "batch", "lstm"):
        expected = seeded(lambda _, norm=norm: run(None, norm), None)
        # torch aborts if an exception leaves the backward of a device that is written in Python.
        for fault in ("between", "backward")[: 1 + (WORKERS != "sim")]:
            found = seeded(lambda _, fault=fault, norm=norm: run(fault, norm), None)
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@checks.append
def a_gradient_with_a_graph_is_that_of_the_masks_that_forward_drew():
    model = Cluster(2, WORKERS).parallel(nn.Dropout(), strict=True)
    x = (1 + torch.rand(12, 6)).to(SERVERS).requires_grad_()
    [slope] = torch.autograd.grad((output := model(x)).sum(), x, create_graph=True)
    torch.testing.assert_close(slope * x, output)


@checks.append
def a_worker_takes_the_servers_precision():
    engine, seen, apply = Cluster(1, WORKERS), [], devices.Precision.apply
    model, before = engine.parallel(mlp().to(SERVERS)), devices.Precision.now()
    wanted = devices.Precision(("high", False), True, True, True)
    wanted.apply()
    wanted = devices.Precision.now()
    assert wanted.float32[:2] == ("high", False) and all(wanted[1:])
    devices.Precision.apply = lambda self: seen.append(self)
    try:
        model(data(1)[0][0])
    finally:
        devices.Precision.apply = apply
        assert devices.Precision.now() == wanted
        before.apply()
    assert set(seen) == {wanted}


@checks.append
def time_is_that_of_the_work_and_not_of_queueing_it():
    if SERVERS != "sim":
        return
    engine, plans = Cluster(1, WORKERS), []
    model, plan = engine.parallel(nn.Linear(6, 3).to(SERVERS)), engine.workforce.plan
    engine.workforce.plan = lambda planner, *rest, **how: plans.append(planner) or plan(planner, *rest, **how)
    torch.sim.pace = 0.01
    try:
        with torch.no_grad():
            model(data(1)[0][0])
    finally:
        torch.sim.pace = 0
    assert until(lambda: plans[-1].own_pace, "the call to be timed") > 0.009, plans[-1].own_pace


@checks.append
def a_fingerprint_shows_any_change_and_brings_little_to_main_memory():
    tensor = torch.randn(600_001).float().to(SERVERS)
    with simulated(downloaded=0):
        seen = {devices.fingerprint(tensor), devices.fingerprint(tensor.clone())}
        assert len(seen) == 1 and (SERVERS != "sim" or torch.sim.downloaded < tensor.nbytes / 50)
    for place in (0, 4095, 300_000, 600_000):
        tensor.view(torch.int32)[place : place + 1] ^= 1 << 30 if place % 2 else 1
        seen.add(devices.fingerprint(tensor))
    tensor[:2] = tensor[:2].flip(0)
    assert len(seen | {devices.fingerprint(tensor)}) == 6
    assert b"".join(bytes(devices.condensed(part)) for part in tensor.split(1 << 18)) == bytes(
        devices.condensed(tensor)
    )


@checks.append
def a_data_set_in_main_memory_stays_there():
    def run(parallel):
        def forward(self, rows):
            return self.net(self.samples[rows.cpu() if SERVERS != "cpu" else rows].to(rows.device))

        model = parallel(Around(forward, samples=torch.randn(1000, 6)).to(SERVERS))
        return train(model, data=[(torch.randint(1000, (12,)).to(SERVERS), y) for _, y in data()])

    engine = Cluster(1, WORKERS)
    with mock.patch.object(held, "DATA_SET", 10_000):
        torch.testing.assert_close(seeded(run, engine.parallel), seeded(run, plain), rtol=0, atol=1e-9)
    assert engine.records == [None] * 4, engine.records
    places = {len(each): each.device.type for each in engine.held().tensors.values()}
    assert places == {1000: "cpu", 16: WORKERS, 3: WORKERS}, places


def record(faults, name, run):
    try:
        faults[name] = run() and None
    except Exception:
        faults[name] = traceback.format_exc()


def compared(each):
    engine = Cluster(2, WORKERS)
    compare(each, engine.parallel)
    assert not engine.aside, engine.aside


if __name__ == "__main__":
    faults = {}
    for name, each in case.items():
        record(faults, name, lambda each=each: compared(each))
    with float64():
        for check in checks:
            record(faults, check.__name__, check)
    Path("faults.json").write_text(json.dumps(faults))
    # The workers' threads are still in torch, which would abort at the interpreter's end.
    os._exit(0)
