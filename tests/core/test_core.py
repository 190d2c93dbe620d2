"""The core's decisions, with events and a fake clock."""

from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paramserver.core import events as ev
from paramserver.core.engine import Engine
from paramserver.core.ledger import Ledger
from paramserver.core.loops import Loops
from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.local import LocalPolicy
from paramserver.core.policies.sync import SyncPolicy
from paramserver.core.splitting import whole_parts
from paramserver.core.work import Failure, Kind, Rules, TaskState, Work


def batches(size, count):
    return Work(Kind.BATCHES, size * count, tuple(accumulate([size] * count)))


class Cluster:
    def __init__(self, work, workers, policy=SyncPolicy, remote=False, **rules):
        self.core, self.now = Engine(Loops(policy, Rules(**{"min_workers": workers} | rules))), 0.0
        self.leases, self.upcoming, self.granted_at, self.log = {}, {}, {}, []
        self.remote = remote
        self.tell(ev.Opened(Ledger(work)))
        for worker in range(workers):
            self.join(worker)

    def tell(self, event):
        instructions = self.core.handle(event, self.now)
        self.log += instructions
        for grant in [each for each in instructions if isinstance(each, ev.Grant)]:
            worker = grant.lease.worker
            self.leases[worker], self.upcoming[worker], self.granted_at[worker] = grant.lease, grant.upcoming, self.now
            if not self.remote:
                self.tell(ev.Delivered(worker, grant.lease.id))
                self.tell(ev.Began(worker, grant.lease.id))

    def join(self, worker):
        self.tell(ev.Joined(worker, self.remote))
        self.tell(ev.AtLoop(worker))

    def samples(self, worker):
        return [position for turn in self.leases[worker].task.turns for position in turn]

    def answer(self, worker, transfer=0.0):
        lease = self.leases.pop(worker)
        self.tell(ev.Pushed(worker, lease.id, 1.0, self.now - self.granted_at[worker] - transfer, transfer))

    def reject(self, worker):
        self.tell(ev.Rejected(worker, self.leases.pop(worker).id, "NaN"))

    def die(self, worker, crash=True):
        self.leases.pop(worker, None)
        self.tell(ev.Lost(worker, Failure(worker, "died", crash=crash)))

    def wait(self, seconds):
        self.now += seconds
        self.tell(ev.Tick())

    def work(self, seconds_a_sample, *, updates, transfers=None):
        """Let each worker compute at its speed, for this many more updates."""
        transfers, goal = transfers or {}, len(self.given(ev.Update)) + updates

        def done_at(worker):
            computing = seconds_a_sample[worker] * self.leases[worker].task.size
            return self.granted_at[worker] + computing + transfers.get(worker, 0)

        while len(self.given(ev.Update)) < goal and not self.given(ev.Finish):
            worker = min(self.leases, key=done_at)
            if done_at(worker) > self.now + 0.05:
                self.wait(0.05)
            else:
                self.now = max(self.now, done_at(worker))
                self.answer(worker, transfers.get(worker, 0))

    def given(self, kind):
        return [instruction for instruction in self.log if isinstance(instruction, kind)]

    @property
    def counted(self):
        return sorted(p for accept in self.given(ev.Commit) for turn in accept.lease.task.turns for p in turn)


def test_training_waits_for_min_workers():
    cluster = Cluster(batches(8, 1), workers=1, min_workers=2)
    cluster.wait(100)
    assert not cluster.leases
    cluster.join(1)
    assert (cluster.samples(0), cluster.samples(1)) == ([0, 1, 2, 3], [4, 5, 6, 7])


def test_a_dead_workers_share_is_computed_once():
    cluster = Cluster(batches(8, 1), workers=2)
    cluster.die(0)
    cluster.answer(1)
    cluster.answer(1)
    assert cluster.counted == list(range(8))
    assert len(cluster.given(ev.Update)) == len(cluster.given(ev.Finish)) == 1


@pytest.mark.parametrize("policy", [SyncPolicy, AsyncPolicy])
def test_the_timings_of_a_lost_worker_are_not_kept(policy):
    cluster = Cluster(batches(8, 4), workers=2, policy=policy)
    cluster.wait(0.1)
    cluster.answer(0), cluster.answer(1)
    records = cluster.core.scheduler.planner.records
    assert 0 in records
    cluster.die(0)
    assert 0 not in records and 1 in records


def test_with_no_worker_left_a_newcomer_finishes_the_batch():
    cluster = Cluster(batches(8, 1), workers=2)
    cluster.answer(1)
    cluster.die(1)
    cluster.die(0)
    cluster.wait(1000)
    assert not cluster.given(ev.Update)
    cluster.join(2)
    cluster.answer(2)
    assert cluster.counted == list(range(8))


