"""A call whose workers fail, lie or draw random numbers, and what a call leaves behind."""

import copy
import gc
import itertools
import random
import sys
import threading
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
from paramserver.shares import check, compute
from tests.parallel.comparing import batches, mlp, plain, seeded, toy, train
from tests.parallel.in_memory import Cluster
from tests.parallel.targets import Around, with_buffer


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def noisy(parallel, **options):
    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator) * random.random() * np.random.rand()
        return self.net(F.dropout(self.norm(self.first(F.dropout(x) + noise))))

    layers = {"first": nn.Linear(6, 6), "norm": nn.BatchNorm1d(6)}
    model = parallel(Around(forward, **layers, generator=torch.Generator().manual_seed(0)), **options)
    below = nn.Linear(6, 6)
    return train(nn.Sequential(below, model), lambda x, y: F.cross_entropy(model(below(x)) + model(x + 1), y))


SHARE = {"batch_norm": "share"}


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        *itertools.product(["forward", "between", "backward"], [SHARE, SHARE | {"max_share": 3}]),
        *itertools.product(["between", "backward", ~1], [{}]),
    ],
)
def test_a_lost_share_is_replayed_with_its_random_numbers_and_buffers(engine, fault, options):
    expected = seeded(lambda parallel: noisy(parallel, **options), engine.parallel)
    faulty = Cluster()
    faulty.workers[1].fault = fault
    same(seeded(lambda parallel: noisy(parallel, **options), faulty.parallel), expected)
    assert engine.workers[1].backwards >= 8 and faulty.workers[0].backwards >= 4
    assert faulty.records == [None] * 8 and not faulty.aside


def normalized_twice(parallel):
    return train(parallel(nn.Sequential(mlp(4), nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3))))


@pytest.mark.parametrize("fault", ["forward", 1, 2, "between", ~2, ~1, "backward"])
def test_a_worker_that_is_lost_at_any_exchange_changes_nothing(engine, fault):
    engine.workers[1].fault = fault
    same(seeded(normalized_twice, engine.parallel), seeded(normalized_twice, plain))
    in_forward = fault in ("forward", 1, 2)
    assert engine.records == ["a worker was lost or late in the middle of an exchange" if in_forward else None] * 4
    assert not engine.aside


def test_a_worker_that_raises_before_an_exchange_is_set_aside(engine):
    def failing(build):
        if engine.records:
            raise OSError("no such file")
        return build()

    engine.workers[1].around_build = failing
    same(seeded(normalized_twice, engine.parallel), seeded(normalized_twice, plain))
    assert [each is None for each in engine.records] == [True, False, True, True]
    assert ["no such file" in reason for reason in engine.aside.values()] == [True]


def test_each_share_and_each_call_draws_its_own_numbers(engine):
    generator = torch.Generator().manual_seed(0)
    draw = engine.parallel(lambda x: torch.stack([torch.rand_like(x), torch.rand(len(x), generator=generator)], 1))
    assert len(torch.cat([draw(torch.zeros(12)) for _ in range(3)]).unique()) == 72
    assert engine.records == [None] * 3


def test_a_target_that_draws_nothing_leaves_the_generators_as_they_were(engine):
    def run(parallel):
        return train(parallel(mlp())), torch.rand(1), random.random(), np.random.rand()

    same(seeded(run, engine.parallel), seeded(run, plain))


def test_exchanges_are_named_once(engine, said):
    normalized_twice(engine.parallel)
    [line] = [line for line in said if "exchange" in line]
    assert "2 times in forward, first at `batch_norm` (comparing.py, line" in line and 'batch_norm="share"' in line


def test_with_its_own_statistics_a_share_exchanges_nothing_and_the_running_mean_is_the_batchs(engine):
    norm, data = nn.BatchNorm1d(6), batches()
    model = engine.parallel(copy.deepcopy(norm), batch_norm="share")
    for x, _ in data:
        assert not torch.allclose(model(x), norm(x), atol=1e-2)
    same((model.running_mean, model.num_batches_tracked), (norm.running_mean, norm.num_batches_tracked))
    assert engine.records == [None] * 4 and not engine.exchanges


def test_batch_norm_in_pieces_is_refused_and_the_remedy_runs(engine):
    def run(parallel, **options):
        model = parallel(nn.Sequential(mlp(), nn.SyncBatchNorm(3)), max_share=2, **options)
        return train(model, data=batches(3, 7))[1]["1.num_batches_tracked"]

    for parallel in (engine.parallel, paramserver.parallel):
        with pytest.raises(paramserver.Error, match=r'max_share=2.*whole batch.s statistics.*batch_norm="share"'):
            run(parallel)
        assert run(parallel, batch_norm="share") == 3


def checked_calls(engine, monkeypatch, target, arguments):
    del engine.workers[1]
    checked, real = [], check.check
    monkeypatch.setattr(check, "check", lambda *given: checked.append(len(engine.records) + 1) or real(*given))
    model = engine.parallel(target)
    for argument in arguments:
        model(argument)
    return checked


def test_the_check_runs_when_something_is_new_and_seldom_otherwise(engine, monkeypatch):
    arguments = [torch.ones(6) * (1 + 9 * (call in (20, 30, 40))) for call in range(1, 1600)]
    checked = checked_calls(engine, monkeypatch, lambda x: x.cos() if x.max() > 5 else x.sin(), arguments)
    assert checked[:3] == [1, 20, 64] and checked[3] > 500 and len(checked) <= 6
    assert set(engine.records) == {None}


def test_samples_that_python_handles_are_checked_at_doubling_gaps(engine, monkeypatch):
    checked = checked_calls(engine, monkeypatch, lambda x: torch.from_numpy(np.sin(x)), [np.ones(6)] * 300)
    assert checked == [1, 2, 4, 8, 16, 32, 64, 128, 256]


def test_a_late_failure_says_how_many_calls_were_spread(engine, said):
    model = engine.parallel(lambda x: torch.from_numpy(x + (x.mean() > 100) * x.mean()))
    for call in range(1, 10):
        model(np.arange(12.0) + 1000 * (call > 6))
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


def test_a_weight_whose_data_is_assigned_before_backward_is_named(engine):
    model = engine.parallel(mlp())
    output = model(toy()[0])
    model[2].weight.data = model[2].weight.data * 2
    with pytest.raises(paramserver.Error, match=r"\.2\.weight\.data was assigned"):
        output.sum().backward()


def test_a_replay_finds_a_large_buffer_as_forward_did(engine, monkeypatch):
    def run(parallel):
        model = parallel(with_buffer(Around(lambda self, x: self.net(x) * self.kept[:3].clone()), torch.ones(1 << 17)))

        def loss(x, y):
            output = model(x)
            model.kept.mul_(1.1)
            return F.cross_entropy(output, y)

        return train(model, loss, batches(12))

    monkeypatch.setattr(compute, "_LARGE_BUFFER", 1 << 18)
    engine.workers[1].fault = "between"
    same(seeded(run, engine.parallel), seeded(run, plain))


def test_a_worker_that_reads_another_value_later_is_noticed_on_that_call(engine, tmp_path):
    def read():
        return 2.0 if threading.current_thread() is not threading.main_thread() and (tmp_path / "new").exists() else 1.0

    model, (x, _) = engine.parallel(lambda x: x * read()), toy()
    for call in range(4):
        if call == 3:
            (tmp_path / "new").touch()
        same(model(x), x)
    assert engine.records[:3] == [None] * 3 and "its shares differ at `mul`" in engine.records[3]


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
