"""Stuck workers, slow links and the waits for them, with events and a fake clock."""

import pytest

from paramserver.core import events as ev
from paramserver.core.ledger import Ledger
from paramserver.core.modes import MODES
from paramserver.core.policies.local import LocalPolicy
from paramserver.core.policies.sync import SyncPolicy
from paramserver.core.work import Kind, Work
from tests.core.test_core import Cluster, batches

LOOPS = {
    "batches": batches(8, 40),
    "items": Work(Kind.ITEMS, 60),
    "items with a limit": Work(Kind.ITEMS, 1000, limit=30),
    "steps": Work(Kind.STEPS, limit=30),
    "own data": Work(Kind.OWN, limit=30),
}
FOR_EVER = 1e9


def work_until_finished(cluster, speeds, seconds):
    while not cluster.given(ev.Finish):
        assert cluster.now < seconds
        cluster.wait(0.1)
        for worker in [worker for worker in cluster.leases if speeds[worker] < FOR_EVER]:
            cluster.answer(worker)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_stuck_worker_is_worked_around(mode, loop):
    cluster = Cluster(LOOPS[loop], workers=2, policy=MODES[mode].policy, local_steps=2)
    cluster.work([0.01, 0.01], updates=2)
    work_until_finished(cluster, [FOR_EVER, 0.01], seconds=30)
    if not LOOPS[loop].portable:
        (notice,) = cluster.given(ev.Stuck)
        assert notice.worker == 0 and notice.dropped
    elif not LOOPS[loop].limit:
        assert cluster.counted == list(range(LOOPS[loop].size))
    assert not cluster.given(ev.Halt)


def test_a_turn_that_is_only_long_is_waited_for():
    cluster = Cluster(LOOPS["steps"], workers=2)
    cluster.work([3, 3], updates=3)
    cluster.work([40, 3], updates=1)
    assert len(cluster.given(ev.Commit)) == 8 and not cluster.given(ev.Stuck)


def test_a_turn_that_was_dropped_does_not_count_later_and_its_worker_is_used_again():
    cluster = Cluster(LOOPS["steps"], workers=2)
    cluster.work([0.01, 0.01], updates=2)
    dropped = cluster.leases[0]
    cluster.work([FOR_EVER, 0.01], updates=2)
    cluster.answer(0)
    cluster.work([0.01, 0.01], updates=2)
    commits = [commit.lease for commit in cluster.given(ev.Commit)]
    assert dropped not in commits and {lease.worker for lease in commits[-2:]} == {0, 1}


def test_two_workers_stuck_on_one_share_leave_it_to_a_third():
    cluster = Cluster(batches(6, 3), workers=3)
    cluster.work([0.01] * 3, updates=2)
    cluster.answer(1)
    cluster.answer(2)
    cluster.wait(1)
    (second,) = cluster.leases.keys() - {0}
    work_until_finished(cluster, {3 - second: 0.01, 0: FOR_EVER, second: FOR_EVER}, seconds=18)
    assert cluster.counted == list(range(18))


def test_a_first_share_that_never_ends_goes_to_a_newcomer():
    cluster = Cluster(batches(4, 2), workers=1)
    cluster.join(1)
    work_until_finished(cluster, [FOR_EVER, 0.01], seconds=16)


def test_own_data_ends_without_a_worker_that_never_comes_and_the_next_loop_does_not_wait_for_it():
    cluster = Cluster(Work(Kind.OWN), workers=1)
    cluster.tell(ev.Joined(1))
    cluster.tell(ev.HandedBack(0, cluster.leases.pop(0).id, exhausted=True))
    work_until_finished(cluster, {}, seconds=61)
    assert cluster.now > 60 and [notice.worker for notice in cluster.given(ev.Stuck)] == [1]
    cluster.tell(ev.Opened(Ledger(Work(Kind.OWN))))
    cluster.tell(ev.AtLoop(0))
    assert 0 in cluster.leases


def test_a_long_evaluation_does_not_make_a_newcomer_look_stuck():
    cluster = Cluster(batches(4, 1), workers=1)
    cluster.tell(ev.Joined(1))
    cluster.answer(0)
    cluster.wait(1000)
    cluster.tell(ev.Opened(Ledger(batches(4, 1))))
    cluster.tell(ev.AtLoop(0))
    for _ in range(3):
        cluster.wait(1)
    assert cluster.leases and not cluster.given(ev.Stuck)


def test_a_stall_is_reported_ever_more_seldom_and_a_slow_pace_is_none():
    cluster = Cluster(batches(4, 10), workers=1)
    for _ in range(130):
        cluster.wait(1)
    assert [notice.seconds for notice in cluster.given(ev.Stalled)] == [15, 30, 60, 120]
    cluster.answer(0)
    cluster.wait(200)
    assert len(cluster.given(ev.Stalled)) == 4


