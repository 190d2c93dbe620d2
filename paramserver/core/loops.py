"""The scheduler of `join`: each loop's tasks come from its mode's policy, and the engine's answers become updates.

Its rules:
- A worker gets a lease only when it holds none.
- A batch whose shares do not add up, or have lost one that they exchange with, is computed again whole.
- An update waits for the answers that are incomplete.
- Nothing waits for a stuck worker while another could go on, and a wait that is unusually long is reported.
"""

from paramserver.core import events as ev
from paramserver.core.cost import Timing
from paramserver.core.deadlines import UNTIMED, Stalls
from paramserver.core.failures import FailureTracker
from paramserver.core.planner import NOISE, Planner
from paramserver.core.policies.policy import Policy
from paramserver.core.roster import History, Member
from paramserver.core.scheduler import Assignments, Scheduler
from paramserver.core.work import Failure, Kind, Lease, Rules, Task

GATHERING = 0.5
"""Seconds that a loop waits for the rest of the workers once one is at it."""

COUNTED_GATHERING = 10.0
"""The same where each worker adds an item to the update, so that the result depends on who is there."""

RESUMED_GATHERING = 2.0
"""Seconds that a resumed run waits for `min_workers`, some of whom may be gone for good."""


class Loops(Scheduler):
    def __init__(self, policy: type[Policy], rules: Rules, *, version: int = 0) -> None:
        super().__init__(rules)
        self.version = version
        self.policy: Policy | None = None
        """None between loops."""
        self.gathering = False
        self.planner = Planner(1, server=False)
        self._policy_type = policy
        self._failures, self._stalls = FailureTracker(self.roster, rules.timeout), Stalls(rules.timeout)
        self._kind: Kind | None = None
        self._begun = False
        self._first_ready_at: float | None = None
        self._weight = self._closed_at = 0.0

    @property
    def workers_needed(self) -> int:
        return 1 if self._begun else self.rules.min_workers

    def verdict_if_none_returns(self) -> ev.Halt | None:
        return self._failures.verdict(float("inf"))

    def hear(self, event: ev.Event, now: float) -> None:
        match event:
            case ev.Opened():
                self._open(event, now)
            case ev.Joined(worker):
                self.roster.members[worker].free_since = now
                self.planner.records.pop(worker, None)
                self._failures.reconnected(worker)
            case ev.AtLoop(worker, lookahead):
                member = self.roster.members[worker]
                member.ready, member.lookahead = True, lookahead
                if not member.leases:
                    member.stuck = member.passed_over = False
            case ev.Exchanged() if self.policy:
                self.policy.cutting.exchanges = True
            case ev.Tick() if self.policy:
                self._instruct(self._failures.verdict(now))
                if self.gathering or not self.roster.members:
                    self._stalls.restart(now)
                elif seconds := self._stalls.due(now):
                    self.out.append(ev.Stalled(seconds))

    def _open(self, event: ev.Opened, now: float) -> None:
        if event.ledger.work.kind is not self._kind:
            self.planner, self.deadlines.latest = Planner(1, server=False), History()
        self.policy = self._policy_type(event.ledger, self.roster, self.rules, self.planner)
        self.policy.cutting = event.cutting
        self.gathering, self._first_ready_at = True, None
        for member in self.roster:
            # The time between loops does not count as waiting for a worker.
            member.free_since = now if member.ready else now - max(0.0, self._closed_at - member.free_since)
            member.ready = member.exhausted = False
            if event.ledger.work.kind is not self._kind:
                member.history = History()
            self.roster.refile(member)
        self._kind = event.ledger.work.kind

    def assign(self, now: float, *, settled: bool) -> Assignments:
        if not (policy := self.policy) or any(isinstance(instruction, ev.Halt) for instruction in self.out):
            return
        if tasks := policy.spoiled(settled=settled):
            self.out += [ev.Cancel(lease) for task in tasks for lease in task.leases if not lease.cancelled]
            for lease in (lease for task in tasks for lease in task.leases):
                lease.cancelled = True
            if not settled:
                return
            self._weight = 0.0
            self.out.append(ev.Redo(policy.cutting.whole_because))
            policy.redo()
        elif settled and policy.update_due(self.version, now):
            self._update(policy)
            self._stalls.updated(now)
        if policy.ledger.finished or self._all_ran_out(policy):
            self.policy, self._closed_at = None, now
            self.out.append(ev.Finish())
        elif not self.gathering or self._gathered(now):
            yield from policy.assign(self.version, now)
            self.out += self.planner.notices
            self.planner.notices.clear()

    def timed(self, member: Member, lease: Lease, answer: ev.Pushed | ev.HandedBack, now: float) -> None:
        task, busy, transfer = lease.task, answer.busy, answer.transfer
        if self._kind is Kind.OWN and isinstance(answer, ev.Pushed):
            task.turns = task.turns[: answer.turns]
        samples = task.size if isinstance(answer, ev.Pushed) else min(answer.samples, task.size)
        overhead = max(0.0, now - lease.granted_at - busy)
        # `transfer` is estimated from downloads. An uplink may be slower than sharing the server's link explains.
        if member.remote and lease.uploading and now - lease.since > len(self.roster) * transfer + NOISE:
            transfer = transfer / 2 + now - lease.since
        # A first download also brings what never changes, or all that was missed.
        if lease.slowed and self.planner.record(member.id).costs[0]:
            transfer = max(transfer, overhead)
        delay = 0.0 if lease.delivered_at is None else max(0.0, now - lease.delivered_at - busy)
        if not samples and lease.overdue(now) and (like := member.history or self.deadlines.latest):
            samples, busy = task.size, task.size * like.per_sample
        if samples:
            member.history.record(busy / samples, delay, overhead)
            self.deadlines.latest = self.deadlines.latest or member.history
            self.planner.timed(member.id, 0, Timing(samples, busy, busy + transfer), late=lease.overdue(now))

    def accept(self, member: Member, lease: Lease) -> bool:
        assert lease.version is not None
        if not (self.policy and self.policy.admits(self.version - lease.version)):
            return False
        self.deadlines.latest = member.history
        self.policy.accept(lease.task)
        return True

    def reopen(self, task: Task) -> None:
        assert self.policy
        self.policy.reopen(task)

    def committed(self, lease: Lease, push: ev.Pushed, now: float) -> None:
        self._weight += push.weight
        lease.task.followed = push.followed

    def abandon(self, task: Task) -> None:
        if self.policy:
            self.policy.abandon(task)

    def stuck(self, member: Member, now: float) -> bool:
        if lease := member.lease:
            # Another worker may have shown by now how long a task takes.
            if not member.history and lease.version is not None:
                self.deadlines.set(member, lease)
            return super().stuck(member, now)
        # Gathering has a voice of its own, and `min_workers` may make it long.
        if self.gathering or not self.policy:
            return member.stuck
        return not member.ready and now > member.free_since + UNTIMED * self.rules.timeout

    def pass_over(self, member: Member, now: float) -> bool:
        lease, dropped = member.lease, False
        if self.policy and lease and not lease.task.closed:
            waiting = any(other.ready and not other.silent and not other.leases for other in self.roster)
            if self.policy.ledger.work.portable or not waiting:
                return False
            dropped = True
            self.policy.abandon(lease.task)
            self.out += [ev.Discard(lease.id), ev.Cancel(lease)]
        elif not self.policy or not any(other.ready and not other.stuck for other in self.roster):
            return False
        self.out.append(ev.Stuck(member.id, now - (lease.granted_at if lease else member.free_since), dropped))
        return True

    def duplicates(self, member: Member) -> bool:
        return bool(self.policy and self.policy.duplicates(member))

    def waits_for_link(self, member: Member) -> bool:
        return member.remote and not self._policy_type.rounds

    def upcoming(self, member: Member) -> tuple[Task, ...]:
        return self.policy.upcoming(member) if self.policy else ()

    def freed(self, member: Member) -> None:
        if self.policy:
            self.policy.freed(member)

    def release(self, member: Member) -> None:
        if self.policy:
            self.policy.release(member)
        if member.id not in self.roster.members:
            self.planner.records.pop(member.id, None)

    def rejected(self, member: Member, task: Task, reason: str, now: float) -> None:
        self._instruct(self._failures.rejected(member, task, Failure(member.id, reason), now))

    def died(self, task: Task, failure: Failure, now: float) -> None:
        self._instruct(self._failures.died(task, failure, now))

    def _instruct(self, verdict: ev.Instruction | None) -> None:
        if verdict:
            self.out.append(verdict)

    def _update(self, policy: Policy) -> None:
        if self._weight > 0:
            self.version += policy.versions_in(policy.answered)
        self._weight = 0.0
        self._failures.updated()
        steps = policy.apply()
        others_computing = any(
            (lease := member.lease) and lease.version is not None and not lease.task.closed for member in self.roster
        )
        self.out.append(ev.Update(steps, others_computing))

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
