"""Who is in the run, and who can take a task now."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from paramserver.core.work import Lease, WorkerId


class History:
    """A worker's latest answers, as far as deadlines need them. Those go by the worst, and plans by the typical."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=5)
        self.per_sample = self.worst_per_sample = 0.0
        self.worst_delay = 0.0
        """The longest gap between finishing a share and its push arriving."""
        self.worst_overhead = 0.0
        """The most that a lease took beyond its computing, with its download and its waits for the link."""

    def __bool__(self) -> bool:
        return bool(self._recent)

    def record(self, per_sample: float, delay: float, overhead: float) -> None:
        self._recent.append((max(per_sample, 1e-9), delay, overhead))
        self.per_sample = median(each[0] for each in self._recent)
        self.worst_per_sample, self.worst_delay, self.worst_overhead = map(max, zip(*self._recent, strict=True))


@dataclass(eq=False)
class Member:
    id: WorkerId
    remote: bool
    ready: bool = False
    silent: bool = False
    exhausted: bool = False
    lookahead: int = 1
    leases: dict[int, Lease] = field(default_factory=dict)
    history: History = field(default_factory=History)
    stuck: bool = False
    """Alive, but so far past its time that nothing waits for it."""
    passed_over: bool = False
    """The run has gone on without it since it became stuck."""
    free_since: float = 0.0
    """When it last answered, or else should have come to the open loop."""
    rejected_in_a_row: int = 0

    @property
    def lease(self) -> Lease | None:
        """The one that it is carrying out."""
        return next(iter(self.leases.values()), None)

    @property
    def available(self) -> bool:
        return self.ready and not self.silent and not self.exhausted

    def late(self, now: float) -> bool:
        return self.silent or any(lease.overdue(now) for lease in self.leases.values())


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
        if member.available and not member.leases:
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
