"""The one cost model: a share takes a fixed time, a time that grows with its size, and its bytes' time on the link.

A size counts the elements of a call's batch, such as tokens or pixels, or else a loop's samples.
A share is computed in phases that each end in a wait for everyone: forward and backward, or a loop's one turn.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

REMEMBERED = 12
"""Timings. Enough to average swings of a third out, and a multiple of the usual numbers of accumulated calls."""

HANDLING = 1.5e-9
"""Seconds of a processor for each byte that it sends or receives over a link."""

_CHANGED, _IN_A_ROW = 1.4, 3
"""So many timings that are all this many times slower are a new speed. To be slow to see a gain in speed costs less."""

_CLEARLY = 1.05
"""Times better that the latest timings must foretell the next, to be used in place of all."""

_USUAL_SWING = 0.1
_FIXED_PARTS = (0, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)
"""The candidates, in batches."""


class Links(NamedTuple):
    """Rates are in bytes a second."""

    workers: int
    """Those whose bytes cross the server's link."""
    server: float
    slowest: float


def exchange_seconds(up: float, down: float, links: Links, *, chained: bool = False) -> float:
    """For every worker to get `down` bytes of weights and push `up` bytes.

    Direct workers take turns on the server's link, and one's push overlaps the next one's weights. Along a chain each
    link carries one copy each way, however many workers there are.
    """
    copies = 1 if chained else links.workers
    return max((copies * max(up, down) + min(up, down)) / links.server, (up + down) / links.slowest)


def tamed(values: Iterable[float]) -> list[float]:
    """With the extremes pulled in to their neighbours, so that one slow answer changes little."""
    ordered = sorted(values)
    if len(ordered) > 1:
        ordered[-1] = ordered[-2]
    if len(ordered) > 4:
        ordered[0] = ordered[1]
    return ordered


def typical(values: Iterable[float]) -> float:
    ordered = tamed(values)
    return sum(ordered) / len(ordered)


class Timing(NamedTuple):
    """Of one share in one phase. All but the size are seconds."""

    size: float
    busy: float
    elapsed: float
    """Until the server had all of its answer."""
    wire: float = 0.0
    """What its weights or gradients need on the link. Computing hides them."""
    carried: float = 0.0
    """The same for its inputs and outputs, which grow with its size and are not hidden."""

    @property
    def delay(self) -> float:
        """What nothing above explains, such as round trips. Below zero, the link is quicker than was thought."""
        return self.elapsed - self.carried - max(self.busy, self.wire)


class FixedPart:
    """The size that takes as long as a share's fixed cost. It belongs to the model, so all machines teach it.

    Only a machine's consecutive timings are compared, so that neither its speed nor its drift matters.
    """

    def __init__(self) -> None:
        self.size = 0.0
        self._errors: dict[float, float] = {}

    def scale_to(self, batch: float) -> None:
        self._errors = self._errors or {part * batch: 1e-4 * place for place, part in enumerate(_FIXED_PARTS)}

    def compare(self, one: Timing, other: Timing) -> None:
        if self._errors and not 0.8 < one.size / other.size < 1.25:
            seen = math.log(one.busy / other.busy)
            for size, error in self._errors.items():
                self._errors[size] = 0.95 * error + abs(seen - math.log((size + one.size) / (size + other.size))) ** 1.5
            self.size = min(self._errors, key=self._errors.__getitem__)


class ExpectedTime(NamedTuple):
    """What a machine is expected to take for a phase, in seconds and by size."""

    fixed: float
    pace: float
    swing: float = _USUAL_SWING
    """The standard deviation of its computing, as a fraction."""
    delay: float = 0.0
    carried: float = 0.0
    wire: float = 0.0
    often: float = 1.0
    """The fraction of calls that have the wire's bytes. Under accumulation, most need no weights."""

    def computing(self, size: float) -> float:
        return self.fixed + self.pace * size

    def seconds(self, size: float) -> float:
        computing = self.fixed + self.pace * size
        return computing + max(0.0, self.delay + self.carried * size + self.often * max(0.0, self.wire - computing))


class Cost:
    """One machine's recent timings of one phase."""

    def __init__(self, fixed: FixedPart) -> None:
        self.timings: deque[Timing] = deque(maxlen=REMEMBERED)
        self._fixed = fixed
        self._fitted: tuple[float, ExpectedTime] | None = None
        self._persistence = 0.0
        """Above zero, the latest few timings have foretold the next better than all have: speed comes in spells."""

    def __bool__(self) -> bool:
        return bool(self.timings)

    def record(self, timing: Timing) -> None:
        timing = timing._replace(busy=max(timing.busy, 1e-9))
        if self.timings:
            self._fixed.compare(timing, self.timings[-1])
            # A trial's share is mostly fixed cost, and says little of a real one.
            if timing.size > 3 * max(self.timings).size:
                self.timings.clear()
        if len(self.timings) > _IN_A_ROW:
            paces, pace = self._paces(), timing.busy / (self._fixed.size + timing.size)
            of_all, of_latest = (abs(math.log(each / pace)) for each in (typical(paces), median(paces[-_IN_A_ROW:])))
            self._persistence += (of_all - _CLEARLY * of_latest - self._persistence) / (2 * REMEMBERED)
        self.timings.append(timing)
        self._fitted = None
        if len(self.timings) >= 2 * _IN_A_ROW:
            paces = self._paces()
            older, latest = typical(paces[:-_IN_A_ROW]), paces[-_IN_A_ROW:]
            if min(latest) > _CHANGED * older:
                self.keep(_IN_A_ROW)

    def keep(self, latest: int) -> None:
        while len(self.timings) > latest:
            self.timings.popleft()
        self._fitted = None

    def _paces(self) -> list[float]:
        return [each.busy / (self._fixed.size + each.size) for each in self.timings]

    @property
    def estimate(self) -> ExpectedTime:
        if not self._fitted or self._fitted[0] != self._fixed.size:
            paces, timings = tamed(self._paces()), self.timings
            pace = sum(paces) / len(paces)
            swing = math.sqrt(sum((each / pace - 1) ** 2 for each in paces) / len(paces))
            # A few timings that happen to agree prove little.
            swing = max(swing, _USUAL_SWING * (len(paces) < REMEMBERED / 2))
            if self._persistence > 0:
                pace = median(self._paces()[-_IN_A_ROW:])
            delay, carried = typical(t.delay for t in timings), typical(t.carried / t.size for t in timings)
            self._fitted = self._fixed.size, ExpectedTime(pace * self._fixed.size, pace, swing, delay, carried)
        return self._fitted[1]


def last_to_end(shares: Sequence[tuple[ExpectedTime, float]]) -> float:
    """The mean time until every machine has done its size. Swings make that longer than the longest mean.

    This is Clark's approximation, which takes the later of two normal times to be normal again.
    """
    mean = variance = 0.0
    for estimate, size in shares:
        other, computing = estimate.seconds(size), estimate.computing(size)
        hidden = estimate.often if estimate.wire > computing else 0.0
        spread = (estimate.swing * computing * (1 - hidden)) ** 2
        apart = math.sqrt(variance + spread) + 1e-12
        lead = (mean - other) / apart
        if not mean or lead < -4:
            mean, variance = other, spread
        elif lead < 4:
            ahead, density = (1 + math.erf(lead / math.sqrt(2))) / 2, math.exp(-lead * lead / 2) / math.sqrt(math.tau)
            square = (mean**2 + variance) * ahead + (other**2 + spread) * (1 - ahead) + (mean + other) * apart * density
            mean = mean * ahead + other * (1 - ahead) + apart * density
            variance = max(0.0, square - mean**2)
    return mean
