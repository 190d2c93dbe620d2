"""What the engine asks of a front: which tasks there are, and what becomes of one that its worker does not answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from paramserver.core import events as ev
from paramserver.core.deadlines import Deadlines
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Failure, Lease, Rules, Task

Assignments = Iterator[tuple[Member, Task]]
"""The engine leases each task before it asks for the next."""


class Scheduler(ABC):
    version = 0
    """Of the weights, where the engine is the one to update them."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.roster = rules, Roster()
        self.deadlines = Deadlines(self.roster, rules)
        self.out: list[ev.Instruction] = []
        """What the engine answers the present event with."""

    @abstractmethod
    def hear(self, event: ev.Event, now: float) -> None: ...

    @abstractmethod
    def assign(self, now: float, *, settled: bool) -> Assignments:
        """After every event. `settled` says that no answer is incomplete."""

    @abstractmethod
    def timed(self, member: Member, lease: Lease, answer: ev.Pushed | ev.HandedBack, now: float) -> None:
        """For every answer, also one that no longer counts."""

    @abstractmethod
    def accept(self, member: Member, lease: Lease) -> bool:
        """Mark the lease's open task as answered, unless it is too stale."""

    @abstractmethod
    def reopen(self, task: Task) -> None:
        """Undo `accept`."""

    @abstractmethod
    def committed(self, lease: Lease, push: ev.Pushed, now: float) -> None: ...

    @abstractmethod
    def abandon(self, task: Task) -> None:
        """No worker can be counted on to answer this open task."""

    @abstractmethod
    def pass_over(self, member: Member, now: float) -> bool:
        """Go on without a stuck worker, and say so. False if that cannot be done yet."""

    def stuck(self, member: Member, now: float) -> bool:
        return self.deadlines.stuck(member, now)

    def duplicates(self, member: Member) -> bool:
        """Whether this late worker's task is worth computing twice."""
        return True

    def waits_for_link(self, member: Member) -> bool:
        """Whether a lease takes the version that is current when its turn on the link comes."""
        return False

    def upcoming(self, member: Member) -> tuple[Task, ...]:
        """The tasks that this worker will probably get next."""
        return ()

    def freed(self, member: Member) -> None:  # noqa: B027
        """The worker has become idle."""

    def release(self, member: Member) -> None:  # noqa: B027
        """Give up whatever was set aside for a worker that cannot take it soon."""

    def rejected(self, member: Member, task: Task, reason: str, now: float) -> None:  # noqa: B027
        """Its answer must not be applied."""

    def died(self, task: Task, failure: Failure, now: float) -> None:  # noqa: B027
        """A worker that was computing the task has left the roster."""
