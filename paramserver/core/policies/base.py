"""What every policy has in common: finding another worker for a share that has lost its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from paramserver.core.blame import may_have_claimed_enough
from paramserver.core.events import Instruction
from paramserver.core.ledger import Ledger
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Rules, Share

Assignments = Iterator[tuple[Member, Share]]
"""The coordinator leases each share before it asks for the next."""


class Policy(ABC):
    """Lives for one loop."""

    def __init__(self, ledger: Ledger, roster: Roster, rules: Rules) -> None:
        self.ledger = ledger
        self.roster = roster
        self.rules = rules
        self.answered: list[Share] = []
        """Accepted for the next update."""
        self.orphans: dict[Share, None] = {}
        self.notices: list[Instruction] = []

    @abstractmethod
    def assign(self, version: int, now: float) -> Assignments: ...

    @abstractmethod
    def update_due(self, version: int, now: float) -> bool: ...

    @abstractmethod
    def upcoming(self, member: Member) -> tuple[Share, ...]:
        """The shares that this worker will probably get next."""

    @abstractmethod
    def release(self, member: Member) -> None:
        """Give up whatever was set aside for a worker that cannot take it soon."""

    def freed(self, member: Member) -> None:  # noqa: B027
        """The worker has become idle."""

    def accept(self, share: Share) -> None:
        share.closed = True
        self.answered.append(share)

    def apply(self) -> int:
        shares, self.answered = self.answered, []
        return self.ledger.apply(shares)

    def versions_in(self, shares: list[Share]) -> int:
        """How many times the weights change when these shares are applied."""
        return 1

    def admits(self, staleness: int) -> bool:
        return True

    def duplicates(self, member: Member) -> bool:
        """Whether this late worker's share is worth computing twice."""
        return self.ledger.work.portable

    def abandon(self, share: Share) -> None:
        """No worker holds this share. If only that worker could have computed it, the update goes without."""
        if self.ledger.work.portable:
            self.orphans[share] = None
        else:
            self.ledger.withdraw([share])

    def adopt_orphans(self, now: float) -> Assignments:
        for share in list(self.orphans):
            if not self.roster.idle:
                return
            holders = [self.roster.members[lease.worker] for lease in share.leases]
            if share.closed or not all(holder.late(now) for holder in holders):
                del self.orphans[share]
            elif not may_have_claimed_enough(share) and (member := self._best_home(share, now)):
                del self.orphans[share]
                yield member, share

    def _best_home(self, share: Share, now: float) -> Member | None:
        """The quickest idle worker, unless one that is better suited will be idle soon."""
        failed_on = {failure.worker for failure in share.failures}

        def drawbacks(member: Member) -> tuple[bool, bool]:
            return member.id in failed_on, member.left_out_until is not None

        best = min(self.roster.idle.values(), key=lambda member: (drawbacks(member), member.pace.seconds(share.size)))
        if any(drawbacks(best)) and any(
            drawbacks(other) < drawbacks(best) and not other.late(now) for other in self.roster.available()
        ):
            return None
        return best
