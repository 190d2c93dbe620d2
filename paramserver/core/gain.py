"""What the cost model cannot see: how whole calls compare with it, alone and spread.

The server's own share is the yardstick for both, since it was timed in the same moment and on the same data. So neither
a machine's drift nor a change of shapes looks like a change of gain.
"""

import math
from collections import deque

from paramserver.core.cost import REMEMBERED, FixedPart, typical

_ADJACENT = 3
"""Calls on each side of a switch between the two ways, which are near enough in time to be compared."""

_MOST_RELIEF = 1.25
"""A share may fit the caches better than its batch. More than this is a first call's warming up."""

_Timed = tuple[float, float]
"""A size, and the server's seconds for it."""


class Gain:
    def __init__(self, fixed: FixedPart) -> None:
        self.comparisons = 0
        self.alone_timings = 0
        self.spread_seconds = 0.0
        """Of the calls since the server was last timed alone."""
        self._fixed = fixed
        self._runs: dict[bool, deque[_Timed]] = {spread: deque(maxlen=_ADJACENT) for spread in (False, True)}
        self._spread, self._in_a_row = False, 0
        self._pairs: deque[tuple[list[_Timed], list[_Timed]]] = deque(maxlen=2 * REMEMBERED)
        self._overruns: deque[float] = deque(maxlen=2 * REMEMBERED)

    def timed(self, size: float, seconds: float, *, spread: bool) -> None:
        """The server's own part of a call, which is all of one that is not `spread`."""
        self._in_a_row, self._spread = self._in_a_row + 1 if spread == self._spread else 1, spread
        if self._in_a_row == 1:
            self._runs[spread].clear()
        self._runs[spread].append((size, seconds))
        if not spread:
            self.alone_timings, self.spread_seconds = self.alone_timings + 1, 0.0
        if self._in_a_row <= _ADJACENT and (other := list(self._runs[not spread])):
            self.comparisons += 1
            self._pairs.append((other, [(size, seconds)]) if spread else ([(size, seconds)], other))

    def overran(self, seconds: float, expected: float) -> None:
        """A spread call's whole time, with cutting, sending and joining, beside the model's."""
        self.spread_seconds += seconds
        self._overruns.append(math.log(seconds / expected))

    def doubt(self) -> None:
        """What was seen before a rest must not outweigh the trial after it."""
        self._overruns = deque(list(self._overruns)[-_ADJACENT:], maxlen=2 * REMEMBERED)

    def _pace(self, run: list[_Timed] | deque[_Timed]) -> float:
        return sorted(seconds / (self._fixed.size + size) for size, seconds in run)[(len(run) - 1) // 2]

    @property
    def overrun(self) -> float:
        return math.exp(typical(self._overruns)) if self._overruns else 1.0

    @property
    def relief(self) -> float:
        """The server's pace alone, over its pace while transfers and local workers take part of its processor."""
        ratios = [min(_MOST_RELIEF, self._pace(alone) / self._pace(spread)) for alone, spread in self._pairs]
        return math.exp(sum(map(math.log, ratios)) / len(ratios)) if ratios else 1.0

    @property
    def alone_lately(self) -> bool:
        return not self._spread and self._in_a_row >= min(_ADJACENT, self.alone_timings) > 0

    def alone_seconds(self, size: float) -> float:
        """By the latest calls that were not spread."""
        return self._pace(self._runs[False]) * (self._fixed.size + size)
