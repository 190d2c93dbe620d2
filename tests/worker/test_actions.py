"""The action loop of either kind of worker, with messages alone."""

from types import SimpleNamespace

import pytest
import torch

from paramserver.protocol import indices
from paramserver.protocol import messages as m
from paramserver.protocol.errors import ServerStopped
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.worker.actions import ActionLoop, RunOver
from paramserver.worker.connection import Received
from paramserver.worker.loops.loading import Feed
from paramserver.worker.loops.session import Session
from paramserver.worker.loops.turn_report import TurnReport
from paramserver.worker.weights import WeightQueue

FIRST, SECOND = (0, 0, 0), (0, 1, 0)
WELCOME = m.Welcome(0, 0, "sync", 15, False)
THREADS = SimpleNamespace(share_with=lambda _: None)


class Waits(Exception):
    """The worker has read everything, and wants more."""


class Link:
    connection, pool = -1, None

    def __init__(self, *inbox):
        self.inbox, self.sent, self.pushed = list(inbox), [], []

    def all_read(self):
        return not self.inbox

    def receive(self):
        if not self.inbox:
            raise Waits
        message, bucket = first if isinstance(first := self.inbox.pop(0), tuple) else (first, None)
        if isinstance(message, m.Welcome):
            self.connection, self.weights = self.connection + 1, WeightQueue(self.send)
        elif isinstance(message, m.Weights):
            self.weights.put(message, bucket)
        return Received(self.connection, message, bucket, 0.0)

    def send(self, message, bucket=None):
        self.sent.append("handed back" if getattr(message, "handed_back", False) else type(message).__name__)
        if isinstance(message, m.Gradients):
            self.pushed.append({item.tensor: item.parts[0].tolist() for item in buckets.unpack(bucket)})


def opened(position):
    return m.LoopOpened(position, m.Source("steps"), [[0]], [], 0)


def lease(**how):
    actions = [m.Sync([(1, None)]), m.RunTurns(FIRST, 3, **how), m.Push()]
    return m.Orders(5, actions), indices.pack([range(1)], [], [[]])


WEIGHTS = m.Weights(1), buckets.pack([Item(0, SET, (torch.full((1, 1), 7.0),))])


class Script:
    """A `join` worker that has entered its loop, and holds a lease whose weights are yet to come."""

    def __init__(self, **how):
        self.model, self.link = torch.nn.Linear(1, 1, bias=False), Link(WELCOME, opened(FIRST), lease(**how))
        self.session, self.feed = Session(self.link, THREADS, ModelTensors(self.model), None), Feed(None)
        self.session.listen()
        assert self.pull() == "waits" and self.told() == ["Ready"]

    def pull(self, *inbox):
        self.link.inbox += inbox
        try:
            return "turn" if self.session.pull(None, self.feed) else "loop ends"
        except Waits:
            return "waits"

    def step(self, *inbox):
        self.link.inbox += inbox
        self.model(torch.ones(1)).sum().backward()
        self.session.answer(TurnReport({"loss": 1.0}, 1.0))

    def told(self):
        sent, self.link.sent = self.link.sent, []
        return sent


def test_a_lease_is_computed_once_its_weights_are_here_and_pushed_once():
    script = Script()
    assert script.pull(WEIGHTS) == "turn" and script.model.weight == 7 and script.session.version == 3
    script.step()
    assert script.told() == ["Started", "Gradients", "Answer"]
    assert script.pull() == "waits" and not script.told()


def test_a_lease_that_is_cancelled_before_it_begins_is_loaded_and_never_computed():
    script = Script()
    assert script.pull(m.Cancel(5), WEIGHTS) == "waits"
    assert script.told() == ["handed back"] and script.model.weight == 7


def test_a_lease_that_its_loop_has_outrun_is_loaded_and_handed_back():
    script = Script()
    assert script.pull(m.LoopClosed(FIRST, 4, {})) == "loop ends"
    script.link.inbox += [WEIGHTS, opened(SECOND)]
    while not script.session.opened:
        script.session.listen()
    assert script.told() == ["handed back"] and script.model.weight == 7
    assert script.pull() == "waits" and script.told() == ["Ready"]


@pytest.mark.parametrize("event", [m.Cancel(5), WELCOME, m.Goodbye()])
def test_work_that_is_no_longer_wanted_is_not_pushed(event):
    script = Script()
    script.pull(WEIGHTS)
    script.step(event)
    assert script.told() == ["Started"] + ["handed back"] * (event is not WELCOME)


def test_cancelling_an_earlier_lease_changes_nothing():
    script = Script()
    script.pull(WEIGHTS)
    script.step(m.Cancel(4))
    assert script.told() == ["Started", "Gradients", "Answer"]


def test_a_suspect_share_waits_until_its_start_is_on_record():
    script = Script(suspect=True)
    assert script.pull(WEIGHTS) == "waits" and script.told() == ["Started"]
    assert script.pull(m.Started(5)) == "turn"


def test_a_new_connection_enters_the_loop_again():
    script = Script()
    assert [script.pull(WELCOME, opened(FIRST)), script.pull()] == ["loop ends", "waits"]
    assert script.told() == ["Ready"]


@pytest.mark.parametrize(("goodbye", "raised"), [(m.Goodbye("NaN"), ServerStopped), (m.Goodbye(), RunOver)])
def test_the_servers_end_is_the_workers(goodbye, raised):
    with pytest.raises(raised):
        Script().pull(goodbye)


class Counting(ActionLoop):
    """Its backward gives the number of its forward as the gradient."""

    def hear(self, received):
        return True

    def load(self, weights):
        raise AssertionError

    def like(self, key):
        return torch.zeros(1)

    def perform(self, action, job):
        job.push.emit(0, torch.tensor([float(*action.forwards)]))
        return iter(())


def test_leases_queue_and_each_is_answered():
    orders = [m.Orders(number, [m.Backward([number]), m.Push(layout=[[0]])]) for number in range(3)]
    loop = Counting(link := Link(WELCOME, *orders), THREADS)
    loop.catch_up()
    loop.advance()
    assert link.pushed == [{0: [0.0]}, {0: [1.0]}, {0: [2.0]}] and link.sent.count("Answer") == 3
