"""Drives the real core with a fake clock through seeded schedules of faults.

    python -m tests.core.simulation 10000

The simulation keeps its own books, from the instructions alone, and checks them after every event. Only a bad
sample fails on two machines, so any other halt is the core's mistake, unless no sound machine was left to try.
"""

import heapq
import math
import random
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, chain, count

from paramserver.core import events as ev
from paramserver.core.cutting import Cutting, TurnLoss
from paramserver.core.engine import Engine
from paramserver.core.ledger import Ledger
from paramserver.core.loops import Loops
from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.hogwild import HogwildPolicy
from paramserver.core.policies.local import LocalPolicy
from paramserver.core.policies.sync import SyncPolicy
from paramserver.core.work import Failure, Kind, Rules, Work

POLICIES = {"sync": SyncPolicy, "async": AsyncPolicy, "local": LocalPolicy, "hogwild": HogwildPolicy}
FAULTS = ("join", "join", "kill", "freeze", "cut", "relay", "stuck", "slow", "faulty", "repeat", "save", "restart")
SILENCE, TIMEOUT = 0.6, 4.0


@dataclass(eq=False)
class Machine:
    id: int
    seconds_a_sample: float
    remote: bool
    own_items: int
    connection: int | None = None
    frozen_until: float = 0.0
    stuck_until: float = 0.0
    """Its script does nothing, and its I/O thread goes on."""
    faulty: bool = False
    link: float = 1.0
    """How many times slower than usual."""
    lease: object = None
    uploading: bool = False
    last_message_at: float = 0.0
    answers: list = field(default_factory=list)


