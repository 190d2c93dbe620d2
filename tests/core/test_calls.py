"""Parallel calls through seeded schedules of faults, with a fake clock.

The simulation keeps its own books of which connection holds which activations, and of what reached the result.
"""

import heapq
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

import pytest

from paramserver.core import events as ev
from paramserver.core.calls import Calls, CallTask
from paramserver.core.cost import Timing
from paramserver.core.deadlines import LATENESS_SLACK
from paramserver.core.engine import Engine
from paramserver.core.planner import Demand, Planner, Route
from paramserver.core.work import SERVER, Rules, TaskState

SILENCE, LONGEST = 0.6, 30.0


@dataclass(eq=False)
class Machine:
    """One connection. A worker that comes back has the same id, and nothing else."""

    id: int
    seconds_a_sample: float
    given: set = field(default_factory=set)
    free_at: float = 0.0
    frozen_until: float = 0.0


class Simulation:
    def __init__(self, seed):
        self.random, self.now, self.agenda, self.order = random.Random(seed), 0.0, [], count()
        self.engine, self.planner = Engine(Calls(Rules(even=seed % 3 == 0))), Planner(2, server=True)
        self.machines, self.seen, self.whole, self.settled = {}, Counter(), set(), {}

    def handle(self, event):
        for instruction in self.engine.handle(event, self.now):
            if isinstance(instruction, ev.Grant):
                self.grant(instruction.lease)
            elif isinstance(instruction, ev.Commit | ev.TakeOver):
                applied = isinstance(instruction, ev.Commit)
                task = instruction.lease.task if applied else instruction.task
                assert task not in self.settled, "each share counts once"
                assert not applied or instruction.lease.id in self.whole, "only a whole answer counts"
                self.settled[task] = applied
                self.seen["applied" if applied else f"taken over at {type(event).__name__}"] += 1
                self.seen["taken back"] += not applied and not task.leases and isinstance(event, ev.Lost | ev.Silent)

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
        self.handle(ev.Tick())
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
            for plan, forward in forwards:
                self.phase(plan, forward)
            if self.random.random() < 0.3:
                self.accumulate(self.random.randint(2, 5))
        return self.seen

    def accumulate(self, calls):
        """Nobody waits for these backwards, and then each worker pushes their sum."""
        held = defaultdict(list)
        for _ in range(calls):
            plan, forward = self.forward()
            for worker, task in forward.items():
                how = {"planned": (self.planner, plan), "phase": 1, "background": 0.002 * task.size}
                held[worker].append(CallTask(task.turns, worker=worker, after=task, **how))
            self.handle(ev.Offered([held[worker][-1] for worker in forward]))
            self.pause(0.002 * plan.shares[SERVER])
        pushes = [CallTask((range(1),), worker=w, after=tasks[-1], phase=1, earlier=0.3) for w, tasks in held.items()]
        began = self.now
        self.handle(ev.Offered(pushes))
        self.handle(ev.Awaited(pushes, 0.0))
        self.run_until(lambda: self.now > began + LONGEST or all(task in self.settled for task in pushes))
        assert self.now <= began + LONGEST, "every push ends"
        for push in pushes:
            self.seen["sum pushed" if self.settled[push] else "sum replayed"] += 1

    def forward(self):
        samples, least = self.random.choice([64, 64, 64, 5, 2]), self.random.choice([1, 2])
        calls, demand = self.engine.scheduler, Demand(samples, least)
        usable = [worker for worker in sorted(self.machines) if calls.usable(worker, self.now)]
        if calls.rules.even:
            plan = self.planner.even(demand, usable)
        else:
            plan = self.planner.plan(demand, dict.fromkeys(usable, Route()), self.now)
        assert sum(plan.shares.values()) == samples and min(plan.shares.values()) >= least
        own = 0.002 * plan.shares[SERVER]
        self.planner.finished(plan, 2 * own, [own, own] if plan.workers else ())
        return plan, self.phase(plan, None)

    def phase(self, plan, forward):
        how = {"planned": (self.planner, plan), "phase": int(forward is not None)}
        tasks = {
            worker: CallTask((range(size),), worker=worker, after=forward and forward[worker], **how)
            for worker, size in plan.workers.items()
        }
        began, every = self.now, list(tasks.values())
        self.handle(ev.Offered(every))
        if self.random.random() < 0.03:
            self.handle(ev.Withdrawn(every))
        else:
            self.handle(ev.Awaited(every, 0.002 * plan.shares[SERVER]))
        self.run_until(lambda: self.now > began + LONGEST or all(task in self.settled for task in every))
        assert self.now <= began + LONGEST, "every phase ends"
        assert all((task.state is TaskState.APPLIED) == self.settled[task] for task in every)
        return tasks

    def grant(self, lease):
        machine, task = self.machines[lease.worker], lease.task
        assert not task.after or task.after in machine.given, "backward needs the activations"
        machine.given.add(task)
        self.seen["queued"] += machine.free_at > self.now
        seconds = machine.seconds_a_sample * task.size + (25 if self.random.random() < 0.02 else 0)
        machine.free_at = max(machine.free_at, self.now) + seconds
        self.at(machine.free_at - self.now, self.answer, machine, lease, seconds)

    def answer(self, machine, lease, seconds):
        if machine.frozen_until > self.now:
            self.at(machine.frozen_until - self.now + 1e-3, self.answer, machine, lease, seconds)
        elif self.machines.get(machine.id) is machine:
            self.handle(ev.Pushed(machine.id, lease.id, 1.0, seconds, complete=False))
            self.at(self.random.expovariate(30), self.complete, machine, lease)

    def complete(self, machine, lease):
        self.whole.add(lease.id)
        self.tell(machine, ev.Completed(machine.id, lease.id))

    def join(self, worker):
        if worker not in self.machines:
            self.machines[worker] = Machine(worker, self.random.choice([0.002, 0.002, 0.02]))
            self.handle(ev.Joined(worker))

    def tell(self, machine, event):
        if self.machines.get(machine.id) is machine:
            self.handle(event)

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
    return sum((Simulation(seed).run() for seed in range(80)), Counter())


