"""Tells a faulty worker from faulty work. The first is dismissed; the second stops the run."""

from paramserver.core.events import Dismiss, Halt
from paramserver.core.ledger import Ledger
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Failure, Share, WorkerId

WORKERS_TO_CONVICT = 2
"""One failure may be the machine's. A second, elsewhere, is the share's, and a third try would cost a third worker."""

TRIES_TO_CONVICT = 3
"""For a run with one worker."""

SPOILED_TO_DISMISS = 10


def may_have_claimed_enough(share: Share) -> bool:
    """Whether to see how its late workers fare before risking another: a crash can look like lateness at first."""
    at_risk = {lease.worker for lease in share.leases if lease.answerable}
    return bool(at_risk) and len(at_risk | {failure.worker for failure in share.failures}) >= WORKERS_TO_CONVICT


class Blame:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._since_update: dict[WorkerId, Failure] = {}

    def updated(self) -> None:
        self._since_update.clear()

    def spoiled(self, member: Member, share: Share, failure: Failure) -> Halt | Dismiss | None:
        member.spoiled_in_a_row += 1
        if halt := self._charge(share, failure):
            return halt
        if all(other.spoiled_in_a_row >= TRIES_TO_CONVICT for other in self._roster.available() or [member]):
            return Halt(share, tuple(self._since_update.values()))
        if member.spoiled_in_a_row >= SPOILED_TO_DISMISS:
            return Dismiss(member.id, f"its last {SPOILED_TO_DISMISS} pushes were refused ({failure.reason})")
        return None

    def died(self, share: Share, failure: Failure) -> Halt | None:
        """A worker that was computing `share` has left the roster."""
        if halt := self._charge(share, failure):
            return halt
        errors = tuple(failure for failure in self._since_update.values() if not failure.crash)
        if not self._roster.members and len(errors) >= WORKERS_TO_CONVICT:
            return Halt(share, errors)
        return None

    def pardon(self, worker: WorkerId, ledger: Ledger) -> None:
        """The worker is back, so what looked like a crash was only its connection."""
        for share in ledger.outstanding:
            share.failures = [failure for failure in share.failures if not (failure.crash and failure.worker == worker)]

    def _charge(self, share: Share, failure: Failure) -> Halt | None:
        share.failures.append(failure)
        self._since_update[failure.worker] = failure
        workers = {failure.worker for failure in share.failures}
        if len(workers) >= WORKERS_TO_CONVICT or len(share.failures) >= TRIES_TO_CONVICT:
            return Halt(share, tuple(share.failures))
        return None
