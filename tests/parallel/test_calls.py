"""A call whose workers fail, lie or draw random numbers, and what a call leaves behind."""

import copy
import gc
import random
import sys
import types
import weakref

import msgspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import paramserver
from paramserver.parallel.remote import RemoteCall
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import check
from tests.parallel.comparing import batches, mlp, plain, seeded, toy, train
from tests.parallel.in_memory import Cluster
from tests.parallel.targets import Around


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def noisy(parallel, **options):
    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator) * random.random() * np.random.rand()
        return self.net(F.dropout(self.norm(x + noise)))

    model = parallel(Around(forward, norm=nn.BatchNorm1d(6), generator=torch.Generator().manual_seed(0)), **options)
    below = nn.Linear(6, 6)
    return train(nn.Sequential(below, model), lambda x, y: F.cross_entropy(model(below(x)) + model(x + 1), y))


@pytest.mark.parametrize("options", [{}, {"max_share": 3}])
@pytest.mark.parametrize("fault", ["forward", "between", "backward"])
def test_a_lost_share_is_replayed_with_its_random_numbers_and_buffers(engine, fault, options):
    expected = seeded(lambda parallel: noisy(parallel, **options), engine.parallel)
    faulty = Cluster()
    faulty.workers[1].fault = fault
    same(seeded(lambda parallel: noisy(parallel, **options), faulty.parallel), expected)
    assert engine.workers[1].backwards == faulty.workers[0].backwards == 8
    assert not faulty.aside


def test_each_share_and_each_call_draws_its_own_numbers(engine):
    generator = torch.Generator().manual_seed(0)
    draw = engine.parallel(lambda x: torch.stack([torch.rand_like(x), torch.rand(len(x), generator=generator)], 1))
    assert len(torch.cat([draw(torch.zeros(12)) for _ in range(3)]).unique()) == 72
    assert engine.records == [None] * 3


def test_a_target_that_draws_nothing_leaves_the_generators_as_they_were(engine):
    def run(parallel):
        return train(parallel(mlp())), torch.rand(1), random.random(), np.random.rand()

    same(seeded(run, engine.parallel), seeded(run, plain))


def test_batch_norm_keeps_the_whole_batchs_mean_and_says_once_what_it_does(engine, said):
    norm, data = nn.BatchNorm1d(6), batches()
    model = engine.parallel(copy.deepcopy(norm))
    for x, _ in data:
        model(x), norm(x)
    same((model.running_mean, model.num_batches_tracked), (norm.running_mean, norm.num_batches_tracked))
    assert engine.records == [None] * 4
    assert sum("BatchNorm" in line and "--shares even" in line for line in said) == 1


def test_checks_come_at_doubling_gaps_and_then_rarely(engine, monkeypatch):
    del engine.workers[1]
    checked, whole, real = [], [], check.check

    def counted(held, batch, groups, *rest):
        (whole if sum(map(len, groups)) == batch.size else checked).append(len(engine.records) + 1)
        return real(held, batch, groups, *rest)

    monkeypatch.setattr(check, "check", counted)
    model, x = engine.parallel(torch.sin), torch.ones(6)
    for _ in range(1030):
        model(x)
    assert checked[:9] == [1, 2, 4, 8, 16, 32, 64, 128, 256]
    assert 10 <= len(checked) <= 12
    assert whole == [1, 16, 256]


def test_a_late_failure_says_how_many_calls_were_spread(engine, said):
    model = engine.parallel(lambda x: x + x.mean().gt(100) * x.mean())
    for call in range(1, 10):
        model(torch.arange(12.0) + 1000 * (call > 6))
    assert [each is None for each in engine.records] == [True] * 7 + [False] * 2
    [warning] = [line for line in said if "server alone" in line]
    assert "4 calls had been spread since the check last passed" in warning


def test_an_unchanged_target_is_built_once_for_each_mode(engine):
    model = engine.parallel(nn.Sequential(mlp(), nn.Dropout(0.0)))
    train(model, data=batches(6))
    assert engine.workers[0].builds == 1
    train(model.eval())
    assert engine.workers[0].builds == 2


def test_the_workers_backward_overlaps_the_servers(engine, monkeypatch):
    wait = RemoteCall.gradients
    monkeypatch.setattr(RemoteCall, "gradients", lambda call: engine.events.append("gradients") or wait(call))
    model = engine.parallel(Around(lambda self, x: self.net(x)))
    output = model(toy()[0])
    own_share = output.grad_fn.next_functions[0][0]
    own_share.register_hook(lambda *_: engine.events.append("own"))
    output.sum().backward()
    assert engine.events[-3:] == ["backward", "own", "gradients"]


