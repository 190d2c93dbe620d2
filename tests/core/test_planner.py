"""The planner, in a world that is not its own model, and the reasons that it gives."""

import random
import re
from dataclasses import replace

import pytest

from paramserver.core import splitting
from paramserver.core.cost import Cost, ExpectedTime, FixedPart, Timing, last_to_end
from paramserver.core.planner import Demand, Planner, Route
from paramserver.core.work import SERVER
from paramserver.monitor import unused
from paramserver.parallel import dispatcher
from paramserver.server.compression import Compression
from tests.core.world import WORLDS, Run, World, ratios

SLOW = ("exchanges, wi-fi, long calls", "exchanges, erratic", "exchanges, three", "exchanges, fixed cost")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in WORLDS])
def test_a_run_is_near_the_best_fixed_split_and_never_much_slower_than_one_machine(name):
    of_best_fixed, of_one_machine = ratios(WORLDS[name], seed=0)
    assert of_best_fixed <= 1.05 and of_one_machine <= 1.03


def test_the_world_catches_a_planner_that_keeps_every_worker(monkeypatch):
    monkeypatch.setattr(Planner, "_convicted", lambda *_: False)
    assert ratios(WORLDS["100 times slower"], seed=0)[1] > 1.03


def test_the_world_catches_a_planner_that_forgets_the_calls_that_broke_off(monkeypatch):
    monkeypatch.setattr(Planner, "broke_off", lambda *_: None)
    world = WORLDS["exchanges, 100 times slower"]
    assert Run(world, 0).seconds() > 1.03 * Run(world, 0, (0,)).seconds()


def ran(world, seed=0):
    run = Run(world, seed)
    run.seconds()
    return run


@pytest.mark.parametrize("name", ["equal", "pauses", "evaluation", "batch of eight", "drift", "exchanges, three"])
def test_a_useful_worker_is_used_throughout(name):
    run = ran(WORLDS[name])
    assert sum(0 in plan.workers for _, plan in run.used) > 0.96 * run.world.calls
    assert not run.planners[2].notices


@pytest.mark.parametrize("seed", range(3))
def test_after_a_links_dip_its_worker_is_used_again_within_ten_seconds(seed):
    run = ran(WORLDS["dips"], seed)
    used = [now for now, plan in run.used if plan.workers[0] > 16]
    assert all(any(end < now < end + 10 for now in used) for end in range(32, int(run.now) - 10, 60))


def test_round_trips_show_as_delay_and_waiting_for_a_slower_share_does_not():
    def delay(world):
        return ran(replace(world, exchanges=20, calls=30)).planners[2].record(0).costs[1].estimate.delay

    assert 20 * 0.01 < delay(World(seconds=6, delay=0.01)) < 20 * 0.04
    assert delay(World((1, 3), seconds=6)) < 0.03


def test_a_machine_sixty_times_slower_costs_two_equal_ones_little():
    assert Run(World((1, 60)), 0).seconds() <= 1.03 * Run(World((1,)), 0).seconds()


def test_an_erratic_worker_costs_the_steady_one_nothing():
    run = ran(WORLDS["erratic"])
    assert sum(0 in plan.workers for _, plan in run.used) > 0.96 * run.world.calls


def test_a_worker_that_was_too_slow_is_used_once_it_is_not():
    run = ran(World((100,), calls=300))
    run.world = replace(run.world, slowness=(1,), calls=400)
    run.seconds()
    assert run.used[-1][1].workers[0] > 24


def seconds_in(text):
    return [float(number) / (1000 if unit == "ms" else 1) for number, unit in re.findall(r"([\d.]+) (ms|s)\b", text)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("slow link", "weights and gradients take .* 125 Mbit/s link"),
        ("100 times slower", r"It needs .* to compute \d+ samples?\. It might help with a larger batch"),
        ("shared cores", "sharing out costs more than that saves"),
        ("exchanges, far away", "Its transfers take"),
        ("crowded link", "Its transfers take .* link"),
    ],
)
def test_a_reason_is_true_and_agrees_with_its_figures(name, cause):
    run = ran(WORLDS[name])
    texts = [unused.explain(why, "call", Compression("none", local=False)) for why in run.planners[2].notices]
    assert re.search(cause, texts[0]), texts[0]
    for text in texts:
        with_it, without, *_ = seconds_in(text)
        assert with_it >= without
    if len(run.workers) == 1:
        assert seconds_in(texts[0])[1] == pytest.approx(run.world.seconds, rel=0.35)


