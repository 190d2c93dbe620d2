"""Shares of parallel calls follow their true cost, with a fake clock."""

import random

import pytest

from paramserver.core import splitting
from paramserver.core.sharing import Sharing
from paramserver.core.splitting import SERVER, Cost, Split, even_split


class Machines:
    def __init__(self, workers, server=0.01, samples=100, fixed=0.0, unseen=0.0, slowdown=1.0, one_link=False):
        """`workers` gives each one's seconds a sample and for transfers.

        `unseen` is added to a step that spreads, and `slowdown` multiplies the computing in it. With `one_link`, each
        worker's transfers take as long as those of all.
        """
        self.costs, self.samples = {SERVER: (server, 0.0), **dict(enumerate(workers))}, samples
        self.fixed, self.unseen, self.slowdown, self.one_link = fixed, unseen, slowdown, one_link
        self.sharing, self.now = Sharing(), 0.0

    def train(self, steps, *, ready=True):
        """The mean seconds a step."""
        began = self.now
        for _ in range(steps):
            split = self.sharing.plan(self.samples, 1, list(self.costs)[1:] if ready else [], self.now)
            times = []
            for machine, size in {SERVER: split.own, **split.workers}.items():
                busy, transfer = self.fixed + self.costs[machine][0] * size, self.costs[machine][1]
                busy *= self.slowdown if split.workers else 1
                transfer *= len(split.workers) if self.one_link else 1
                times.append(busy + transfer)
                if split.workers:
                    self.sharing.costs[machine].forward.timed(size, busy, transfer, 0.0)
            self.now += max(times) + self.unseen * bool(split.workers)
        return (self.now - began) / steps


def test_even_shares_differ_by_one_at_most_and_are_never_too_small():
    assert even_split(11, 1, [4, 7]) == Split(4, {4: 4, 7: 3})
    assert even_split(5, 2, [4, 7]) == Split(3, {4: 2})
    assert even_split(1, 1, [4]) == Split(1, {})


def test_the_server_needs_no_transfer_so_it_takes_more():
    machines = Machines([(0.01, 0.1)] * 2)
    machines.train(10)
    assert machines.sharing.split == Split(40, {0: 30, 1: 30})
    assert machines.sharing.speedup() == pytest.approx(2.5)


def test_a_slow_worker_gets_what_it_can_finish_with_the_others():
    machines = Machines([(0.01, 0), (0.04, 0)], samples=90)
    machines.train(10)
    assert machines.sharing.split == Split(40, {0: 40, 1: 10})


def test_a_worker_that_would_not_shorten_the_step_gets_no_share_and_costs_little_to_try_again():
    machines = Machines([(0.01, 0), (0.01, 3.0)])
    machines.train(5)
    assert list(machines.sharing.split.workers) == [0]
    assert machines.train(3000) < 1.05 * 0.5
    machines.costs[1] = 0.01, 0
    machines.train(1000)
    assert list(machines.sharing.split.workers) == [0, 1]


@pytest.mark.parametrize("cost", [{"fixed": 0.005, "unseen": 0.003}, {"unseen": 0.5}])
def test_where_spreading_only_looks_quicker_the_server_ends_up_alone(cost):
    machines = Machines([(1e-5, 0)] * 3, server=1e-5, **cost)
    alone = machines.train(10, ready=False)
    machines.train(30)
    assert machines.sharing.alone_is_quicker
    assert machines.train(30_000) < 1.05 * alone


@pytest.mark.parametrize(("slowdown", "spreads"), [(1.0, True), (1.5, False)])
def test_a_modest_gain_is_timed_within_twenty_steps_however_long_they_are(slowdown, spreads):
    machines = Machines([(0.1, 5.0 * slowdown)], server=0.1, slowdown=slowdown)
    machines.train(20)
    assert machines.train(50) == pytest.approx(7.5 if spreads else 10)
    assert bool(machines.sharing.split.workers) == spreads


@pytest.mark.parametrize("workers", [3, 5])
def test_fewer_workers_are_used_where_all_of_them_would_fill_the_servers_link(workers):
    machines = Machines([(0.01, 0.35)] * workers, one_link=True)
    machines.train(40)
    # The server alone takes 1 s, and with one worker 0.68 s, with two 0.8 s and with three 1.06 s.
    assert machines.train(500) < 0.85


def test_a_long_step_is_seldom_spent_on_timing_the_server_alone():
    machines = Machines([(0.1, 0)] * 4, server=0.1)
    assert machines.train(100) == pytest.approx(2.0)
    assert machines.train(20_000) < 1.03 * 2.0


def cost(forward, backward, *, exposed=(0, 0), wire=(0, 0), size=10):
    made = Cost()
    for half, each, beyond, link in zip((made.forward, made.backward), (forward, backward), exposed, wire, strict=True):
        half.timed(size, each * size, beyond, link)
    return made


def test_workers_whose_link_binds_keep_the_samples_that_its_time_hides():
    # 10 samples took 0.1 s of the 0.3 s that their weights took, so 30 would end no later.
    costs = {SERVER: cost(0.01, 0)} | {worker: cost(0.01, 0, exposed=(0.2, 0), wire=(0.3, 0)) for worker in (0, 1)}
    assert splitting.seconds(splitting.quickest(90, 1, costs), costs) == pytest.approx(0.3)


def test_the_split_is_within_two_percent_of_the_best_of_all():
    chance = random.Random(0)
    for _ in range(40):
        exposed, wire = ((chance.uniform(0, 0.3), chance.uniform(0, 0.3)) for _ in range(2))
        costs = {
            each: cost(speed, 2 * speed, **({} if each == SERVER else {"exposed": exposed, "wire": wire}))
            for each, speed in ((each, chance.uniform(0.005, 0.03)) for each in (SERVER, 0, 1))
        }
        every = (Split(own, {0: first, 1: 48 - own - first}) for own in range(1, 47) for first in range(1, 48 - own))
        best = min(splitting.seconds(split, costs) for split in every)
        assert splitting.seconds(splitting.quickest(48, 1, costs), costs) <= 1.02 * best
