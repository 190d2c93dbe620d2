"""Who is in the run, and who can take a task now."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from paramserver.core.speed import Speed
from paramserver.core.work import Lease, WorkerId


@dataclass(eq=False)
class Member:
    id: WorkerId
    remote: bool
    ready: bool = False
    silent: bool = False
    exhausted: bool = False
    lookahead: int = 1
    lease: Lease | None = None
    speed: Speed = field(default_factory=Speed)
    left_out_until: float | None = None
    was_left_out: bool = False
    on_trial: bool = False
    """It was left out, and has not answered in time since."""
    missed: int = 0
    """Leases of its trial that others had to take over."""
    stuck: bool = False
    """Alive, but so far past its time that nothing waits for it."""
    passed_over: bool = False
    """The run has gone on without it since it became stuck."""
    awaited_since: float = 0.0
    """When it should have come to the open loop. Time between loops does not count."""
    rejected_in_a_row: int = 0
    counted: bool = False
    """Whether its answer to its latest lease was committed."""

    @property
    def available(self) -> bool:
        return self.ready and not self.silent and not self.exhausted

    def late(self, now: float) -> bool:
        return self.silent or (self.lease is not None and self.lease.due is not None and now > self.lease.due)


class Roster:
    """The members, with two views kept current so that no event has to scan them all."""

    def __init__(self) -> None:
        self.members: dict[WorkerId, Member] = {}
        self.idle: dict[WorkerId, Member] = {}
        self.awaited: set[WorkerId] = set()
        """Alive, but not yet at the open loop."""

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members.values())

    def __len__(self) -> int:
        return len(self.members)

    def available(self) -> list[Member]:
        return [member for member in self if member.available]

    def refile(self, member: Member) -> None:
        """Call after any change to a member."""
        self.members[member.id] = member
        if member.available and member.lease is None:
            self.idle[member.id] = member
        else:
            self.idle.pop(member.id, None)
        if member.ready or member.silent or member.stuck:
            self.awaited.discard(member.id)
        else:
            self.awaited.add(member.id)

    def remove(self, member: Member) -> None:
        del self.members[member.id]
        self.idle.pop(member.id, None)
        self.awaited.discard(member.id)
