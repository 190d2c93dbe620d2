"""How one kind of parallel call is shared out: by each machine's true cost, and not at all if that is quicker.

A machine's cost is its time to compute, and whatever of its transfers that does not hide. A model of those costs
cannot see everything, so whole steps are timed too, with and without workers, and the quicker way is kept.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from paramserver.core import speed
from paramserver.core.speed import Speed
from paramserver.core.work import WorkerId

SERVER = -1

STEADY = 1.02
"""Shares change only for more than this gain, since steady shapes keep kernels and compiled graphs."""

JUDGED_AFTER = 3
"""Measurements. The first may include warming up."""

RETRY_AFTER = 100
"""What lost time is tried again after this many times as long, which keeps trying to 1% of the run."""

SHORTEST_REST = 5.0

FREE_TRIAL = 0.3
"""Seconds that timing the server alone may lose at any point."""

TIMED_CALLS = 6
WORTH_SPREADING = 1.02


class Cost:
    """One machine's timings of both halves."""

    def __init__(self) -> None:
        self.forward, self.backward = Speed(), Speed()
        self.rests_until: float | None = None

    def whole(self) -> Speed:
        total = Speed()
        total.per_sample = self.forward.per_sample + self.backward.per_sample
        total.transfer = self.forward.transfer + self.backward.transfer
        return total


class Split(NamedTuple):
    own: int
    workers: dict[WorkerId, int]


