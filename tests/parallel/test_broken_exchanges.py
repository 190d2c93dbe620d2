"""Exchanges that break off, or that a worker garbles: the result is exact, the blame is right, and nobody waits on."""

import contextlib
from unittest import mock

import msgspec
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from paramserver.parallel.meeting import Meeting
from paramserver.parallel.remote import RemoteCall
from paramserver.protocol import messages
from tests.parallel.comparing import batches, mlp, plain, seeded, toy, train
from tests.parallel.in_memory import Link, ScriptedLoop
from tests.parallel.targets import Around

BROKE_OFF = "a worker was lost or late in the middle of an exchange"


def normalized():
    return nn.Sequential(mlp(4), nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3))


def exact(run, engine):
    torch.testing.assert_close(seeded(run, engine.parallel), seeded(run, plain), rtol=0, atol=1e-12)


def assert_at_rest(engine):
    driver = engine.workforce.driver
    driver.ask(lambda: None)
    engine.listener.work()
    driver.ask(lambda: None)
    assert not any(link.peer.relays or link.inbox for link in engine.listener.links.values())
    assert not any(engine.workers[number].loop.job for number in engine.listener.links)
    assert not driver._pending


def garbling(monkeypatch, number, parts):
    """Worker 1 sends these in place of its own, in the exchange of this number."""
    send = Link.send

    def garbled(link, message, *rest, **how):
        if isinstance(message, messages.Exchange) and (link.peer.id, message.number) == (1, number):
            message = messages.Exchange(message.lease, number, parts(message.parts[0]))
        send(link, message, *rest, **how)

    monkeypatch.setattr(Link, "send", garbled)


def with_tensor(change):
    return lambda part: [msgspec.msgpack.encode([[change(*msgspec.msgpack.decode(part)[0][0])]])]


UNREADABLE = {
    "no part": lambda part: [],
    "an empty part": lambda part: [b""],
    "two parts": lambda part: [part, part],
    "junk": lambda part: [b"\xc1junk"],
    "no piece": lambda part: [b"\x90"],
    "no dtype": with_tensor(lambda dtype, shape, data: ("float65", shape, data)),
    "too few bytes": with_tensor(lambda dtype, shape, data: (dtype, shape, data[:-8])),
}


@pytest.mark.parametrize("number", [2, ~1])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_worker_whose_summaries_cannot_be_read_is_set_aside(engine, monkeypatch, kind, number):
    garbling(monkeypatch, number, UNREADABLE[kind])
    exact(lambda parallel: train(parallel(normalized(), strict=True)), engine)
    assert engine.records == [BROKE_OFF if number > 0 else None, None, None, None]
    assert [(worker, "cannot be read" in why) for (worker, _), why in engine.aside.items()] == [(1, True)]
    assert_at_rest(engine)


@pytest.mark.parametrize("number", [2, ~1])
def test_summaries_of_another_shape_never_count(engine, monkeypatch, number):
    garbling(monkeypatch, number, with_tensor(lambda dtype, shape, data: (dtype, [1, len(data) // 8], data)))
    exact(lambda parallel: train(parallel(normalized())), engine)
    assert_at_rest(engine)


def test_an_error_of_a_worker_that_went_on_alone_is_not_held_against_it(engine, monkeypatch):
    gather = ScriptedLoop.gather

    def raising(loop, job, number, own):
        found = gather(loop, job, number, own)
        if job.answer.alone:
            raise ValueError("the variance of one sample")
        return found

    monkeypatch.setattr(ScriptedLoop, "gather", raising)
    engine.workers[1].fault = 1
    exact(lambda parallel: train(parallel(normalized(), strict=True)), engine)
    assert engine.records == [BROKE_OFF] * 4 and not engine.aside
    assert_at_rest(engine)


def test_the_planner_hears_what_a_call_that_broke_off_has_cost(engine):
    engine.workers[1].fault = 2
    with mock.patch("paramserver.core.planner.Planner.broke_off") as broke_off:
        train(engine.parallel(normalized()))
        assert_at_rest(engine)
    assert [call.args[1] > 0 for call in broke_off.call_args_list] == [True] * 4


@pytest.mark.parametrize("number", [1, 2, ~2, ~1])
def test_after_ctrl_c_at_an_exchange_no_worker_waits_on(engine, number):
    gather, kept = Meeting.gather, []

    def interrupted(meeting, at, own):
        if at == number:
            raise KeyboardInterrupt
        return gather(meeting, at, own)

    def run(parallel):
        model, (x, y) = parallel(normalized()), toy(12)
        state = {name: each.clone() for name, each in model.state_dict().items()}
        with mock.patch.object(Meeting, "gather", interrupted):
            try:
                F.cross_entropy(model(x), y).backward()
            except KeyboardInterrupt as error:
                # As a notebook does.
                kept.append(error)
                assert_at_rest(engine)
        model.load_state_dict(state)
        return train(model)

    exact(run, engine)
    assert len(kept) == 1 and engine.records[-4:] == [None] * 4


def test_a_backward_that_ctrl_c_broke_off_can_be_run_again(engine):
    def run(parallel):
        model, (x, y) = parallel(normalized()), toy(12)
        loss = F.cross_entropy(model(x), y)
        with (
            mock.patch.object(Meeting, "gather", side_effect=KeyboardInterrupt),
            contextlib.suppress(KeyboardInterrupt),
        ):
            loss.backward(retain_graph=True)
        model.zero_grad()
        loss.backward()
        return [each.grad for each in model.parameters()]

    exact(run, engine)
    assert_at_rest(engine)


def test_a_first_answer_that_an_exception_broke_into_is_asked_for_again(engine):
    model, x = engine.parallel(normalized()), toy(12)[0]
    with mock.patch.object(RemoteCall, "_reply", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    torch.testing.assert_close(model(x), model.forward(x), rtol=0, atol=1e-12)
    assert engine.records == [None] and not engine.aside


@pytest.mark.parametrize("fault", [None, 1, 2, ~2, ~1, "between"])
@pytest.mark.parametrize("struck", range(3))
def test_calls_that_are_outstanding_together_survive_a_loss_in_any_of_them(engine, fault, struck):
    def run(parallel):
        generator = parallel(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)))
        critic = parallel(normalized())

        def call(number, model, x):
            engine.workers[1].fault = fault if number == struck else None
            return model(x)

        def loss(x, y):
            real = call(0, critic, x)
            fake = call(2, critic, call(1, generator, x.flip(1)))
            engine.workers[1].fault = None if fault in (1, 2) else fault
            return F.cross_entropy(real, y) - F.cross_entropy(fake, y)

        return train(nn.ModuleList([generator, critic]), loss, batches(2))

    exact(run, engine)
    assert set(engine.records) <= {None, BROKE_OFF} and not engine.aside
    assert_at_rest(engine)


@pytest.mark.parametrize("used", [[0], [0, 6], [6, 11], [11], [0, 6, 11]])
def test_a_share_whose_outputs_are_unused_still_gives_its_gradient(engine, used):
    def forward(self, rows):
        return list(self.norm(self.net(torch.stack([row.mean(0) for row in rows]))).unbind())

    def run(parallel):
        model = parallel(Around(forward, norm=nn.BatchNorm1d(3)))

        def loss(x, y):
            outputs = model([x[at:] for at in range(len(x))])
            return sum(outputs[at].exp().sum() for at in used)

        return train(model, loss)

    exact(run, engine)
    assert engine.records == [None] * 4
    assert_at_rest(engine)
