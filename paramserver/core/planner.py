"""The one planner: who gets how much of a call or a round, who is tried, and who rests.

Its rules:
- A worker that is new, rested or was late is on trial. It gets a small share, which others take over when it is late.
- Workers are judged one by one, the worst first. One without which the plan is no slower rests.
- A rest is short at first and has a cap. It lasts long enough that trials take a small part of the run.
- Only time inside a share or a call is evidence. What the script does between them is none.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paramserver.core import spare, splitting
from paramserver.core.cost import REMEMBERED, Cost, ExpectedTime, FixedPart, Links, Timing, exchange_seconds, typical
from paramserver.core.events import LeftOut
from paramserver.core.gain import Gain
from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER, WorkerId

TRIAL_PART = 1 / 16
"""Of a batch: the most that all trials together get, unless one smallest share is more."""

TRIAL_TIME = 1.15
"""Times as long as the others, after which a trial's share is taken over."""

JUDGED_AFTER = 3
"""Answers in time. The first is a trial's, which is mostly fixed cost."""

ENOUGH_LOST = 0.3
"""Calls' worth of time that a worker must have lost, beyond what it gained meanwhile, to be rested."""

GROWTH = 4
"""Times the largest share that a worker has been timed on, beyond which no estimate is trusted."""

SHORTEST_REST, LONGEST_REST = 1.0, 10.0
FIRST_PATIENCE, MOST_PATIENCE = 25, 200
"""A trial is repeated after this many times what it lost, so that in the end trials take 0.5% of a run."""

MERIT, MOST_MERIT = 8, 3
"""So many useful shares halve a worker's next rest, up to this many times."""

EVEN, STEADY = 1.025, 1.015
"""Shares are uneven, or change, only for more than this gain. Steady shapes keep kernels and compiled graphs."""

UNSEEN = 1.02
"""For what spreading costs between calls, where the script shares its processor with the transfers."""

SURE_GAIN = 1.5
"""Above this, noise cannot have made up the gain, and the server is timed alone only seldom."""

NOISE = 0.05
"""Seconds that a busy machine's scheduling can account for."""

CHOICE_LASTS = 0.02
"""Seconds for each machine. Choosing takes time too, so quick steps do not each choose anew."""


class Demand(NamedTuple):
    samples: int
    least: int
    """In a share."""
    size: float = 1.0
    """Of a sample."""
    often: float = 1.0
    """The fraction of calls before which the weights have changed."""
    capacity: float | None = None
    """Bytes a second on the server's link."""
    calls: int = 1
    """Whose gradients are pushed together."""
    done: int = 0
    left: int = 1
    """Of those, with this one."""
    behind: bool = False
    """The server has put off a backward of its own."""
    in_pieces: bool = False
    """Shares need nothing of each other, so that a machine can be given more while the others compute."""
    indivisible: bool = False
    """A share's samples need each other's statistics, so that it cannot be computed piece by piece."""


class Route(NamedTuple):
    """What a share moves over a worker's link, whatever its size."""

    rate: float | None = None
    """Bytes a second. None where no bytes cross a link, or none have yet."""
    weights: float = 0.0
    gradients: float = 0.0
    chained: bool = False
    pending: float = 1.0
    """The part of the weights that this call would have to wait for."""
    backlog: float = 0.0
    """Seconds until it could begin."""


@dataclass(eq=False)
class Plan:
    demand: Demand
    shares: Shares
    """The server's comes first, if it computes. Samples that none of them has are spare."""
    trials: Collection[WorkerId] = ()
    probes: Collection[WorkerId] = ()
    """Workers whose link is to be measured again, beside the call."""
    estimates: splitting.Estimates = field(default_factory=dict)
    expected: float | None = None
    """Seconds by the cost model, leaving the trials out."""
    offered: bool = False
    """There was a worker to choose."""
    timing_alone: bool = False
    """Workers might help, but first the server has to be timed without them."""
    ahead: Collection[WorkerId] = ()
    """Workers that get their weights beside this call, for a later one."""
    in_turn: bool = False
    """The call is not cut, and machines take turns at such calls."""
    alone: float = 0.0
    """Seconds on the server alone, if that is known."""
    prepaid: float = 0.0
    """Seconds that the script waited, after its step, for weights to leave for this call."""
    beside_weights: bool = False
    """Sending them takes a part of the server's processor."""

    @property
    def workers(self) -> Shares:
        return {machine: size for machine, size in self.shares.items() if machine != SERVER}

    def within(self, limits: Mapping[WorkerId, int]) -> "Plan":
        """The server computes what is over."""
        shares = {each: min(size, max(self.demand.least, limits.get(each, size))) for each, size in self.shares.items()}
        shares[SERVER] += sum(self.shares.values()) - sum(shares.values())
        return replace(self, shares=shares)


