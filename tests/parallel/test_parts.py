"""Parts of a module, its children's own calls and its `generate`, and what the log says of them early."""

import copy
import io
import re
from functools import partial
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from paramserver.core.parts import Part
from paramserver.core.selection import Selection
from tests.parallel.comparing import batches, mlp, plain, reports, seeded, train, without_parts


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


def exact(run, engine):
    """Returns the reports by their names, less the module's own."""
    expected = seeded(run, plain)
    with reports() as made:
        same(seeded(run, engine.parallel), expected)
    assert not engine.aside
    return {each.name.partition(".")[2]: each for each in made}


class Mixing(nn.Module):
    """Its first and last layers are tied, and the whole cannot be cut."""

    def __init__(self):
        super().__init__()
        self.first, self.body, self.last = nn.Linear(6, 6), mlp(6), nn.Linear(6, 6)
        self.body[2].bias = self.last.bias
        self.last.weight = self.first.weight

    def forward(self, x):
        hidden = self.body(self.first(x))
        return self.last(hidden + hidden.roll(1, 0))


@pytest.mark.parametrize("fault", [None, "forward", "between", "backward"])
def test_the_inside_of_a_whole_that_cannot_be_cut_is_spread(engine, said, fault):
    def run(parallel):
        model, calls = parallel(Mixing()), iter(range(10))

        def loss(x, y):
            engine.workers[0].fault = fault if next(calls) == 7 else None
            return F.cross_entropy(model(x), y)

        return train(model, loss, batches(10))

    report = exact(run, engine)[""]
    assert (report.spread, report.whole.total()) == (8, 2)
    [line] = [line for line in said if " is spread" in line]
    assert ".body" in line and "6 of its last 8 calls" in line and "not cut, because `roll`" in line
    assert not any("server alone" in line for line in said)


def test_hooks_that_keep_what_they_see_get_the_whole_batch(engine):
    def run(parallel):
        model, seen = parallel(Mixing()), []
        first = train(model, data=batches(4))
        with model.body[1].register_forward_hook(lambda _, __, output: seen.append(output.detach())):
            return first, train(model, data=batches(8)), seen

    assert exact(run, engine)[""].spread >= 8


def test_a_part_whose_argument_is_changed_afterwards_is_left_alone(engine):
    """It could not be computed again for a lost worker."""

    class InPlace(Mixing):
        def forward(self, x):
            x = x.roll(1, 0)
            x += self.body(x)
            return self.last(x)

    def run(parallel):
        model = InPlace()
        model.body.insert(0, nn.Tanh())
        engine.workers[0].fault = "backward"
        return train(parallel(model), data=batches(6))

    assert exact(run, engine)[""].spread == 4


@pytest.mark.parametrize("runs", [[range(3)], [range(1, 3), range(4, 7)]])
def test_runs_of_a_sequential(engine, monkeypatch, runs):
    def run(parallel):
        shared = nn.Linear(6, 6)
        layers = [shared, nn.BatchNorm1d(6), nn.Tanh(), shared, nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)]
        model = parallel(nn.Sequential(*layers))
        first = copy.deepcopy(train(model))
        model[2] = nn.Sigmoid()
        return first, train(model)

    monkeypatch.setattr(Selection, "next_call", lambda *_: tuple(Part("", each) for each in runs))
    report = exact(run, engine)[""]
    assert report.spread == 8 and report.exchanges


class Generating(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(6)

    def forward(self, x):
        return self.net(x)

    @torch.no_grad()
    def generate(self, x, *, most=8):
        """Rows end at different lengths."""
        tokens, ended = [], torch.zeros(len(x), dtype=torch.bool)
        while len(tokens) < most and not ended.all():
            x = self(x) * 9
            tokens.append(x.argmax(1).masked_fill(ended, 0))
            ended = ended | (tokens[-1] < 3)
        return torch.stack(tokens, 1)


def test_generate_is_spread_and_gives_one_processs_tokens(engine):
    def run(parallel):
        model = parallel(Generating())
        assert model.generate.__doc__ == Generating.generate.__doc__
        return train(model), [model.generate(x, most=6) for x, _ in batches(6)]

    made = exact(run, engine)
    assert (made[""].spread, made["generate"].spread) == (4, 6)


def test_copies_and_files_are_plain_with_their_own_weights(engine):
    model, x = engine.parallel(Generating()), batches(1)[0][0]
    train(model, lambda x, y: F.cross_entropy(model.net(x), y)), model.generate(x)
    torch.save(model, file := io.BytesIO())
    assert b"paramserver" not in file.getvalue() and list(model.state_dict()) == list(Generating().state_dict())
    calls = len(engine.records)
    for made in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert made.generate.__self__ is made
        same(made.net(x), model.net.forward(x)), made.generate(x), made(x)
    assert len(engine.records) == calls


@pytest.mark.parametrize("call", [lambda model, x: model.net(x), lambda model, x: model.forward(x)])
def test_a_script_that_goes_around_the_modules_call(engine, said, call):
    def run(parallel):
        model = parallel(Generating())
        return train(model, lambda x, y: F.cross_entropy(call(model, x), y), batches(8))

    assert exact(run, engine)["net"].spread == 8
    engine.reports[0]()
    assert sum(".net is spread" in line for line in said) == 1 and not any("called" in line for line in said)


def test_a_child_that_is_made_later_is_found(engine):
    def run(parallel):
        model = parallel(Generating())
        model.net = mlp()
        return train(model, lambda x, y: F.cross_entropy(model.net(x), y), batches(6))

    assert exact(run, engine)["net"].spread == 5


@pytest.mark.parametrize("called_before", [False, True])
def test_forward_still_shows_the_gradient_of_what_a_child_returns(engine, called_before):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(6), nn.Linear(6, 3)

        def forward(self, x):
            hidden = self.body(x)
            return hidden, self.head(hidden)

    def run(parallel):
        model, found = Generating(), []
        model.net = Pair()
        parallel(model)
        for x, _ in batches(6):
            model(x) if called_before else None
            hidden, logits = model.forward(x)
            found += torch.autograd.grad(logits.square().sum(), hidden)
        return found

    exact(run, engine)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)

    def forward(self, images):
        low = self.low(images).tanh()
        return low, self.high(low)


