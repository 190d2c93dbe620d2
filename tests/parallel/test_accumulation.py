"""What waits, what runs early and what stays behind, with workers in this process."""

import random
import traceback
import weakref
from itertools import pairwise

import pytest
import torch
from torch import nn

from paramserver.core.planner import Planner
from paramserver.core.spare import Spare
from paramserver.parallel import accumulation, weight_copies
from paramserver.protocol import messages
from tests.parallel.accumulating import WithLoss, WithWords, accumulate, gradients
from tests.parallel.comparing import batches, float64, plain, reports, seeded, sgd
from tests.parallel.in_memory import Cluster, Cut, Link, Listener
from tests.parallel.pieces import holding_back, in_smallest_pieces


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.fixture
def sent(monkeypatch):
    """Each message between the server and a worker, with the bytes of its tensors."""
    log = []

    def logging(send, at):
        def logged(*arguments, **how):
            message, bucket, *_ = *arguments[at:], None
            log.append((message, len(bucket.data) if bucket else 0))
            return send(*arguments, **how)

        return logged

    monkeypatch.setattr(Link, "send", logging(Link.send, 1))
    monkeypatch.setattr(Listener, "send", logging(Listener.send, 2))
    return log


def count(sent, kind):
    return sum(isinstance(each, kind) for message, _ in sent for each in getattr(message, "actions", [message]))


def size(sent, kind):
    return sum(size for message, size in sent if isinstance(message, kind))


@pytest.mark.parametrize("samples", [12, 1])
def test_each_worker_pushes_once_a_step(engine, sent, samples):
    accumulate(
        engine.parallel(WithLoss()), lambda *at: sent.clear() if at == (1, 5) else None, calls=[6] * 5, size=samples
    )
    assert count(sent, messages.Push) == 3 * 2 and count(sent, messages.Forward) == 3 * (12 if samples > 1 else 4)


def test_the_last_call_of_a_step_pushes_within_its_backward(engine, sent):
    pushes = accumulate(engine.parallel(WithLoss()), lambda *_: count(sent, messages.Push))[0][1::2]
    assert [after - before for before, after in pairwise(pushes[5:])] == [0, 0, 2] * 3
    assert "grad" not in vars(nn.Parameter)


def test_weights_leave_when_the_optimizer_has_stepped_and_the_call_sends_what_changed_since(engine, sent):
    model = engine.parallel(WithLoss())
    accumulate(model, calls=[1] * 3)
    optimizer, batch = sgd(model), batches(1)[0]
    model(*batch)["loss"].backward()
    sent.clear()
    optimizer.step()
    assert size(sent, messages.Weights) >= 2 * sum(each.nbytes for each in model.parameters())
    sent.clear()
    model.net[2].bias.data[0] += 1
    same(model(*batch)["loss"], model.forward(*batch)["loss"])
    assert 0 < size(sent, messages.Weights) < model.net[0].weight.nbytes


def test_an_output_costs_no_bytes_until_it_has_been_read(engine, sent):
    model, batch, answers = engine.parallel(WithLoss(5000)), batches(1)[0], []
    for call in range(5):
        sent.clear()
        output = model(*batch)
        answers.append(size(sent, messages.Answer))
        if call == 2:
            same(output["logits"], model.forward(*batch)["logits"])
    assert max(answers[1:3]) < 5000 and min(answers[3:]) > 4 * 5000 * 8


def test_only_the_rows_of_a_word_table_that_were_used_are_pushed(engine, sent):
    accumulate(model := engine.parallel(WithWords()), lambda *at: sent.clear() if at == (3, 2) else None)
    assert 0 < size(sent, messages.Gradients) < model.words.weight.nbytes / 4


class Counting(nn.Module):
    """Forwards by the samples, in this process and so on its workers too."""

    def forward(self, x):
        print("x" * len(x), end="")
        return x


@pytest.mark.parametrize("workers", [0, 2])
def test_max_share_needs_no_second_forward_where_only_the_loss_is_differentiated(capsys, workers):
    model = WithLoss()
    model.net.append(Counting())
    seen, _ = accumulate(
        Cluster(workers).parallel(model, max_share=2), lambda *_: capsys.readouterr().out.count("x"), calls=[1] * 5
    )
    assert seen[5::2] == [12] * 3


@pytest.mark.parametrize("seed", range(12))
def test_every_calls_gradient_counts_once_whenever_workers_are_lost(seed):
    samples = (12, 1, 12)[seed % 3]

    def run(parallel, strike=lambda: None):
        model, script = WithLoss(), random.Random(seed)
        model.net.insert(1, (nn.Identity(), nn.Dropout(), nn.BatchNorm1d(16))[seed % 3])
        model = parallel(model)

        def between(*_):
            strike()
            if (act := script.random()) < 0.05:
                model.net[0].weight.data.mul_(0.9)
            return gradients(model) if act > 0.95 else None

        return accumulate(model, between, calls=[script.choice([4, 4, 4, 2, 6]) for _ in range(10)], size=samples)

    def strike():
        for number, worker in engine.workers.items():
            worker.fault = faults.choice([None] * 20 + ["forward", "between", "backward"])
            if faults.random() < 0.1 and number in engine.listener.links:
                engine.workforce.driver.ask(lambda number=number: engine.listener.cut(number))

    engine, faults = Cluster(), random.Random(seed)
    with float64(), reports() as made:
        same(seeded(lambda parallel: run(parallel, strike), engine.parallel), seeded(run, plain))
    assert made[0].replayed and made[0].spread > 10 and not engine.aside