def test_a_share_has_two_samples_where_the_batch_allows():
    cluster = Cluster(batches(5, 1), workers=4)
    assert sorted(lease.task.size for lease in cluster.leases.values()) == [2, 3]


def test_the_indices_sent_ahead_are_the_next_lease():
    cluster = Cluster(batches(8, 3), workers=2)
    (promised,) = cluster.upcoming[0]
    cluster.work([0.01, 0.01], updates=1)
    assert cluster.leases[0].task is promised


@pytest.mark.parametrize("winner", [0, 1])
def test_a_late_lease_is_duplicated_and_the_first_answer_wins(winner):
    cluster = Cluster(batches(8, 6), workers=2)
    cluster.work([0.01, 0.01], updates=5)
    cluster.wait(0.04)
    cluster.answer(1)
    cluster.wait(0.1)
    assert 1 not in cluster.leases
    cluster.wait(0.5)
    assert cluster.samples(1) == cluster.samples(0)
    cluster.answer(winner)
    assert [cancel.lease.worker for cancel in cluster.given(ev.Cancel)] == [1 - winner]
    cluster.answer(1 - winner)
    assert cluster.counted == list(range(48))


def test_shares_follow_speed():
    cluster = Cluster(batches(100, 30), workers=2)
    cluster.work([0.001, 0.004], updates=10)
    assert cluster.leases[0].task.size == pytest.approx(80, abs=1)


def test_shares_allow_for_transfer_time():
    cluster = Cluster(batches(100, 30), workers=2)
    cluster.work([0.01, 0.01], updates=10, transfers={1: 0.4})
    assert cluster.leases[0].task.size == pytest.approx(70, abs=1)


def test_a_slight_difference_in_speed_keeps_shares_even():
    cluster = Cluster(batches(100, 30), workers=2)
    cluster.work([0.0100, 0.0105], updates=10)
    assert cluster.leases[0].task.size == 50


def test_a_worker_that_would_only_delay_is_left_out_and_tried_again():
    cluster = Cluster(batches(100, 5000), workers=2)
    cluster.work([0.001, 0.001], updates=10, transfers={1: 0.3})
    assert [notice.worker for notice in cluster.given(ev.LeftOut)] == [1]
    began = cluster.now
    cluster.work([0.001, 0.001], updates=200, transfers={1: 0.3})
    assert cluster.now - began < 1.06 * 200 * 0.1
    cluster.work([0.001, 0.001], updates=150)
    assert cluster.leases[1].task.size == 50
    assert len(cluster.given(ev.LeftOut)) == 1


def test_outside_rounds_a_lease_takes_the_version_of_its_turn_on_the_link():
    cluster = Cluster(batches(2, 9), workers=2, policy=AsyncPolicy, remote=True)
    assert not cluster.leases and cluster.given(ev.AwaitLink) == [ev.AwaitLink(0), ev.AwaitLink(1)]
    cluster.tell(ev.LinkFree(0))
    cluster.answer(0)
    cluster.tell(ev.LinkFree(1))
    assert cluster.leases[1].version == cluster.core.scheduler.version == 1


def answer_in_part(cluster, worker):
    lease = cluster.leases.pop(worker)
    cluster.tell(ev.Pushed(worker, lease.id, 1.0, complete=False))
    return lease


def test_an_update_waits_for_the_rest_of_a_push():
    cluster = Cluster(batches(8, 1), workers=2)
    lease = answer_in_part(cluster, 0)
    cluster.answer(1)
    assert lease.task.state is TaskState.ANSWERED and not cluster.given(ev.Update)
    cluster.tell(ev.Completed(0, lease.id))
    assert lease.task.state is TaskState.APPLIED and cluster.counted == list(range(8))


@pytest.mark.parametrize("mishap", [ev.Lost(0), ev.Silent(0), None])
def test_an_answered_share_opens_again_if_the_rest_of_its_push_cannot_come(mishap):
    cluster = Cluster(batches(8, 1), workers=2)
    lease = answer_in_part(cluster, 0)
    cluster.answer(1)
    cluster.tell(mishap or ev.Rejected(0, lease.id, "NaN"))
    assert cluster.given(ev.Discard) == [ev.Discard(lease.id)]
    cluster.tell(ev.Completed(0, lease.id))
    assert cluster.leases[1].task is lease.task and not cluster.given(ev.Update)
    cluster.answer(1)
    assert cluster.counted == list(range(8)) and len(cluster.given(ev.Update)) == 1