def even_split(samples: int, least: int, workers: Sequence[WorkerId]) -> Split:
    used = workers[: max(0, samples // least - 1)]
    each, extra = divmod(samples, len(used) + 1)
    return Split(each + (extra > 0), {worker: each + (extra > place) for place, worker in enumerate(used, 1)})


class Sharing:
    def __init__(self) -> None:
        self.costs: defaultdict[WorkerId, Cost] = defaultdict(Cost)
        self.split = Split(0, {})
        """The latest."""
        self.alone_is_quicker = False
        self._periods: dict[bool, deque[float]] = {way: deque(maxlen=TIMED_CALLS) for way in (False, True)}
        """Seconds a sample from one call to the next, without workers and with."""
        self._called_at: float | None = None
        self._switched_at = self._calls = 0.0
        self._trial: int | None = None
        """The calls left in a trial of the way that seemed slower."""
        self._offered: set[WorkerId] = set()

    @property
    def samples(self) -> int:
        return self.split.own + sum(self.split.workers.values())

    @property
    def timing_alone(self) -> bool:
        return self._trial is not None and not self.alone_is_quicker

    def period(self, *, spread: bool) -> float | None:
        """Seconds a sample. Pairs of calls are summed, since a step may call its target twice."""
        periods = list(self._periods[spread])
        pairs = [(first + second) / 2 for first, second in zip(periods[::2], periods[1::2], strict=False)]
        return median(pairs) if len(periods) == TIMED_CALLS else None

    def speedup(self) -> float | None:
        """Against the server alone: as timed, or else as its share's speed suggests."""
        if not self.split.workers or not self._periods[True]:
            return None
        spread = self.period(spread=True) or self._periods[True][-1]
        return (self.period(spread=False) or self._alone_by_model(spread)) / spread

    def _alone_by_model(self, spread: float) -> float:
        own = self.costs[SERVER].whole().per_sample
        return max(0.0, spread - self._finish(self.split) / self.samples) + own

    def called(self, split: Split, now: float) -> Split:
        if self._called_at is None:
            self._switched_at = now
        # The first call of either way includes catching up, or warming up.
        elif self._calls:
            self._periods[bool(self.split.workers)].append(max(now - self._called_at, 1e-9) / self.samples)
        same = self._called_at is not None and bool(split.workers) == bool(self.split.workers)
        self._calls, self._called_at, self.split = self._calls + 1 if same else 0, now, split
        return split

    def plan(self, samples: int, least: int, workers: Sequence[WorkerId], now: float) -> Split:
        if set(workers) - self._offered:
            self._offered |= set(workers)
            self._periods[True].clear()
            self.alone_is_quicker, self._trial = False, None
        spread = workers and self._spreads(samples, now)
        return self.called(self._by_cost(samples, least, workers, now) if spread else Split(samples, {}), now)

    def _spreads(self, samples: int, now: float) -> bool:
        alone, spread = self.period(spread=False), self.period(spread=True)
        if self._trial is not None:
            self._trial -= 1
            if self._trial > 0 and not self._hopeless():
                return self.alone_is_quicker
            self._trial, self._switched_at = None, now
        if self._hopeless() or (alone and spread):
            self.alone_is_quicker = self._hopeless() or (alone or 0) < WORTH_SPREADING * (spread or 0)
        self.alone_is_quicker &= bool(self._periods[True])
        if not (spread or self.alone_is_quicker):
            return True
        spread = spread or min(self._periods[True])
        loss = abs((alone or self._alone_by_model(spread)) - spread) * samples * (TIMED_CALLS + 1)
        if (not alone and loss <= FREE_TRIAL) or now - self._switched_at >= max(SHORTEST_REST, RETRY_AFTER * loss):
            self._periods[self.alone_is_quicker].clear()
            self._trial = TIMED_CALLS + 2
            return self.alone_is_quicker
        return not self.alone_is_quicker

    def _hopeless(self) -> bool:
        """Whether spreading is so much slower that two calls show it."""
        alone, spread = self.period(spread=False), self._periods[True]
        return bool(alone and len(spread) >= 2 and min(spread) > 2 * alone)

    def _speed(self, machine: WorkerId) -> Speed:
        """One that has not been timed is taken to be like the server."""
        own, whole = self.costs[SERVER].whole(), self.costs[machine].whole()
        own.per_sample = own.per_sample or 1.0
        return whole if whole.per_sample else own

    def _finish(self, split: Split) -> float:
        return max(self._speed(machine).seconds(size) for machine, size in {SERVER: split.own, **split.workers}.items())

    def _by_cost(self, samples: int, least: int, workers: Sequence[WorkerId], now: float) -> Split:
        for worker in workers:
            if (until := self.costs[worker].rests_until) is not None and now >= until:
                self.costs[worker] = Cost()
        speeds = {each: self._speed(each) for each in (SERVER, *workers) if self.costs[each].rests_until is None}
        while len(speeds) > 1:
            worst = max(speeds.keys() - {SERVER}, key=lambda worker: speeds[worker].seconds(least))
            without = speed.finish_time(samples, [each for worker, each in speeds.items() if worker != worst])
            loss = speeds[worst].seconds(least) - without
            # One that is far off need not be measured again to be sure.
            judged = self.costs[worst].forward.measurements >= (JUDGED_AFTER if loss < 3 * without else 1)
            if len(speeds) * least <= samples:
                if loss < 0 or not judged:
                    break
                self.costs[worst].rests_until = now + max(SHORTEST_REST, RETRY_AFTER * loss)
            del speeds[worst]
        best = _balanced(samples, least, speeds)
        for steady in (self.split, even_split(samples, least, list(best.workers))):
            fits = list(steady.workers) == list(best.workers) and steady.own + sum(steady.workers.values()) == samples
            if fits and min([steady.own, *steady.workers.values()]) >= least:  # noqa: SIM102
                if self._finish(steady) <= STEADY * self._finish(best):
                    return steady
        return best


def _balanced(samples: int, least: int, speeds: Mapping[WorkerId, Speed]) -> Split:
    """Whole shares that end as nearly together as they can."""
    finish = speed.finish_time(samples, list(speeds.values()))
    sizes = {each: max(least, int((finish - cost.transfer) / cost.per_sample)) for each, cost in speeds.items()}
    while (left := samples - sum(sizes.values())) != 0:
        if left > 0:
            sizes[min(sizes, key=lambda each: speeds[each].seconds(sizes[each] + 1))] += 1
        else:
            sizes[max(sizes, key=lambda each: (sizes[each] > least, speeds[each].seconds(sizes[each])))] -= 1
    return Split(sizes.pop(SERVER), sizes)