@dataclass(eq=False)
class MachineHistory:
    """What one machine has shown."""

    costs: list[Cost]
    """By phase."""
    on_trial: bool = True
    tried: bool = True
    """Its latest share was a trial."""
    answers: int = 0
    probed: bool = True
    rests_until: float | None = None
    rests: float = 0.0
    """How often its rest has doubled."""
    against: float = 0.0
    """Towards ENOUGH_LOST."""
    loss: float = 0.0
    """Seconds that trying it has cost since its last rest."""
    why: LeftOut | None = None


class Planner:
    """For one kind of call, or of loop."""

    def __init__(self, phases: int, *, server: bool) -> None:
        """`server` says that the server computes too, and can do without any worker."""
        self.records: dict[WorkerId, MachineHistory] = {}
        self.notices: list[LeftOut] = []
        self.phases, self._own = phases, [SERVER] if server else []
        self._fixed = FixedPart()
        self.gain = Gain(self._fixed)
        self.own_pace: float | None = None
        """The server's seconds a sample, in the latest call."""
        self.speedup: float | None = None
        """Forecast for the latest choice, against the server alone."""
        self._usual_size = self._unseen = 0.0
        self._pieces: deque[float] = deque(maxlen=REMEMBERED)
        self._latest: Shares = {}
        self._choice: tuple[object, float, Plan] | None = None

    def record(self, machine: WorkerId) -> MachineHistory:
        if machine not in self.records:
            self.records[machine] = MachineHistory([Cost(self._fixed) for _ in range(self.phases)])
        return self.records[machine]

    def resting(self, worker: WorkerId, now: float) -> bool:
        """Any thread may ask."""
        record = self.records.get(worker)
        return record is not None and (until := record.rests_until) is not None and now < until

    def end_rests(self) -> None:
        """Something has changed that makes the old figures void, such as the codec."""
        for record in self.records.values():
            record.rests_until = record.rests_until and 0.0

    # What was measured

    def timed(self, machine: WorkerId, phase: int, timing: Timing, *, late: bool = False) -> None:
        """An answer that comes too late still tells how slow the worker is."""
        record = self.record(machine)
        record.tried = record.tried if phase else record.on_trial
        cost, judged = record.costs[phase], late and record.tried
        cost.record(timing)
        if judged:
            cost.keep(1)
        record.answers = max(record.answers + (phase == 0), JUDGED_AFTER * judged)
        record.on_trial = late and not judged
        if late or record.answers <= JUDGED_AFTER:
            self._choice = None
        elif phase == 0 and not record.against:
            record.rests, record.loss = max(record.rests - 1 / MERIT, -MOST_MERIT), 0.0

    def timed_further(self, machine: WorkerId, timing: Timing) -> None:
        """Beside the machine's first piece of the same call, it shows what any piece costs."""
        if cost := self.record(machine).costs[0]:
            fixed = max(0.0, timing.busy - cost.timings[-1].busy * timing.size / cost.timings[-1].size)
            # Backward's is taken to be twice forward's.
            self._pieces.append(fixed * (2 * self.phases - 1) + max(0.0, timing.elapsed - timing.busy))

    def finished(self, plan: Plan, seconds: float, own: Sequence[float] = (), *, taken_over: bool = False) -> None:
        """A whole call took `seconds`. If it was spread, `own` has the server's for its share in each phase."""
        size = plan.demand.size * plan.shares[SERVER]
        self.own_pace = (sum(own) if plan.workers else seconds) / plan.shares[SERVER]
        self._unseen += plan.prepaid
        if not plan.workers:
            if not plan.beside_weights:
                self.gain.timed(size, seconds, spread=False)
            elif plan.ahead:
                self._unseen += max(0.0, seconds - plan.alone)
            self._unseen *= bool(plan.ahead)
            return
        # What sending weights has cost outside the spread calls is their cost all the same.
        unseen = self._unseen / plan.demand.left
        seconds, self._unseen = seconds + unseen, self._unseen - unseen
        usual = (plan.expected or seconds) * self.gain.overrun
        # A loss that the plan foresaw, as from round trips that no share is too small for, is a loss all the same.
        alone = self.alone_seconds(plan.demand) if self.knows_alone else usual
        self._blame_the_new(plan, max(0.0, seconds - (alone if self.gain.alone_lately else min(alone, usual))))
        for phase, busy in enumerate(own):
            cost = self.record(SERVER).costs[phase]
            cost.keep(0 if self.gain.alone_lately else len(cost.timings))
            cost.record(Timing(size, busy, busy))
        if len(own) == self.phases:
            self.gain.timed(size, sum(own), spread=True)
            if plan.expected and not taken_over and not plan.trials:
                yardstick = sum(own) / sum(each.seconds(plan.shares[SERVER]) for each in plan.estimates[SERVER])
                self.gain.overran(seconds, plan.expected * yardstick)

    def broke_off(self, plan: Plan, seconds: float) -> None:
        """A call had `seconds` of spreading behind it when it had to begin again on the server."""
        self._blame_the_new(plan, seconds)

    def _blame_the_new(self, plan: Plan, lost: float) -> None:
        new = [record for record in map(self.record, plan.workers) if record.answers <= JUDGED_AFTER]
        for record in new:
            record.loss += lost / len(new)

    def charge(self, workers: Collection[WorkerId], seconds: float) -> None:
        """For a check, which only spreading needs. A first trial is not charged, so that bad luck in it is cheap."""
        for record in map(self.record, workers):
            record.loss += seconds / len(workers) * (record.rests > 0)

    # What follows from it

    def even(self, demand: Demand, workers: Sequence[WorkerId]) -> Plan:
        plan = Plan(demand, splitting.even(demand.samples, demand.least, [*self._own, *workers]))
        self._fixed.scale_to(demand.samples * demand.size)
        if plan.workers and all(all(self.record(each).costs) for each in plan.shares):
            plan.estimates = self._estimates(demand, dict.fromkeys(plan.workers, Route()))
            plan.expected = splitting.seconds(plan.shares, plan.estimates)
        return plan

    def split(self, demand: Demand, workers: Sequence[WorkerId], *, even: bool) -> Shares:
        """Among all of these, where nobody waits for anybody."""
        if even:
            return splitting.even(demand.samples, demand.least, workers)
        return self._steadied(self._best(demand, dict.fromkeys(workers, Route()))[0]).shares

    def plan(self, demand: Demand, routes: Mapping[WorkerId, Route], now: float) -> Plan:
        """For these workers. Unless the server computes, there must be one."""
        size = demand.samples * demand.size
        self._fixed.scale_to(size)
        self._usual_size += (size - self._usual_size) / (4 if self._usual_size else 1)
        awake = {worker: route for worker, route in routes.items() if self._wake(worker, now)}
        if self._own and (not awake or self.gain.alone_timings < 2):
            return Plan(demand, {SERVER: demand.samples}, timing_alone=bool(awake))
        proven = {worker: route for worker, route in awake.items() if not self.records[worker].on_trial}
        if not (proven or self._own):
            # With nobody to take a trial over, there are none.
            for record in map(self.record, awake or routes):
                record.on_trial, record.rests_until = False, None
            proven = awake = dict(awake or routes)
        asked = demand.samples, demand.least, round(size / self._usual_size, 1), *proven
        if not self._choice or self._choice[0] != asked or now >= self._choice[1]:
            plan = self._choose(demand, proven, now)
            self._choice = asked, now + CHOICE_LASTS * len(plan.shares), plan
        plan = self._choice[2]
        if plan.demand.size != demand.size and not plan.estimates:
            plan = Plan(demand, plan.shares)
        elif plan.demand.size != demand.size:
            plan = self._priced(demand, plan.shares, self._estimates(demand, {w: proven[w] for w in plan.workers}))
        if plan.workers and self._own and self._time_alone_now(plan):
            return Plan(demand, {SERVER: demand.samples}, timing_alone=True)
        self._latest = plan.shares
        candidates = {worker: route for worker, route in awake.items() if worker not in proven}
        plan = self._with_trials(plan, {worker: proven[worker] for worker in plan.workers}, candidates, now)
        return self._holding_back(self._for_this_call(plan, awake)) if self._own and plan.workers else plan

    def _holding_back(self, plan: Plan) -> Plan:
        demand, costs = plan.demand, (self.record(machine).costs[0] for machine in plan.shares)
        known = plan.expected and not plan.trials and all(len(cost.timings) >= REMEMBERED / 2 for cost in costs)
        if not (demand.in_pieces and demand.calls == 1 and known and plan.workers):
            return plan
        piece = typical(self._pieces) if len(self._pieces) >= JUDGED_AFTER else 0.0
        return replace(plan, shares=spare.first_pieces(plan.shares, demand.least, plan.estimates, piece))

    def _for_this_call(self, plan: Plan, routes: Mapping[WorkerId, Route]) -> Plan:
        """Workers are judged by the step. But only its first call waits for weights, and its last for a push."""
        demand, machines = plan.demand, len(plan.shares)
        if demand.calls == 1 and all(routes[worker].pending == 1 for worker in plan.workers):
            return plan
        now = {
            worker: route._replace(
                weights=route.weights * route.pending, gradients=route.gradients * (demand.left == 1)
            )
            for worker, route in routes.items()
            if worker in plan.workers
        }
        if demand.left > 1:
            # Forward is a third of a call. To wait for longer than the rest of it gains is a loss.
            alone, links = self.alone_seconds(demand), wires(demand, now)
            bearable = {worker: 1 / 3 if worker in plan.trials else 1 - 2 / 3 / machines for worker in links}
            if any(weights > bearable[worker] * alone for worker, (weights, _) in links.items()):
                return Plan(demand, {SERVER: demand.samples}, offered=True, ahead=list(plan.workers))
        if not plan.expected:
            return plan
        proven = {worker: route for worker, route in now.items() if worker in plan.estimates}
        estimates = self._estimates(demand._replace(calls=1, often=1.0 if demand.calls > 1 else demand.often), proven)
        shares = {machine: plan.shares[machine] for machine in estimates}
        return replace(plan, estimates=estimates, expected=splitting.seconds(shares, estimates))

    def _wake(self, worker: WorkerId, now: float) -> bool:
        record = self.record(worker)
        if record.rests_until is not None and now >= record.rests_until:
            costs = [Cost(self._fixed) for _ in record.costs]
            record = self.records[worker] = MachineHistory(costs, probed=False, rests=record.rests, why=record.why)
            if self.gain.alone_lately:
                self.gain.doubt()
        return record.rests_until is None

    @property
    def knows_alone(self) -> bool:
        return bool(self.gain.alone_timings) or all(self.record(SERVER).costs)

    def alone_seconds(self, demand: Demand) -> float:
        size, costs = demand.samples * demand.size, self.record(SERVER).costs
        if self.gain.alone_lately or not all(costs):
            return self.gain.alone_seconds(size)
        return self.gain.relief * sum(cost.estimate.seconds(size) for cost in costs)

    def sooner_on(self, worker: WorkerId, demand: Demand) -> float | None:
        """How many times as quick as now the call would be on that machine alone, if it has been timed enough."""
        record = self.records.get(worker)
        if not (record and all(record.costs) and record.answers >= JUDGED_AFTER and self.knows_alone):
            return None
        there = sum(cost.estimate.computing(demand.samples * demand.size) for cost in record.costs)
        return self.alone_seconds(demand) / max(1.0, self.speedup or 1.0) / there if there else None

    def _time_alone_now(self, plan: Plan) -> bool:
        if not (self.speedup and plan.expected) or any(self.records[w].answers < JUDGED_AFTER for w in plan.workers):
            return False
        patience = min(MOST_PATIENCE, FIRST_PATIENCE * 2 ** min(8, max(0, self.gain.comparisons - 3)))
        loss = max(self.speedup - 1, 0.1) * plan.expected * self.gain.overrun
        return self.gain.spread_seconds > loss * (MOST_PATIENCE if self.speedup > SURE_GAIN else patience)

    def _estimates(self, demand: Demand, routes: Mapping[WorkerId, Route]) -> dict[WorkerId, list[ExpectedTime]]:
        """In samples. What a machine has yet to show, it is taken to do as the others, or as in its first phase."""
        records = {machine: self.record(machine) for machine in (*self._own, *routes)}
        shown = [next((r.costs[p].estimate for r in records.values() if r.costs[p]), None) for p in range(self.phases)]
        first = shown[0] or ExpectedTime(0.0, 1.0)
        # Backward takes about twice as long as forward.
        usual = [each or first._replace(fixed=2 * first.fixed, pace=2 * first.pace) for each in shown]
        usual[0], links, estimates = first, wires(demand, routes), {}
        for machine, record in records.items():
            own = record.costs[0].estimate if record.costs[0] else first
            slower, phases = own.pace / first.pace, []
            for phase, (cost, like) in enumerate(zip(record.costs, usual, strict=True)):
                each = cost.estimate if cost else own._replace(fixed=slower * like.fixed, pace=slower * like.pace)
                wire, often = links.get(machine, (0.0, 0.0))[phase], 1 / demand.calls if phase else demand.often
                if demand.calls > 1 and not phase and self.knows_alone:
                    # The server computes whole calls while it waits for that.
                    alone = self.alone_seconds(demand)
                    wire -= min(wire // alone, demand.calls - 1) * alone / len(records)
                pace, carried = each.pace * demand.size, each.carried * demand.size
                phases.append(ExpectedTime(each.fixed, pace, each.swing, each.delay, carried, wire, often))
            estimates[machine] = phases
        return estimates

    def _priced(self, demand: Demand, shares: Shares, estimates: splitting.Estimates) -> Plan:
        timed = any(self.record(machine).costs[0] for machine in shares)
        expected = splitting.seconds(shares, estimates) if timed else None
        return Plan(demand, shares, estimates=estimates, expected=expected)

    def _best(self, demand: Demand, routes: Mapping[WorkerId, Route]) -> tuple[Plan, float]:
        """With the seconds that it will really take."""
        if not routes:
            return Plan(demand, {SERVER: demand.samples}), self.alone_seconds(demand)
        estimates = self._estimates(demand, routes)
        shares = splitting.quickest(demand.samples, min(demand.least, demand.samples), estimates)
        correction = self.gain.overrun * UNSEEN if self._own else 1.0
        return self._priced(demand, shares, estimates), correction * splitting.seconds(shares, estimates)

    def _choose(self, demand: Demand, proven: Mapping[WorkerId, Route], now: float) -> Plan:
        estimates = self._estimates(demand, proven)
        ranked = sorted(proven, key=lambda worker: sum(each.seconds(demand.least) for each in estimates[worker]))
        del ranked[max(1, demand.samples // demand.least) - len(self._own) :]

        def best_of(workers: Collection[WorkerId]) -> tuple[Plan, float]:
            return self._best(demand, {worker: route for worker, route in proven.items() if worker in workers})

        plan, seconds = best_of(set(ranked))
        judged = [worker for worker in ranked if self.records[worker].answers >= JUDGED_AFTER]
        while judged and len(ranked) + len(self._own) > 1:
            worst = judged.pop()
            fewer, without = best_of(set(ranked) - {worst})
            # Where no one worker is to blame, as when all share the server's cores, they may be so together.
            together = self._own and without > seconds and len(judged) + 1 == len(ranked)
            why = _left_out(worst, plan, proven[worst], seconds, self.alone_seconds(demand) if together else without)
            why = replace(why, together=bool(together) and len(ranked) > 1)
            # An epoch's last few samples say nothing about its other batches.
            if demand.samples * demand.size <= self._usual_size / 2:
                if why.without > seconds:
                    break
            elif self._convicted(why, fewer):
                self._rest(why, now)
                # The verdict on them together stands for the others too.
                for other in judged if together else ():
                    self.records[other].against = ENOUGH_LOST
            else:
                break
            ranked.remove(worst)
            plan, seconds = fewer, without
        self.speedup = self.alone_seconds(demand) / seconds if self._own and plan.workers else None
        for worker in plan.workers:
            if self.records[worker].answers > JUDGED_AFTER and not self.records[worker].against:
                self.records[worker].why = None
        return self._steadied(self._capped(plan))

    def _capped(self, plan: Plan) -> Plan:
        timed = {each: max(cost.timings).size for each in plan.shares if (cost := self.records[each].costs[0])}
        shares, taker = dict(plan.shares), SERVER if self._own else max(timed, key=timed.__getitem__, default=None)
        for worker in timed.keys() - {taker}:
            excess = shares[worker] - max(plan.demand.least, math.ceil(GROWTH * timed[worker] / plan.demand.size))
            if excess > 0 and taker is not None and self.records[worker].answers < JUDGED_AFTER:
                shares[worker], shares[taker] = shares[worker] - excess, shares[taker] + excess
        return plan if shares == plan.shares else self._priced(plan.demand, shares, plan.estimates)

    def _convicted(self, why: LeftOut, fewer: Plan) -> bool:
        """A clear loss decides at once. A close call is timed further, which costs little since it is close."""
        record, loss = self.records[why.worker], why.seconds - why.without
        # Without a server's share as the yardstick, only a link's cost against having none is more than noise.
        sure = self._own or (
            why.link > max(NOISE / 25, why.without / 2) and any(not each[0].delay for each in fewer.estimates.values())
        )
        record.against = max(0.0, record.against + (loss - (0.0 if sure else NOISE)) / why.without)
        if loss < 0 or record.against < ENOUGH_LOST:
            record.loss += max(0.0, loss)
            return False
        return True

    def _steadied(self, plan: Plan) -> Plan:
        demand = plan.demand
        for steady, margin in ((splitting.even(demand.samples, 1, list(plan.shares)), EVEN), (self._latest, STEADY)):
            fits = list(steady) == list(plan.shares) and sum(steady.values()) == demand.samples
            fits &= all(self.records[worker].answers >= JUDGED_AFTER for worker in plan.workers) or not plan.expected
            if fits and plan.estimates and min(steady.values()) >= min(demand.least, demand.samples):
                other = self._priced(demand, steady, plan.estimates)
                if (other.expected or 0.0) <= margin * (plan.expected or 0.0):
                    return other
        return plan

    def _rest(self, why: LeftOut, now: float) -> None:
        record = self.records[why.worker]
        # Its trial holds the step up a little, and keeps the server's link busy beside it.
        loss = record.loss + (TRIAL_TIME - 1) * why.without + min(why.link / 10, why.without)
        doubled = 2 ** min(record.rests, 8)
        resting = 1 + sum(other.why is not None for other in self.records.values() if other is not record)
        patience = min(MOST_PATIENCE, FIRST_PATIENCE * doubled) * resting
        record.rests_until = now + max(min(SHORTEST_REST * max(1, doubled), LONGEST_REST), patience * loss)
        self.notices += [] if record.why else [why]
        record.rests, record.why, self._choice = record.rests + 1, why, None

    def _with_trials(
        self, plan: Plan, proven: Mapping[WorkerId, Route], candidates: Mapping[WorkerId, Route], now: float
    ) -> Plan:
        demand = plan.demand
        shares, trials, probes = dict(plan.shares), list[WorkerId](), list[WorkerId]()
        room = max(demand.least, int(TRIAL_PART * demand.samples))
        each = max(demand.least, room // max(1, len(candidates)))
        for worker, route in candidates.items():
            record, giver = self.records[worker], max(shares, key=shares.__getitem__)
            weights, gradients = wires(demand, {**proven, worker: route}).get(worker, (0.0, 0.0))
            link = demand.often * weights + gradients / demand.calls
            # However quick the machine, no call is shorter than its bytes. Only a download shows if that has changed.
            without = (
                (plan.expected or 0.0) * self.gain.overrun if plan.workers or not link else self.alone_seconds(demand)
            )
            if weights and link >= without and record.probed:
                self._rest(LeftOut(worker, link, without, 0, 0.0, link, route.rate), now)
            elif weights and link >= without:
                record.probed = True
                probes.append(worker)
            elif room >= each and shares[giver] >= each + demand.least:
                shares[giver], shares[worker], room = shares[giver] - each, each, room - each
                trials.append(worker)
        return Plan(demand, shares, trials, probes, plan.estimates, plan.expected, offered=True)


def _left_out(worker: WorkerId, plan: Plan, route: Route, seconds: float, without: float) -> LeftOut:
    phases, share = plan.estimates[worker], plan.shares[worker]
    computing = sum(each.computing(share) for each in phases)
    link = sum(max(0.0, each.often * each.wire + each.delay + each.carried * share) for each in phases)
    return LeftOut(worker, seconds, without, share, computing, link, route.rate)


def wires(demand: Demand, routes: Mapping[WorkerId, Route]) -> dict[WorkerId, tuple[float, float]]:
    """The seconds of each remote worker's weights and gradients, while all of these share the server's link."""
    remote = {worker: route for worker, route in routes.items() if route.rate}
    copies = sum(not route.chained for route in remote.values()) + any(route.chained for route in remote.values())
    rates = {worker: route.rate or 0.0 for worker, route in remote.items()}
    capacity = max([demand.capacity or 0.0, *rates.values()])
    a_byte = {worker: exchange_seconds(1, 0, Links(copies, capacity, rate)) for worker, rate in rates.items()}
    return {
        worker: (route.weights * a_byte[worker], route.gradients * a_byte[worker]) for worker, route in remote.items()
    }
