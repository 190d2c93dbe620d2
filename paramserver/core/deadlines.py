"""When a lease is late, when its worker is stuck, and when a run has stalled.

To be wrong about late only has a share computed twice. To be wrong about stuck may cost a turn, so that waits longer.
"""

from collections import deque

from paramserver.core.roster import History, Member, Roster
from paramserver.core.work import Lease, Rules

LATENESS_SLACK = 0.3
"""Seconds beyond twice the expected time, to cover a busy machine's scheduling."""

WARM_UP_SLACK = 1.5
"""The same for a worker's first share."""

EVEN_SLACK = 10.0
"""With even shares the user wants a run that repeats, and moving a share would change its random numbers."""

STUCK_AFTER = 10
"""Times its longest recent turn, beyond the timeout. Episodes in reinforcement learning differ by that much."""

UNTIMED = 4
"""Timeouts after which a worker is stuck in something that has never been timed."""

STALLED_AFTER = 4
"""Times the longest recent gap between updates."""

LONGEST_QUIET = 600.0


class Deadlines:
    def __init__(self, roster: Roster, rules: Rules) -> None:
        self.latest = History()
        """Of the worker that answered last, which stands in for one that has not answered yet."""
        self.of_their_own = True
        """Whether a lease can be late without an allowance."""
        self._roster, self._rules = roster, rules

    def set(self, member: Member, lease: Lease) -> None:
        """For the part of the lease that is under way: its download, its computing or its upload."""
        rules, timed = self._rules, bool(member.history)
        history, slack = (member.history, LATENESS_SLACK) if timed else (self.latest, WARM_UP_SLACK)
        if lease.moving:
            # First downloads take turns on the server's link.
            usual = longest = history.worst_overhead * (1 if timed else len(self._roster))
        else:
            usual = history.per_sample * lease.task.size + history.worst_delay
            longest = history.worst_per_sample * lease.task.size + history.worst_delay
        if history:
            late, stuck = 2 * usual + (EVEN_SLACK if rules.even else slack), STUCK_AFTER * longest + rules.timeout
        else:
            late, stuck = rules.timeout, UNTIMED * rules.timeout
        if (allowance := lease.task.allowance) is not None:
            lease.due = lease.granted_at + allowance
            late, stuck = 0.0, stuck if history else allowance + rules.timeout
        elif not lease.slowed and self.of_their_own:
            lease.due = lease.since + late
        # An upload that stops is a silence, which has a timeout of its own.
        lease.stuck_at = None if lease.uploading else lease.since + max(late, stuck)

    def stuck(self, member: Member, now: float) -> bool:
        return bool((lease := member.lease) and lease.stuck_at is not None and now > lease.stuck_at)


class Stalls:
    """Says when a wait for the next update is worth a word, and again each time that it has doubled."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._gaps: deque[float] = deque(maxlen=5)
        self._since = self._next = 0.0

    def restart(self, now: float) -> None:
        self._since, self._next = now, now + max(self._timeout, STALLED_AFTER * max(self._gaps, default=0.0))

    def updated(self, now: float) -> None:
        self._gaps.append(now - self._since)
        self.restart(now)

    def due(self, now: float) -> float | None:
        """How long the wait has been, if it is time to say so."""
        if now < self._next:
            return None
        self._next = now + min(now - self._since, LONGEST_QUIET)
        return now - self._since
