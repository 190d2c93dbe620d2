"""The one state machine of leases, under `parallel` and `join` alike. A scheduler says which tasks there are.

Its rules:
- A worker keeps each lease until it answers or is lost, even if nobody waits for it any more. It may hold several, and
  carries them out in order.
- An answer counts only if it names one of the sender's leases and its task is still open. So each task counts once.
- Every answer that is staged is later committed or discarded.
- A task whose worker is late, silent or lost goes back to the scheduler, which finds another machine for it.
"""

from itertools import count
from typing import Generic, TypeVar

from paramserver.core import events as ev
from paramserver.core.roster import Member
from paramserver.core.scheduler import Scheduler
from paramserver.core.work import Failure, Lease, Task

S = TypeVar("S", bound=Scheduler)


class Engine(Generic[S]):
    def __init__(self, scheduler: S, *, first_lease: int = 0) -> None:
        """`first_lease` differs between server processes, so that no lease from before a restart matches."""
        self.scheduler, self.roster, self._out = scheduler, scheduler.roster, scheduler.out
        self._lease_ids = count(first_lease)
        self._incomplete: dict[int, tuple[Lease, ev.Pushed]] = {}
        """By lease. They are answered, and some of their gradients are still on the way."""

    def handle(self, event: ev.Event, now: float) -> list[ev.Instruction]:
        match event:
            case ev.Tick():
                self._tick(now)
            case ev.Joined(worker, remote):
                self.roster.refile(Member(worker, remote))
                self.scheduler.hear(event, now)
            case ev.Withdrawn(tasks):
                for task in tasks:
                    self._withdraw(task, now)
            case ev.Opened() | ev.Offered() | ev.Awaited() | ev.Resumed():
                self.scheduler.hear(event, now)
            case _ if member := self.roster.members.get(event.worker):
                self._hear(member, event, now)
        for member, task in self.scheduler.assign(now, settled=not self._incomplete):
            lease = Lease(next(self._lease_ids), member.id, task, bool(task.failures or task.leases))
            member.leases[lease.id] = lease
            task.leases.append(lease)
            self.roster.refile(member)
            if self.scheduler.waits_for_link(member):
                self._out.append(ev.AwaitLink(member.id))
            else:
                self._grant(member, lease, now)
        instructions, self._out[:] = list(self._out), []
        return instructions

    def _hear(self, member: Member, event: ev.Event, now: float) -> None:
        lease = member.leases.get(getattr(event, "lease", -1))
        match event:
            case ev.Lost(failure=failure):
                self._lose(member, failure, now)
                return
            case ev.AtLoop() | ev.Exchanged():
                self.scheduler.hear(event, now)
            case ev.Silent():
                member.silent = True
                self._take_back(member)
                self._work_around(member, now)
            case ev.Heard():
                member.silent = False
            case ev.LinkFree() if member.lease and member.lease.version is None:
                self._grant(member, member.lease, now)
            case ev.Uploading() if lease and lease.version is not None and not lease.uploading:
                lease.uploading, lease.since = True, now
                self.scheduler.deadlines.set(member, lease)
            case ev.Delivered() | ev.Began() if lease:
                lease.started |= isinstance(event, ev.Began)
                if lease.delivered_at is None and not lease.uploading:
                    lease.delivered_at = lease.since = now
                    self.scheduler.deadlines.set(member, lease)
            case ev.Pushed() if lease and lease.version is not None:
                self._take_push(member, lease, event, now)
            case ev.Pushed() if event.lease not in self._incomplete:
                self._out.append(ev.Discard(event.lease))
            case ev.Completed() if event.lease in self._incomplete:
                self._commit(member, *self._incomplete.pop(event.lease), now)
            case ev.Rejected() if event.lease in self._incomplete:
                self.scheduler.rejected(member, self._incomplete[event.lease][0].task, event.reason, now)
                self._reopen(event.lease)
            case ev.Rejected() if lease:
                if not lease.task.closed:
                    self.scheduler.rejected(member, lease.task, event.reason, now)
                self._end_lease(member, lease, now)
            case ev.HandedBack() if lease:
                member.exhausted |= event.exhausted and not lease.task.closed
                self.scheduler.timed(member, lease, event, now)
                self._end_lease(member, lease, now)
        self.roster.refile(member)
        if member.id in self.roster.idle:
            self.scheduler.freed(member)

    def _grant(self, member: Member, lease: Lease, now: float) -> None:
        lease.version, lease.granted_at, lease.since = self.scheduler.version, now, now
        self.scheduler.deadlines.set(member, lease)
        self._out.append(ev.Grant(lease, self.scheduler.upcoming(member)))

    def _take_push(self, member: Member, lease: Lease, push: ev.Pushed, now: float) -> None:
        self.scheduler.timed(member, lease, push, now)
        if not lease.task.closed and self.scheduler.accept(member, lease):
            if push.complete:
                self._commit(member, lease, push, now)
            else:
                self._incomplete[lease.id] = lease, push
            for rival in [other for other in lease.task.leases if other is not lease]:
                self._cancel(rival, now)
        else:
            member.rejected_in_a_row = 0
            self._out.append(ev.Discard(lease.id))
        self._end_lease(member, lease, now)

    def _commit(self, member: Member, lease: Lease, push: ev.Pushed, now: float) -> None:
        assert lease.version is not None
        member.rejected_in_a_row = 0
        self._out.append(ev.Commit(lease, self.scheduler.version - lease.version))
        self.scheduler.committed(lease, push, now)

    def _take_back(self, member: Member) -> None:
        for lease in [lease for lease, _ in self._incomplete.values() if lease.worker == member.id]:
            self._reopen(lease.id)

    def _reopen(self, lease: int) -> None:
        """The way back from answered: the rest of the push is not coming."""
        task = self._incomplete.pop(lease)[0].task
        self._out.append(ev.Discard(lease))
        self.scheduler.reopen(task)
        self.scheduler.abandon(task)

    def _withdraw(self, task: Task, now: float) -> None:
        for lease in [lease for lease, _ in self._incomplete.values() if lease.task is task]:
            self._reopen(lease.id)
        if not task.closed:
            self.scheduler.abandon(task)

    def _cancel(self, lease: Lease, now: float) -> None:
        if lease.version is not None:
            self._out.append(ev.Cancel(lease))
            return
        member = self.roster.members[lease.worker]
        self._end_lease(member, lease, now)
        self.roster.refile(member)

    def _end_lease(self, member: Member, lease: Lease, now: float) -> None:
        del member.leases[lease.id]
        lease.task.leases.remove(lease)
        member.stuck = member.passed_over = False
        member.free_since = now
        if not lease.task.closed:
            self.scheduler.abandon(lease.task)

    def _lose(self, member: Member, failure: Failure | None, now: float) -> None:
        """Return the worker's unanswered work to the others. What it already pushed still counts."""
        self.roster.remove(member)
        self._take_back(member)
        for lease in list(member.leases.values()):
            if failure and lease.answerable:
                self.scheduler.died(lease.task, failure, now)
            self._end_lease(member, lease, now)
        self.scheduler.release(member)

    def _tick(self, now: float) -> None:
        for member in self.roster:
            for lease in member.leases.values():
                lease.slowed |= lease.moving and lease.overdue(now)
            member.stuck = self.scheduler.stuck(member, now)
            self.roster.refile(member)
            if member.late(now):
                self._work_around(member, now)
            if member.stuck and not member.passed_over:
                member.passed_over = self.scheduler.pass_over(member, now)
        self.scheduler.hear(ev.Tick(), now)

    def _work_around(self, member: Member, now: float) -> None:
        self.scheduler.release(member)
        for lease in member.leases.values():
            if not lease.task.closed and self.scheduler.duplicates(member):
                self.scheduler.abandon(lease.task)
