"""Parallel calls through seeded schedules of faults, with a fake clock.

The simulation keeps its own books of which connection holds which activations, and of what reached the result.
"""

import heapq
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import pytest

from paramserver.core import events as ev
from paramserver.core.calls import Calls
from paramserver.core.sharing import Sharing
from paramserver.core.splitting import SERVER
from paramserver.core.work import TaskState

SILENCE, SLACK = 0.6, 2.0


@dataclass(eq=False)
class Machine:
    """One connection. A worker that comes back has the same id, and nothing else."""

    id: int
    seconds_a_sample: float
    activations: set = field(default_factory=set)
    busy: bool = False
    frozen_until: float = 0.0


class Simulation:
    def __init__(self, seed):
        self.random, self.now, self.agenda, self.order = random.Random(seed), 0.0, [], count()
        self.calls, self.sharing, self.machines, self.seen = Calls(), Sharing(), {}, Counter()
        self.whole = set()

    def at(self, delay, action, *arguments):
        heapq.heappush(self.agenda, (self.now + delay, next(self.order), action, arguments))

    def run_until(self, done):
        while not done():
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            action(*arguments)

    def pause(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end)

    def tick(self):
        self.seen["late"] += len(self.calls.handle(ev.Tick(), self.now))
        self.at(0.05, self.tick)

    def run(self):
        self.at(0, self.tick)
        self.at(0, self.fault)
        for worker in range(self.random.randint(0, 4)):
            self.join(worker)
        for _ in range(25):
            # A step may make several calls before any backward, and an exception may abandon one.
            forwards = [self.forward() for _ in range(self.random.choice([1, 1, 2]))]
            self.pause(self.random.expovariate(10))
            for sizes, forward in forwards:
                self.backward(sizes, forward)
        return self.seen

    def forward(self):
        samples, least = self.random.choice([64, 64, 64, 5, 1]), self.random.choice([1, 2])
        split = self.sharing.plan(samples, min(least, samples), sorted(self.calls.roster.idle), self.now)
        assert split.own + sum(split.workers.values()) == samples
        assert min([split.own, *split.workers.values()]) >= min(least, samples)
        half = self.half(split.workers, None)
        self.sharing.costs[SERVER].forward.record(split.own, 0.002 * split.own, 0, 0)
        return split.workers, half

    def backward(self, sizes, forward):
        half = self.half(sizes, forward)
        self.seen["lost between"] += len({lease.worker for lease in forward.applied} - half.leases.keys())

    def half(self, sizes, forward):
        began, half = self.now, self.calls.begin(sizes, self.now, after=forward)
        for worker, lease in half.leases.items():
            machine = self.machines[worker]
            assert not machine.busy, "a worker holds one lease"
            assert not forward or forward.leases[worker].id in machine.activations, "backward needs the activations"
            machine.busy, lease.due = True, began + SLACK
            seconds = machine.seconds_a_sample * lease.task.size + (5 if self.random.random() < 0.02 else 0)
            self.at(seconds, self.answer, machine, lease)
        if self.random.random() < 0.03:
            return half
        self.run_until(lambda: not half.awaited)
        assert self.now <= began + SLACK + 0.1, "every half ends"
        for lease in half.applied:
            assert lease.id in self.whole, "only a whole answer counts"
            self.sharing.costs[lease.worker].forward.record(lease.task.size, self.now - began, 0, 0)
        self.seen["applied"] += len(half.applied)
        # The server now computes the rest, so nothing that comes later may count as well.
        self.at(6, self.check_final, {lease: lease.task.state for lease in half.leases.values()})
        return half

    def check_final(self, states):
        assert all(lease.task.state is state for lease, state in states.items()), "each share counts once"

    def answer(self, machine, lease):
        if machine.frozen_until > self.now:
            self.at(machine.frozen_until - self.now + 1e-3, self.answer, machine, lease)
        elif self.machines.get(machine.id) is machine:
            machine.busy = False
            machine.activations.add(lease.id)
            self.calls.handle(ev.Pushed(machine.id, lease.id, 1.0), self.now)
            self.at(self.random.expovariate(30), self.complete, machine, lease)

    def complete(self, machine, lease):
        if self.machines.get(machine.id) is machine:
            self.whole.add(lease.id)
            self.calls.handle(ev.Completed(machine.id, lease.id), self.now)

    def join(self, worker):
        if worker not in self.machines:
            self.machines[worker] = Machine(worker, self.random.choice([0.002, 0.002, 0.02]))
            self.calls.handle(ev.Joined(worker), self.now)

    def tell(self, machine, event):
        if self.machines.get(machine.id) is machine:
            answered = {lease for lease in self.calls.half.awaited if lease.task.state is TaskState.ANSWERED}
            self.seen["taken back"] += len(answered.intersection(self.calls.handle(event, self.now)))

    def fault(self):
        rng = self.random
        self.at(rng.expovariate(2), self.fault)
        worker = rng.randrange(5)
        if not (machine := self.machines.get(worker)):
            self.join(worker)
        elif rng.random() < 0.6:
            self.tell(machine, ev.Lost(worker))
            del self.machines[worker]
            self.at(rng.choice([0.01, 1]), self.join, worker)
        elif machine.frozen_until < self.now:
            machine.frozen_until = self.now + 1.5
            self.at(SILENCE, self.tell, machine, ev.Silent(worker))
            self.at(1.5, self.tell, machine, ev.Heard(worker))


def simulate():
    return sum((Simulation(seed).run() for seed in range(150)), Counter())


def test_each_share_of_each_half_counts_once_through_any_faults():
    seen = simulate()
    assert all(seen[happening] for happening in ("applied", "late", "lost between", "taken back")), seen


@pytest.mark.parametrize(
    ("method", "broken"),
    [
        ("begin", lambda self, sizes, now, after, begin=Calls.begin: begin(self, sizes, now)),
        ("give_up", lambda self, lease: lease),
    ],
)
def test_the_simulation_catches_a_broken_core(monkeypatch, method, broken):
    monkeypatch.setattr(Calls, method, broken)
    monkeypatch.setattr(Simulation, "run_until", bounded(Simulation.run_until))
    with pytest.raises((AssertionError, KeyError)):
        simulate()


def bounded(run_until):
    return lambda self, done: run_until(self, lambda: done() or self.now > 1000)
