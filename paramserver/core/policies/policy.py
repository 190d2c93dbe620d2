"""What every policy has in common: finding another worker for a task that has lost its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paramserver.core.cost import ExpectedTime
from paramserver.core.cutting import Cutting
from paramserver.core.failures import enough_workers_at_risk, tried_enough
from paramserver.core.ledger import Ledger
from paramserver.core.planner import Planner
from paramserver.core.roster import Member, Roster
from paramserver.core.scheduler import Assignments
from paramserver.core.work import Rules, Task, TaskState

SMALLEST_SHARE = 2
"""BatchNorm cannot train on one sample."""


class Policy(ABC):
    """Lives for one loop."""

    rounds = False
    """Whether all workers start together. If not, each waits for the link, and then gets the newest weights."""

    def __init__(self, ledger: Ledger, roster: Roster, rules: Rules, planner: Planner) -> None:
        self.ledger = ledger
        self.roster = roster
        self.rules = rules
        self.planner = planner
        self.cutting = Cutting()
        self.answered: list[Task] = []
        """Accepted for the next update."""
        self.unassigned: dict[Task, None] = {}

    def estimate(self, member: Member) -> ExpectedTime | None:
        """Of its time by samples, once it has been timed."""
        cost = self.planner.record(member.id).costs[0]
        return cost.estimate if cost else None

    @abstractmethod
    def assign(self, version: int, now: float) -> Assignments: ...

    @abstractmethod
    def update_due(self, version: int, now: float) -> bool: ...

    @abstractmethod
    def upcoming(self, member: Member) -> tuple[Task, ...]:
        """The tasks that this worker will probably get next."""

    @abstractmethod
    def release(self, member: Member) -> None:
        """Give up whatever was set aside for a worker that cannot take it soon."""

    def spoiled(self, *, settled: bool) -> Sequence[Task]:
        """The shares of a batch that has to be computed again."""
        return ()

    def redo(self) -> None:  # noqa: B027
        """Put one task in place of those."""

    def freed(self, member: Member) -> None:  # noqa: B027
        """The worker has become idle."""

    def accept(self, task: Task) -> None:
        task.state = TaskState.ANSWERED
        self.answered.append(task)

    def reopen(self, task: Task) -> None:
        """Undo `accept`."""
        task.state = TaskState.OPEN
        self.answered.remove(task)

    def apply(self) -> int:
        tasks, self.answered = self.answered, []
        return self.ledger.apply(tasks)

    def versions_in(self, tasks: list[Task]) -> int:
        """How many times the weights change when these tasks are applied."""
        return 1

    def admits(self, staleness: int) -> bool:
        return True

    def duplicates(self, member: Member) -> bool:
        """Whether this late worker's task is worth computing twice."""
        return self.ledger.work.portable

    def abandon(self, task: Task) -> None:
        """No worker holds this task. If only that worker could have computed it, the update goes without."""
        if self.ledger.work.portable:
            self.unassigned[task] = None
        else:
            self.ledger.withdraw([task])

    def reassign(self, now: float) -> Assignments:
        for task in list(self.unassigned):
            if not self.roster.idle:
                return
            holders = [self.roster.members[lease.worker] for lease in task.leases]
            if task.closed or not all(holder.late(now) for holder in holders):
                del self.unassigned[task]
            elif not enough_workers_at_risk(task, self.roster) and (member := self._best_worker(task, now)):
                del self.unassigned[task]
                task.allowance = None
                yield member, task

    def _best_worker(self, task: Task, now: float) -> Member | None:
        """The quickest idle worker, unless one that is better suited will be idle soon."""
        failed_on = {failure.worker for failure in task.failures}

        def drawbacks(member: Member) -> tuple[bool, bool]:
            return member.id in failed_on, self.planner.resting(member.id, now)

        def seconds(member: Member) -> float:
            return estimate.seconds(task.size) if (estimate := self.estimate(member)) else 0.0

        best = min(self.roster.idle.values(), key=lambda member: (drawbacks(member), seconds(member)))
        if tried_enough(task, best.id):
            return None
        if any(drawbacks(best)) and any(
            drawbacks(other) < drawbacks(best) and not other.late(now) for other in self.roster.available()
        ):
            return None
        return best
