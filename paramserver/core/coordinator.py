"""The one way into the core.

Its rules:
- A worker holds at most one lease, and keeps it until it answers or is lost.
- A push counts only if it names the sender's lease and its task is still open. So each task counts once.
- Every push that is staged is later committed or discarded, and an update waits for those that are incomplete.
- Nothing waits for a stuck worker while another could go on, and a wait that is unusually long is reported.
- Outside rounds, a lease takes the version that is current when its turn on the link comes.
"""

from itertools import count

from paramserver.core import events as ev
from paramserver.core.deadlines import Deadlines, Stalls
from paramserver.core.failures import FailureTracker
from paramserver.core.policies.policy import Policy
from paramserver.core.resting import NOISE
from paramserver.core.roster import Member, Roster
from paramserver.core.speed import Speed
from paramserver.core.work import Failure, Kind, Lease, Rules

GATHERING = 0.5
"""Seconds that a loop waits for the rest of the workers once one is at it."""

COUNTED_GATHERING = 10.0
"""The same where each worker adds an item to the update, so that the result depends on who is there."""

RESUMED_GATHERING = 2.0
"""Seconds that a resumed run waits for `min_workers`, some of whom may be gone for good."""


class Coordinator:
    def __init__(self, policy: type[Policy], rules: Rules, *, version: int = 0, first_lease: int = 0) -> None:
        """`first_lease` differs between server processes, so that no lease from before a restart matches."""
        self.version = version
        self.roster = Roster()
        self.policy: Policy | None = None
        """None between loops."""
        self.gathering = False
        self._policy_type = policy
        self._rules = rules
        self._failures = FailureTracker(self.roster, rules.timeout)
        self._deadlines, self._stalls = Deadlines(self.roster, rules), Stalls(rules.timeout)
        self._lease_ids = count(first_lease)
        self._kind: Kind | None = None
        self._begun = False
        self._first_ready_at: float | None = None
        self._weight = 0.0
        self._closed_at = 0.0
        self._incomplete: dict[int, tuple[Lease, ev.Pushed]] = {}
        """By lease. Their tasks are answered, and their workers free."""
        self._out: list[ev.Instruction] = []

    @property
    def workers_needed(self) -> int:
        return 1 if self._begun else self._rules.min_workers

    def verdict_if_none_returns(self) -> ev.Halt | None:
        return self._failures.verdict(float("inf"))

    def handle(self, event: ev.Event, now: float) -> list[ev.Instruction]:
        match event:
            case ev.Opened():
                self._open(event, now)
            case ev.Tick() if self.policy:
                self._tick(self.policy, now)
            case ev.Tick():
                pass
            case ev.Joined(worker, remote):
                self.roster.refile(Member(worker, remote, awaited_since=now if self.policy else self._closed_at))
                self._failures.reconnected(worker)
            case _ if member := self.roster.members.get(event.worker):
                self._hear(member, event, now)
        if self.policy:
            self._advance(self.policy, now)
        instructions, self._out = self._out, []
        return instructions

    def _open(self, event: ev.Opened, now: float) -> None:
        self.policy = self._policy_type(event.ledger, self.roster, self._rules)
        self.gathering, self._first_ready_at = True, None
        for member in self.roster:
            member.awaited_since = now if member.ready else member.awaited_since + now - self._closed_at
            member.ready = member.exhausted = False
            if event.ledger.work.kind is not self._kind:
                member.speed, self._deadlines.latest = Speed(), Speed()
                member.on_trial, member.left_out_until = False, None
            self.roster.refile(member)
        self._kind = event.ledger.work.kind

    def _hear(self, member: Member, event: ev.Event, now: float) -> None:
        lease = member.lease
        match event:
            case ev.Lost(failure=failure):
                self._lose(member, failure, now)
                return
            case ev.AtLoop(lookahead=lookahead):
                member.ready, member.lookahead = True, lookahead
                if not lease:
                    member.stuck = member.passed_over = False
            case ev.Silent():
                member.silent = True
                self._take_back(member)
                self._work_around(member)
            case ev.Heard():
                member.silent = False
            case ev.LinkFree() if lease and lease.version is None and self.policy:
                self._grant(self.policy, member, lease, now)
            case ev.Uploading() if lease and lease.version is not None:
                lease.uploading, lease.since = True, now
                self._deadlines.set(member, lease)
            case ev.Delivered() if lease and lease.id == event.lease:
                self._deliver(member, lease, now)
            case ev.Began() if lease and lease.id == event.lease:
                lease.started = True
                self._deliver(member, lease, now)
            case ev.Pushed() if lease and lease.id == event.lease and lease.version is not None:
                self._take_push(member, lease, event, self.version - lease.version, now)
            case ev.Pushed() if event.lease not in self._incomplete:
                self._out.append(ev.Discard(event.lease))
            case ev.Completed() if event.lease in self._incomplete:
                self._commit(member, *self._incomplete.pop(event.lease))
            case ev.Rejected() if event.lease in self._incomplete:
                task = self._incomplete[event.lease][0].task
                self._instruct(self._failures.rejected(member, task, Failure(member.id, event.reason), now))
                self._reopen(event.lease)
            case ev.Rejected() if lease and lease.id == event.lease:
                if not lease.task.closed:
                    self._instruct(self._failures.rejected(member, lease.task, Failure(member.id, event.reason), now))
                self._end_lease(member, lease, now)
            case ev.HandedBack() if lease and lease.id == event.lease:
                member.exhausted |= event.exhausted and not lease.task.closed
                self._time(member, lease, min(event.samples, lease.task.size), event.busy, event.transfer, now)
                member.missed += 1
                self._end_lease(member, lease, now)
        self.roster.refile(member)
        if self.policy and member.id in self.roster.idle:
            self.policy.freed(member)

    def _deliver(self, member: Member, lease: Lease, now: float) -> None:
        if lease.delivered_at is None and not lease.uploading:
            lease.delivered_at = lease.since = now
            self._deadlines.set(member, lease)

    def _time(self, member: Member, lease: Lease, samples: int, busy: float, transfer: float, now: float) -> None:
        """An answer that comes too late, or a lease that is handed back, still tells how slow the worker is."""
        speed, latest = member.speed, self._deadlines.latest
        overhead = max(0.0, now - lease.granted_at - busy)
        delay = 0.0 if lease.delivered_at is None else max(0.0, now - lease.delivered_at - busy)
        # `transfer` is estimated from downloads. An uplink may be slower than sharing the server's link explains.
        if member.remote and lease.uploading and now - lease.since > len(self.roster) * transfer + NOISE:
            transfer = transfer / 2 + now - lease.since
        # A first download also brings what never changes, or all that was missed.
        slowed = lease.slowed and speed.measurements and not member.on_trial
        if samples:
            speed.record(samples, busy, transfer, delay, overhead)
            self._deadlines.latest = latest if latest.measurements else speed
        elif (lease.slowed or member.on_trial) and (like := speed if speed.measurements else latest).measurements:
            speed.record(1, like.per_sample, transfer, delay, overhead)
        if slowed:
            speed.slow_down(max(transfer, overhead))

    def _take_push(self, member: Member, lease: Lease, push: ev.Pushed, staleness: int, now: float) -> None:
        if self._kind is Kind.OWN:
            lease.task.turns = lease.task.turns[: push.turns]
        self._time(member, lease, lease.task.size, push.busy, push.transfer, now)
        if self.policy and not lease.task.closed and self.policy.admits(staleness):
            self._deadlines.latest, member.on_trial = member.speed, False
            self.policy.accept(lease.task)
            if push.complete:
                self._commit(member, lease, push)
            else:
                self._incomplete[lease.id] = lease, push
            for rival in [other for other in lease.task.leases if other is not lease]:
                self._cancel(rival, now)
        else:
            member.rejected_in_a_row = 0
            member.missed += 1
            self._out.append(ev.Discard(lease.id))
        self._end_lease(member, lease, now)

    def _commit(self, member: Member, lease: Lease, push: ev.Pushed) -> None:
        assert lease.version is not None
        member.rejected_in_a_row, member.counted = 0, True
        self._weight += push.weight
        self._out.append(ev.Commit(lease, self.version - lease.version))

    def _take_back(self, member: Member) -> None:
        for lease in [lease for lease, _ in self._incomplete.values() if lease.worker == member.id]:
            self._reopen(lease.id)

    def _reopen(self, lease: int) -> None:
        """The way back from answered: the rest of the push is not coming."""
        assert self.policy
        task = self._incomplete.pop(lease)[0].task
        self._out.append(ev.Discard(lease))
        self.policy.reopen(task)
        self.policy.abandon(task)

    def _cancel(self, lease: Lease, now: float) -> None:
        if lease.version is not None:
            self._out.append(ev.Recall(lease))
            return
        member = self.roster.members[lease.worker]
        self._end_lease(member, lease, now)
        self.roster.refile(member)

    def _end_lease(self, member: Member, lease: Lease, now: float) -> None:
        member.lease, member.stuck, member.passed_over = None, False, False
        member.awaited_since = now if self.policy else self._closed_at
        lease.task.leases.remove(lease)
        if self.policy and not lease.task.closed:
            self.policy.abandon(lease.task)

    def _lose(self, member: Member, failure: Failure | None, now: float) -> None:
        """Return the worker's unanswered work to the others. What it already pushed still counts."""
        self.roster.remove(member)
        self._take_back(member)
        if lease := member.lease:
            if failure and lease.answerable:
                self._instruct(self._failures.died(lease.task, failure, now))
            self._end_lease(member, lease, now)
        if self.policy:
            self.policy.release(member)

    def _instruct(self, verdict: ev.Instruction | None) -> None:
        if verdict:
            self._out.append(verdict)

    def _tick(self, policy: Policy, now: float) -> None:
        for member in self.roster:
            if (lease := member.lease) and lease.version is not None:
                # Another worker may have shown by now how long a task takes.
                if not member.speed.measurements:
                    self._deadlines.set(member, lease)
                lease.slowed |= lease.moving and lease.due is not None and now > lease.due
            # Gathering has a voice of its own, and `min_workers` may make it long.
            if lease or not self.gathering:
                member.stuck = self._deadlines.stuck(member, now)
                self.roster.refile(member)
            if member.late(now):
                self._work_around(member)
            if member.stuck and not member.passed_over:
                self._pass_over(policy, member, now)
        self._instruct(self._failures.verdict(now))
        if self.gathering or not self.roster.members:
            self._stalls.restart(now)
        elif seconds := self._stalls.due(now):
            self._out.append(ev.Stalled(seconds))

    def _pass_over(self, policy: Policy, member: Member, now: float) -> None:
        lease, dropped = member.lease, False
        if lease and not lease.task.closed:
            waiting = any(other.ready and not other.silent and not other.lease for other in self.roster)
            if policy.ledger.work.portable or not waiting:
                return
            dropped = True
            policy.abandon(lease.task)
            self._out += [ev.Discard(lease.id), ev.Recall(lease)]
        elif not any(other.ready and not other.stuck for other in self.roster):
            return
        member.passed_over = True
        self._out.append(ev.Stuck(member.id, now - (lease.granted_at if lease else member.awaited_since), dropped))

    def _work_around(self, member: Member) -> None:
        if self.policy:
            self.policy.release(member)
            if member.lease and not member.lease.task.closed and self.policy.duplicates(member):
                self.policy.abandon(member.lease.task)

    def _advance(self, policy: Policy, now: float) -> None:
        if any(isinstance(instruction, ev.Halt) for instruction in self._out):
            return
        if not self._incomplete and policy.update_due(self.version, now):
            self._update(policy)
            self._stalls.updated(now)
        if policy.ledger.finished or self._all_ran_out(policy):
            self.policy, self._closed_at = None, now
            self._out.append(ev.Finish())
            return
        if self.gathering and not self._gathered(now):
            return
        for member, task in policy.assign(self.version, now):
            member.lease = lease = Lease(next(self._lease_ids), member.id, task, bool(task.failures or task.leases))
            task.leases.append(lease)
            self.roster.refile(member)
            if member.remote and not policy.rounds:
                self._out.append(ev.AwaitLink(member.id))
            else:
                self._grant(policy, member, lease, now)
        self._out += policy.notices
        policy.notices.clear()

    def _grant(self, policy: Policy, member: Member, lease: Lease, now: float) -> None:
        lease.version, lease.granted_at, lease.since = self.version, now, now
        self._deadlines.set(member, lease)
        self._out.append(ev.Grant(lease, policy.upcoming(member), member.counted))
        member.counted = False

    def _update(self, policy: Policy) -> None:
        if self._weight > 0:
            self.version += policy.versions_in(policy.answered)
        self._weight = 0.0
        self._failures.updated()
        steps = policy.apply()
        others_computing = any(
            member.lease and member.lease.version is not None and not member.lease.task.closed for member in self.roster
        )
        self._out.append(ev.Update(steps, others_computing))

    def _all_ran_out(self, policy: Policy) -> bool:
        return (
            policy.ledger.work.kind is Kind.OWN
            and not policy.ledger.outstanding
            and any(member.exhausted for member in self.roster)
            and all(member.exhausted or member.stuck for member in self.roster)
        )

    def _gathered(self, now: float) -> bool:
        ready = len(self.roster.idle)
        if not ready:
            return False
        if self._first_ready_at is None:
            self._first_ready_at = now
        waited = now - self._first_ready_at
        if ready < self.workers_needed and not (self.version and waited > RESUMED_GATHERING):
            return False
        if self.roster.awaited and waited < (GATHERING if self._kind is Kind.BATCHES else COUNTED_GATHERING):
            return False
        self.gathering, self._begun = False, True
        self._stalls.restart(now)
        return True
