"""When a kind of call is checked, and when one that fell back is tried again."""

import random
from dataclasses import dataclass, field

from paramserver.shares.doubt import Doubt
from paramserver.shares.verdict import Verdict

_THOROUGH_FROM = 64
"""Calls, by when spreading has paid for a check that compares gradients."""
_DOUBLING_ENDS = 256
_LATER_GAPS = (512, 1536)
_LONGEST_PAUSE = 256


@dataclass(eq=False)
class Checks:
    """Of one kind of call, for batches of about one size."""

    verdict: Verdict = field(default_factory=Verdict)
    passed: bool = False
    spread_since_pass: int = 0
    chance: random.Random = field(default_factory=lambda: random.Random(0))
    explored: set[str] = field(default_factory=set)
    """The causes of doubts that a check did not clear up, and so is not run for again."""
    _calls: int = 0
    _next: int = 1

    def due(self, samples: int) -> bool:
        """Call it once for each call that is to be cut."""
        self._calls += 1
        self.verdict.thorough = self._calls >= _THOROUGH_FROM
        return self._calls >= self._next or not self.passed or not self.verdict.covers(samples)

    def has_passed(self) -> None:
        self.passed, self.spread_since_pass = True, 0
        doubled = 1 << self._calls.bit_length()
        often = self.verdict.by_python and doubled <= _DOUBLING_ENDS
        self._next = doubled if often else self._calls + self.chance.randint(*_LATER_GAPS)
        if self.verdict.owes_gradients:
            self._next = min(self._next, _THOROUGH_FROM)


@dataclass(eq=False)
class CallKind:
    """Calls whose arguments have one structure, under the same modes."""

    has_set_up: bool = False
    _checks: dict[int, Checks] = field(default_factory=dict)
    _doubt: Doubt | None = None
    _pause: float = 0
    _failures: float = 0

    def checks(self, samples: int) -> Checks:
        """A target may branch on the size of its batch, which no share shows."""
        return self._checks.get(key := samples.bit_length()) or self._checks.setdefault(key, Checks())

    def forget_checks(self) -> None:
        self._checks.clear()

    def paused(self) -> Doubt | None:
        """Why this call is not even tried."""
        self._pause -= 1
        return self._doubt if self._pause >= 0 else None

    def failed(self, doubt: Doubt, *, for_good: bool) -> None:
        """Many side effects happen once, such as setting a layer from its first batch. So the next call is tried."""
        self._doubt = doubt.bare()
        self._pause = float("inf") if for_good else min(2 ** int(self._failures) - 1, _LONGEST_PAUSE)
        self._failures = min(self._failures + 1, 16)

    def succeeded(self) -> None:
        """A call that falls back has cost more than one that is spread gains."""
        self._failures = max(0.0, self._failures - 0.5)