@pytest.mark.parametrize("returns", [True, False])
def test_two_workers_lost_on_one_share_count_against_it_only_if_they_stay_away(returns):
    cluster = Cluster(batches(3, 1), workers=3)
    cluster.wait(16)
    holders = list(cluster.leases)
    for worker in holders:
        cluster.die(worker)
    cluster.wait(14)
    assert len(holders) == 2 and cluster.given(ev.Disputed) and not cluster.leases and not cluster.given(ev.Halt)
    assert cluster.core.scheduler.verdict_if_none_returns()
    if returns:
        cluster.join(holders[0])
    cluster.wait(2)
    assert bool(cluster.leases) == returns != bool(cluster.given(ev.Halt))


class Network(Cluster):
    """Worker 0 is on the server's machine. Worker 1's transfers take `down` and `up` seconds."""

    def __init__(self, down, up, per_sample=0.001, policy=SyncPolicy, **rules):
        self.down, self.up, self.per_sample, self.agenda, self.steps = down, up, per_sample, [], []
        super().__init__(batches(100, 10**5), workers=0, policy=policy, min_workers=2, **rules)
        for worker in (0, 1):
            self.tell(ev.Joined(worker, remote=bool(worker)))
        for worker in (0, 1):
            self.tell(ev.AtLoop(worker))

    def tell(self, event):
        for instruction in self.core.handle(event, self.now):
            if isinstance(instruction, ev.Grant):
                self.agenda.append((self.now, self.serve(instruction.lease)))
            elif isinstance(instruction, ev.Update):
                self.steps.append(self.now)
            elif isinstance(instruction, ev.Notice):
                self.log.append(instruction)

    def serve(self, lease):
        worker, busy = lease.worker, lease.task.size * self.per_sample
        yield self.down * worker
        self.tell(ev.Delivered(worker, lease.id))
        # The server measures a link by its downloads alone.
        estimate = 2 * self.down * worker
        if lease.task.closed:
            return self.tell(ev.HandedBack(worker, lease.id, transfer=estimate))
        yield busy
        self.tell(ev.Uploading(worker, lease.id))
        yield self.up * worker
        self.tell(ev.Pushed(worker, lease.id, 1.0, busy, estimate))

    def train(self, steps):
        """The seconds that each took."""
        first, began = len(self.steps), self.now
        while len(self.steps) < first + steps:
            at, serving = entry = min(self.agenda, key=lambda entry: entry[0])
            if at > self.now + 0.05:
                self.wait(0.05)
                continue
            self.agenda.remove(entry)
            self.now = max(self.now, at)
            if (pause := next(serving, None)) is not None:
                self.agenda.append((self.now + pause, serving))
        return [end - start for start, end in zip([began, *self.steps[first:]], self.steps[first:], strict=False)]


@pytest.mark.parametrize("transfer", [0.06, 0.3, 2, 30])
def test_a_link_too_slow_to_help_costs_under_a_twentieth_of_one_machines_time(transfer):
    network = Network(transfer, transfer)
    assert sum(network.train(1000)) < 1.05 * 1000 * 0.1
    notice = network.given(ev.LeftOut)[0]
    assert notice.worker == 1 and notice.link == pytest.approx(2 * transfer) and notice.without == pytest.approx(0.1)


@pytest.mark.parametrize("up", [0.12, 0.25, 2.5])
def test_an_uplink_that_is_slow_from_the_first_step_is_noticed_though_downloads_are_quick(up):
    network = Network(0.01, up)
    assert sum(network.train(1000)) < 1.05 * 1000 * 0.1
    notice = network.given(ev.LeftOut)[0]
    assert notice.worker == 1 and notice.link == pytest.approx(0.01 + up)


def test_an_upload_that_only_waited_for_the_other_workers_is_not_held_against_its_link():
    network = Network(0.1, 0.3, per_sample=0.1)
    network.train(10)
    assert network.core.scheduler.planner.record(1).costs[0].estimate.delay == pytest.approx(0.2)


@pytest.mark.parametrize("policy", [SyncPolicy, LocalPolicy])
@pytest.mark.parametrize(("down", "up"), [(0.5, 0.5), (2.5, 2.5), (0.01, 2.5), (2.5, 0.01)])
def test_a_link_that_turns_slow_costs_one_slow_step_and_is_used_again_when_it_recovers(policy, down, up):
    network = Network(0.01, 0.01, policy=policy, local_steps=2)
    usual = network.train(20)[-1]
    alone = 0.1 * (2 if policy is LocalPolicy else 1)
    network.down, network.up = down, up
    steps = network.train(500)
    assert sum(step > 2 * alone for step in steps) == 1 and max(steps) < 0.7 and sum(steps) < 1.05 * 500 * alone
    network.down = network.up = 0.01
    assert network.train(200)[-1] == pytest.approx(usual)
    assert not network.core.scheduler.planner.resting(1, network.now)


def test_even_shares_keep_a_slow_link():
    network = Network(0.2, 0.2, even=True)
    assert network.train(20)[-1] == pytest.approx(0.45) and not network.log
