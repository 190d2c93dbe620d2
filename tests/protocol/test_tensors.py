"""Sparse, frozen, half-precision and large tensors travel exactly, in the bytes that they need."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import paramserver
from tests.cases import Case, assert_matches_reference
from tests.scripts import Probe, note, notes, play, train

# Bytes


def large_tables(steps):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Embedding(20_000, 8, sparse=True) for _ in range(3)).double()
    start = copy.deepcopy(model)
    kinds = (torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad)
    run = paramserver.join(
        model, [kind(list(table.parameters()), lr=0.1) for kind, table in zip(kinds, model, strict=True)]
    )
    for _ in run.epochs(2):
        for _ in run.steps(steps):
            loss = sum(table(torch.randint(1000, (10,))).square().mean() for table in model)
            loss.backward()
            run.step(loss)
    for table, before in zip(model, start, strict=True):
        assert torch.equal(table.weight[1000:], before.weight[1000:])
        assert not torch.equal(table.weight, before.weight)
    return sum(table.weight.nbytes for table in model)


@pytest.mark.parametrize(("mode", "steps"), [("sync", 10), ("async", 10), ("local", 100)])
def test_a_tables_bytes_follow_the_rows_touched(lab, lan, mode, steps):
    network = lan(3)
    size = play(lab, large_tables, steps, lan=network, options=["--mode", mode])
    for host in network.hosts[1:]:
        sent, received = host.bytes()
        assert sent < 0.15 * size
        assert size < received < 1.3 * size


def frozen_backbone(same_on_workers):
    if same_on_workers:
        torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_post_hook(lambda *_: None)
    run = paramserver.join(model, optimizer)
    for _ in run.epochs(3):
        for _ in run.steps(3):
            note("backbones", model[0].weight.sum().item())
            loss = model(torch.ones(400).double()).square().mean()
            loss.backward()
            run.step(loss)
        # An edit on the worker must not cost it the backbone again.
        model[1].bias.data.zero_()
    return model[0].weight


@pytest.mark.parametrize(("same_on_workers", "copies"), [(True, 0), (False, 1)])
def test_frozen_weights_travel_at_most_once(lab, lan, same_on_workers, copies):
    network = lan(2)
    backbone = play(lab, frozen_backbone, same_on_workers, workers=1, lan=network)
    assert set(notes(lab, "backbones")) == {backbone.sum().item()}
    assert [count // backbone.nbytes for count in network.hosts[1].bytes()] == [0, copies]


def mixed_model():
    torch.manual_seed(0)
    sizes = {torch.bfloat16: 100_000, torch.float16: 100_000, torch.float32: 100}
    model = nn.Module()
    model.weights = nn.ParameterList(torch.randn(size).to(dtype) for dtype, size in sizes.items())
    model.table = nn.Embedding(10, 4, sparse=True, dtype=torch.float16)
    return model, torch.optim.SGD(model.parameters(), lr=0.25)


def mixed_loss(model):
    return sum(weight.float().square().sum() for weight in [*model.weights, model.table(torch.tensor([1, 1, 2]))]) / 2


def mixed_precisions():
    model, optimizer = mixed_model()
    run = paramserver.join(model, optimizer)
    for _ in run.steps(3):
        (loss := mixed_loss(model)).backward()
        run.step(loss)
    return model.state_dict()


def test_half_precisions_travel_exactly_in_two_bytes(lab, lan):
    model, optimizer = mixed_model()
    for _ in range(3):
        optimizer.zero_grad()
        mixed_loss(model).backward()
        model.table.weight.grad = model.table.weight.grad.coalesce()
        optimizer.step()
    network = lan(3)
    torch.testing.assert_close(play(lab, mixed_precisions, lan=network), model.state_dict(), rtol=0, atol=0)
    assert max(network.hosts[1].bytes()) < 3 * 200_000 * 2 * 1.25


class Autocast(Case):
    def make_model(self):
        return super().make_model().float()

    def loss(self, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(self.model(x.float()), y)


def test_autocast_with_one_worker_rounds_as_plain_pytorch_does(lab):
    train(lab, Autocast, workers=1)
    assert_matches_reference(lab, Autocast, tolerance=1e-6)


def one_tensor(elements):
    model = Probe()
    model.table = nn.Parameter(torch.zeros(elements, dtype=torch.int32), requires_grad=False)
    run = paramserver.join(model, model.sgd(), timeout=120)
    if run.is_server:
        torch.arange(elements, out=model.table.data)
    for _ in run.steps(1):
        pieces = enumerate(model.table.split(1 << 20))
        intact = all(
            torch.equal(piece, torch.arange(len(piece), dtype=piece.dtype) + (at << 20)) for at, piece in pieces
        )
        run.step(model.backward(0), intact=intact, last=model.table[-1])
    return run.metrics


@pytest.mark.parametrize(
    "elements", [3_000_001, pytest.param(540_000_000, marks=[pytest.mark.slow, pytest.mark.timeout(700)])]
)
def test_a_tensor_far_larger_than_a_frame_arrives_intact(lab, lan, elements):
    metrics = play(lab, one_tensor, elements, workers=1, lan=lan(2), timeout=600)
    assert metrics == {"intact": 1, "last": elements - 1}