@pytest.mark.parametrize("inner", [lambda net, x: net(x), lambda net, x: {"loss": [net(x).mean()]}])
def test_freeing_an_output_frees_the_activations_at_once(engine, inner):
    model = engine.parallel(Around(lambda self, x: inner(self.net, x)))
    gc.disable()
    try:
        output = model(toy()[0])
        assert engine.held().activations
        del output
        assert not engine.held().activations
    finally:
        gc.enable()


def test_a_model_that_the_script_drops_is_forgotten(engine):
    model = engine.parallel(mlp())
    train(model)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    held = engine.held()
    assert weight() is None
    assert not held.targets and not held.tensors


def test_a_replay_refuses_weights_that_have_changed(engine):
    engine.workers[0].fault = "between"
    model = engine.parallel(nn.Linear(6, 3))
    output = model(toy()[0])
    with torch.no_grad():
        model.bias += 1
    with pytest.raises(paramserver.Error, match="changed in place"):
        output.square().sum().backward()


def test_weights_changed_unseen_before_backward_are_named(engine, said):
    model = engine.parallel(mlp())
    train(model, optimizer=torch.optim.Adam(model.parameters(), fused=True))
    assert not any("between forward and backward" in line for line in said)
    output = model(toy()[0])
    model[2].weight.data.mul_(2)
    output.sum().backward()
    assert ".2.weight was changed between forward and backward" in said[-1]


def fail(bundle, trial):
    if not trial:
        raise MemoryError("no room")
    return bundle


def renumbered(bundle, trial):
    reply = msgspec.msgpack.decode(bundle.description)
    reply[0][0][0][1] += 5
    return bundle if trial else Bundle(msgspec.msgpack.encode(reply), bundle.tensors)


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda bundle, trial: Bundle(bundle.description, [each + 1e-3 for each in bundle.tensors]), "outputs differ"),
        (fail, "MemoryError"),
        (lambda bundle, trial: bundle if trial else Bundle(b"\x80\x04junk", bundle.tensors), "malformed"),
        (lambda bundle, trial: bundle if trial else Bundle(bundle.description, []), "another number of tensors"),
        (renumbered, "a tensor that did not come"),
    ],
)
def test_a_bad_worker_is_set_aside_with_its_reason(engine, tamper, reason):
    engine.workers[1].tamper = tamper
    same(*(seeded(lambda parallel: train(parallel(mlp())), each) for each in (engine.parallel, plain)))
    [((worker, _), why)] = engine.aside.items()
    assert worker == 1 and reason in why
    assert engine.workers[0].backwards == 4


def test_an_error_of_the_script_is_its_own_and_no_workers(engine, said):
    def forward(self, x):
        if (x == 7).any():
            raise KeyError("a bad sample")
        return self.net(x)

    model, (x, _) = engine.parallel(Around(forward)), toy()
    model(x), model(x)
    x[-1] = 7
    with pytest.raises(KeyError, match="a bad sample") as caught:
        model(x)
    assert caught.traceback[-1].name == "forward" and caught.value.__context__ is None
    assert not engine.aside and not any("server alone" in line for line in said)


def test_a_missing_package_is_named_with_its_version_and_command(engine, monkeypatch):
    import tqdm

    model = engine.parallel(Around(lambda self, x: self.net(x), bar=tqdm.tqdm))

    def without_it(build):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "tqdm", None), patch.delitem(sys.modules, "tqdm.std")
            return build()

    engine.workers[1].around_build = without_it
    model(toy()[0])
    [reason] = engine.aside.values()
    assert f"The server has tqdm {tqdm.__version__}. On the worker, run: pip install tqdm=={tqdm.__version__}" in reason


def test_the_scripts_own_module_travels_and_the_live_class_is_left_alone(engine, tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(
        "import torch\nGAIN = 2\n"
        "class Layer(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        import own_layers\n"
        "        return super().forward(x) * GAIN + own_layers.GAIN\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "own_layers", types.ModuleType("own_layers"))
    del sys.modules["own_layers"]
    import own_layers

    (tmp_path / "own_layers.py").unlink()
    forward, (x, _) = own_layers.Layer.forward, toy()
    model = engine.parallel(own_layers.Layer(6, 3))
    for own_layers.GAIN in (2, 3):
        same(model(x), model.forward(x))
    assert engine.records == [None, None] and own_layers.Layer.forward is forward