def test_even_shares_ignore_speed():
    cluster = Cluster(batches(100, 30), workers=2, even=True)
    cluster.work({0: 0.001, 1: 0.1}, updates=20)
    assert [cluster.leases[worker].task.size for worker in (0, 1)] == [50, 50]


def test_a_share_that_fails_on_two_workers_stops_the_run_before_a_third():
    cluster = Cluster(batches(6, 1), workers=3)
    poison = cluster.leases[0].task
    cluster.answer(1)
    cluster.answer(2)
    cluster.die(0)
    (second,) = cluster.leases
    cluster.die(second)
    cluster.wait(15)
    (halt,) = cluster.given(ev.Halt)
    assert halt.task is poison
    assert not cluster.leases


def test_a_crash_that_first_looks_like_silence_does_not_reach_a_third_worker():
    cluster = Cluster(batches(6, 1), workers=3)
    cluster.answer(1)
    cluster.answer(2)
    cluster.tell(ev.Silent(0))
    (second,) = cluster.leases.keys() - {0}
    cluster.tell(ev.Silent(second))
    cluster.die(0)
    assert list(cluster.leases) == [second]
    cluster.die(second)
    cluster.wait(15)
    assert cluster.given(ev.Halt) and not cluster.leases


def test_machines_that_die_together_do_not_count_against_each_others_shares():
    cluster = Cluster(batches(4, 1), workers=2)
    cluster.answer(1)
    cluster.remote = True  # So that nobody reports starting.
    cluster.die(0)
    cluster.die(1)
    cluster.wait(15)
    assert not cluster.given(ev.Halt)


def test_a_rejected_share_waits_for_another_worker():
    cluster = Cluster(batches(4, 1), workers=2)
    cluster.reject(0)
    assert 0 not in cluster.leases
    cluster.answer(1)
    cluster.answer(1)
    assert cluster.counted == [0, 1, 2, 3]


def test_a_lone_worker_does_not_retry_for_ever():
    cluster = Cluster(batches(4, 1), workers=1)
    for _ in range(3):
        cluster.reject(0)
    assert cluster.given(ev.Halt)


def test_a_worker_whose_every_push_is_rejected_is_dismissed():
    cluster = Cluster(batches(4, 20), workers=2)
    while not cluster.given(ev.Dismiss):
        cluster.reject(0) if 0 in cluster.leases else cluster.answer(1)
    assert cluster.given(ev.Dismiss)[0].worker == 0
    assert not cluster.given(ev.Halt)


def test_a_cut_connection_is_not_held_against_the_share():
    cluster = Cluster(batches(4, 1), workers=2)
    cluster.answer(1)
    cluster.die(0)
    cluster.join(0)
    cluster.die(1)
    cluster.answer(0)
    assert cluster.counted == [0, 1, 2, 3]
    assert not cluster.given(ev.Halt)


@pytest.mark.parametrize("bound", [0, 1, 4])
def test_bounded_staleness_holds_and_starves_nobody(bound):
    cluster = Cluster(batches(16, 300), workers=8, policy=AsyncPolicy, max_staleness=bound)
    cluster.work([0.001] * 7 + [0.01], updates=10_000)
    accepts = cluster.given(ev.Commit)
    assert cluster.counted == list(range(4800))
    assert max(accept.staleness for accept in accepts) == bound
    slow_leases = [grant for grant in cluster.given(ev.Grant) if grant.lease.worker == 7]
    assert sum(accept.lease.worker == 7 for accept in accepts) == len(slow_leases) > 20
    assert sum(update.steps for update in cluster.given(ev.Update)) == 300


def test_unbounded_async_never_waits():
    cluster = Cluster(batches(8, 50), workers=2, policy=AsyncPolicy)
    for _ in range(20):
        cluster.answer(0)
    assert len(cluster.given(ev.Update)) == 10
    cluster.answer(1)
    assert cluster.given(ev.Commit)[-1].staleness == 10


def test_in_local_mode_a_faster_worker_takes_more_steps():
    cluster = Cluster(batches(8, 500), workers=2, policy=LocalPolicy, local_steps=20)
    cluster.work([0.001, 0.004], updates=3)
    assert [len(cluster.leases[worker].task.turns) for worker in (0, 1)] == [20, 5]
    assert {len(turn) for turn in cluster.leases[1].task.turns} == {4}


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=20), st.integers(0, 1000), st.integers(1, 2))
def test_whole_parts_lose_no_sample(parts, spare, least):
    total = least * len(parts) + spare
    sizes = whole_parts(total, parts, least)
    assert sum(sizes) == total
    assert min(sizes) >= least