def test_each_share_of_each_phase_counts_once_through_any_faults():
    seen = simulate()
    happenings = ["applied", "queued", "taken back", "sum pushed", "sum replayed"]
    happenings += [f"taken over at {each}" for each in ("Tick", "Offered", "Lost")]
    assert all(seen[happening] for happening in happenings), seen


@pytest.mark.parametrize(
    ("method", "broken"),
    [
        ("assign", lambda self, now, settled, assign=Calls.assign: assign(forgetful(self), now, settled=settled)),
        ("abandon", lambda self, task: self.out.append(ev.TakeOver(task))),
    ],
)
def test_the_simulation_catches_a_broken_core(monkeypatch, method, broken):
    monkeypatch.setattr(Calls, method, broken)
    with pytest.raises(AssertionError):
        simulate()


def forgetful(calls):
    """It takes a worker that has come back for the one that went."""
    for task in list(calls._holders):
        calls._holders[task] = calls.roster.members.get(task.worker)
    return calls


class Exchanging:
    """One call of 64 samples, which takes the server 1 s alone. Its workers take so many times as long for a sample."""

    def __init__(self, *slowness, even=False, trial=False, phases=2):
        self.engine, self.planner = Engine(Calls(Rules(even=even))), Planner(phases, server=True)
        demand, workers = Demand(64, 1), range(len(slowness))
        for _ in range(2):
            self.planner.finished(self.planner.even(demand, []), 1.0)
        for machine, times in [(SERVER, 1), *enumerate(slowness)]:
            for phase in range(phases):
                self.planner.timed(machine, phase, Timing(32, *[times / 2 / phases] * 2))
        self.plan = self.planner.even(demand, workers)
        self.plan.trials = list(workers) * trial
        self.tasks = [
            CallTask((range(size),), worker=worker, planned=(self.planner, self.plan))
            for worker, size in self.plan.workers.items()
        ]
        for worker in workers:
            self.at(0.0, ev.Joined(worker))
        self.leases = [grant.lease for grant in self.at(0.0, ev.Offered(self.tasks))]

    def at(self, now, event):
        return self.engine.handle(event, now)

    def taken_over(self, now):
        return [each.task.worker for each in self.at(now, ev.Tick()) if isinstance(each, ev.TakeOver)]

    def answer(self, now, worker, busy):
        return self.at(now, ev.Pushed(worker, self.leases[worker].id, 1.0, busy))


