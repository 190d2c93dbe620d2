"""The scheduler of `parallel`: the script offers each task to one worker, and the server takes over what is not done.

Its rules:
- A task is answered in time or taken over, never both. So each share of a phase is computed into the result once.
- A task that needs an earlier one's activations goes only to the connection that holds them.
- A task has a deadline only while the server waits for it, at an exchange or with its own share done.
- A worker gets a new share while it has other leases only if the script has gone on without those.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from paramserver.core import events as ev
from paramserver.core.cost import Timing
from paramserver.core.deadlines import EVEN_SLACK, LATENESS_SLACK
from paramserver.core.planner import TRIAL_TIME, Plan, Planner
from paramserver.core.roster import Member
from paramserver.core.scheduler import Assignments, Scheduler
from paramserver.core.work import SERVER, Lease, Rules, Task, TaskState, WorkerId

FIRST_SHARE = 20.0
"""Seconds, beyond a multiple of the server's own time, for an even share that there is no timing of. It may compile."""

_JITTER = 0.003


@dataclass(eq=False, kw_only=True)
class CallTask(Task):
    worker: WorkerId
    after: "CallTask | None" = None
    """The task whose activations it needs."""
    planned: tuple[Planner, Plan] | None = None
    """None for one that is no share of a call, and so is not timed."""
    phase: int = 0
    wire: float = 0.0
    carried: float = 0.0
    """As in Timing. The driver fills both in, as it learns what the lease moves."""
    held: float = 0.0
    """Seconds for which its exchanges waited for other shares, which says nothing of this one."""

    background: float | None = None
    """The seconds that it should take, if the script goes on without it. A worker's next share may queue behind it."""
    earlier: float = 0.0
    """The seconds of the earlier backwards that the server would have to take over with it."""
    replayable: bool = True
    further: bool = False
    """It is of the spare samples."""

    def expected(self) -> float:
        assert self.planned
        plan = self.planned[1]
        if self.worker in plan.estimates:
            return plan.estimates[self.worker][self.phase].computing(self.size)
        return self.whole_call() * self.size / plan.demand.samples

    def whole_call(self) -> float:
        planner, plan = self.planned or (None, None)
        return planner.alone_seconds(plan.demand) if planner and plan and planner.knows_alone else 0.0

    def allowance_after(self, own: float, rules: Rules) -> float:
        """Its seconds, now that the server has taken `own` for its share."""
        slack = EVEN_SLACK if rules.even else LATENESS_SLACK
        if self.earlier and not self.planned:
            return own + 2 * self.wire + self.earlier + slack
        if not (self.planned and self.replayable) or not (SERVER in self.planned[1].shares or self.whole_call()):
            return 4 * own + 2 * self.wire + FIRST_SHARE
        planner, plan = self.planned
        if SERVER not in plan.shares:
            return own + 2 * self.wire + self.whole_call() + self.earlier + slack
        takeover = own * self.size / plan.shares[SERVER]
        estimates = {machine: phases[self.phase] for machine, phases in plan.estimates.items()}
        # A batch that took the server longer than its size suggests takes the workers longer too.
        timed = SERVER in estimates and planner.record(SERVER).costs[self.phase]
        harder = max(1.0, own / estimates[SERVER].seconds(plan.shares[SERVER])) if timed else 1.0
        if self.worker in plan.trials:
            others = (harder * each.seconds(plan.shares[machine]) for machine, each in estimates.items() if timed)
            return TRIAL_TIME * max([own, *others]) + _JITTER
        if self.worker not in estimates:
            return 4 * takeover + 2 * self.wire + FIRST_SHARE
        expected = harder * estimates[self.worker]._replace(wire=self.wire, often=1.0).seconds(self.size)
        # Waiting on is worth it for about as long as computing the share here would take.
        return max(own, expected) + min(expected, 2 * takeover) + self.earlier + slack


def _background(lease: Lease) -> float | None:
    return lease.task.background if isinstance(lease.task, CallTask) and not lease.task.closed else None