@pytest.mark.parametrize(("looks", "part"), [(None, "backbone"), ("grad", "backbone.low"), ("hook", "backbone.low")])
def test_a_backbone_with_several_levels_is_one_part_unless_the_model_looks_between_them(engine, said, looks, part):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = Pyramid()

        def forward(self, images):
            low, high = self.backbone(torch.stack([each[:, :6, :6] for each in images]))
            if looks == "hook":
                low.register_hook(lambda gradient: 2 * gradient)
            slope = torch.autograd.grad(high.sum(), low, retain_graph=True)[0] if looks == "grad" else 1
            return (low * slope * low.roll(1, 0)).mean() + high.square().mean()

    def run(parallel):
        model = parallel(Detector())
        return train(model, model, [[[torch.randn(3, 6 + n, 6) for n in range(6)]] for _ in range(10)])

    assert exact(run, engine)[""].spread >= 6
    assert any(re.search(rf"is spread in its parts? Detector\S*\.{part} ", line) for line in said), said


def test_a_module_that_is_never_called_is_named_after_the_first_steps(engine, said):
    model = engine.parallel(nn.Linear(6, 3))
    train(model, lambda x, y: F.cross_entropy(F.linear(x, model.weight), y), batches(3))
    assert sum("has not been called" in line for line in said) == 1


def test_a_batch_of_one_gets_its_reason_early_and_once(engine, said):
    train(engine.parallel(mlp()), data=batches(40, 1))
    [line] = [line for line in said if "stays on the server" in line]
    assert "fewer than two samples" in line and "Accumulate" in line


def test_a_remedy_never_asks_for_a_change_to_a_librarys_code(engine, said):
    x = batches(1)[0][0][:, 0]
    engine.parallel(fmean)(x), engine.parallel(lambda x: fmean(x))(x)
    of_the_library, own = [line for line in said if "server alone" in line]
    assert "library's own code. Accumulate" in of_the_library and "library's" not in own


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.body = nn.Linear(6, 6), mlp()
        self.switch()

    def switch(self, reentrant=False):
        self.through = partial(checkpoint, use_reentrant=reentrant)

    def forward(self, x):
        return self.through(self.body, self.first(x))


@pytest.mark.parametrize(("hooked", "spread"), [("first", 4), ("body.0", 1)])
def test_an_edit_before_backward_counts_only_if_backward_could_notice(engine, hooked, spread):
    def run(parallel):
        model = parallel(Checkpointed())

        def loss(x, y):
            output = model(x)
            model.switch()
            model.get_submodule(hooked).register_forward_hook(lambda _, __, output: output + 0.5)
            return F.cross_entropy(output, y)

        return train(model, loss)

    with without_parts():
        assert exact(run, engine)[""].spread == spread


@pytest.mark.parametrize("rate", [0.5, 0])
def test_gradient_caching_sees_the_same_masks_twice(engine, said, rate):
    """With default shares, the first step is the server's own."""
    engine.workforce.even, workers, engine.workers = False, engine.workers, {}
    model = engine.parallel(nn.Sequential(nn.Dropout(rate), mlp()))
    for x, _ in batches(12):
        state = torch.get_rng_state()
        with torch.no_grad():
            first = model(x)
        torch.set_rng_state(state)
        same(model(x), first)
        engine.workers = workers
    assert any("repeats a call's random draws" in line for line in said) == bool(rate)


def test_a_few_calls_with_one_sample_say_nothing_of_whole_batches(engine, said):
    model = engine.parallel(mlp())
    train(model, data=[*batches(3, 1), *batches(13)])
    [line] = [line for line in said if " is spread" in line]
    assert "part" not in line


def test_plain_calls_show_that_weights_change_before_backward(engine):
    """So no share is ever tried, which could not be computed again if its worker were late."""
    engine.workforce.even = False
    engine.workforce.why_nobody = lambda *_: "no worker was ready" if len(engine.records) < 2 else None
    model = engine.parallel(mlp())
    for x, _ in batches(3):
        output = model(x)
        model[2].weight.data.mul_(0.5)
        output.sum().backward()
    assert "its weights change between a call and its backward" in engine.records[2]