@pytest.mark.parametrize("trial", [False, True])
def test_at_an_exchange_a_worker_is_waited_for_as_long_as_the_whole_call_would_take(trial):
    call = Exchanging(1, trial=trial)
    call.at(0.1, ev.Awaited(call.tasks, 0.1, exchanging=True))
    assert call.taken_over(0.1 + 1 + LATENESS_SLACK - 0.01) == []
    assert call.taken_over(0.1 + 1 + LATENESS_SLACK + 0.01) == [0]


def test_after_an_exchange_a_worker_is_neither_late_nor_stuck_however_long_the_server_takes():
    call = Exchanging(1)
    call.at(0.1, ev.Awaited(call.tasks, 0.1, exchanging=True))
    call.at(0.2, ev.Resumed(call.tasks))
    assert call.at(1000, ev.Tick()) == []
    call.at(1000, ev.Awaited(call.tasks, 999.9, 0.1, exchanging=True))
    assert call.taken_over(1000.5) == []
    assert [type(each) for each in call.answer(1000.6, 0, 0.25)] == [ev.Commit]


def test_the_waits_at_many_exchanges_add_up():
    call, now, waited = Exchanging(1), 0.0, 0.0
    for _ in range(20):
        now += 0.01
        call.at(now, ev.Awaited(call.tasks, now - waited, waited, exchanging=True))
        now, waited = now + 0.2, waited + 0.2
        if call.taken_over(now):
            break
        call.at(now, ev.Resumed(call.tasks))
    assert waited == pytest.approx(1.4)


def test_a_worker_that_was_given_up_stays_late_and_its_answer_shows_only_its_speed():
    call = Exchanging(1)
    call.at(0.1, ev.Awaited(call.tasks, 0.1, exchanging=True))
    assert call.taken_over(2) == [0]
    call.at(2, ev.Resumed(call.tasks))
    assert not call.engine.scheduler.usable(0, 2)
    assert [type(each) for each in call.answer(5, 0, 5.0)] == [ev.Discard]
    assert call.planner.record(0).on_trial and call.planner.record(0).costs[0].timings[-1].busy == 5.0


@pytest.mark.parametrize("fault", [ev.Lost, ev.Silent])
def test_a_lost_or_silent_worker_ends_the_wait_at_once(fault):
    call = Exchanging(1, 1)
    call.at(0.1, ev.Awaited(call.tasks, 0.1, exchanging=True))
    assert [each.task.worker for each in call.at(0.2, fault(1))] == [1]
    assert call.at(0.2, ev.Resumed(call.tasks)) == []
    assert call.at(0.2, ev.Awaited(call.tasks, 0.1, 0.1, exchanging=True)) == []


def test_a_quick_worker_is_not_late_while_a_slow_one_is_in_time():
    call = Exchanging(1, 200, even=True)
    call.at(0.1, ev.Awaited(call.tasks, 0.1, exchanging=True))
    assert call.taken_over(30) == []
    assert call.taken_over(100) == [0, 1]


def test_the_time_that_a_worker_was_held_for_another_is_not_held_against_it():
    call = Exchanging(1, 1)
    call.at(0.1, ev.Awaited(call.tasks, 0.1, exchanging=True))
    assert call.taken_over(2) == [0, 1]
    call.tasks[0].held = 1.9
    call.answer(2.2, 0, 0.25), call.answer(2.2, 1, 2.2)
    assert [call.planner.record(worker).on_trial for worker in (0, 1)] == [False, True]
    assert call.planner.record(0).costs[0].timings[-1].delay == pytest.approx(0.05)


@pytest.mark.parametrize(("phases", "waited", "late"), [(2, 0.05, []), (1, 0.05, [0]), (2, 0.0, [0])])
def test_after_the_last_exchange_a_trial_is_taken_over_only_if_that_spoils_no_backward(phases, waited, late):
    call = Exchanging(1, trial=True, phases=phases)
    call.at(0.3, ev.Awaited(call.tasks, 0.25, waited))
    assert call.taken_over(1.0) == late
