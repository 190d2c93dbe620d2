"""The planner of calls that are not cut: which machine gets the next one, while gradients accumulate.

The script waits only for a call's forward. So a worker's backward runs beside the server's next call, and the server's
backward beside a worker's forward.
"""

from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import NamedTuple

from paramserver.core.cost import HANDLING, Cost, Timing
from paramserver.core.events import LeftOut
from paramserver.core.planner import Demand, Plan, Planner, Route, wires
from paramserver.core.work import SERVER, WorkerId

WORTH = 1.05
"""Times as quick that a step must be with a worker."""


class Times(NamedTuple):
    forward: float
    backward: float
    busy: float = 0.0
    """Until it can begin."""
    push: float = 0.0


class Deal(NamedTuple):
    """A step's first calls, dealt one way."""

    machines: tuple[WorkerId, ...]
    now: float
    """When the script has the latest one's output."""
    backlog: float
    """Of the server's."""
    free: Mapping[WorkerId, float]
    pushed: float = 0.0
    """When the workers that have had a call could have pushed."""

    def end(self, rest: float = 0.0) -> float:
        return max(self.now + self.backlog + rest, self.pushed)


def deal(calls: int, own: Times, sending: float, workers: Mapping[WorkerId, Times]) -> Deal:
    """What is best for one call can be worst for the next. So two deals are kept: one ends here, one on a worker."""

    def to_server(deal: Deal) -> Deal:
        now = deal.now + deal.backlog + own.forward
        return deal._replace(machines=(*deal.machines, SERVER), now=now, backlog=own.backward)

    def to_worker(deal: Deal) -> Deal:
        sent = deal.now + sending
        answered, worker = min((max(sent, deal.free[each]) + times.forward, each) for each, times in workers.items())
        done, now = answered + workers[worker].backward, max(answered, sent + deal.backlog)
        pushed = max(deal.pushed, done + workers[worker].push)
        return Deal((*deal.machines, worker), now, 0.0, {**deal.free, worker: done}, pushed)

    deals = [Deal((), 0.0, own.busy, {worker: times.busy for worker, times in workers.items()})]
    for left in reversed(range(calls)):
        end = methodcaller("end", left * (own.forward + own.backward))
        deals = [min(map(way, deals), key=end) for way in (to_server, to_worker)]
    return min(deals, key=Deal.end)


class Dealer(Planner):
    def __init__(self) -> None:
        super().__init__(2, server=True)
        self._sending = Cost(self._fixed)

    def even(self, demand: Demand, workers: Sequence[WorkerId]) -> Plan:
        machines = [SERVER, *workers]
        return Plan(demand, {machines[demand.done % len(machines)]: demand.samples}, in_turn=bool(workers))

    def plan(self, demand: Demand, routes: Mapping[WorkerId, Route], now: float) -> Plan:
        awake = {worker: route for worker, route in routes.items() if self._wake(worker, now)}
        if self.gain.alone_timings < 2:
            return Plan(demand, {SERVER: demand.samples}, timing_alone=bool(awake))
        while awake and (why := self._objection(demand, awake)):
            self._rest(why, now)
            del awake[why.worker]
        if not awake:
            return Plan(demand, {SERVER: demand.samples}, offered=True)
        own, workers = self._times(demand, awake)
        for worker, route in awake.items():
            self.records[worker].why = None if self.records[worker].costs[0] else self.records[worker].why
            workers[worker] = workers[worker]._replace(busy=route.backlog + route.pending * workers[worker].busy)
        machine = deal(demand.left, own._replace(busy=own.backward * demand.behind), self._sent(), workers).machines[0]
        waiting = [worker for worker, route in awake.items() if route.pending and worker != machine]
        return Plan(demand, {machine: demand.samples}, offered=True, in_turn=True, ahead=waiting)

    def _objection(self, demand: Demand, routes: Mapping[WorkerId, Route]) -> LeftOut | None:
        """To the slowest worker, if it would get no call of a step, or the step would gain nothing."""
        own, workers = self._times(demand, routes)
        step = deal(demand.calls, own, self._sent(), workers)
        dealt, seconds = step.machines, step.end()
        seconds += HANDLING * sum(routes[worker].weights + routes[worker].gradients for worker in {*dealt} - {SERVER})
        alone = demand.calls * min(own.forward + own.backward, self.alone_seconds(demand))
        self.speedup, worst = alone / seconds, max(workers, key=lambda worker: sum(workers[worker]))
        if self.speedup > WORTH and worst in dealt:
            return None
        forward, backward, weights, push = workers[worst]
        seconds, alone, link = seconds / demand.calls, alone / demand.calls, weights + push
        self.records[worst].loss += max(0.0, forward - own.forward)
        return LeftOut(worst, max(seconds, alone), alone, demand.samples, forward + backward, link, routes[worst].rate)

    def _times(self, demand: Demand, routes: Mapping[WorkerId, Route]) -> tuple[Times, dict[WorkerId, Times]]:
        """At the beginning of a step. What a worker has yet to show, it is taken to do as the server does."""
        size, alone, links = demand.samples * demand.size, self.alone_seconds(demand), wires(demand, routes)

        def seconds(machine: WorkerId, usual: Sequence[float]) -> list[float]:
            costs = zip(self.record(machine).costs, usual, strict=True)
            return [cost.estimate.seconds(size) if cost else otherwise for cost, otherwise in costs]

        own = seconds(SERVER, (alone / 2, alone / 2))
        return Times(*own), {each: Times(*seconds(each, own), *links.get(each, ())) for each in routes}

    def _sent(self) -> float:
        return self._sending.estimate.seconds(1.0) if self._sending else 0.0

    def sent(self, seconds: float) -> None:
        """What a call that a worker computed took of the server's time."""
        self._sending.record(Timing(1.0, seconds, seconds))

    def alone_seconds(self, demand: Demand) -> float:
        return self.gain.alone_seconds(demand.samples * demand.size)

    @property
    def knows_alone(self) -> bool:
        return bool(self.gain.alone_timings)

    def finished(self, plan: Plan, seconds: float, own: Sequence[float] = (), *, taken_over: bool = False) -> None:
        if not plan.in_turn:
            super().finished(plan, seconds)
            self.records.pop(SERVER, None)
