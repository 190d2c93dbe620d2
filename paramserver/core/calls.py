"""Which shares of a parallel call count as the workers', and which the server must compute itself.

A call has two halves, forward and backward, and each share of each half is a lease. The rules:
- A worker holds at most one lease, and keeps it until it answers or is lost, even if nobody waits for it any more.
- A lease is answered in time or given up, never both. So each share of a half is computed into the result once.
- Backward goes only to the connection that answered forward, since only that holds the activations.
"""

from dataclasses import dataclass, field
from itertools import count

from paramserver.core import events as ev
from paramserver.core.deadlines import UNTIMED
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Lease, Task, TaskState, WorkerId


@dataclass(eq=False)
class Half:
    leases: dict[WorkerId, Lease] = field(default_factory=dict)
    members: dict[WorkerId, Member] = field(default_factory=dict)

    def _in(self, *states: TaskState) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.task.state in states]

    @property
    def awaited(self) -> list[Lease]:
        return self._in(TaskState.OPEN, TaskState.ANSWERED)

    @property
    def applied(self) -> list[Lease]:
        return self._in(TaskState.APPLIED)


class Calls:
    def __init__(self) -> None:
        self.roster = Roster()
        self.half = Half()
        """The latest."""
        self._ids = count()

    def begin(self, sizes: dict[WorkerId, int], now: float, *, after: Half | None = None) -> Half:
        """Lease these shares to those of their workers that can take them. Backward comes `after` its forward."""
        for lease in self.half.awaited:
            self.give_up(lease)
        half = self.half = Half()
        for worker, size in sizes.items():
            member = self.roster.idle.get(worker)
            holds = after is None or (after.members.get(worker) is member and after.leases.get(worker) in after.applied)
            if member and holds:
                half.leases[worker], half.members[worker] = self.lease(member, size, now), member
        return half

    def lease(self, member: Member, size: int, now: float) -> Lease:
        member.lease = Lease(next(self._ids), member.id, Task((range(size),), ()), granted_at=now)
        self.roster.refile(member)
        return member.lease

    def handle(self, event: ev.Event, now: float) -> list[Lease]:
        """Returns the leases that this gives up."""
        match event:
            case ev.Joined(worker, remote):
                self.roster.refile(Member(worker, remote, ready=True))
            case ev.Tick():
                return [self.give_up(each) for each in self.half.awaited if each.due is not None and now > each.due]
            case ev.Opened():
                pass
            case _ if member := self.roster.members.get(event.worker):
                return self._hear(member, event)
        return []

    def _hear(self, member: Member, event: ev.Event) -> list[Lease]:
        awaited = [lease for lease in self.half.awaited if lease.worker == member.id]
        match event:
            case ev.Lost():
                self.roster.remove(member)
                return [self.give_up(lease) for lease in awaited]
            case ev.Silent() | ev.Heard():
                member.silent = isinstance(event, ev.Silent)
            case ev.Pushed() if member.lease and member.lease.id == event.lease:
                if member.lease.task.state is TaskState.OPEN:
                    member.lease.task.state = TaskState.ANSWERED
                member.lease, member.stuck = None, False
            case ev.Completed() if awaited and awaited[0].id == event.lease and awaited[0] is not member.lease:
                awaited[0].task.state = TaskState.APPLIED
        self.roster.refile(member)
        return [self.give_up(lease) for lease in awaited if member.silent]

    def newly_stuck(self, now: float, timeout: float) -> list[Lease]:
        """Those that are still held long after their deadline, or that load a target and have none."""
        found = []
        for member in self.roster:
            if (lease := member.lease) and not (member.stuck or member.silent) and lease not in self.half.awaited:
                due = lease.granted_at + (UNTIMED - 1) * timeout if lease.due is None else lease.due
                member.stuck = now > due + timeout
                found += [lease] * member.stuck
        return found

    def give_up(self, lease: Lease) -> Lease:
        assert lease.task.state is not TaskState.APPLIED
        lease.task.state = TaskState.WITHDRAWN
        return lease
