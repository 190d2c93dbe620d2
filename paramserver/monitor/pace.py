"""Whether a run is advancing, and how far into its epoch it is. The caller brings the clock."""

from collections import deque

STALLED_AFTER = 10.0
STALLED_AT_FIRST = 30.0
"""Seconds. The first update may have to compile the model, and there is none to compare it with."""

SLOWER = 3
"""Times the slowest recent update, before a slow run counts as stalled."""


class Pace:
    def __init__(self, steps_per_update: int = 1) -> None:
        self._at_first = max(STALLED_AT_FIRST, steps_per_update * STALLED_AFTER / 2)
        self._since = 0.0
        self._gaps: deque[float] = deque(maxlen=16)

    def restart(self, now: float) -> None:
        """No update was to be expected before now."""
        self._since = now

    def advanced(self, now: float) -> None:
        self._gaps.append(now - self._since)
        self._since = now

    def overdue(self, now: float) -> float | None:
        """The seconds since the latest update, if that is far more than usual."""
        gaps, waited = self._gaps.copy(), now - self._since
        return waited if waited >= (max(STALLED_AFTER, SLOWER * max(gaps)) if gaps else self._at_first) else None


class EpochLoops:
    """An epoch may hold several loops. Only its end shows how many, so it is measured against the epoch before."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._before = 0
        """Steps in this epoch's earlier loops."""
        self._expected = 0
        self._shown = 0.0

    def opened(self, epoch: int, step: int, steps: int | None) -> None:
        """`step` and `steps` are of the loop that came before."""
        if epoch == self._epoch:
            if steps:
                self.part(step, steps)
            self._before += step
        else:
            self._expected = 0 if self._epoch is None else self._before + step
            self._epoch, self._before, self._shown = epoch, 0, 0.0

    def part(self, step: int, steps: int) -> tuple[float, int]:
        """The part of the epoch that is done, which never falls, and the epoch's steps as far as they are known."""
        total = max(self._expected, self._before + steps)
        self._shown = max(self._shown, (self._before + step) / total)
        return self._shown, total
