"""Tells a faulty worker from faulty work. The first is dismissed; the second stops the run."""

from paramserver.core.events import Dismiss, Halt
from paramserver.core.ledger import Ledger
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Failure, Task, WorkerId

WORKERS_TO_HALT = 2
"""One failure may be the machine's. A second, elsewhere, is the task's, and a third try would cost a third worker."""

TRIES_TO_HALT = 3
"""For a run with one worker."""

REJECTIONS_TO_DISMISS = 10


def enough_workers_at_risk(task: Task) -> bool:
    """Whether to see how its late workers fare before risking another: a crash can look like lateness at first."""
    at_risk = {lease.worker for lease in task.leases if lease.answerable}
    return bool(at_risk) and len(at_risk | {failure.worker for failure in task.failures}) >= WORKERS_TO_HALT


class FailureTracker:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._since_update: dict[WorkerId, Failure] = {}

    def updated(self) -> None:
        self._since_update.clear()

    def rejected(self, member: Member, task: Task, failure: Failure) -> Halt | Dismiss | None:
        member.rejected_in_a_row += 1
        if halt := self._record(task, failure):
            return halt
        if all(other.rejected_in_a_row >= TRIES_TO_HALT for other in self._roster.available() or [member]):
            return Halt(task, tuple(self._since_update.values()))
        if member.rejected_in_a_row >= REJECTIONS_TO_DISMISS:
            return Dismiss(member.id, f"its last {REJECTIONS_TO_DISMISS} pushes were refused ({failure.reason})")
        return None

    def died(self, task: Task, failure: Failure) -> Halt | None:
        """A worker that was computing `task` has left the roster."""
        if halt := self._record(task, failure):
            return halt
        errors = tuple(failure for failure in self._since_update.values() if not failure.crash)
        if not self._roster.members and len(errors) >= WORKERS_TO_HALT:
            return Halt(task, errors)
        return None

    def reconnected(self, worker: WorkerId, ledger: Ledger) -> None:
        """The worker is back, so what looked like a crash was only its connection."""
        for task in ledger.outstanding:
            task.failures = [failure for failure in task.failures if not (failure.crash and failure.worker == worker)]

    def _record(self, task: Task, failure: Failure) -> Halt | None:
        task.failures.append(failure)
        self._since_update[failure.worker] = failure
        workers = {failure.worker for failure in task.failures}
        if len(workers) >= WORKERS_TO_HALT or len(task.failures) >= TRIES_TO_HALT:
            return Halt(task, tuple(task.failures))
        return None
