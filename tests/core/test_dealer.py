"""Periods of accumulation, whole calls and spare samples, with a fake clock."""

import heapq
import random
from dataclasses import replace

import pytest

from paramserver.core import spare
from paramserver.core.cost import ExpectedTime, Timing
from paramserver.core.dealer import Dealer
from paramserver.core.period import Period
from paramserver.core.planner import Demand, Plan, Planner, Route
from paramserver.core.work import SERVER


def guesses(lengths):
    """For each step, the call that was taken for its last."""
    period, found = Period(), []
    for length in lengths:
        found.append(None)
        for call in range(1, length + 1):
            period.went_backward()
            found[-1] = call if period.is_over else found[-1]
        period.end(stepped=True)
    return found


def test_a_short_last_step_is_forgotten_at_once_and_a_new_length_is_learnt_in_two():
    assert guesses([4, 4, 4, 2, 4, 4, 6, 6, 6]) == [1, 4, 4, None, 4, 4, 4, 4, 6]


def step(own, worker, calls=8):
    """The fifth step's machines and its seconds, given each one's seconds for forward and for backward."""
    dealer = Dealer()
    for _ in range(2):
        dealer.finished(Plan(Demand(1, 1), {SERVER: 1}), sum(own))
    now = free = behind = 0.0
    for _ in range(5):
        began, machines = now, []
        for done in range(calls):
            demand = Demand(1, 1, calls=calls, done=done, left=calls - done, behind=bool(behind))
            plan = dealer.plan(demand, {0: Route(pending=0.0, backlog=max(0.0, free - now))}, now)
            machines += plan.shares
            if plan.workers:
                answered = max(now, free) + worker[0]
                now, free, behind = max(answered, now + behind), answered + worker[1], 0.0
            else:
                now, behind = now + behind + own[0], own[1]
            for phase, seconds in enumerate((worker if plan.workers else own) if plan.in_turn else ()):
                dealer.timed(machines[-1], phase, Timing(1, seconds, seconds))
        now, behind = max(now + behind, free), 0.0
    return machines, now - began


@pytest.mark.parametrize("worker", [(1, 1), (0.95, 0.85), (1.1, 1.1)])
def test_like_machines_take_whole_calls_in_turn(worker):
    machines, seconds = step((1, 1), worker)
    assert machines.count(0) == 4 and seconds < 0.62 * 16


def test_a_much_quicker_worker_gets_nearly_every_call():
    machines, seconds = step((1, 2), (0.1, 0.2))
    assert machines.count(0) == 8 and seconds < 2.5


@pytest.mark.parametrize(("worker", "calls"), [((4, 8), 8), ((1, 2), 1)])
def test_no_call_leaves_where_that_gains_nothing(worker, calls):
    assert step((1, 2), worker, calls) == ([SERVER] * calls, pytest.approx(3 * calls))


def estimates(machines, swing):
    return {machine: [ExpectedTime(0.0, 1 / 48, swing), ExpectedTime(0.0, 2 / 48, swing)] for machine in machines}


@pytest.mark.parametrize(
    ("swing", "piece", "holds_back"), [(0.17, 0.01, True), (0.02, 0.01, False), (0.17, 0.2, False)]
)
def test_samples_are_held_back_only_for_swings_that_cost_more_than_pieces(swing, piece, holds_back):
    shares = dict.fromkeys([SERVER, 0, 1, 2], 16)
    assert (sum(spare.first_pieces(shares, 1, estimates(shares, swing), piece).values()) < 64) == holds_back


@pytest.mark.parametrize(("workers", "least"), [(1, 1), (3, 1), (7, 1), (3, 2)])
def test_spare_samples_go_out_once_each_and_absorb_most_of_the_swings(workers, least):
    chance, machines, ours, even, best = random.Random(0), [SERVER, *range(workers)], 0, 0, 0
    for _ in range(200):
        slowness, shares = {each: chance.uniform(0.7, 1.3) for each in machines}, dict.fromkeys(machines, 11)
        forward = {machine: phases[0] for machine, phases in estimates(machines, 0.17).items()}
        samples, taken = spare.Spare(shares, 16 * len(machines), least, forward), {each: [] for each in machines}
        agenda = sorted((11 * slowness[each] / 48, each) for each in machines)
        while agenda:
            now, machine = heapq.heappop(agenda)
            if piece := samples.take(machine, now):
                assert len(piece) >= least
                taken[machine] += piece
                heapq.heappush(agenda, (now + len(piece) * slowness[machine] / 48, machine))
        assert sorted(n for each in taken.values() for n in each) == list(range(11, 11 + 5 * len(machines)))
        assert taken[SERVER] == list(range(11, shares[SERVER])) and not samples.rest()
        ours, even = ours + 3 * now, even + max(slowness.values())
        best += len(machines) / sum(1 / each for each in slowness.values())
    assert ours - best < (even - best) / 2


def test_sending_weights_ahead_is_charged_to_spreading_and_not_to_the_server_alone():
    def timed(prepaid):
        planner, demand = Planner(2, server=True), Demand(8, 1)
        for seconds, beside_weights in ((1.0, False), (1.0, False), (3.0, True), (3.0, True)):
            planner.finished(Plan(demand, {SERVER: 8}, beside_weights=beside_weights), seconds)
        alone = planner.alone_seconds(demand)
        for _ in range(6):
            for phase in range(2):
                planner.timed(0, phase, Timing(4, 0.25, 0.25))
            planner.finished(replace(planner.even(demand, [0]), prepaid=prepaid), 0.5, [0.25, 0.25])
        return alone, planner.gain.overrun

    assert timed(0.5) == (1.0, pytest.approx(2 * timed(0.0)[1]))
