"""What a script sees of `parallel`: the object it returns, its errors, its warnings and its report."""

import copy
import inspect
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import paramserver
from tests.parallel.comparing import batches, mlp, plain, seeded, toy, train
from tests.parallel.targets import Around, with_hidden


def mixing():
    return Around(lambda self, x: self.net(x - x.roll(1, 0)))


def test_a_module_stays_what_it_was_and_its_copies_are_plain(engine):
    model, (x, _) = nn.Sequential(nn.Linear(6, 2), nn.GRU(2, 2)), toy()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    assert engine.parallel(model) is model and engine.parallel(model[1])
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == (nn.Sequential, keys, signature)
    torch.save(model, file := io.BytesIO())
    assert b"paramserver" not in file.getvalue()
    copy.deepcopy(model)(x), torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x)
    assert not engine.records


def test_a_function_keeps_its_name_and_signature():
    @paramserver.parallel(dim=1)
    def double(x, by=2):
        """Twice."""
        return x * by

    assert (double.__name__, double.__doc__, str(inspect.signature(double))) == ("double", "Twice.", "(x, by=2)")
    assert double(torch.ones(1), by=3) == 3


@pytest.mark.parametrize("how", ["hook", "retain_grad", "autograd.grad"])
def test_the_gradient_of_a_returned_intermediate_is_refused_and_the_remedy_gives_it(engine, how):
    model, (x, _) = engine.parallel(Around(with_hidden)), toy(12)

    def gradient(forward):
        (logits, hidden, _), seen = forward(x), []
        loss = logits.sum() + hidden.sum()
        if how == "autograd.grad":
            return torch.autograd.grad(loss, hidden)[0]
        hidden.retain_grad() if how == "retain_grad" else hidden.register_hook(seen.append)
        hidden = None if how == "hook" else hidden
        loss.backward()
        return seen[0] if seen else hidden.grad

    with pytest.raises(paramserver.Error, match=r"use model\.forward\(x\)"):
        gradient(model)
    assert torch.equal(gradient(model.forward), gradient(copy.deepcopy(model)))


class CachesItsMask(nn.Linear):
    mask = None

    def forward(self, x):
        if self.mask is None or len(self.mask) != len(x):
            self.mask = torch.ones(len(x), len(x)).tril()
        return super().forward(torch.einsum("st,tbf->sbf", self.mask, x))


def test_a_mask_that_differs_between_shares_points_to_dim_which_spreads_the_call(engine):
    x = torch.randn(9, 8, 3)
    with pytest.raises(paramserver.Error, match=r"`ones` .* reads across .*check `dim`"):
        engine.parallel(CachesItsMask(3, 2), strict=True)(x)
    model = engine.parallel(CachesItsMask(3, 2), dim=1, strict=True)
    torch.testing.assert_close(model(x), model.forward(x), rtol=0, atol=1e-9)


def test_other_threads_evaluate_while_the_main_one_trains(engine, said):
    def run(parallel):
        model, (x, _), done = parallel(mlp()), toy(12), threading.Event()

        def evaluate():
            while not done.wait(0.001):
                with torch.no_grad():
                    model(x)

        data = batches(20)
        model(x)
        with ThreadPoolExecutor() as pool:
            evaluating = [pool.submit(evaluate) for _ in range(2)]
            try:
                return train(model, data=data)
            finally:
                done.set()
                for each in evaluating:
                    each.result(60)

    torch.testing.assert_close(seeded(run, engine.parallel), seeded(run, plain), rtol=0, atol=1e-9)
    assert engine.records.count(None) == 21
    assert sum("second thread" in line for line in said) == 1


def test_max_share_works_alone(engine):
    def run(parallel, most):
        def forward(self, x, y):
            assert len(x) <= max(most, 3), "the check needs three"
            return nn.functional.cross_entropy(self.net(x), y)

        model = parallel(Around(forward), max_share=most)
        return train(model, model, batches(3, 23))

    expected = seeded(lambda parallel: run(parallel, 23), plain)
    for most in (5, 2, 1):
        found = seeded(lambda parallel: run(parallel, most), paramserver.parallel)  # noqa: B023
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_a_call_over_max_share_that_cannot_be_cut_raises(engine):
    model = paramserver.parallel(mixing(), max_share=8)
    model(toy(8)[0])
    with pytest.raises(
        paramserver.Error,
        match=r"9 samples, over max_share=8, .* `roll` \(test_using.py",
    ):
        model(toy(9)[0])


