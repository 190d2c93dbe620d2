"""A world for the planner that is not its own model, with the real engine and a fake clock.

    python -m tests.core.world 20

Work grows faster than the tokens. Speeds swing and drift. Transfers hide only in part, and slow the processors at both
ends. Cutting, sending and checking take the server time that no share's timing shows. Shares that exchange go in
lockstep, so each stretch between two exchanges takes as long as its slowest machine.
"""

import heapq
import math
import random
import sys
from collections import deque
from dataclasses import dataclass, replace
from itertools import count

from paramserver.core import events as ev
from paramserver.core.calls import Calls, CallTask
from paramserver.core.engine import Engine
from paramserver.core.planner import Demand, Planner, Route
from paramserver.core.work import SERVER, Rules

GBIT = 125e6
CHANCES = list(map(random.Random.random, [random.Random(0)] * 100_003))


@dataclass(frozen=True)
class World:
    slowness: tuple = (1,)
    """Of each worker, against the server."""
    samples: int = 64
    seconds: float = 0.6
    """For a usual batch on the server alone."""
    fixed: float = 0.03
    """The part of that which every share pays."""
    model: float = 1e6
    rate: float = GBIT
    delay: float = 0.0003
    swing: float = 0.3
    drift: float = 1
    crowding: float = 1
    """How much slower everything computes while any worker does, as on the server's own cores."""
    pauses: bool = False
    evaluates: bool = False
    accumulation: int = 1
    shapes: bool = False
    dips: bool = False
    erratic: bool = False
    """The last worker is 1 to 6 times as slow, for some seconds at a time."""
    spells: bool = False
    """Every machine is half as slow again for some calls at a time, as beside another program."""
    exchanges: int = 0
    """In each phase. A worker that is late then costs the whole call again."""
    calls: int = 600


WORLDS = {
    "equal": World(),
    "four": World((1, 1, 1)),
    "eight, small batch": World((1,) * 7, samples=32, seconds=2),
    "batch of eight": World(samples=8, seconds=1),
    "quicker worker": World((0.3,)),
    "drift": World((1, 1), drift=2),
    "fixed cost": World((1, 2), fixed=0.4),
    "all fixed cost": World((1, 1), fixed=0.97, seconds=0.01, calls=600),
    "shared cores": World(crowding=2.1),
    "pauses": World(pauses=True),
    "evaluation": World(evaluates=True, model=4e6, rate=GBIT / 5),
    "accumulation": World(accumulation=4, model=20e6, seconds=0.6, rate=GBIT / 2),
    "shapes": World((1, 1.5), shapes=True),
    "dips": World(dips=True),
    "wi-fi": World((1, 1), rate=GBIT / 8, delay=0.01),
    "heavy model": World(model=30e6, seconds=1),
    "too heavy": World(model=90e6),
    "slow link": World(model=40e6, rate=GBIT / 8),
    "crowded link": World((1,) * 5, model=20e6, seconds=1),
    "spells": World(spells=True, swing=0.05),
    "erratic": World((1, 1), erratic=True),
    **{f"{times} times slower": World((times,)) for times in (2, 5, 10, 30, 100)},
    **{f"a third, {times} times slower": World((1, times)) for times in (4, 20, 60)},
    "everything": World((1, 3, 40), drift=2, pauses=True, evaluates=True, accumulation=2, shapes=True, delay=0.005),
}
WORLDS |= {
    f"exchanges, {name}": replace(world, exchanges=20)
    for name, world in {
        "equal": World(),
        "three": World((1, 1)),
        "fixed cost": World((1, 2), fixed=0.3),
        "wi-fi": World((1, 1), rate=GBIT / 8, delay=0.01),
        "wi-fi, long calls": World((1, 1), rate=GBIT / 8, delay=0.01, seconds=6),
        "far away": World(delay=0.05),
        "5 times slower": World((5,)),
        "100 times slower": World((100,)),
        "a third, 60 times slower": World((1, 60)),
        "dips": World(dips=True),
        "erratic": World((1, 1), erratic=True),
        "evaluation": World(evaluates=True, model=4e6, rate=GBIT / 5),
    }.items()
}

QUIET = 0.02
"""Seconds of waiting at an exchange that the server does not tell the engine of."""


@dataclass
class Stride:
    """One machine's way through the exchanges of a phase."""

    machine: int
    stretches: list
    """The seconds of computing before each exchange, and after the last."""
    at: float
    task: CallTask | None = None
    began: float = 0.0
    wire: float = 0.0
    grant: ev.Grant | None = None
    size: float = 0.0