class Simulation:
    def __init__(self, seed, mode=None):
        self.random = rng = random.Random(seed)
        self.mode = mode or list(POLICIES)[seed % len(POLICIES)]
        staleness = rng.choice([None, 0, 1, 3]) if self.mode == "async" else None
        self.rules = Rules(1, staleness, rng.randint(1, 6), timeout=TIMEOUT)
        self.loops = [self.random_work() for _ in range(rng.randint(1, 3))]
        self.now, self.agenda, self.ids = 0.0, [], count()
        self.machines, self.seen = [], Counter()
        self.checkpoint = (0, None, 0, [], 0)
        self.calm_at = rng.uniform(1, 12)
        self.bad_sample, self.bad_sample_crashes = rng.choice([None, None, rng.randrange(30)]), rng.random() < 0.5
        self.exchanges = self.mode == "sync" and rng.random() < 0.4
        self.mixes_from = rng.choice([None, None, None, rng.randrange(20)])
        self.done = False

    def random_work(self):
        rng = self.random
        kind = rng.choice([Kind.BATCHES] * 4 + [Kind.ITEMS, Kind.STEPS, Kind.OWN])
        if kind is Kind.BATCHES:
            sizes = [rng.randint(1, 24)] * rng.randint(1, 25) + [rng.randint(1, 5)]
            return Work(kind, sum(sizes), tuple(accumulate(sizes)))
        if kind is Kind.ITEMS:
            return Work(kind, rng.randint(0, 40), limit=rng.choice([None, None, 7]))
        return Work(kind, limit=rng.randint(0, 25) if kind is Kind.STEPS else None)

    def at(self, delay, action, *arguments):
        heapq.heappush(self.agenda, (self.now + delay, next(self.ids), action, arguments))

    def run(self):
        self.start_server()
        for _ in range(self.random.randint(1, 5)):
            self.new_machine()
        self.at(0.1, self.tick)
        self.at(self.random.expovariate(3), self.fault)
        while not self.done:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            assert self.now < self.calm_at + 600, "the run does not finish"
            action(*arguments)
        return self.seen

    # The server

    def start_server(self):
        self.loop, progress, version, applied, self.steps = self.checkpoint
        self.applied, self.accepted, self.whole_pushes = list(applied), [], set()
        self.shares, self.seated, self.alone, self.cutting = [], set(), set(), Cutting()
        self.core = Engine(Loops(POLICIES[self.mode], self.rules, version=version), first_lease=next(self.ids) << 20)
        self.leases, self.partial_pushes, self.cancelled = {}, set(), set()
        self.failed_on = defaultdict(set)
        for machine in self.machines:
            machine.connection = machine.lease = None
            self.at(self.random.uniform(0.1, 1), self.connect, machine)
        self.open_loop(progress)

    def open_loop(self, progress=None):
        self.work = self.loops[self.loop]
        self.ledger = Ledger(self.work, progress)
        self.tell(ev.Opened(self.ledger, self.cutting))
        for machine in self.machines:
            self.get_ready(machine)

    def tick(self):
        self.tell(ev.Tick())
        if self.now >= self.calm_at and all(each.faulty or each.stuck_until == math.inf for each in self.machines):
            self.new_machine()
        self.at(0.1 if self.now < self.calm_at else 0.5, self.tick)

    def tell(self, event):
        finished, instructions = False, self.core.handle(event, self.now)
        for instruction in instructions:
            self.seen[type(instruction).__name__] += 1
            match instruction:
                case ev.Grant(lease):
                    self.grant(lease)
                case ev.AwaitLink(worker):
                    self.send(self.machine(worker), self.random.expovariate(200), ev.LinkFree(worker))
                case ev.Commit(lease, staleness):
                    self.commit(event, lease, staleness)
                case ev.Discard(lease):
                    self.seen["reopened"] += lease in self.partial_pushes and not isinstance(event, ev.Pushed)
                    self.whole_pushes.discard(lease)
                    self.partial_pushes.discard(lease)
                case ev.Update(steps):
                    self.update(steps)
                case ev.Redo():
                    assert not self.partial_pushes
                    self.accepted, self.shares = [], []
                case ev.Finish():
                    finished = True
                case ev.Cancel(lease):
                    self.cancelled.add(lease.id)
                case ev.Dismiss(worker):
                    assert self.machine(worker).faulty
                    self.at(0, self.remove, self.machine(worker))
                case ev.Stuck(_, _, dropped):
                    assert not (dropped and self.work.portable)
                    self.seen["dropped turn"] += dropped
                case ev.Halt():
                    self.halt(instruction)
                    return
        self.check(books=bool(instructions) or not isinstance(event, ev.Tick))
        if finished:
            self.finish_loop()

    def halt(self, halt):
        """The user mends the data or the machine, and starts the server again."""
        blamed = {failure.worker for failure in halt.failures}
        if self.is_bad(halt.task):
            self.seen["bad share"] += 1
            self.bad_sample = None
        else:
            usable = {member.id for member in self.core.roster if not (member.stuck or member.exhausted)}
            assert usable <= blamed and not any(each.crash for each in halt.failures), "a halt with no bad share"
        for machine in self.machines:
            machine.faulty &= machine.id not in blamed
        self.save()
        self.start_server()

    def is_bad(self, task):
        return (
            self.work.portable and self.bad_sample is not None and any(self.bad_sample in turn for turn in task.turns)
        )

    def may_fail(self, machine, task):
        """Whether a fault of this machine could still be told from a bad share."""
        if self.failed_on[task] - {machine.id}:
            return False
        self.failed_on[task].add(machine.id)
        return True

    def commit(self, event, lease, staleness):
        whole = isinstance(event, ev.Completed) or (isinstance(event, ev.Pushed) and event.complete)
        assert whole and event.lease == lease.id, "only a whole push may count"
        self.partial_pushes.discard(lease.id)
        assert lease.id in self.whole_pushes, "this push has counted before, or is from before a restart"
        self.whole_pushes.remove(lease.id)
        loop, version, _ = self.leases[lease.id]
        assert loop == self.loop
        assert staleness == self.version_before - version
        if self.mode in ("sync", "local"):
            assert staleness == 0
        if self.rules.max_staleness is not None:
            assert staleness <= self.rules.max_staleness
        self.shares.append(lease)
        self.accepted += [position for turn in lease.task.turns for position in turn]

    def update(self, steps):
        if self.mode == "sync" and self.work.kind is Kind.BATCHES:
            edges = (0, *self.work.batch_ends)
            assert sorted(self.accepted) == list(range(edges[self.steps], edges[self.steps + 1]))
            if len(self.shares) > 1:
                assert not self.mixes(), "shares that do not add up have been applied"
                assert not self.exchanges or self.alone.isdisjoint(lease.id for lease in self.shares)
                self.seen["exchanged"] += self.exchanges
        self.shares = []
        assert self.accepted and not self.partial_pushes
        self.applied = sorted(self.applied + self.accepted) if self.work.portable else []
        self.accepted, self.steps = [], self.steps + steps

    def mixes(self):
        return self.mixes_from is not None and self.steps >= self.mixes_from

    def check(self, books):
        self.version_before = self.core.scheduler.version
        if self.work.portable and books:
            remaining = chain.from_iterable(self.ledger.state().remaining)
            assert sorted(chain(self.applied, remaining)) == list(range(self.work.size)), "each sample counts once"
        assert self.steps == self.ledger.steps
        roster = self.core.roster
        if self.core.scheduler.policy and not self.core.scheduler.gathering and roster.idle:
            under_way = self.partial_pushes or any(member.lease for member in roster)
            disputed = any(len(task.failures) > 1 for task in self.ledger.outstanding)
            assert under_way or disputed, "there is work, a worker for it, and nothing under way"

    def finish_loop(self):
        assert not self.accepted
        if self.work.kind is Kind.BATCHES:
            assert self.steps == len(self.work.batch_ends)
        if self.work.kind is Kind.STEPS:
            assert self.steps == self.work.limit
        if self.work.limit is not None:
            assert self.steps <= self.work.limit
        elif self.work.portable:
            assert len(self.applied) == self.work.size
        self.done = self.loop + 1 == len(self.loops)
        if not self.done:
            self.loop, self.applied, self.steps = self.loop + 1, [], 0
            self.open_loop()

    def save(self):
        self.checkpoint = (self.loop, self.ledger.state(), self.core.scheduler.version, list(self.applied), self.steps)

    # The workers

    def new_machine(self):
        rng = self.random
        speed = rng.choice([0.002, 0.005, 0.005, 0.02, 0.2])
        self.machines.append(Machine(next(self.ids), speed, rng.random() < 0.7, 0))
        self.at(rng.uniform(0, 0.3), self.connect, self.machines[-1])

    def connect(self, machine):
        if machine in self.machines and machine.connection is None and machine.frozen_until <= self.now:
            machine.connection = next(self.ids)
            self.tell(ev.Joined(machine.id, machine.remote))
            self.get_ready(machine)

    def get_ready(self, machine):
        machine.own_items = self.random.randint(0, 8)
        self.send(machine, self.random.expovariate(20), ev.AtLoop(machine.id, self.random.randint(0, 3)), self.loop)

    def send(self, machine, delay, event, loop=None):
        """One connection keeps its order. Between connections, anything goes."""
        machine.last_message_at = max(machine.last_message_at, self.now + delay + self.random.expovariate(200))
        self.at(machine.last_message_at - self.now, self.deliver, machine, machine.connection, event, loop)

    def deliver(self, machine, connection, event, loop):
        if connection is None or connection != machine.connection or loop not in (None, self.loop):
            return
        if machine.frozen_until > self.now:
            self.at(machine.frozen_until - self.now + 1e-3, self.deliver, machine, connection, event, loop)
            return
        if machine.stuck_until > self.now and self.needs_script(machine, event):
            if machine.stuck_until < math.inf:
                self.at(machine.stuck_until - self.now + 1e-3, self.deliver, machine, connection, event, loop)
            return
        if not (event := self.outcome(machine, event)):
            return
        if isinstance(event, ev.Pushed):
            self.whole_pushes.add(event.lease)
            machine.answers.append(event)
            if not event.complete:
                self.partial_pushes.add(event.lease)
        self.tell(event)

    def needs_script(self, machine, event):
        return not (
            isinstance(event, ev.Delivered | ev.LinkFree)
            or (isinstance(event, ev.Completed) and event.lease in self.partial_pushes)
            or (isinstance(event, ev.Pushed) and machine.uploading)
        )

    def outcome(self, machine, event):
        """What a message has become by the time that it is sent."""
        if isinstance(event, ev.Uploading):
            lease = machine.lease
            machine.uploading = bool(lease) and lease.id not in self.cancelled and not self.is_bad(lease.task)
            return event if machine.uploading else None
        if isinstance(event, ev.HandedBack):
            machine.lease = None
        if not isinstance(event, ev.Pushed | ev.Completed):
            return event
        task = self.leases[event.lease][2]
        if isinstance(event, ev.Pushed):
            if self.is_bad(task) and self.bad_sample_crashes:
                return self.remove(machine, Failure(machine.id, "crashed", crash=True))
            pushing, machine.uploading, machine.lease = machine.uploading, False, None
            if event.lease in self.cancelled and not pushing:
                self.seen["handed back"] += 1
                done = self.random.choice([0, task.size])
                return ev.HandedBack(machine.id, event.lease, False, event.busy, done, event.transfer)
        elif event.lease not in self.partial_pushes:
            return event
        unlucky = machine.faulty or (self.now < self.calm_at and self.random.random() < 0.01)
        if self.is_bad(task) or (unlucky and self.may_fail(machine, task)):
            return ev.Rejected(machine.id, event.lease, "NaN")
        return event

    def machine(self, worker):
        return next(machine for machine in self.machines if machine.id == worker)

    def grant(self, lease):
        assert lease.id not in self.leases
        self.leases[lease.id] = (self.loop, self.core.scheduler.version, lease.task)
        self.seen["duplicate"] += len(lease.task.leases) > 1
        machine = self.machine(lease.worker)
        rng, worker = self.random, machine.id
        machine.lease, machine.uploading = lease, False
        download = machine.link * rng.expovariate(100) if machine.remote else 0
        self.send(machine, download, ev.Delivered(worker, lease.id))
        self.send(machine, download, ev.Began(worker, lease.id))
        if self.exchanges and lease.task.round:
            self.send(machine, download, ev.Exchanged(worker))
            # A second worker on a share is not in its exchanges.
            self.alone |= {lease.id} if lease.task in self.seated else set()
            self.seated.add(lease.task)
        stormy = self.now < self.calm_at
        busy = machine.seconds_a_sample * lease.task.size + (rng.uniform(1, 4) if stormy and rng.random() < 0.03 else 0)
        if self.work.kind is Kind.OWN and machine.own_items <= 0:
            self.send(machine, download, ev.HandedBack(worker, lease.id, exhausted=True))
        elif stormy and rng.random() < 0.02:
            self.send(machine, download + busy / 2, ev.HandedBack(worker, lease.id))
        else:
            machine.own_items -= len(lease.task.turns)
            if machine.remote:
                self.send(machine, download + busy, ev.Uploading(worker, lease.id))
            chained = POLICIES[self.mode].rounds and rng.random() < 0.4
            weight = rng.choice([0, 1, 1, 1]) if not self.exchanges or rng.random() < 0.1 else 1
            followed = [TurnLoss(lease.task.size, weight, (), "it mixes" if self.mixes() else None)]
            push = ev.Pushed(worker, lease.id, weight, busy, download, complete=not chained, followed=followed)
            self.send(machine, 2 * download + busy, push)
            if chained:
                self.send(machine, 2 * download + busy + rng.expovariate(20), ev.Completed(worker, lease.id))

    # The faults

    def fault(self):
        rng = self.random
        if self.now >= self.calm_at:
            return
        self.at(rng.expovariate(3), self.fault)
        kind = rng.choice(FAULTS)
        machine = rng.choice(self.machines) if self.machines else None
        self.seen[kind] += 1
        if kind == "join" and len(self.machines) < 8:
            self.new_machine()
        elif kind == "save":
            self.save()
        elif kind == "restart":
            self.start_server()
        elif kind == "relay":
            for each in self.machines[: rng.randint(2, 4)]:
                self.cut(each, rng.uniform(1, 3))
        elif not machine or machine.connection is None:
            pass
        elif kind == "kill" and (not machine.lease or self.may_fail(machine, machine.lease.task)):
            self.remove(machine, Failure(machine.id, "killed", crash=True))
        elif kind == "cut":
            self.cut(machine, rng.uniform(0, 1))
        elif kind == "stuck":
            machine.stuck_until = max(machine.stuck_until, self.now + rng.choice([2, 30, math.inf]))
        elif kind == "slow":
            machine.link = rng.choice([1, 20, 100])
        elif kind == "faulty" and not any(each.faulty for each in self.machines):
            machine.faulty = True
        elif kind == "freeze" and machine.frozen_until < self.now:
            self.freeze(machine, rng.choice([0.3, 1, 3, 6]))
        elif kind == "repeat" and machine.answers:
            self.tell(rng.choice(machine.answers))

    def cut(self, machine, seconds):
        if machine.frozen_until <= self.now:
            self.lose(machine, machine.connection, Failure(machine.id, "cut", crash=True))
            self.at(seconds, self.connect, machine)

    def remove(self, machine, failure=None):
        if machine in self.machines:
            self.machines.remove(machine)
            self.lose(machine, machine.connection, failure)

    def lose(self, machine, connection, failure=None):
        if connection is not None and machine.connection == connection:
            machine.connection, machine.lease, machine.last_message_at = None, None, self.now
            self.tell(ev.Lost(machine.id, failure))

    def freeze(self, machine, seconds):
        machine.frozen_until = self.now + seconds
        connection = machine.connection

        def notice(event):
            if connection is not None and machine.connection == connection:
                self.tell(event)

        if seconds > SILENCE:
            self.at(SILENCE, notice, ev.Silent(machine.id))
            self.at(seconds, notice, ev.Heard(machine.id))
        if seconds > TIMEOUT:
            self.at(TIMEOUT, self.lose, machine, connection)
        self.at(seconds + 0.01, self.connect, machine)


def simulate(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed).run()
        except BaseException as error:
            error.add_note(f"in the schedule with seed {seed}")
            raise
    return seen


if __name__ == "__main__":
    schedules = int(sys.argv[1])
    print(f"{schedules} schedules passed:", dict(simulate(range(schedules))))