def test_strict_raises_with_the_cause_and_the_remedy(engine):
    with pytest.raises(
        paramserver.Error,
        match=r"is strict.*`roll` \(test_using.py.*outside the target",
    ):
        engine.parallel(mixing(), strict=True)(toy()[0])
    engine.workers.clear()
    engine.parallel(mlp(), strict=True)(toy()[0])


@pytest.mark.parametrize("alone", [False, True])
def test_an_output_that_keep_left_out_still_has_its_value(engine, alone):
    parallel = paramserver.parallel if alone else engine.parallel
    forward = lambda self, x: {"loss": self.net(x).mean(), "logits": x.repeat(1, 500)}  # noqa: E731
    model, (x, _) = parallel(Around(forward), keep="loss"), toy()
    assert model(x)["logits"].equal(x.repeat(1, 500))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (nn.Linear, {}, "an instance"),
        (None, {}, "a module or a function"),
        (torch.sin, {"dim": "0"}, "not a dimension"),
        (torch.sin, {"keep": []}, "names no output"),
        (torch.sin, {"batch_norm": "sync"}, "one of whole, share"),
        (torch.sin, {"max_share": 0}, "1 or more"),
        (torch.sin, {"strict": "no"}, "neither True nor False"),
    ],
)
def test_a_bad_argument_is_refused_at_once(target, options, message):
    with pytest.raises(paramserver.Error, match=message):
        paramserver.parallel(target, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "los"}, "keep='los' names no output. The outputs are 'loss', 'x'"),
        ({"dim": (0, 0)}, "2 entries, and the call has 1 positional"),
        ({"dim": {"y": 0}}, "names none of this call's arguments"),
    ],
)
def test_an_argument_that_does_not_fit_the_call_is_refused_then(engine, options, message):
    with pytest.raises(paramserver.Error, match=message):
        engine.parallel(lambda x: {"loss": x.mean(), "x": x}, **options)(toy()[0])


@pytest.mark.parametrize(
    ("target", "argument", "message"),
    [
        (torch.ones, 3, "no argument has a batch to cut along `dim`. Pass the batch as a tensor"),
        (Around(lambda self, x: x, lock=threading.Lock()), torch.ones(8), ".lock cannot be pickled"),
        (Around(lambda self, x: x, rest=iter([1])), torch.ones(8), "holds the iterator Around"),
    ],
)
def test_a_fallback_warns_once(engine, said, target, argument, message):
    target = engine.parallel(target)
    for _ in range(5):
        assert target(argument).sum() in (3, 8)
    [warning] = said
    assert "is computed on the server alone, because" in warning and message in warning


def test_the_report_at_exit(engine, said):
    used, direct, compiled = (engine.parallel(Around(lambda self, x: self.net(x))) for _ in range(3))
    x = toy()[0].requires_grad_()
    used(x), used(x[:1]), direct.forward(x), compiled.compile(backend="eager")
    torch.autograd.grad(used(x).sum(), x, create_graph=True)
    said.clear()
    for report in engine.reports:
        report()
    assert ": 2 of 3 calls spread, and workers computed " in said[0]
    assert "1 stayed on the server, because the batch had fewer than two samples." in said[0]
    assert "computed 2 shares again, because create_graph" in said[0]
    assert ".net: 1 of 1 call spread" in said[1] and len(said) == 3
    assert "was never called" in said[2] and "model.compile()" in said[2]


def test_what_is_sent_is_said_once_and_much_data_is_named_first(engine, said):
    model = engine.parallel(Around(lambda self, x: self.net(x), dataset=torch.zeros(2_500_000)))
    train(model, data=batches(2)), train(model.eval(), data=batches(1))
    assert len(said) == 2
    assert "20.0 MB of data" in said[0] and "The largest is Around" in said[0] and ".dataset" in said[0]
    assert "Workers get Around" in said[1] and "5 tensors of 20.0 MB" in said[1]