def test_even_shares_differ_by_one_at_most_and_are_never_too_small():
    assert splitting.even(11, 1, [SERVER, 4, 7]) == {SERVER: 4, 4: 4, 7: 3}
    assert splitting.even(5, 2, [SERVER, 4, 7]) == {SERVER: 3, 4: 2}
    assert splitting.even(1, 1, [SERVER, 4]) == {SERVER: 1}


def steady(pace, **more):
    return ExpectedTime(0.0, pace, swing=0.0, **more)


def test_the_server_needs_no_transfer_so_it_takes_more():
    estimates = {SERVER: [steady(0.01)]} | {worker: [steady(0.01, delay=0.1)] for worker in (0, 1)}
    assert splitting.quickest(100, 1, estimates) == {SERVER: 40, 0: 30, 1: 30}


def test_a_slow_worker_gets_what_it_can_finish_with_the_others():
    estimates = {SERVER: [steady(0.01)], 0: [steady(0.01)], 1: [steady(0.04)]}
    assert splitting.quickest(90, 1, estimates) == {SERVER: 40, 0: 40, 1: 10}


def test_workers_whose_link_binds_keep_the_samples_that_its_time_hides():
    estimates = {SERVER: [steady(0.01)]} | {worker: [steady(0.01, wire=0.3)] for worker in (0, 1)}
    assert splitting.seconds(splitting.quickest(90, 1, estimates), estimates) == pytest.approx(0.3)


def test_the_split_is_within_two_percent_of_the_best_of_all():
    chance = random.Random(0)
    for _ in range(20):
        links = [{"delay": chance.uniform(0, 0.1), "wire": chance.uniform(0, 0.3)} for _ in range(2)]
        estimates = {
            each: [ExpectedTime(0.01, phase * pace, **({} if each == SERVER else links[phase - 1])) for phase in (1, 2)]
            for each, pace in ((each, chance.uniform(0.005, 0.03)) for each in (SERVER, 0, 1))
        }
        every = ({SERVER: own, 0: first, 1: 48 - own - first} for own in range(1, 47) for first in range(1, 48 - own))
        best = min(splitting.seconds(shares, estimates) for shares in every)
        assert splitting.seconds(splitting.quickest(48, 1, estimates), estimates) <= 1.02 * best


def test_the_time_of_the_last_machine_is_that_of_drawn_times():
    chance, shares = random.Random(0), [(ExpectedTime(0.1, pace, 0.15), 10) for pace in (0.1, 0.11, 0.09, 0.05)]
    drawn = [max(each.seconds(size) * chance.gauss(1, 0.15) for each, size in shares) for _ in range(5000)]
    assert last_to_end(shares) == pytest.approx(sum(drawn) / len(drawn), rel=0.01)


def test_the_fixed_part_is_learned_through_drift_and_one_slow_answer_changes_little():
    fixed = FixedPart()
    fixed.scale_to(64)
    cost = Cost(fixed)
    for call, size in enumerate([4, 32, 16, 40, 24, 32] * 4):
        seconds = (16 + size) * 0.01 * 1.02**call
        cost.record(Timing(size, seconds, seconds))
    assert fixed.size == 16
    before = cost.estimate.seconds(32)
    cost.record(Timing(32, 20.0, 60.0))
    assert cost.estimate.seconds(32) == pytest.approx(before, rel=0.05)


def test_a_trial_that_is_late_only_in_backward_ends():
    planner, demand = Planner(2, server=True), Demand(64, 2)
    for now in range(8):
        plan = planner.plan(demand, {0: Route()}, now)
        for worker, size in plan.workers.items():
            planner.timed(worker, 0, Timing(size, 0.002 * size, 0.002 * size))
            planner.timed(worker, 1, Timing(size, 0.001, 0.006), late=worker in plan.trials)
        own = [0.002 * plan.shares[SERVER], 0.001]
        planner.finished(plan, sum(own) + 0.005 * len(plan.workers), own)
    assert plan.workers[0] > 24


@pytest.mark.parametrize(("slowness", "sooner"), [(1, False), (1 / 20, True)])
def test_a_far_quicker_machine_behind_a_link_had_better_run_the_script(slowness, sooner):
    planner, demand = Planner(1, server=True), Demand(64, 1)
    for now in range(12):
        plan = planner.plan(demand, {0: Route(1e8, 3e7)}, now)
        for worker, size in plan.workers.items():
            planner.timed(worker, 0, Timing(size, busy := slowness * size / 64, busy + 0.3, 0.3))
        own = plan.shares[SERVER] / 64
        planner.finished(plan, max(own, 0.3 + busy) if plan.workers else own, [own])
    assert (planner.sooner_on(0, demand) >= dispatcher.FAR_SOONER) == sooner
