"""The check, a trial and a replay hold few whole gradients, and see what they would see with all of them."""

import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from paramserver.parallel.backward import Backward
from paramserver.shares import check, graphs, tolerance
from paramserver.shares.compute import Machine
from tests.parallel.comparing import plain, seeded, sgd, step
from tests.parallel.targets import Around

WIDTH, LAYERS = 256, 12
assert WIDTH * WIDTH > graphs.LARGE


class Meter(TorchDispatchMode):
    """The most tensors of a weight's size that were made under it and alive at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.numel() >= WIDTH * WIDTH:
            given = [each.untyped_storage().data_ptr() for each in args if isinstance(each, torch.Tensor)]
            if result.untyped_storage().data_ptr() not in given:
                self.alive.add(result.untyped_storage())
                self.most = max(self.most, len(self.alive))
        return result


def metered(monkeypatch, owner, name):
    meter, real = Meter(), getattr(owner, name)

    def under_it(*args, **kwargs):
        with meter:
            return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, under_it)
    return meter


def wide(layers=LAYERS):
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def two_steps(model):
    optimizer = sgd(model)
    return [step(optimizer, model(torch.randn(12, WIDTH)).square().sum()) for _ in range(2)], model.state_dict()


def compare(run, engine):
    torch.testing.assert_close(seeded(run, engine.parallel), seeded(run, plain), rtol=0, atol=1e-10)


@pytest.mark.parametrize("fault", ["between", "backward"])
@pytest.mark.parametrize(("owner", "name"), [(check, "check"), (Machine, "trial"), (Backward, "receive")])
def test_gradients_are_held_one_at_a_time(engine, monkeypatch, owner, name, fault):
    engine.workers[1].fault = fault
    monkeypatch.setattr("paramserver.shares.check_schedule._THOROUGH_FROM", 1)
    meter = metered(monkeypatch, owner, name)
    compare(lambda parallel: two_steps(parallel(wide())), engine)
    assert engine.records == [None] * 2 and not engine.aside
    assert 1 <= meter.most <= 2


def test_pieces_are_summed_in_one_copy(engine, monkeypatch):
    engine.workers.clear()
    meter = metered(monkeypatch, Backward, "receive")
    compare(lambda parallel: two_steps(parallel(wide(), max_share=3)), engine)
    assert meter.most <= LAYERS + 2


def test_the_workers_gradient_is_added_into_the_servers_own(engine):
    layer, made = nn.Linear(6, graphs.HUGE), []
    output = engine.parallel(layer)(torch.randn(12, 6))
    own_share = output.grad_fn.next_functions[0][0]
    own_share.register_hook(lambda gradients, _: made.append(gradients[2].data_ptr()))
    output.sum().backward()
    assert made == [layer.weight.grad.data_ptr()]


@pytest.mark.parametrize("way", [{}, {"create_graph": True}, {"is_grads_batched": True}])
def test_a_huge_gradient_is_plain_pytorchs(engine, way):
    assert graphs.HUGE < 600 * 600

    def run(parallel):
        layer = nn.Linear(600, 600)
        output = parallel(lambda x: layer(layer(x).tanh()))(torch.randn(12, 600))
        given = torch.randn(2, 12, 600) if "is_grads_batched" in way else torch.randn(12, 600)
        [gradient] = torch.autograd.grad(output, layer.weight, given, **way)
        return given, gradient, torch.autograd.grad(gradient.sum(), layer.bias) if "create_graph" in way else ()

    compare(run, engine)
    assert engine.records == [None]


def test_nothing_copies_frozen_weights(engine, monkeypatch):
    meters = [metered(monkeypatch, *each) for each in ((check, "check"), (Machine, "forward"), (Machine, "moment"))]
    meters += [metered(monkeypatch, Backward, "receive"), metered(monkeypatch, Machine, "trial")]
    engine.workers[1].fault = "between"
    compare(lambda parallel: two_steps(parallel(wide().requires_grad_(False).append(nn.Linear(WIDTH, 2)))), engine)
    assert [meter.most for meter in meters] == [0] * 5


def test_a_gradient_that_is_a_view_of_the_scripts_is_not_added_to(engine):
    def run(parallel):
        shift = nn.Parameter(torch.randn(WIDTH * WIDTH))
        given = torch.randn(4, WIDTH * WIDTH)
        parallel(lambda x: x + shift.view(1, -1), max_share=1)(torch.randn_like(given)).backward(given)
        return given, shift.grad

    engine.workers.clear()
    compare(run, engine)


class MixesOneElement(torch.autograd.Function):
    """As an extension would, whose operations nothing sees."""

    @staticmethod
    def forward(ctx, weight, poisoned):
        ctx.poisoned = poisoned
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            gradient = gradient.clone()
            gradient[-1, 7] += 1e-4
            if ctx.poisoned:
                gradient[:-1] = math.nan
        return gradient, None


@pytest.mark.parametrize("poisoned", [False, True])
def test_the_check_sees_one_element_of_a_large_gradient(engine, poisoned):
    def forward(self, x):
        return x @ MixesOneElement.apply(self.weight, poisoned)

    engine.parallel(Around(forward, weight=nn.Parameter(torch.randn(WIDTH, WIDTH))))(torch.randn(12, WIDTH))
    [cause] = engine.records
    assert "weight from shares is not the whole batch's" in cause


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_large_gradient_may_come_in_parts_and_from_a_forward_that_draws_again(engine, reentrant):
    def forward(self, x):
        for _ in range(2):
            x = checkpoint(lambda x: F.dropout(self.wide(x)), self.wide(x), use_reentrant=reentrant)
        return x

    two_steps(engine.parallel(Around(forward, wide=wide(1))))
    assert engine.records == [None] * 2 and not engine.aside


def test_a_backward_that_draws_passes_the_check(engine):
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * torch.rand_like(gradient))

    engine.parallel(Around(lambda self, x: Noisy.apply(self.net(x))))(torch.randn(12, 6))
    assert engine.records == [None] and not engine.aside


def test_a_large_sparse_gradient_is_checked_and_replayed(engine):
    def run(parallel):
        table = parallel(nn.Embedding(WIDTH, WIDTH, sparse=True))
        table(torch.randint(WIDTH, (12, 3))).square().sum().backward()
        return table.weight.grad.to_dense()

    engine.workers[1].fault = "between"
    compare(run, engine)
    assert engine.records == [None] and not engine.aside


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("make", [torch.randn, torch.ones, lambda *shape: graphs.probe(torch.empty(shape), 0)])
def test_a_fold_keeps_the_norm_of_what_is_not_regular_and_loses_nothing_that_is(make, dtype):
    torch.manual_seed(0)
    tensor = make(1500, 1000).to(dtype)
    ratio = tolerance.norm(tolerance.folded(tensor)) / tolerance.norm(tensor)
    assert ratio == pytest.approx(1, rel=0.03 if make is torch.randn else 0.8)
