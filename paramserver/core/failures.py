"""Tells a faulty worker from faulty work. The first is dismissed; the second stops the run.

A crash and a dropped connection look alike, until the worker comes back. So a crash counts only after the timeout.
"""

from paramserver.core.events import Dismiss, Disputed, Halt
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Failure, Task, WorkerId

WORKERS_TO_HALT = 2
"""One failure may be the machine's. A second, elsewhere, is the task's, and a third try would cost a third worker."""

TRIES_TO_HALT = 3
"""For a run with one worker."""

REJECTIONS_TO_DISMISS = 10


def enough_workers_at_risk(task: Task, roster: Roster) -> bool:
    """Whether to see how its workers fare before risking another: a crash can look like lateness at first."""
    at_risk = {lease.worker for lease in task.leases if lease.answerable and not roster.members[lease.worker].stuck}
    return len(at_risk | {failure.worker for failure in task.failures}) >= WORKERS_TO_HALT


def tried_enough(task: Task, worker: WorkerId) -> bool:
    return sum(failure.worker == worker for failure in task.failures) >= TRIES_TO_HALT


class FailureTracker:
    def __init__(self, roster: Roster, timeout: float) -> None:
        self._roster, self._timeout = roster, timeout
        self._since_update: dict[WorkerId, Failure] = {}
        self._failed: dict[Task, None] = {}
        self._lost_at: dict[WorkerId, float] = {}

    def updated(self) -> None:
        self._since_update.clear()
        self._failed = {task: None for task in self._failed if not task.closed}
        if not self._failed:
            self._lost_at.clear()

    def rejected(self, member: Member, task: Task, failure: Failure, now: float) -> Halt | Dismiss | Disputed | None:
        member.rejected_in_a_row += 1
        if verdict := self._record(task, failure, now):
            return verdict
        if all(other.rejected_in_a_row >= TRIES_TO_HALT for other in [member, *self._others(member.id)]):
            return Halt(task, tuple(failure for failure in self._since_update.values() if not failure.crash))
        if member.rejected_in_a_row >= REJECTIONS_TO_DISMISS:
            return Dismiss(member.id, f"its last {REJECTIONS_TO_DISMISS} pushes were refused ({failure.reason})")
        return None

    def died(self, task: Task, failure: Failure, now: float) -> Halt | Disputed | None:
        """A worker that was computing `task` has left the roster."""
        self._lost_at[failure.worker] = now
        if verdict := self._record(task, failure, now):
            return verdict
        errors = tuple(failure for failure in self._since_update.values() if not failure.crash)
        if not self._roster.members and len(errors) >= WORKERS_TO_HALT:
            return Halt(task, errors)
        return None

    def reconnected(self, worker: WorkerId) -> None:
        """The worker is back, so what looked like a crash was only its connection."""
        for task in self._failed:
            task.failures = [failure for failure in task.failures if not (failure.crash and failure.worker == worker)]

    def verdict(self, now: float) -> Halt | None:
        """What the passing of time, or the going of other workers, has settled."""
        return next(filter(None, (self._judge(task, now) for task in self._failed if not task.closed)), None)

    def _others(self, worker: WorkerId) -> list[Member]:
        """Those that may yet take a task."""
        return [member for member in self._roster if member.id != worker and not (member.stuck or member.exhausted)]

    def _record(self, task: Task, failure: Failure, now: float) -> Halt | Disputed | None:
        task.failures.append(failure)
        self._since_update[failure.worker], self._failed[task] = failure, None
        disputed = len({failure.worker for failure in task.failures}) >= WORKERS_TO_HALT
        return self._judge(task, now) or (Disputed(task) if disputed else None)

    def _judge(self, task: Task, now: float) -> Halt | None:
        sure = [each for each in task.failures if not each.crash or now >= self._lost_at[each.worker] + self._timeout]
        workers = {failure.worker for failure in sure}
        alone = any(tried_enough(task, worker) and not self._others(worker) for worker in workers)
        return Halt(task, tuple(sure)) if alone or len(workers) >= WORKERS_TO_HALT else None