class Run:
    """With `parts`, shares are those parts of every batch, and every worker is waited for."""

    def __init__(self, world, seed, parts=None):
        self.world, self.seed, self.parts = world, seed, parts
        self.engine = Engine(Calls(Rules()))
        self.planners = {phases: Planner(phases, server=True) for phases in (1, 2)}
        self.workers = range(len(world.slowness))
        self.now = self.in_calls = 0.0
        self.agenda, self.order = [], count()
        self.version, self.held, self.free_at = 0, {}, dict.fromkeys(self.workers, 0.0)
        self.rates = {worker: deque([world.rate], maxlen=4) for worker in self.workers}
        self.checked, self.used = dict.fromkeys(self.planners, 0), []
        for worker in self.workers:
            self.tell(ev.Joined(worker))

    def tell(self, event):
        return self.engine.handle(event, self.now)

    def chance(self, *key):
        """From 0 to 1, and the same for every way of sharing out the run."""
        return CHANCES[hash((self.seed, *key)) % len(CHANCES)]

    def computing(self, machine, samples, phase):
        world = self.world
        slowness = 1 if machine == SERVER else world.slowness[machine]
        slowness *= world.drift ** (math.sin(self.call / 40 + 2 * machine + self.seed) / 2)
        slowness *= 1 + world.swing * (2 * self.chance(machine + 2, self.call, phase) - 1)
        if world.erratic and machine == self.workers[-1]:
            slowness *= 1 + 5 * self.chance(self.call // 8)
        if world.spells and self.chance(machine + 2, (self.call + 5 * machine) // 10) < 0.4:
            slowness *= 1.5
        work = world.fixed + (1 - world.fixed) * samples / world.samples * self.length**1.2
        return world.seconds * (1 + phase) / 3 * slowness * work

    def dipping(self, at):
        return self.world.dips and 30 <= at % 60 < 32

    def transfer(self, size, at, sharing):
        seconds = size * sharing / self.world.rate
        if size and (self.dipping(at) or self.dipping(at + seconds)):
            return min(size / 250e3, 32 - at % 60 + seconds)
        return seconds

    def lease(self, task, phase, sharing, crowding):
        """Its answer goes on the agenda. Returns the bytes that it moves."""
        world, worker = self.world, task.worker
        size = world.model * (phase or self.held.get(worker) != self.version)
        self.held[worker] = self.version
        task.wire = size * sharing / max(self.rates[worker])
        began = max(self.now, self.free_at[worker])
        busy = self.computing(worker, task.size, phase) * crowding + size * 1.5e-9 if task.size else 0.0
        wire = self.transfer(size, began + busy * phase / 2, sharing)
        delay = world.delay * (2 - math.log(self.chance(worker, self.call, phase, 1)))
        self.free_at[worker] = began + delay + max(busy, wire) + 0.25 * min(busy, wire)
        rate = size * sharing / wire if size and not phase else None
        for grant in self.tell(ev.Offered([task])):
            if isinstance(grant, ev.Grant):
                push = ev.Pushed(worker, grant.lease.id, 1.0, busy)
                heapq.heappush(self.agenda, (self.free_at[worker], next(self.order), push, rate))
        return size

    def advance(self, until):
        while self.agenda and self.agenda[0][0] <= until:
            at, _, push, rate = heapq.heappop(self.agenda)
            self.now = max(self.now, at)
            if rate:
                rates = self.rates[push.worker]
                self.rates[push.worker] = deque([rate] if rate < min(rates) / 10 else [*rates, rate], maxlen=4)
            self.tell(push)
        self.now = max(self.now, until)

    def plan(self, planner, phases):
        world = self.world
        demand = Demand(world.samples, 1, 100 * self.length, 1 / world.accumulation if phases == 2 else 0.2, world.rate)
        if self.parts:
            shares = dict(zip(self.workers, self.parts, strict=True))
            plan = planner.even(demand, [])
            plan.shares = {SERVER: world.samples - sum(self.parts)} | {w: size for w, size in shares.items() if size}
            return plan
        usable = [worker for worker in self.workers if self.engine.scheduler.usable(worker, self.now)]
        routes = {worker: Route(max(self.rates[worker]), world.model, world.model * (phases - 1)) for worker in usable}
        return planner.plan(demand, routes, self.now)

    def one_call(self, phases):
        world, planner = self.world, self.planners[phases]
        plan = self.plan(planner, phases)
        for worker in plan.probes:
            self.lease(CallTask((), worker=worker), 0, 1, 1)
        if plan.workers:
            self.used.append((self.now, plan))
            self.checked[phases] += 1
            if self.checked[phases].bit_count() == 1 and self.checked[phases] <= 256:
                check = 2 * sum(self.computing(SERVER, 5, phase) for phase in range(phases))
                planner.charge(plan.workers, check)
                self.advance(self.now + check)
                self.in_calls += check
        if world.exchanges and plan.workers:
            return self.exchanging_call(planner, plan)
        began, own, earlier, taken_over = self.now, [], {}, False
        crowding = world.crowding if plan.workers else 1
        for phase in range(phases):
            self.advance(self.now + bool(plan.workers) * (0.001 + 0.0003 * len(plan.workers)))
            tasks = [
                CallTask((range(size),), worker=worker, after=earlier.get(worker), planned=(planner, plan), phase=phase)
                for worker, size in plan.workers.items()
                if not phase or earlier[worker].state.name == "APPLIED"
            ]
            moved = sum(self.lease(task, phase, len(tasks), crowding) for task in tasks)
            own.append(self.computing(SERVER, plan.shares[SERVER], phase) * crowding)
            own[-1] += min(moved * 1.5e-9, 0.2 * own[-1])
            self.advance(self.now + own[-1])
            self.wait(tasks, own[-1])
            earlier |= {task.worker: task for task in tasks}
            for task in (task for task in earlier.values() if task.state.name != "APPLIED"):
                taken_over = True
                self.advance(self.now + sum(self.computing(SERVER, task.size, each) for each in range(phase + 1)))
        planner.finished(plan, self.now - began, own if plan.workers else (), taken_over=taken_over)
        self.in_calls += self.now - began

    def exchanging_call(self, planner, plan):
        began, own, earlier, phases = self.now, [], {}, planner.phases
        whole = [self.computing(SERVER, self.world.samples, phase) for phase in range(phases)]
        for phase in range(phases):
            self.advance(self.now + 0.001 + 0.0003 * len(plan.workers))
            tasks = [
                CallTask((range(size),), worker=worker, after=earlier.get(worker), planned=(planner, plan), phase=phase)
                for worker, size in plan.workers.items()
            ]
            seconds = self.in_lockstep(tasks, plan.shares[SERVER], phase)
            earlier, own = {task.worker: task for task in tasks}, own + [seconds] * (seconds is not None)
            if late := [task for task in tasks if task.state.name != "APPLIED"]:
                break
        if not own:
            # A call that falls back times neither way.
            planner.broke_off(plan, self.now - began)
            self.advance(self.now + sum(whole))
        else:
            # After forward's last exchange a share can be computed alone, but its backward cannot.
            again = sum(self.computing(SERVER, task.size, 0) for task in late if not task.phase)
            self.advance(self.now + again + sum(whole) * (bool(late) and phases == 2))
            planner.finished(plan, self.now - began, own, taken_over=bool(late))
        self.in_calls += self.now - began

    def stride(self, machine, samples, phase, at, more=0.0):
        count = self.world.exchanges + 1
        mean = (self.computing(machine, samples, phase) + more) / count
        swings = [
            1 + self.world.swing * (2 * self.chance(machine + 2, self.call, phase, n, 2) - 1) for n in range(count)
        ]
        return Stride(machine, [mean * swing for swing in swings], at)

    def workers_stride(self, task, sharing):
        world, worker = self.world, task.worker
        size = world.model * (task.phase or self.held.get(worker) != self.version)
        self.held[worker], task.wire = self.version, size * sharing / max(self.rates[worker])
        began = max(self.now, self.free_at[worker]) + self.one_way(worker, self.now, task.phase, -1)
        each = self.stride(worker, task.size, task.phase, began, size * 1.5e-9)
        each.task, each.began, each.size, each.wire = task, began, size, self.transfer(size, began, sharing)
        each.grant = next((grant for grant in self.tell(ev.Offered([task])) if isinstance(grant, ev.Grant)), None)
        return each

    def one_way(self, machine, at, *key):
        """In a dip a small message waits behind the weights or the gradients."""
        if machine == SERVER:
            return 0.0
        return self.world.delay * (1 - math.log(self.chance(machine, self.call, *key)) / 2) + 0.1 * self.dipping(at)

    def in_lockstep(self, tasks, samples, phase):
        """The seconds of the server's share, or None if the exchanges broke off."""
        count, began, waited = self.world.exchanges, self.now, 0.0
        workers = [self.workers_stride(task, len(tasks)) for task in tasks]
        server = self.stride(SERVER, samples, phase, began, sum(each.size for each in workers) * 1.5e-9)
        everyone, broken = [server, *workers], False
        for number in range(count):
            for each in everyone:
                # Forward reads the weights as they come.
                each.at += each.stretches[number]
                each.at = max(each.at, each.began + each.wire * (number + 1) / count * (not phase))
            if broken:
                continue
            arrivals = [each.at + self.one_way(each.machine, each.at, phase, number, 3) for each in everyone]
            self.advance(server.at)
            broken = not self.meet(tasks, max(arrivals), server.at - began - waited, waited)
            waited += self.now - server.at
            for place, each in enumerate(everyone):
                let_go = min(self.now, max(arrivals[:place] + arrivals[place + 1 :]))
                each.at = max(each.at, let_go + self.one_way(each.machine, let_go, phase, number, 4))
                if each.task:
                    each.task.held += max(0.0, let_go - arrivals[place])
        for each in workers:
            self.answer(each, len(tasks))
        if broken:
            self.tell(ev.Withdrawn(tasks))
            return None
        self.advance(server.at + server.stretches[-1])
        self.wait(tasks, own := self.now - began - waited, waited)
        return own

    def meet(self, tasks, until, own, waited):
        """Whether the server waits that long."""
        if self.parts or until <= self.now + QUIET:
            self.advance(until)
            return True
        self.advance(self.now + QUIET)
        self.tell(ev.Awaited(tasks, own, waited, exchanging=True))
        while self.now < until and not any(task.closed for task in tasks):
            self.advance(min(until, self.now + 0.05))
            self.tell(ev.Tick())
        self.tell(ev.Resumed(tasks))
        return not any(task.closed for task in tasks)

    def answer(self, each, sharing):
        task, busy = each.task, sum(each.stretches)
        end = max(each.at + each.stretches[-1], each.began + each.wire) + 0.25 * min(busy, each.wire) * task.phase
        self.free_at[task.worker] = end = end + self.one_way(task.worker, end, task.phase, -2)
        rate = each.size * sharing / each.wire if each.size and not task.phase else None
        if each.grant:
            push = ev.Pushed(task.worker, each.grant.lease.id, 1.0, busy)
            heapq.heappush(self.agenda, (end, next(self.order), push, rate))

    def wait(self, tasks, own, waited=0.0):
        if not self.parts:
            self.tell(ev.Awaited(tasks, own, waited))
        while open_tasks := [task for task in tasks if not task.closed]:
            dues = [lease.due + 1e-4 for task in open_tasks for lease in task.leases if lease.due]
            self.advance(min([self.agenda[0][0], *dues]))
            self.tell(ev.Tick())

    def seconds(self):
        """Inside calls and their checks, which is all that sharing them out can change."""
        world = self.world
        for self.call in range(world.calls):
            self.length = [0.3, 0.6, 1, 1, 1.4, 2][int(6 * self.chance(self.call, 7))] if world.shapes else 1
            self.one_call(1 if world.evaluates and self.call % 25 >= 20 else 2)
            self.version += (self.call + 1) % world.accumulation == 0 and not (world.evaluates and self.call % 25 >= 20)
            pause = world.pauses and self.chance(self.call, 9) < 0.25
            self.advance(self.now + (8 if pause else 0.02) * world.seconds)
        return self.in_calls


def best_fixed_seconds(world, seed):
    """Moves samples while that helps, from the best of the splits by speed among the quickest so many workers."""
    short, found = replace(world, calls=100), {}

    def seconds(parts):
        if min(parts) < 0 or sum(parts) >= world.samples:
            return math.inf
        return found.get(parts) or found.setdefault(parts, Run(short, seed, parts).seconds())

    speeds = [1 / each for each in world.slowness]
    starts = [
        tuple(round(world.samples * speed / (1 + sum(speeds[:used]))) * (n < used) for n, speed in enumerate(speeds))
        for used in range(len(speeds) + 1)
    ]
    parts = min(starts, key=seconds)
    for step in (4, 2, 1):
        moves = [
            [way * (n == moved) for n in range(len(parts))] for moved in range(len(parts)) for way in (step, -step)
        ]
        moves += [[way * bool(size) for size in parts] for way in (step, -step)]
        while (
            best := min([parts, *(tuple(map(sum, zip(parts, m, strict=True))) for m in moves)], key=seconds)
        ) != parts:
            parts = best
    return min(Run(world, seed, each).seconds() for each in {parts, min(starts, key=seconds), starts[0]})


def ratios(world, seed):
    """The planner's time over the best fixed split's, and over one machine's."""
    ours = Run(world, seed).seconds()
    return ours / best_fixed_seconds(world, seed), ours / Run(world, seed, (0,) * len(world.slowness)).seconds()


if __name__ == "__main__":
    for name in sys.argv[2:] or WORLDS:
        fixed, alone = zip(*(ratios(WORLDS[name], seed) for seed in range(int(sys.argv[1]))), strict=True)
        print(
            f"{name:36} {min(fixed):.3f} to {max(fixed):.3f} of the best fixed split, at most {max(alone):.3f} of one"
        )