@pytest.mark.parametrize("lease", [1, 2, 3, "between", "backward"])
def test_a_worker_that_is_lost_at_any_of_its_pieces_changes_nothing(engine, monkeypatch, capsys, lease):
    monkeypatch.setattr(Planner, "even", holding_back)
    monkeypatch.setattr(Spare, "take", in_smallest_pieces)
    worker, leases, lost = engine.workers[1], [], []

    def lost_at_a_forward(answer, first):
        leases.extend([answer] * (not first))
        if len(leases) == lease and not first:
            lost.append(leases.clear())
            raise Cut
        return answer

    worker.tamper, worker.fault = lost_at_a_forward, lease if isinstance(lease, str) else None
    with reports() as made:
        found = seeded(lambda parallel: accumulate(parallel(WithLoss()), calls=[1] * 6, size=48), engine.parallel)
    same(found, seeded(lambda parallel: accumulate(WithLoss(), calls=[1] * 6, size=48), plain))
    assert capsys.readouterr().out.count("a piece for a worker") > 30 and not engine.aside
    assert len(lost) + made[0].replayed.total() >= 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.net[0].weight.data.add_(1),
        lambda model: model.float(),
        lambda model: model.load_state_dict({name: 2 * each for name, each in model.state_dict().items()}),
    ],
)
def test_large_frozen_weights_are_copied_only_when_they_are_about_to_change(engine, monkeypatch, change):
    monkeypatch.setattr(weight_copies, "FROZEN", 0)
    model, batch = WithLoss(5000), batches(1)[0]
    model.net[0].requires_grad_(False)
    expected, output = model(*batch)["logits"], engine.parallel(model)(*batch)["logits"]
    [copies] = [each for each in weight_copies._incomplete.values() if id(model.net[0].weight) in each.lacking]
    assert len(copies) == 2
    change(model)
    same(output, expected)


def test_what_is_kept_for_replays_is_bounded(engine, monkeypatch):
    monkeypatch.setattr(accumulation, "MOST_SHARES", 8)
    model, alive = engine.parallel(WithLoss()), []
    for _ in range(40):
        x, y = batches(1)[0]
        alive.append(weakref.ref(x.untyped_storage()))
        model(x, y)["loss"].backward()
        assert sum(each() is not None for each in alive) <= 6
    assert engine.records == [None] * 40


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, x):
        ctx.save_for_backward(x)
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.linalg.cholesky(100 - ctx.saved_tensors[0][:, :1, None])
        return gradient, None


class Failing(WithLoss):
    def forward(self, x, y):
        return nn.functional.cross_entropy(Fails.apply(self.net(x), x), y)


@pytest.mark.parametrize(
    ("samples", "options", "call"), [(12, {}, 1), (12, {}, 2), (12, {"max_share": 2}, 1), (1, {}, 0), (1, {}, 1)]
)
def test_an_error_in_an_early_or_late_backward_comes_with_its_traceback_before_the_step(engine, samples, options, call):
    model = engine.parallel(Failing(), **options)
    accumulate(model, size=samples, loss=lambda loss: loss)
    before, optimizer = [each.clone() for each in model.parameters()], sgd(model)
    with pytest.raises(torch.linalg.LinAlgError) as raised:
        for number, (x, y) in enumerate(batches(3, samples)):
            x[-1, 0] += 1000 * (number == call)
            (model(x, y) / 3).backward()
        optimizer.step()
    assert "torch.linalg.cholesky(100" in "".join(traceback.format_exception(raised.value))
    same(list(model.parameters()), before)
    assert not engine.aside


@pytest.mark.parametrize(("samples", "options"), [(12, {}), (12, {"max_share": 3}), (1, {})])
def test_a_scaler_goes_through_overflows_in_float16(samples, options):
    def run(parallel):
        model, scales = parallel(WithLoss(), **options), []
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", 2.0**26, 2.0**14, 2.0**-14, growth_interval=2)
        for _ in range(9):
            for batch in batches(3, samples):
                with torch.autocast("cpu", torch.float16):
                    loss = model(*batch)["loss"] / 3
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales, dict(model.state_dict())

    with reports() as made:
        found, expected = seeded(run, Cluster().parallel), seeded(run, plain)
    assert found[0] == expected[0] and len(set(found[0])) > 1 and made[0].spread > 10
    torch.testing.assert_close(found[1], expected[1], rtol=0.02, atol=0.02)