class Calls(Scheduler):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.deadlines.of_their_own = False
        self._offered: list[CallTask] = []
        self._holders: WeakKeyDictionary[Task, Member] = WeakKeyDictionary()

    def usable(self, worker: WorkerId, now: float) -> bool:
        """For a new call. Even shares must not depend on timing, so they queue behind what is not yet late."""
        if not (member := self.roster.members.get(worker)):
            return False
        if member.late(now) or member.stuck:
            return False
        return self.rules.even or all(_background(lease) is not None for lease in list(member.leases.values()))

    def backlog(self, worker: WorkerId, now: float) -> float:
        """The seconds until it could begin another share."""
        member = self.roster.members[worker]
        began = max(member.lease.granted_at, member.free_since) if member.lease else now
        return max(0.0, sum(_background(lease) or 0.0 for lease in member.leases.values()) - (now - began))

    def _queued(self, lease: Lease) -> float:
        """The most seconds that it may have to wait for the worker's earlier leases."""
        member = self.roster.members[lease.worker]
        before = [each for each in member.leases.values() if each.id < lease.id]
        return max(0.0, member.free_since - lease.granted_at) + 2 * sum(_background(each) or 0.0 for each in before)

    def hear(self, event: ev.Event, now: float) -> None:
        match event:
            case ev.Joined(worker):
                member = self.roster.members[worker]
                member.ready = True
                self.roster.refile(member)
            case ev.Offered(tasks):
                self._offered += [task for task in tasks if isinstance(task, CallTask)]
            case ev.Awaited(tasks, own, waited, exchanging):
                self._await([task for task in tasks if isinstance(task, CallTask)], own, waited, exchanging)
            case ev.Resumed(tasks):
                for task in (task for task in tasks if not task.closed):
                    task.allowance = None
                    for lease in task.leases:
                        lease.due = None

    def _await(self, tasks: list[CallTask], own: float, waited: float, exchanging: bool) -> None:
        allowances = []
        for task in tasks:
            allowances.append(task.allowance_after(own, self.rules))
            # To give up on an exchange costs the whole call again, and so does a share whose backward is to have some.
            if exchanging or (waited and task.planned and task.planned[0].phases > 1):
                allowances[-1] = max(allowances[-1], own + task.whole_call() + 2 * task.wire + LATENESS_SLACK)
        for task, allowance in zip(tasks, allowances, strict=True):
            # At an exchange each waits for the slowest.
            task.allowance = max(allowances) if exchanging else allowance + waited
            for lease in task.leases:
                if not (task.planned and task.worker in task.planned[1].trials):
                    task.allowance += self._queued(lease)
                self.deadlines.set(self.roster.members[lease.worker], lease)

    def assign(self, now: float, *, settled: bool) -> Assignments:
        offered, self._offered = self._offered, []
        for task in offered:
            member, after = self.roster.members.get(task.worker), task.after
            holds = not after or (after.state is not TaskState.WITHDRAWN and self._holders.get(after) is member)
            # A task with no samples, such as loading, is one that nobody waits for.
            if member and holds and not (task.size and (member.late(now) or member.stuck)):
                self._holders[task] = member
                yield member, task
            else:
                self.abandon(task)

    def timed(self, member: Member, lease: Lease, answer: ev.Pushed | ev.HandedBack, now: float) -> None:
        task = lease.task
        if isinstance(task, CallTask) and task.planned and isinstance(answer, ev.Pushed):
            planner, plan = task.planned
            # A sum is whole only after its slowest member's answer, and that wait is no cost of the others.
            elapsed = now - max(lease.granted_at, member.free_since) - task.held
            elapsed = max(elapsed, 0.0 if answer.complete else task.wire)
            timing = Timing(task.size * plan.demand.size, answer.busy, elapsed, task.wire, task.carried)
            if task.further and not lease.overdue(now):
                planner.timed_further(member.id, timing)
            else:
                planner.timed(member.id, task.phase, timing, late=lease.overdue(now - task.held))

    def allow_for_direct_transfers(self) -> None:
        """A chain has ended, so what it was to carry once now crosses the server's link for each worker."""
        leases = [lease for member in self.roster for lease in member.leases.values()]
        for lease in leases:
            if isinstance(task := lease.task, CallTask):
                task.wire += (longer := len(leases) * task.wire)
                if task.allowance is not None:
                    task.allowance += longer
                    self.deadlines.set(self.roster.members[lease.worker], lease)

    def stuck(self, member: Member, now: float) -> bool:
        # However long a share takes, the server's own may take longer.
        running = (lease := member.lease) and lease.task.size and lease.task.allowance is None and not lease.task.closed
        return not running and super().stuck(member, now)

    def accept(self, member: Member, lease: Lease) -> bool:
        lease.task.state = TaskState.ANSWERED
        return True

    def reopen(self, task: Task) -> None:
        task.state = TaskState.OPEN

    def committed(self, lease: Lease, push: ev.Pushed, now: float) -> None:
        lease.task.state = TaskState.APPLIED

    def abandon(self, task: Task) -> None:
        task.state = TaskState.WITHDRAWN
        self.out.append(ev.TakeOver(task))

    def pass_over(self, member: Member, now: float) -> bool:
        if (lease := member.lease) and not member.silent:
            self.out.append(ev.Stuck(member.id, now - lease.granted_at))
        return not member.silent
