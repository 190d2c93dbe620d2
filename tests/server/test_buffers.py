"""BatchNorm's statistics and other buffers reach the server."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from paramserver.protocol.tensors import buckets
from paramserver.settings import MODES
from tests.scripts import Probe, play

# Buffers


def batch_norm():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.3), nn.Linear(4, 2)).double()
    x = torch.randn(512, 4, dtype=torch.float64) + 5
    y = (x[:, 0] > 5).long()
    run = paramserver.join(model, torch.optim.Adam(model.parameters(), lr=0.05), local_steps=4)
    for _ in run.epochs(10):
        for inputs, labels in run.batches(DataLoader(TensorDataset(x, y), 128, shuffle=True)):
            (loss := F.cross_entropy(model(inputs), labels)).backward()
            run.step(loss)
    return model.state_dict(), (model.eval()(x).argmax(1) == y).double().mean()


@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_statistics_reach_the_server(lab, mode):
    weights, accuracy = play(lab, batch_norm, options=["--mode", mode, "--run-dir", "run"])
    saved = torch.load(lab.folder / "run" / "checkpoint.pt")["model"]
    assert torch.equal(saved["0.running_mean"], weights["0.running_mean"])
    assert (weights["0.running_mean"] - 5).abs().max() < 0.5
    assert accuracy > 0.8


def batch_norm_parts(worker):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    shards = [torch.randn(4, size, 3, dtype=torch.float64) + 5 for size in (6, 2)]
    return model, torch.optim.SGD(model.parameters(), lr=0.1), shards[worker]


def batch_norm_on_own_data():
    model, optimizer, _ = batch_norm_parts(0)
    run = paramserver.join(model, optimizer)
    for x in run.batches(batch_norm_parts(run.worker_id)[2], own_data=True):
        (loss := model(x).square().mean()).backward()
        run.step(loss)
    return model.state_dict()


def test_batch_norm_matches_a_reference_that_normalizes_each_share(lab):
    model, optimizer, first = batch_norm_parts(0)
    for shares in zip(first, batch_norm_parts(1)[2], strict=True):
        optimizer.zero_grad()
        buffers = [{name: buffer.clone() for name, buffer in model.named_buffers()} for _ in shares]
        for x, own in zip(shares, buffers, strict=True):
            (torch.func.functional_call(model, own, x).square().mean() * len(x) / 8).backward()
        optimizer.step()
        for name, buffer in model.named_buffers():
            buffer.copy_((6 * buffers[0][name] + 2 * buffers[1][name]) / 8)
    torch.testing.assert_close(play(lab, batch_norm_on_own_data), model.state_dict(), rtol=0, atol=1e-9)


def falling_variance():
    model = nn.BatchNorm1d(4, momentum=0.9).double()
    run = paramserver.join(model, torch.optim.Adam(model.parameters()), local_steps=3)
    for epoch in run.epochs(6):
        for _ in run.steps(6):
            assert model.running_var.min() >= 0
            (loss := model(torch.randn(16, 4).double() * (100 if epoch < 2 else 0.01)).mean()).backward()
            run.step(loss)
        assert model.running_var.min() >= 0
    return model.running_var


@pytest.mark.parametrize("mode", ["local", "async"])
def test_a_falling_variance_never_overshoots_zero(lab, mode):
    assert play(lab, falling_variance, options=["--mode", mode]).max() < 0.01


def every_dtype():
    dtypes = buckets.DTYPES
    model = Probe()
    model.register_buffer("huge", torch.tensor(0))
    model.register_buffer("counter", torch.tensor(2**60 + 1))
    model.register_buffer("constants", torch.tensor([math.nan, -math.inf]))
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    for name, dtype in dtypes.items():
        model.register_buffer(f"of_{name}", torch.zeros(3).to(dtype))
    run = paramserver.join(model, model.sgd())
    if run.is_server:
        model.huge.fill_(2**53 + 1)
        for name, dtype in dtypes.items():
            model.get_buffer(f"of_{name}").copy_(torch.tensor([1, 0, 0]).to(dtype))
    for step in run.steps(2):
        assert model.huge == 2**53 + 1
        model.counter = model.counter + (3 if run.worker_id else 1)
        model.cache = torch.ones(step + 2)
        for name, dtype in dtypes.items():
            buffer = model.get_buffer(f"of_{name}")
            assert buffer.to(torch.complex128).tolist() == [1, step, step]
            buffer[1 + run.worker_id :][:1] = torch.ones(1).to(dtype)
        run.step(model.backward(1))
    for name, dtype in dtypes.items():
        buffer = model.get_buffer(f"of_{name}")
        assert (buffer.dtype, buffer.to(torch.complex128).tolist()) == (dtype, [1, 1, 1])
    return model.values(), model.huge.item(), model.counter.item(), model.cache.tolist(), str(model.constants.tolist())


def test_buffers_of_every_dtype_travel_and_counters_take_the_largest_change(lab):
    assert play(lab, every_dtype) == (-2, 2**53 + 1, 2**60 + 7, [0], "[nan, -inf]")
