"""How much faster the script's whole steps are with workers, by the clock. Nothing in it is forecast."""

from collections import Counter, deque
from collections.abc import Hashable
from statistics import median, median_low

RECENT = 32
ALONE = 4
"""The latest steps of a kind without workers, which stand for it. The first ones are slow from warming up."""

FEWEST = 2
"""Of each way, since one step may be slow for any reason."""

_KINDS = 32


class Speedup:
    """Only steps of one kind are compared. One thread adds them, and any may ask."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Hashable, bool, float]] = deque(maxlen=RECENT)
        self._alone: dict[Hashable, list[float]] = {}

    def add(self, kind: Hashable, seconds: float, *, spread: bool) -> None:
        self._recent.append((kind, spread, seconds))
        if not spread:
            others = [item for item in self._alone.items() if item[0] != kind][1 - _KINDS :]
            self._alone = dict([*others, (kind, [*self._alone.get(kind, ()), seconds][-ALONE:])])

    def times(self) -> float | None:
        """None unless most of the recent spread steps have been timed both ways."""
        recent, alone = self._recent.copy(), self._alone
        with_workers = without = 0.0
        compared = 0
        for (kind, spread), count in Counter(step[:2] for step in recent).items():
            usual = median(seconds for *way, seconds in recent if way == [kind, spread])
            if not spread:
                with_workers, without = with_workers + count * usual, without + count * usual
            elif min(count, len(alone.get(kind, ()))) >= FEWEST:
                with_workers, without = with_workers + count * usual, without + count * median_low(alone[kind])
                compared += count
        return without / with_workers if with_workers and 2 * compared > sum(step[1] for step in recent) else None
